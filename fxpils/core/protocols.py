"""What the parts of fxpils expect of one another."""

from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from fxpils.core import batches
from fxpils.core.spaces import Fields
from fxpils.core.stepping import Step
from fxpils.core.system import System

Sample = dict[str, np.ndarray]
"""The values of each input, for one sample."""


def samples(inputs: Fields) -> list[Sample]:
    rows = range(batches.batch_size(inputs))
    return [{name: values[row].numpy() for name, values in inputs.items()} for row in rows]


class Assembly(Protocol):
    """The residual and Jacobian of one sample at a stacked state, with no constraints."""

    jacobian_reads: set[str]
    is_linear: bool

    def set_inputs(self, inputs: Sample) -> None: ...

    def residual(self, state: np.ndarray) -> np.ndarray: ...

    def jacobian(self, state: np.ndarray) -> sp.csr_array: ...

    def jacobian_arguments(self, state: np.ndarray) -> list[np.ndarray]: ...

    def preconditioning_matrix(self, state: np.ndarray) -> sp.csr_array | None: ...


class Solver(Protocol):
    """Finite-element work on batches of float64 fields."""

    @property
    def reads(self) -> set[str]:
        """The names of the inputs and unknowns that the Jacobian depends on."""

    def solve(
        self, inputs: Fields, guess: Fields | None = None, tolerance: float | None = None
    ) -> Fields:
        """The solutions, to that relative error, or without one as closely as rounding allows."""

    def stepper(self, tolerance: float | None) -> Step:
        """``solve`` for the steps of one batch of roll-outs, relative to each step's change."""

    def linearize(self, solution: Fields, inputs: Fields) -> System:
        """The Jacobian, averaged over the batch."""


@runtime_checkable
class Loss(Protocol):
    """A torch module that training can minimise."""

    def per_sample(self, solution: Fields, inputs: Fields) -> Tensor: ...

    def to(self, device: Any, /) -> Any: ...

    def modules(self) -> Iterator[Any]: ...

    def parameters(self) -> Iterator[Tensor]: ...

    def buffers(self) -> Iterator[Tensor]: ...


@runtime_checkable
class Refreshable(Protocol):
    """A loss that is built around some states, and can be built again around others."""

    def refresh(self, solution: Fields, inputs: Fields) -> None: ...
