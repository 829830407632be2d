"""Test samples that training has not seen, from arrays and from users' functions."""

import numpy as np
import pytest
import tiny
import torch
import ufl

import fxpils as fx
from fxpils.core import batches

pytestmark = pytest.mark.filterwarnings("ignore:Training failed")
ROWS = np.random.default_rng(0).standard_normal((20, 49))


def poisson(s, load, conductivity=None):
    inputs = {"f": load} | ({"c": conductivity} if conductivity else {})
    return fx.Problem((s.c * s.laplace - s.f * s.v) * ufl.dx, s.u, [s.wall], inputs)


def as_set(values):
    return set(map(tuple, np.asarray(values)))


class Spy(torch.nn.Module):
    """A loss that notes the samples of every full batch."""

    def __init__(self, problem):
        super().__init__()
        self.inner, self.seen = fx.PreconditionedLoss(problem), []

    def per_sample(self, solution, inputs):
        if len(inputs["f"]) == 8:
            self.seen.append(batches.convert(inputs, torch.float32))
        return self.inner.per_sample(solution, inputs)


def run(problem, model=None, **options):
    """The operator, and by input the values that it was trained on and those it was tested on."""
    options, spy = {"steps": 30, "test_samples": 32} | options, Spy(problem)
    operator = fx.train(problem, model or tiny.network(problem), loss=spy, **options)
    tested = [problem.references(i, 8).inputs for i in range(options["test_samples"] // 8)]
    sides = (batches.concatenate(side) for side in (spy.seen, tested))
    return operator, *({n: as_set(x.float()) for n, x in side.items()} for side in sides)


@pytest.mark.parametrize("saved", [False, True])
def test_test_rows_are_no_training_rows_of_any_input(square, saved, tmp_path, capsys):
    s = square()
    copies = np.concatenate([ROWS, ROWS[::-1], ROWS[:5]])
    problem = poisson(s, fx.Empirical(s.f, copies), fx.Empirical(s.c, np.linspace(1, 2, 10)))
    if saved:
        problem.save(tmp_path / "problem.h5", test_samples=32)
        problem = fx.load_problem(tmp_path / "problem.h5")
    _, trained, tested = run(problem)
    for name, sizes in (("f", (16, 4)), ("c", (8, 2))):
        assert (len(trained[name]), len(tested[name])) == sizes
        assert trained[name].isdisjoint(tested[name])
    inputs = batches.concatenate(problem.test_batches(32))
    distinct = len(as_set(torch.cat(list(inputs.values()), dim=1)))
    assert f"32 unseen samples ({distinct} distinct)" in capsys.readouterr().out
    assert as_set(problem.sample(500, seed=0, dtype=torch.float64)["f"]) == as_set(ROWS)


def test_a_fixed_training_set_and_two_rows_are_split_too(square):
    s = square()
    _, trained, tested = run(poisson(s, fx.Empirical(s.f, ROWS[:2])), training_samples=20)
    assert len(trained["f"]) == len(tested["f"]) == 1 and trained["f"] != tested["f"]


def test_a_few_materials_are_all_trained_on(square, capsys):
    s = square()
    problem = poisson(s, fx.GaussianField(s.f, 0.3), fx.Empirical(s.c, [1, 2, 3]))
    operator, trained, _ = run(problem)
    assert trained["c"] == {(1,), (2,), (3,)} and operator.metrics["seen_in_training"] == ["c"]
    assert "unseen" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("load", "seen"),
    [
        (lambda f: fx.Empirical(f, ROWS[:1]), True),
        (lambda f: fx.Uniform(f, 1, 1), True),
        (lambda f: fx.Sampled(f, lambda n, rng: rng.choice(ROWS, n)), True),
        (lambda f: fx.Sampled(f, lambda n, rng: np.resize(ROWS, (n, 49))), True),
        (lambda f: fx.Sampled(f, lambda n, rng: rng.standard_normal((n, 49))), False),
    ],
)
def test_samples_are_called_unseen_only_if_they_are(square, load, seen, capsys, tmp_path):
    s = square()
    problem = poisson(s, load(s.f))
    for _ in range(2):  # The second run takes no step, and knows from the checkpoint.
        fx.train(problem, tiny.network(problem), steps=4, test_samples=8, out=tmp_path, resume=True)
        assert ("unseen samples" not in capsys.readouterr().out) == seen


def test_training_further_remembers_which_rows_were_left_out(square):
    s = square()
    first, same, other = (poisson(s, fx.Empirical(s.f, r)) for r in (ROWS, ROWS[::-1], ROWS[:10]))
    options = {"steps": 1, "test_samples": 2, "quiet": True}
    operator = fx.train(first, tiny.network(first), **options)
    assert fx.train(same, operator, **options).metrics["seen_in_training"] == []
    operator = fx.train(other, operator, **options)
    assert operator.metrics["seen_in_training"] == ["f"]
    assert fx.train(first, operator, **options).metrics["seen_in_training"] == ["f"]


def test_a_test_set_that_was_saved_from_all_rows_is_not_called_unseen(square, tmp_path):
    s = square()
    problem = poisson(s, fx.Empirical(s.f, ROWS))
    vars(problem.discrete)["splits"] = {}  # As version 1 drew it.
    problem.save(tmp_path / "problem.h5", test_samples=8)
    saved = fx.load_problem(tmp_path / "problem.h5")
    assert fx.train(saved, tiny.network(saved), steps=1).metrics["seen_in_training"] == ["f"]
