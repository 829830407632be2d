"""How the Jacobian varies with the inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxpils.discrete import batches
from fxpils.discrete.fields import Fields
from fxpils.discrete.linear import LinearMap
from fxpils.discrete.problem import BaseProblem
from fxpils.preconditioners.spectrum import eigenvalues_on, spread
from fxpils.preconditioners.system import System

Linearize = Callable[[Fields], System]

MEASURED_SAMPLES = 4
AVERAGED_STATES = 6


@dataclass(eq=False)
class Variation:
    """The Jacobians at a typical sample and at a few others, each assembled at most once.

    Attributes:
        problem: The problem.
        states: States that it takes.
        inputs: Their inputs.
        names: Those that the Jacobian depends on.
    """

    problem: BaseProblem
    states: Fields
    inputs: Fields
    names: list[str]

    def among(self, rows: Tensor) -> System:
        """The Jacobian that is typical of some samples.

        A state goes only with its own inputs, so where states matter it is the first few's mean.
        """
        if self.problem.jacobian_reads_state:
            return self._at(rows[:AVERAGED_STATES])
        return self.linearize(batches.median(batches.select(self.inputs, rows)))

    def _at(self, rows: Any) -> System:
        return self.problem.linearize(
            *(batches.select(f, rows) for f in (self.states, self.inputs))
        )

    def linearize(self, inputs: Fields) -> System:
        """That of any sample of a linear problem."""
        return self.problem.linearize(batches.select(self.states, [0]), inputs)

    @cached_property
    def median(self) -> Fields:
        return batches.median(self.inputs)

    @cached_property
    def typical(self) -> System:
        return self.among(torch.arange(batches.batch_size(self.inputs)))

    @cached_property
    def samples(self) -> Fields:
        return batches.select(self.inputs, slice(MEASURED_SAMPLES))

    @cached_property
    def systems(self) -> list[System]:
        return [self._at([row]) for row in range(batches.batch_size(self.samples))]

    def spread(self, inverse_for: Callable[[Fields], LinearMap]) -> float:
        """The geometric mean over the samples of the preconditioned Jacobian's ``spread``."""
        pairs = zip(self.systems, batches.chunks(self.samples, 1), strict=True)
        spreads = [
            spread(eigenvalues_on(system, inverse_for(sample), suffice=_is_narrow))
            for system, sample in pairs
        ]
        return float(np.exp(np.log(spreads).mean()))


def _is_narrow(estimates: np.ndarray) -> bool:
    """Ten steps find the ends of so narrow a spectrum, and would have shown an outlier."""
    return len(estimates) >= 10 and spread(estimates) < 6
