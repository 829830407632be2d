"""Whether a displacement of its nodes leaves a mesh usable: no cell folded, and none on another."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fxpils.core.cells import CANDIDATE_CELLS, Nodes
from fxpils.core.maps import Table
from fxpils.core.neighbours import KDTree

FLAT = 0.03
"""A cell that keeps less of its shape is all but flattened."""
_NUMBERS_AT_ONCE = 2**20


class Folds:
    """Tests of a batch of displacements, ``(batch, nodes * gdim)``, of one mesh."""

    def __init__(self, mesh: Nodes) -> None:
        self._mesh = mesh
        centre = mesh.reference.mean(axis=0, keepdims=True)
        is_affine = mesh.is_simplex and mesh.degree == 1
        slopes = mesh.slopes(centre if is_affine else np.vstack([centre, mesh.reference]))
        corners = mesh.points[mesh.cells]
        tangents = np.einsum("tqn,cng->qcgt", slopes, corners - corners[:, :1], optimize=True)
        # A curve or surface in space is seen along its normals as read.
        is_embedded = mesh.tdim < mesh.points.shape[1]
        frames = np.linalg.qr(tangents[0])[0] if is_embedded else None
        tangents = tangents if frames is None else frames.mT @ tangents
        self._frames = None if frames is None else Table(frames)
        self._sizes = Table(np.abs(tangents[0]).max(axis=(1, 2)))  # Powers of a size may underflow.
        self._tangents = Table(tangents.transpose(2, 3, 0, 1) / self._sizes.values)
        self._slopes, self._cells = Table(slopes), Table(mesh.cells.T)

    @cached_property
    def _shapes(self) -> Table:
        """Made on first use: the constructor may run under ``torch.func``, which hides values."""
        return Table(_shape(torch.from_numpy(self._tangents.values)).numpy())

    def folded(self, displacement: Tensor) -> Tensor:
        """Which samples turn some part of a cell inside out, ``(batch,)``."""
        return ~(self.kept(displacement).amin(dim=1) > 0)

    @torch.no_grad()
    def kept(self, displacement: Tensor) -> Tensor:
        """How much of its shape each cell keeps at its worst node, ``(batch, cells)``.

        That is the ratio of its Jacobian's condition numbers before and after, so one for a cell
        that is only turned or scaled, zero for a flat one and negative for a folded one.
        """
        step = max(1, _NUMBERS_AT_ONCE // self._tangents.values.size)
        return torch.cat([self._kept(piece) for piece in displacement.split(step)])

    def _kept(self, x: Tensor) -> Tensor:
        nodes = x.unflatten(1, self._mesh.points.shape).permute(2, 0, 1)[:, :, self._cells.like(x)]
        if self._frames:
            nodes = torch.einsum("cgt,gbnc->tbnc", self._frames.like(x), nodes)
        nodes = (nodes - nodes[:, :, :1]) / self._sizes.like(x)
        change = self._slopes.like(x)[:, None] @ nodes[:, None]
        before = self._shapes.like(x)
        ratios = _shape(change.add_(self._tangents.like(x)[:, :, None])) / before
        # gmsh leaves some curved cells folded at a node, and nearly so at others.
        return ratios.where(before / before[0] > FLAT, torch.inf).amin(dim=1).nan_to_num(0.0)

    def overlaps(self, displacement: np.ndarray) -> np.ndarray:
        """For one sample without folds, the cells of the boundary that come to lie on others."""
        if self._frames:
            return np.empty(0, np.int64)
        points = self._mesh.points + displacement.reshape(self._mesh.points.shape)
        return self._probes[0][self._covered(points) & ~self._covered_as_read]

    @cached_property
    def _probes(self) -> tuple[np.ndarray, np.ndarray]:
        """Points just inside each facet of the boundary: their cells, and weights of vertices."""
        linear = self._mesh.linear
        facets, cells = np.nonzero(self._mesh.exposed())
        weights = linear.on_facets(linear.reference) + 0.05
        return cells, (weights / weights.sum(axis=1, keepdims=True))[facets]

    @cached_property
    def _covered_as_read(self) -> np.ndarray:
        return self._covered(self._mesh.points)

    def _covered(self, points: np.ndarray) -> np.ndarray:
        (cells, weights), mesh = self._probes, self._mesh
        if not len(cells):
            return np.zeros(0, bool)
        probes = np.einsum("pn,png->pg", weights, points[mesh.linear.cells[cells]])
        simplices = corner_simplices(mesh)
        corners = points[simplices.reshape(-1, mesh.tdim + 1)]
        count = min(CANDIDATE_CELLS * simplices.shape[1], len(corners))
        near = KDTree(corners.mean(axis=1)).query(probes, range(1, count + 1))[1]
        inverses = np.linalg.inv(corners[:, 1:] - corners[:, :1])
        x = np.einsum("pkg,pkgt->pkt", probes[:, None] - corners[near, 0], inverses[near])
        is_inside = (x.min(axis=2) > -1e-9) & (x.sum(axis=2) < 1 + 1e-9)
        return (is_inside & (near // simplices.shape[1] != cells[:, None])).any(axis=1)


def corner_simplices(mesh: Nodes) -> np.ndarray:
    """Each cell as itself, or as the simplices at its corners, ``(cells, count, tdim + 1)``."""
    if mesh.is_simplex:
        return mesh.linear.cells[:, None]
    flips = np.array([0, *2 ** np.arange(mesh.tdim)])
    return mesh.cells[:, np.arange(2**mesh.tdim)[:, None] ^ flips]


def _shape(jacobians: Tensor) -> Tensor:
    """The reciprocal condition number, with the determinant's sign, of ``(tdim, tdim, ...)``."""
    squares = jacobians.square().sum(dim=(0, 1))
    if len(jacobians) == 1:
        return jacobians[0, 0]
    if len(jacobians) == 2:
        return (jacobians[0, 0] * jacobians[1, 1] - jacobians[0, 1] * jacobians[1, 0]) / squares
    cofactors = [
        jacobians[i - 2, j - 2] * jacobians[i - 1, j - 1]
        - jacobians[i - 2, j - 1] * jacobians[i - 1, j - 2]
        for i in range(3)
        for j in range(3)
    ]
    determinants = sum(jacobians[0, j] * cofactors[j] for j in range(3))
    return determinants / (squares * sum(c * c for c in cofactors)).sqrt()
