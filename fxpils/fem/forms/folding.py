"""From an expanded integrand to a ``SparseTerm``, where its matrices are small enough."""

import numpy as np
import scipy.sparse as sp

from fxpils.discrete.linear import SparseMap
from fxpils.discrete.sparse import SparseTerm
from fxpils.fem.forms.adjoint import Adjoint
from fxpils.fem.forms.emission import emit
from fxpils.fem.forms.graph import Graph, Node, ancestry
from fxpils.fem.forms.integration import Integrator

# Those for which autograd's derivative is UFL's, and which are quick with the batch innermost.
_SMOOTH = ("constant", "contract", "add", "mul", "pow", "div", "sqrt", "exp", "log")

# Past this, the matrices and the values at all points at once cost more memory than they are worth.
_MOST_ENTRIES = 2**23


def sparse_term(
    graph: Graph,
    root: Node,
    weights: np.ndarray,
    names: list[str],
    sizes: list[int],
    entities: int,
    budget: float,
) -> SparseTerm | None:
    """The integral of ``root``, if it is a smooth function of linear functions of the fields.

    There is none if that takes more than ``budget`` matrix entries for each entity, or if the mesh
    is large and the fields are needed at several points of each.
    """
    test, integrator = graph.inputs[-1], Integrator(graph, weights)
    gathers = _linear_nodes([root])
    products = []  # A test function, its fixed factor, and the rest.
    for node, factor in Adjoint(graph, gathers).gradient(root).items():
        if _input(gathers[node]) is not test:
            continue
        if node.rows == 1:
            scale, rest = _factorize(graph, integrator.integral(factor))
        else:
            scale, rest = _factorize(graph, factor)
            scale = graph.mul(scale, graph.fixed(weights[:, None]))
        products.append((graph.mul(scale, node), node.rows, rest))

    rests = [rest for _, _, rest in products]
    gathers = _linear_nodes([*rests, *(node for node, _, _ in products)])
    nodes = ancestry(rests, lambda node: () if node in gathers else node.operands)
    linear = [node for node in nodes if node in gathers]
    entries = sum(
        rows * gather.rows
        for node, rows in [*((x, x.rows) for x in linear), *(p[:2] for p in products)]
        for gather in gathers[node]
    )
    pointwise = [node for node in nodes if node not in gathers]
    simple = all(x.operation in _SMOOTH and not _has_entities(x) for x in pointwise)
    if entries > budget or not simple or any(x.value is not None for x in rests) or not rests:
        return None
    if entries * entities > _MOST_ENTRIES and any(node.rows > 1 for node in linear):
        return None

    def matrix(node: Node, rows: int) -> sp.csr_array:
        shape = (rows * entities, sizes[_input(gathers[node]).index])
        row = np.arange(shape[0]).reshape(rows, 1, entities)
        total = sp.csr_array(shape)
        for gather, table in _tables(node).items():
            column = np.asarray(gather.operands[1].value)
            data, i, j = map(np.ravel, np.broadcast_arrays(table, row, column))
            total += sp.csr_array((data, (i, j)), shape)
        return total

    program, registers = emit(linear, rests, fuse=False)
    return SparseTerm(
        [(names[_input(gathers[x]).index], SparseMap(matrix(x, x.rows))) for x in linear],
        program,
        [(registers[rest], SparseMap(matrix(x, rows))) for x, rows, rest in products],
        entities,
    )


def _has_entities(node: Node) -> bool:
    """Whether it is a table with values for each entity, which are slow to spread over a batch."""
    return node.value is not None and node.value.shape[2] > 1


def _factorize(graph: Graph, node: Node) -> tuple[Node, Node]:
    """A product as all of its fixed factors, and the rest."""
    if node.value is not None:
        return node, graph.one
    if node.operation != "mul":
        return graph.one, node
    (p, x), (q, y) = (_factorize(graph, operand) for operand in node.operands)
    return graph.mul(p, q), graph.mul(x, y)


def _linear_nodes(roots: list[Node]) -> dict[Node, set[Node]]:
    """The nodes that are linear in a single input, each with the gathers that it reads."""
    gathers: dict[Node, set[Node]] = {}
    for node in ancestry(roots):
        match node.operation, node.operands:
            case "gather", _:
                gathers[node] = {node}
            case "mul" | "contract", (a, b) if a.value is not None and b in gathers:
                gathers[node] = gathers[b]
            case "add", (a, b) if a in gathers and b in gathers:
                if _input(gathers[a]) is _input(gathers[b]):
                    gathers[node] = gathers[a] | gathers[b]
    return gathers


def _input(gathers: set[Node]) -> Node:
    return next(iter(gathers)).operands[0]


def _tables(node: Node) -> dict[Node, np.ndarray]:
    """A linear node as a ``(rows, dofs, entities)`` table for each of its gathers."""
    if node.operation == "gather":
        return {node: np.eye(node.rows)[..., None]}
    a, b = node.operands
    if a.value is None:
        first, second = _tables(a), _tables(b)
        return first | {x: table + first.get(x, 0) for x, table in second.items()}
    if node.operation == "mul":
        return {x: a.value.swapaxes(0, 1) * table for x, table in _tables(b).items()}
    return {x: np.einsum("pq...,qn...->pn...", a.value, table) for x, table in _tables(b).items()}
