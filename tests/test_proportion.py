"""Operators are exactly proportional to their loads where the form is, and only there."""

import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem
from operators import heat, square, surveyed
from torch.testing import assert_close

import fxpils as fx
from fxpils.inputs.proportion import find_proportion


def membrane(term=lambda u, f, k: -f, edge=0.0, load=lambda f: fx.GaussianField(f, 0.4), n=6):
    V = fem.functionspace(square(n), ("P", 1))
    u, f, g = fem.Function(V, name="u"), fem.Function(V), fem.Function(V)
    v, k = ufl.TestFunction(V), fem.Constant(V.mesh, 1.0)
    F = (k * ufl.dot(ufl.grad(u), ufl.grad(v)) + term(u, f, k) * v) * ufl.dx
    left = fem.locate_dofs_geometrical(V, lambda x: np.isclose(x[0], 0))
    inputs = {"f": load(f), "k": fx.Uniform(k, 1, 2)}
    if edge is None:
        inputs["g"] = fx.GaussianField(g, 0.4)
    bc = fem.dirichletbc(g, left) if edge is None else fem.dirichletbc(edge, left, V)
    return fx.Problem(F, u, [bc], inputs)


@pytest.mark.parametrize(
    ("options", "loads", "odd"),
    [
        ({}, ["f"], True),
        ({"edge": None}, ["f", "g"], True),
        ({"term": lambda u, f, k: k * (u - f)}, ["f"], True),
        ({"term": lambda u, f, k: 10 * ufl.max_value(u, 0) - f}, ["f"], False),
        ({"edge": 1e-12}, None, None),
        ({"term": lambda u, f, k: 1e-12 - f}, None, None),
        ({"term": lambda u, f, k: 1e-12 * u**3 - f}, None, None),
        ({"term": lambda u, f, k: ufl.max_value(u - 100, 0) - f}, None, None),
        ({"term": lambda u, f, k: -(f**2)}, None, None),
    ],
)
def test_the_loads_are_read_from_the_residual(options, loads, odd):
    found = find_proportion(membrane(**options).survey())
    assert (found and (found.loads, found.odd)) == (loads and (loads, odd))


@pytest.fixture(scope="module")
def trained():
    problem = membrane(edge=None)
    return problem, fx.train(problem, steps=200, test_samples=8, quiet=True)


@pytest.mark.parametrize("factor", [1e-20, 1e-3, -1.0, 1e3, 1e20])
def test_a_load_of_any_size_is_as_accurate(trained, factor):
    problem, operator = trained
    inputs = problem.sample(8, seed=1)
    scaled = inputs | {name: factor * inputs[name] for name in "fg"}
    predicted, exact = operator(scaled)["u"], problem.solve(inputs)["u"]
    assert_close(predicted / factor, operator(inputs)["u"])
    assert (predicted / factor - exact).norm() < 0.05 * exact.norm()


def test_the_shape_of_a_load_is_still_checked():
    problem = membrane(n=16)
    f = problem.sample(1, seed=0)["f"][:, np.random.default_rng(0).permutation(17**2)]
    with pytest.raises(fx.RangeError, match="'f' of sample 0 is rougher"):
        surveyed(problem)({"f": 1e-9 * f, "k": 1.5})


def test_zero_loads_give_zero_and_the_right_gradient(trained):
    problem, operator = trained
    inputs = problem.sample(8, seed=1, dtype=torch.float64)
    exact = problem.solve(inputs)["u"]

    def predict(amount, k):
        return operator({"k": k} | {name: amount * inputs[name] for name in "fg"})["u"]

    zero, k = torch.zeros((), dtype=torch.float64), inputs["k"]
    value, slope = torch.func.jvp(predict, (zero, k), (zero + 1, torch.ones_like(k)))
    assert not value.any() and not predict(zero, k).any()
    assert (slope - exact).norm() < 0.1 * exact.norm()


def test_a_load_that_spans_six_decades_is_learnt():
    problem = membrane(load=lambda f: fx.LogUniform(f, 1e-3, 1e3))
    operator = fx.train(problem, steps=150, test_samples=32, quiet=True)
    assert operator.metrics["worst_error"]["u"] < 0.05


def test_saving_moving_and_exporting_keep_the_proportion(trained, tmp_path):
    problem, operator = trained
    operator.save(tmp_path)
    operator.export(tmp_path / "program.pt2")
    inputs = problem.sample(3, seed=0)
    inputs |= {name: torch.tensor([[-1e-4], [0], [1e4]]) * inputs[name] for name in "fg"}
    program = torch.export.load(tmp_path / "program.pt2").module()
    for other in fx.load(tmp_path), operator.on(problem), program:
        assert_close(other(inputs), operator(inputs), atol=0.05, rtol=1e-4)
        assert_close(other(inputs)["u"][:2], operator(inputs)["u"][:2], atol=1e-9, rtol=1e-4)


def test_training_further_on_a_nonlinear_form_gives_the_proportion_up(trained):
    problem = membrane(lambda u, f, k: u**3 - f, edge=None)
    further = fx.train(problem, trained[1], steps=2, test_samples=0, quiet=True)
    with pytest.raises(fx.RangeError, match="'f'"):
        further({"f": 100, "g": 0, "k": 1})


def test_a_state_may_decay_to_nothing():
    operator = surveyed(heat())
    operator.model.register_forward_hook(lambda _, x, y: {"u": 1e-3 * x[0]["old"]})
    operator.scales["u"].offset[:] = operator.scales["old"].offset[:] = 0
    operator.restore(operator.state())
    states = operator.rollout({"old": heat().sample(4, seed=0)["old"], "power": 0}, 20)["u"]
    assert states[:, 0].any() and not states[:, -1].any()


def test_a_loss_that_evaluates_the_network_itself_trains_the_operator_that_is_returned():
    problem = membrane()
    network = fx.LatticeNet(problem, width=8, depth=1)
    loss = fx.PreconditionedLoss(problem)
    loss.network = network
    assert not fx.train(problem, network, loss=loss, steps=1, test_samples=0, quiet=True).proportion
