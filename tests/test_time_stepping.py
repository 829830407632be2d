"""The heat equation, with each step's solution fed back into the next."""

import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem

import fxpils as fx

STEP = 0.01


def heat(s, **options):
    F = ((s.u - s.f) * s.v + STEP * s.c * s.laplace) * ufl.dx
    inputs = {"u_old": fx.SineSeries(s.f, modes=2), "c": fx.Uniform(s.c, 0.5, 1.5)}
    return fx.Problem(F, s.u, [s.wall], inputs, **{"feedback": {"u_old": "u"}} | options)


def test_a_sine_decays_at_the_rate_of_implicit_euler(square):
    s = square(16)
    sine = np.sin(np.pi * s.V.tabulate_dof_coordinates()[:, 0])
    states = heat(s).trajectory({"u_old": sine[None], "c": [[1.0], [2.0]]}, 5)
    decay = (1 + STEP * np.pi**2 * np.array([[1], [2]])) ** -5
    assert np.allclose(states[-1]["u"], decay * sine, atol=5e-3)


def test_a_trained_roll_out_follows_the_trajectory(square):
    problem = heat(square(8), horizon=4)
    operator = fx.train(problem, steps=100, test_samples=8, quiet=True)
    inputs = problem.sample(8, seed=1)
    exact = torch.stack([state["u"] for state in problem.trajectory(inputs, 4)], dim=1)
    error = (operator.rollout(inputs, 4)["u"] - exact).norm()
    assert error < 0.25 * (inputs["u_old"][:, None] - exact).norm()
    assert len(operator.metrics["error_by_step"]["u"]) == 4


def test_endless_work_is_refused_at_once(square):
    s = square()
    with pytest.raises(fx.InputError, match=r"horizon is 1,000,000.*limit is 100,000"):
        heat(s, horizon=10**6)
    problem = heat(s, horizon=20_000)
    with pytest.raises(fx.InputError, match="trajectory is 1,000,000,000"):
        problem.trajectory(problem.sample(1), 10**9)
    with pytest.raises(fx.InputError, match="memory"):
        problem.sample(10**13)


def test_the_set_up_says_that_it_rolls_out_before_it_does(square, capsys, monkeypatch):
    problem = heat(square(), horizon=5000)
    monkeypatch.setattr(problem.solver, "stepper", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fx.train(problem)
    assert "roll-outs of 5,000 time steps" in capsys.readouterr().out


def test_mistaken_feedback_is_refused(square):
    s = square()
    with pytest.raises(fx.InputError, match="one of the inputs"):
        heat(s, feedback={"u": "u_old"})
    with pytest.raises(fx.InputError, match="horizon"):
        heat(s, horizon=0)
    s.f = fem.Function(fem.functionspace(s.mesh, ("Lagrange", 2)))
    with pytest.raises(fx.InputError, match="same space"):
        heat(s)
