"""Dirichlet data that is an expression of the inputs."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
import ufl
from dolfinx import fem, mesh
from numpy.typing import ArrayLike
from ufl.algorithms import extract_type
from ufl.classes import Expr

from fxpils.core.constraints import Constraint
from fxpils.core.maps import SparseMap, Table
from fxpils.core.outputs import DISPLACEMENT
from fxpils.core.residual import BatchedForm, mapped
from fxpils.core.shapes import mapping_of
from fxpils.core.spaces import nodes_of, union
from fxpils.errors import InputError
from fxpils.forms.assembly import cell_dofs, values_of
from fxpils.forms.compiler import Scope
from fxpils.forms.expressions import as_expression, at_points, scalars
from fxpils.forms.spaces import mesh_nodes, part_of


@dataclass(eq=False)
class ExpressionBC:
    """The condition that some dofs are those of an expression's interpolant.

    Attributes:
        expression: Its values.
        dofs: Positions in the whole unknown.
        function_space: The space, or sub-space, that it holds for.
    """

    expression: Expr
    dofs: np.ndarray
    function_space: fem.FunctionSpace


def dirichletbc(value: Any, dofs: ArrayLike, V: fem.FunctionSpace) -> ExpressionBC:
    """As ``fem.dirichletbc``, for a value that follows the inputs and the mesh's motion.

    Args:
        value: A UFL expression with the shape of ``V``, or numbers.
        dofs: What ``fem.locate_dofs_topological`` or ``fem.locate_dofs_geometrical`` returns.
        V: The unknown's space, or one of its sub-spaces.
    """
    if not isinstance(V, fem.FunctionSpace) or V.ufl_element().is_mixed:
        raise InputError(
            "fx.dirichletbc needs a function space that is not mixed. Give each V.sub(i) of a "
            "mixed one its own condition."
        )
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | int | float | complex):
        value = ufl.as_tensor(value) if isinstance(value, list | tuple) else ufl.as_ufl(value)
    expression = as_expression(value, "The Dirichlet value")
    if expression.ufl_shape != tuple(V.value_shape):
        raise InputError(
            f"The Dirichlet value has the shape {expression.ufl_shape}, and its space "
            f"{tuple(V.value_shape)}. Use ufl.as_vector, or V.sub(i) for one component."
        )
    listed = np.atleast_2d(dofs)[0]  # Of a pair, the second numbers a collapsed space.
    own = unrolled(listed, V) if np.ndim(dofs) < 2 else listed
    if listed.size and (listed.dtype.kind not in "iu" or not np.isin(own, cell_dofs(V)).all()):
        raise InputError("These dofs are not the space's own. Locate them with the same V.")
    return ExpressionBC(expression, union([own.astype(np.int64)]), V)


def unrolled(blocks: np.ndarray, space: fem.FunctionSpace) -> np.ndarray:
    """Located dofs as positions in ``Function.x.array``."""
    return (space.dofmap.bs * blocks[:, None] + np.arange(space.dofmap.bs)).ravel()


def with_expressions(
    constraint: Constraint, bcs: list[ExpressionBC], unknowns: list[str], scope: Scope
) -> Constraint:
    """The constraint with the values of conditions that do not overlap."""
    values, terms = constraint.values.values.copy(), []
    in_pairs = unknowns[0] in scope.real.complex_names
    for bc in bcs:
        values.reshape(-1, 1 + in_pairs)[bc.dofs] = 0
        read = extract_type(bc.expression, fem.Function)
        if any(scope.real.originals[name] in read for name in unknowns):
            raise InputError(
                "A Dirichlet value depends on an unknown, but it can only follow inputs. Impose "
                "the condition weakly, as a term in the form."
            )
        form = _interpolant(bc, len(values), in_pairs, scope)
        if DISPLACEMENT in form.supports or set(form.supports).isdisjoint(unknowns):
            terms += form.terms
            continue
        # What reads nothing that varies takes the batch's size from an unknown.
        zeros = {n: torch.tensor(0 * values_of(scope.varying[n]))[None] for n in form.supports}
        values = values + form(zeros)[0].numpy()
    if not np.isfinite(values).all():
        raise InputError("A Dirichlet value is not finite at some of its dofs. Correct it.")
    varying = BatchedForm(Table(0 * values), terms) if terms else None
    return replace(constraint, values=Table(values), expression=varying)


def _interpolant(bc: ExpressionBC, size: int, in_pairs: bool, scope: Scope) -> BatchedForm:
    """It is evaluated only where its dofs are, since it need not be defined further in."""
    space, expression = bc.function_space, bc.expression
    part = part_of("", space)
    if scope.displacement and mapping_of(part) != "identity":
        expression = _at_rest(expression, mapping_of(part), space.mesh)
    elif space.ufl_element().is_symmetric:
        entries = np.transpose(np.tril_indices(space.value_shape[0])).tolist()
        expression = ufl.as_vector([expression[i, j] for i, j in entries])
    components, is_complex = scalars(expression, scope)

    chosen = np.isin(part.dofs.ravel(), bc.dofs)
    to_dofs = part.blocked(part.element.to_dofs if part.element else sp.eye_array(len(part.dofs)))
    to_dofs, nodes, width = to_dofs[chosen], nodes_of(part), part.view.components
    needed = union([to_dofs.indices // width])
    cells, local = np.nonzero(np.isin(nodes.cells, needed))
    count = len(components)
    rows = count * np.searchsorted(needed, nodes.cells[cells, local])[:, None] + np.arange(count)
    points = nodes.reference[local, None]
    values = at_points(
        components, scope, space.mesh, cells, points, rows[:, None], count * len(needed)
    )
    places = sp.eye_array(size // (1 + in_pairs), format="csc")[:, part.dofs.ravel()[chosen]]
    matrix = places @ to_dofs[:, (width * needed[:, None] + np.arange(width)).ravel()]
    matrix = sp.csr_array(sp.kron(matrix, sp.eye_array(1 + in_pairs, 1 + is_complex), "csr"))
    matrix.eliminate_zeros()
    return mapped([(SparseMap(matrix), values)])


def _at_rest(vector: Expr, mapping: str, domain: mesh.Mesh) -> Expr:
    """The vector on the mesh at rest that has the same dofs as one on the moved mesh."""
    geometry = mesh_nodes(domain)
    if vector.ufl_shape != (geometry.tdim,) or not mapping.startswith("co"):
        raise InputError(
            "On a moving mesh, fx.dirichletbc does not take this element. Give its dofs with "
            "fem.dirichletbc, or impose the condition weakly."
        )
    # A Function keeps its values as the mesh moves.
    space = fem.functionspace(domain, ("DG", geometry.degree, (geometry.tdim,) * 2))
    rest = fem.Function(space, dtype=np.float64)
    slopes = geometry.slopes(np.array(space.element.interpolation_points))
    jacobians = np.einsum("tpn,cng->cpgt", slopes, geometry.points[geometry.cells])
    rest.x.array[cell_dofs(space)] = jacobians.reshape(len(jacobians), -1)
    stretch = ufl.Jacobian(domain) * ufl.inv(rest)
    return (stretch.T if mapping == "covariantPiola" else ufl.cofac(stretch).T) * vector
