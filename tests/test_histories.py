"""Histories and joint inputs: their draws, and how training, the test and files follow them."""

import csv
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import time_schemes
import torch
import ufl

import fxpils as fx
from fxpils.cli.commands import run
from fxpils.core import batches
from fxpils.core.histories import KINDS, Role, Timing, random_roles
from fxpils.inputs.uniform import UniformSampler
from fxpils.ranks import Ranks
from fxpils.training.evaluation import evaluate
from fxpils.training.samples import RollOuts
from fxpils.training.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:.*Training failed")
POWER = UniformSampler(np.array([1.0]), np.array([5.0]), np.array([0]))


def drawn(kinds, roles, start=None, steps=100):
    rng = np.random.default_rng(0)
    knots = Timing(kinds, 12, start).draw(POWER, np.array(roles), 100, rng)
    return knots, torch.cat([knots.at(step) for step in range(steps)], dim=1)


def heating(inputs=lambda s: {}, horizon=8):
    """A rod at 300 K, which a history of power warms by about one."""
    s = time_schemes.line("u1")
    s.u1.x.array[:] = 300
    F = ((s.u - s.u1 - (s.load + s.t) / horizon) * s.w + s.c * s.u.dx(0) * s.w.dx(0)) * ufl.dx
    usual = {"u1": s.u1, "t": s.t, "c": fx.Uniform(s.c, 1, 2)}
    usual["load"] = fx.History(fx.Uniform(s.load, 0.5, 2), start=0)
    options = {"feedback": {"u1": "u", "t": s.t + 1 / horizon}, "outputs": {"mean": s.u * ufl.dx}}
    return fx.Problem(F, s.u, [], usual | inputs(s), horizon=horizon, **options)


@cache
def trained():
    return fx.train(heating(), steps=2, test_samples=0, quiet=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_history_stays_in_its_range_and_is_of_its_kind(kind):
    knots, values = drawn([kind], [Role.VARIED] * 200, steps=250)
    assert (values.min(), values.max()) == (1, 5)
    changes = values[:, :100].diff()
    if kind in ("steps", "pulses"):
        assert (changes != 0).sum(dim=1).max() == 12
    else:
        assert (changes != 0).double().mean() > 0.8
        assert ((changes.diff().abs() < 1e-9).double().mean() > 0.8) == (kind == "ramps")
    steps = torch.arange(200)
    assert torch.equal(knots.at(steps)[:, 0], values[steps, steps])


def test_any_eight_histories_have_one_at_the_peak_for_ever():
    _, values = drawn(list(KINDS), random_roles(64, np.random.default_rng(1)), steps=350)
    assert (values == 5).all(dim=1).view(8, 8).any(dim=1).all()


def test_a_load_cycle_leaves_its_start_without_a_jump():
    roles = [Role.VARIED, Role.HELD, Role.PEAK] * 20
    _, values = drawn(["ramps", "smooth"], roles, start=np.zeros(1), steps=300)
    assert values[:, 0].median() < 0.25 and values[1::3].diff().abs().max() < 0.8
    assert (values[2::3, 30:] == 5).all()


@pytest.mark.parametrize("is_function", [False, True])
def test_joint_inputs_stay_together(is_function):
    def pairs(count, rng=None):
        rows = 1 + torch.rand(count, 1, dtype=torch.float64)  # Not even from ``rng``.
        return {"c": rows, "load": 2 * rows}

    torch.manual_seed(0)
    values = pairs if is_function else pairs(20)
    problem = heating(lambda s: dict(fx.Joint({"c": s.c, "load": s.load}, values)))
    training = problem.discrete.training_inputs(200, np.random.default_rng(0))
    tested = problem.discrete.test_inputs(0, 8)
    for inputs in training, tested, problem.survey().responses.inputs:
        assert torch.equal(inputs["load"], 2 * inputs["c"]) and inputs["c"].std() > 0
    assert not torch.isin(tested["c"], training["c"]).any()


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda s: fx.History(s.c), "distribution of one input"),
        (lambda s: fx.History(fx.Uniform(s.c, 0, 1), kinds="noise"), "one or more of"),
        (lambda s: fx.History(fx.Uniform(s.c, 0, 1), changes=0), "whole number"),
        (lambda s: fx.Joint({"c": s.c, "t": s.t}, {"c": [1, 2], "t": [1]}), "as many"),
        (lambda s: fx.Joint({"c": s.c, "t": s.t}, {"c": [1, 2]}), "'t' is missing"),
    ],
)
def test_mistaken_distributions_are_refused(make, complaint):
    with pytest.raises(fx.InputError, match=complaint):
        make(time_schemes.line())


def test_training_reaches_the_end_of_the_horizon_at_full_power():
    problem = heating(horizon=40)

    def source():
        shared = Settings(), Ranks(), torch.device("cpu")
        return RollOuts(problem.discrete, problem.scales, *shared)

    samples, seen = source(), []
    for step in range(400):
        seen.append(inputs := samples.draw(step))
        if step == 30:
            (resumed := source()).load(samples.state())
            assert all(torch.equal(x, inputs[name]) for name, x in resumed.draw(step).items())
        samples.visit({"u": inputs["u1"] + (inputs["load"] + inputs["t"]) / 40}, inputs)
    inputs = batches.concatenate(seen)
    assert (inputs["t"] > 0.74).double().mean() > 0.12
    assert inputs["u1"].max() == pytest.approx(problem.scales["u"].high[0], abs=0.1)


def test_a_roll_out_is_judged_by_its_change():
    problem = heating()
    tests = problem.references(0, 8)

    def too_warm(inputs):
        """It gets the first step's rise 60 % too high, and each later one too."""
        return {"u": inputs["u1"] + 1.6 * (inputs["load"] + inputs["t"]) / 8}

    operator = SimpleNamespace(
        signature=problem.signature, scales=problem.scales, predict_in_chunks=too_warm
    )
    evaluation = evaluate(operator, [(tests.schedule, tests.states)])
    metrics = evaluation.metrics()
    assert metrics["test_error"]["u"] < 0.01 and evaluation.poor_changes() == ["u"]
    assert list(metrics["over_change"]) == ["u", "mean"] and list(metrics["outputs"]) == ["mean"]
    rises = torch.cat([state["u"][:, :1] - 300 for state in tests.states], dim=1)
    by_step = 0.6 * rises / rises.square().mean(dim=1, keepdim=True).sqrt()
    assert metrics["over_change"]["u"]["worst_error"] == pytest.approx(0.6, rel=1e-3)
    assert metrics["over_change"]["u"]["by_step"] == pytest.approx(by_step.mean(0), rel=1e-3)


def test_limits_follow_the_history_and_the_clock():
    operator = trained()
    operator.rollout({"c": 1.5}, 8, {"load": np.linspace(0, 2, 8)}, only="u")
    with pytest.raises(fx.RangeError, match=r"'load' of sample 0 at step 3 reaches 2\.5"):
        operator.rollout({"c": 1.5}, 3, {"load": [1, 2, 2.5]})
    with pytest.raises(fx.RangeError, match=r"'t' of sample 0 at step 10 .* longer horizon"):
        operator.rollout({"c": 1.5, "load": 1}, 12)


def test_a_saved_problem_keeps_its_histories(tmp_path):
    problem = heating()
    problem.save(tmp_path / "problem.h5", test_samples=3)
    saved = fx.load_problem(tmp_path / "problem.h5")
    torch.testing.assert_close(*(p.sample_roll_outs(4, seed=0) for p in (saved, problem)))
    torch.testing.assert_close(*(p.references(0, 2).schedule.at(5) for p in (saved, problem)))
    options = {"steps": 2, "out": tmp_path / "run", "quiet": True}
    assert fx.train(saved, **options).metrics["seen_in_training"] == []
    assert (tmp_path / "run" / "rollout.png").exists()
    other = heating(lambda s: {"load": fx.History(fx.Uniform(s.load, 0.5, 2), "steps", 0)})
    other.save(tmp_path / "other.h5", test_samples=3)
    with pytest.raises(fx.InputError, match="distributions differ"):
        fx.train(fx.load_problem(tmp_path / "other.h5"), resume=True, **options)


def test_a_series_in_a_file_is_not_taken_for_a_batch(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    trained().save("operator.h5")
    load = np.linspace(0.5, 2, 6)
    np.savez("in.npz", c=1.5, load=load)
    (tmp_path / "in.csv").write_text("c,load\n" + "".join(f"1.5,{x}\n" for x in load))
    series = trained().rollout({"c": 1.5}, 6, {"load": load})["mean"]
    batch = trained().rollout({"c": 1.5, "load": load}, 4)["mean"]
    for source in "in.npz", "in.csv":
        words = f"predict operator.h5 {source} out.csv --overwrite --steps"
        with pytest.raises(SystemExit):
            run(f"{words} 4".split())
        assert "pass --steps 6 --per-step load" in capsys.readouterr().err
        for flags, expected in ("6 --per-step load", series), ("4 --per-step", batch):
            run(f"{words} {flags}".split())
            with (tmp_path / "out.csv").open() as file:
                found = [float(row["mean"]) for row in csv.DictReader(file)]
            assert found == pytest.approx(expected.flatten().tolist(), abs=1e-3)
