"""A lowered UFL integrand, expanded into scalar operations at quadrature points."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from dolfinx import fem
from ufl import classes
from ufl.corealg.traversal import cutoff_unique_post_traversal

from fxpils.errors import InputError
from fxpils.forms.assembly import Variable, values_of
from fxpils.forms.displacement import Displacement
from fxpils.forms.graph import Graph, Node, ancestry
from fxpils.forms.measures import NO_DERIVATIVE
from fxpils.forms.points import (
    Gather,
    Side,
    components,
    coordinate_table,
    interpolate,
    reference_value,
)

_SAME_NAME = "Abs Sqrt Exp Erf Cos Sin Tan Cosh Sinh Tanh Acos Asin Atan Atan2 EQ NE LT LE GT GE"
_OPERATIONS = {
    **{getattr(classes, name): name.lower() for name in _SAME_NAME.split()},
    classes.Sum: "add",
    classes.Product: "mul",
    classes.Division: "div",
    classes.Power: "pow",
    classes.Ln: "log",
    classes.MinValue: "minimum",
    classes.MaxValue: "maximum",
    classes.AndCondition: "logical_and",
    classes.OrCondition: "logical_or",
    classes.NotCondition: "logical_not",
    classes.Conditional: "where",
}
_MODIFIERS = (classes.ReferenceValue, classes.ReferenceGrad, classes.Restricted)
_UNIT = np.ones((1, 1, 1))

Component = tuple[int, ...]


@dataclass(eq=False)
class Atom:
    """A derivative of one component of an input at the points: ``table`` times some dofs."""

    input: int
    gathers: list[Gather]
    table: np.ndarray


class Expansion:
    """Builds a graph whose inputs are the ``varying`` coefficients and then the test function."""

    def __init__(self, varying: list[Variable], sides: list[Side]) -> None:
        self.graph = Graph(len(varying) + 1)
        self.atoms: dict[Node, Atom] = {}
        self._inputs = {coefficient: i for i, coefficient in enumerate(varying)}
        self._sides = sides
        self._displacement = next((x for x in varying if isinstance(x, Displacement)), None)
        self._undefined = self.graph.node("undefined", (self.graph.inputs[0],), 1)
        self._components = cache(lambda function: components(function.ufl_function_space()))
        self._nodes: dict[classes.Expr, dict[Component, Node]] = {}

    def expand(self, integrand: classes.Expr) -> list[Node]:
        """Its components."""
        stops = [issubclass(kind, _MODIFIERS) for kind in classes.Expr._ufl_all_classes_]
        for expr in cutoff_unique_post_traversal(integrand, stops):
            if isinstance(expr, classes.MultiIndex | classes.Label):
                continue
            shape = () if isinstance(expr, classes.Condition) else expr.ufl_shape
            free = _free_indices(expr)
            sizes = expr.ufl_index_dimensions if free else ()
            self._nodes[expr] = {
                component + values: self._entry(
                    expr, component, dict(zip(free, values, strict=True))
                )
                for component in np.ndindex(shape)
                for values in np.ndindex(sizes)
            }
        roots = list(self._nodes[integrand].values())
        if self._undefined in ancestry(roots):
            raise InputError(NO_DERIVATIVE)
        return roots

    def number(self, input: int, dof: int) -> Node:
        """One dof of an input, the same at all points."""
        return self.atom(Atom(input, [Gather(np.array([[dof]]), _UNIT[0])], _UNIT))

    def _entry(self, expr: classes.Expr, component: Component, bound: dict[int, int]) -> Node:
        """One component of an expression, for given values of its free indices."""

        def at(operand: classes.Expr, component: Component, bound: dict[int, int] = bound) -> Node:
            if isinstance(operand, classes.Condition):
                component = ()
            return self._nodes[operand][component + tuple(bound[i] for i in _free_indices(operand))]

        operands = expr.ufl_operands
        match expr:
            case classes.Zero():
                return self.graph.zero
            case classes.RealValue():
                return self.graph.fixed(float(expr))
            case classes.Identity() | classes.PermutationSymbol():
                return self.graph.fixed(float(expr[component]))
            case classes.Variable():
                return at(operands[0], component)
            case classes.ListTensor():
                return at(operands[component[0]], component[1:])
            case classes.Indexed():
                picked = [bound[i.count()] if type(i) is classes.Index else i for i in operands[1]]
                return at(operands[0], tuple(map(int, picked)))
            case classes.ComponentTensor():
                more = {i.count(): value for i, value in zip(operands[1], component, strict=True)}
                return at(operands[0], (), bound | more)
            case classes.IndexSum():
                index, values = expr.index().count(), range(expr.dimension())
                return self.graph.sum(
                    at(operands[0], component, bound | {index: i}) for i in values
                )
            case _ if type(expr) in _OPERATIONS:
                nodes = [at(operand, component) for operand in operands]
                return self.graph.apply(_OPERATIONS[type(expr)], *nodes)
        return self._terminal(expr, component)

    def _terminal(self, expr: classes.Expr, component: Component) -> Node:
        side = self._sides[0]
        directions: Component = ()
        while isinstance(expr, _MODIFIERS):
            if isinstance(expr, classes.NegativeRestricted):
                side = self._sides[-1]
            elif isinstance(expr, classes.ReferenceGrad):
                component, directions = component[:-1], (*directions, component[-1])
            shape, expr = expr.ufl_shape, expr.ufl_operands[0]
        match expr:
            case classes.GeometricQuantity():
                return self._geometry(expr, component, directions, side)
            case fem.Constant():
                dof = _flat(component, expr.ufl_shape)
                if expr in self._inputs:
                    return self.number(self._inputs[expr], dof)
                return self.graph.fixed(values_of(expr)[dof])
            case fem.Function() | classes.Argument():
                flat = _flat(component, shape[: len(component)])
                return self._function(expr, flat, directions, side)
        raise InputError(
            f"The form uses {type(expr).__name__} in a term that is not linear in what varies, "
            "which fxpils does not support. Write the term with other UFL operators, or "
            "interpolate that factor into a Function if it is fixed."
        )

    def _geometry(
        self,
        quantity: classes.GeometricQuantity,
        component: Component,
        directions: Component,
        side: Side,
    ) -> Node:
        graph = self.graph
        if not (linear := coordinate_table(quantity, component, directions, side)):
            return graph.fixed(reference_value(quantity, component, directions, side))
        (table, axis), geometry = linear, side.domain.geometry
        at_rest = graph.fixed(interpolate(table, geometry.x[side.nodes, axis].astype(np.float64)))
        if not (displacement := self._displacement):
            return at_rest
        dofs = displacement.nodes(side.domain)[side.nodes] * geometry.dim + axis
        moved = self.atom(Atom(self._inputs[displacement], [Gather(dofs, _UNIT[0])], table))
        return graph.add(at_rest, moved)

    def _function(
        self, function: classes.FormArgument, flat: int, directions: Component, side: Side
    ) -> Node:
        space = function.ufl_function_space()
        side, basis = side.others.get(space.ufl_domain(), side), self._components(function)[flat]
        if directions and basis.element.is_quadrature:
            return self._undefined  # Part of a mixed element's gradient, which may go unused.
        table, gathers = side.table(basis.element, directions, basis.entry), side.gathers(basis)
        if isinstance(function, fem.Function) and function not in self._inputs:
            local = np.sum([values_of(function)[dofs] * weights for dofs, weights in gathers], 0)
            return self.graph.fixed(interpolate(table, local))
        return self.atom(Atom(self._inputs.get(function, len(self._inputs)), gathers, table))

    def atom(self, atom: Atom) -> Node:
        graph, (first, *_) = self.graph, atom.gathers
        if not (atom.table.any() and first.weights.any()):
            return graph.zero

        def gathered(dofs: np.ndarray) -> Node:
            operands = (graph.inputs[atom.input], graph.array(dofs[None]))
            return graph.node("gather", operands, len(dofs))

        if len(first.dofs) == 1:  # The graph would dissolve an atom that is a mere product.
            node = gathered(first.dofs)
            self.atoms[node] = Atom(atom.input, [Gather(first.dofs, _UNIT[0])], _UNIT)
            return graph.mul(graph.fixed(atom.table[:, 0] * first.weights), node)
        local = graph.sum(graph.mul(graph.fixed(w), gathered(dofs)) for dofs, w in atom.gathers)
        node = graph.contract(atom.table, local)
        self.atoms[node] = atom
        return node


def _free_indices(expr: classes.Expr) -> tuple[int, ...]:
    return () if isinstance(expr, classes.Condition) else expr.ufl_free_indices


def _flat(component: Component, shape: tuple[int, ...]) -> int:
    return int(np.ravel_multi_index(component, shape)) if shape else 0
