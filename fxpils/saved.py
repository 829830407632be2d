"""A problem in one file, which trains without FEniCSx, PETSc or MPI."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import h5py

from fxpils.discrete import batches
from fxpils.discrete.fields import Fields
from fxpils.discrete.form import BatchedForm, MatrixTerm, ScaledTerm
from fxpils.discrete.problem import BaseProblem, DiscreteProblem
from fxpils.discrete.program import Program
from fxpils.discrete.quadrature import QuadratureTerm
from fxpils.discrete.samplers import GaussianSampler, RowSampler, SineSampler, UniformSampler
from fxpils.discrete.scales import Scale
from fxpils.discrete.sparse import SparseTerm
from fxpils.errors import InputError, SolveError
from fxpils.models import files
from fxpils.preconditioners.design import Design
from fxpils.preconditioners.metric import CLASSES, Metric
from fxpils.storage import Format


@dataclass(eq=False)
class SavedProblem(BaseProblem):
    """What ``Problem.save`` keeps. It gives samples and residuals, but cannot solve.

    Attributes:
        design: The choices that ``metric`` was built with.
        metric: The preconditioner and the norm.
        frozen_at: Where a Jacobian that depends on the state was linearised, in words.
        tests: Each test batch's inputs and trajectory, or the reason why its solve failed.
        test_samples: The number of samples in those batches.
    """

    discrete: DiscreteProblem
    stored_scales: dict[str, Scale]
    held_fixed: list[str]
    design: Design
    metric: Metric
    frozen_at: str | None
    tests: list[tuple[Fields, list[Fields]] | str]
    test_samples: int

    def __post_init__(self) -> None:
        self.signature = self.discrete.signature

    @property
    def scales(self) -> dict[str, Scale]:
        return self.stored_scales

    @property
    def jacobian_reads(self) -> set[str]:
        """Nothing, since all that is left of the Jacobian is the stored preconditioner."""
        return set()

    def test_case(self, index: int, count: int) -> tuple[Fields, list[Fields]]:
        if isinstance(case := self.tests[index], str):
            raise SolveError(case)
        inputs, *trajectory = (batches.select(f, slice(count)) for f in (case[0], *case[1]))
        return inputs, trajectory

    def solve(self, inputs: Fields, guess: Fields | None = None) -> NoReturn:
        raise InputError(
            "A saved problem cannot make finite-element solves, which the supervised loss needs "
            "too. Use the original problem."
        )

    def linearize(self, solution: Fields, inputs: Fields) -> NoReturn:
        raise InputError(
            "A saved problem has no Jacobian to rebuild or measure its preconditioner with. Use "
            "the original problem; its save(..., around=operator) linearises at predictions."
        )

    def stored_metric(self, design: Design) -> Metric:
        """The stored metric, if each of the choices is the stored one or the default."""
        stored, defaults = vars(self.design), vars(Design("auto"))
        for name, choice in vars(design).items():
            if choice not in (stored[name], defaults[name]):
                raise InputError(
                    f"This problem was saved with {name}={stored[name]!r}, and cannot be trained "
                    f"with {name}={choice!r}. Leave the option out, or save the problem with it."
                )
        return self.metric


SAMPLERS = (GaussianSampler, RowSampler, SineSampler, UniformSampler)
FORMS = (BatchedForm, MatrixTerm, ScaledTerm, QuadratureTerm, SparseTerm, Program)
FORMAT = Format(
    "fxpils problem",
    version=1,
    classes=(
        *(SavedProblem, DiscreteProblem, Design),
        *(*SAMPLERS, *FORMS, *CLASSES, *files.FORMAT.classes),
    ),
)


def load_problem(path: str | Path) -> SavedProblem:
    """The problem that ``Problem.save`` wrote, for ``fx.train``. Loading runs no code."""
    return FORMAT.read(path)


def holds_problem(path: str | Path) -> bool:
    """Whether a file says that it is a saved problem."""
    with suppress(OSError), h5py.File(path, "r") as file:
        return FORMAT.name in str(file.attrs.get("format"))
    return False
