"""Forms on some of their rows and columns, against DOLFINx's assembly of the whole."""

import numpy as np
import pytest
import sample_forms
import torch
from form_checks import (
    assemble,
    assert_close,
    discretized,
    positional,
    random_fields,
    setting,
)

from fxpils.core.residual import BatchedForm
from fxpils.core.restriction import mask_of, on_columns, on_rows


class Foreign:
    """A kind of term that the restriction has not heard of."""

    def __init__(self, term):
        self.term, self.supports = term, term.supports

    def __call__(self, fields):
        return self.term(fields)


@pytest.mark.parametrize("kind", ["by entities", "by matrices", "foreign"])
@pytest.mark.parametrize(
    "name", ["reaction", "heat_step", "radiation", "one_sided", "listed_entities", "functional"]
)
def test_random_rows_from_only_the_dofs_that_they_read(name, kind):
    s, rng = setting(), np.random.default_rng(0)
    form, fields = getattr(sample_forms, name)(s), random_fields(s.varying)
    expected = assemble(form, s.varying, fields)
    whole = discretized(form, s.varying, 1000 * (kind == "by matrices"))
    if kind == "foreign":
        whole = BatchedForm(whole.vector, list(map(Foreign, whole.terms)))
    for count in 1, 2, 5:
        chosen = np.append(rng.integers(expected.shape[1], size=count - 1), expected[0].argmax())
        rows = mask_of(chosen, expected.shape[1])
        some = on_rows(whole, rows)
        columns = {n: mask_of(np.append(some.support(n), 0), x.shape[1]) for n, x in fields.items()}
        if count == 1 and kind != "foreign" and name != "functional":
            assert not columns["u"].all()
        evaluate = positional(on_columns(some, columns), fields)
        compact = [x[:, columns[n]].requires_grad_() for n, x in fields.items()]
        assert_close(evaluate(*compact), expected[:, rows])
        assert torch.autograd.gradcheck(evaluate, compact, fast_mode=True)
