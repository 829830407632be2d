"""A UFL form as a ``BatchedForm``."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import scipy.sparse as sp
import ufl
from dolfinx import fem
from torch import Tensor
from ufl.algorithms import compute_form_data
from ufl.algorithms.check_arities import ArityMismatch, check_form_arity

from fxpils.core.maps import SparseMap, Table
from fxpils.core.residual import BatchedForm, Integral, MatrixTerm, ScaledTerm
from fxpils.core.spaces import Fields
from fxpils.errors import InputError
from fxpils.forms.arguments import is_empty
from fxpils.forms.assembly import (
    Coefficient,
    assemble_matrix,
    assemble_vector,
    values_of,
    vector_size,
)
from fxpils.forms.fixed import Frozen, other_coefficients
from fxpils.forms.measures import entities_of, fix_quadrature, mesh_of
from fxpils.forms.points import Side, components, quadrature
from fxpils.forms.splitting import FIXED, Affine, split
from fxpils.forms.terms import quadrature_term


def discretize(form: ufl.Form, varying: dict[str, Coefficient]) -> BatchedForm:
    """A linear form or a functional as a function of the ``varying`` Functions and Constants.

    All of its other coefficients are frozen at their present values.
    """
    pinned = fix_quadrature(form)
    _check(pinned, varying)
    size = vector_size(form)
    names = {coefficient: name for name, coefficient in varying.items()}

    integrals: dict[Affine | None, list[ufl.Integral]] = defaultdict(list)
    for integral in pinned.integrals():
        for kind, part in split(integral.integrand(), names).items():
            if not isinstance(part, ufl.classes.Zero):
                integrals[kind].append(integral.reconstruct(integrand=part))

    by_factor: dict[ufl.core.expr.Expr, BatchedForm]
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
            others.extend(_quadrature_terms(part, varying, size))
        elif kind.function is None:
            by_factor[kind.factor].vector = Table(assemble_vector(part))
        else:
            term = MatrixTerm(names[kind.function], SparseMap(_matrix(part, kind.function)))
            by_factor[kind.factor].terms.append(term)
    for factor, scaled in by_factor.items():
        if scaled is not total:
            total.terms.append(ScaledTerm(_factor_term(factor, form, varying), scaled))
    total.terms.extend(others)  # Last, so that the sum keeps the matrices' layout in memory.
    return total


def _matrix(form: ufl.Form, function: fem.Function) -> sp.csr_array:
    """The matrix of a form that is linear in ``function``; a functional's has one row."""
    rank = len(form.arguments())
    form = ufl.replace(form, {function: ufl.Argument(function.function_space, rank)})
    matrix = assemble_matrix(form) if rank else sp.csr_array(assemble_vector(form)[None])
    matrix.eliminate_zeros()
    return matrix


def _quadrature_terms(
    form: ufl.Form, varying: dict[str, Coefficient], size: int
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
            sides, weights = quadrature(domain, integral, entities)
            yield quadrature_term(integral.integrand(), varying, sides, weights, size)


def _factor_term(
    factor: ufl.core.expr.Expr, form: ufl.Form, varying: dict[str, Coefficient]
) -> Integral:
    """An expression in Constants, as a functional with one point of unit weight."""
    domain, first = mesh_of(form), np.zeros(1, int)
    anywhere = Side(domain, first, None, np.zeros((1, 1, domain.topology.dim)), first)
    return quadrature_term(factor, varying, [anywhere], np.ones(1), 1)


def _check(form: ufl.Form, varying: dict[str, Coefficient]) -> None:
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
    if any(np.iscomplexobj(values_of(x)) for x in (*form.coefficients(), *form.constants())):
        raise InputError(
            "The form has complex coefficients, which fxpils does not support. Write the real and "
            "imaginary parts as two real fields."
        )
    for test in form.arguments():
        components(test.ufl_function_space(), "the test function")
    for name, coefficient in varying.items():
        if isinstance(coefficient, fem.Function):
            components(coefficient.function_space, name)


def batched_functional(
    form: ufl.Form, varying: dict[str, Coefficient]
) -> Callable[[Fields], Tensor]:
    """``form`` as a function of the ``varying`` fields, with one value a sample."""
    if is_empty(form) or form.arguments():
        raise InputError(
            "A functional is an integral without test or trial functions. Write it with the "
            "unknown Function, such as ufl.inner(u, u) * ufl.dx."
        )
    if {*form.coefficients(), *form.constants()}.isdisjoint(varying.values()):
        raise InputError(
            "The functional has none of the problem's unknowns or inputs. Write it with the "
            "same Functions; a LinearProblem's unknowns are in problem.unknowns."
        )
    batched, frozen = discretize(form, varying), Frozen(other_coefficients([form], varying))

    def evaluate(fields: Fields) -> Tensor:
        frozen.check()
        return batched(fields)[:, 0]

    return evaluate
