"""A guess at the next time step, from the last few."""

import numpy as np

from fxpils.core.signature import Signature
from fxpils.solvers.anderson import reciprocal

ORDERS = (0, 1, 2, 4, 8, 16)
FITTED = 2  # The steps that a recurrence is fitted to. One is too few for a single shape.
CLEAR_GAIN = 0.8  # By which each further order has to shrink the error.
RIDGE = 1e-14


class Extrapolation:
    """Linear prediction: a sample's next change is a combination of its last ones.

    That follows decay and waves far better than a polynomial does. Each sample takes the order
    that would have predicted its last change best, so one that has just jumped stays where it is.

    Attributes:
        states: The last ones, stacked; none before the first step.
    """

    def __init__(self, signature: Signature) -> None:
        self._membership = signature.membership
        self.states: np.ndarray | None = None
        self._changes: list[np.ndarray] = []  # The latest first.
        self._grams: np.ndarray  # Their products in each part, (samples, parts, changes, changes).

    def add(self, states: np.ndarray) -> None:
        if self.states is None:
            self._grams = np.empty((len(states), self._membership.shape[1], 0, 0))
        else:
            kept, change = ORDERS[-1] + FITTED, states - self.states
            self._changes = [change, *self._changes[:kept]]
            products = np.stack([(change * x) @ self._membership for x in self._changes], axis=-1)
            self._grams = np.pad(self._grams[..., :kept, :kept], [(0, 0), (0, 0), (1, 0), (1, 0)])
            self._grams[..., 0, :] = self._grams[..., 0] = products
        self.states = states

    def guess(self) -> np.ndarray:
        assert self.states is not None
        guess, known = self.states.copy(), len(self._changes)
        units = np.einsum("spii->sp", self._grams)
        gram = np.einsum("spij,sp->sij", self._grams, reciprocal(units))
        best, weights = np.full(len(guess), np.inf), np.zeros((len(guess), known))
        for rank, order in enumerate(order for order in ORDERS if order + FITTED < known):
            trial = np.pad(-_fit(gram[:, 1:, 1:], order), [(0, 0), (1, 0)], constant_values=1)
            squares = np.einsum("si,sij,sj->s", trial, gram[:, : order + 1, : order + 1], trial)
            is_better = (misses := np.sqrt(np.abs(squares)) / CLEAR_GAIN**rank) < best
            best[is_better], weights[is_better, :order] = (
                misses[is_better],
                _fit(gram, order)[is_better],
            )
        for weight, change in zip(weights.T, self._changes, strict=True):
            guess += weight[:, None] * change
        return guess


def _fit(gram: np.ndarray, order: int) -> np.ndarray:
    """The weights that best make each of the latest changes from those before it."""
    normal = sum(gram[:, k : k + order + 1, k : k + order + 1] for k in range(FITTED))
    normal = normal * reciprocal(np.einsum("sii->s", normal))[:, None, None]
    return np.linalg.solve(normal[:, 1:, 1:] + RIDGE * np.eye(order), normal[:, 1:, :1])[..., 0]
