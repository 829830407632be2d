"""Decides when a shared inverse is renewed, and when it is not worth trying."""

from collections.abc import Callable

import numpy as np
import torch

from fxpils.core import batches
from fxpils.core.problem import DiscreteProblem
from fxpils.core.spaces import Fields
from fxpils.core.system import System
from fxpils.errors import SolveError
from fxpils.solvers.batched import PROBE_LIFE, Batch, SharedInverse, newton_cost
from fxpils.solvers.factorisation import Inverse
from fxpils.solvers.krylov import inverse_of

JACOBIAN_COST, CHEAP_SOLVE = 3, 40  # In iterations of one sample, like all costs here.
MOST_JACOBIANS = 8  # In the mean that is inverted.
LONGEST_PAUSE = 32


class Corrector:
    """Keeps a shared inverse from one batch to the next, for as long as that pays.

    Args:
        problem: What gives the residuals.
        linearize: The mean Jacobian of some stacked states and their inputs.
        reads: The inputs and unknowns that the Jacobian depends on.

    Attributes:
        inverse: The last inverse, unless its Jacobian was singular.
    """

    def __init__(
        self,
        problem: DiscreteProblem,
        linearize: Callable[[np.ndarray, Fields], System],
        reads: set[str],
    ) -> None:
        self._problem, self._linearize, self._reads = problem, linearize, reads
        self._budget = newton_cost(problem.signature, reads)
        self.inverse: Inverse | None = None
        self._shared: SharedInverse | None = None
        self._inversions = self._spent = self._served = self._pause = self._paused = 0

    @np.errstate(all="ignore")  # An iterate may overflow; its sample is left unsolved.
    @torch.no_grad()
    def __call__(self, batch: Batch, tolerance: float, stable: bool) -> np.ndarray:
        """The rows that it has solved in place. With ``stable``, none is at an energy's saddle."""
        count, rows = len(batch.states), np.empty(0, int)
        if not count or (batch.previous is None and self._prefers_own_factors()):
            return rows
        if self._paused:
            self._paused -= 1
            return rows
        is_fresh, cost = not (self._shared and self._reads), count * self._budget
        if shared := self._shared or self._refreshed(batch):
            before = shared.work
            rows = shared.solve(batch, tolerance, stable)
            cost = shared.work - before + (count - len(rows)) * self._budget
        self._spent, self._served = self._spent + cost, self._served + count
        if cost < count * self._budget:
            self._pause = 0
        elif is_fresh:  # Even a new inverse is of no use, and that tends to last.
            self._pause = self._paused = min(2 * self._pause + 1, LONGEST_PAUSE)
        # A sample's mean cost, with its share of the inverse's, has passed its minimum.
        is_stale = cost / count > min(self._spent / self._served, self._budget)
        # A first Jacobian, as at a uniform temperature, may be symmetric by chance.
        is_doubtful = self._inversions == 1 and self._served >= count * PROBE_LIFE
        if self._reads and (is_stale or is_doubtful):
            self._shared = None
        return rows

    def _prefers_own_factors(self) -> bool:
        """Whether a coefficient is a field, whose iterations cost more than a cheap solve."""
        inputs = self._problem.signature.inputs
        has_field = any(inputs[name].view.parts[0].nodes for name in self._reads & inputs.keys())
        return has_field and self._budget <= CHEAP_SOLVE

    def _refreshed(self, batch: Batch) -> SharedInverse | None:
        rows = slice(MOST_JACOBIANS if self._reads else 1)
        states = batch.states[rows]
        system = self._linearize(states, batches.select(batch.inputs, rows))
        self._spent, self._served = self._budget // 2 + JACOBIAN_COST * len(states), 0
        self._inversions += 1
        last, self.inverse = self.inverse, None
        try:
            self.inverse = inverse_of(system, last)
        except SolveError:
            return None
        self._shared = SharedInverse(self._problem, self.inverse, self._reads)
        return self._shared
