"""Trajectories and roll-outs of the usual time schemes, against loops written in DOLFINx."""

import numpy as np
import pytest
import time_schemes
import torch
import ufl
from dolfinx import fem
from time_schemes import DT, line

import fxpils as fx


def assert_same(trajectory, loop, row=0):
    for found, expected in zip(trajectory, loop, strict=True):
        for name, values in expected.items():
            assert np.allclose(found[name][row], values, rtol=1e-6, atol=1e-7), name


def test_bdf2_follows_a_history():
    problem, loop = time_schemes.bdf2()
    inputs, per_step = problem.sample_roll_outs(3, seed=0, dtype=torch.float64)
    assert torch.equal(inputs.pop("u2"), inputs["u1"])
    found = problem.trajectory(inputs, 8, per_step)
    loads = per_step["load"][..., 0].T
    row = int(loads.std(dim=1).argmax())
    assert loads[row].std() > 0.1
    assert_same(found, loop(inputs["u1"][row], inputs["c"][row, 0], loads[row].numpy()), row)


def test_newmark_with_a_clock_starts_from_the_present_values():
    problem, loop = time_schemes.newmark()
    assert problem.signature.stepping.clocks == ["t"]
    assert_same(problem.trajectory({"c": [0.7, 1.5]}, 12), loop(1.5, 12), row=1)


def test_plastic_strain_is_carried_at_the_quadrature_points():
    problem, loop = time_schemes.plasticity()
    load = np.linspace(0.5, 1.2, 16) * np.sin(np.linspace(0.3, 7, 16))
    found = problem.trajectory({}, 16, per_step={"load": load})
    assert found[-1]["next_slip"].max() > 1.5 * found[6]["next_slip"].max() > 0
    assert_same(found, loop(load))


def test_pressure_correction_is_one_block_system():
    problem, loop = time_schemes.pressure_correction()
    assert not problem.signature.constraints["u"].fixed.size
    assert_same(problem.trajectory({"nu": 0.1}, 4), loop(0.1, 4))
    assert fx.PreconditionedLoss(problem).metric.contraction < 0.1


def test_the_error_of_a_roll_out_is_estimated_as_it_accumulates():
    problem, _ = time_schemes.bdf2(horizon=12)
    inputs, per_step = problem.sample_roll_outs(3, seed=2, dtype=torch.float64)
    exact, wrong = (
        torch.stack([x["u"] for x in problem.trajectory(given, 12, per_step)], dim=1)
        for given in (inputs, inputs | {"c": 1.05 * inputs["c"]})
    )
    errors, sizes = (
        problem.signature.squared_norms({"u": x.flatten(0, 1)})["u"] for x in (wrong - exact, exact)
    )
    found = problem.estimate_error({"u": wrong}, inputs, per_step=per_step)["u"]
    assert torch.allclose(found, (errors / sizes).sqrt().view(3, 12), rtol=0.05, atol=0)
    with pytest.raises(fx.InputError, match="every step of each unknown"):
        problem.estimate_error({"u": wrong[:, -1]}, inputs, per_step=per_step)


@pytest.mark.parametrize("scheme", ["bdf2", "newmark", "plasticity"])
def test_a_roll_out_is_the_operator_applied_to_its_own_results(scheme):
    problem, _ = getattr(time_schemes, scheme)()
    operator = fx.train(problem, steps=3, test_samples=0, quiet=True).lenient()
    inputs, per_step = problem.sample_roll_outs(2, steps=4, seed=1, dtype=torch.float64)
    found = operator.rollout(inputs, 4, per_step)
    for step in range(4):
        inputs |= {name: values[step] for name, values in per_step.items()}
        known = inputs | operator(inputs)
        assert all(torch.allclose(x[:, step], known[name]) for name, x in found.items())
        inputs |= {name: known[source] for name, source in problem.signature.feedback.items()}


def test_the_survey_reaches_the_ends_of_the_ranges():
    problem, _ = time_schemes.bdf2(horizon=24)
    inputs = {n: x.view(24, 4, -1) for n, x in problem._first_survey.responses.inputs.items()}
    assert sorted(inputs["c"][0, :, 0].tolist()) == pytest.approx([0.5, 1, 1.5, 2])
    assert (inputs["load"][:, 0] == 3).all()
    assert (inputs["load"][:, 1:].std(dim=0) > 0.1).all()
    assert torch.equal(inputs["u2"][1:], inputs["u1"][:-1])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda s: ({"c": s.c}, {}), "not fed back"),
        (lambda s: ({"u1": fx.History(fx.Uniform(s.u1, 0, 1))}, {}), "not itself fed back"),
        (lambda s: ({"u1": fx.Same(s.u1, "c")}, {}), "same space"),
        (lambda s: ({"u1": fx.Same(s.u1, "u1")}, {}), "no input with values of its own"),
        (lambda s: ({}, {"u1": "v"}), "one of the inputs"),
        (lambda s: ({}, {"u1": ufl.grad(s.u)}), "space of its own shape"),
        (lambda s: ({}, {"c": 2 * s.u}), "make the state a Function"),
        (lambda s: ({}, {"u1": s.u * ufl.dx}), "same space"),
        (lambda s: ({}, {"u1": fem.Function(s.V)}), "none of the problem's unknowns"),
    ],
)
def test_mistaken_schemes_are_refused(change, complaint):
    s = line("u1")
    F = ((s.u - s.u1) * s.w + DT * s.c * s.u.dx(0) * s.w.dx(0)) * ufl.dx
    inputs, feedback = change(s)
    inputs = {"u1": s.u1, "c": fx.Uniform(s.c, 1, 2)} | inputs
    with pytest.raises(fx.InputError, match=complaint):
        fx.Problem(F, s.u, s.bcs, inputs, feedback={"u1": "u"} | feedback)
