"""The proper orthogonal decomposition of many snapshots."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from scipy.linalg import eigh

MOST_MODES = 144
NEGLIGIBLE = 1e-4  # The share of the snapshots that modes may leave out.
SMALLEST = 0.3  # Of the median snapshot. Any larger one counts the same.
# Dirichlet values weigh so much that a projection keeps them, and leaves no kink beside them.
PENALTY = 1e4


@dataclass(eq=False)
class Pod:
    """The proper orthogonal decomposition of ``(samples, dofs)`` values in a sparse norm.

    Attributes:
        fixed: Which dofs have Dirichlet values.
    """

    values: np.ndarray
    norm: sp.csr_array
    fixed: np.ndarray

    def __post_init__(self) -> None:
        sizes = np.sqrt(np.abs((self.values * (self.values @ self.norm)).sum(axis=1)))
        usual = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
        lengths = np.maximum(sizes, SMALLEST * usual)
        self._squares = (sizes / lengths) ** 2
        self.values = self.values / lengths[:, None]

    @cached_property
    def inner(self) -> sp.csr_array:
        """The inner product that the modes are orthonormal in."""
        ends = np.square(self.values[:, self.fixed]).max(initial=0) * self.fixed.sum()
        weight = PENALTY / max(ends, np.square(self.values).max() * 1e-6, 1e-300)
        return sp.csr_array(self.norm + sp.diags_array(weight * self.fixed))

    @cached_property
    def _gram(self) -> np.ndarray:
        return self.values @ (self.values @ self.inner).T

    def _principal(self, rows: np.ndarray) -> np.ndarray:
        """The combinations of those samples that are their modes."""
        gram = self._gram[np.ix_(rows, rows)]
        leading = max(0, len(gram) - MOST_MODES), len(gram) - 1
        squares, vectors = (x[..., ::-1] for x in eigh(gram, subset_by_index=leading))
        left = np.trace(gram) - np.cumsum(squares) + squares
        kept = (left > NEGLIGIBLE**2 * self._squares[rows].sum()) & (squares > 1e-14 * squares[0])
        # An eigenvector's sign is arbitrary, and would differ between machines.
        signs = np.sign(np.cos(np.arange(len(gram))) @ vectors[:, kept])
        return (vectors[:, kept] * signs / np.sqrt(squares[kept])).T

    def modes(self) -> np.ndarray:
        return self._principal(np.arange(len(self.values))) @ self.values

    def missed(self, held_out: np.ndarray) -> float:
        """The mean share of those samples that the modes of the others miss."""
        others = np.flatnonzero(~held_out)
        modes = self._principal(others) @ self.values[others]
        left = self.values[held_out] - self.values[held_out] @ self.inner @ modes.T @ modes
        return float(np.sqrt(np.abs((left * (left @ self.norm)).sum(axis=1))).mean())


def orthonormal(shapes: np.ndarray, norm: sp.csr_array) -> np.ndarray:
    """A basis of the span of some rows."""
    shapes = shapes / np.sqrt((shapes * (shapes @ norm)).sum(axis=1, keepdims=True))
    squares, vectors = np.linalg.eigh(shapes @ (shapes @ norm).T)
    kept = squares > 1e-12
    vectors = vectors[:, kept] * np.sign(np.cos(np.arange(len(squares))) @ vectors[:, kept])
    return (vectors / np.sqrt(squares[kept])).T @ shapes
