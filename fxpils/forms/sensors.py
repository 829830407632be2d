"""A field's values at points of the domain."""

from contextlib import suppress

import numpy as np
import scipy.sparse as sp
import torch
from dolfinx import fem, geometry, mesh
from numpy.typing import ArrayLike
from torch import Tensor

from fxpils.core.cells import Nodes
from fxpils.core.maps import LinearMap, SparseMap
from fxpils.errors import InputError
from fxpils.forms.spaces import block_space, evaluation, layout_of, leaves, mesh_nodes

SLACK = 1e-6
"""How far outside the mesh a sensor may lie, as a fraction of the mesh's width."""


class _RealMap(SparseMap):
    """A real matrix, which also takes complex tensors."""

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        if x.is_complex():
            x = x.resolve_conj()
            return torch.complex(self.multiply(x.real, transpose), self.multiply(x.imag, transpose))
        return super().multiply(x, transpose)


def sensors(function: fem.Function, points: ArrayLike) -> LinearMap:
    """The differentiable map from fields of ``function``'s space to their values at ``points``.

    A quadrature element gives its value at the nearest of the cell's points.

    Args:
        function: An unknown, or an input that is a Function.
        points: Coordinates, ``(points, gdim)``.

    Returns:
        A map from ``(batch, dofs)`` to ``(batch, points × components)``, point after point.
        Complex dofs give complex values.
    """
    domain, given = function.function_space.mesh, np.asarray(points, np.float64)
    gdim = domain.geometry.dim
    if given.shape[1:] != (gdim,) or not given.size or not np.isfinite(given).all():
        raise InputError(f"The sensors should be finite coordinates, (points, {gdim}).")
    if not domain.topology.dim:
        raise InputError(f"'{function.name}' lives on points. Read its dofs, which are its values.")
    cells, reference = locate(domain, given)

    layout, rows = layout_of(function.name, function), []
    for part, (_, space) in zip(layout.parts, leaves("", function.function_space), strict=True):
        if space.ufl_element().is_real:
            weights = sp.csr_array(np.ones((len(given), 1)))
        else:
            weights = evaluation(block_space(space), cells, reference)
        rows.append(part.blocked(weights) @ sp.eye_array(layout.size).tocsr()[part.dofs.ravel()])
    owners = np.concatenate([np.arange(len(given)).repeat(r.shape[0] // len(given)) for r in rows])
    return _RealMap(sp.vstack(rows, format="csr")[np.argsort(owners, kind="stable")])


def locate(domain: mesh.Mesh, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cell of each point, and its reference coordinates there.

    DOLFINx's own test for a collision has an absolute tolerance, so only its boxes serve.
    """
    nodes = mesh_nodes(domain)
    slack = SLACK * np.ptp(nodes.points, axis=0).max()
    # A curved cell can reach beyond its nodes.
    bulge = np.ptp(nodes.points[nodes.cells], axis=1).max() / 4 if nodes.degree > 1 else 0
    tree = geometry.bb_tree(domain, nodes.tdim, padding=slack + bulge)
    padded = np.pad(points, ((0, 0), (0, 3 - points.shape[1])))
    near = geometry.compute_collisions_points(tree, padded)
    cells, places = [], []
    for index, point in enumerate(points):
        found = []
        for cell in near.links(index):
            with suppress(RuntimeError):  # Far outside a distorted cell, its map has no inverse.
                found.append((*_pull_back(domain, nodes, cell, point), cell))
        if not (found := [candidate for candidate in found if candidate[0] <= slack]):
            raise InputError(f"The point {point} is outside the mesh. Move it inside.")
        _, place, cell = min(found, key=lambda candidate: candidate[0])
        cells.append(cell)
        places.append(place)
    return np.array(cells), np.concatenate(places)


def _pull_back(
    domain: mesh.Mesh, nodes: Nodes, cell: int, point: np.ndarray
) -> tuple[float, np.ndarray]:
    """About how far a point is from a cell, and its reference coordinates."""
    corners = nodes.points[nodes.cells[cell]] - point
    size = np.ptp(corners, axis=0).max()
    cmap, origin = domain.geometry.cmaps[0], np.zeros((1, len(point)))
    place = cmap.pull_back(origin, corners / size)
    inside = place.clip(0, 1)
    if nodes.is_simplex:
        inside /= max(1, inside.sum())
    return float(np.linalg.norm(cmap.push_forward(inside, corners))), place
