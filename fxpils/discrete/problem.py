"""The problem as the training loop sees it: samples in, residuals out."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from fxpils.discrete.fields import Fields
from fxpils.discrete.form import BatchedForm
from fxpils.discrete.samplers import Sampler
from fxpils.discrete.signature import Signature
from fxpils.errors import InputError

TEST_BATCH = 8


class Stream(IntEnum):
    """Independent random streams, so that no seed lets training see a test sample."""

    USER = 0
    SETUP = 1
    TRAINING = 2
    TEST = 3

    def generator(self, seed: int | None = 0, *position: int) -> np.random.Generator:
        if seed is not None and seed < 0:
            raise InputError(f"The seed is {seed}; it must not be negative.")
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(self, *position)))


@dataclass(eq=False)
class DiscreteProblem:
    """A problem as plain data.

    Attributes:
        signature: Its fields and constraints.
        forms: The residual's block for each unknown.
        samplers: The distribution of each input.
        horizon: The number of time steps in a roll-out; one for a steady problem.
    """

    signature: Signature
    forms: dict[str, BatchedForm]
    samplers: dict[str, Sampler]
    horizon: int

    def sample(self, count: int, rng: np.random.Generator) -> Fields:
        """Input fields in float64."""
        return {name: sampler.draw(count, rng) for name, sampler in self.samplers.items()}

    def survey(self, rng: np.random.Generator) -> Fields:
        """Enough samples to take statistics from, fewer on a large mesh."""
        size = sum(layout.size for layout in self.signature.inputs.values())
        return self.sample(int(np.clip(4e6 // size, 16, 256)), rng)

    def test_inputs(self, index: int, count: int) -> Fields:
        """The first ``count`` samples of a batch of the test stream, which no seed changes."""
        inputs = self.sample(TEST_BATCH, Stream.TEST.generator(0, index))
        return {name: values[:count] for name, values in inputs.items()}

    def residual(self, solution: Fields, inputs: Fields) -> Fields:
        """The residual with Dirichlet values imposed first, and zero in their rows."""
        fields = inputs | self.signature.impose(solution, inputs)
        residual = {}
        for name, form in self.forms.items():
            rows = form(fields)
            residual[name] = rows * self.signature.constraints[name].free.like(rows)
        return residual
