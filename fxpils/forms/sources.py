"""Point sources, as Functions that a form can integrate."""

import basix
import numpy as np
import ufl
from dolfinx import fem
from numpy.typing import ArrayLike
from scipy.sparse.linalg import spsolve

from fxpils.errors import InputError
from fxpils.forms.assembly import assemble_matrix
from fxpils.forms.points import components
from fxpils.forms.sensors import locate


class PointSource(fem.Function):
    """A sum of Dirac deltas, as far as the functions of one space can tell.

    Attributes:
        points: Where they are, ``(points, gdim)``.
        strengths: Their integrals, ``(points,)``.
    """

    points: np.ndarray
    strengths: np.ndarray


def point_source(V: fem.FunctionSpace, points: ArrayLike, strengths: ArrayLike = 1) -> PointSource:
    """A scalar ``delta`` for which ``delta * v * dx`` is the sum of ``strengths * v(points)``.

    That is exact for each component of any ``v`` in ``V``, unless the measure lowers the quadrature
    degree. Multiply it by a Constant to vary its strength.

    Args:
        V: The space of the test function.
        points: Coordinates, ``(points, gdim)``, or those of one point.
        strengths: One number for all points, or one for each.
    """
    domain, gdim = V.mesh, V.mesh.geometry.dim
    places, amounts = np.array(points, np.float64, ndmin=2), np.asarray(strengths)
    if places.shape[1:] != (gdim,) or not places.size or not np.isfinite(places).all():
        raise InputError(f"The points of a source should be finite coordinates, (points, {gdim}).")
    is_real = amounts.dtype.kind in "iuf" and np.isfinite(amounts).all()
    if not is_real or amounts.shape not in ((), (len(places),)):
        raise InputError(
            f"The strengths should be one real number, or one for each of the {len(places)} points."
        )
    cells, reference = locate(domain, places)

    space = fem.functionspace(domain, ("DG", _polynomial_degree(V)))
    source = PointSource(space, name="point_source", dtype=np.float64)
    source.points, source.strengths = places, np.full(len(places), amounts, np.float64)
    basis = space.element.basix_element.tabulate(0, reference)[0, ..., 0]
    loads = np.zeros(source.x.array.size)
    np.add.at(loads, space.dofmap.list[cells], source.strengths[:, None] * basis)

    cells = np.unique(cells).astype(np.int32)
    dx = ufl.Measure("dx", domain, subdomain_data=[(1, cells)])
    mass = assemble_matrix(ufl.TrialFunction(space) * ufl.TestFunction(space) * dx(1))
    dofs = space.dofmap.list[cells].ravel()
    source.x.array[dofs] = spsolve(mass[dofs][:, dofs], loads[dofs])
    return source


def _polynomial_degree(V: fem.FunctionSpace) -> int:
    """The degree of the Lagrange element that holds every component of ``V`` in each cell."""
    is_affine = V.mesh.ufl_domain().is_piecewise_linear_simplex_domain()
    for element, *_ in components(V):
        if (
            element.is_quadrature
            or element.polyset_type != basix.PolysetType.standard
            or not (is_affine or element.pullback.is_identity)
        ):
            raise InputError(
                f"A point source needs functions that are polynomials in each cell, and those of "
                f"{element} are not on this mesh. Use Lagrange elements, or straight simplices."
            )
    return max(basis.element.embedded_superdegree for basis in components(V))
