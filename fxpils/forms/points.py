"""Quadrature points on cells or facets, and the basis functions and geometry at them.

Arrays have the entities on their last axis, with length one if all entities share the values.
"""

from dataclasses import dataclass

import basix
import numpy as np
import ufl
from dolfinx import fem, mesh
from ffcx.element_interface import map_facet_points
from ffcx.ir import elementtables
from ufl import classes

from fxpils.errors import InputError
from fxpils.forms.spaces import scalar_element

ROUNDOFF = 1e-13
"""Relative differences below this are taken for rounding errors."""


@dataclass(eq=False)
class Side:
    """The quadrature points of some entities, seen from one adjacent cell of each.

    Attributes:
        domain: The mesh.
        cells: That cell, for each entity.
        facets: Which of the cell's facets each entity is, or None for cells.
        points: The distinct placements in the reference cell, ``(placements, points, tdim)``.
        placement: Which of them each entity has.
    """

    domain: mesh.Mesh
    cells: np.ndarray
    facets: np.ndarray | None
    points: np.ndarray
    placement: np.ndarray

    def table(self, element: basix.ufl._ElementBase, directions: tuple[int, ...]) -> np.ndarray:
        """A scalar basis, differentiated along reference axes: ``(points, dofs, entities)``."""
        placements, count, tdim = self.points.shape
        derivative = basix.index(*(directions.count(axis) for axis in range(tdim)))
        tables = element.basix_element.tabulate(len(directions), self.points.reshape(-1, tdim))
        table = tables[derivative].reshape(placements, count, -1).transpose(1, 2, 0)
        table[abs(table) < ROUNDOFF * max(1, abs(table).max())] = 0
        return collapse(collapse(table, 0)[..., self.placement], 2)

    def interpolate(
        self, element: basix.ufl._ElementBase, directions: tuple[int, ...], local: np.ndarray
    ) -> np.ndarray:
        """Values at the points, from those at the ``(dofs, entities)`` of a Lagrange element."""
        table = self.table(element, directions)
        if directions:  # The same derivative, but far from the origin it keeps its digits.
            local = local - local[0]
        values = np.einsum("qn...,n...->q...", table, local)
        bound = np.einsum("qn...,n...->q...", abs(table), abs(local))
        return np.where(abs(values) < ROUNDOFF * bound, 0, values)

    def nodes(self, axis: int) -> np.ndarray:
        """One coordinate of the cells' geometry nodes, vertices first: ``(nodes, entities)``."""
        geometry = self.domain.geometry
        return geometry.x[geometry.dofmaps[0][self.cells].T, axis].astype(np.float64)


def collapse(values: np.ndarray, axis: int) -> np.ndarray:
    """Keep one slice along an axis if they are all the same, so that it broadcasts."""
    first = values.take([0], axis)
    return first if np.allclose(values, first, rtol=ROUNDOFF, atol=0) else values


def quadrature(
    domain: mesh.Mesh, integral: ufl.Integral, entities: np.ndarray
) -> tuple[list[Side], np.ndarray]:
    """The sides of an integral's entities, "+" first, and its quadrature weights."""
    cell = domain.basix_cell()
    if integral.integral_type() == "cell":
        points, weights = _rule(cell, integral.metadata())
        return [Side(domain, entities[:, 0], None, points[None], np.zeros(1, int))], weights

    facet = basix.cell.subentity_types(cell)[-2][0]
    points, weights = _rule(facet, integral.metadata())
    interior = integral.integral_type() == "interior_facet"
    permuted = _permutations(facet, points) if interior else [points]
    count = domain.ufl_cell().num_facets
    placements = [map_facet_points(p, i, cell.name) for i in range(count) for p in permuted]
    sides = []
    for cells, facets in entities.T.reshape(-1, 2, len(entities)):
        placement = facets * len(permuted)
        if len(permuted) > 1:  # Makes the points of the two sides coincide.
            domain.topology.create_entity_permutations()
            placement += domain.topology.get_facet_permutations().reshape(-1, count)[cells, facets]
        sides.append(Side(domain, cells, facets, np.array(placements, np.float64), placement))
    return sides, weights


def _rule(cell: basix.CellType, metadata: dict) -> tuple[np.ndarray, np.ndarray]:
    scheme = metadata.get("quadrature_rule", "default")
    if scheme == "custom":
        points, weights = metadata["quadrature_points"], metadata["quadrature_weights"]
        return np.array(points, np.float64), np.array(weights, np.float64)
    if cell == basix.CellType.point:
        return np.empty((1, 0)), np.ones(1)
    if scheme == "vertex":
        vertices = basix.geometry(cell)
        return vertices, np.full(len(vertices), basix.cell.volume(cell) / len(vertices))
    rule = basix.quadrature.string_to_type(scheme)
    return basix.make_quadrature(cell, metadata["quadrature_degree"], rule)


def _permutations(facet: basix.CellType, points: np.ndarray) -> list[np.ndarray]:
    """The points under each symmetry of the facet, in DOLFINx's numbering."""
    if facet == basix.CellType.point:
        return [points]
    permute = getattr(elementtables, f"permute_quadrature_{facet.name}")
    if facet == basix.CellType.interval:
        return [permute(points, flips) for flips in range(2)]
    corners = len(basix.geometry(facet))
    return [permute(points, flips, turns) for turns in range(corners) for flips in range(2)]


def components(
    space: fem.FunctionSpace, name: str
) -> list[tuple[basix.ufl._ElementBase, np.ndarray]]:
    """For each reference component of a space, its element and its ``(cells, dofs)``."""
    element = space.ufl_element()
    if element.is_mixed:
        parts = list(range(space.num_sub_spaces))
        return [pair for i in parts for pair in components(space.sub(i), f"{name}[{i}]")]
    if element.reference_value_size > 1:  # DOLFINx gives a vector of length one no sub-spaces.
        scalar = scalar_element(element, name)
        # A symmetric tensor counts all of its entries, but refers to the first few only.
        parts = [i % element.block_size for i in range(element.reference_value_size)]
        return [(scalar, space.sub(i).dofmap.list) for i in parts]
    return [(scalar_element(element, name), space.dofmap.list)]


def geometric_value(
    quantity: classes.GeometricQuantity,
    component: tuple[int, ...],
    directions: tuple[int, ...],
    side: Side,
) -> np.ndarray | float:
    """A component's derivative along reference axes; it broadcasts to ``(points, entities)``."""
    cell = side.domain.basix_cell()
    match quantity:
        case classes.SpatialCoordinate() | classes.Jacobian():
            element = side.domain.ufl_domain().ufl_coordinate_element().sub_elements[0]
            return side.interpolate(element, component[1:] + directions, side.nodes(component[0]))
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
        case classes.CellVertices():
            return side.nodes(component[1])[component[0]]
        case classes.CellEdgeVectors():
            start, end = side.nodes(component[1])[basix.topology(cell)[1][component[0]]]
            return start - end
        case classes.FacetEdgeVectors():
            edge = basix.topology(basix.cell.subentity_types(cell)[2][0])[1][component[0]]
            vertices = np.array(basix.topology(cell)[2])[:, edge][side.facets].T
            start, end = np.take_along_axis(side.nodes(component[1]), vertices, axis=0)
            return start - end
    raise InputError(
        f"The form uses {type(quantity).__name__}, which fxpils does not support on this mesh. "
        "Put its values into a discontinuous Lagrange Function and use that."
    )
