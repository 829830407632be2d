"""A UFL form as a ``BatchedForm``."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp
import ufl
from dolfinx import fem, mesh
from ufl.algorithms import compute_form_data
from ufl.algorithms.check_arities import ArityMismatch, check_form_arity
from ufl.algorithms.map_integrands import map_integrand_dags
from ufl.classes import Expr, RealValue
from ufl.corealg.multifunction import MultiFunction

from fxpils.core.cells import Nodes
from fxpils.core.maps import SparseMap, Table
from fxpils.core.outputs import DISPLACEMENT
from fxpils.core.residual import BatchedForm, Integral, MatrixTerm, ScaledTerm
from fxpils.errors import InputError
from fxpils.forms.arguments import is_empty, pinned
from fxpils.forms.assembly import (
    Variable,
    assemble_matrix,
    assemble_vector,
    vector_size,
)
from fxpils.forms.complex import Realification
from fxpils.forms.displacement import Displacement
from fxpils.forms.measures import (
    EntityMaps,
    by_mesh,
    entities_of,
    fix_quadrature,
    mesh_of,
    restricted,
)
from fxpils.forms.points import Side, quadrature
from fxpils.forms.spaces import mesh_nodes
from fxpils.forms.splitting import FIXED, Affine, Parts, split
from fxpils.forms.terms import quadrature_term


def discretize(
    form: ufl.Form, varying: dict[str, Variable], entity_maps: EntityMaps = ()
) -> BatchedForm:
    """A linear form or a functional as a function of the ``varying`` Functions and Constants.

    All of its other coefficients are frozen at their present values. A function on a submesh
    needs its map in ``entity_maps``, and is zero outside the submesh.
    """
    whole = fix_quadrature(form)
    _check(whole, varying)
    size = vector_size(form)
    names = {coefficient: name for name, coefficient in varying.items()}

    integrals: dict[Affine | None, list[ufl.Integral]] = defaultdict(list)
    for integral in whole.integrals():
        # On a moving mesh no term has a fixed matrix.
        integrand = integral.integrand()
        parts: Parts = {None: integrand} if DISPLACEMENT in varying else split(integrand, names)
        for kind, part in parts.items():
            if not isinstance(part, ufl.classes.Zero):
                integrals[kind].append(integral.reconstruct(integrand=part))

    by_factor: dict[Expr, BatchedForm]
    by_factor = defaultdict(lambda: BatchedForm(Table(np.zeros(size)), []))
    total = by_factor[FIXED.factor]
    others: list[Integral] = []
    for kind, group in integrals.items():
        # A block of a MixedFunctionSpace is assembled like any form on its own space.
        plain = {v: ufl.TestFunction(v.ufl_function_space()) for v in form.arguments()}
        part = ufl.replace(ufl.Form(group), plain)
        if part.empty():
            continue
        if kind is None:
            for on_one_mesh in by_mesh(part):
                others.extend(_quadrature_terms(on_one_mesh, varying, size, entity_maps))
        elif kind.function is None:
            by_factor[kind.factor].vector = Table(assemble_vector(part, entity_maps))
        else:
            matrix = SparseMap(_matrix(part, kind.function, entity_maps))
            by_factor[kind.factor].terms.append(MatrixTerm(names[kind.function], matrix))
    for factor, scaled in by_factor.items():
        if scaled is not total:
            total.terms.append(ScaledTerm(_factor_term(factor, form, varying), scaled))
    total.terms.extend(others)  # Last, so that the sum keeps the matrices' layout in memory.
    return total


def _matrix(form: ufl.Form, function: fem.Function, entity_maps: EntityMaps) -> sp.csr_array:
    """The matrix of a form that is linear in ``function``; a functional's has one row."""
    rank = len(form.arguments())
    form = ufl.replace(restricted(form), {function: ufl.Argument(function.function_space, rank)})
    if not rank:
        return sp.csr_array(assemble_vector(form, entity_maps)[None])
    matrix = assemble_matrix(form, entity_maps)
    matrix.eliminate_zeros()
    return matrix


def _quadrature_terms(
    form: ufl.Form, varying: dict[str, Variable], size: int, entity_maps: EntityMaps
) -> Iterator[Integral]:
    domain = mesh_of(form)
    lowered = compute_form_data(
        form,
        do_apply_function_pullbacks=True,
        do_apply_integral_scaling=True,
        do_apply_geometry_lowering=True,
        preserve_geometry_types=(ufl.classes.Jacobian,),
        do_append_everywhere_integrals=False,
        do_estimate_degrees=False,
    )
    for group in lowered.integral_data:
        kind = group.integral_type
        data = form.integrals_by_type(kind)[0].subdomain_data()
        entities = np.vstack([entities_of(domain, kind, tag, data) for tag in group.subdomain_id])
        for integral in group.integrals if len(entities) else ():
            sides, weights = quadrature(integral, entities, entity_maps)
            yield quadrature_term(integral.integrand(), varying, sides, weights, size)


def _factor_term(factor: Expr, form: ufl.Form, varying: dict[str, Variable]) -> Integral:
    """An expression in Constants, as a functional with one point of unit weight."""
    domain, first = mesh_of(form), np.zeros(1, int)
    anywhere = Side(domain, first, None, np.zeros((1, 1, domain.topology.dim)), first)
    return quadrature_term(factor, varying, [anywhere], np.ones(1), 1)


def _check(form: ufl.Form, varying: dict[str, Variable]) -> None:
    if len(form.arguments()) > 1:
        raise InputError(
            "The form has more than one test or trial function. Give a residual with one test "
            "function, in which the unknown is a Function, or a functional with none."
        )
    try:
        check_form_arity(form, form.arguments())
    except ArityMismatch as error:
        raise InputError(
            f"The form is not linear in its test function ({error}). Multiply each term by the "
            "test function once."
        ) from None
    if len(set(varying.values())) < len(varying):
        raise InputError(
            f"One Function or Constant has several of the names {list(varying)}. Name each once."
        )


def with_guarded_roots(item: Any) -> Any:
    """A form or an expression whose roots have the derivative zero at zero.

    A speed or an equivalent stress of zero, as on a wall, would make all derivatives NaN.
    """
    return map_integrand_dags(_GuardedRoots(), item)


class _GuardedRoots(MultiFunction):
    expr = MultiFunction.reuse_if_untouched

    def sqrt(self, node: Expr, square: Expr) -> Expr:
        return ufl.conditional(ufl.eq(square, 0), 0, ufl.sqrt(square))

    def power(self, node: Expr, base: Expr, exponent: Expr) -> Expr:
        power = self.reuse_if_untouched(node, base, exponent)
        is_root = isinstance(exponent, RealValue) and 0 < float(exponent) < 1
        return ufl.conditional(ufl.eq(base, 0), 0, power) if is_root else power


@dataclass
class Scope:
    """What the forms and expressions of one problem are compiled against.

    Attributes:
        domain: Its mesh, of which any others are submeshes.
        real: Its unknowns and inputs.
        entity_maps: Those of the submeshes.
        displacement: That of the mesh, if it moves.
    """

    domain: mesh.Mesh
    real: Realification
    entity_maps: EntityMaps
    displacement: Displacement | None = None

    @property
    def varying(self) -> dict[str, Variable]:
        moving = {DISPLACEMENT: self.displacement} if self.displacement else {}
        return {**self.real.twins, **moving}

    def submesh(self, other: mesh.Mesh) -> Nodes | None:
        return None if other.ufl_domain() == self.domain.ufl_domain() else mesh_nodes(other)

    def functional(self, form: ufl.Form, what: str = "The functional") -> list[BatchedForm]:
        """Its real part, and its imaginary part if it or the problem is complex."""
        if is_empty(form) or form.arguments():
            raise InputError(
                f"{what} should be an integral without test or trial functions. Write it with the "
                "unknown Function, such as ufl.inner(u, u) * ufl.dx."
            )
        if form.coefficients():  # A volume may be fixed, so that one form serves every design.
            self.require_variable(form, what)
        parts = map(with_guarded_roots, self.real.functional(pinned(form)))
        return [discretize(part, self.varying, self.entity_maps) for part in parts]

    def require_variable(self, form: ufl.Form, what: str) -> None:
        """Refuse what cannot vary. A volume can, on a moving mesh."""
        read = {*form.coefficients(), *form.constants()}
        is_geometric = self.displacement and not form.coefficients()
        if read.isdisjoint(self.real.originals.values()) and not is_geometric:
            raise InputError(
                f"{what} has none of the problem's unknowns or inputs. Write it with the same "
                "Functions; a LinearProblem's unknowns are in problem.unknowns."
            )
