"""How the Jacobian varies with the inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fxpils.discrete import batches
from fxpils.discrete.fields import Fields
from fxpils.discrete.linear import LinearMap
from fxpils.preconditioners.spectrum import eigenvalues_on, spread
from fxpils.preconditioners.system import System

Linearize = Callable[[Fields], System]

MEASURED_SAMPLES = 4


@dataclass(eq=False)
class Variation:
    """The Jacobians at the median input and at a few samples, each assembled at most once.

    Attributes:
        inputs: A survey of the inputs.
        names: Those that the Jacobian depends on.
        linearize: The Jacobian at one sample.
    """

    inputs: Fields
    names: list[str]
    linearize: Linearize

    @cached_property
    def median(self) -> Fields:
        return batches.median(self.inputs)

    @cached_property
    def typical(self) -> System:
        return self.linearize(self.median)

    @cached_property
    def samples(self) -> Fields:
        return batches.select(self.inputs, slice(MEASURED_SAMPLES))

    @cached_property
    def systems(self) -> list[System]:
        return [self.linearize(sample) for sample in batches.chunks(self.samples, 1)]

    def moved_by(self, name: str) -> list[System]:
        """The samples' Jacobians with every other input at its median."""
        if self.names == [name]:
            return self.systems
        return [self.linearize(self.median | {name: row[None]}) for row in self.samples[name]]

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
