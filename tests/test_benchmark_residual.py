"""The residual benchmark's three sides compute the same gradients."""

import pytest

from benchmarks.residual import compare
from benchmarks.residual_forms import CASES


@pytest.mark.parametrize("name", ["Darcy, P1", "Navier–Stokes, Taylor–Hood"])
def test_all_sides_agree(name):
    pytest.importorskip("tensormesh")
    single, double = compare(CASES[name](2), batch=2, repeats=1, compiled=False)
    assert max(single["Differences"]) < 1e-5 and max(double["Differences"]) < 1e-12
