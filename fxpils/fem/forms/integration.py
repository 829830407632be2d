"""Sums over quadrature points in a graph."""

import numpy as np

from fxpils.fem.forms.graph import Graph, Node, ancestry


class Integrator:
    """Sums over quadrature points, as early as it can: what follows then has a single row."""

    def __init__(self, graph: Graph, weights: np.ndarray) -> None:
        self._graph, self._weights = graph, weights[None, :, None]
        self._separated: dict[Node, dict[Node, Node]] = {}

    def local_vector(self, pairs: list[tuple[np.ndarray, Node]]) -> Node:
        """The integral of the sum of products of a basis table and a factor."""
        graph = self._graph
        terms, columns, rows = [], [], []
        for table, factor in pairs:
            table = table.swapaxes(0, 1)
            if table.shape[1] == 1:
                columns.append(table)
                rows.append(self.integral(factor))
            else:
                terms.append(graph.contract(table * self._weights, factor))
        if rows:
            stack = graph.node("stack", tuple(rows), len(rows)) if rows[1:] else rows[0]
            terms.append(graph.contract(np.hstack(np.broadcast_arrays(*columns)), stack))
        return graph.sum(terms)

    def integral(self, root: Node) -> Node:
        graph = self._graph
        for node in ancestry([root], self._separable_operands):
            if node not in self._separated:
                self._separated[node] = self._separate(node)
        return graph.sum(
            graph.mul(uniform, graph.contract(self._weights, pointwise))
            for pointwise, uniform in self._separated[root].items()
        )

    @staticmethod
    def _separable_operands(node: Node) -> tuple[Node, ...]:
        return node.operands if node.rows > 1 and node.operation in ("add", "mul") else ()

    def _separate(self, node: Node) -> dict[Node, Node]:
        """A node as a sum of products of a key and a value that is the same at all points."""
        graph = self._graph
        if node.rows == 1:
            return {graph.one: node}
        if not self._separable_operands(node):
            return {node: graph.one}
        a, b = (self._separated[operand] for operand in node.operands)
        if node.operation == "add":
            terms = [*a.items(), *b.items()]
        elif len(a) == 1 or len(b) == 1:
            terms = [(graph.mul(p, q), graph.mul(a[p], b[q])) for p in a for q in b]
        else:
            return {node: graph.one}
        merged: dict[Node, Node] = {}
        for pointwise, uniform in terms:
            merged[pointwise] = graph.add(merged.get(pointwise, graph.zero), uniform)
        return merged
