"""The same physics in other units trains to about the same error."""

import basix.ufl
import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem

import fxpils as fx


def error_over_variation(square, size=(1, 1), origin=0, modulus=1, level=0.0, variation=1):
    s = square(8, size, origin)
    source = modulus * variation / size[0] ** 2
    F = (s.k * s.laplace - s.f * s.v) * ufl.dx
    length = 0.4 * np.array(size)
    inputs = {
        "k": fx.LogNormalField(s.k, length, median=modulus, sigma=0.3),
        "f": fx.GaussianField(s.f, length, std=source),
    }
    wall = fem.dirichletbc(level, np.union1d(s.left, s.right), s.V)
    operator = fx.train(fx.Problem(F, s.u, [wall], inputs), steps=60, test_samples=16, quiet=True)
    return operator.metrics["error_over_variation"]["u"]


@pytest.fixture(scope="module")
def in_unit_scales(square):
    error = error_over_variation(square)
    assert error < 0.3
    return error


@pytest.mark.parametrize(
    "units",
    [
        {"size": (1e-3, 1e-3), "origin": 500},
        {"modulus": 2e11, "variation": 1e-6},
        {"level": 293.0, "variation": 1e-3},
        {"size": (100, 1)},
    ],
    ids=["millimetres far away", "steel", "kelvin", "long and thin"],
)
def test_units_do_not_matter(square, in_unit_scales, units):
    assert error_over_variation(square, **units) < 1.5 * in_unit_scales


@pytest.mark.parametrize("level, load, every", [(0, 1e-12, 10), (293, 1e4, 10), (0, 1e-12, 1)])
def test_a_load_that_is_seldom_on_gives_the_scale(square, monkeypatch, level, load, every):
    s = square(8)
    loads = fx.Sampled(s.c, lambda n, rng: load * (np.arange(1, n + 1)[:, None] % every == 0))
    wall = fem.dirichletbc(float(level), np.union1d(s.left, s.right), s.V)
    problem = fx.Problem((s.laplace - s.c * s.v) * ufl.dx, s.u, [wall], {"c": loads})
    solve, solves = problem.newton.solve, []
    monkeypatch.setattr(problem.newton, "solve", lambda *args: solves.append(1) or solve(*args))
    scale = problem.scales["u"]
    assert scale.high[0] - level == pytest.approx(load / 8, rel=1e-6, abs=0)
    assert load / 40 < scale.scale[0] < load / 8
    assert len(solves) == (4 if every == 1 else 8)


@pytest.mark.parametrize("load", [1e-9, 1e-13])
def test_the_error_of_a_tiny_solution_is_relative_to_it(square, load):
    s = square()
    inputs = {"c": fx.Uniform(s.c, 0, 1), "k": fx.LogNormalField(s.k, 0.3)}
    problem = fx.Problem((s.k * s.laplace - s.c * s.v) * ufl.dx, s.u, [s.wall], inputs)
    sample = problem.sample(1, seed=0, dtype=torch.float64) | {"c": load}
    wrong = {"u": 1.5 * problem.solve(sample)["u"]}
    assert problem.estimate_error(wrong, sample)["u"].item() == pytest.approx(0.5, rel=0.03)


def test_a_leading_coefficient_is_checked_beside_a_far_larger_one(square):
    s = square()
    W = fem.functionspace(s.mesh, basix.ufl.mixed_element([s.V.ufl_element()] * 2))
    u, (v, w) = fem.Function(W), ufl.TestFunctions(W)
    diffusion = ufl.grad(u[0])[0] * v.dx(0) + 1e-20 * s.c * ufl.grad(u[1])[0] * w.dx(0)
    F = (diffusion + (u[0] - 1) * v + (u[1] - 1) * w) * ufl.dx
    with pytest.raises(fx.InputError, match="changes sign"):
        fx.train(fx.Problem(F, u, inputs={"c": fx.Uniform(s.c, -1, 1)}), steps=1, quiet=True)
