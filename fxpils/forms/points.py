"""Quadrature points on cells or facets, and the basis functions and geometry at them.

Arrays have the entities on their last axis, with length one if all entities share the values.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import basix
import numpy as np
import ufl
from dolfinx import fem, mesh
from ffcx.element_interface import map_facet_points
from ffcx.ir import elementtables
from ufl import classes

from fxpils.errors import InputError
from fxpils.forms.assembly import cell_dofs
from fxpils.forms.measures import (
    EntityMaps,
    cells_in,
    entity_type,
    mesh_of,
    other_meshes,
    quadrature_rule,
)

ROUNDOFF = 1e-13
"""Relative differences below this are taken for rounding errors."""


class Basis(NamedTuple):
    """The basis functions of one reference component of a space.

    Attributes:
        element: Their element, neither mixed nor blocked.
        dofs: Their positions in a Function's array, ``(cells, dofs)``.
        entry: Which of the element's own components it is.
        is_transformed: Whether they depend on a cell's orientation, beyond the order of the dofs.
    """

    element: basix.ufl._ElementBase
    dofs: np.ndarray
    entry: int
    is_transformed: bool


class Gather(NamedTuple):
    """Some dofs and their weights, both ``(reference dofs, entities)``.

    The coefficients of the reference basis are a sum of such, since a dof transformation only
    mixes the few dofs of one edge or face. Mostly it flips signs, and one is enough.
    """

    dofs: np.ndarray
    weights: np.ndarray


@dataclass(eq=False)
class Side:
    """The quadrature points of some entities, seen from one adjacent cell of each.

    Attributes:
        domain: The mesh.
        cells: That cell, for each entity; -1 where a submesh has none.
        facets: Which of the cell's facets each entity is, or None if they are no facets.
        points: The distinct placements in the reference cell, ``(placements, points, tdim)``.
        placement: Which of them each entity has.
        others: The same points in the other meshes that the integrand has functions on.
    """

    domain: mesh.Mesh
    cells: np.ndarray
    facets: np.ndarray | None
    points: np.ndarray
    placement: np.ndarray
    others: dict[ufl.Mesh, Side] = field(default_factory=dict)

    def table(
        self, element: basix.ufl._ElementBase, directions: tuple[int, ...], entry: int = 0
    ) -> np.ndarray:
        """A basis component, differentiated along reference axes: ``(points, dofs, entities)``."""
        placements, count, tdim = self.points.shape
        if element.is_quadrature:
            return np.eye(count)[..., None]
        if not tdim:
            return np.ones((1, 1, 1))
        derivative = basix.index(*(directions.count(axis) for axis in range(tdim)))
        tables = element.basix_element.tabulate(len(directions), self.points.reshape(-1, tdim))
        table = tables[derivative, ..., entry].reshape(placements, count, -1).transpose(1, 2, 0)
        table[abs(table) < ROUNDOFF * max(1, abs(table).max())] = 0
        return collapse(collapse(table, 0)[..., self.placement], 2)

    def gathers(self, basis: Basis) -> list[Gather]:
        """How to get the coefficients of the reference basis. Outside a submesh they are zero."""
        cells, present = self.cells.clip(0), collapse(1.0 * (self.cells >= 0)[None], 1)
        dofs = basis.dofs[cells[:1] if basis.element.is_real else cells].T
        if not basis.is_transformed:
            return [Gather(dofs, present)]
        self.domain.topology.create_entity_permutations()
        orientations = self.domain.topology.get_cell_permutation_info()[cells]
        distinct, which = np.unique(orientations, return_inverse=True)
        matrices = np.tile(np.eye(len(dofs)), (len(distinct), 1, 1))
        for matrix, orientation in zip(matrices, distinct.tolist(), strict=True):
            basis.element.basix_element.T_apply(matrix.reshape(-1), len(dofs), orientation)
        matrices[abs(matrices) < ROUNDOFF * abs(matrices).max()] = 0
        matrices = np.where(abs(abs(matrices) - 1) < ROUNDOFF, np.sign(matrices), matrices)
        # The basis is T times the reference one, so coefficients go with the columns of T.
        rows = np.argsort(matrices == 0, axis=1, stable=True)
        entries = np.take_along_axis(matrices, rows, axis=1)
        return [
            Gather(np.take_along_axis(dofs, rows[which, k].T, 0), entries[which, k].T * present)
            for k in np.flatnonzero(entries.any(axis=(0, 2)))
        ]

    @property
    def nodes(self) -> np.ndarray:
        """The cells' geometry nodes, vertices first: ``(nodes, entities)``."""
        return self.domain.geometry.dofmaps[0][self.cells].T


def interpolate(table: np.ndarray, local: np.ndarray) -> np.ndarray:
    """Values at the points, from a table and the coefficients ``(dofs, entities)``."""
    if abs(table.sum(axis=1)).max() < ROUNDOFF * abs(table).max():
        local = local - local[0]  # The same derivative, but far from zero it keeps its digits.
    values = np.einsum("qn...,n...->q...", table, local)
    bound = np.einsum("qn...,n...->q...", abs(table), abs(local))
    return np.where(abs(values) < ROUNDOFF * bound, 0, values)


def collapse(values: np.ndarray, axis: int) -> np.ndarray:
    """Keep one slice along an axis if they are all the same, so that it broadcasts."""
    first = values.take([0], axis)
    return first if np.allclose(values, first, rtol=ROUNDOFF, atol=0) else values


def quadrature(
    integral: ufl.Integral, entities: np.ndarray, entity_maps: EntityMaps
) -> tuple[list[Side], np.ndarray]:
    """The sides of an integral's entities, "+" first, and its quadrature weights."""
    domain, others, first = mesh_of(integral), other_meshes(integral), np.zeros(1, int)
    points, weights = quadrature_rule(entity_type(integral), integral.metadata())
    if integral.integral_type() == "cell":
        sides = [Side(domain, entities[:, 0], None, points[None], first)]
    elif integral.integral_type() == "vertex":
        vertices = basix.geometry(domain.basix_cell())[:, None]
        sides = [Side(domain, entities[:, 0], None, vertices, entities[:, 1])]
    else:
        has_facet_mesh = any(other.topology.dim < domain.topology.dim for other in others)
        oriented = has_facet_mesh or integral.integral_type() == "interior_facet"
        permuted = _permutations(entity_type(integral), points) if oriented else [points]
        sides = _facet_sides(domain, entities, permuted)
    for other in others:
        found = cells_in(other, domain, entities, entity_maps)
        for side, cells in zip(sides, found.T, strict=True):
            same_cells = other.topology.dim == domain.topology.dim
            places = (side.points, side.placement) if same_cells else (points[None], first)
            side.others[other.ufl_domain()] = Side(other, cells, None, *places)
    return sides, weights


def _facet_sides(domain: mesh.Mesh, entities: np.ndarray, permuted: list[np.ndarray]) -> list[Side]:
    cell, count = domain.basix_cell(), domain.ufl_cell().num_facets
    placements = [map_facet_points(p, i, cell.name) for i in range(count) for p in permuted]
    sides = []
    for cells, facets in entities.T.reshape(-1, 2, len(entities)):
        placement = facets * len(permuted)
        if len(permuted) > 1:  # Makes the points coincide with those of the facet as a cell.
            domain.topology.create_entity_permutations()
            placement += domain.topology.get_facet_permutations().reshape(-1, count)[cells, facets]
        sides.append(Side(domain, cells, facets, np.array(placements, np.float64), placement))
    return sides


def _permutations(facet: basix.CellType, points: np.ndarray) -> list[np.ndarray]:
    """The points under each symmetry of the facet, in DOLFINx's numbering."""
    if facet == basix.CellType.point:
        return [points]
    permute = getattr(elementtables, f"permute_quadrature_{facet.name}")
    if facet == basix.CellType.interval:
        return [permute(points, flips) for flips in range(2)]
    corners = len(basix.geometry(facet))
    return [permute(points, flips, turns) for turns in range(corners) for flips in range(2)]


def components(space: fem.FunctionSpace) -> list[Basis]:
    """The basis of each reference component of a space."""
    element, size = space.ufl_element(), space.ufl_element().reference_value_size
    if element.is_mixed:
        return [basis for i in range(space.num_sub_spaces) for basis in components(space.sub(i))]
    dofs, block = cell_dofs(space), element.block_size
    transformed = space.element.needs_dof_transformations
    if not element.sub_elements:
        return [Basis(element, dofs, entry, transformed) for entry in range(size)]
    # A symmetric tensor counts all of its entries, but refers to the first few only.
    scalar = element.sub_elements[0]
    return [Basis(scalar, dofs[:, i % block :: block], 0, transformed) for i in range(size)]


def coordinate_table(
    quantity: classes.GeometricQuantity,
    component: tuple[int, ...],
    directions: tuple[int, ...],
    side: Side,
) -> tuple[np.ndarray, int] | None:
    """A quantity that is linear in one coordinate of the side's nodes, as a table and that axis."""
    cell, unit = side.domain.basix_cell(), np.eye(side.domain.geometry.dofmaps[0].shape[1])
    match quantity:
        case classes.SpatialCoordinate() | classes.Jacobian():
            element = side.domain.ufl_domain().ufl_coordinate_element().sub_elements[0]
            return side.table(element, component[1:] + directions), component[0]
        case classes.CellVertices():
            return unit[None, :, component[:1]], component[1]
        case classes.CellEdgeVectors():
            start, end = basix.topology(cell)[1][component[0]]
            return (unit[start] - unit[end])[None, :, None], component[1]
        case classes.FacetEdgeVectors():
            edge = basix.topology(basix.cell.subentity_types(cell)[2][0])[1][component[0]]
            start, end = np.array(basix.topology(cell)[2])[:, edge][side.facets].T
            return (unit[:, start] - unit[:, end])[None], component[1]
    return None


def reference_value(
    quantity: classes.GeometricQuantity,
    component: tuple[int, ...],
    directions: tuple[int, ...],
    side: Side,
) -> np.ndarray | float:
    """A component of any other quantity; it broadcasts to ``(points, entities)``."""
    cell = side.domain.basix_cell()
    match quantity:
        case classes.CellCoordinate() if not directions:
            return side.points[side.placement, :, component[0]].T
        case classes.QuadratureWeight():
            return 1.0  # The weights go into the tables instead.
        case classes.CellOrientation():
            return 1.0  # As in FFCx.
        case classes.ReferenceCellVolume():
            return basix.cell.volume(cell)
        case classes.ReferenceFacetVolume():
            return basix.cell.facet_reference_volumes(cell)[0]
        case classes.ReferenceNormal():
            return basix.cell.facet_outward_normals(cell)[side.facets, *component]
        case classes.CellFacetJacobian():
            return basix.cell.facet_jacobians(cell)[side.facets, *component]
    raise InputError(
        f"The form uses {type(quantity).__name__}, which fxpils does not support on this mesh. "
        "Put its values into a discontinuous Lagrange Function and use that."
    )
