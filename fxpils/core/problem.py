"""The problem as the training loop sees it: samples in, residuals out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, unique
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fxpils.core import batches
from fxpils.core.histories import Timing, random_roles
from fxpils.core.residual import BatchedForm
from fxpils.core.samplers import RowSampler, RowSelection, Sampler, joined_rows
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.core.stepping import Schedule, Series, check_roll_out
from fxpils.errors import InputError

WORKSPACE = 2**24
"""The most numbers in a temporary array; larger jobs go in pieces."""
TEST_BATCH = 8
FEWEST_ROWS = 5
"""An input with fewer distinct rows is a list of cases, such as materials, and no data set."""


@dataclass(eq=False)
class References:
    """One batch of test samples. A sample whose solve fails costs only itself.

    Attributes:
        inputs: The samples that were solved.
        states: Their solutions after each time step; none if no sample was solved.
        failures: The reason for each other sample, by its position in the batch.
        series: The histories of the solved samples.
    """

    inputs: Fields
    states: list[Fields]
    failures: dict[int, str]
    series: dict[str, Series] = field(default_factory=dict)

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.inputs, self.series)

    def first(self, count: int) -> References:
        """Those among the batch's first ``count`` samples."""
        failures = {position: why for position, why in self.failures.items() if position < count}
        rows = slice(count - len(failures))
        states = [batches.select(state, rows) for state in self.states if rows.stop]
        kept = self.schedule.select(rows)
        return References(kept.first, states, failures, kept.series)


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
        histories: For each input that changes from step to step, how it does.
        joint: The groups of inputs that are drawn together.
    """

    signature: Signature
    forms: dict[str, BatchedForm]
    samplers: dict[str, Sampler]
    horizon: int
    histories: dict[str, Timing] = field(default_factory=dict)
    joint: list[list[str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        check_roll_out(self.horizon, "The horizon")

    def sample(self, count: int, rng: np.random.Generator) -> Fields:
        """Input fields in float64, from all rows of an array."""
        return self._draw(self.samplers, count, rng)

    def schedule(
        self,
        count: int,
        rng: np.random.Generator,
        training: bool = False,
        roles: np.ndarray | None = None,
    ) -> Schedule:
        """The inputs of random roll-outs; for ``training``, without the rows that are held out."""
        samplers = self.training_samplers if training else self.samplers
        return self._schedule(samplers, count, rng, roles)

    def _schedule(
        self,
        samplers: dict[str, Sampler],
        count: int,
        rng: np.random.Generator,
        roles: np.ndarray | None = None,
    ) -> Schedule:
        first, series = self._draw(samplers, count, rng), dict[str, Series]()
        for name, timing in self.histories.items():
            roles = random_roles(count, rng) if roles is None else roles
            series[name] = timing.draw(samplers[name], roles, self.horizon, rng)
        return Schedule(self.with_copies(first | {n: s.at(0) for n, s in series.items()}), series)

    def _draw(self, samplers: dict[str, Sampler], count: int, rng: np.random.Generator) -> Fields:
        # Inputs that are drawn together get the same random numbers.
        seeds = {n: seed for group in self.joint for seed in [rng.integers(2**63)] for n in group}
        drawn = {
            name: sampler.draw(count, np.random.default_rng(seeds[name]) if name in seeds else rng)
            for name, sampler in samplers.items()
            if not isinstance(self.signature.starts.get(name), str)
        }
        return self.with_copies(drawn)

    def with_copies(self, inputs: Fields) -> Fields:
        """``inputs``, where each state that starts as another input does so."""
        copies = {
            n: inputs[s].clone() for n, s in self.signature.starts.items() if isinstance(s, str)
        }
        return {name: (inputs | copies)[name] for name in self.samplers}

    @cached_property
    def splits(self) -> dict[str, tuple[RowSelection, RowSelection]]:
        """The training and test rows of each input that has rows to hold out.

        A list of cases is trained on in full, as long as another input makes each sample new.
        """
        drawn = {n: s for n, s in self.samplers.items() if n not in self.signature.starts}
        grouped = {name for group in self.joint for name in group}
        groups = [*self.joint, *([name] for name in drawn if name not in grouped)]
        arrays = [
            (members, joined_rows(list(members.values())))
            for group in groups
            if (members := {n: s for n in group if isinstance(s := drawn[n], RowSampler)})
        ]
        cases = sum(whole.distinct < FEWEST_ROWS for _, whole in arrays)
        fewest = FEWEST_ROWS if cases < len(groups) or self.histories else 2
        return {
            name: (RowSelection(own, training.positions), RowSelection(own, test.positions))
            for members, whole in arrays
            if whole.distinct >= fewest
            for training, test in [whole.split()]
            for name, own in members.items()
        }

    @property
    def training_samplers(self) -> dict[str, Sampler]:
        return self.samplers | {name: training for name, (training, _) in self.splits.items()}

    def training_inputs(self, count: int, rng: np.random.Generator) -> Fields:
        """Samples without the rows that are held out for the test."""
        return self._draw(self.training_samplers, count, rng)

    def many(self, rng: np.random.Generator) -> Fields:
        """Enough samples to take statistics from, fewer on a large mesh."""
        return self.sample(self.crowd, rng)

    @property
    def crowd(self) -> int:
        """How many those are."""
        return int(np.clip(4e6 // self.signature.input_size, 16, 256))

    @torch.no_grad()
    def predictions(self, predict: Callable[[Fields], Fields]) -> tuple[Fields, Fields]:
        """Predictions and their inputs, shuffled; for a time step, at all ages of a roll-out."""
        schedule = self.schedule(self.crowd, Stream.PREDICTIONS.generator())
        count = max(1, self.crowd // self.horizon)
        stepping, generator = self.signature.stepping, torch.Generator().manual_seed(0)
        solution, inputs = stepping.visited(predict, schedule.select(slice(count)), self.horizon)
        order = torch.randperm(count * self.horizon, generator=generator)
        return batches.select(solution, order), batches.select(inputs, order)

    def test_inputs(self, index: int, count: int) -> Fields:
        return self.test_schedule(index, count).first

    def test_schedule(self, index: int, count: int) -> Schedule:
        """The first ``count`` samples of a batch of the test stream, which no seed changes."""
        samplers = self.samplers | {name: test for name, (_, test) in self.splits.items()}
        schedule = self._schedule(samplers, TEST_BATCH, Stream.TEST.generator(0, index))
        return schedule.select(slice(count))

    def residual(self, solution: Fields, inputs: Fields) -> Fields:
        """The residual with the constraints imposed first, and zero in the fixed rows."""
        inputs = self.signature.placed(inputs)
        fields = inputs | self.signature.impose(solution, inputs)
        constraints = self.signature.constraints
        return {name: constraints[name].restrict(form(fields)) for name, form in self.forms.items()}

    def stacked_residual(self, state: Tensor, inputs: Fields) -> Tensor:
        """The same with all unknowns side by side."""
        return self.signature.stack(self.residual(self.signature.unstack(state), inputs))
