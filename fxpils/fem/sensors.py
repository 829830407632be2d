"""A field's values at points of the domain."""

import numpy as np
import scipy.sparse as sp
from dolfinx import fem, geometry
from numpy.typing import ArrayLike

from fxpils.discrete.linear import LinearMap, SparseMap
from fxpils.errors import InputError
from fxpils.fem.spaces import layout_of


def sensors(function: fem.Function, points: ArrayLike) -> LinearMap:
    """The differentiable map from fields of ``function``'s space to their values at ``points``.

    Args:
        function: An unknown or an input.
        points: Coordinates, ``(points, gdim)``.

    Returns:
        A map from ``(batch, dofs)`` to ``(batch, points × components)``, point after point.
    """
    domain, given = function.function_space.mesh, np.asarray(points, np.float64)
    shape = domain.geometry
    if given.shape[1:] != (shape.dim,) or not given.size or not np.isfinite(given).all():
        raise InputError(f"The sensors should be finite coordinates, (points, {shape.dim}).")
    padded = np.pad(given, ((0, 0), (0, 3 - shape.dim)))
    near = geometry.compute_collisions_points(geometry.bb_tree(domain, domain.topology.dim), padded)
    hits = geometry.compute_colliding_cells(domain, near, padded)
    if len(missed := np.flatnonzero(np.diff(hits.offsets) == 0)):
        raise InputError(f"The sensor at {given[missed[0]]} is outside the mesh. Move it inside.")
    cells = hits.array[hits.offsets[:-1]]
    corners = shape.x[shape.dofmaps[0][cells], : shape.dim]
    reference = np.concatenate(
        [shape.cmaps[0].pull_back(x[None], cell) for x, cell in zip(given, corners, strict=True)]
    )

    layout, rows = layout_of(function.name, function), []
    for part in layout.parts:
        assert part.nodes is not None
        weights = part.nodes.basis(reference)
        starts = np.arange(len(given) + 1) * weights.shape[1]
        for dofs in part.dofs.T:
            entries = (weights.ravel(), dofs[part.nodes.cells[cells]].ravel(), starts)
            rows.append(sp.csr_array(entries, (len(given), layout.size)))
    by_point = np.arange(len(rows) * len(given)).reshape(len(rows), -1).T.ravel()
    return SparseMap(sp.vstack(rows, format="csr")[by_point])
