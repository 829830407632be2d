"""Solves of a whole batch to a tolerance, against DOLFINx's own and against Newton's method."""

import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem
from dolfinx.fem.petsc import NonlinearProblem
from small_problems import box, clamp, flow, left
from test_solves import conduction, enclosed_flow, transport
from ufl import dx

import fxpils as fx
from fxpils.core import batches
from fxpils.solvers import factorisation, krylov
from fxpils.solvers.extrapolation import Extrapolation


def by_dolfinx(F, u, bcs):
    options = {"pc_type": "lu", "snes_rtol": 1e-13, "snes_linesearch_type": "none"}
    return NonlinearProblem(F, u, bcs=bcs, petsc_options_prefix="batched", petsc_options=options)


def worst_error(problem, found, exact):
    norms = problem.signature.squared_norms
    errors = norms({name: found[name] - values for name, values in exact.items()})
    return max((errors[name] / size).max().sqrt() for name, size in norms(exact).items())


def forbid_newton(problem, monkeypatch):
    monkeypatch.setattr(problem.newton, "solve", lambda *_: pytest.fail("Newton's method ran"))


def warming(s, horizon=30):
    """From 293 K, with a conductivity that doubles as it warms."""
    s.f.x.array[:] = s.u.x.array[:] = 293
    F = ((s.u - s.f) / 0.01 * s.v + (s.u - 292) * s.laplace - s.c * s.v) * dx
    bcs = [fem.dirichletbc(293.0, s.left, s.V)]
    inputs = {"before": s.f, "power": fx.History(fx.Uniform(s.c, 1, 10))}
    return F, bcs, fx.Problem(F, s.u, bcs, inputs, feedback={"before": "u"}, horizon=horizon)


@pytest.mark.parametrize("tolerance", [1e-3, 1e-6])
def test_a_trajectory_errs_by_a_fraction_of_its_rise(square, monkeypatch, tolerance):
    F, bcs, problem = warming(s := square())
    powers = np.array([[10.0, 1, 5 + 5 * np.sin(step / 3), 10 * (step > 9)] for step in range(30)])
    forbid_newton(problem, monkeypatch)
    states = problem.trajectory({}, 30, {"power": powers[..., None]}, tolerance)
    found, solver = np.array([state["u"] for state in states]), by_dolfinx(F, s.u, bcs)
    for row, history in enumerate(powers.T):
        s.f.x.array[:], exact = 293, []
        for s.c.value in history:
            exact.append(solver.solve().x.array.copy())
            s.f.x.array[:] = exact[-1]
        assert np.linalg.norm(found[:, row] - exact) < tolerance * np.linalg.norm(
            np.array(exact) - 293
        )


def test_a_state_at_rest_stays_exactly_there(square):
    *_, problem = warming(square())
    last = problem.trajectory({"power": [[0.0], [5.0]]}, 8, tolerance=1e-4)[-1]["u"]
    assert (last[0] == 293).all() and last[1].max() > 293.1


def test_roll_outs_keep_their_factors_for_many_steps(square, monkeypatch):
    *_, problem = warming(square())
    inverted, update = [], factorisation.Inverse.update
    monkeypatch.setattr(factorisation.Inverse, "update", lambda *a: inverted.append(update(*a)))
    assert len(problem.references(0, 8).states) == 30
    assert len(inverted) < 15


def test_a_failed_roll_out_costs_only_itself(square):
    s = square()
    F = ((s.u - s.f) * s.v + ufl.sqrt(s.c) * s.laplace - s.v) * dx
    draws = fx.Sampled(s.c, lambda n, rng: np.where(np.arange(n) == 2, -1.0, 1.0)[:, None])
    problem = fx.Problem(F, s.u, [s.wall], {"f": s.f, "c": draws}, feedback={"f": "u"}, horizon=3)
    references = problem.references(0, 4)
    assert list(references.failures) == [2]
    exact = problem.trajectory({"c": np.ones((3, 1))}, 3)[-1]
    assert worst_error(problem, references.states[-1], exact) < 1e-5


@pytest.mark.parametrize("make", [conduction, enclosed_flow])
@pytest.mark.parametrize("tolerance", [1e-3, 1e-7])
def test_a_guess_is_corrected_to_the_tolerance(square, monkeypatch, make, tolerance):
    problem = make(square())
    inputs = problem.sample(4, seed=0, dtype=torch.float64)
    inputs = {name: x / 3 if name == "k" else x for name, x in inputs.items()}
    exact = problem.solve(inputs)
    forbid_newton(problem, monkeypatch)
    guess = {name: 1.03 * x + 0.02 * x.roll(1, 0) for name, x in exact.items()}
    assert worst_error(problem, problem.solve(inputs, guess, tolerance), exact) < tolerance


def test_a_sample_whose_residual_is_nan_spoils_no_other(square):
    s = square()
    F = (s.c**2 * s.laplace - ufl.sqrt(s.c) * s.v) * dx
    problem = fx.Problem(F, s.u, [s.wall], {"c": fx.Uniform(s.c, 1, 2)})
    with pytest.raises(fx.SolveError, match=r"sample 40 .* NaN"):
        problem.solve({"c": np.append(np.ones(40), [-1, 1])[:, None]}, tolerance=1e-4)


def test_multigrid_takes_the_place_of_factors(square, monkeypatch):
    problem = transport(square(16))
    inputs = problem.sample(3, seed=0)
    exact = problem.solve(inputs)
    monkeypatch.setattr(factorisation, "LARGEST_FACTORISATION", {2: 0})
    monkeypatch.setattr(krylov, "Factorisation", None)
    forbid_newton(problem, monkeypatch)
    assert worst_error(problem, problem.solve(inputs, tolerance=1e-5), exact) < 1e-5


@pytest.mark.parametrize("contrast", [1e4, 1e8])
def test_an_error_in_a_soft_patch_does_not_hide_behind_stiff_samples(square, contrast):
    s = square(8)
    F = (s.k * s.laplace + s.k * (s.u + s.u**3 - 1) * s.v) * dx
    problem = fx.Problem(F, s.u, [s.wall], {"k": fx.LogNormalField(s.k, 0.3)})
    distances = np.abs(s.V.tabulate_dof_coordinates()[:, :2] - 0.5).max(axis=1)
    inputs = {"k": np.stack([1 + 0 * distances, np.where(distances < 0.3, 1 / contrast, 1)])}
    exact = problem.solve(inputs)
    guess = {"u": exact["u"] * torch.from_numpy(np.where(distances < 0.2, 1.01, 1))}
    assert worst_error(problem, problem.solve(inputs, guess, 1e-4), exact) < 1e-4


def test_a_singular_sample_is_refused_though_its_residual_is_zero(square):
    s = square()
    F = (s.laplace + s.c * (s.u - 3) * s.v) * dx
    problem = fx.Problem(F, s.u, inputs={"c": fx.Uniform(s.c, 1, 2)})
    with pytest.raises(fx.SolveError, match=r"sample 1 .* singular"):
        problem.solve({"c": [[1.0], [0.0], [2.0]]}, {"u": 3.0}, tolerance=1e-4)


def test_unbalanced_sources_are_refused_and_balanced_ones_have_zero_mean(square):
    s = square()
    inputs = {"f": fx.GaussianField(s.f, 0.3), "c": fx.Uniform(s.c, 1, 2)}
    problem = fx.Problem((s.c * s.laplace - s.f * s.v) * dx, s.u, inputs=inputs)
    x = s.V.tabulate_dof_coordinates()[:, 0] - 0.5
    sound = {"f": np.stack([x, -x]), "c": [[1.0], [2.0]]}
    assert worst_error(problem, problem.solve(sound, tolerance=1e-6), problem.solve(sound)) < 1e-6
    with pytest.raises(fx.InputError, match="do not sum to zero"):
        problem.solve(sound | {"f": np.stack([x, x + 0.1])}, tolerance=1e-6)


def test_a_fluid_at_rest_has_no_velocity():
    problem = flow(4, 4)
    weight = np.tile([0, -1.0], problem.signature.inputs["f"].size // 2)
    solution = problem.solve({"f": weight[None]}, tolerance=1e-4)
    assert solution["p"].any() and not solution["u"].any()


def test_a_column_buckles_to_the_side_of_its_imperfection():
    V = fem.functionspace(box(8), ("P", 1))
    u, before, v = fem.Function(V), fem.Function(V), ufl.TestFunction(V)
    load, push = fem.Constant(V.mesh, 1.0), fem.Constant(V.mesh, -1e-3)
    F = (u.dx(0) * v.dx(0) - (load * ufl.sin(u) + push - 1e-3 * (u - before)) * v) * dx(degree=3)
    inputs = {"before": before, "load": fx.Uniform(load, 1, 8)}
    problem = fx.Problem(F, u, [clamp(V, left)], inputs, feedback={"before": "u"})
    loads = {"load": np.linspace([0.5, 2], [1, 3], 5)[..., None]}
    exact, found = (problem.trajectory({}, 5, loads, tolerance) for tolerance in (None, 1e-5))
    assert exact[-1]["u"][1].mean() < -0.5
    assert worst_error(problem, batches.concatenate(found), batches.concatenate(exact)) < 1e-4
    steady = {"before": 0.0, "load": loads["load"][-1]}
    assert worst_error(problem, problem.solve(steady, None, 1e-5), problem.solve(steady)) < 1e-5


def test_extrapolation_follows_a_wave_and_stops_at_a_jump(square):
    signature = transport(square(2)).signature
    past, shape = Extrapolation(signature), np.arange(signature.size)

    def states(step):
        return np.stack([np.sin(shape + step / 5), shape * (step >= 19)])

    for step in range(20):
        past.add(states(step))
    assert np.allclose(past.guess(), states(20), atol=1e-4)


@pytest.mark.parametrize("tolerance", [0, 1, -1e-4, np.nan, "1e-4"])
def test_a_tolerance_is_a_fraction(square, tolerance):
    problem = transport(square(2))
    with pytest.raises(fx.InputError, match="between 0 and 1"):
        problem.solve(problem.sample(1), tolerance=tolerance)
    with pytest.raises(fx.InputError, match="between 0 and 1"):
        problem.trajectory(problem.sample(1), 1, tolerance=tolerance)
