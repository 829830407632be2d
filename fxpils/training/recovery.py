"""Survives loss spikes and non-finite steps. Only the losses decide, so a resumed run agrees."""

import copy
import math
from collections.abc import Iterator
from typing import Any

from torch import nn

from fxpils.errors import TrainingError
from fxpils.files.operators import weights_of
from fxpils.training.parallel import SharedOptimizer

INTERVAL = 50
"""The number of good steps between copies of the state."""
SPIKE = 100
"""A spike is this many times the largest loss of the last interval."""
UNSETTLED = 1e4
"""The same for a loss without a history, as a multiple of its first value or a constant's."""
PATIENCE = 3
"""So many bad batches in a row are the fault of the weights."""
MOST_RETURNS = 6


class Recovery:
    """Skips a bad batch. If the next are bad too, returns to a good state at half the rate.

    Attributes:
        returns: How often it has gone back.
    """

    def __init__(self, model: nn.Module, optimizer: SharedOptimizer) -> None:
        self._model, self._optimizer = model, optimizer
        self.returns, self._strikes, self._limit = 0, 0, math.inf
        self._recent: list[float] = []
        self._keep()

    @property
    def damping(self) -> float:
        """The factor on the learning rate."""
        return 0.5**self.returns

    def forget(self) -> None:
        """Start a new history, because the loss has a new definition."""
        self._limit, self._recent = math.inf, []

    def accepts(self, loss: float, step: int) -> bool:
        """Whether to update the weights, given their loss; NaN if the gradient is not finite."""
        if not loss < self._limit:
            self._strikes += 1
            if self._strikes == PATIENCE:
                if self.returns == MOST_RETURNS:
                    raise divergence(step)
                self.returns += 1
                self._go_back()
            return False
        self._strikes = 0
        self._recent.append(loss)
        if self._limit == math.inf:
            self._limit = UNSETTLED * max(1.0, loss)
        elif len(self._recent) >= INTERVAL:
            self._limit, self._recent = SPIKE * max(*self._recent, 1e-12), []
            self._keep()
        return True

    def settle(self, further_losses: Iterator[float]) -> None:
        """End a run. After a bad batch, further ones show whether the weights were at fault."""
        if self._strikes:
            if not any(next(further_losses) < self._limit for _ in range(PATIENCE)):
                self._go_back()
            self._strikes = 0

    def _go_back(self) -> None:
        self._model.load_state_dict(self._weights)
        self._optimizer.load(self._moments)
        self._strikes, self._recent = 0, []

    def _keep(self) -> None:
        self._weights = copy.deepcopy(weights_of(self._model))
        self._moments = self._optimizer.state()

    def state(self) -> dict[str, Any]:
        return {
            "counters": (self.returns, self._strikes, self._limit, self._recent),
            "weights": self._weights,
            "moments": self._optimizer.merged(self._moments),
        }

    def load(self, state: dict[str, Any]) -> None:
        self.returns, self._strikes, self._limit, self._recent = state["counters"]
        self._weights, self._moments = state["weights"], state["moments"]


def divergence(step: int) -> TrainingError:
    return TrainingError(
        f"The loss diverged, and had not recovered by step {step}. Lower the learning rate "
        "(--rate), or check that the form is finite for any values of the unknown."
    )
