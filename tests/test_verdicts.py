"""A failure stays with the weights and names its cause, and no exception loses the operator."""

import signal

import numpy as np
import pytest
import tiny
import torch
import ufl

import fxpils as fx
from fxpils.training.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore:.*Training failed")


@pytest.fixture(scope="module")
def problem():
    return tiny.diffusion()


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    for name in ("save_curve", "save_example"):
        monkeypatch.setattr(RunFolder, name, lambda *_: None)


def train(problem, model=None, **options):
    options = {"steps": 1, "test_samples": 8, "quiet": True} | options
    return fx.train(problem, model or tiny.network(problem), **options)


@pytest.mark.parametrize("lost", [None, "operator.h5"])
def test_resuming_without_a_test_keeps_a_failure(problem, tmp_path, lost):
    first = train(problem, out=tmp_path).metrics
    if lost:
        (tmp_path / lost).unlink()
    train(problem, out=tmp_path, resume=True, test_samples=0)
    with pytest.warns(match="Training failed"):
        metrics = fx.load(tmp_path).metrics
    assert metrics["failed"] and metrics["warning"] == first["warning"]
    assert lost or metrics["test_error"] == first["test_error"]


def test_neither_a_kinder_test_nor_a_report_clears_the_same_weights(problem, tmp_path, monkeypatch):
    train(problem, out=tmp_path)
    monkeypatch.setattr("fxpils.training.evaluation.FAILURE", 100)
    train(problem, out=tmp_path, resume=True, report=lambda *_: {"failed": False})
    assert fx.load(tmp_path).metrics["failed"]


def test_only_more_training_and_a_test_together_clear_a_failure(problem, tmp_path):
    moved = train(problem).on(tiny.diffusion(cells=5))
    untested = train(problem, moved, steps=100, test_samples=0, out=tmp_path)
    assert untested.metrics["failed"] and "not tested again" in untested.metrics["warning"]
    assert train(problem, fx.load(tmp_path), test_samples=0).metrics["failed"]
    tested = train(problem, moved, steps=100, out=tmp_path, resume=True).metrics
    assert tested["test_error"]["u"] < 0.2 and not tested["failed"] and "warning" not in tested


def test_a_failure_on_the_default_budget_is_an_error_with_the_operator(problem, monkeypatch):
    monkeypatch.setattr("fxpils.training.recipe.DEFAULT_STEPS", 1)
    with pytest.raises(fx.TrainingError, match=r"still falling.*\.operator") as caught:
        train(problem, steps=None)
    assert caught.value.operator.metrics["failed"]
    monkeypatch.setattr("fxpils.training.recipe.DEFAULT_STEPS", 100)
    assert train(problem, steps=None).metrics["test_error"]["u"] < 0.2


def test_one_sample_is_judged_by_its_rise_and_not_by_its_level(square):
    s = square()
    F = (s.laplace + (s.u - 293 - s.f) * s.v * 100) * ufl.dx
    problem = fx.Problem(F, s.u, inputs={"f": fx.GaussianField(s.f, 0.3)})
    metrics = train(problem, test_samples=1).metrics
    assert metrics["test_error"]["u"] < 0.02 and metrics["failed"]


class Gain(torch.nn.Module):
    """Its standardized input times a constant, whatever training does."""

    def __init__(self, gain):
        super().__init__()
        self.gain, self.idle = gain, torch.nn.Parameter(torch.zeros(1))

    def forward(self, inputs):
        return {"u": self.gain * inputs["f"] + 0 * self.idle}


def test_a_roll_out_that_blows_up_is_named():
    problem = tiny.diffusion(transient=True)
    assert "-fold over the roll-out" in train(problem, Gain(10)).metrics["warning"]


def test_a_loss_that_stalls_and_a_missing_preconditioner_are_named(problem):
    options = {"steps": 40, "training_samples": 8}
    assert "stalled" in train(problem, Gain(0), **options).metrics["warning"]
    warning = train(problem, Gain(0), preconditioner="none", **options).metrics["warning"]
    assert "preconditioner is none" in warning


def test_skipped_steps_are_named(problem):
    model, steps = Gain(0), iter(range(100))
    model.register_forward_pre_hook(
        lambda m, _: setattr(m, "gain", np.nan if m.training and next(steps) % 4 == 1 else 0)
    )
    assert "5 of 20 steps were skipped" in train(problem, model, steps=20).metrics["warning"]


def test_bad_samples_at_the_end_of_a_range_are_named(square):
    s = square()
    F = (s.laplace - s.c**-8 * s.f * s.v) * ufl.dx
    inputs = {"f": fx.Uniform(s.f, 1, 1.1), "c": fx.Uniform(s.c, 0.1, 1)}
    warning = train(fx.Problem(F, s.u, [s.wall], inputs), test_samples=32).metrics["warning"]
    assert "the low end of 'c'" in warning


def test_too_few_rows_are_named(square):
    s = square()
    x = s.V.tabulate_dof_coordinates()[:, 0]
    load = fx.Empirical(s.f, [np.sin(np.pi * x) / 4, np.sin(2 * np.pi * x)])
    problem = fx.Problem((s.laplace - s.f * s.v) * ufl.dx, s.u, [s.wall], {"f": load})
    warning = train(problem, steps=100).metrics["warning"]
    assert "loss is small" in warning and "training rows of 'f'" in warning


def fail_with(error):
    def fail(*_, **__):
        if isinstance(error, int):
            signal.raise_signal(error)
        raise error

    return fail


@pytest.mark.parametrize(
    ("place", "error", "kind"),
    [
        ("test", signal.SIGINT, KeyboardInterrupt),
        ("test", signal.SIGTERM, KeyboardInterrupt),
        ("test", MemoryError(), MemoryError),
        ("save_operator", OSError(28, "No space left on device"), OSError),
        ("save_example", ValueError(), ValueError),
        ("report", SystemExit(), SystemExit),
    ],
)
def test_an_exception_after_the_steps_has_the_trained_operator(
    problem, tmp_path, monkeypatch, place, error, kind
):
    expected, handler = train(problem, steps=3).state_dict(), signal.getsignal(signal.SIGTERM)
    if place == "test":
        monkeypatch.setattr(problem, "references", fail_with(error))
    elif place != "report":
        monkeypatch.setattr(RunFolder, place, fail_with(error))
    with pytest.raises(kind) as caught:
        train(problem, steps=3, out=tmp_path, report=fail_with(error))
    torch.testing.assert_close(caught.value.operator.state_dict(), expected, rtol=0, atol=0)
    assert caught.value.operator.metrics["steps"] == 3
    assert signal.getsignal(signal.SIGTERM) == handler
