"""A guess at the next time step, from the last few."""

import numpy as np

from fxpils.core.signature import Signature

HIGHEST_DEGREE = 6
CLEAR_GAIN = 0.7  # By which each further degree has to shrink the error.


class Extrapolation:
    """Each part of each sample follows the polynomial that would have predicted its last step best.

    So a smooth history gets a high degree, and one that has just jumped stays where it is.

    Attributes:
        differences: The last states, and then their backward differences of each order.
    """

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self.differences: list[np.ndarray] = []

    def add(self, states: np.ndarray) -> None:
        earlier, self.differences = self.differences[: HIGHEST_DEGREE + 1], [states]
        for difference in earlier:
            self.differences.append(self.differences[-1] - difference)

    def guess(self) -> np.ndarray:
        states, *differences = self.differences
        guess = states.copy()
        if differences:
            membership = self._signature.membership
            misses = [
                np.sqrt(np.square(difference) @ membership) / CLEAR_GAIN**degree
                for degree, difference in enumerate(differences)
            ]
            degrees = np.argmin(misses, axis=0)
            for degree, difference in enumerate(differences[: degrees.max()]):
                guess += difference * ((degrees > degree) @ membership.T)
        return guess
