"""The coefficients of an equation's highest derivatives, whose sign makes it elliptic."""

import numpy as np
import ufl
from dolfinx import fem
from ufl.algorithms import expand_derivatives
from ufl.classes import Argument, Expr, Grad, Zero
from ufl.corealg.map_dag import map_expr_dag
from ufl.corealg.multifunction import MultiFunction
from ufl.corealg.traversal import unique_pre_traversal


def principal_part(residual: ufl.Form, unknown: fem.Function) -> ufl.Form | None:
    """A linear form that assembles to the leading coefficients in each cell, if there are any.

    There is one for each component and axis. Convection and reaction terms have no share in them.
    """
    trial = ufl.TrialFunction(unknown.function_space)
    jacobian = expand_derivatives(ufl.derivative(residual, unknown, trial))
    integrals = jacobian.integrals_by_type("cell") if isinstance(jacobian, ufl.Form) else ()
    orders = [0, 0]
    for integral in integrals:
        for node in unique_pre_traversal(integral.integrand()):
            operand, order = _differentiated(node)
            if isinstance(operand, Argument):
                orders[operand.number()] = max(orders[operand.number()], order)
    if not (order := min(orders)):
        return None
    domain = unknown.function_space.mesh
    entries = [
        (*component, *[axis] * order)
        for component in np.ndindex(unknown.ufl_shape)
        for axis in range(domain.geometry.dim)
    ]
    cells = ufl.TestFunction(fem.functionspace(domain, ("DG", 0, (len(entries),))))
    leading = []
    for integral in integrals:
        integrand = sum(
            map_expr_dag(_UnitDerivative(entry), integral.integrand()) * cells[index]
            for index, entry in enumerate(entries)
        )
        if not isinstance(integrand, Zero):
            leading.append(integral.reconstruct(integrand=integrand))
    return ufl.Form(leading) if leading else None


def _differentiated(node: Expr) -> tuple[Expr, int]:
    """What is under a stack of gradients, and how many there are."""
    order = 0
    while isinstance(node, Grad):
        node, order = node.ufl_operands[0], order + 1
    return node, order


class _UnitDerivative(MultiFunction):
    """Sets one entry of one derivative of the test and trial functions to one, all else to zero."""

    def __init__(self, entry: tuple[int, ...]) -> None:
        super().__init__()
        self._entry = entry

    expr = MultiFunction.reuse_if_untouched

    def grad(self, node: Expr) -> Expr:
        if not isinstance(_differentiated(node)[0], Argument):
            return node
        if len(node.ufl_shape) != len(self._entry):
            return Zero(node.ufl_shape)
        unit = np.zeros(node.ufl_shape)
        unit[self._entry] = 1
        return ufl.as_tensor(unit.tolist())

    argument = grad
