"""The FNO's training step beside neuraloperator's."""

import re

import pytest

pytest.importorskip("neuralop")
from benchmarks import fno


def test_both_sides_convolve_alike_and_are_timed(capsys):
    fno.main(nodes=17, sizes=("small",), repeats=1)
    printed = capsys.readouterr().out
    assert float(re.search(r"differ by (\S+)\.\n", printed)[1]) < 1e-5
    assert printed.count("| small | 8 |") == 4
