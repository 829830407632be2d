"""How a problem's inputs move its mesh, and the integrals that have to follow."""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import ufl
from dolfinx import fem
from ufl.algorithms import extract_type
from ufl.classes import Expr

from fxpils.core.cells import Nodes
from fxpils.core.maps import Table
from fxpils.core.outputs import MovedIntegrals
from fxpils.core.residual import BatchedForm, Term
from fxpils.core.samplers import Sampler
from fxpils.core.signature import Signature
from fxpils.core.spaces import Part, nodes_of
from fxpils.errors import InputError
from fxpils.forms.compiler import Scope, discretize
from fxpils.forms.designs import design_terms
from fxpils.forms.displacement import Displacement, meshes_of
from fxpils.forms.expressions import at_points, scalars, summed
from fxpils.forms.sources import PointSource
from fxpils.forms.spaces import DERIVATIVES, mesh_nodes
from fxpils.forms.walls import integral_marks
from fxpils.inputs.shapes import check_shapes


def find_displacement(
    expression: Expr | None,
    forms: list[ufl.Form],
    scope: Scope,
    geometry: Nodes,
    samplers: dict[str, Sampler],
    marks: Iterable[np.ndarray],
) -> Displacement | None:
    """That of the mesh of those forms, if any input moves it. Refuses ranges that ruin the mesh.

    ``marks`` are the ``dirichlet_marks``, which only a script's parameters need.
    """
    originals = scope.real.originals
    unknowns = [f for name, f in originals.items() if name not in samplers]
    terms = [] if expression is None else _expression_terms(expression, unknowns, scope)
    marks = chain(marks, integral_marks(geometry, forms, unknowns))
    targets = {name: originals[name] for name in samplers}
    terms += design_terms(scope.domain, geometry, targets, samplers, marks)
    if not terms:
        return None
    if any(isinstance(f, PointSource) for form in forms for f in form.coefficients()):
        raise InputError(
            "A point source's strength would change with the size of its cell as the mesh moves. "
            "Put a vertex there, and integrate over ufl.dP."
        )
    motion = BatchedForm(Table(np.zeros(geometry.points.size)), terms)
    check_shapes(geometry, motion, {n: s for n, s in samplers.items() if n in motion.supports})
    meshes = [other for form in forms for other in meshes_of(form)]
    return Displacement(motion, scope.domain, meshes, scope.entity_maps)


def _expression_terms(displacement: Expr, unknowns: list, scope: Scope) -> list[Term]:
    """The user's expression at the geometry's nodes, where they are before the motion."""
    scope.require_variable(summed(displacement, scope.domain), "The displacement")
    nodes, functions = mesh_nodes(scope.domain), extract_type(displacement, fem.Function)
    gdim = nodes.points.shape[1]
    components, is_complex = scalars(displacement, scope)
    if displacement.ufl_shape != (gdim,) or is_complex:
        raise InputError(
            f"The displacement has the shape {displacement.ufl_shape}, but should be a real vector "
            f"of {gdim} components. Build it with ufl.as_vector."
        )
    if any(unknown in functions for unknown in unknowns):
        raise InputError(
            "The displacement depends on an unknown, but only inputs can move the mesh. For large "
            "deformations, write the form on the undeformed body."
        )
    rows, cells = gdim * nodes.cells[..., None] + np.arange(gdim), np.arange(len(nodes.cells))
    return at_points(
        components, scope, scope.domain, cells, nodes.reference, rows, nodes.points.size
    ).terms


def moved_integrals(signature: Signature, scope: Scope) -> MovedIntegrals:
    """Those of a signature whose gauges are set."""
    integrals = MovedIntegrals({}, {}, {})
    for name, layout in signature.unknowns.items():
        unknown, twin = scope.real.originals[name], scope.real.twins[name]
        for part, (piece, element) in zip(layout.parts, _pieces(unknown), strict=True):
            dx = _measure(unknown, part)
            integrals.squares[part.name] = scope.functional(ufl.inner(piece, piece) * dx)[0]
            if part.name in signature.seminorms:
                slope = DERIVATIVES.get(element.map_type, ("", ufl.grad))[1](piece)
                integrals.derivatives[part.name] = scope.functional(ufl.inner(slope, slope) * dx)[0]
        if signature.constraints[name].gauge:
            test = ufl.TestFunction(twin.function_space)
            total = sum(test[i] if i else test for i in np.ndindex(test.ufl_shape))
            integrals.volumes[name] = discretize(total * ufl.dx, scope.varying, scope.entity_maps)
    return integrals


def _pieces(function: Expr, element: ufl.AbstractFiniteElement | None = None) -> Iterator[tuple]:
    """The expression and the element of each part."""
    element = element or function.ufl_element()
    if not element.is_mixed:
        yield function, element
        return
    for piece, own in zip(ufl.split(function), element.sub_elements, strict=True):
        yield from _pieces(piece, own)


def _measure(unknown: fem.Function, part: Part) -> ufl.Measure:
    degree = (part.element.polynomials if part.element else nodes_of(part)).degree
    domain = unknown.function_space.mesh
    is_affine = domain.ufl_domain().is_piecewise_linear_simplex_domain()
    return ufl.dx(domain, degree=2 * degree + (0 if is_affine else 2))
