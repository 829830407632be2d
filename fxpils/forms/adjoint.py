"""Reverse-mode differentiation of a graph, with UFL's conventions at kinks."""

import math
from collections.abc import Container, Iterable

import numpy as np

from fxpils.forms.graph import Graph, Node, ancestry


class Adjoint:
    """Derivatives with respect to ``leaves``."""

    def __init__(self, graph: Graph, leaves: Container[Node]) -> None:
        self._graph, self._leaves = graph, leaves
        self._gradients: dict[Node, dict[Node, Node]] = {}

    def gradient(self, root: Node) -> dict[Node, Node]:
        """The derivative of ``root`` in each leaf that it depends on."""
        if root not in self._gradients:
            self._gradients[root] = self.sweep([(root, self._graph.one)])
        return self._gradients[root]

    def sweep(self, seeds: Iterable[tuple[Node, Node]]) -> dict[Node, Node]:
        """The derivative of a sum of roots, each times a seed that is held fixed."""
        graph = self._graph
        adjoints: dict[Node, Node] = {}
        for root, seed in seeds:
            adjoints[root] = graph.add(adjoints.get(root, graph.zero), seed)
        nodes = ancestry(adjoints, lambda node: () if node in self._leaves else node.operands)
        for node in sorted(nodes, key=lambda node: -node.index):
            if node in self._leaves or adjoints.get(node, graph.zero) is graph.zero:
                continue
            for operand, share in self._shares(node, adjoints[node]):
                adjoints[operand] = graph.add(adjoints.get(operand, graph.zero), share)
        return {
            node: adjoint
            for node, adjoint in adjoints.items()
            if node in self._leaves and adjoint is not graph.zero
        }

    def _shares(self, node: Node, adjoint: Node) -> list[tuple[Node, Node]]:
        """What a node's adjoint adds to those of its operands."""
        return [(x, self._graph.mul(adjoint, partial)) for x, partial in self._partials(node)]

    def _partials(self, node: Node) -> list[tuple[Node, Node]]:
        graph = self._graph
        if node.operation != "where":
            varying = [(i, x) for i, x in enumerate(node.operands) if x.value is None]
            return [(x, _partial(graph, node, i)) for i, x in varying]
        # Select between finished derivatives: zero times the other branch's might be NaN.
        condition, *branches = node.operands
        true, false = map(self.gradient, branches)
        return [
            (x, graph.apply("where", condition, true.get(x, graph.zero), false.get(x, graph.zero)))
            for x in true | false
        ]


class SummedAdjoint(Adjoint):
    """Derivatives of a sum over rows, where ``Adjoint`` gives those of each row on its own."""

    def _shares(self, node: Node, adjoint: Node) -> list[tuple[Node, Node]]:
        if node.operation == "contract":
            table, x = node.operands
            assert table.value is not None
            return [(x, self._graph.contract(table.value.swapaxes(0, 1), adjoint))]
        total = np.ones((1, node.rows, 1))
        return [
            (x, self._graph.contract(total, share) if x.rows < node.rows else share)
            for x, share in super()._shares(node, adjoint)
        ]


def _partial(graph: Graph, node: Node, i: int) -> Node:
    """The derivative of a node in its operand ``i``."""
    apply, add, mul = graph.apply, graph.add, graph.mul
    x, other = node.operands[i], node.operands[-1 - i]

    def power(base: Node, exponent: float) -> Node:
        return apply("pow", base, graph.fixed(exponent))

    match node.operation:
        case "add":
            return graph.one
        case "mul":
            return other
        case "div":
            return mul(apply("div", node, x), -1) if i else apply("div", graph.one, other)
        case "pow" if i:  # Zero stays zero, whatever the exponent.
            base = apply("where", apply("eq", other, graph.zero), graph.one, other)
            return mul(node, apply("log", base))
        case "pow":
            return mul(other, apply("pow", x, add(other, -1)))
        case "minimum" | "maximum":
            first = apply("lt" if node.operation == "minimum" else "gt", *node.operands)
            return apply("where", first, graph.fixed(1 - i), graph.fixed(i))
        case "atan2":
            return apply("div", mul(other, 1 - 2 * i), add(power(x, 2), power(other, 2)))
        case "abs":
            return apply("sign", x)
        case "sqrt":
            return mul(power(node, -1), 0.5)
        case "exp":
            return node
        case "log":
            return power(x, -1)
        case "erf":
            return mul(apply("exp", mul(power(x, 2), -1)), 2 / math.sqrt(math.pi))
        case "cos":
            return mul(apply("sin", x), -1)
        case "sin":
            return apply("cos", x)
        case "tan":
            return add(power(node, 2), 1)
        case "cosh":
            return apply("sinh", x)
        case "sinh":
            return apply("cosh", x)
        case "tanh":
            return add(mul(power(node, 2), -1), 1)
        case "asin" | "acos":
            slope = power(add(mul(power(x, 2), -1), 1), -0.5)
            return slope if node.operation == "asin" else mul(slope, -1)
        case "atan":
            return power(add(power(x, 2), 1), -1)
    raise NotImplementedError(f"No derivative rule for {node.operation}.")
