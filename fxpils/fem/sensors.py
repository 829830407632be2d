"""A field's values at points of the domain."""

import numpy as np
import scipy.sparse as sp
from dolfinx import fem, geometry
from numpy.typing import ArrayLike

from fxpils.discrete.fields import nodes_of
from fxpils.discrete.linear import LinearMap, SparseMap
from fxpils.errors import InputError
from fxpils.fem.spaces import layout_of


def sensors(function: fem.Function, points: ArrayLike) -> LinearMap:
    """The differentiable map from fields of ``function``'s space to their values at ``points``.

    Args:
        function: An unknown, or an input that is a Function.
        points: Coordinates, ``(points, gdim)``.

    Returns:
        A map from ``(batch, dofs)`` to ``(batch, points × components)``, point after point.
    """
    domain, given = function.function_space.mesh, np.asarray(points, np.float64)
    gdim = domain.geometry.dim
    if given.shape[1:] != (gdim,) or not given.size or not np.isfinite(given).all():
        raise InputError(f"The sensors should be finite coordinates, (points, {gdim}).")
    padded = np.pad(given, ((0, 0), (0, 3 - gdim)))
    near = geometry.compute_collisions_points(geometry.bb_tree(domain, domain.topology.dim), padded)
    hits = geometry.compute_colliding_cells(domain, near, padded)
    if len(missed := np.flatnonzero(np.diff(hits.offsets) == 0)):
        raise InputError(f"The sensor at {given[missed[0]]} is outside the mesh. Move it inside.")
    cells = hits.array[hits.offsets[:-1]]
    corners = domain.geometry.x[domain.geometry.dofmaps[0][cells], :gdim]
    pull_back = domain.geometry.cmaps[0].pull_back
    reference = np.concatenate([pull_back(x[None], c) for x, c in zip(given, corners, strict=True)])

    layout, rows = layout_of(function.name, function), []
    for part in layout.parts:
        nodes = nodes_of(part)
        weights = nodes.basis(reference)
        starts = np.arange(len(given) + 1) * weights.shape[1]
        for dofs in part.dofs.T:
            entries = (weights.ravel(), dofs[nodes.cells[cells]].ravel(), starts)
            rows.append(sp.csr_array(entries, (len(given), layout.size)))
    by_point = np.arange(len(rows) * len(given)).reshape(len(rows), -1).T.ravel()
    return SparseMap(sp.vstack(rows, format="csr")[by_point])
