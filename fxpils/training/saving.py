"""Does all of a run's finite-element work ahead of time, and writes it to one file."""

import dataclasses
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fxpils import memory
from fxpils.discrete.fields import Fields
from fxpils.discrete.problem import BaseProblem, batches_of_test
from fxpils.errors import InputError, SolveError
from fxpils.losses.preconditioned import PreconditionedLoss
from fxpils.losses.selection import NORMS, select_loss
from fxpils.models.operator import Operator
from fxpils.saved import FORMAT, SAMPLERS, SavedProblem
from fxpils.training.calibration import survey
from fxpils.training.ranks import world
from fxpils.training.settings import Settings


def save_problem(problem: BaseProblem, path: Path, around: Operator | None, **options: Any) -> None:
    """``Problem.save``, whose other options are those of a run. Rank 0 does the work."""
    settings = Settings(**options)
    world().on_first(lambda: _write(problem, path, around, settings))


def _write(problem: BaseProblem, path: Path, around: Operator | None, settings: Settings) -> None:
    _check(problem, path, settings)
    loss = select_loss(problem, settings.loss, settings.preconditioner, settings.schur_weight)
    assert isinstance(loss, PreconditionedLoss)
    if around is not None:
        loss.refresh(*survey(problem, around.on(problem)))
    metric, design = loss.metric.replayed(portable=True), loss.design
    if design.norm == "auto" and metric.preconditioners:
        design = dataclasses.replace(design, norm="mass" if metric.error_norm else "dual")
    if not isinstance(design.preconditioner, str | dict):
        design = dataclasses.replace(design, preconditioner=type(design.preconditioner).__name__)
    states = {*problem.signature.unknowns, *problem.signature.feedback}
    moves = metric.preconditioners and problem.jacobian_reads & states
    place = "generic states" if around is None else "an operator's predictions"
    count = settings.test_samples
    saved = SavedProblem(
        problem.discrete,
        problem.scales,
        problem.held_fixed,
        design,
        metric,
        place if moves else None,
        list(_tests(problem, count)),
        count,
    )
    FORMAT.write(path, saved)


def _check(problem: BaseProblem, path: Path, settings: Settings) -> None:
    if path.suffix.lower() not in (".h5", ".hdf5") or path.is_dir():
        raise InputError(f"Cannot save a problem as '{path}'. Name a file that ends in .h5.")
    if path.exists() and not settings.overwrite:
        raise InputError(f"'{path}' exists. Choose another name, or pass overwrite=True.")
    if settings.loss not in (names := [*NORMS, "plain"]):
        raise InputError(f"The loss {settings.loss!r} cannot be saved. Use one of {names}.")
    for name, sampler in problem.discrete.samplers.items():
        if type(sampler) not in SAMPLERS:
            raise InputError(
                f"The distribution of '{name}' is Python code, which cannot be saved. Draw many "
                "samples from it, and pass them to fx.Empirical."
            )
    signature = problem.signature
    inputs = sum(layout.size for layout in signature.inputs.values())
    size = 8 * settings.test_samples * (inputs + problem.discrete.horizon * signature.size)
    memory.require(size, "The test set", "Save fewer test samples.")
    path.parent.mkdir(parents=True, exist_ok=True)


def _tests(problem: BaseProblem, count: int) -> Iterator[tuple[Fields, list[Fields]] | str]:
    for index, size in batches_of_test(count):
        try:
            yield problem.test_case(index, size)
        except SolveError as error:
            warnings.warn(f"Test batch {index} is saved without a reference. {error}", stacklevel=1)
            yield str(error)


def fitted_settings(problem: SavedProblem, settings: Settings) -> Settings:
    """The settings with the file's values in place of defaults that it cannot honour."""
    held, defaults = problem.test_samples, Settings()
    if held < settings.test_samples != defaults.test_samples:
        raise InputError(
            f"This problem was saved with {held} test samples, not {settings.test_samples}. Ask "
            "for no more than that, or save it with more."
        )
    if settings.schur_weight == defaults.schur_weight:
        settings = dataclasses.replace(settings, schur_weight=problem.design.schur_weight)
    return dataclasses.replace(settings, test_samples=min(held, settings.test_samples))


def describe_saved(problem: SavedProblem) -> Iterator[tuple[str, str]]:
    yield "Saved with", ", ".join(f"{k}={v!r}" for k, v in vars(problem.design).items())
    if problem.frozen_at:
        yield "Linearised", f"once, at {problem.frozen_at}; training cannot refresh that"
    text = f"{problem.test_samples} samples of {problem.discrete.horizon} step(s)"
    failed = sum(isinstance(case, str) for case in problem.tests)
    yield "Test set", text + (f"; {failed} batch(es) have no reference" if failed else "")
