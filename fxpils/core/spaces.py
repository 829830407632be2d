"""What the numbers of a field mean: where its nodes are, and which dofs belong to which part."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from fxpils.core.cells import Nodes
from fxpils.core.maps import SparseMap

Fields = dict[str, Tensor]
"""Name to a ``(batch, dofs)`` tensor, in physical units and DOLFINx's order."""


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
