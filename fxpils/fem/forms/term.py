"""From an integrand and its quadrature points to a ``QuadratureTerm``."""

from collections import defaultdict

import numpy as np
import ufl

from fxpils.discrete.linear import Table
from fxpils.discrete.program import POWERS, Program
from fxpils.discrete.quadrature import QuadratureTerm
from fxpils.fem.forms.adjoint import Adjoint
from fxpils.fem.forms.graph import Graph, Node, ancestry
from fxpils.fem.forms.integrand import Atom, Expansion
from fxpils.fem.forms.points import Side
from fxpils.fem.spaces import Coefficient


def quadrature_term(
    integrand: ufl.core.expr.Expr,
    varying: dict[str, Coefficient],
    sides: list[Side],
    weights: np.ndarray,
    size: int,
) -> QuadratureTerm:
    """The weighted sum of a lowered integrand over the points, as a vector of ``size`` dofs."""
    terminals = set(ufl.corealg.traversal.traverse_unique_terminals(integrand))
    # One field at least is needed, to tell the batch size.
    names = [name for name in varying if varying[name] in terminals] or list(varying)[:1]
    expansion = Expansion([varying[name] for name in names], sides)
    graph, atoms = expansion.graph, expansion.atoms
    root = expansion.expand(integrand)
    if not any(isinstance(terminal, ufl.Argument) for terminal in terminals):
        root = graph.mul(root, expansion.number(len(names), 0))

    groups = defaultdict(list)
    for node, factor in Adjoint(graph, atoms).gradient(root).items():
        atom = atoms[node]
        groups[atom.input, graph.array(atom.dofs[None])].append((atom.table, factor))
    integrator = _Integrator(graph, weights)
    outputs = [(i, dofs, integrator.local_vector(pairs)) for (i, dofs), pairs in groups.items()]
    program, registers = _program(graph, [node for _, *nodes in outputs for node in nodes])

    used = [atoms[node] for node in ancestry([root]) if node in atoms]
    return QuadratureTerm(
        names,
        program,
        derivatives=[
            [(registers[dofs], registers[local]) for j, dofs, local in outputs if j == i]
            for i in range(len(graph.inputs))
        ],
        supports={
            name: _support([atom for atom in used if atom.input == i])
            for i, name in enumerate(names)
        },
        size=size,
        entities=len(sides[0].cells),
        rows=float(np.mean([_rows(node) for node in registers if node.value is None])),
    )


class _Integrator:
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
                rows.append(self._integral(factor))
            else:
                terms.append(graph.contract(table * self._weights, factor))
        if rows:
            stack = graph.node("stack", tuple(rows), len(rows)) if rows[1:] else rows[0]
            terms.append(graph.contract(np.hstack(np.broadcast_arrays(*columns)), stack))
        return graph.sum(terms)

    def _integral(self, root: Node) -> Node:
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


def _program(graph: Graph, outputs: list[Node]) -> tuple[Program, dict[Node, int]]:
    """The program that computes some nodes, and the register of each node in it."""
    nodes = ancestry(outputs, lambda node: _instruction(node)[1])
    tables = {node: Table(node.value) for node in nodes if node.value is not None}
    steps = {node: _instruction(node) for node in nodes if node.operands}
    registers = {node: i for i, node in enumerate([*graph.inputs, *tables, *steps])}
    program = Program(
        len(graph.inputs),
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
    if node.operation == "pow" and (name := POWERS.get(node.operands[1].number)):
        return name, node.operands[:1]
    return node.operation, node.operands


def _support(atoms: list[Atom]) -> np.ndarray:
    dofs = [x.dofs[np.broadcast_to(x.table.any(axis=0), x.dofs.shape)] for x in atoms]
    return np.unique(np.concatenate([np.empty(0, np.int64), *dofs]))


def _rows(node: Node) -> int:
    """How many numbers computing a node takes for each sample and entity."""
    table = node.operands[0].value if node.operation == "contract" else None
    return table[..., 0].size if table is not None and table.shape[2] > 1 else node.rows
