"""The default network of a time step, which takes a roll-out's steps on modes."""

import basix.ufl
import numpy as np
import pytest
import tiny
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from stored_cases import stop

import fxpils as fx
from fxpils.core.folds import Folds
from fxpils.losses.projected import ProjectedLoss
from fxpils.prediction.predictor import Predictor

QUICK = {"quiet": True, "test_samples": 0}


def space(cells):
    V = fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, cells, cells), ("Lagrange", 1))
    return V, fem.Function(V, name="u"), fem.Function(V), ufl.TestFunction(V)


def stacked(states):
    return torch.stack([state["u"] for state in states], dim=1)


def die(horizon=150):
    """Linear conduction in two materials, from 293 K."""
    V, T, old, v = space(10)
    x, power, old.x.array[:] = ufl.SpatialCoordinate(V.mesh), fem.Constant(V.mesh, 0.0), 293
    k, source = ufl.conditional(x[1] > 0.7, 0.05, 2.0), ufl.conditional(x[1] > 0.8, power, 0)
    F = (((T - old) / 0.02 - source) * v + k * ufl.dot(ufl.grad(T), ufl.grad(v))) * ufl.dx
    inputs = {"old": old, "power": fx.History(fx.Uniform(power, 0, 100))}
    F += 0.3 * (T - 293) * v * ufl.ds
    return fx.Problem(F, T, [], inputs, feedback={"old": "u"}, horizon=horizon)


def insulated(cells=8):
    """Nonlinear diffusion, which conserves the mean."""
    _, u, old, v = space(cells)
    F = ((u - old) * v + 0.004 * (1 + u**2) * ufl.dot(ufl.grad(u), ufl.grad(v))) * ufl.dx
    inputs = {"old": fx.GaussianField(old, 0.8)}
    outputs = {"mass": u * ufl.dx}
    return fx.Problem(F, u, [], inputs, outputs=outputs, feedback={"old": "u"}, horizon=20)


def shaken():
    """BDF2 with a clock, a history of Dirichlet values and a reaction."""
    V, u, u1, v = space(6)
    u2, (t, wall) = fem.Function(V), (fem.Constant(V.mesh, 0.0) for _ in range(2))
    rate = (3 * u - 4 * u1 + u2) / 0.1 + u**3 - ufl.sin(3 * t)
    F = (rate * v + ufl.dot(ufl.grad(u), ufl.grad(v))) * ufl.dx
    bc = fem.dirichletbc(wall, fem.locate_dofs_geometrical(V, lambda x: x[0] < 1e-9), V)
    return fx.Problem(
        F,
        u,
        [bc],
        {"u1": u1, "u2": u2, "t": t, "wall": fx.History(fx.Uniform(wall, -1, 1))},
        outputs={"flux": fx.reaction(bc), "corner": fx.sensors(u, [[1, 1]])},
        feedback={"u1": "u", "u2": "u1", "t": t + 0.05},
        horizon=20,
    )


def heated(source, level=0.0):
    """Conduction from a wall at ``level``. ``source`` gives a load and its inputs, from a space."""
    V, u, old, v = space(6)
    (load, inputs), old.x.array[:] = source(V, ufl.SpatialCoordinate(V.mesh)), level
    F = (((u - old) / 0.05 - load) * v + ufl.dot(ufl.grad(u), ufl.grad(v))) * ufl.dx
    bc = fem.dirichletbc(level, fem.locate_dofs_geometrical(V, lambda x: x[0] < 1e-9), V)
    inputs = {"old": old} | inputs
    return fx.Problem(F, u, [bc], inputs, feedback={"old": "u"}, horizon=10)


def powered(factor=1):
    def source(V, x):
        power = fem.Constant(V.mesh, 1.0)
        return factor * power * x[0], {"power": fx.LogUniform(power, 1e-4, 1e3)}

    return source


def error_of(operator, problem, inputs, level=0.0):
    exact = stacked(problem.trajectory(inputs, 10))
    return (operator.rollout(inputs, 10)["u"] - exact).norm() / (exact - level).norm()


@pytest.fixture(scope="module")
def conserving():
    return (problem := insulated()), fx.train(problem, steps=200, **QUICK)


@pytest.fixture(scope="module")
def driven():
    return (problem := shaken()), fx.train(problem, steps=200, **QUICK)


@pytest.mark.parametrize("horizon", [15, 150])
def test_full_power_gives_the_right_rise_at_any_horizon(horizon):
    problem, inputs = die(horizon), {"power": 100.0}
    operator = fx.train(problem, steps=30, **QUICK)
    rise = stacked(problem.trajectory(inputs, horizon)).amax(dim=2) - 293
    predicted = operator.rollout(inputs, horizon)["u"].amax(dim=2) - 293
    assert isinstance(operator.model, fx.Stepper)
    assert (predicted - rise).abs().max() < 2e-3 * rise.max()
    assert (operator.rollout({"power": 0.0}, 10 * horizon)["u"] - 293).abs().max() < 1e-4


def test_the_loss_is_that_of_the_true_error():
    problem = die(20)
    loss = ProjectedLoss(problem, reduction := problem.survey().responses.reduction)
    inputs = problem.sample(4, seed=0, dtype=torch.float64)
    exact = problem.solve(inputs)["u"]
    error = torch.rand(exact.shape, generator=torch.Generator().manual_seed(0)).double()
    coefficients = error.numpy() @ reduction.projection.T
    state = (exact + error).requires_grad_()
    values = loss.per_sample({"u": state}, inputs)
    slope = coefficients @ reduction.norm
    assert np.allclose(values.detach(), (slope * coefficients).sum(axis=1) / 2, rtol=1e-6)
    (gradient,) = torch.autograd.grad(values.sum(), state)
    expected = slope @ reduction.projection
    assert np.allclose(gradient, expected, atol=1e-6 * np.abs(expected).max())


def test_ten_horizons_keep_the_mass_and_level_out(conserving):
    problem, operator = conserving
    inputs = problem.sample(8, seed=1, dtype=torch.float64)
    exact, predicted = stacked(problem.trajectory(inputs, 200)), operator.rollout(inputs, 200)
    mass = problem.evaluate({"u": inputs["old"]}, inputs)["mass"]
    assert (predicted["mass"][..., 0] - mass).abs().max() < 1e-4
    assert (predicted["u"] - exact).norm() < 0.02 * (inputs["old"][:, None] - exact).norm()


def test_a_roll_out_on_modes_is_the_operator_taken_step_by_step(driven, monkeypatch):
    problem, operator = driven
    inputs, per_step = problem.sample_roll_outs(3, seed=2)
    with monkeypatch.context() as patch:
        patch.delattr(Predictor, "in_chunks")  # No step may go through the mesh.
        fast = operator.rollout(inputs, 20, per_step)
    monkeypatch.setattr("fxpils.prediction.rollouts.stays_on_modes", lambda _: False)
    for name, values in operator.rollout(inputs, 20, per_step).items():
        assert (fast[name] - values).abs().max() < 2e-4 * values.abs().max()
    exact = stacked(problem.trajectory(inputs, 20, per_step=per_step))
    assert (fast["u"] - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("model", ["stepper", "lattice"])
@pytest.mark.parametrize("keep", [[-1], slice(4, None, 5), [7, 0, 7]])
def test_only_some_steps_and_results_are_kept(driven, model, keep):
    problem, operator = driven
    if model == "lattice":
        operator = fx.Operator(tiny.network(problem), problem.signature, problem.scales).lenient()
    inputs, per_step = problem.sample_roll_outs(2, seed=3)
    whole = operator.rollout(inputs, 20, per_step)
    for name in whole:
        (kept,) = operator.rollout(inputs, 20, per_step, only=name, keep=keep).values()
        torch.testing.assert_close(kept, whole[name][:, keep], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("keep", [[20], [], 3, "last", [0.5]])
def test_steps_that_do_not_exist_are_refused(driven, keep):
    with pytest.raises(fx.InputError, match="picks none of the 20 steps"):
        driven[1].rollout({"wall": 0.0}, 20, keep=keep)


def test_a_roll_out_is_differentiable_in_its_history_and_causal(driven):
    def flux(wall):
        return driven[1].rollout({}, 4, {"wall": wall}, only="flux")["flux"][0, :, 0]

    wall = torch.tensor([0.1, 0.4, -0.2, 0.3], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(flux, wall)
    assert not torch.autograd.functional.jacobian(flux, wall).triu(1).any()


def test_a_late_value_out_of_range_is_refused_with_its_step(driven):
    with pytest.raises(fx.RangeError, match="'wall' of sample 0 at step 13 reaches 3"):
        driven[1].rollout({}, 20, {"wall": np.where(np.arange(20) == 12, 3.0, 0.0)})


def test_a_start_that_the_modes_miss_is_refused():
    V, u, old, v = space(12)
    F = ((u - old) * v + 0.002 * ufl.dot(ufl.grad(u), ufl.grad(v))) * ufl.dx
    x = V.tabulate_dof_coordinates()
    rows = np.random.default_rng(0).normal(size=(50, 2)) @ np.cos(np.pi * x[:, :1] * [1, 2]).T
    problem = fx.Problem(F, u, [], {"old": fx.Empirical(old, rows)}, feedback={"old": "u"})
    operator = fx.train(problem, steps=5, **QUICK)
    operator.rollout({"old": -1e6 * rows[0]}, 5)
    with pytest.raises(fx.RangeError, match="modes miss"):
        operator.rollout({"old": np.cos(np.pi * x[:, 1])}, 5)


def test_states_that_need_many_modes_get_a_lattice():
    _, u, old, v = space(24)
    F = ((u - old) * v + 1e-4 * ufl.dot(ufl.grad(u), ufl.grad(v))) * ufl.dx
    inputs = {"old": fx.GaussianField(old, 0.05)}
    problem = fx.Problem(F, u, [], inputs, feedback={"old": "u"}, horizon=2)
    assert isinstance(fx.train(problem, steps=1, **QUICK).model, fx.LatticeNet)
    with pytest.raises(fx.InputError, match="near a few dozen modes"):
        fx.Stepper(problem)


def test_it_is_stored_exported_and_moved_to_a_finer_mesh(conserving, tmp_path):
    problem, operator = conserving
    inputs = problem.sample(2, seed=4)
    operator.save(tmp_path / "operator.h5")
    torch.testing.assert_close(fx.load(tmp_path).rollout(inputs, 5), operator.rollout(inputs, 5))
    operator.export(tmp_path / "step.pt2")
    exported = torch.export.load(tmp_path / "step.pt2").module()
    torch.testing.assert_close(exported(inputs), operator(inputs))
    old = problem.inputs["old"]
    old.x.array[:] = inputs["old"][0]
    points = old.function_space.tabulate_dof_coordinates()[:, :2]
    moved = operator.on(insulated(16))  # Its space holds the coarse one.
    fine = moved.sensors("u", points)({"u": moved.rollout({"old": old}, 20)["u"][0]})
    assert (fine - operator.rollout({"old": old}, 20)["u"][0]).abs().max() < 1e-4


def test_a_saved_problem_resumes_to_the_same_weights(tmp_path):
    insulated().save(tmp_path / "problem.h5", test_samples=0)
    saved, options = fx.load_problem(tmp_path / "problem.h5"), {"steps": 70, **QUICK}

    def network():
        torch.manual_seed(0)
        return fx.Stepper(saved, width=8, rank=8)

    with pytest.raises(KeyboardInterrupt):
        fx.train(saved, tiny.at_step(network(), 60, stop), out=tmp_path / "run", **options)
    resumed = fx.train(saved, network(), out=tmp_path / "run", resume=True, **options)
    whole = fx.train(saved, network(), **options)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_state_that_the_form_reads_in_part_is_rolled_out_like_any(monkeypatch):
    """Cahn-Hilliard, whose form does not read the last potential, although an output does."""
    grid = mesh.create_unit_square(MPI.COMM_SELF, 3, 3)
    W = fem.functionspace(
        grid, basix.ufl.mixed_element([basix.ufl.element("P", "triangle", 2)] * 2)
    )
    w, old = fem.Function(W, name="u"), fem.Function(W)
    (c, mu), (c1, mu1), (q, v) = ufl.split(w), ufl.split(old), ufl.TestFunctions(W)
    F = (c - c1) * q + 2e-3 * ufl.dot(ufl.grad(mu), ufl.grad(q)) + (mu - c**3 + c) * v
    F -= 0.02 * ufl.dot(ufl.grad(c), ufl.grad(v))
    options = {"outputs": {"mass": c * ufl.dx, "change": (mu - mu1) ** 2 * ufl.dx}, "horizon": 6}
    inputs = {"old": fx.SineSeries(old, modes=1, amplitude=0.5)}
    problem = fx.Problem(F * ufl.dx, w, [], inputs, feedback={"old": "u"}, **options)
    operator, inputs = fx.train(problem, steps=30, **QUICK), problem.sample(3, seed=1)
    inputs["old"] += 1e-3 * torch.arange(inputs["old"].shape[1]).cos()  # Beside the modes.
    with monkeypatch.context() as patch:
        patch.delattr(Predictor, "in_chunks")
        fast = operator.rollout(inputs, 6)
    monkeypatch.setattr("fxpils.prediction.rollouts.stays_on_modes", lambda _: False)
    for name, values in operator.rollout(inputs, 6).items():
        assert (fast[name] - values).abs().max() < 1e-4 * values.abs().max()
    mass = problem.evaluate({"u": inputs["old"]}, inputs)["mass"]
    assert (fast["mass"][..., 0] - mass).abs().max() < 2e-6


@pytest.mark.parametrize("level", [0.0, 293.0])
def test_a_load_that_spans_decades_is_right_at_both_ends(level):
    problem = heated(powered(), level)
    operator = fx.train(problem, steps=1, **QUICK)
    for power in [0.1, 1e3] if level else [torch.tensor([[1e-4]]), 1e-12, 1e3]:
        assert error_of(operator, problem, {"power": power}, level) < 1e-3


def test_training_further_follows_a_problem_of_another_size():
    operator, stronger = fx.train(heated(powered()), steps=1, **QUICK), heated(powered(2))
    assert error_of(fx.train(stronger, operator, steps=1, **QUICK), stronger, {"power": 1.0}) < 1e-3


def test_a_roll_out_without_a_load_does_not_vouch_for_the_modes():
    def spot(V, x):
        a, b, sharpness, power = numbers = [fem.Constant(V.mesh, 0.5) for _ in range(4)]
        ranges = {"a": (0.1, 0.9), "b": (0.1, 0.9), "sharpness": (50, 60), "power": (0, 1)}
        inputs = {n: fx.Uniform(c, *ranges[n]) for n, c in zip(ranges, numbers, strict=True)}
        return power * ufl.exp(-sharpness * ((x[0] - a) ** 2 + (x[1] - b) ** 2)), inputs

    assert heated(spot).survey().responses.reduction.swept


def test_a_history_of_a_field_holds_its_start_and_is_refused_at_an_unlike_step():
    def source(V, x):
        f, start = fem.Function(V), fem.Function(V)
        start.interpolate(lambda x: 0.1 * x[1] ** 4)
        return f, {"f": fx.History(fx.SineSeries(f, modes=2), ["pulses"], start.x.array)}

    problem = heated(source)
    operator = fx.train(problem, steps=1, **QUICK)
    _, per_step = problem.sample_roll_outs(4, seed=0)
    exact = stacked(problem.trajectory({}, 10, per_step))
    assert (operator.rollout({}, 10, per_step)["u"] - exact).norm() < 1e-3 * exact.norm()
    x = problem.inputs["f"].function_space.tabulate_dof_coordinates()
    per_step["f"][1, 2] = torch.from_numpy(np.sin(3 * np.pi * x[:, 0]) * x[:, 1] * (1 - x[:, 1]))
    with pytest.raises(fx.RangeError, match="'f' of sample 2 at step 2"):
        operator.rollout({}, 10, per_step)


def test_a_state_that_drifts_away_is_stopped_although_the_start_was_larger():
    _, u, old, v = space(2)
    inputs = {"old": fx.Uniform(old, 1, 2)}
    problem = fx.Problem((u - old + 0.05) * v * ufl.dx, u, [], inputs, feedback={"old": "u"})
    with pytest.raises(fx.RangeError, match="has moved beyond"):
        fx.train(problem, steps=1, **QUICK).rollout({"old": 2.0}, 60)


def test_a_mesh_that_folds_at_any_step_is_refused(monkeypatch):
    V, u, old, v = space(3)
    F = ((u - old - 0.1) * v + ufl.dot(ufl.grad(u), ufl.grad(v))) * ufl.dx
    shift = fem.Function(V)
    inputs = {"old": old, "shift": fx.History(fx.SineSeries(shift, modes=1, amplitude=0.03))}
    options = {"feedback": {"old": "u"}, "displacement": ufl.as_vector([shift, 0])}
    problem = fx.Problem(F, u, [], inputs, horizon=4, **options)
    operator, field = fx.train(problem, steps=1, **QUICK), problem.sample(1, seed=0)["shift"]
    # Only rare fields within the limits fold cells, so here every shift counts as a fold.
    monkeypatch.setattr(Folds, "folded", lambda _, displacement: displacement.any(dim=1))
    for step in 0, 2:
        with pytest.raises(fx.RangeError, match=f"at step {step + 1} fold"):
            operator.rollout({}, 4, {"shift": [field * (n == step) for n in range(4)]})
