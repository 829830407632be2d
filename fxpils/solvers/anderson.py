"""Anderson's acceleration of x ← x − g(x), for each sample of a batch by itself."""

import numpy as np

DEPTH = 20  # Iterates that are remembered.
RIDGE = 1e-13  # Keeps corrections that are all but parallel from spoiling the combination.


class Anderson:
    """For a linear g it is akin to GMRES. A sample that is done leaves through ``keep``.

    Args:
        count: The number of samples.
        masses: ``(dofs, parts)``, the weights of each part's squared norm.
    """

    def __init__(self, count: int, masses: np.ndarray) -> None:
        self._masses, self._steps = masses, 0
        self._corrections, self._images = (
            [np.empty((DEPTH, len(masses))) for _ in range(count)] for _ in range(2)
        )
        self._grams = np.zeros((count, DEPTH, DEPTH, masses.shape[1]))

    def advance(self, states: np.ndarray, corrections: np.ndarray, units: np.ndarray) -> np.ndarray:
        """The next states. Each part of a correction counts against its ``units``."""
        slot, known = self._steps % DEPTH, min(self._steps + 1, DEPTH)
        self._steps += 1
        grams = self._grams[:, :known, :known]
        for row, (state, correction) in enumerate(zip(states, corrections, strict=True)):
            self._corrections[row][slot], self._images[row][slot] = correction, state - correction
            products = self._corrections[row][:known] @ (correction[:, None] * self._masses)
            grams[row, slot] = grams[row, :, slot] = products
        gram = np.einsum("sijp,sp->sij", grams, reciprocal(units) ** 2)
        scales = reciprocal(np.sqrt(np.einsum("sii->si", gram)))
        cosines = np.nan_to_num(gram * scales[:, None] * scales[:, :, None], posinf=0, neginf=0)
        cosines += RIDGE * np.eye(known)
        weights = scales * np.linalg.solve(cosines, scales[..., None])[..., 0]
        weights[scales[:, slot] == 0] = np.eye(known)[slot]  # Nothing is left to correct.
        weights /= weights.sum(axis=1, keepdims=True)
        return np.stack([w @ own[:known] for w, own in zip(weights, self._images, strict=True)])

    def keep(self, rows: np.ndarray) -> None:
        """Go on with the samples in that mask."""
        self._grams = self._grams[rows]
        self._corrections, self._images = (
            [history[row] for row in np.flatnonzero(rows)]
            for history in (self._corrections, self._images)
        )


def reciprocal(values: np.ndarray) -> np.ndarray:
    """One over the values, or zero where they are."""
    return np.divide(1, values, out=np.zeros_like(values), where=values > 0)
