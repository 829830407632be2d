"""The total force or flux with which a condition holds an unknown, as an output."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import scipy.sparse as sp
import ufl
from dolfinx import fem
from numpy.typing import ArrayLike
from ufl.algorithms import extract_type

from fxpils.core.constraints import Constraint
from fxpils.core.maps import Table
from fxpils.core.outputs import Output
from fxpils.core.residual import BatchedForm, ScaledTerm
from fxpils.core.restriction import combined, mask_of
from fxpils.core.shapes import mapping_of
from fxpils.core.spaces import Layout, numbers, union
from fxpils.errors import InputError
from fxpils.forms.arguments import as_list
from fxpils.forms.compiler import Scope
from fxpils.forms.conditions import Relation
from fxpils.forms.constraints import Condition, dofs_of, owners_of
from fxpils.forms.dirichlet import unrolled
from fxpils.forms.expressions import anywhere, scalars


@dataclass(frozen=True, eq=False)
class Reaction:
    """An entry of ``outputs``. It can be indexed, and scaled by numbers and ``Constant``s.

    Attributes:
        spaces: The spaces, or sub-spaces, that it is taken on.
        dofs: Its dofs in the whole unknown.
        is_dirichlet: Whether they are those of Dirichlet conditions.
        factor: What the total is multiplied by.
        index: The components to keep.
    """

    spaces: list[Any]
    dofs: np.ndarray
    is_dirichlet: bool
    factor: Any = 1.0
    index: tuple[Any, ...] = ()

    __array_ufunc__ = __iter__ = None  # Neither NumPy nor Python is to take it for a sequence.

    def __mul__(self, factor: Any) -> Reaction:
        if not isinstance(factor, Real) and (
            getattr(factor, "ufl_shape", None) != ()
            or extract_type(factor, (ufl.classes.FormArgument, ufl.classes.GeometricQuantity))
        ):
            raise InputError("Scale a reaction by a real number or a scalar in Constants.")
        return replace(self, factor=self.factor * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Reaction:
        return self * (1 / divisor)

    def __neg__(self) -> Reaction:
        return self * -1

    def __getitem__(self, index: Any) -> Reaction:
        return replace(self, index=(*self.index, index))


def reaction(
    where: Condition | Sequence[Condition] | fem.FunctionSpace, facets: ArrayLike | None = None
) -> Reaction:
    """The total reaction, with one number for each component: the sum of ``problem.reactions``.

    For ``F = a - L`` it is the force of the support on the body, or the flux into it. So the force
    of a flow on an obstacle is ``-fx.reaction(no_slip)``.

    Args:
        where: A Dirichlet or slip condition, or a list of them; or the unknown's space or a
            sub-space, if ``facets`` follow.
        facets: Their indices, as ``Domain.facets`` gives them.
    """
    if isinstance(where, fem.FunctionSpace) and facets is not None:
        topology, listed = where.mesh.topology, np.asarray(facets)
        topology.create_connectivity(topology.dim - 1, topology.dim)
        count = topology.index_map(topology.dim - 1).size_local
        if listed.dtype.kind not in "iu" or not np.isin(listed, np.arange(count)).all():
            raise InputError("A reaction needs indices of facets, as domain.facets(name) gives.")
        dofs = fem.locate_dofs_topological(where, topology.dim - 1, listed.astype(np.int32))
        return Reaction([where], unrolled(dofs, where), False)
    bcs = as_list(where)
    if facets is not None or not bcs or not all(isinstance(bc, Condition.__value__) for bc in bcs):
        raise InputError("Write fx.reaction(bc), fx.reaction([bc, ...]) or fx.reaction(V, facets).")
    relations = [bc for bc in bcs if isinstance(bc, Relation)]
    if any(relation.axes for relation in relations):
        raise InputError(
            "The reactions on the two sides of a periodic condition cancel. Take those of one "
            "side, with fx.reaction(V, facets)."
        )
    return Reaction([bc.function_space for bc in bcs], union(map(dofs_of, bcs)), not relations)


@dataclass
class Equations:
    """A problem's unknowns, with their blocks of the residual and their constraints."""

    layouts: dict[str, Layout]
    forms: dict[str, BatchedForm]
    constraints: dict[str, Constraint]


def compile_reaction(name: str, given: Reaction, equations: Equations, scope: Scope) -> Output:
    """The residual, tested with a unit field on those dofs. Only cells next to them remain."""
    unknowns = {n: scope.real.originals[n] for n in equations.layouts}
    owners = [owners_of(space, unknowns) for space in given.spaces]
    if any(found != owners[0] or len(found) != 1 for found in owners):
        raise InputError(
            f"The reaction '{name}' should be on the space of one unknown, but is on {owners}. Use "
            "that unknown's own space or its V.sub(i), and put any other on V.clone()."
        )
    layout, constraint = equations.layouts[owners[0][0]], equations.constraints[owners[0][0]]
    units, shape = _unit_fields(name, given, layout.real, bool(scope.displacement))
    units = sp.csr_array(sp.kron(units, sp.eye_array(1 + layout.is_complex)))
    if given.is_dirichlet and constraint.links:  # It also holds the dofs that follow its own.
        held = sp.diags_array(1.0 * constraint.prescribed)
        units = units + units @ held @ constraint.links.matrix.T
    if not (weights := units - units @ constraint.basis.T).count_nonzero():
        raise InputError(
            f"No condition in bcs holds the dofs of the reaction '{name}', so it is zero. Add the "
            "condition, or integrate the traction or flux over ds."
        )
    form = equations.forms[owners[0][0]]
    if isinstance(given.factor, Real):
        form = combined(float(given.factor) * weights, form)
    else:
        form = _scaled(name, given.factor, combined(weights, form), scope)
    return Output(numbers(name, shape, layout.is_complex), form)


def _unit_fields(
    name: str, given: Reaction, layout: Layout, moves: bool
) -> tuple[sp.csr_array, tuple[int, ...]]:
    """For each component, a row with the dofs of its unit field; and the components' shape."""
    chosen, rows = mask_of(given.dofs, layout.size), []
    for part in layout.parts:
        for index, unit in enumerate(np.eye(part.view.components)):
            if chosen[part.dofs[:, index % part.components]].any():
                if moves and mapping_of(part) != "identity":
                    raise InputError(
                        f"On a moving mesh, the reaction '{name}' needs an element whose values "
                        "are not mapped, such as Lagrange's. Integrate the traction over ds."
                    )
                row = np.zeros(layout.size)
                row[part.dofs] = part.to_dofs(unit[None])
                rows.append(sp.csr_array(row[None] * chosen))
    if not rows:
        raise InputError(f"The reaction '{name}' has no dofs. Check its group and its space.")
    kept = np.arange(len(rows)).reshape((-1,) if rows[1:] else ())
    try:
        for index in given.index:
            kept = kept[index]
    except IndexError:
        raise InputError(
            f"The reaction '{name}' has {len(rows)} component(s), and none at {list(given.index)}."
        ) from None
    return sp.vstack(rows, format="csr")[kept.ravel()], kept.shape


def _scaled(name: str, factor: ufl.core.expr.Expr, form: BatchedForm, scope: Scope) -> BatchedForm:
    components, is_complex = scalars(factor, scope)
    if is_complex:
        raise InputError(f"The factor of the reaction '{name}' is complex. Use a real one.")
    (term,) = anywhere(components, scope).terms
    return BatchedForm(Table(0 * form.vector.values), [ScaledTerm(term, form)])  # type: ignore[arg-type]
