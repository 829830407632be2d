"""A whole run: set-up, training, the test and the report."""

import dataclasses
import difflib
import json
import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxpils.discrete.problem import BaseProblem
from fxpils.errors import InputError
from fxpils.losses.selection import select_loss
from fxpils.models.creation import operator_to_train
from fxpils.models.operator import Operator
from fxpils.ranks import Ranks, world
from fxpils.training.checkpoint import Checkpoints
from fxpils.training.display import Display, describe_metrics, describe_problem, table
from fxpils.training.folder import RunFolder, claimed
from fxpils.training.loop import Trainer
from fxpils.training.machine import select_device, sharing_cores, tuned_for_steps
from fxpils.training.memory import check_training_memory
from fxpils.training.report import choices, measure_errors, training_metrics
from fxpils.training.settings import DEFAULT_STEPS, ROLL_OUT_STEPS, Settings
from fxpils.training.stopping import Interrupted, TrainingWarning, deferred_signals

Report = Callable[[Any, Operator, Path], dict[str, Any] | None]


def train(
    problem: BaseProblem,
    model: nn.Module | str | None = None,
    *,
    report: Report | None = None,
    **options: Any,
) -> Operator:
    """Train an operator for ``problem``, test it, and save it if ``out`` is given.

    Under ``mpirun`` every rank makes the same call, and each gets the operator.

    Args:
        problem: The problem, or one from ``fx.load_problem``.
        model: The name of a built-in network; any module from standardized fields to
            standardized fields; or an ``Operator``, to go on training a copy of it.
        report: Takes the problem, the tested operator and the folder; returns further metrics.
        options: ``steps``, ``minutes``, ``seed``, ``out`` and the other fields of ``Settings``.
            ``preconditioner`` takes all that ``PreconditionedLoss`` does, and ``loss`` a module
            with a ``per_sample`` method too.
    """
    summary = table(describe_problem(problem))  # This also refuses what is no problem.
    ranks, settings = world(), _settings(problem, options)
    display = Display(settings.quiet or ranks.rank > 0)
    device = select_device(settings.device, ranks)
    with ExitStack() as stack:
        folder = _claim(settings, ranks, stack)
        stack.enter_context(sharing_cores(ranks))
        display.print(summary)
        with torch.random.fork_rng([device] if device.type == "cuda" else []), tuned_for_steps():
            trainer = _trainer(problem, model, settings, ranks, device)
            _take_steps(trainer, folder, display)
        _finish(trainer, folder, display, report)
    operator = trainer.operator
    if "warning" in operator.metrics and ranks.rank == 0:
        warnings.warn(operator.metrics["warning"], TrainingWarning, stacklevel=2)
    return operator


def _settings(problem: BaseProblem, options: dict[str, Any]) -> Settings:
    """The options, checked, with the defaults that depend on the problem filled in."""
    names = [field.name for field in dataclasses.fields(Settings)]
    for name in options.keys() - names:
        similar = difflib.get_close_matches(name, names) or names
        raise InputError(f"fx.train has no option '{name}'. Did you mean one of {similar}?")
    settings = Settings(**options)
    if settings.resume and settings.out is None:
        raise InputError("There is nothing to resume without a folder. Name it with out=.")
    usual = ROLL_OUT_STEPS if problem.signature.feedback else DEFAULT_STEPS
    return dataclasses.replace(
        settings,
        steps=settings.steps or (None if settings.minutes else usual),
        schur_weight=problem.schur_weight(settings.schur_weight),
        test_samples=problem.test_size(settings.test_samples),
    )


def _claim(settings: Settings, ranks: Ranks, stack: ExitStack) -> RunFolder | None:
    """Rank 0 holds the folder's lock, and it alone writes there."""
    if settings.out is None:
        return None
    claim = claimed(Path(settings.out), settings.overwrite, settings.resume)
    return ranks.on_first(lambda: stack.enter_context(claim))


def _trainer(
    problem: BaseProblem, model: Any, settings: Settings, ranks: Ranks, device: torch.device
) -> Trainer:
    if settings.batch < ranks.size:
        raise InputError(
            f"A batch of {settings.batch} leaves some of the {ranks.size} ranks idle. Set --batch "
            "to a multiple of the number of ranks."
        )
    torch.default_generator.manual_seed(int(settings.seed))
    operator = operator_to_train(problem, model)
    assert settings.schur_weight is not None  # _settings has filled it in.
    choice = (settings.loss, settings.preconditioner, settings.schur_weight)
    loss = select_loss(problem, *choice, replay=settings.replay or device.type == "cuda")
    if device.type == "cpu":
        check_training_memory(problem, operator.cpu(), loss, math.ceil(settings.batch / ranks.size))
    return Trainer(problem, operator.to(device), loss.to(device), settings, ranks)


def _take_steps(trainer: Trainer, folder: RunFolder | None, display: Display) -> None:
    display.print(table((k.capitalize(), v) for k, v in choices(trainer).items()))
    checkpoints = Checkpoints(trainer, folder.checkpoint) if folder else None
    if checkpoints and trainer.settings.resume:
        found = (
            f"from step {len(trainer.losses):,}" if checkpoints.resume() else "no checkpoint yet"
        )
        display.print(table([("Resuming", found)]))
    was_over = trainer.progress >= 1  # Its folder may then hold a test's figures.
    with deferred_signals() as received:
        with display.bar("Training", trainer.progress) as advance, closing(trainer.run()) as steps:
            for _ in steps:
                state = f"step {len(trainer.losses):,}, loss {trainer.recent_loss:.2e}"
                advance(trainer.progress, state)
                if any(trainer.ranks.collect(received())):
                    break
                if checkpoints and checkpoints.due:
                    checkpoints.save()
        if checkpoints:
            checkpoints.save()
        stop = max(trainer.ranks.collect(received()))
        _mark_unfinished(trainer, resumable=folder is not None)
        if folder and not was_over:  # The test can take long, or be cut short.
            trainer.ranks.on_first(lambda: folder.save_operator(trainer.operator))
    if stop:
        raise Interrupted(trainer.operator.metrics["warning"], stop, trainer.operator)


def _mark_unfinished(trainer: Trainer, resumable: bool) -> None:
    """Give the operator its metrics so far, with a warning that ``_finish`` takes back."""
    stage = f"at {trainer.progress:.0%} of training" if trainer.progress < 1 else "before its test"
    advice = " Go on with --resume (resume=True)." if resumable else ""
    warning = f"The run is unfinished: it stopped {stage}.{advice}"
    trainer.operator.metrics = training_metrics(trainer) | {"warning": warning}


def _finish(
    trainer: Trainer, folder: RunFolder | None, display: Display, report: Report | None
) -> None:
    operator = trainer.operator
    errors, example = measure_errors(trainer, display)
    del operator.metrics["warning"]
    operator.metrics |= errors
    display.print(table(describe_metrics(operator.metrics)))
    if folder is None:
        return

    def save() -> None:
        folder.save_operator(operator)
        folder.save_curve(trainer.losses)
        if example:
            folder.save_example(operator, example)
        folder.publish()
        if report and (further := report(trainer.problem, operator, folder.path)):
            further = json.loads(json.dumps(further, default=_plain))
            display.print(table(further.items()))
            operator.metrics |= further
            folder.save_operator(operator)

    trainer.ranks.on_first(save)
    display.print(table([("Saved to", folder.path)]))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
