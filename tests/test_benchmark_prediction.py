"""The benchmark's own solvers find the finite-element solution."""

import pytest
import torch
from operators import untrained

from benchmarks import prediction, solvers

SMALL = {"darcy": {"size": 0.12}, "cavity": {"cells": 6, "reynolds": (10, 100)}}


@pytest.fixture(autouse=True)
def quick_set_up(monkeypatch):
    monkeypatch.setattr(solvers, "NATIVE", {})
    monkeypatch.setattr(solvers, "ANCHORS", 2)


@pytest.mark.parametrize("name", SMALL)
def test_every_candidate_converges_to_the_solution(name):
    problem = prediction.from_script(name, **SMALL[name])
    exact = problem.solve(inputs := problem.sample(4, seed=0, dtype=torch.float64))
    errors = [
        prediction.error(problem, solver(inputs, 1e-7), exact)
        for _, solver in solvers.candidates(problem)
    ]
    assert len(errors) == 2 and max(errors) < 1e-5


@pytest.mark.filterwarnings("ignore:The input")
def test_the_reported_solves_have_the_accuracy_asked_for():
    problem = prediction.from_script("darcy", **SMALL["darcy"])
    operator = untrained(problem)
    operator.metrics = {"train_seconds": 1.0, "cores": 1}
    rows = list(prediction.compare(problem, operator, batch=4, checked=2, accuracy=1e-3, repeats=1))
    assert [row["Batch"] for row in rows] == [4, 1]
    assert all(row["Solve's error, %"] <= 0.1 < row["Prediction's error, %"] for row in rows)
