"""A DOLFINx ``Function`` on any mesh and space, read at the nodes of another."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from fxpils.core.cells import Nodes, pull_back
from fxpils.core.neighbours import KDTree
from fxpils.errors import InputError

# Relative to a cell's size, or to the distance to the next node. What went through float32 passes.
TOLERANCE = 1e-2
SHARPEST_CURVE = np.radians(65)  # Facets that meet at a larger angle form a corner.
POINTS_AT_ONCE = 20_000

Reader = Callable[[np.ndarray], np.ndarray]
"""From the nodes' positions, or points very near those, to ``(nodes, components)``."""


def pieces_of(function: Any) -> Iterator[Any]:
    """The Functions on the sub-spaces that are not mixed."""
    space = function.function_space
    if space.ufl_element().is_mixed:
        for index in range(space.num_sub_spaces):
            yield from pieces_of(function.sub(index))
    else:
        yield function.collapse() if len(space.component()) else function


class Source:
    """A Function that is not mixed, and its mesh."""

    def __init__(self, function: Any, name: str, gdim: int) -> None:
        self._function, self._name, self._domain = function, name, function.function_space.mesh
        geometry = self._domain.geometry
        if np.ptp(geometry.x[:, gdim:], axis=0).any():
            raise InputError(
                f"The Function for '{name}' is on a mesh in {geometry.dim}D, but the problem is in "
                f"{gdim}D. Give one on a mesh of the problem's domain."
            )
        element = self._domain.ufl_domain().ufl_coordinate_element()
        points, cells = geometry.x[:, :gdim].astype(np.float64), geometry.dofmaps[0]
        reference = element.basix_element.points
        self._mesh = Nodes(points, cells, reference, element.cell_type.name, element.degree)

    @property
    def mapping(self) -> str:
        """The name of its map from the reference cell in Basix, such as ``covariantPiola``."""
        element = self._function.ufl_element()
        return "identity" if element.is_quadrature else element.map_type.name

    def lies_on(self, meshes: list[Nodes]) -> bool:
        """Whether its cells are among those of the first mesh and its submeshes, in any order."""
        middles = np.vstack([_middles(mesh) for mesh in meshes])
        gaps = KDTree(middles).query(_middles(self._mesh))[0]
        gaps = np.maximum(
            gaps, KDTree(meshes[0].points).query(self._mesh.points)[0][self._mesh.cells].max(1)
        )
        return bool((gaps <= TOLERANCE * self._sizes).all())

    def at(self, nodes: Nodes, geometry: Nodes | None, slack: float = 0.0) -> Reader:
        """Its values at the ``nodes`` of a mesh's ``geometry``.

        One in the gap of a curved boundary, or within ``slack``, takes the nearest polynomial.
        """
        owners = nodes.owners()[0]
        # A step towards its own cell puts a node on its own side of a jump or a slit.
        inside = nodes.points + 1e-3 * (_middles(geometry or nodes)[owners] - nodes.points)
        cells, gaps = self._nearest(inside, TOLERANCE * self._sizes.min())
        if len(lost := np.flatnonzero(gaps > 1e-6 * self._sizes[cells])):
            ours = slack + (_sagittas(geometry)[owners[lost]] if geometry else 0.0)
            theirs = _sagittas(self._mesh) + TOLERANCE * self._sizes
            cells[lost], gaps = self._nearest(inside[lost], np.max(ours) + theirs.max())
            if len(outside := lost[gaps > ours + theirs[cells[lost]]]):
                raise InputError(
                    f"The Function for '{self._name}' does not cover the problem's mesh: "
                    f"{len(outside)} of {len(inside)} nodes, such as {nodes.points[outside[0]]}, "
                    "are outside its own. Give one on a mesh of the same shape, in the same units."
                )
        return lambda points: self._values(points, cells)

    @cached_property
    def _sizes(self) -> np.ndarray:
        mesh = self._mesh
        if not mesh.tdim:
            return np.full(len(mesh.cells), 1e-4 * np.ptp(mesh.points, axis=0).max())
        return _diameters(mesh.points[mesh.linear.cells])

    def _nearest(self, points: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray]:
        """The nearest cell within reach of each point, and about how far it is."""
        from dolfinx import geometry  # A Function has brought it along.

        mesh = self._mesh
        if not mesh.tdim:
            return KDTree(_middles(mesh)).query(points)[::-1]
        tree = geometry.bb_tree(self._domain, mesh.tdim, padding=reach)
        cells, gaps = np.zeros(len(points), np.int32), np.full(len(points), np.inf)
        for some in np.array_split(np.arange(len(points)), 1 + len(points) // POINTS_AT_ONCE):
            near = geometry.compute_collisions_points(tree, self._padded(points[some]))
            owners, candidates = some.repeat(np.diff(near.offsets)), near.array
            x = pull_back(mesh, candidates, points[owners]).clip(0, 1)
            x /= x.sum(axis=1, keepdims=True).clip(min=1) if mesh.is_simplex else 1
            distances = np.linalg.norm(self._push_forward(candidates, x) - points[owners], axis=1)
            order = np.lexsort((distances, owners))
            best = order[np.unique(owners[order], return_index=True)[1]]
            cells[owners[best]], gaps[owners[best]] = candidates[best], distances[best]
        return cells, gaps

    def _values(self, points: np.ndarray, cells: np.ndarray) -> np.ndarray:
        function, space = self._function, self._function.function_space
        if space.ufl_element().is_quadrature or not self._mesh.tdim:
            dofs = space.dofmap.list[cells]
            offsets = space.tabulate_dof_coordinates()[dofs] - self._padded(points)[:, None]
            nearest = dofs[np.arange(len(dofs)), np.square(offsets).sum(axis=2).argmin(axis=1)]
            return function.x.array.reshape(-1, space.dofmap.bs)[nearest]
        points = self._push_forward(cells, pull_back(self._mesh, cells, points))
        return function.eval(self._padded(points), cells).reshape(len(points), -1)

    def _push_forward(self, cells: np.ndarray, reference: np.ndarray) -> np.ndarray:
        corners = self._mesh.points[self._mesh.cells[cells]]
        offsets = np.einsum("cn,cng->cg", self._mesh.basis(reference), corners - corners[:, :1])
        return corners[:, 0] + offsets

    def _padded(self, points: np.ndarray) -> np.ndarray:
        x = self._domain.geometry.x
        return np.hstack([points, np.tile(x[0, points.shape[1] :], (len(points), 1))]).astype(
            x.dtype
        )


def _middles(nodes: Nodes) -> np.ndarray:
    return nodes.points[nodes.cells].mean(axis=1)


def _diameters(corners: np.ndarray) -> np.ndarray:
    return np.linalg.norm(np.ptp(corners, axis=1), axis=1)


def _sagittas(mesh: Nodes) -> np.ndarray:
    """For each cell, how far the true shape may be from it, judging by how the mesh bends there.

    A chord of length h that meets the next at the angle θ is hθ/8 from its arc.
    """
    linear, gaps = mesh.linear, np.zeros(len(mesh.points))
    sheets = {}
    if 0 < mesh.tdim < mesh.points.shape[1]:
        sheets[mesh.tdim] = linear.cells
    if mesh.tdim > 1:
        pairs = zip(mesh.on_facets(linear.reference), mesh.exposed(), strict=True)
        sheets[mesh.tdim - 1] = np.vstack([linear.cells[cells][:, on] for on, cells in pairs])
    for dim, vertices in sheets.items():
        corners = mesh.points[vertices]
        tangents = np.linalg.qr((corners[:, 1 : dim + 1] - corners[:, :1]).swapaxes(1, 2))[0]
        planes = tangents @ tangents.swapaxes(1, 2)
        touched = replace(mesh, cells=vertices).matrix(
            np.arange(len(vertices)), np.ones(vertices.shape)
        )
        first, second = sp.coo_array(touched @ touched.T).coords
        sines = np.linalg.norm(planes[first] - planes[second], axis=(1, 2)) / np.sqrt(2)
        sines[sines > np.sin(SHARPEST_CURVE)] = 0
        np.maximum.at(gaps, vertices[first], (sines * _diameters(corners)[first] / 3)[:, None])
    return gaps[linear.cells].max(axis=1)
