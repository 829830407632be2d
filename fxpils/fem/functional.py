"""Quantities of interest, evaluated for a batch."""

from collections.abc import Callable

import ufl
from torch import Tensor

from fxpils.discrete.fields import Fields
from fxpils.errors import InputError
from fxpils.fem.arguments import is_empty
from fxpils.fem.forms import discretize
from fxpils.fem.frozen import Frozen, other_coefficients
from fxpils.fem.spaces import Coefficient


def batched_functional(
    form: ufl.Form, varying: dict[str, Coefficient]
) -> Callable[[Fields], Tensor]:
    """``form`` as a function of the ``varying`` fields, with one value a sample."""
    if is_empty(form) or form.arguments():
        raise InputError(
            "A functional is an integral without test or trial functions. Write it with the "
            "unknown Function, such as ufl.inner(u, u) * ufl.dx."
        )
    if {*form.coefficients(), *form.constants()}.isdisjoint(varying.values()):
        raise InputError(
            "The functional has none of the problem's unknowns or inputs. Write it with the "
            "same Functions; a LinearProblem's unknowns are in problem.unknowns."
        )
    batched, frozen = discretize(form, varying), Frozen(other_coefficients([form], varying))

    def evaluate(fields: Fields) -> Tensor:
        frozen.check()
        return batched(fields)[:, 0]

    return evaluate
