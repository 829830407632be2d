"""Lengths, areas and volumes of curved mesh entities, with no call to the form compiler."""

import basix
import numpy as np
from dolfinx.mesh import Mesh, entities_to_geometry

from fxpils.meshes.raw import lagrange


def geometry_degree(mesh: Mesh) -> int:
    return mesh.ufl_domain().ufl_coordinate_element().degree


def entity_shape(mesh: Mesh, dim: int) -> basix.CellType:
    return basix.cell.subentity_types(mesh.basix_cell())[dim][0]


def entity_nodes(mesh: Mesh, dim: int, entities: np.ndarray | None = None) -> np.ndarray:
    """The nodes of each of some entities, or of all, in the order of their own element."""
    mesh.topology.create_entities(dim)
    mesh.topology.create_connectivity(dim, mesh.topology.dim)
    mesh.topology.create_entity_permutations()
    if entities is None:
        entities = np.arange(mesh.topology.index_map(dim).size_local, dtype=np.int32)
    return entities_to_geometry(mesh, dim, entities, permute=dim > 0)


def entity_measures(mesh: Mesh, dim: int, entities: np.ndarray) -> np.ndarray:
    if dim == 0 or len(entities) == 0:
        return np.ones(len(entities))
    shape, degree = entity_shape(mesh, dim), geometry_degree(mesh)
    element = lagrange(shape, degree)
    affine = element.dim == dim + 1
    points, weights = basix.make_quadrature(shape, 0 if affine else dim * degree + 2)
    gradients = element.tabulate(1, points)[1:, :, :, 0].swapaxes(0, 1)
    nodes = mesh.geometry.x[entity_nodes(mesh, dim, entities)]
    nodes -= nodes[:, :1].copy()  # far from the origin, the sums below would cancel
    measures = np.zeros(len(entities))
    for gradient, weight in zip(gradients, weights, strict=True):
        measures += weight * _spanned(*(gradient @ nodes).swapaxes(0, 1))
    return measures


def _spanned(*tangents: np.ndarray) -> np.ndarray:
    """The length, area or volume that one, two or three vectors span."""
    if len(tangents) == 3:
        return np.abs(np.vecdot(np.cross(*tangents[:2]), tangents[2]))
    return np.linalg.norm(np.cross(*tangents) if len(tangents) == 2 else tangents[0], axis=1)
