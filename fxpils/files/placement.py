"""Fields on the mesh as one sample has it."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
import scipy.sparse as sp
import torch

from fxpils.core import batches
from fxpils.core.cells import Nodes, gauss_rule, metrics, transfer
from fxpils.core.neighbours import KDTree
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields, Part
from fxpils.files.subdivision import evaluate, nodal_values, polynomial_nodes


class Placement:
    """A mesh whose nodes may be displaced. Fields keep their dofs, and ride with it.

    Args:
        mesh: The geometry at rest, to which the fields' layouts belong.
        displacement: That of its nodes, ``(nodes * gdim,)``, if they move.
    """

    def __init__(self, mesh: Nodes, displacement: np.ndarray | None = None) -> None:
        self.rest, self.displacement = mesh, displacement

    def geometry(self, home: Nodes | None = None) -> Nodes:
        """The mesh, or one of its submeshes, in its place."""
        home = home or self.rest
        if self.displacement is None:
            return home
        shifts = self.displacement.reshape(self.rest.points.shape)
        own = shifts if home is self.rest else shifts[_parent_nodes(self.rest, home)]
        return replace(home, points=home.points + own)

    def points(self, nodes: Nodes) -> np.ndarray:
        """Where those nodes of a space are."""
        if self.displacement is None:
            return nodes.points
        shifts = self.displacement.reshape(self.rest.points.shape)
        return nodes.points + following(self.rest, nodes) @ shifts

    def values(self, part: Part, field: np.ndarray) -> np.ndarray:
        """From a field's ``(dofs,)`` to ``(nodes, *shape)`` at its ``polynomial_nodes``."""
        values, element = nodal_values(part, field), part.element
        if self.displacement is None or not element or element.mapping == "identity":
            return values
        before, after = self._jacobians(element.polynomials)
        shrinkage = _determinants(before) / _determinants(after)
        if element.mapping == "L2Piola":
            return (values.T * shrinkage).T
        if element.mapping in ("covariantPiola", "doubleCovariantPiola"):
            piola = (before @ _left_inverses(after)).swapaxes(1, 2)
        else:
            piola = after @ _left_inverses(before) * shrinkage[:, None, None]
        if element.mapping.startswith("double"):
            return piola @ values @ piola.swapaxes(1, 2)
        return np.einsum("nij,nj->ni", piola, values)

    def weights(self, part: Part) -> np.ndarray:
        """The volume that each node of a quadrature element stands for."""
        weights, nodes = part.mass.diagonal(), part.nodes
        if self.displacement is None or not nodes or not nodes.tdim:
            return weights
        before, after = self._jacobians(nodes)
        return weights * _determinants(after) / _determinants(before)

    def squared_norms(self, part: Part, fields: np.ndarray) -> np.ndarray:
        """The part's squared L² norm in each of ``(count, dofs)`` fields."""
        nodes = polynomial_nodes(part)
        if self.displacement is None or not nodes or not nodes.tdim:
            return np.array([abs(np.vdot(x, part.mass @ x)) for x in fields[:, part.dofs]])
        values = [self.values(part, field).reshape(len(nodes.points), -1) for field in fields]
        if not nodes.degree and len(nodes.reference) > 1:
            return np.square(np.abs(values)).sum(axis=2) @ self.weights(part)
        mesh, total = self.geometry(nodes.submesh), np.zeros(len(fields))
        reference, weights = gauss_rule(mesh, nodes.degree + mesh.degree + (not mesh.is_simplex))
        is_affine = mesh.is_simplex and mesh.degree == 1
        cells = np.arange(len(mesh.cells))
        for some, metric in metrics(mesh, cells, reference[:1] if is_affine else reference):
            volumes = np.sqrt(np.linalg.det(metric)) * weights
            for index, own in enumerate(values):
                squares = np.square(np.abs(evaluate(nodes, own, reference, some))).sum(axis=2)
                total[index] += np.vdot(volumes, squares)
        return total

    def _jacobians(self, nodes: Nodes) -> list[np.ndarray]:
        """Those of the map from the reference cell, ``(nodes, gdim, tdim)``, at rest and moved."""
        home, (cells, local) = nodes.submesh or self.rest, nodes.owners()
        slopes = home.slopes(nodes.reference)[:, local]
        corners = (mesh.points[mesh.cells[cells]] for mesh in (home, self.geometry(home)))
        return [np.einsum("tnc,ncg->ngt", slopes, x - x[:, :1]) for x in corners]


def placements(signature: Signature, inputs: Fields) -> list[Placement]:
    """That of each sample."""
    if signature.motion is None:
        return [Placement(signature.mesh)] * batches.batch_size(inputs)
    with torch.no_grad():
        displacements = signature.motion(batches.on_host(inputs)).numpy()
    return [Placement(signature.mesh, displacement) for displacement in displacements]


def peaks(values: np.ndarray) -> np.ndarray:
    """The largest magnitude in each of ``(count, nodes, *shape)`` values."""
    return np.linalg.norm(values.reshape(*values.shape[:2], -1), axis=2).max(axis=1)


@lru_cache(8)
def following(mesh: Nodes, nodes: Nodes) -> sp.csr_array:
    """The matrix from the displacements of a mesh's nodes to those of a space's."""
    home = nodes.submesh or mesh
    cells, local = nodes.owners()
    weights = home.basis(nodes.reference)[local] if home.tdim else np.ones((len(cells), 1))
    matrix = home.matrix(cells, weights)
    if home is mesh:
        return matrix
    return matrix @ sp.eye_array(len(mesh.points), format="csr")[_parent_nodes(mesh, home)]


@lru_cache(8)
def _parent_nodes(mesh: Nodes, submesh: Nodes) -> np.ndarray:
    distances, nearest = KDTree(mesh.points).query(submesh.points, k=2)
    if (on_slit := distances[:, 0] == distances[:, 1]).any():
        return np.where(on_slit, transfer(mesh, mesh, submesh).argmax(axis=1), nearest[:, 0])
    return nearest[:, 0]


def _determinants(jacobians: np.ndarray) -> np.ndarray:
    return np.sqrt(np.linalg.det(jacobians.swapaxes(1, 2) @ jacobians))


def _left_inverses(jacobians: np.ndarray) -> np.ndarray:
    transposed = jacobians.swapaxes(1, 2)
    return np.linalg.solve(transposed @ jacobians, transposed)
