"""``fx.train`` in one process."""

import json
import math

import numpy as np
import pytest
import tiny
import torch
import ufl
from dolfinx import fem
from torch import nn

import fxpils as fx
from fxpils.core import batches
from fxpils.ranks import Ranks
from fxpils.solvers.factorisation import IndividualMetric
from fxpils.solvers.metric import solution_norm
from fxpils.training.loop import Trainer
from fxpils.training.samples import Samples
from fxpils.training.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore::fxpils.training.stopping.TrainingWarning")


@pytest.fixture(scope="module")
def problem():
    return tiny.diffusion()


class Dense(nn.Module):
    """A user's network, which can be made to go wrong at chosen steps."""

    def __init__(self, size=49, dropout=0.0, fault=lambda model, step, u: u):
        super().__init__()
        self.linear, self.unused = nn.Linear(size, size), nn.Linear(3, 3)
        nn.init.zeros_(self.linear.weight), nn.init.zeros_(self.linear.bias)
        self.dropout, self.fault, self.steps = nn.Dropout(dropout), fault, 0

    def forward(self, inputs):
        u = self.linear(self.dropout(inputs["f"]))
        self.steps += self.training
        return {"u": self.fault(self, self.steps, u) if self.training else u}


def train(problem, model=None, **options):
    options = {"steps": 5, "test_samples": 0, "quiet": True} | options
    return fx.train(problem, model or Dense(), **options)


def strict_json(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize(("transient", "steps"), [(False, 2), (True, 4)])
def test_a_time_step_has_a_default_budget_of_its_own(monkeypatch, transient, steps):
    monkeypatch.setattr("fxpils.training.recipe.DEFAULT_STEPS", 2)
    monkeypatch.setattr("fxpils.training.recipe.ROLL_OUT_STEPS", 4)
    problem = tiny.diffusion(transient=transient)
    assert train(problem, steps=None).metrics["steps"] == steps
    assert train(problem, steps=None, minutes=1e-4).metrics["configuration"]["steps"] is None


def test_run_reports_its_choices_and_fills_its_folder(problem, tmp_path, capsys):
    options = {"steps": np.int64(120), "test_samples": 12, "out": tmp_path, "quiet": False}
    operator = train(problem, tiny.network(problem), **options)
    text = capsys.readouterr().out
    for words in ("49 dofs, 24 constrained", "contraction", "s left", "12 unseen", "Saved to"):
        assert words in text
    assert "\x1b" not in text and "WARNING" not in text
    assert {p.name for p in tmp_path.glob("[!.]*")} == {
        "operator.h5",
        "checkpoint.h5",
        "metrics.json",
        "training.png",
        "prediction.png",
        "prediction.xdmf",
        "prediction.xdmf.h5",
    }
    metrics = strict_json(tmp_path / "metrics.json")
    assert metrics["steps"] == metrics["configuration"]["steps"] == 120
    assert metrics["test_error"]["u"] < 0.2 and not metrics["failed"]
    assert metrics["skipped_steps"] == 0 and metrics["versions"]["torch"] == torch.__version__
    inputs = problem.sample(2, seed=1)
    assert torch.equal(fx.load(tmp_path)(inputs)["u"], operator(inputs)["u"])


def test_terminal_gets_a_live_bar(problem, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    train(problem, quiet=False)
    text = capsys.readouterr().out
    assert "━" in text and "s left" not in text


def test_errors_match_dolfinx_integrals(problem):
    operator = train(problem, steps=30, test_samples=11)
    cases = [problem.discrete.test_inputs(0, 8), problem.discrete.test_inputs(1, 3)]
    inputs = {"f": torch.cat([case["f"] for case in cases])}
    exact, predicted = problem.solve(inputs)["u"].numpy(), operator(inputs)["u"].numpy()
    w = fem.Function(problem.unknowns["u"].function_space)
    square = fem.form(w**2 * ufl.dx)

    def squares(rows):
        values = []
        for w.x.array[:] in rows:
            values.append(fem.assemble_scalar(square))
        return np.array(values)

    errors = np.sqrt(squares(predicted - exact) / squares(exact))
    ratio = np.sqrt(squares(predicted - exact).mean() / squares(exact - exact.mean(0)).mean())
    assert operator.metrics["test_error"]["u"] == pytest.approx(errors.mean(), rel=1e-5)
    assert operator.metrics["worst_error"]["u"] == pytest.approx(errors.max(), rel=1e-5)
    assert operator.metrics["error_over_variation"]["u"] == pytest.approx(ratio, rel=1e-5)


def test_operator_no_better_than_the_mean_is_a_failure(problem, capsys):
    with pytest.warns(UserWarning, match="barely beats the mean"):
        operator = train(problem, steps=1, test_samples=8, quiet=False)
    assert operator.metrics["failed"] and "still falling" in capsys.readouterr().out


def test_metrics_stay_strict_json_when_predictions_are_not_finite(problem, tmp_path):
    model = Dense()
    model.register_forward_hook(lambda m, _, y: None if m.training else {"u": y["u"] * math.nan})
    train(problem, model, test_samples=2, out=tmp_path)
    metrics = strict_json(tmp_path / "metrics.json")
    assert metrics["test_error"]["u"] is None and metrics["failed"]
    assert "NaN or infinite for 2 of 2" in metrics["warning"]


@pytest.mark.parametrize("failing", [[9], [2, 3, 11], range(12)])
def test_failed_reference_solve_costs_only_its_sample(problem, tmp_path, monkeypatch, failing):
    tested, solve = 12 - len(failing), problem.newton.solve
    drawn = batches.concatenate(problem.discrete.test_inputs(index, 8) for index in (0, 1))
    name = next(iter(drawn))

    def sometimes(inputs, *states):
        if any(np.array_equal(inputs[name], drawn[name][row]) for row in failing):
            raise fx.SolveError("Newton's method did not converge")
        return solve(inputs, *states)

    monkeypatch.setattr(problem.newton, "solve", sometimes)
    train(problem, test_samples=12, out=tmp_path)
    warning = f"Only {tested} of 12 .* test sample {failing[0]} .* did not converge"
    with pytest.warns(UserWarning, match=warning):
        assert fx.load(tmp_path, Dense()).metrics["tested_samples"] == tested


@pytest.mark.parametrize("optimizer", ["soap", "adam"])
def test_run_repeats_exactly_with_dropout_and_unused_parameters(problem, optimizer):
    models = [Dense(dropout=0.2) for _ in range(3)]
    unused, state = models[0].unused.weight.clone(), torch.get_rng_state()
    for model, seed in zip(models, (1, 1, 2), strict=True):
        operator = train(problem, model, seed=seed, optimizer=optimizer)
    assert torch.equal(models[0].linear.weight, models[1].linear.weight)
    assert not torch.equal(models[0].linear.weight, models[2].linear.weight)
    assert torch.equal(models[0].unused.weight, unused)
    assert torch.equal(torch.get_rng_state(), state) and not operator.model.training


def test_default_network_repeats_exactly(problem):
    inputs = problem.sample(2, seed=0)
    first, second = (train(problem, "lattice", steps=2)(inputs)["u"] for _ in range(2))
    assert torch.equal(first, second)


def test_replayed_cycle_trains_like_petscs(problem):
    losses = [
        train(problem, preconditioner="gamg", optimizer="adam", replay=replay).metrics["final_loss"]
        for replay in (False, True)
    ]
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)


def test_time_budget_ends_the_run(problem):
    metrics = train(problem, steps=None, minutes=0.002).metrics
    assert metrics["train_seconds"] >= 0.12 and metrics["steps"] >= 1


def test_fixed_set_is_visited_in_shuffled_epochs(problem):
    settings = Settings(batch=4, training_samples=6)
    samples = Samples(problem.discrete, problem.scales, settings, Ranks(), torch.device("cpu"))
    drawn = torch.cat([samples.draw(step)["f"] for step in range(6)])
    epochs = drawn.unique(dim=0, return_inverse=True)[1].view(4, 6).tolist()
    assert all(sorted(epoch) == list(range(6)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) > 1
    assert torch.equal(samples.draw(1)["f"], drawn[4:8])


def spoil_batch(model, step, u):
    return u * math.nan if step == 70 else u


def spoil_gradient(model, step, u):
    return u + (u - u.detach()).abs().sqrt() if step == 70 else u


def spoil_weights(model, step, u):
    if step == 70:
        model.linear.bias.data += 1e3
    return u


@pytest.mark.parametrize(
    ("fault", "skipped", "returns"),
    [(spoil_batch, 1, 0), (spoil_gradient, 1, 0), (spoil_weights, 3, 1)],
)
def test_bad_steps_are_survived(problem, fault, skipped, returns):
    metrics = train(problem, Dense(fault=fault), steps=200, rate=0.1, test_samples=8).metrics
    assert (metrics["skipped_steps"], metrics["recoveries"]) == (skipped, returns)
    assert metrics["test_error"]["u"] < 0.05


def test_a_bad_last_batch_costs_only_its_step(problem):
    before = []

    def fault(model, step, u):
        before.append(model.linear.weight.detach().clone())
        return spoil_batch(model, step, u)

    operator = train(problem, Dense(fault=fault), steps=70)
    assert operator.metrics["skipped_steps"] == 1
    assert torch.equal(operator.model.linear.weight, before[69])


def test_weights_that_the_last_steps_spoil_are_not_kept(problem):
    metrics = train(problem, Dense(fault=spoil_weights), steps=71, rate=0.1, test_samples=8).metrics
    assert metrics["test_error"]["u"] < 0.5


def test_a_singular_sample_is_left_out_of_its_step(square):
    s = square()
    rows = fx.Sampled(s.c, lambda count, rng: rng.uniform(1, 2, count) * (rng.random(count) > cut))
    cut, inputs = 0, {"f": fx.SineSeries(s.f, modes=2), "c": rows}
    problem = fx.Problem((s.c * s.laplace - s.f * s.v) * ufl.dx, s.u, [s.wall], inputs)
    loss, zero = fx.PreconditionedLoss(problem), {"u": torch.zeros(1, 49)}
    norm = solution_norm(problem.signature, problem.scales)
    loss.metric = IndividualMetric(lambda sample: problem.linearize(zero, sample), norm, 100)
    cut = 0.3
    operator = train(problem, loss=loss, steps=60, rate=0.1)
    assert operator.metrics["skipped_samples"] > 60 and operator.metrics["skipped_steps"] == 0
    cut = 0
    sample = problem.sample(8, seed=0)
    exact = problem.solve(sample)["u"]
    assert (operator(sample)["u"] - exact).norm() < 0.4 * exact.norm()


class Weighted(nn.Module):
    """A user's loss with a buffer, which a refresh rescales."""

    def __init__(self, problem):
        super().__init__()
        self.residual = problem.residual
        self.register_buffer("weights", torch.ones(49))

    def per_sample(self, solution, inputs):
        return (self.weights * self.residual(solution, inputs)["u"]).square().sum(dim=1)

    def refresh(self, solution, inputs):
        self.weights *= 1024


def test_the_loss_stays_relative_to_a_constants_when_a_refresh_changes_its_norm():
    problem = tiny.diffusion(nonlinear=True)
    loss = Weighted(problem)
    metrics = train(problem, loss=loss, steps=60, rate=1e-9).metrics
    assert loss.weights[0] > 1 and 0.3 < metrics["final_loss"] < 3


def test_a_loss_with_a_buffer_is_calibrated_and_then_joins_the_network_on_its_device(problem):
    operator = fx.Operator(Dense().to("meta"), problem.signature, problem.scales)
    trainer = Trainer(problem, operator, Weighted(problem), Settings(steps=1))
    assert trainer.loss.weights.is_meta


@pytest.mark.parametrize("steps", [10, 1000])
def test_lasting_divergence_fails(problem, tmp_path, steps):
    with pytest.raises(fx.TrainingError, match=r"diverged.*Lower the learning rate"):
        train(problem, steps=steps, rate=1e9, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"step": 3}, "no option 'step'.*steps"),
        ({"steps": 0}, "whole number"),
        ({"minutes": math.nan}, "positive"),
        ({"optimizer": "sgd"}, "no optimizer"),
        ({"device": "cuda:99"}, "no device"),
        ({"resume": True}, "without a folder"),
        ({"training_samples": 10**13}, "memory"),
        ({"batch": 10**13}, "memory"),
        ({"test_samples": 10**13}, "limit is 1,000,000"),
    ],
)
def test_wrong_options_are_refused(problem, options, words):
    with pytest.raises(fx.InputError, match=words):
        train(problem, **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_agrees_with_the_host():
    problem = tiny.diffusion(nonlinear=True, transient=True)
    errors = [
        train(problem, tiny.network(problem), device=device, test_samples=8).metrics["test_error"]
        for device in ("cpu", "cuda")
    ]
    assert errors[1] == pytest.approx(errors[0], rel=0.05)


def test_preconditioner_cures_the_stall_on_stokes():
    from fxpils.problems.stokes import stokes

    problem, errors = stokes(size=0.2, modes=2), {}
    for name in ("auto", "none"):
        torch.manual_seed(0)
        model = fx.LatticeNet(problem, shape=(8, 8), width=16, depth=1)
        operator = train(problem, model, steps=200, preconditioner=name, test_samples=8)
        errors[name] = operator.metrics["test_error"]["u"]
    assert errors["auto"] < errors["none"] / 5


@pytest.mark.parametrize(("dofs", "count"), [(10**9, 256), (49 * 30, 24), (49, 8)])
def test_the_default_test_is_smaller_on_a_large_mesh(problem, monkeypatch, dofs, count):
    monkeypatch.setattr("fxpils.base.TESTED_DOFS", dofs)
    with pytest.warns(match="Training failed"):
        metrics = train(problem, steps=1, test_samples=None).metrics
    assert metrics["tested_samples"] == metrics["configuration"]["test_samples"] == count
