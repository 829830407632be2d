"""Time stepping: the inputs of each step, how one leads to the next, and the one loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from fxpils.core import batches
from fxpils.core.spaces import Fields
from fxpils.errors import InputError

LONGEST_ROLL_OUT = 100_000
STEP_TOLERANCE = 3e-5
"""In the roll-outs of set-up and of the test, a step's error over its change."""

Step = Callable[[Fields], Fields]
"""From inputs to their solution: a solver or an operator."""


class Series(Protocol):
    """One input's values at every step of a batch of roll-outs."""

    def at(self, step: int | Tensor) -> Tensor:
        """``(batch, dofs)`` at one step, counted from zero, or at one for each row."""

    def select(self, rows: Any) -> Series: ...


@dataclass(eq=False)
class Listed:
    """A series that is given step by step, ``(steps, batch, dofs)``. Its last value stays."""

    values: Tensor

    def at(self, step: int | Tensor) -> Tensor:
        last = len(self.values) - 1
        if isinstance(step, Tensor):
            return self.values[step.clamp(max=last), torch.arange(self.values.shape[1])]
        return self.values[min(step, last)]

    def select(self, rows: Any) -> Listed:
        return Listed(self.values[:, rows])


@dataclass(eq=False)
class Schedule:
    """The inputs of a batch of roll-outs.

    Attributes:
        first: All inputs of step 0.
        series: Those that change from step to step, and are not fed back.
    """

    first: Fields
    series: dict[str, Series] = field(default_factory=dict)

    def at(self, step: int | Tensor) -> Fields:
        """The inputs that have a series, at any step or at one for each row."""
        return {name: series.at(step) for name, series in self.series.items()}

    def select(self, rows: Any) -> Schedule:
        series = {name: series.select(rows) for name, series in self.series.items()}
        return Schedule(batches.select(self.first, rows), series)


@dataclass(frozen=True)
class Stepping:
    """A time scheme. A steady problem has one without states, which is false.

    Attributes:
        states: The inputs that carry the state, each with the name of its source: an unknown, an
            output or another input.
        results: The sources that are unknowns or outputs.
        clocks: The states that are a few numbers, which no solution has any effect on.
        advance: From a step's solution and inputs to the inputs of the next, before any series.
    """

    states: dict[str, str]
    results: list[str]
    clocks: list[str]
    advance: Callable[[Fields, Fields], Fields] = field(compare=False, repr=False)

    def __bool__(self) -> bool:
        return bool(self.states)

    def previous(self, inputs: Fields) -> Fields:
        """The unknowns and outputs of the step before, as far as the inputs hold them."""
        return {s: inputs[name] for name, s in self.states.items() if s in self.results}

    def run(self, step: Step, schedule: Schedule, count: int) -> Iterator[tuple[Fields, Fields]]:
        """The solution and the inputs of each step."""
        inputs = schedule.first
        for following in range(1, count + 1):
            solution = step(inputs)
            yield solution, inputs
            if following < count:
                inputs = self.advance(solution, inputs) | schedule.at(following)

    def replay(self, states: list[Fields], schedule: Schedule) -> Iterator[tuple[Fields, Fields]]:
        """The same for solutions that are known."""
        known = iter(states)
        return self.run(lambda _: next(known), schedule, len(states))

    def visited(self, step: Step, schedule: Schedule, count: int) -> tuple[Fields, Fields]:
        """All steps as one batch, step after step."""
        solutions, given = zip(*self.run(step, schedule, count), strict=True)
        return batches.concatenate(solutions), batches.concatenate(given)


def check_roll_out(steps: int, what: str) -> None:
    if steps > LONGEST_ROLL_OUT:
        raise InputError(
            f"{what} is {steps:,} time steps, each a finite-element solve; the limit is "
            f"{LONGEST_ROLL_OUT:,}. Use fewer and longer time steps."
        )
