"""A graph of tensor operations that merges repeats, and computes at once whatever is fixed."""

import hashlib
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch

from fxpils.core.maps import Table
from fxpils.core.program import OPERATIONS, POWERS, Program
from fxpils.forms.points import collapse


@dataclass(eq=False, repr=False)
class Node:
    """A value with the axes ``(batch, rows, entities)``; ``value`` holds it if it is fixed."""

    index: int
    operation: str
    operands: tuple[Node, ...]
    rows: int
    value: np.ndarray | None = None

    @property
    def number(self) -> float | None:
        """The value, if it is the same everywhere."""
        return self.value.item() if self.value is not None and self.value.size == 1 else None


class Graph:
    """Makes nodes, each after its operands. The first ones are the program's inputs."""

    def __init__(self, inputs: int) -> None:
        self._known: dict[Hashable, Node] = {}
        self._count = 0
        self.inputs = [self._new("input", (), 1) for _ in range(inputs)]
        self.zero, self.one = self.fixed(0.0), self.fixed(1.0)

    def array(self, value: np.ndarray) -> Node:
        """A constant with three axes, as it is."""
        value = np.ascontiguousarray(value + 0)  # Adding zero turns -0.0 into 0.0.
        key = (value.shape, value.dtype, hashlib.sha1(value.data, usedforsecurity=False).digest())
        if key not in self._known:
            self._known[key] = self._new("constant", (), value.shape[1], value)
        return self._known[key]

    def fixed(self, value: np.ndarray | float) -> Node:
        """Values that broadcast to ``(points, entities)``, stored as briefly as they can be."""
        return self.array(collapse(collapse(np.array(value, np.float64, ndmin=2), 0), 1)[None])

    def apply(self, operation: str, *operands: Node) -> Node:
        """An elementwise operation."""
        if operation in ("add", "mul"):
            # One order for both; a fixed operand comes first.
            a, b = sorted(operands, key=lambda node: (node.value is None, node.index))
            operands = (a, b)
        if simpler := self._simplify(operation, operands):
            return simpler
        return self.node(operation, operands, max(operand.rows for operand in operands))

    def mul(self, a: Node, b: Node | float) -> Node:
        return self.apply("mul", a, b if isinstance(b, Node) else self.fixed(b))

    def add(self, a: Node, b: Node | float) -> Node:
        return self.apply("add", a, b if isinstance(b, Node) else self.fixed(b))

    def sum(self, terms: Iterable[Node]) -> Node:
        return reduce(self.add, terms, self.zero)

    def contract(self, table: np.ndarray, x: Node) -> Node:
        """Apply a table with the axes ``(new rows, rows, entities)``."""
        if x.rows == 1:
            return self.mul(self.fixed(table.sum(axis=1)), x)
        if x.operation == "contract" and len(table) == 1 and x.operands[0].value is not None:
            table, x = np.einsum("pq...,qn...->pn...", table, x.operands[0].value), x.operands[1]
        return self.node("contract", (self.array(table), x), len(table))

    def node(self, operation: str, operands: tuple[Node, ...], rows: int) -> Node:
        """An operation as it is given."""
        key = (operation, operands)
        if key not in self._known:
            # A stack has to keep its rows, even where they are equal.
            if operation != "stack" and all(operand.value is not None for operand in operands):
                result = OPERATIONS[operation](*(torch.from_numpy(x.value) for x in operands))
                self._known[key] = self.fixed(result[0].numpy())
            else:
                self._known[key] = self._new(operation, operands, rows)
        return self._known[key]

    def _new(
        self, operation: str, operands: tuple[Node, ...], rows: int, value: np.ndarray | None = None
    ) -> Node:
        self._count += 1
        return Node(self._count - 1, operation, operands, rows, value)

    def _simplify(self, operation: str, operands: tuple[Node, ...]) -> Node | None:
        match operation, operands:
            case "add", (a, b):
                if self.zero in operands:
                    return b if a is self.zero else a
                (p, x), (q, y) = self._scaled(a), self._scaled(b)
                if x is y and x.value is None:
                    return self.mul(self.add(p, q), x)
                if p.number and q.number and self.one not in (p, q):
                    # One product is left, and it can merge with the next fixed factor.
                    if (abs(p.number), x.index) < (abs(q.number), y.index):
                        p, x, q, y = q, y, p, x
                    return self.mul(p, self.add(x, self.mul(self.apply("div", q, p), y)))
            case "mul", (a, b):
                if self.zero in operands:
                    return self.zero
                if self.one in operands:
                    return b if a is self.one else a
                factor, x = self._scaled(b)
                if a.value is not None and x is not b:
                    return self.mul(self.mul(a, factor), x)
            case "div", (a, b) if a.value is None and b.value is not None:
                return self.mul(a, self.apply("div", self.one, b))
            case "pow", (a, b) if (power := b.number) is not None and a.value is None:
                if power in (0, 1):
                    return a if power else self.one
                if power > 3 and power.is_integer():  # torch is quick up to cubes only.
                    half = self.apply("pow", a, self.fixed(power // 2))
                    square = self.apply("pow", half, self.fixed(2))
                    return self.mul(square, a) if power % 2 else square
            case "where", (condition, true, false):
                if condition.number is not None or true is false:
                    return true if condition.number else false
        return None

    def _scaled(self, node: Node) -> tuple[Node, Node]:
        """A node as a fixed factor and the rest."""
        if node.operation == "mul" and node.operands[0].value is not None:
            return node.operands[0], node.operands[1]
        return self.one, node


def ancestry(
    roots: Iterable[Node], operands: Callable[[Node], Iterable[Node]] = lambda node: node.operands
) -> list[Node]:
    """The roots and all that they depend on, depth first, each node after its operands."""
    done: dict[Node, None] = {}
    stack = list(roots)[::-1]
    while stack:
        waiting = [operand for operand in operands(stack[-1]) if operand not in done]
        if waiting:
            stack.append(waiting[0])
        else:
            done[stack.pop()] = None
    return list(done)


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


def emit(inputs: list[Node], outputs: list[Node]) -> tuple[Program, dict[Node, int]]:
    """The program that computes some nodes from the inputs, and the register of each node in it.

    It goes depth first, so that a value is used while it is in the cache.
    """
    nodes = ancestry(outputs, lambda node: _instruction(node)[1])
    tables = {node: Table(node.value) for node in nodes if node.value is not None}
    steps = {node: _instruction(node) for node in nodes if node.operands}
    registers = {node: i for i, node in enumerate([*inputs, *tables, *steps])}
    program = Program(
        len(inputs),
        list(tables.values()),
        [operation for operation, _ in steps.values()],
        [tuple(registers[node] for node in operands) for _, operands in steps.values()],
    )
    return program, registers


def _instruction(node: Node) -> tuple[str, tuple[Node, ...]]:
    """A node's operation and operands, in the variant that torch runs fastest."""
    if node.operation == "add":
        for a, b in (node.operands, node.operands[::-1]):
            if b.operation == "mul":
                return "addcmul", (a, *b.operands)
    if node.operation == "pow" and (power := node.operands[1].number) is not None:
        if power in POWERS:
            return POWERS[power], node.operands[:1]
        if not power.is_integer():
            return "fractional pow", node.operands
    return node.operation, node.operands
