"""The finite-element solutions that an operator is tested against."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, unique
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxpils import memory
from fxpils.core import batches
from fxpils.core.residual import BatchedForm
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.errors import InputError, SolveError
from fxpils.inputs.scales import Scale, levels
from fxpils.inputs.survey import Responses

WORKSPACE = 2**24
"""The most numbers in a temporary array; larger jobs go in pieces."""
HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 256
"""The part of an array's distinct rows that is kept for the test, and its limit."""

SCHUR_WEIGHT = 8.0
TEST_BATCH = 8
MOST_TEST_SAMPLES = 256
# Over all samples, of up to that many time steps. Solving for them takes a few minutes.
TESTED_DOFS, TESTED_STEPS = 8_000_000, 10
LONGEST_ROLL_OUT = 100_000
LARGEST_TEST = 1_000_000
FEWEST_ROWS = 5
"""An input with fewer distinct rows is a list of cases, such as materials, and no data set."""


class Sampler(ABC):
    """Random values of one input."""

    @abstractmethod
    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        """``(count, dofs)`` values in float64, on the CPU."""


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


def check_roll_out(steps: int, what: str) -> None:
    if steps > LONGEST_ROLL_OUT:
        raise InputError(
            f"{what} is {steps:,} time steps, each a finite-element solve; the limit is "
            f"{LONGEST_ROLL_OUT:,}. Use fewer and longer time steps."
        )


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

    def survey(self, rng: np.random.Generator) -> Fields:
        """Enough samples to take statistics from, fewer on a large mesh."""
        return self.sample(int(np.clip(4e6 // self.signature.input_size, 16, 256)), rng)

    @torch.no_grad()
    def survey_predictions(self, predict: Callable[[Fields], Fields]) -> tuple[Fields, Fields]:
        """Predictions and their inputs, shuffled; for a time step, at all ages of a roll-out."""
        inputs = self.survey(Stream.PREDICTIONS.generator())
        count = max(1, batches.batch_size(inputs) // self.horizon)
        inputs, visited = batches.select(inputs, slice(count)), []
        for _ in range(self.horizon):
            solution = predict(inputs)
            visited.append(inputs | solution)
            inputs = self.signature.advance(solution, inputs)
        order = torch.randperm(count * self.horizon, generator=torch.Generator().manual_seed(0))
        fields = batches.select(batches.concatenate(visited), order)
        return {name: fields[name] for name in solution}, {name: fields[name] for name in inputs}

    def test_inputs(self, index: int, count: int) -> Fields:
        """The first ``count`` samples of a batch of the test stream, which no seed changes."""
        samplers = self.samplers | {name: test for name, (_, test) in self.splits.items()}
        inputs = _draw(samplers, TEST_BATCH, Stream.TEST.generator(0, index))
        return batches.select(inputs, slice(count))

    def residual(self, solution: Fields, inputs: Fields) -> Fields:
        """The residual with Dirichlet values imposed first, and zero in their rows."""
        fields = inputs | self.signature.impose(solution, inputs)
        constraints = self.signature.constraints
        return {name: constraints[name].zero(form(fields)) for name, form in self.forms.items()}


def _draw(samplers: dict[str, Sampler], count: int, rng: np.random.Generator) -> Fields:
    return {name: sampler.draw(count, rng) for name, sampler in samplers.items()}


class BaseProblem(ABC):
    """What losses and training need of a problem, be it made from a form or read from a file.

    Attributes:
        discrete: The problem as plain data.
        signature: Its fields, their geometry and the constraints.
        held_fixed: A description of each Function and Constant in the form that is no input.
    """

    discrete: DiscreteProblem
    signature: Signature
    held_fixed: list[str]

    @property
    @abstractmethod
    def scales(self) -> dict[str, Scale]:
        """An offset and a scale for each part."""

    @property
    @abstractmethod
    def responses(self) -> Responses:
        """States that it takes, and their modes. A problem saved in version 1 has no states."""

    @property
    def solves(self) -> int:
        """How many solves, or roll-outs, the set-up has taken so far."""
        return self.responses.solves

    def rest(self) -> torch.Tensor:
        """Each part's level at rest, stacked, ``(1, dofs)``."""
        return torch.from_numpy(levels(self.signature, self.scales, "rest"))[None]

    def typical(self) -> tuple[Fields, Fields]:
        """States and their inputs, to linearise at. Where no state matters, a whole survey."""
        if self.jacobian_reads_state:
            return self.responses.states, self.responses.inputs
        inputs = self.discrete.survey(Stream.JACOBIANS.generator())
        return self.signature.unstack(self.rest().expand(batches.batch_size(inputs), -1)), inputs

    @property
    @abstractmethod
    def jacobian_reads(self) -> set[str]:
        """The names of the inputs and unknowns that ``linearize`` depends on."""

    @abstractmethod
    def linearize(self, solution: Fields, inputs: Fields) -> Any:
        """The system that a preconditioner is built from."""

    @abstractmethod
    def solve(self, inputs: Fields, guess: Fields | None = None) -> Fields:
        """The finite-element solution of each sample."""

    def trajectory(self, inputs: Fields, steps: int) -> list[Fields]:
        """The finite-element solution after each of ``steps`` time steps."""
        if steps < 1 or (steps > 1 and not self.signature.feedback):
            raise InputError(
                f"Cannot take {steps} time steps. Ask for at least one, and for more only from a "
                "problem with feedback=."
            )
        check_roll_out(steps, "The trajectory")
        solutions = [self.solve(inputs)]
        if steps > 1:
            size = (steps - 1) * sum(values.nbytes for values in solutions[0].values())
            memory.require(size, f"A trajectory of {steps:,} steps", "Take fewer steps.")
        while len(solutions) < steps:
            inputs = self.signature.advance(solutions[-1], inputs)
            solutions.append(self.solve(inputs))
        return solutions

    def references(self, index: int, count: int) -> References:
        """The first ``count`` samples of one batch of the test stream, solved."""
        inputs = self.discrete.test_inputs(index, count)
        solved, failures = {}, {}
        for position, sample in enumerate(batches.chunks(inputs, 1)):
            try:
                solved[position] = self.trajectory(sample, self.discrete.horizon)
            except (SolveError, InputError) as error:
                name = f"of test sample {index * TEST_BATCH + position}"
                failures[position] = str(error).replace("of sample 0", name)
        states = [batches.concatenate(step) for step in zip(*solved.values(), strict=True)]
        return References(batches.select(inputs, list(solved)), states, failures)

    @property
    def is_linear(self) -> bool:
        """Whether the residual is linear in the unknowns."""
        return self.jacobian_reads.isdisjoint(self.signature.unknowns)

    @property
    def jacobian_reads_state(self) -> bool:
        """Whether the Jacobian depends on the unknowns, or on those of the previous time step."""
        return bool(self.jacobian_reads & {*self.signature.unknowns, *self.signature.feedback})

    def test_size(self, wanted: int | None) -> int:
        """The number of test samples. A large mesh, where each is a dear solve, has fewer."""
        if wanted and wanted > LARGEST_TEST:
            raise InputError(
                f"test_samples is {wanted:,}, each a finite-element solve; the limit is "
                f"{LARGEST_TEST:,}. A few hundred are enough to measure the error."
            )
        each = self.signature.size * max(1, self.discrete.horizon / TESTED_STEPS)
        affordable = int(TESTED_DOFS / each) // TEST_BATCH * TEST_BATCH
        return min(MOST_TEST_SAMPLES, max(TEST_BATCH, affordable)) if wanted is None else wanted

    def schur_weight(self, wanted: float | None) -> float:
        """The weight of a saddle point's constraint in the block norm."""
        return SCHUR_WEIGHT if wanted is None else wanted

    def stored_metric(self, design: Any) -> Any:
        """The loss's P and B for those choices, if the problem brings them along."""
        return None

    def check_unchanged(self) -> None:  # noqa: B027
        """Refuse to go on if ``discrete`` no longer matches what it was made from."""

    def sample(self, n: int, seed: int | None = None, dtype: torch.dtype | None = None) -> Fields:
        """``n`` random inputs, in torch's default dtype unless told otherwise."""
        self.check_unchanged()
        if n < 1:
            raise InputError(f"Cannot draw {n} samples; ask for at least one.")
        if (numbers := n * self.signature.input_size) > WORKSPACE:
            memory.require(12 * numbers, f"Drawing {n:,} samples", "Draw fewer at a time.")
        inputs = self.discrete.sample(n, Stream.USER.generator(seed))
        return {k: v.to(dtype or torch.get_default_dtype()).contiguous() for k, v in inputs.items()}

    def test_batches(self, n: int) -> Iterator[Fields]:
        """The inputs of the first ``n`` samples that a run is tested on, in float64."""
        return (self.discrete.test_inputs(index, size) for index, size in batches_of_test(n))

    def residual(self, solution: Fields, inputs: Fields) -> Fields:
        """The differentiable residual. Dirichlet values are imposed first; their rows are zero."""
        return self.discrete.residual(*self.checked(solution, inputs))

    def checked(self, solution: Fields, inputs: Fields) -> tuple[Fields, Fields]:
        """Both in one dtype and batch size, or an error that names the field at fault."""
        self.check_unchanged()
        solution = batches.checked(solution, self.signature.unknowns, "unknown")
        inputs = batches.checked(inputs, self.signature.inputs, "input")
        fields = batches.aligned(solution | inputs)
        return {name: fields[name] for name in solution}, {name: fields[name] for name in inputs}
