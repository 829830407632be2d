"""A Jacobian with what is known of its rows, and the structure that can be read from it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from fxpils.core.constraints import Gauge
from fxpils.core.maps import SparseMap
from fxpils.core.signature import Signature
from fxpils.core.spaces import Part

# The size that a one-way coupling is scaled to: too small to be pivoted on, or to spread rounding.
ONE_WAY = 1e-8


class Auxiliary(NamedTuple):
    """The maps into an H(curl) space, and on from there into an H(div) one, that multigrid needs.

    They take nodal potentials to their gradient, and nodal vectors to their interpolant.
    """

    gradient: sp.csr_array
    to_edges: sp.csr_array
    curl: sp.csr_array | None = None
    to_faces: sp.csr_array | None = None


@dataclass(eq=False)
class System:
    """A Jacobian CᵀJC over the stacked unknowns, so with zero rows and columns for fixed dofs.

    Attributes:
        auxiliary: Finds those maps for the part of that name.
        surrogate: The user's preconditioning form, assembled, if there is one.
    """

    jacobian: sp.csr_array
    signature: Signature
    auxiliary: Callable[[str], Auxiliary] | None = None
    surrogate: System | None = None

    @classmethod
    def restricted(
        cls,
        matrix: sp.csr_array,
        signature: Signature,
        auxiliary: Callable[[str], Auxiliary] | None = None,
    ) -> System:
        """That of a matrix J, which it may overwrite. Equal patterns of J give equal patterns."""
        if not signature.basis:
            free = signature.free
            matrix.data *= np.repeat(free, np.diff(matrix.indptr)) & free[matrix.indices]
            return cls(matrix, signature, auxiliary)
        # SciPy drops zeros, so an imaginary part that is never zero holds their places.
        basis, pattern = signature.basis.matrix, magnitudes(matrix)
        pattern.data[:] = 1
        total = basis.T @ matrix @ basis + 1j * (abs(basis).T @ pattern @ abs(basis))
        return cls(sp.csr_array(total).real.copy(), signature, auxiliary)

    @cached_property
    def parts(self) -> list[Part]:
        return self.signature.stacked_parts()

    @cached_property
    def free(self) -> np.ndarray:
        return self.signature.free

    @cached_property
    def masses(self) -> np.ndarray:
        """The diagonal of the mass matrix."""
        masses = np.empty(len(self.free))
        for part in self.parts:
            masses[part.dofs] = part.mass.diagonal()[:, None]
        return masses

    @cached_property
    def gauge(self) -> Gauge | None:
        """The null space over the stacked unknowns."""
        constraints = self.signature.constraints.values()
        if not any(c.gauge for c in constraints):
            return None
        empty = [sp.csr_array((len(c.free), 0)) for c in constraints]
        pairs = list(zip(constraints, empty, strict=True))
        modes = [c.gauge.modes.matrix if c.gauge else none for c, none in pairs]
        means = [c.gauge.means.matrix if c.gauge else none.T for c, none in pairs]
        return Gauge(SparseMap(sp.block_diag(modes)), SparseMap(sp.block_diag(means)))

    @cached_property
    def null_modes(self) -> sp.csc_array:
        """The Jacobian's own null vectors among the free dofs, one a column."""
        modes = self.gauge.modes.matrix if self.gauge else sp.csr_array((len(self.free), 0))
        return sp.csc_array(sp.diags_array(1.0 * self.free) @ modes)

    @cached_property
    def stiffness(self) -> np.ndarray:
        """A positive size for each row: its diagonal, or else that of its Schur complement."""
        diagonal = np.abs(self.jacobian.diagonal())
        sizes = diagonal.copy()
        empty = [p.dofs.ravel() for p in self.parts if not diagonal[p.dofs].any()]
        if empty:
            inverse = np.divide(1, diagonal, out=np.zeros_like(diagonal), where=diagonal > 0)
            rows = np.concatenate(empty)
            sizes[rows] = (abs(self.jacobian.multiply(self.jacobian.T)) @ inverse)[rows]
        for part in self.parts:
            own = sizes[part.dofs]
            typical = np.median(own[own > 0]) if own.any() else 1.0
            sizes[part.dofs] = np.where(own > 1e-14 * typical, own, typical)
        return sizes

    @property
    def owners(self) -> np.ndarray:
        return self.signature.owners

    def norms(self, vector: np.ndarray) -> np.ndarray:
        """The Euclidean norm of each part of a vector."""
        return np.sqrt(np.square(vector) @ self.signature.membership)

    def block_sizes(self, matrix: sp.csr_array, weights: np.ndarray) -> np.ndarray:
        """For each pair of parts, the sum of the magnitudes in that block of a weighted matrix."""
        columns = self.signature.membership * weights[:, None]
        return columns.T @ (magnitudes(matrix) @ columns)

    @cached_property
    def couplings(self) -> np.ndarray:
        """How strongly each part's equations depend on each other part, against the diagonal."""
        if len(self.parts) == 1:
            return np.zeros((1, 1))
        weights = (self.stiffness * np.bincount(self.owners)[self.owners]) ** -0.5
        return self.block_sizes(self.jacobian, weights) * (1 - np.eye(len(self.parts)))

    @cached_property
    def weights(self) -> np.ndarray:
        """What takes the unknowns to common units; ``stiffness / weights`` divides the equations.

        The diagonal fixes only the ratio of a part's equations to its unknowns. The level of both
        is set so that two parts act equally on one another, as in a symmetric matrix.
        """
        rows, columns = np.nonzero(self.couplings)
        logs, identity = np.log(self.couplings[rows, columns]), np.eye(len(self.parts))
        back = self.couplings[columns, rows]
        mutual = (logs + np.log(np.where(back > 0, back, 1))) / 2
        gaps = np.where(back > 0, mutual, np.log(ONE_WAY)) - logs
        levels = np.linalg.lstsq(identity[rows] - identity[columns], gaps)[0]
        for _ in self.parts:  # Where those aims conflict, too weak a coupling does less harm.
            np.minimum.at(levels, rows, levels[columns] + np.maximum(gaps, -logs))
        return np.sqrt(self.stiffness) * np.exp(levels)[self.owners]

    def is_symmetric(self, factors: np.ndarray) -> bool:
        """Whether the Jacobian is, with its rows times ``factors``. Each block counts by itself."""
        scaled = balanced(sp.diags_array(factors) @ self.jacobian, self.stiffness * np.abs(factors))
        defect, ones = scaled - scaled.T, np.ones(len(factors))
        if abs(defect).max() > 1e-9 * abs(scaled).max():
            return False
        return len(self.parts) == 1 or bool(
            (self.block_sizes(defect, ones) <= 1e-9 * self.block_sizes(scaled, ones)).all()
        )

    @cached_property
    def row_factors(self) -> np.ndarray | None:
        """Factors for the rows, one a part, that make the Jacobian symmetric, if there are any.

        Users write an equation with either sign, or multiplied by a density. The first part
        with a diagonal of its own gets a positive one.
        """
        diagonal, factors = self.jacobian.diagonal(), np.zeros(len(self.free))
        pending = sorted(
            range(len(self.parts)), key=lambda index: not diagonal[self.parts[index].dofs].any()
        )
        while pending:
            # A part's factor follows from that of a part that it is coupled to.
            index = min(pending, key=lambda i: not np.delete(self.couplings[i], pending).any())
            pending.remove(index)
            dofs = self.parts[index].dofs.ravel()
            above = (sp.diags_array(factors) @ self.jacobian[:, dofs]).T
            below = self.jacobian[dofs] @ sp.diags_array(np.abs(np.sign(factors)))
            overlap, size = above.multiply(below).sum(), below.multiply(below).sum()
            factors[dofs] = overlap / size if overlap else np.sign(diagonal[dofs].sum()) or 1.0
        # A factor of exactly one costs no product later.
        factors[np.abs(factors - 1) < 1e-12] = 1
        return factors if self.is_symmetric(factors) else None

    def admissible(self, x: Tensor) -> Tensor:
        """Errors in the unknowns, as the constraints allow them, less undetermined constants."""
        basis = self.signature.basis
        x = basis(x) if basis else x * torch.from_numpy(self.free)
        return self.gauge.remove(x) if self.gauge else x

    def regular(self, pin: bool) -> sp.csr_array:
        """The Jacobian made invertible, with a diagonal entry of typical size in each fixed row.

        Args:
            pin: How to treat a null space. Pinning one dof of each mode is exact for a direct
                solver; a tiny shift of the diagonal keeps multigrid's coarse grids accurate.
        """
        added = np.where(self.free, 0.0, 1.0)
        modes = self.null_modes
        if pin:
            added[modes.indices[modes.indptr[:-1]]] = 1.0
        else:
            added[modes.indices] = 1e-10
        diagonal = self.jacobian.diagonal()
        for part in self.parts:
            added[part.dofs] *= np.sign(diagonal[part.dofs].sum()) or 1.0
        return sp.csr_array(self.jacobian + sp.diags_array(added * self.stiffness))


def magnitudes(matrix: sp.csr_array) -> sp.csr_array:
    """``abs(matrix)``, without sorting or copying its indices."""
    return sp.csr_array((np.abs(matrix.data), matrix.indices, matrix.indptr), matrix.shape)


def balanced(matrix: sp.csr_array, stiffness: np.ndarray) -> sp.csr_array:
    """``matrix`` with rows and columns of order one, whatever their units."""
    weights = sp.diags_array(stiffness**-0.5)
    return sp.csr_array(weights @ matrix @ weights)


def rigid_modes(part: Part, block: sp.csr_array) -> np.ndarray | None:
    """Translations and rotations, if ``block`` couples the components of a displacement."""
    if part.nodes is None:
        return None
    points, entries = part.nodes.points, block.tocoo()
    count, dimension = points.shape
    across = entries.data[entries.row % part.components != entries.col % part.components]
    if np.abs(across).sum() <= 1e-12 * np.abs(entries.data).sum():
        return None
    modes = [np.tile(axis, (count, 1)) for axis in np.eye(part.components)]
    if part.components == dimension:
        centred = points - points.mean(axis=0)
        for i, j in zip(*np.triu_indices(dimension, 1), strict=True):
            rotation = np.zeros_like(points)
            rotation[:, i], rotation[:, j] = -centred[:, j], centred[:, i]
            modes.append(rotation)
    return np.reshape(modes, (len(modes), -1))
