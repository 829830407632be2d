"""From an integrand and its quadrature points to a term of a ``BatchedForm``."""

from collections import defaultdict

import numpy as np
import scipy.sparse as sp
import ufl
from ufl.algorithms import extract_type

from fxpils.core.maps import SparseMap
from fxpils.core.outputs import DISPLACEMENT
from fxpils.core.program import PointMap
from fxpils.core.residual import Integral, QuadratureTerm, SparseTerm
from fxpils.core.spaces import union
from fxpils.forms.adjoint import Adjoint, SummedAdjoint
from fxpils.forms.assembly import Variable, values_of
from fxpils.forms.graph import Graph, Integrator, Node, ancestry, emit
from fxpils.forms.integrand import Atom, Expansion
from fxpils.forms.points import Gather, Side

_ENTRIES_PER_ROW = 1.5
"""How many sparse matrix entries take as long as one row of a program's values, at batch 8."""

_GATHER_COST = 4
"""How many rows of arithmetic take as long as a gathered one."""

# Those that are quick with the batch innermost.
_SMOOTH = ("constant", "contract", "add", "mul", "pow", "div", "sqrt", "exp", "log")

# Past this, the matrices and the values at all points at once cost more memory than they are worth.
_MOST_ENTRIES = 2**23


def quadrature_term(
    integrand: ufl.core.expr.Expr,
    varying: dict[str, Variable],
    sides: list[Side],
    weights: np.ndarray,
    size: int,
) -> Integral:
    """The weighted sum of a lowered integrand over the points, as a vector of ``size`` dofs."""
    names = _names(integrand, varying)
    expansion = Expansion([varying[name] for name in names], sides)
    (root,) = expansion.expand(integrand)
    if is_functional := not extract_type(integrand, ufl.Argument):
        root = expansion.graph.mul(root, expansion.number(len(names), 0))
    sizes = [*(values_of(varying[name]).size for name in names), size]
    # A functional would lose digits in the one long row of its matrix.
    return _term(expansion, root, weights, names, sizes, len(sides[0].cells), not is_functional)


def pointwise_term(
    vector: ufl.core.expr.Expr,
    varying: dict[str, Variable],
    side: Side,
    rows: np.ndarray,
    shares: np.ndarray,
    size: int,
) -> Integral:
    """A lowered vector's values times ``shares``, added to ``rows`` of a vector of ``size``.

    Both arrays are ``(components, points, entities)``.
    """
    names, count = _names(vector, varying), rows.shape[1]
    expansion, table = (
        Expansion([varying[name] for name in names], [side]),
        np.eye(count)[..., None],
    )
    graph, gathers = expansion.graph, map(Gather, rows, shares, strict=True)
    root = graph.sum(
        graph.mul(value, expansion.atom(Atom(len(names), [gather], table)))
        for value, gather in zip(expansion.expand(vector), gathers, strict=True)
    )
    sizes = [*(values_of(varying[name]).size for name in names), size]
    return _term(expansion, root, np.ones(count), names, sizes, len(side.cells), True)


def _names(expression: ufl.core.expr.Expr, varying: dict[str, Variable]) -> list[str]:
    """The fields that it reads. One at least is needed, to tell the batch size."""
    terminals = set(ufl.corealg.traversal.traverse_unique_terminals(expression))
    has_geometry = any(isinstance(x, ufl.classes.GeometricQuantity) for x in terminals)
    read = [n for n in varying if (has_geometry if n == DISPLACEMENT else varying[n] in terminals)]
    return read or list(varying)[:1]


def _term(
    expansion: Expansion,
    root: Node,
    weights: np.ndarray,
    names: list[str],
    sizes: list[int],
    entities: int,
    may_be_sparse: bool,
) -> Integral:
    """The integral of ``root``, which is linear in the test function, in the faster of two ways."""
    graph, atoms = expansion.graph, expansion.atoms
    groups = defaultdict(list)
    for node, factor in Adjoint(graph, atoms).gradient(root).items():
        atom = atoms[node]
        gathers = tuple((graph.array(dofs[None]), graph.fixed(w)) for dofs, w in atom.gathers)
        groups[atom.input, gathers].append((atom.table, factor))
    integrator, outputs = Integrator(graph, weights), []
    for (i, gathers), pairs in groups.items():
        local = integrator.local_vector(pairs)
        outputs += [(i, dofs, graph.mul(w, local)) for dofs, w in gathers]

    forward = ancestry(local for i, _, local in outputs if i == len(names))
    work = sum(
        _rows(node) * (_GATHER_COST if node.operation == "gather" else 1)
        for node in forward
        if node.value is None
    )
    budget = _ENTRIES_PER_ROW * work * (may_be_sparse and DISPLACEMENT not in names)
    if budget and (sparse := sparse_term(graph, root, weights, names, sizes, entities, budget)):
        return sparse

    program, registers = emit(graph.inputs, [node for _, *nodes in outputs for node in nodes])
    used = [atoms[node] for node in ancestry([root]) if node in atoms]
    return QuadratureTerm(
        names,
        program,
        derivatives=[
            tuple(registers[node] for j, *pair in outputs if j == i for node in pair)
            for i in range(len(graph.inputs))
        ],
        supports={
            name: _support([atom for atom in used if atom.input == i])
            for i, name in enumerate(names)
        },
        size=sizes[-1],
        entities=entities,
        rows=float(np.mean([_rows(node) for node in registers if node.value is None])),
    )


def _support(atoms: list[Atom]) -> np.ndarray:
    def read(atom: Atom, dofs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        dofs, used = np.broadcast_arrays(dofs, atom.table.any(axis=0) & (weights != 0))
        return dofs[used]

    return union(read(atom, *gather) for atom in atoms for gather in atom.gathers)


def _rows(node: Node) -> int:
    """How many numbers computing a node takes for each sample and entity."""
    table = node.operands[0].value if node.operation == "contract" else None
    return table[..., 0].size if table is not None and table.shape[2] > 1 else node.rows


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
    products = []  # A test function with its fixed factor, and the rest.
    for node, factor in Adjoint(graph, gathers).gradient(root).items():
        if _input(gathers[node]) is not test:
            continue
        if node.rows == 1:
            scale, rest = _factorize(graph, integrator.integral(factor))
        else:
            scale, rest = _factorize(graph, factor)
            scale = graph.mul(scale, graph.fixed(weights[:, None]))
        weighted = graph.mul(scale, node)
        if rest.rows < weighted.rows:
            weighted = graph.contract(np.ones((1, weighted.rows, 1)), weighted)
        products.append((weighted, rest))

    rests = [rest for _, rest in products]
    gathers = _linear_nodes([*rests, *(node for node, _ in products)])
    nodes = ancestry(rests, lambda node: () if node in gathers else node.operands)
    linear = [node for node in nodes if node in gathers]
    mapped = [*linear, *(node for node, _ in products)]
    entries = sum(node.rows * gather.rows for node in mapped for gather in gathers[node])
    pointwise = [node for node in nodes if node not in gathers]
    simple = all(x.operation in _SMOOTH and not _has_entities(x) for x in pointwise)
    if entries > budget or not simple or any(x.value is not None for x in rests) or not rests:
        return None
    if entries * entities > _MOST_ENTRIES and any(node.rows > 1 for node in linear):
        return None

    def point_map(node: Node) -> PointMap:
        return PointMap(_matrix(node, entities, sizes[_input(gathers[node]).index]), entities)

    values = {x: (_input(gathers[x]).index, point_map(x)) for x in linear}
    tests = [(point_map(x), rest) for x, rest in products]
    return _differentiated(names, sizes[-1], values, pointwise, tests)


def _differentiated(
    names: list[str],
    size: int,
    values: dict[Node, tuple[int, PointMap]],
    pointwise: list[Node],
    tests: list[tuple[PointMap, Node]],
) -> SparseTerm:
    """The term with a graph of its own, in which the maps stand for the linear nodes.

    Args:
        names: The fields.
        size: The number of test dofs.
        values: For each linear node, the position of its field and the map from there.
        pointwise: The nodes that follow from those, each after its operands.
        tests: The maps from the test function, each with the node that it multiplies.
    """
    maps = [m for _, m in values.values()] + [m for m, _ in tests]
    graph = Graph(len(names) + 1 + len(maps))
    inputs = dict(zip(maps, graph.inputs[len(names) + 1 :], strict=True))

    def evaluated(position: int, to_points: PointMap) -> Node:
        return graph.node("evaluate", (inputs[to_points], graph.inputs[position]), to_points.rows)

    def assembled(pairs: list[tuple[PointMap, Node]]) -> list[Node]:
        vectors = [graph.node("assemble", (inputs[m], node), 1) for m, node in pairs]
        return [graph.sum(vectors)] if vectors else []

    leaves = {evaluated(*source): source for source in values.values()}
    copies = dict(zip(values, leaves, strict=True))
    for node in pointwise:
        if node.value is None:
            operands = tuple(copies[operand] for operand in node.operands)
            copies[node] = graph.node(node.operation, operands, node.rows)
        else:
            copies[node] = graph.array(node.value)

    seeds = [(copies[rest], evaluated(len(names), m)) for m, rest in tests]
    adjoints = SummedAdjoint(graph, leaves).sweep(seeds)
    derivatives = [
        assembled([(m, adjoints[x]) for x, (j, m) in leaves.items() if j == i and x in adjoints])
        for i in range(len(names))
    ]
    derivatives.append(assembled([(m, copies[rest]) for m, rest in tests]))
    program, registers = emit(graph.inputs, [node for nodes in derivatives for node in nodes])
    supports: dict[str, np.ndarray] = {}
    for i, m in values.values():
        columns = m.map.matrix.nonzero()[1]
        supports[names[i]] = union([supports.get(names[i], columns), columns])
    return SparseTerm(
        names,
        program,
        [tuple(registers[node] for node in nodes) for nodes in derivatives],
        supports,
        size,
        maps,
    )


def _matrix(node: Node, entities: int, dofs: int) -> SparseMap:
    """The map from the dofs of a linear node's input to its values."""
    shape = (node.rows * entities, dofs)
    row = np.arange(shape[0]).reshape(node.rows, 1, entities)
    total = sp.csr_array(shape)
    for gather, table in _tables(node).items():
        column = np.asarray(gather.operands[1].value)
        data, i, j = map(np.ravel, np.broadcast_arrays(table, row, column))
        total += sp.csr_array((data, (i, j)), shape)
    return SparseMap(total)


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
