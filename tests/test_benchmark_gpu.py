from pathlib import Path

import pytest

from benchmarks import gpu


@pytest.mark.filterwarnings("ignore::fxpils.training.stopping.TrainingWarning")
def test_the_cpu_against_itself_predicts_the_same(monkeypatch):
    monkeypatch.setattr(gpu, "TURN", 2)
    path = Path(__file__).parent / "stored" / "v1" / "darcy" / "problem.h5"
    row = gpu.compare(path, "cpu", steps=3, batch=2, samples=4, repeats=1)
    assert (row["Unknowns"], row["Its steps"], row["Their difference"]) == (100, 3, 0)
    assert len(row["Test error (%)"]) == 1
