"""The constants that a problem leaves undetermined."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from fxpils.discrete.constraints import Gauge
from fxpils.discrete.fields import Layout, Nodes, Part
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
        columns = [jacobian[:, start : start + layout.size] for jacobian in jacobians]
        constraint.gauge = _gauge(layout, constraint.fixed, pieces, columns, rounding)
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
    layout: Layout,
    fixed: np.ndarray,
    pieces: np.ndarray,
    columns: list[sp.csr_array],
    rounding: float,
) -> Gauge | None:
    """The gauge of one unknown.

    Args:
        layout: The unknown's layout.
        fixed: Its Dirichlet dofs.
        pieces: The connected piece of each cell.
        columns: Its columns of the Jacobian, at several states. A constant has to vanish in all.
        rounding: The relative error of their entries.
    """
    modes, means = [], []
    for part in layout.parts:
        mass = part.spread(part.mass, layout.size)
        for mode in _constants(part, pieces, layout.size):
            # Each row has to cancel to rounding, so that the weakest reaction term still counts.
            if not mode[fixed].any() and all(_cancels(block, mode, rounding) for block in columns):
                weights = mass @ mode
                modes.append(sp.csr_array(mode[None]))
                means.append(sp.csr_array(weights[None] / weights.sum()))
    return Gauge(SparseMap(sp.vstack(modes).T), SparseMap(sp.vstack(means))) if modes else None


def _constants(part: Part, pieces: np.ndarray, size: int) -> Iterator[np.ndarray]:
    assert part.nodes is not None
    for piece in range(pieces.max() + 1):
        nodes = part.nodes.cells[pieces == piece]
        for dofs in part.dofs.T:
            mode = np.zeros(size)
            mode[dofs[nodes]] = 1
            yield mode


def _cancels(block: sp.csr_array, mode: np.ndarray, rounding: float) -> bool:
    sizes = abs(block) @ mode
    if not sizes.any():
        return True  # A degenerate state says nothing; the others decide.
    return bool((np.abs(block @ mode) <= rounding * (sizes + np.median(sizes[sizes > 0]))).all())
