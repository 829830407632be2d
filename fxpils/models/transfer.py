"""Fixed linear maps between fields on a mesh and values on a lattice."""

import numpy as np
import scipy.sparse as sp
from scipy.spatial import KDTree

from fxpils.discrete.cells import gauss_rule, metrics
from fxpils.discrete.fields import Nodes, Part
from fxpils.discrete.lattice import Lattice


def extension(part: Part, support: np.ndarray, size: int) -> list[sp.csr_array]:
    """For each component, the map from a field of ``size`` dofs to the values at its nodes.

    Only ``support`` is read: other nodes copy the nearest one that is. Boundary data then means
    the same whatever is stored inside the domain.
    """
    maps = []
    for dofs in part.dofs.T:
        read = np.isin(dofs, support)
        if read.any():
            if part.nodes and not read.all():
                points = part.nodes.points
                dofs = np.where(read, dofs, dofs[read][KDTree(points[read]).query(points)[1]])
            rows = np.arange(len(dofs))
            maps.append(sp.csr_array((np.ones(len(dofs)), (rows, dofs)), (len(dofs), size)))
    return maps


def moments(mesh: Nodes, nodes: Nodes, lattice: Lattice) -> sp.csr_array:
    """The integrals of a field against each of the lattice's splines, from its nodal values.

    Being integrals, they are the same on any mesh, coarser or finer than the lattice. They are
    scaled so that a field of ones gives one in the bulk of the domain.
    """
    corners = mesh.points[mesh.cells]
    spans = (np.ptp(corners, axis=1) / lattice.spacing).max(axis=1)
    orders = np.clip(np.ceil(2 * spans + 0.5), 1, 24).astype(int)
    total = sp.csr_array((int(np.prod(lattice.shape)), len(nodes.points)))
    for order in np.unique(orders):
        reference, weights = gauss_rule(mesh, order)
        shapes, basis = mesh.basis(reference), nodes.basis(reference)
        for cells, metric in metrics(mesh, np.flatnonzero(orders == order), reference):
            volumes = weights * np.sqrt(np.abs(np.linalg.det(metric)))
            values = volumes[:, :, None] * basis
            columns = np.broadcast_to(nodes.cells[cells, None], values.shape)
            starts = np.arange(volumes.size + 1) * basis.shape[1]
            shape = (volumes.size, len(nodes.points))
            sampled = sp.csr_array((values.ravel(), columns.ravel(), starts), shape)
            points = (shapes @ corners[cells]).reshape(volumes.size, -1)
            total = total + lattice.spline(points).T @ sampled
    coverage = total.sum(axis=1)
    return sp.csr_array(total * (coverage.sum() / np.square(coverage).sum()))
