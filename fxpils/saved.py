"""A problem in one file, which trains without FEniCSx, PETSc or MPI."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from fxpils import memory
from fxpils.base import BaseProblem
from fxpils.core.problem import References, batches_of_test
from fxpils.core.samplers import MappedSampler
from fxpils.core.spaces import Fields
from fxpils.core.stepping import Step
from fxpils.errors import InputError
from fxpils.files.formats import PROBLEM, SAMPLERS
from fxpils.inputs.survey import Survey
from fxpils.losses.preconditioned import PreconditionedLoss
from fxpils.losses.selection import NORMS, select_loss
from fxpils.operator import Operator
from fxpils.paths import has_hdf5_suffix
from fxpils.ranks import world
from fxpils.solvers.metric import Design, Metric

# Ranks on unlike processors round differently.
AGREEMENT = 1e-6


class NoSolver:
    """All that is left of a saved problem's Jacobian is its preconditioner."""

    @property
    def reads(self) -> set[str]:
        return set()

    def stepper(self, tolerance: float | None) -> Step:
        return self.solve

    def solve(
        self, inputs: Fields, guess: Fields | None = None, tolerance: float | None = None
    ) -> NoReturn:
        raise InputError(
            "A saved problem cannot make finite-element solves, which the supervised loss needs "
            "too. Use the original problem."
        )

    def linearize(self, solution: Fields, inputs: Fields) -> NoReturn:
        raise InputError(
            "A saved problem has no Jacobian to rebuild or measure its preconditioner with. Use "
            "the original problem; its save(..., around=operator) linearises at predictions."
        )


class SavedProblem(BaseProblem):
    """What ``Problem.save`` keeps. It gives samples and residuals, but cannot solve.

    Attributes:
        design: The choices that ``metric`` was built with.
        metric: The preconditioner and the norm.
        frozen_at: Where a Jacobian that depends on the state was linearised, in words.
        tests: The solved test set.
        test_samples: The number of samples in those batches.
    """

    def __init__(self, content: dict[str, Any]) -> None:
        self.discrete, self.solver = content["problem"], NoSolver()
        self.signature, self.held_fixed = self.discrete.signature, content["held_fixed"]
        self.design = Design(content["preconditioner"], content["norm"], content["schur_weight"])
        self.metric: Metric = content["metric"]
        self.frozen_at: str | None = content["linearised_at"]
        self.tests: list[References] = content["tests"]
        self.test_samples: int = content["test_samples"]
        measured = content["scales"], content["responses"], self.frozen_at is None
        self._survey = Survey(self.discrete, self.solver, *measured)

    def survey(self) -> Survey:
        return self._survey

    def references(self, index: int, count: int) -> References:
        return self.tests[index].first(count)

    def stored_metric(self, design: Design) -> Metric:
        """The stored metric, if each of the choices is the stored one or the default."""
        stored, defaults = vars(self.design), vars(Design("auto"))
        for name, choice in vars(design).items():
            if choice not in (stored[name], defaults[name]):
                raise self._mismatch(name, choice)
        return self.metric

    def schur_weight(self, wanted: float | None) -> float:
        if wanted not in (None, self.design.schur_weight):
            raise self._mismatch("schur_weight", wanted)
        return self.design.schur_weight

    def test_size(self, wanted: int | None) -> int:
        if (wanted or 0) > self.test_samples:
            raise InputError(
                f"This problem was saved with {self.test_samples} test samples, not {wanted}. Ask "
                "for no more than that, or save it with more."
            )
        return self.test_samples if wanted is None else wanted

    def _mismatch(self, name: str, choice: Any) -> InputError:
        return InputError(
            f"This problem was saved with {name}={getattr(self.design, name)!r}, and cannot be "
            f"trained with {name}={choice!r}. Leave the option out, or save the problem with it."
        )


def save_problem(
    problem: BaseProblem,
    path: Path,
    preconditioner: Any,
    loss: str,
    test_samples: int,
    schur_weight: float,
    around: Operator | None,
    overwrite: bool,
) -> None:
    """Do all of a run's finite-element work ahead of time, as ``Problem.save`` describes."""
    _check_path(path, overwrite)
    _check_content(problem, loss, test_samples)
    built = cast(PreconditionedLoss, select_loss(problem, loss, preconditioner, schur_weight))
    if around is not None:
        built.refresh(*problem.discrete.predictions(around.moved(problem).predict_in_chunks))
    metric = built.metric.replayed(portable=True)
    place = "states that it takes" if around is None else "an operator's predictions"
    path.parent.mkdir(parents=True, exist_ok=True)  # If this fails, let it be before the solves.
    design = _stored_design(built.design, metric)
    content = {
        "problem": problem.discrete,
        "scales": problem.scales,
        "responses": problem.survey().responses,
        "held_fixed": problem.held_fixed,
        "preconditioner": design.preconditioner,
        "norm": design.norm,
        "schur_weight": design.schur_weight,
        "metric": metric,
        "linearised_at": place if metric.preconditioners and problem.survey().reads_state else None,
        "tests": list(_solve_tests(problem, test_samples)),
        "test_samples": test_samples,
    }
    PROBLEM.write(path, content)


def _check_path(path: Path, overwrite: bool) -> None:
    if not has_hdf5_suffix(path) or path.is_dir():
        raise InputError(f"Cannot save a problem as '{path}'. Name a file that ends in .h5.")
    if path.exists() and not overwrite:
        raise InputError(f"'{path}' exists. Choose another name, or pass overwrite=True.")


def _check_content(problem: BaseProblem, loss: str, test_samples: int) -> None:
    if loss not in (names := [*NORMS, "plain"]):
        raise InputError(f"The loss {loss!r} cannot be saved. Use one of {names}.")
    for name, sampler in problem.discrete.samplers.items():
        source = sampler.source if isinstance(sampler, MappedSampler) else sampler
        if not any(type(source) is record.make for record in SAMPLERS):
            raise InputError(
                f"The distribution of '{name}' is Python code, which cannot be saved. Draw many "
                "samples from it, and pass them to fx.Empirical."
            )
    if not isinstance(test_samples, Integral) or test_samples < 0:
        raise InputError(f"test_samples is {test_samples}; it must be a whole number from 0 up.")
    signature = problem.signature
    size = 8 * test_samples * (signature.input_size + problem.discrete.horizon * signature.size)
    memory.require(size, "The test set", "Save fewer test samples.")


def _stored_design(design: Design, metric: Metric) -> Design:
    """The design as plain data, with the norm that ``auto`` chose."""
    if design.norm == "auto" and metric.preconditioners:
        design = replace(design, norm="sobolev" if metric.error_norm else "dual")
    if not isinstance(design.preconditioner, str | dict):
        design = replace(design, preconditioner=type(design.preconditioner).__name__)
    return design


def _solve_tests(problem: BaseProblem, count: int) -> Iterator[References]:
    for index, size in batches_of_test(count):
        references = problem.references(index, size)
        for reason in references.failures.values():
            warnings.warn(f"A test sample is saved without a reference. {reason}", stacklevel=1)
        yield references


def load_problem(path: str | Path) -> SavedProblem:
    """The problem that ``Problem.save`` wrote, for ``fx.train``. Loading runs no code."""
    return SavedProblem(PROBLEM.read(path))


def save_on_any_rank(write: Callable[[Path, bool], None], path: Path, overwrite: bool) -> None:
    """Call ``write(path, overwrite)``, where another rank may be doing so or may have done so.

    No rank knows which others call, so each does the whole job, and the file is replaced
    atomically. One that finds this very problem there already has nothing to refuse.
    """
    if overwrite or world().size == 1:
        write(path, overwrite)
    elif not path.exists():
        write(path, True)  # A quicker rank's file may appear at any moment.
    elif not _is_written(write, path):
        write(path, False)


def _is_written(write: Callable[[Path, bool], None], path: Path) -> bool:
    try:
        theirs = load_problem(path)
    except InputError:
        return False
    with TemporaryDirectory() as folder:
        write(own := Path(folder, path.name), False)
        ours = load_problem(own)
    return _outline(ours) == _outline(theirs) and torch.allclose(
        _losses(ours), _losses(theirs), rtol=AGREEMENT, atol=0, equal_nan=True
    )


def _outline(saved: SavedProblem) -> tuple[object, ...]:
    stepping = saved.discrete.horizon, saved.signature.stepping
    states = [values.shape for values in saved.survey().responses.states.values()]
    return saved.design, saved.test_samples, list(saved.scales), saved.held_fixed, stepping, states


def _losses(saved: SavedProblem) -> Tensor:
    """Numbers that depend on the form, the distributions, the scales and the preconditioner."""
    inputs = saved.survey().responses.inputs
    states = {name: x.roll(1, dims=0) / 2 for name, x in saved.survey().responses.states.items()}
    return saved.metric(saved.signature.stack(saved.discrete.residual(states, inputs)), inputs)
