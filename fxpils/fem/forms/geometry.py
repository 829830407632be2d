"""The geometric quantities that remain in an integrand once UFL has lowered it."""

import basix
import numpy as np
from ufl import classes

from fxpils.errors import InputError
from fxpils.fem.forms.points import Side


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
