"""An integrand as a sum of terms that are linear in one varying Function, fixed, or neither."""

from collections.abc import Container
from typing import NamedTuple

import ufl
from dolfinx import fem
from ufl import classes
from ufl.corealg.traversal import unique_post_traversal


class Affine(NamedTuple):
    """The kind of term that is ``factor`` times something linear in ``function``, or fixed.

    The factor is a scalar expression in Constants.
    """

    factor: classes.Expr
    function: fem.Function | None


FIXED = Affine(ufl.as_ufl(1), None)


Parts = dict[Affine | None, classes.Expr]
"""The terms of each kind, without their factor. Those under None need quadrature."""


# Linear in their first operand.
WRAPPERS = (
    classes.Indexed,
    classes.IndexSum,
    classes.ComponentTensor,
    classes.Restricted,
    classes.Grad,
)


def split(integrand: classes.Expr, varying: Container) -> Parts:
    """Sort the terms by their structure alone. Derivatives must have been expanded."""
    parts: dict[classes.Expr, Parts] = {}
    uniform: set[classes.Expr] = set()  # Expressions that are the same all over the mesh.
    for expr in unique_post_traversal(integrand):
        operands = [parts[operand] for operand in expr.ufl_operands]
        if not isinstance(
            expr, classes.FormArgument | classes.GeometricQuantity | classes.Restricted
        ) and uniform.issuperset(expr.ufl_operands):
            uniform.add(expr)
        varies = expr._ufl_is_terminal_ and expr in varying
        if not varies and all(list(operand) == [FIXED] for operand in operands):
            parts[expr] = {FIXED: expr}
        elif expr in uniform and _is_scalar(expr):
            parts[expr] = {Affine(expr, None): FIXED.factor}
        elif isinstance(expr, fem.Function):
            parts[expr] = {Affine(FIXED.factor, expr): expr}
        else:
            found = _distribute(expr, operands)
            parts[expr] = found if any(found) else {None: expr}
    return parts[integrand]


def _distribute(expr: classes.Expr, operands: list[Parts]) -> Parts:
    """The parts of an operator from those of its operands, or nothing if it is not linear."""
    rebuild, whole = expr._ufl_expr_reconstruct_, expr.ufl_operands
    if isinstance(expr, classes.Variable):
        return operands[0]
    if isinstance(expr, WRAPPERS):
        return {kind: rebuild(part, *whole[1:]) for kind, part in operands[0].items()}
    if isinstance(expr, classes.Sum | classes.ListTensor):
        return {kind: rebuild(*row) for kind, row in _by_kind(operands, whole).items()}
    if isinstance(expr, classes.Conditional) and list(operands[0]) == [FIXED]:
        rows = _by_kind(operands[1:], whole[1:])
        return {kind: rebuild(whole[0], *row) for kind, row in rows.items()}
    if isinstance(expr, classes.Product | classes.Division):
        for i in (1, 0) if isinstance(expr, classes.Product) else (1,):
            (scale, scalar), *others = operands[i].items()
            if others or scale is None or scale.function is not None:
                continue
            parts: Parts = {}
            for kind, part in operands[1 - i].items():
                if kind is None:
                    term = rebuild(part, whole[i])
                else:
                    kind = kind._replace(factor=rebuild(kind.factor, scale.factor))
                    term = rebuild(part, scalar)
                parts[kind] = parts[kind] + term if kind in parts else term
            return parts
    return {}


def _by_kind(
    operands: list[Parts], whole: tuple[classes.Expr, ...]
) -> dict[Affine | None, list[classes.Expr]]:
    """For each kind, every operand's part of that kind, which may be zero."""
    zeros = [classes.Zero(x.ufl_shape, x.ufl_free_indices, x.ufl_index_dimensions) for x in whole]
    return {
        kind: [operand.get(kind, zero) for operand, zero in zip(operands, zeros, strict=True)]
        for kind in dict.fromkeys(kind for operand in operands for kind in operand)
    }


def _is_scalar(expr: classes.Expr) -> bool:
    return not (isinstance(expr, classes.Condition) or expr.ufl_shape or expr.ufl_free_indices)
