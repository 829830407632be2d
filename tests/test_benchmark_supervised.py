"""The race against neuraloperator trained on solutions."""

import re

import pytest

pytest.importorskip("neuralop")
from benchmarks import supervised


def test_the_peers_data_are_the_finite_element_solutions(capsys):
    supervised.main(nodes=11, goal=1e-6, steps=(2,), longest=0.2, test_samples=2)
    printed = capsys.readouterr().out
    differences = [float(found) for found in re.findall(r"differ by (\S+)\.\n", printed)]
    assert len(differences) == 2
    assert max(differences) < 1e-6
    assert printed.count("| neuraloperator |") >= 2


@pytest.mark.parametrize(
    ("ours", "peer", "verdict"),
    [
        ([(10, 0.5)], [(10, 9), (30, 2)], "more than 3.0 times"),
        ([(5, 2), (10, 0.5)], [(10, 9), (30, 2), (80, 0.9)], "3.0 to 8.0 times"),
        ([(10, 0.5)], [(10, 0.9)], "0.0 to 1.0 times"),
        ([(10, 2)], [(10, 9)], "did not reach"),
    ],
)
def test_the_verdict_claims_only_what_the_runs_show(ours, peer, verdict):
    ours, peer = ([supervised.Run("", 1, *run) for run in runs] for runs in (ours, peer))
    assert verdict in supervised.verdict(ours[-1], peer, goal=1)
