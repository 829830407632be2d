"""Time stepping: how one step leads to the next, and the one loop that takes them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fxpils.core import batches
from fxpils.core.spaces import Fields
from fxpils.errors import InputError

LONGEST_ROLL_OUT = 100_000

Step = Callable[[Fields], Fields]
"""From inputs to their solution: a solver or an operator."""


@dataclass(frozen=True)
class Stepping:
    """A time scheme. A steady problem has one without states, which is false.

    Attributes:
        states: The inputs that carry the state, each with the unknown that it takes.
    """

    states: dict[str, str]

    def __bool__(self) -> bool:
        return bool(self.states)

    def advance(self, solution: Fields, inputs: Fields) -> Fields:
        """The inputs of the next step."""
        return inputs | {name: solution[unknown] for name, unknown in self.states.items()}

    def previous(self, inputs: Fields) -> Fields:
        """The unknowns of the step before, as far as the inputs hold them."""
        return {unknown: inputs[name] for name, unknown in self.states.items()}

    def run(
        self,
        step: Step,
        inputs: Fields,
        count: int,
        drive: Callable[[int, Fields], Fields] = lambda index, inputs: inputs,
    ) -> Iterator[tuple[Fields, Fields]]:
        """The solution and the inputs of each step. ``drive`` may change the inputs before it."""
        for index in range(count):
            inputs = drive(index, inputs)
            solution = step(inputs)
            yield solution, inputs
            inputs = self.advance(solution, inputs)

    def visited(self, step: Step, inputs: Fields, count: int) -> tuple[Fields, Fields]:
        """All of those as one batch, step after step."""
        solutions, given = zip(*self.run(step, inputs, count), strict=True)
        return batches.concatenate(solutions), batches.concatenate(given)


def check_roll_out(steps: int, what: str) -> None:
    if steps > LONGEST_ROLL_OUT:
        raise InputError(
            f"{what} is {steps:,} time steps, each a finite-element solve; the limit is "
            f"{LONGEST_ROLL_OUT:,}. Use fewer and longer time steps."
        )
