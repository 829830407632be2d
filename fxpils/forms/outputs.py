"""The ``outputs`` of a problem, compiled."""

from collections.abc import Container, Mapping
from typing import Any

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem, mesh
from ufl import classes
from ufl.algorithms import expand_derivatives, extract_type
from ufl.classes import Expr
from ufl.corealg.traversal import cutoff_unique_post_traversal

from fxpils.core.maps import Table
from fxpils.core.outputs import Output
from fxpils.core.residual import BatchedForm
from fxpils.core.samplers import Sampler
from fxpils.core.spaces import numbers
from fxpils.errors import InputError
from fxpils.forms.compiler import Scope
from fxpils.forms.expressions import (
    anywhere,
    as_expression,
    home_of,
    interpolant,
    scalars,
    side_by_side,
    summed,
)
from fxpils.forms.reactions import Equations, Reaction, compile_reaction
from fxpils.forms.readings import compile_sensors
from fxpils.forms.sensors import SensorMap, Sensors


def compile_outputs(
    outputs: Mapping[str, Any] | None,
    scope: Scope,
    samplers: dict[str, Sampler],
    equations: Equations,
) -> tuple[dict[str, Output], list[ufl.Form]]:
    """Each output, and forms that hold all the Functions and Constants that they read."""
    compiled, forms = {}, []
    for name, given in _named(outputs, scope.real.originals).items():
        if isinstance(given, Reaction):
            compiled[name] = compile_reaction(name, given, equations, scope)
            forms.append(given.factor * ufl.dx(scope.domain))
            continue
        listed = list(given) if isinstance(given, list | tuple) else [given]
        if listed and all(isinstance(item, ufl.BaseForm | fem.Form) for item in listed):
            compiled[name] = _functionals(name, listed, scope)
            forms += listed
            continue
        expression, where = _placed(given)
        if isinstance(expression, list | tuple):
            raise InputError(
                f"The output '{name}' is neither a list of functionals nor (expression, V) with a "
                "function space. Join expressions with ufl.as_vector, and conditions with "
                "fx.reaction([bc, ...]), or give each a name of its own."
            )
        expression = as_expression(expression, f"The output '{name}'")
        forms.append(summed(expression, scope.domain))
        scope.require_variable(forms[-1], f"The output '{name}'")
        if isinstance(where, Sensors):
            compiled[name] = compile_sensors(name, where, scope, samplers)
        elif space := where or _own_space(expression):
            compiled[name] = Output(*interpolant(name, expression, space, scope))
        else:
            compiled[name] = _uniform(name, expression, scope)
    return compiled, forms


def _named(outputs: Any, taken: Container[str]) -> Mapping[str, Any]:
    if outputs is None:
        return {}
    if not isinstance(outputs, Mapping) or not all(isinstance(name, str) for name in outputs):
        raise InputError("Give outputs by name, as in outputs={'flux': -k * ufl.grad(u)}.")
    for name in outputs:
        if name in taken or not name or "[" in name:
            raise InputError(
                f"An output cannot be named {name!r}. Use a name without brackets that no input or "
                "unknown has."
            )
    return outputs


def _placed(given: Any) -> tuple[Any, Sensors | fem.FunctionSpace | None]:
    """An output's expression, and where it is wanted."""
    match given:
        case (Sensors() as sensors) | SensorMap(sensors=Sensors() as sensors):
            return sensors.expression, sensors
        case [expression, fem.FunctionSpace() as space]:
            return expression, space
    return given, None


def _functionals(name: str, forms: list[ufl.Form], scope: Scope) -> Output:
    parts = [scope.functional(form, f"The output '{name}'") for form in forms]
    is_complex = any(len(pair) == 2 for pair in parts)
    if is_complex:
        parts = [[*pair, BatchedForm(Table(np.zeros(1)), [])][:2] for pair in parts]
    layout = numbers(name, (len(forms),) if forms[1:] else (), is_complex)
    return Output(layout, side_by_side([part for pair in parts for part in pair]))


def _uniform(name: str, expression: Expr, scope: Scope) -> Output:
    """An expression in Constants."""
    components, is_complex = scalars(expression, scope)
    return Output(numbers(name, expression.ufl_shape, is_complex), anywhere(components, scope))


def _own_space(expression: Expr) -> fem.FunctionSpace | None:
    """A discontinuous space of the highest degree in it, or none if it is the same everywhere."""
    expression, shape = expand_derivatives(expression), expression.ufl_shape
    if not (domain := home_of(expression)):
        return None
    for field in extract_type(expression, fem.Function):
        if field.ufl_element().has_custom_quadrature:
            points, weights = field.ufl_element().custom_quadrature()
            cell = domain.basix_cell()
            element = basix.ufl.quadrature_element(cell, shape, points=points, weights=weights)
            return fem.functionspace(domain, element)
    return fem.functionspace(domain, ("DG", _degree(expression, domain), shape))


def _degree(expression: Expr, domain: mesh.Mesh) -> int:
    """UFL's estimate, which is made for quadrature, would give a root of squares twice as much."""
    stops = [kind is classes.Grad for kind in Expr._ufl_all_classes_]
    degrees = [0]
    for node in cutoff_unique_post_traversal(expression, stops):
        order = 0
        while isinstance(node, classes.Grad):
            node, order = node.ufl_operands[0], order + domain.ufl_cell().is_simplex
        if isinstance(node, fem.Function):
            degrees.append(node.ufl_element().embedded_superdegree - order)
        elif isinstance(node, classes.SpatialCoordinate):
            degrees.append(domain.ufl_domain().ufl_coordinate_element().degree)
    return max(degrees)
