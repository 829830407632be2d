"""The cycle benchmark's two sides apply the same map."""

from benchmarks.cycle import compare
from fxpils.problems.poisson import poisson


def test_the_replay_agrees_with_petsc():
    single, double = compare(poisson(17), columns=64, repeats=1)
    assert single["Difference"] < 1e-5 and double["Difference"] < 1e-12
