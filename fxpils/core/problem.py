"""The problem as the training loop sees it: samples in, residuals out."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, unique
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fxpils.core import batches
from fxpils.core.maps import SparseMap
from fxpils.core.residual import BatchedForm
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.core.stepping import check_roll_out
from fxpils.errors import InputError

WORKSPACE = 2**24
"""The most numbers in a temporary array; larger jobs go in pieces."""
HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 256
"""The part of an array's distinct rows that is kept for the test, and its limit."""
TEST_BATCH = 8
FEWEST_ROWS = 5
"""An input with fewer distinct rows is a list of cases, such as materials, and no data set."""


class Sampler(ABC):
    """Random values of one input."""

    @abstractmethod
    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        """``(count, dofs)`` values in float64, on the CPU."""


@dataclass(eq=False)
class MappedSampler(Sampler):
    """The values of another sampler, taken to the dofs by a linear map."""

    source: Sampler
    map: SparseMap

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        return self.map.apply(self.source.draw(count, rng)).contiguous()


@dataclass(eq=False)
class RowSampler(Sampler):
    """Rows of an array, drawn with replacement."""

    rows: np.ndarray

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        return torch.from_numpy(self.rows[rng.integers(len(self.rows), size=count)])

    @cached_property
    def keys(self) -> np.ndarray:
        return row_keys(self.rows)

    @property
    def distinct(self) -> int:
        return len(set(self.keys))

    def split(self) -> tuple["RowSelection", "RowSelection"]:
        """The rows to train on, and those to test on.

        A row's values decide its side, so its copies go with it and the order does not matter.
        """
        count = min(math.ceil(HELD_OUT_SHARE * self.distinct), MOST_HELD_OUT)
        held_out = self.keys < np.unique(self.keys)[count]
        training, test = (RowSelection(self, np.flatnonzero(m)) for m in (~held_out, held_out))
        return training, test


@dataclass(eq=False)
class RowSelection(Sampler):
    """Some of the rows of another sampler."""

    source: RowSampler
    positions: np.ndarray

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        return torch.from_numpy(self.source.rows[rng.choice(self.positions, count)])

    @property
    def keys(self) -> np.ndarray:
        return self.source.keys[self.positions]


def row_keys(rows: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each row's values."""
    # Adding zero turns -0.0 into 0.0.
    digests = (hashlib.blake2b((row + 0.0).tobytes(), digest_size=8).digest() for row in rows)
    return np.frombuffer(b"".join(digests), "<i8")


@dataclass(eq=False)
class References:
    """One batch of test samples. A sample whose solve fails costs only itself.

    Attributes:
        inputs: The samples that were solved.
        states: Their solutions after each time step; none if no sample was solved.
        failures: The reason for each other sample, by its position in the batch.
    """

    inputs: Fields
    states: list[Fields]
    failures: dict[int, str]

    def first(self, count: int) -> "References":
        """Those among the batch's first ``count`` samples."""
        failures = {position: why for position, why in self.failures.items() if position < count}
        rows = slice(count - len(failures))
        states = [batches.select(state, rows) for state in self.states if rows.stop]
        return References(batches.select(self.inputs, rows), states, failures)


def batches_of_test(count: int) -> list[tuple[int, int]]:
    """The index and size of each batch that the first ``count`` test samples come in."""
    return list(enumerate(min(TEST_BATCH, count - start) for start in range(0, count, TEST_BATCH)))


@unique
class Stream(Enum):
    """Independent random streams, so that no seed lets training see a test sample."""

    USER = (0,)
    SURVEY = (1,)
    JACOBIANS = (1, 1)
    CALIBRATION = (1, 2)
    PREDICTIONS = (1, 3)
    FINGERPRINT = (1, 4)
    RESPONSES = (1, 5)
    BATCHES = (2, 0)
    LAYERS = (2, 1)
    FIXED_SET = (2, 2)
    EPOCHS = (2, 3)
    TEST = (3,)

    def generator(self, seed: int | None = 0, *position: int) -> np.random.Generator:
        if seed is not None and seed < 0:
            raise InputError(f"The seed is {seed}; it must not be negative.")
        return np.random.default_rng(
            np.random.SeedSequence(seed, spawn_key=(*self.value, *position))
        )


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

    def __post_init__(self) -> None:
        check_roll_out(self.horizon, "The horizon")

    def sample(self, count: int, rng: np.random.Generator) -> Fields:
        """Input fields in float64, from all rows of an array."""
        return _draw(self.samplers, count, rng)

    @cached_property
    def splits(self) -> dict[str, tuple[RowSelection, RowSelection]]:
        """The training and test rows of each input that has rows to hold out.

        A list of cases is trained on in full, as long as another input makes each sample new.
        """
        arrays = {name: s for name, s in self.samplers.items() if isinstance(s, RowSampler)}
        cases = [name for name, array in arrays.items() if array.distinct < FEWEST_ROWS]
        fewest = FEWEST_ROWS if len(cases) < len(self.samplers) else 2
        return {name: array.split() for name, array in arrays.items() if array.distinct >= fewest}

    @property
    def training_samplers(self) -> dict[str, Sampler]:
        return self.samplers | {name: training for name, (training, _) in self.splits.items()}

    def training_inputs(self, count: int, rng: np.random.Generator) -> Fields:
        """Samples without the rows that are held out for the test."""
        return _draw(self.training_samplers, count, rng)

    def many(self, rng: np.random.Generator) -> Fields:
        """Enough samples to take statistics from, fewer on a large mesh."""
        return self.sample(int(np.clip(4e6 // self.signature.input_size, 16, 256)), rng)

    @torch.no_grad()
    def predictions(self, predict: Callable[[Fields], Fields]) -> tuple[Fields, Fields]:
        """Predictions and their inputs, shuffled; for a time step, at all ages of a roll-out."""
        inputs = self.many(Stream.PREDICTIONS.generator())
        count = max(1, batches.batch_size(inputs) // self.horizon)
        stepping, generator = self.signature.stepping, torch.Generator().manual_seed(0)
        solution, inputs = stepping.visited(
            predict, batches.select(inputs, slice(count)), self.horizon
        )
        order = torch.randperm(count * self.horizon, generator=generator)
        return batches.select(solution, order), batches.select(inputs, order)

    def test_inputs(self, index: int, count: int) -> Fields:
        """The first ``count`` samples of a batch of the test stream, which no seed changes."""
        samplers = self.samplers | {name: test for name, (_, test) in self.splits.items()}
        inputs = _draw(samplers, TEST_BATCH, Stream.TEST.generator(0, index))
        return batches.select(inputs, slice(count))

    def residual(self, solution: Fields, inputs: Fields) -> Fields:
        """The residual with the constraints imposed first, and zero in the fixed rows."""
        inputs = self.signature.placed(inputs)
        fields = inputs | self.signature.impose(solution, inputs)
        constraints = self.signature.constraints
        return {name: constraints[name].restrict(form(fields)) for name, form in self.forms.items()}

    def stacked_residual(self, state: Tensor, inputs: Fields) -> Tensor:
        """The same with all unknowns side by side."""
        return self.signature.stack(self.residual(self.signature.unstack(state), inputs))


def _draw(samplers: dict[str, Sampler], count: int, rng: np.random.Generator) -> Fields:
    return {name: sampler.draw(count, rng) for name, sampler in samplers.items()}
