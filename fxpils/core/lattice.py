"""Regular grids: a lattice around a mesh, and the grid that a mesh's own nodes may form."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from fxpils.core.cells import Nodes, gauss_rule, metrics
from fxpils.core.spaces import Part
from fxpils.errors import InputError


@dataclass(eq=False)
class Lattice:
    """``shape`` equally spaced points on each axis, from ``origin``, flattened in C order.

    Along the ``periodic`` axes, the first point follows the last.
    """

    origin: np.ndarray
    spacing: np.ndarray
    shape: tuple[int, ...]
    periodic: tuple[int, ...] = ()

    def points(self) -> np.ndarray:
        """Coordinates, ``(points, dimension)``."""
        return self.origin + self.spacing * np.indices(self.shape).reshape(len(self.shape), -1).T

    def spline(self, points: np.ndarray) -> sp.csr_array:
        """The ``(points, lattice points)`` matrix of quadratic B-splines centred on the lattice.

        Rows sum to one. Each spline reaches 1.5 spacings, so ``points`` should keep half a
        spacing inside the outermost lattice points; beyond, the edge values are repeated.
        """
        count = len(points)
        columns, weights = np.zeros((count, 1), np.int64), np.ones((count, 1))
        for axis, position in enumerate(((points - self.origin) / self.spacing).T):
            nearest = np.rint(position)
            t = position - nearest
            weight = np.stack([(0.5 - t) ** 2 / 2, 0.75 - t**2, (0.5 + t) ** 2 / 2], axis=1)
            index, size = nearest[:, None].astype(np.int64) + np.arange(-1, 2), self.shape[axis]
            index = index % size if axis in self.periodic else index.clip(0, size - 1)
            columns = (columns[:, :, None] * size + index[:, None]).reshape(count, -1)
            weights = (weights[:, :, None] * weight[:, None]).reshape(count, -1)
        starts = np.arange(count + 1) * columns.shape[1]
        shape = (count, int(np.prod(self.shape)))
        return sp.csr_array((weights.ravel(), columns.ravel(), starts), shape)


@dataclass(eq=False)
class Grid:
    """Nodes at every combination of some coordinates.

    Attributes:
        ticks: The coordinates along each axis, ascending.
        nodes: The number of the node at each point, in the grid's shape.
    """

    ticks: list[np.ndarray]
    nodes: np.ndarray


def grid_of(part: Part, user: str, remedy: str) -> Grid:
    """The grid of a part's nodes, or an error that tells who needs one and what to do."""
    if part.nodes is None:
        raise InputError(f"{user} needs values at nodes, which '{part.name}' has not. {remedy}")
    ticks, places = [], []
    for x in part.nodes.points.T:
        distinct = np.unique(x)
        gaps = np.diff(distinct) > 1e-9 * np.ptp(x) + 1e-14 * np.abs(x).max()
        ticks.append(distinct[np.append(True, gaps)])
        places.append(np.digitize(x, ticks[-1]) - 1)
    shape, order = [len(axis) for axis in ticks], np.lexsort(places[::-1])
    repeated = not np.diff(np.array(places)[:, order]).any(axis=0).all()
    if np.prod(shape, dtype=float) != len(order) or repeated or min(shape) < 2:
        raise InputError(
            f"{user} needs a grid along the coordinate axes with one node at each point, but the "
            f"{len(order):,} nodes of '{part.name}' have {' × '.join(map(str, shape))} distinct "
            f"coordinates. {remedy}"
        )
    return Grid(ticks, order.reshape(shape))


def moments(mesh: Nodes, nodes: Nodes, lattice: Lattice) -> sp.csr_array:
    """The integrals of a field against each of the lattice's splines, from its nodal values.

    Being integrals, they are the same on any mesh, coarser or finer than the lattice. They are
    scaled so that a field of ones gives one in the bulk of the domain.
    """
    mesh = nodes.submesh or mesh
    corners = mesh.points[mesh.cells]
    spans = (np.ptp(corners, axis=1) / lattice.spacing).max(axis=1)
    orders = np.clip(np.ceil(2 * spans + 0.5), 1, 24).astype(int)
    total = sp.csr_array((int(np.prod(lattice.shape)), len(nodes.points)))
    for order in np.unique(orders):
        reference, weights = gauss_rule(mesh, order)
        shapes, basis = mesh.basis(reference), nodes.basis(reference)
        for cells, metric in metrics(mesh, np.flatnonzero(orders == order), reference):
            volumes = weights * np.sqrt(np.abs(np.linalg.det(metric)))
            values = (volumes[:, :, None] * basis).reshape(volumes.size, -1)
            sampled = nodes.matrix(cells.repeat(len(reference)), values)
            points = (shapes @ corners[cells]).reshape(volumes.size, -1)
            total = total + lattice.spline(points).T @ sampled
    coverage = total.sum(axis=1)
    return sp.csr_array(total * (coverage.sum() / np.square(coverage).sum()))


def covering(mesh: Nodes, shape: tuple[int, ...]) -> Lattice:
    """The lattice of that shape whose splines just cover the mesh's bounding box."""
    margins = np.where(np.isin(range(len(shape)), mesh.periodic), 0, 1)
    spacing = extents(mesh) / (np.array(shape) - 2 * margins)
    return Lattice(
        mesh.points.min(axis=0) + (0.5 - margins) * spacing, spacing, shape, mesh.periodic
    )


def doubled(lattice: Lattice) -> Lattice:
    shape = tuple(2 * size for size in lattice.shape)
    return Lattice(
        lattice.origin - lattice.spacing / 4, lattice.spacing / 2, shape, lattice.periodic
    )


def extents(mesh: Nodes) -> np.ndarray:
    sides = np.ptp(mesh.points, axis=0)
    return np.maximum(sides, 1e-9 * sides.max())  # A surface in space can be flat.


def in_unit_box(mesh: Nodes, points: np.ndarray) -> np.ndarray:
    """Coordinates that run from 0 to 1 across the mesh's bounding box."""
    return (points - mesh.points.min(axis=0)) / extents(mesh)
