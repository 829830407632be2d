"""A whole run: set-up, training, the test and the report."""

import dataclasses
import difflib
import json
import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from fxpils import memory
from fxpils.base import BaseProblem
from fxpils.core.problem import TEST_BATCH
from fxpils.core.protocols import Loss
from fxpils.errors import Error, InputError, TrainingError
from fxpils.losses.projected import ProjectedLoss
from fxpils.losses.selection import select_loss
from fxpils.networks.stepper import Stepper
from fxpils.operator import Operator
from fxpils.ranks import Ranks, world
from fxpils.training.checkpoint import Checkpoints, network_sizes
from fxpils.training.display import (
    Display,
    describe_metrics,
    describe_problem,
    describe_set_up,
    table,
)
from fxpils.training.fingerprint import (
    PER_RANK,
    Run,
    require_same_facts,
    require_same_run,
    setting_facts,
)
from fxpils.training.folder import RunFolder, claimed
from fxpils.training.loop import Trainer
from fxpils.training.machine import (
    check_training_memory,
    select_device,
    sharing_cores,
    tuned_for_steps,
)
from fxpils.training.recipe import default_steps
from fxpils.training.report import choices, measure_errors, training_metrics, with_verdict
from fxpils.training.settings import Settings
from fxpils.training.start import default_network, operator_to_train
from fxpils.training.stopping import Interrupted, TrainingWarning, deferred_signals, keeping

VERDICT = ("failed", "failure", "warning")
"""The metrics that a user's report cannot take back."""
TEST_COPIES = 2  # Of a batch's roll-outs: the references, and single ones to compare and show.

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

    Raises:
        TrainingError: If the loss diverges, or if the operator fails its test and no budget was
            given. Like any exception after the set-up, it has the operator as ``.operator``.
    """
    ranks = world()
    # This also refuses what is no problem.
    summary = _on_each(ranks, lambda: table(describe_problem(problem)))
    given = _on_each(ranks, lambda: _settings(options))
    require_same_facts(setting_facts(given, PER_RANK), ranks)
    settings = _on_each(ranks, lambda: _with_defaults(given, problem))
    display = Display(settings.quiet or ranks.rank > 0)
    device = select_device(settings.device, ranks)
    with ExitStack() as stack:
        folder = _claim(settings, ranks, stack)
        stack.enter_context(sharing_cores(ranks))
        display.print(summary)
        earlier = (
            ranks.on_first(lambda: network_sizes(folder.checkpoint))
            if folder and settings.resume
            else {}
        )
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            tuned_for_steps(device),
        ):
            run, operator = _on_each(
                ranks, lambda: _set_up(problem, model, settings, earlier, device, display)
            )
            require_same_run(run, operator.scales, ranks)
            checkpoints = Checkpoints(folder.checkpoint, run, operator, ranks) if folder else None
            operator = checkpoints.operator if checkpoints else operator
            trainer = Trainer(problem, operator.to(device), run.loss, run.settings, ranks)
            stack.enter_context(keeping(operator))
            _take_steps(trainer, folder, checkpoints, display)
        _finish(trainer, folder, checkpoints, display, report)
        _announce(trainer, given)
    return operator


def _on_each[T](ranks: Ranks, job: Callable[[], T]) -> T:
    """Do a job on every rank. An ``Error`` on any is raised on all, so that none waits."""
    try:
        result = job()
    except Error as error:
        ranks.collect(error)
        raise
    for failure in filter(None, ranks.collect(cast(Error | None, None))):
        raise failure
    return result


def _settings(options: dict[str, Any]) -> Settings:
    names = [field.name for field in dataclasses.fields(Settings)]
    for name in options.keys() - names:
        similar = difflib.get_close_matches(name, names) or names
        raise InputError(f"fx.train has no option '{name}'. Did you mean one of {similar}?")
    settings = Settings(**options)
    if settings.resume and settings.out is None:
        raise InputError("There is nothing to resume without a folder. Name it with out=.")
    return settings


def _with_defaults(settings: Settings, problem: BaseProblem) -> Settings:
    """The settings, with the defaults that depend on the problem filled in."""
    count = problem.test_size(settings.test_samples)
    states = min(count, TEST_BATCH) * problem.discrete.horizon
    size = 8 * TEST_COPIES * states * problem.signature.size
    memory.require(size, "The test", "Use a shorter horizon, a coarser mesh or fewer test samples.")
    return dataclasses.replace(
        settings,
        schur_weight=problem.schur_weight(settings.schur_weight),
        test_samples=count,
    )


def _claim(settings: Settings, ranks: Ranks, stack: ExitStack) -> RunFolder | None:
    """Rank 0 holds the folder's lock, and it alone writes there."""
    if settings.out is None:
        return None
    claim = claimed(Path(settings.out), settings.overwrite, settings.resume)
    return ranks.on_first(lambda: stack.enter_context(claim))


def _set_up(
    problem: BaseProblem,
    model: Any,
    settings: Settings,
    earlier: dict[str, Any],
    device: torch.device,
    display: Display,
) -> tuple[Run, Operator]:
    """The work that each rank does alone: scales, network and loss."""
    if settings.batch < (size := world().size):
        raise InputError(
            f"A batch of {settings.batch} leaves some of the {size} ranks idle. Set --batch "
            "to a multiple of the number of ranks."
        )
    display.print(table(describe_set_up(problem)))
    torch.default_generator.manual_seed(int(settings.seed))
    model = default_network(problem, settings) if model is None else model
    operator = operator_to_train(problem, model, settings.loss, earlier)
    assert settings.schur_weight is not None  # _with_defaults has filled it in.
    choice = (settings.loss, settings.preconditioner, settings.schur_weight)
    reduction = problem.survey().responses.reduction
    if reduction and isinstance(operator.model, Stepper) and choice[:2] == ("auto", "auto"):
        loss: Loss = ProjectedLoss(problem, reduction)
    else:
        loss = select_loss(problem, *choice, replay=settings.replay or device.type == "cuda")
    if not (settings.steps or settings.minutes):
        settings = dataclasses.replace(
            settings, steps=default_steps(operator.model, loss, problem.survey())
        )
    if device.type == "cpu":
        check_training_memory(
            problem, operator.cpu(), loss.to("cpu"), math.ceil(settings.batch / size)
        )
    return Run(problem, operator.model, loss, settings), operator


def _take_steps(
    trainer: Trainer, folder: RunFolder | None, checkpoints: Checkpoints | None, display: Display
) -> None:
    display.print(table((k.capitalize(), v) for k, v in choices(trainer).items()))
    operator = trainer.operator
    operator.metrics = {}
    if checkpoints and trainer.settings.resume:
        resumed = checkpoints.resume(trainer)
        found = f"from step {len(trainer.losses):,}" if resumed else "no checkpoint yet"
        display.print(table([("Resuming", found)]))
    was_tested = trainer.progress >= 1 and "tested_samples" in operator.metrics
    with deferred_signals() as received:
        try:
            with (
                display.bar("Training", trainer.progress) as advance,
                closing(trainer.run()) as steps,
            ):
                for _ in steps:
                    state = f"step {len(trainer.losses):,}, loss {trainer.recent_loss:.2e}"
                    advance(trainer.progress, state)
                    if any(trainer.ranks.collect(received())):
                        break
                    if checkpoints and checkpoints.is_due(trainer):
                        checkpoints.save(trainer)
        finally:
            if not was_tested:
                _mark_unfinished(trainer, resumable=folder is not None)
        if checkpoints:
            checkpoints.save(trainer)
        operator.set_limits(trainer.problem.discrete)
        if folder and not was_tested:  # The test can take long, or be cut short.
            trainer.ranks.on_first(lambda: folder.save_operator(operator))
        stop = max(trainer.ranks.collect(received()))
    if stop:
        raise Interrupted(operator.metrics.get("warning", "The run was stopped."), stop, operator)


def _mark_unfinished(trainer: Trainer, resumable: bool) -> None:
    """Give the operator its metrics so far, with a warning that ``_finish`` takes back."""
    stage = f"at {trainer.progress:.0%} of training" if trainer.progress < 1 else "before its test"
    advice = " Go on with --resume (resume=True)." if resumable else ""
    warning = f"The run is unfinished: it stopped {stage}.{advice}"
    trainer.operator.metrics = with_verdict(
        training_metrics(trainer) | {"warning": warning}, trainer
    )


def _finish(
    trainer: Trainer,
    folder: RunFolder | None,
    checkpoints: Checkpoints | None,
    display: Display,
    report: Report | None,
) -> None:
    operator, failure = trainer.operator, trainer.history.failure
    errors, example = measure_errors(trainer, display)
    if errors or "tested_samples" not in operator.metrics:  # Else an earlier test's figures stay.
        operator.metrics = with_verdict(training_metrics(trainer) | errors, trainer)
    display.print(table(describe_metrics(operator.metrics)))
    if folder is None or checkpoints is None:
        return
    if trainer.history.failure or failure:
        checkpoints.save(trainer)

    def save() -> None:
        folder.save_operator(operator)
        folder.save_curve(trainer.losses)
        if example:
            folder.save_example(operator, example)
        folder.publish()
        if report and (further := report(trainer.problem, operator.lenient(), folder.path)):
            further = json.loads(json.dumps(further, default=_plain))
            display.print(table(further.items()))
            kept = VERDICT if trainer.history.failure else ()
            operator.metrics |= {key: value for key, value in further.items() if key not in kept}
            folder.save_operator(operator)

    trainer.ranks.on_first(save)
    display.print(table([("Saved to", folder.path)]))


def _announce(trainer: Trainer, given: Settings) -> None:
    """A budget that was given may be meant as a trial, but the default one has to succeed."""
    warning = trainer.operator.metrics.get("warning")
    if trainer.history.failure and not (given.steps or given.minutes):
        place = f"saved in '{given.out}'" if given.out else "this error's .operator"
        raise TrainingError(f"{warning} The operator is {place}.")
    if warning and trainer.ranks.rank == 0:
        warnings.warn(warning, TrainingWarning, stacklevel=3)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
