"""The constants that a problem leaves undetermined."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from fxpils.discrete.constraints import Gauge
from fxpils.discrete.fields import Layout, Nodes, Part, nodes_of
from fxpils.discrete.linear import SparseMap
from fxpils.discrete.signature import Signature


def set_gauges(signature: Signature, jacobians: list[sp.csr_array]) -> None:
    """Give each unknown the gauge for the constants that vanish in all of ``jacobians``."""
    jacobians = [jacobian for jacobian in jacobians if np.isfinite(jacobian.data).all()]
    if not jacobians:
        return  # The first solve reports it.
    pieces, rounding, start = _cell_pieces(signature.mesh), entry_rounding(signature.mesh), 0
    for name, layout in signature.unknowns.items():
        constraint = signature.constraints[name]
        vanishes = partial(_vanishes, jacobians, slice(start, start + layout.size), rounding)
        constraint.gauge = _gauge(layout, constraint.fixed, pieces, vanishes)
        start += layout.size


def entry_rounding(mesh: Nodes) -> float:
    """The relative error of a matrix entry, which grows for small cells far from the origin."""
    corners = mesh.points[mesh.cells]
    remoteness = np.abs(corners).max(axis=(1, 2)) / np.ptp(corners, axis=1).max(axis=1)
    return max(1e-11, 1e-14 * remoteness.max())


def _cell_pieces(mesh: Nodes) -> np.ndarray:
    """For each cell, the number of the connected piece of the mesh that it belongs to."""
    first = np.repeat(mesh.cells[:, 0], mesh.cells.shape[1])
    size = len(mesh.points)
    graph = sp.coo_array((np.ones(first.size), (first, mesh.cells.ravel())), (size, size))
    return connected_components(graph, directed=False)[1][mesh.cells[:, 0]]


def _gauge(
    layout: Layout, fixed: np.ndarray, pieces: np.ndarray, vanishes: Callable[[np.ndarray], bool]
) -> Gauge | None:
    """The gauge of one unknown, from its Dirichlet dofs and the connected piece of each cell."""
    modes, means = [], []
    for part in layout.parts:
        for mode in _constants(part, pieces, layout.size):
            if not mode[fixed].any() and vanishes(mode):
                weights = np.zeros(layout.size)
                weights[part.dofs] = part.mass @ mode[part.dofs]
                modes.append(sp.csr_array(mode[None]))
                means.append(sp.csr_array(weights[None] / weights.sum()))
    return Gauge(SparseMap(sp.vstack(modes).T), SparseMap(sp.vstack(means))) if modes else None


def _constants(part: Part, pieces: np.ndarray, size: int) -> Iterator[np.ndarray]:
    for piece in range(pieces.max() + 1):
        nodes = nodes_of(part).cells[pieces == piece]
        for dofs in part.dofs.T:
            mode = np.zeros(size)
            mode[dofs[nodes]] = 1
            yield mode


def _vanishes(
    jacobians: list[sp.csr_array], columns: slice, rounding: float, mode: np.ndarray
) -> bool:
    """Whether a mode of the unknown in ``columns`` is in the null space of all the Jacobians."""
    stacked = np.zeros(jacobians[0].shape[1])
    stacked[columns] = mode
    return all(_cancels(jacobian, stacked, rounding) for jacobian in jacobians)


def _cancels(jacobian: sp.csr_array, mode: np.ndarray, rounding: float) -> bool:
    """Each row has to cancel to rounding, so that the weakest reaction term still counts."""
    sizes = abs(jacobian) @ mode
    if not sizes.any():
        return True  # A degenerate state says nothing; the others decide.
    allowed = rounding * (sizes + np.median(sizes[sizes > 0]))
    return bool((np.abs(jacobian @ mode) <= allowed).all())
