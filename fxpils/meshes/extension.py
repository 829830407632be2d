"""The motion of a mesh's inside, from that of its boundary, as if it were an elastic solid."""

import numpy as np
import scipy.sparse as sp
import torch
from scipy.sparse.linalg import splu

from fxpils.core.cells import Nodes
from fxpils.core.folds import Folds, corner_simplices

ROUNDS = 8
STRAIN = 2.0  # twice the strain at which cells fold
GOOD = 0.5  # Cells that keep this much of their shape need no more stiffening.


class Extension:
    """Linear elasticity on a mesh's vertices, stiffer in smaller cells.

    Other nodes take the mean motion of their vertices, so straight cells stay straight.

    Args:
        mesh: The geometry.
        free: The projector on the directions left free at each node, ``(nodes, gdim, gdim)``.

    Attributes:
        direct: From a displacement in the other directions to all that it moves by itself.
        spread: From the unknowns, which ``solve`` finds, to the rest of the displacement.
    """

    def __init__(self, mesh: Nodes, free: np.ndarray) -> None:
        self._mesh, (count, gdim) = mesh, mesh.points.shape
        vertices, used = np.unique(mesh.linear.cells), np.unique(mesh.cells)
        cells, local = mesh.owners()
        weights = mesh.linear.matrix(cells, mesh.linear.basis(mesh.reference).round(12)[local])
        weights = sp.eye_array(count, format="csr")[:, used] @ weights
        projector = sp.csr_array(sp.bsr_array((free, np.arange(count), np.arange(count + 1))))
        following = projector @ sp.kron(weights, sp.eye_array(gdim))
        held = sp.eye_array(count * gdim) - projector

        is_free, directions = np.linalg.eigh(free[vertices])
        which, columns = np.nonzero(is_free > 0.5)
        rows = vertices[which, None] * gdim + np.arange(gdim)
        entries = (
            directions[which, :, columns].ravel(),
            rows.ravel(),
            gdim * np.arange(len(rows) + 1),
        )
        self._unknowns = sp.csc_array(entries, (count * gdim, len(rows)))
        self._held = _pruned(held)
        self.direct = _pruned(held + following @ held)
        self.spread = _pruned(following @ self._unknowns)

        self._strains, volumes = _strains(mesh)
        self._stiffness = volumes / volumes.sum(axis=1, keepdims=True)  # ∝ 1 / a cell's volume
        self._factorise()

    def __call__(self, given: np.ndarray) -> np.ndarray:
        """Displacements, ``(samples, nodes * gdim)``, with their free parts replaced."""
        return given @ self.direct.T + self.solve(given) @ self.spread.T

    def solve(self, given: np.ndarray) -> np.ndarray:
        loads = self._coupling @ given.T
        return -(self._factors.solve(loads) if len(loads) else loads).T

    def adapt(self, given: np.ndarray, linear: bool = False) -> None:
        """Stiffen the cells that these displacements distort, for as long as the worst gains.

        With ``linear``, only their shapes count: the result is the same at any amplitude.
        """
        if linear:
            strain = (
                np.abs(self._strains @ self(given).T).max()
                / np.ptp(self._mesh.points, axis=0).max()
            )
            given = given * (STRAIN / strain if strain else 0)
        folds, best = Folds(self._mesh), (-np.inf, self._stiffness)
        for remaining in reversed(range(ROUNDS)):
            kept = folds.kept(torch.from_numpy(self(given))).amin(dim=0).numpy()
            best = max(best, (kept.min(), self._stiffness), key=lambda pair: pair[0])
            if kept.min() > GOOD or not remaining:
                break
            self._stiffness = self._stiffness / kept.clip(0.1, 1)[:, None]
            self._factorise()
        if best[1] is not self._stiffness:
            self._stiffness = best[1]
            self._factorise()

    def _factorise(self) -> None:
        weights = self._stiffness.repeat(self._strains.shape[0] // self._stiffness.size)
        forces = (self._strains @ self._unknowns).T @ sp.diags_array(weights) @ self._strains
        self._coupling, matrix = forces @ self._held, sp.csc_array(forces @ self._unknowns)
        if matrix.shape[0]:
            # The shift holds a piece that nothing else does.
            matrix = sp.csc_array(matrix + sp.diags_array(1e-13 * matrix.diagonal()))
            options = {"SymmetricMode": True}
            self._factors = splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options)


def _strains(mesh: Nodes) -> tuple[sp.csr_array, np.ndarray]:
    """From a displacement to the strain in each corner simplex, and the volumes of those."""
    simplices = corner_simplices(mesh)
    flat, gdim = simplices.reshape(-1, mesh.tdim + 1), mesh.points.shape[1]
    edges = (mesh.points[flat[:, 1:]] - mesh.points[flat[:, :1]]) / np.ptp(
        mesh.points, axis=0
    ).max()
    metrics = edges @ edges.mT
    gradients = np.linalg.solve(metrics, edges)
    gradients = np.concatenate([-gradients.sum(axis=1, keepdims=True), gradients], axis=1)
    i, j = np.triu_indices(gdim)
    entries = np.concatenate([gradients[:, :, j], gradients[:, :, i]], axis=1)
    entries = entries * np.where(i == j, 1, 2**0.5)
    columns = np.concatenate([flat[:, :, None] * gdim + i, flat[:, :, None] * gdim + j], axis=1)
    starts = np.arange(len(flat) * len(i) + 1) * entries.shape[1]
    shape = len(starts) - 1, mesh.points.size
    strains = sp.csr_array((entries.mT.ravel(), columns.mT.ravel(), starts), shape)
    return strains, np.sqrt(np.linalg.det(metrics)).reshape(simplices.shape[:2])


def _pruned(matrix: sp.sparray) -> sp.csr_array:
    """A matrix of weights, without those that are rounding errors."""
    matrix = sp.csr_array(matrix)
    matrix.data[np.abs(matrix.data) < 1e-12] = 0
    matrix.eliminate_zeros()
    return matrix
