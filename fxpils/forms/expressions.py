"""A UFL expression at points of cells, or interpolated into a space, as a ``BatchedForm``."""

import math
from typing import Any

import numpy as np
import scipy.sparse as sp
import ufl
from dolfinx import fem, mesh
from ufl import classes
from ufl.algorithms import expand_derivatives, extract_type
from ufl.algorithms.apply_derivatives import apply_derivatives
from ufl.algorithms.apply_function_pullbacks import apply_function_pullbacks
from ufl.algorithms.apply_geometry_lowering import apply_geometry_lowering
from ufl.classes import Expr

from fxpils.core.maps import SparseMap, Table
from fxpils.core.residual import BatchedForm, mapped
from fxpils.core.spaces import Layout, nodes_of
from fxpils.errors import InputError
from fxpils.forms.compiler import Scope, with_guarded_roots
from fxpils.forms.displacement import meshes_of
from fxpils.forms.measures import cells_in
from fxpils.forms.points import Side
from fxpils.forms.spaces import part_of
from fxpils.forms.terms import pointwise_term


def as_expression(given: Any, what: str) -> Expr:
    """A user's expression, if it has a value at each point of a cell. ``what`` names it."""
    if isinstance(given, fem.Expression):
        given = given.ufl_expression
    if not isinstance(given, Expr) or isinstance(given, classes.Condition):
        raise InputError(f"{what} is a {type(given).__name__}. Give a UFL expression.")
    if given.ufl_free_indices or extract_type(given, ufl.Argument):
        raise InputError(
            f"{what} has a test or trial function, or a free index. Write it with the problem's "
            "Functions; a LinearProblem's unknowns are in problem.unknowns."
        )
    if extract_type(given, (classes.GeometricFacetQuantity, classes.Restricted)):
        raise InputError(
            f"{what} has a normal or another quantity that only facets have. Integrate it over "
            "ds or dS, or leave the normal out and take the whole vector or tensor."
        )
    return given


def scalars(expression: Expr, scope: Scope) -> tuple[list[Expr], bool]:
    """Its real components, and whether they are real and imaginary parts in turn."""
    pair = scope.real.expression(expand_derivatives(expression))
    parts = [pair.real] if pair.is_real else [pair.real, pair.imag]
    indices = np.ndindex(expression.ufl_shape)
    return [x[index] if index else x for index in indices for x in parts], not pair.is_real


def at_points(
    components: list[Expr],
    scope: Scope,
    domain: mesh.Mesh,
    cells: np.ndarray,
    reference: np.ndarray,
    rows: np.ndarray,
    size: int,
) -> BatchedForm:
    """A vector of ``size``, each of whose rows has the mean of the values that are sent to it.

    Args:
        components: Real, scalar expressions, as ``scalars`` returns them.
        scope: What varies.
        domain: The mesh of ``cells``.
        cells: The cells to evaluate in.
        reference: The points in the reference cell: ``(points, tdim)`` for all cells alike, or
            ``(cells, points, tdim)``.
        rows: Where each value goes, ``(cells, points, components)``.
        size: The length of the vector.
    """
    whole = lowered(ufl.as_vector(components))
    side = side_of(whole, scope, domain, cells, reference)
    shares = 1 / np.bincount(rows.ravel())[rows]
    term = pointwise_term(whole, scope.varying, side, rows.T, shares.T, size)
    return BatchedForm(Table(np.zeros(size)), [term])


def anywhere(components: list[Expr], scope: Scope) -> BatchedForm:
    """The same for expressions in Constants, which need only one point."""
    cell, point = np.zeros(1, int), np.zeros((1, scope.domain.topology.dim))
    rows = np.arange(len(components))[None, None]
    return at_points(components, scope, scope.domain, cell, point, rows, rows.size)


def side_of(
    expression: Expr, scope: Scope, domain: mesh.Mesh, cells: np.ndarray, reference: np.ndarray
) -> Side:
    """Those points of those cells, in each mesh that the expression has Functions on."""
    points = np.array(reference, np.float64, ndmin=3)
    side = Side(domain, cells, None, points, np.arange(len(points)))
    for function in extract_type(expression, fem.Function):
        if (other := function.function_space.mesh).ufl_domain() != domain.ufl_domain():
            if other.topology.dim != domain.topology.dim:
                raise InputError(
                    "An expression has Functions on meshes of different dimensions. Integrate it "
                    "over the parent's ds or dS, or give each mesh an expression of its own."
                )
            found = cells_in(other, domain, cells[:, None], scope.entity_maps)[:, 0]
            side.others[other.ufl_domain()] = Side(other, found, None, points, side.placement)
        _check_quadrature(function, points)
    return side


def interpolant(
    name: str,
    expression: Expr,
    space: fem.FunctionSpace,
    scope: Scope,
    cells: np.ndarray | None = None,
) -> tuple[Layout, BatchedForm]:
    """The layout and the dofs of an expression in a space that is not mixed.

    Where cells disagree at a node, it takes their mean. Only dofs within ``cells`` are filled.
    """
    if space.ufl_element().is_mixed or tuple(space.value_shape) != expression.ufl_shape:
        raise InputError(
            f"'{name}' has the shape {expression.ufl_shape}, and its space "
            f"{tuple(space.value_shape)}. Give it a space of its own shape that is not mixed."
        )
    components, is_complex = scalars(expression, scope)
    layout = Layout([part_of(name, space, scope.submesh(space.mesh))])
    layout = layout.complexified() if is_complex else layout
    if space.ufl_element().is_symmetric:  # It stores the lower triangle, row by row.
        entries = np.arange(len(components)).reshape(*expression.ufl_shape, -1)
        components = [components[i] for i in entries[np.tril_indices(len(entries))].ravel()]
    view = layout.view.parts[0]
    nodes = nodes_of(view)
    cells = np.arange(len(nodes.cells)) if cells is None else cells
    rows = view.dofs[nodes.cells[cells]]
    values = at_points(components, scope, space.mesh, cells, nodes.reference, rows, view.dofs.size)
    return layout, values if layout.view is layout else mapped([(layout.view_maps[1], values)])


def side_by_side(forms: list[BatchedForm]) -> BatchedForm:
    """Functionals as the entries of one vector."""
    units = (SparseMap(sp.csr_array(unit[:, None])) for unit in np.eye(len(forms)))
    return forms[0] if len(forms) == 1 else mapped(list(zip(units, forms, strict=True)))


def summed(expression: Expr, domain: mesh.Mesh) -> ufl.Form:
    """A functional in which each component counts, for the code that inspects forms."""
    indices = np.ndindex(expression.ufl_shape)
    terms = (math.exp(-n) * (expression[i] if i else expression) for n, i in enumerate(indices))
    return sum(terms) * ufl.dx(domain)


def home_of(expression: Expr) -> mesh.Mesh | None:
    """The smallest of the meshes that it varies over, or none if it is the same everywhere."""
    fields = extract_type(expression, (fem.Function, classes.GeometricQuantity))
    meshes = [other for field in fields for other in meshes_of(field)]
    return min(meshes, key=lambda m: (m.topology.dim, len(m.geometry.dofmaps[0])), default=None)


def lowered(expression: Expr) -> Expr:
    expression = apply_function_pullbacks(with_guarded_roots(expression))
    for _ in range(2):  # Derivatives of the geometry bring in more of it.
        expression = apply_derivatives(apply_geometry_lowering(expression, (classes.Jacobian,)))
    return expression


def _check_quadrature(function: fem.Function, points: np.ndarray) -> None:
    element = function.ufl_element()
    if element.has_custom_quadrature:
        own = element.custom_quadrature()[0]
        if points.shape[1:] != own.shape or not np.allclose(points, own):
            raise InputError(
                f"'{function.name}' is in a quadrature element, which has values at its own points "
                "only. Put the expression into a space with that element."
            )
