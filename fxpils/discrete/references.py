"""The finite-element solutions that an operator is tested against."""

from dataclasses import dataclass

from fxpils.discrete import batches
from fxpils.discrete.fields import Fields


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
