"""Errors in the derivative, the losses that see them, and the states and modes that they need."""

from functools import cache

import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem
from dolfinx.fem.petsc import NonlinearProblem
from small_problems import beam, box, clamp, draw, flow, left, scalar
from ufl import dx, grad, inner

import fxpils as fx
from fxpils.losses.selection import select_loss
from fxpils.training.loop import Trainer

pytestmark = pytest.mark.filterwarnings("error::fxpils.TrainingWarning")


def default_loss(problem):
    return select_loss(problem, "auto", "auto", 8.0)


def train(problem, model=None, **options):
    return fx.train(problem, model, **({"steps": 300, "test_samples": 8, "quiet": True} | options))


def integral(expression, function, values):
    function.x.array[:] = values
    return fem.assemble_scalar(fem.form(expression * dx))


@cache
def rubber(cells=8, most=0.004):
    """A strip that bends by half of its length, under an unguarded ln(J)."""
    V = fem.functionspace(box(cells, 1, size=(8.0, 1.0), cell="quadrilateral"), ("P", 2, (2,)))
    u, v, load = fem.Function(V), ufl.TestFunction(V), fem.Constant(V.mesh, 0.0)
    F = ufl.Identity(2) + grad(u)
    density = inner(F, F) / 2 - ufl.ln(ufl.det(F)) + ufl.ln(ufl.det(F)) ** 2 + load * u[1]
    residual = ufl.derivative(density * dx(degree=4), u, v)
    return fx.Problem(residual, u, [clamp(V, left)], {"load": fx.Uniform(load, 0, most)})


def test_the_gradients_error_and_its_estimate_are_those_of_dolfinx():
    problem = scalar(8, 8, k="smooth")
    operator, u = train(problem, steps=60), fem.Function(problem.unknowns["u"].function_space)
    (inputs,) = problem.test_batches(8)
    predicted = operator.predict_in_chunks(inputs)
    pairs = zip(predicted["u"], problem.solve(inputs)["u"], strict=True)
    errors = np.sqrt(
        [integral(grad(u) ** 2, u, a - b) / integral(grad(u) ** 2, u, b) for a, b in pairs]
    )
    assert operator.metrics["gradient_error"]["u"] == pytest.approx(errors.mean())
    assert operator.metrics["worst_gradient_error"]["u"] == pytest.approx(errors.max())
    estimate = problem.estimate_error(predicted, inputs, norm="gradient")["u"]
    assert estimate.numpy() == pytest.approx(errors, rel=0.02)
    with pytest.raises(fx.InputError, match="'L2' or 'gradient'"):
        problem.estimate_error(predicted, inputs, norm="H1")


@pytest.mark.parametrize(
    ("kind", "parts"), [("blocks", ["u"]), ("mixed", ["u[0]"]), ("stabilised", ["u", "p"])]
)
def test_only_the_derivatives_that_the_form_uses_are_judged(kind, parts):
    problem = flow(4, 4, kind=kind)
    assert list(problem.estimate_error(*draw(problem), norm="gradient")) == parts


def test_a_temperature_is_judged_by_its_rise(square, capsys):
    s = square()
    wall = fem.dirichletbc(293.0, s.left, s.V)
    inputs = {"f": fx.LogNormalField(s.f, 0.3, sigma=0.3)}
    problem = fx.Problem((s.laplace - s.f * s.v) * dx, s.u, [wall], inputs)
    operator, u = train(problem, steps=100, quiet=False), fem.Function(s.V)
    (inputs,) = problem.test_batches(8)
    pairs = zip(operator.predict_in_chunks(inputs)["u"], problem.solve(inputs)["u"], strict=True)
    errors = np.sqrt([integral(u**2, u, a - b) / integral(u**2, u, b - 293) for a, b in pairs])
    assert operator.metrics["error_over_rise"]["u"] == pytest.approx(errors.mean())
    assert f"Error of u       {errors.mean():.2%} of its rise" in capsys.readouterr().out


@pytest.mark.parametrize("sign", [1, -1])
def test_the_default_gradient_is_that_of_the_energy(sign):
    problem = scalar(8, 8, sign=sign, reaction=2)
    (solution, inputs), u = draw(problem, 1), fem.Function(problem.unknowns["u"].function_space)
    default_loss(problem)({"u": solution["u"].requires_grad_()}, inputs).backward()
    # The energy exceeds its minimum by half the error's energy.
    error = problem.signature.impose(solution, inputs)["u"].detach() - problem.solve(inputs)["u"]
    u.x.array[:] = error[0]
    energy = (grad(u) ** 2 / 2 + u**2) * dx
    expected = (
        fem.assemble_vector(fem.form(ufl.derivative(energy, u))).array * problem.signature.free
    )
    found = solution["u"].grad[0].numpy()
    assert found / np.linalg.norm(found) == pytest.approx(expected / np.linalg.norm(expected))


@pytest.mark.parametrize("problem", [{"flow": 8}, {"reaction": -100}, {"flow": 3, "P": True}])
def test_without_an_energy_the_loss_has_its_true_gradient(problem):
    problem = scalar(8, 8, **problem)
    solution, inputs = draw(problem, 1)
    gradients = [
        torch.autograd.grad(loss(solution, inputs), solution["u"])[0]
        for loss in (default_loss(problem), fx.PreconditionedLoss(problem))
        if solution["u"].requires_grad_() is not None
    ]
    torch.testing.assert_close(*(g / g.norm() for g in gradients))


def test_a_body_that_bends_gets_modes_and_its_strains_right():
    metrics = train(problem := beam(24, 3), steps=400).metrics
    assert problem.survey().responses.modes and "diagonal" in metrics["preconditioner"]
    assert metrics["test_error"]["u"] < 0.05 and metrics["gradient_error"]["u"] < 0.05


def test_many_independent_loads_get_no_modes_and_no_further_solves():
    from fxpils.problems.poisson import poisson

    responses = poisson(17).survey().responses
    assert not responses.modes and responses.solves == 4


def test_large_rotations_are_right_at_both_ends_of_the_range_and_on_a_finer_mesh(tmp_path):
    operator, loads = train(rubber(), steps=1500, out=tmp_path), {"load": [1e-6, 1e-3, 4e-3]}
    assert operator.model.settings["depth"] == 0 and rubber().solve(loads)["u"].min() < -4
    for problem, bound in (rubber(), 0.02), (rubber(16), 0.05):
        predicted = fx.load(tmp_path).on(problem)(loads)
        assert problem.estimate_error(predicted, loads, norm="gradient")["u"].max() < bound


def test_a_prediction_with_inverted_cells_is_drawn_back():
    problem = rubber()
    solution, inputs = draw(problem, 3)
    solution["u"][0] = problem.solve(inputs)["u"][0] * 0.9
    assert problem.residual(solution, inputs)["u"].isnan().any(dim=1).tolist() == [0, 1, 1]
    u, loss = solution["u"].requires_grad_(), default_loss(problem)
    (losses := loss.per_sample({"u": u}, inputs)).sum().backward()
    torch.testing.assert_close(
        losses[:1], loss.per_sample({"u": u[:1]}, {"load": inputs["load"][:1]})
    )
    assert losses.isfinite().all() and ((u.grad * u).sum(dim=1)[1:] > 0).all()
    # Without modes, an untrained network inverts cells.
    torch.manual_seed(0)
    network = fx.LatticeNet(problem, modes=0)
    before = fx.Operator(network, problem.signature, problem.scales).predict(inputs)
    assert problem.residual(before, inputs)["u"].isnan().any()
    after = train(problem, network, steps=100, test_samples=0).predict(inputs)
    assert problem.residual(after, inputs)["u"].isfinite().all()


@pytest.mark.filterwarnings("ignore::fxpils.TrainingWarning")
@pytest.mark.parametrize(("viscosity", "renewed"), [(1, False), (0.01, True)])
def test_jacobians_are_renewed_only_where_they_have_moved(viscosity, renewed, monkeypatch):
    calls, linearize = [], Trainer._linearize
    monkeypatch.setattr(Trainer, "_linearize", lambda *a: calls.append(linearize(*a)))
    train(flow(4, 4, kind="inertia", viscosity=viscosity), steps=60, test_samples=0)
    assert bool(calls) == renewed


def test_a_rough_input_gets_a_finer_lattice(square):
    s = square(48)
    x = s.V.tabulate_dof_coordinates()[:, :2].T

    def shape(profile):
        def draw(count, rng):
            waves = rng.normal(0, 12, (count, 6, 2)) @ x + rng.uniform(0, 7, (count, 6, 1))
            return profile(np.sin(waves).sum(axis=1))

        F = (s.laplace - s.f * s.v) * dx
        return fx.LatticeNet(fx.Problem(F, s.u, [s.wall], {"f": fx.Sampled(s.f, draw)})).settings[
            "shape"
        ]

    assert np.prod(shape(np.sign)) > 2 * np.prod(shape(np.positive))


@pytest.mark.parametrize("imperfection", [0.05, -0.002])
def test_a_column_buckles_as_under_load_steps(imperfection):
    V = fem.functionspace(box(32), ("P", 1))
    u, v, load = fem.Function(V), ufl.TestFunction(V), fem.Constant(V.mesh, 1.0)
    push = fem.Constant(V.mesh, imperfection)
    F = (u.dx(0) * v.dx(0) - (load * ufl.sin(u) + push) * v) * dx(degree=3)
    problem = fx.Problem(F, u, bcs := [clamp(V, left)], {"load": fx.Uniform(load, 1, 8)})
    options = {"pc_type": "lu", "snes_rtol": 1e-12, "snes_linesearch_type": "none"}
    solver = NonlinearProblem(F, u, bcs=bcs, petsc_options_prefix="column", petsc_options=options)
    loads, states = np.linspace(1, 8, 2801), []
    for load.value in loads:
        states.append(solver.solve().x.array.copy())
    solved = problem.solve({"load": loads[::200]})["u"].numpy()
    assert solved == pytest.approx(np.array(states[::200]), abs=1e-6)
    assert train(problem, test_samples=0)({"load": 6.0})["u"][0].numpy() == pytest.approx(
        states[2000], abs=0.15
    )
    # A guess keeps its own branch.
    assert problem.solve({"load": 6.0}, {"u": 0.0})["u"].abs().max() < 0.1


def test_further_training_takes_the_modes_of_its_own_problem():
    operator = train(rubber(), steps=400)
    again = train(rubber(), operator, steps=1, rate=1e-9).metrics["gradient_error"]
    assert again == pytest.approx(operator.metrics["gradient_error"], rel=0.05)
    # The coarse mesh's modes lack the finer one's strains at the wall.
    finer = train(rubber(32), operator, steps=600)
    inputs = rubber(32).sample(8, seed=1)
    moved, trained = (
        rubber(32).residual(o(inputs), inputs)["u"].norm() for o in (operator.on(rubber(32)), finer)
    )
    assert trained < moved / 5


def test_a_nonlinear_wave_keeps_its_small_solution(square):
    s = square(8)
    F = (s.laplace + (s.u**3 - 15 * s.u - s.c) * s.v) * dx
    problem = fx.Problem(F, s.u, [s.wall], {"c": fx.Uniform(s.c, 0.5, 1)})
    options = {"pc_type": "lu", "snes_rtol": 1e-12}
    solver = NonlinearProblem(F, s.u, bcs=[s.wall], petsc_options_prefix="w", petsc_options=options)
    assert problem.solve({"c": 1.0})["u"][0].numpy() == pytest.approx(solver.solve().x.array)


def test_a_problem_that_the_modes_cannot_represent_gets_a_new_network(square):
    s = square(12)
    F = (s.laplace - s.f * s.v) * dx
    smooth, rough = (
        fx.Problem(F, s.u, [s.wall], {"f": fx.GaussianField(s.f, x)}) for x in (3, 0.1)
    )
    operator = train(smooth, steps=5, test_samples=0)
    with pytest.warns(UserWarning, match="new network"):
        further = train(rough, operator, steps=5, test_samples=0)
    assert (operator.model.settings["depth"], further.model.settings["depth"]) == (0, 2)


def test_the_responses_hold_no_test_row_and_repeats_prove_nothing(square):
    s = square()
    rows = np.random.default_rng(0).standard_normal((8, 49))
    problem = fx.Problem(
        (s.laplace - s.f * s.v) * dx, s.u, [s.wall], {"f": fx.Empirical(s.f, rows)}
    )
    (tested,) = problem.test_batches(8)
    assert torch.cdist(problem.survey().responses.inputs["f"], tested["f"]).min() > 1
    assert not problem.survey().responses.modes
