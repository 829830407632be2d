"""The benchmarks against their definitions, and their presets and reports."""

import dataclasses

import numpy as np
import pytest
import torch

import fxpils as fx
from fxpils import baselines
from fxpils.problems import allen_cahn, poisson
from fxpils.problems.paper import BENCHMARKS
from fxpils.training.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:Training failed")


def sines(problem, modes):
    """Each s_ij at the nodes, and its i² + j²."""
    x, y, _ = problem.unknowns["u"].function_space.tabulate_dof_coordinates().T
    i, j = np.indices((modes, modes)).reshape(2, -1, 1) + 1
    return np.sin(np.pi * i * x) * np.sin(np.pi * j * y), (i**2 + j**2).ravel()


def coefficients(values, terms):
    """The a_ij, which must explain the values and fill [-1, 1]."""
    found = np.linalg.lstsq(terms.T, values.numpy().T)[0].T
    np.testing.assert_allclose(found @ terms, values, atol=1e-10)
    assert 0.9 < np.abs(found).max(axis=0).min() <= np.abs(found).max() <= 1
    return found


class Solver:
    """Stands in for an operator, with the finite-element solution times a factor."""

    def __init__(self, problem, factor=1.0):
        self.problem, self.factor, self.metrics = problem, factor, {"tested_samples": 10}

    def __call__(self, inputs):
        return self.problem.solve(inputs)

    def rollout(self, inputs, steps):
        states = self.problem.trajectory(inputs, steps)
        return {"u": self.factor * torch.stack([state["u"] for state in states], dim=1)}


def test_poisson_is_the_papers(tmp_path):
    problem = poisson.poisson()
    assert problem.signature.size - len(problem.signature.constraints["u"].fixed) == 3969
    (s, squares), f = sines(problem, 10), problem.sample(100, seed=0, dtype=torch.float64)["f"]
    a = coefficients(f, np.pi / 100 * squares[:, None] ** 0.5 * s)
    exact = (a / squares**0.5) @ s / (100 * np.pi)
    np.testing.assert_allclose(poisson.closed_form(problem, f), exact, atol=1e-12)
    error = poisson.report(problem, Solver(problem), tmp_path)["closed_form_error"]["u"]
    assert error == pytest.approx(0.007, abs=0.002)  # The published discretisation error.


def test_allen_cahn_is_the_papers():
    problem = allen_cahn.allen_cahn(nodes=17)
    s, squares = sines(problem, 4)
    initial = problem.sample(100, seed=0, dtype=torch.float64)["u_old"]
    coefficients(initial, np.pi / 16 * squares[:, None] ** -0.5 * s)
    # A small wave grows at the linearised rate, and a plateau solves the scalar equation.
    wave, plateau = problem.solve({"u_old": np.stack([1e-4 * s[0], 0.5 + 0 * s[0]])})["u"]
    growth = (100 + 32**2) / (100 + 2 * np.pi**2)
    assert wave.max().item() == pytest.approx(1e-4 * growth, rel=1e-3)
    centre = plateau[s[0].argmax()].item()
    assert 100 * (centre - 0.5) + 32**2 * (centre**3 - 0.5) == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize(("factor", "bounded"), [(1.01, True), (2.0, False)])
def test_the_long_rollout_is_reported(factor, bounded, tmp_path):
    problem = allen_cahn.allen_cahn(nodes=33)
    found = allen_cahn.report(problem, Solver(problem, factor), tmp_path, samples=1)["long_rollout"]
    assert found["bounded"] is bounded
    assert found["final_error"] == pytest.approx(factor - 1)
    assert 0 < found["final_energy"]["finite elements"] < 32**2 / 4  # That of u = 0.
    assert {path.name for path in tmp_path.iterdir()} == {"long_error.png", "long_energy.png"}


@pytest.mark.parametrize("name", BENCHMARKS)
def test_the_preset_takes_a_few_steps(name):
    benchmark = BENCHMARKS[name]
    problem = benchmark.make_problem(**({"size": 0.25} if name == "stokes" else {"nodes": 9}))
    preset = benchmark.presets["paper"]
    assert preset["steps"] * preset["batch"] == 500 * preset["training_samples"]
    networks = preset["networks"] | {"gaot": preset["networks"]["gaot"] | {"side": 8}}
    model, _ = baselines.select(preset["loss"], problem, preset["model"], networks=networks)
    options = {f.name: preset[f.name] for f in dataclasses.fields(Settings) if f.name in preset}
    options |= {"steps": 2, "batch": 2, "test_samples": 0, "quiet": True}
    metrics = fx.train(problem, model, **options).metrics
    assert (metrics["steps"], metrics["skipped_steps"]) == (2, 0)
    assert sum(weights.numel() for weights in model.parameters()) > 3e6
