"""What the numbers of a field mean: where its nodes are, and which dofs belong to which part."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from numpy.polynomial import legendre
from torch import Tensor

from fxpils.discrete.linear import SparseMap

Fields = dict[str, Tensor]
"""Name to a ``(batch, dofs)`` tensor, in physical units and DOLFINx's order."""


@dataclass(eq=False)
class Nodes:
    """The nodes of a scalar Lagrange space, continuous or not, or of a mesh's geometry.

    Attributes:
        points: Coordinates, ``(nodes, gdim)``.
        cells: The nodes of each cell in Basix's order, ``(cells, nodes per cell)``.
        reference: Where those nodes lie in the reference cell, ``(nodes per cell, tdim)``.
        cell_type: ``interval``, ``triangle``, ``quadrilateral``, ``tetrahedron`` or ``hexahedron``.
        degree: The element's degree.
    """

    points: np.ndarray
    cells: np.ndarray
    reference: np.ndarray
    cell_type: str
    degree: int

    @property
    def tdim(self) -> int:
        return self.reference.shape[1]

    @property
    def is_simplex(self) -> bool:
        return self.cell_type in ("interval", "triangle", "tetrahedron")

    def basis(self, reference: np.ndarray) -> np.ndarray:
        """The element's basis functions at points of the reference cell, ``(points, nodes)``."""
        return self._derivative(reference, None)

    def slopes(self, reference: np.ndarray) -> np.ndarray:
        """Their derivatives along each of that cell's axes, ``(tdim, points, nodes)``."""
        return np.stack([self._derivative(reference, axis) for axis in range(self.tdim)])

    def _derivative(self, reference: np.ndarray, axis: int | None) -> np.ndarray:
        powers = np.indices((self.degree + 1,) * self.tdim).reshape(self.tdim, -1).T
        if self.is_simplex:
            powers = powers[powers.sum(axis=1) <= self.degree]

        def polynomials(points: np.ndarray, axis: int | None) -> np.ndarray:
            values = legendre.legvander(2 * points - 1, self.degree)
            if axis is not None:
                derivative = legendre.legder(np.eye(self.degree + 1), scl=2)
                values[:, axis] = values[:, axis, : len(derivative)] @ derivative
            return values[:, np.arange(self.tdim), powers].prod(axis=2)

        return np.linalg.solve(
            polynomials(self.reference, None).T, polynomials(reference, axis).T
        ).T

    def interpolation(self, target: "Nodes") -> sp.csr_array:
        """The matrix from values at these nodes to values at other nodes on the same mesh."""
        _, first = np.unique(target.cells, return_index=True)
        cell, local = np.divmod(first, target.cells.shape[1])
        weights = self.basis(target.reference).round(12)[local]
        starts = np.arange(len(first) + 1) * weights.shape[1]
        shape = (len(target.points), len(self.points))
        matrix = sp.csr_array((weights.ravel(), self.cells[cell].ravel(), starts), shape)
        matrix.eliminate_zeros()
        return matrix


@dataclass(eq=False)
class Part:
    """A scalar, vector or tensor quantity: a whole field, or one sub-space of a mixed one.

    Attributes:
        name: The field's name, with ``[i]`` appended for a sub-space.
        dofs: Its positions in the field, ``(nodes, components)``.
        nodes: Where it lives, or ``None`` for a ``Constant``, which has one row of ``dofs``.
        mass: The scalar mass matrix of ``nodes``; ``[[1]]`` for a ``Constant``.
        shape: That of its values in UFL, if known. A symmetric tensor has fewer components.
    """

    name: str
    dofs: np.ndarray
    nodes: Nodes | None
    mass: sp.csr_array
    shape: tuple[int, ...] | None = None

    @property
    def components(self) -> int:
        return self.dofs.shape[1]

    def spread(self, matrix: sp.sparray, size: int) -> sp.csr_array:
        """A matrix between nodes, acting on each component within a field of ``size`` dofs."""
        blocks = sp.kron(matrix, sp.eye_array(self.components), format="coo")
        dofs = self.dofs.ravel()
        return sp.csr_array((blocks.data, (dofs[blocks.row], dofs[blocks.col])), (size, size))


def union(dofs: Iterable[np.ndarray]) -> np.ndarray:
    """All those dofs, sorted. On a large mesh, counting is many times as fast as ``np.unique``."""
    return np.flatnonzero(np.bincount(np.concatenate([np.empty(0, np.int64), *dofs])))


def nodes_of(part: Part) -> Nodes:
    """The nodes of a part that is known to be no ``Constant``."""
    assert part.nodes is not None
    return part.nodes


def dof_volumes(parts: list[Part]) -> np.ndarray:
    """The diagonal of the mass matrix, over the dofs that these parts make up."""
    volumes = np.zeros(sum(part.dofs.size for part in parts))
    for part in parts:
        volumes[part.dofs] = part.mass.diagonal()[:, None]
    return volumes


@dataclass(eq=False)
class Layout:
    """The parts of one field."""

    parts: list[Part]

    @property
    def size(self) -> int:
        return sum(part.dofs.size for part in self.parts)

    @cached_property
    def _masses(self) -> dict[str, SparseMap]:
        return {part.name: SparseMap(part.spread(part.mass, self.size)) for part in self.parts}

    def squared_norms(self, values: Tensor) -> Fields:
        """Each part's squared L² norm, ``(batch,)``, from the field's values."""
        return {name: (values * mass(values)).sum(1) for name, mass in self._masses.items()}
