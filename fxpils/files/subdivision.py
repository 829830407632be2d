"""Fields as polynomials in each cell, and their values on subdivided cells."""

import itertools
import math
import re
from collections.abc import Iterable

import numpy as np

from fxpils.core.cells import Nodes, same_geometry
from fxpils.core.spaces import Layout, Part

# XDMF's linear and quadratic cells: their names, and their nodes' coordinates in halves.
_SHAPES = {
    "interval": ("Polyline", "Edge_3", "0 2 1"),
    "triangle": ("Triangle", "Triangle_6", "00 20 02 10 11 01"),
    "quadrilateral": ("Quadrilateral", "Quadrilateral_9", "00 20 22 02 10 21 12 01 11"),
    "tetrahedron": ("Tetrahedron", "Tetrahedron_10", "000 200 020 002 100 110 010 001 101 011"),
    "hexahedron": (
        "Hexahedron",
        "Hexahedron_27",
        "000 200 220 020 002 202 222 022 100 210 120 010 102 212 122 012 001 201 221 021 "
        "011 211 101 121 110 112 111",
    ),
}


def named_parts(name: str, layout: Layout) -> list[tuple[str, Part]]:
    """A layout's parts under ``name``, so that one layout can serve several fields."""
    if len(layout.parts) == 1:
        return [(name, layout.parts[0])]
    return [(name + re.findall(r"(?:\[\d+\])*$", part.name)[0], part) for part in layout.parts]


def polynomial_nodes(part: Part) -> Nodes | None:
    """Those whose values determine the part in each cell. A ``Constant`` has none."""
    return part.element.polynomials if part.element else part.nodes


def is_uniform(part: Part) -> bool:
    """Whether one value holds throughout: that of a ``Constant`` or of the real element."""
    return part.nodes is None and len(part.dofs) == 1


def nodal_values(part: Part, field: np.ndarray) -> np.ndarray:
    """From a field's ``(..., dofs)`` to ``(..., nodes, *shape)`` at its ``polynomial_nodes``."""
    if part.is_complex:
        return nodal_values(part.real, field[..., ::2] + 1j * field[..., 1::2])
    values = part.to_polynomials(field[..., part.dofs])
    return values[..., _entries(part, values.shape[-1])]


def _entries(part: Part, components: int) -> np.ndarray:
    """Which of the components each entry of a part's values is, in the shape of those values."""
    shape = part.shape
    if shape is None:  # Files of version 1 do not say.
        gdim = part.nodes.points.shape[1] if part.nodes else 2
        squares = {9: (3, 3), gdim**2: (gdim, gdim)}
        shape = squares.get(components, (components,))
    if math.prod(shape) == components:
        return np.arange(components).reshape(shape)
    # Of a symmetric tensor, Basix stores the lower triangle row by row.
    columns, rows = np.sort(np.indices(shape), axis=0)
    return rows * (rows + 1) // 2 + columns


def meshes_of(mesh: Nodes, spaces: Iterable[Nodes | None]) -> list[Nodes]:
    """The geometry that each space lies on. Equal submeshes become one object."""
    found: list[Nodes] = []
    for nodes in spaces:
        own = (nodes and nodes.submesh) or mesh
        same = (other for other in found if same_geometry(other, own))
        found.append(own if own is mesh else next(same, own))
    return found


def evaluate(
    nodes: Nodes, values: np.ndarray, points: np.ndarray, cells: np.ndarray | slice = slice(None)
) -> np.ndarray:
    """``(nodes, components)`` values at reference points, as ``(cells, points, components)``."""
    return np.tensordot(values[nodes.cells[cells]], nodes.basis(points), (1, 1)).swapaxes(1, 2)


def subdivide(dimension: int, simplex: bool, divisions: int) -> tuple[np.ndarray, np.ndarray]:
    """Small copies of a reference cell that fill it: the point x of one is ``origin + x @ axes``.

    Returns:
        The origins, ``(copies, dimension)``, and axes, ``(copies, dimension, dimension)``, as
        integers in units of ``1 / divisions``. No copy is mirrored.
    """
    identity = np.eye(dimension, dtype=int)
    origins = np.indices((divisions,) * dimension).reshape(dimension, -1).T
    if not simplex:
        return origins, np.broadcast_to(identity, (len(origins), dimension, dimension))
    # Each order of the axes cuts a simplex from a cube. Those in x ≥ y ≥ z fill one large simplex,
    # which differences of coordinates shear into the reference cell.
    paths = np.array(
        [identity[list(p)].cumsum(0) for p in itertools.permutations(range(dimension))]
    )
    shear = identity - np.eye(dimension, k=-1, dtype=int)
    axes = np.tile(paths @ shear, (len(origins), 1, 1))
    origins = (origins @ shear).repeat(len(paths), axis=0)
    inside = (origins >= 0).all(1) & (origins[:, None] + axes >= 0).all((1, 2))
    origins, axes = origins[inside], axes[inside]
    mirrored = np.linalg.det(axes) < 0
    axes[mirrored, :2] = axes[mirrored, 1::-1]
    return origins, axes


def _jumps(nodes: Nodes) -> bool:
    """Whether its cells share no nodes, or, as with Crouzeix–Raviart elements, no vertices."""
    return nodes.cells.size == len(nodes.points) or bool(nodes.reference.any(axis=1).all())


class Refinement:
    """The mesh, with enough points in each cell for its geometry and all of ``spaces``.

    Cells are subdivided above degree 2. They share points unless a field of degree 1 or more is
    discontinuous.

    Attributes:
        topology: XDMF's name for the cells.
        points: Coordinates, ``(points, gdim)``.
        cells: The points of each cell in XDMF's order.
    """

    def __init__(self, mesh: Nodes, spaces: list[Nodes]) -> None:
        if not mesh.tdim:  # The facets of intervals, on which every field is cell data.
            self.topology, self._copies = "Polyvertex", 1
            self.points, self.cells = mesh.points, mesh.cells
            return
        degree = max(nodes.degree for nodes in [mesh, *spaces])
        order, divisions = min(degree, 2), math.ceil(degree / 2)
        self.topology = _SHAPES[mesh.cell_type][order - 1]
        halves = np.array([list(node) for node in _SHAPES[mesh.cell_type][2].split()], int)
        corners = mesh.linear.reference
        shape = halves if order == 2 else halves[: len(corners)] // 2
        dimension, steps = shape.shape[1], order * divisions

        origins, axes = subdivide(dimension, mesh.is_simplex, divisions)
        placed = (order * origins[:, None] + shape @ axes).reshape(-1, dimension)
        lattice, local = np.unique(placed, axis=0, return_inverse=True)
        self._reference, self._copies = lattice / steps, len(origins)

        if any(nodes.degree and _jumps(nodes) for nodes in spaces):
            self._kept = numbers = np.arange(len(mesh.cells) * len(lattice))
        else:
            weights = mesh.linear.basis(self._reference)
            keys = mesh.fingerprints(np.rint(weights * steps**dimension)).ravel()
            _, self._kept, numbers = np.unique(keys, return_index=True, return_inverse=True)
        self.points = self.points_on(mesh)
        self.cells = numbers.reshape(len(mesh.cells), -1)[:, local.ravel()].reshape(-1, len(shape))
        if dimension == mesh.points.shape[1] > 1:
            self._turn_right_way_out(shape.tolist(), order)

    def points_on(self, mesh: Nodes) -> np.ndarray:
        """The grid's points on the same cells in any place."""
        if not mesh.tdim:
            return mesh.points
        origin = mesh.points.min(axis=0)  # Map coordinates would magnify the basis's rounding.
        return origin + self.at_points(mesh, mesh.points - origin)

    def at_points(self, nodes: Nodes, values: np.ndarray) -> np.ndarray:
        """``(nodes, components)`` values at the grid's points."""
        at_points = evaluate(nodes, values, self._reference)
        return at_points.reshape(-1, values.shape[1])[self._kept]

    def at_cells(self, nodes: Nodes, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """On the grid's cells, the weighted mean of the values in each of the mesh's."""
        shares = weights[nodes.cells] / weights[nodes.cells].sum(axis=1, keepdims=True)
        return np.einsum("cn,cnv->cv", shares, values[nodes.cells]).repeat(self._copies, axis=0)

    def _turn_right_way_out(self, shape: list[list[int]], order: int) -> None:
        """DOLFINx allows mirrored cells, whose volumes ParaView would count as negative."""
        ends = [shape.index(end) for end in (order * np.eye(len(shape[0]), dtype=int)).tolist()]
        edges = self.points[self.cells[:, ends]] - self.points[self.cells[:, :1]]
        mirrored = np.linalg.det(edges) < 0
        mirror = [shape.index([y, x, *rest]) for x, y, *rest in shape]
        self.cells[mirrored] = self.cells[mirrored][:, mirror]
