"""From an integrand and its quadrature points to a term of a ``BatchedForm``."""

from collections import defaultdict

import numpy as np
import ufl

from fxpils.discrete.fields import union
from fxpils.discrete.integral import Integral
from fxpils.discrete.quadrature import QuadratureTerm
from fxpils.fem.forms.adjoint import Adjoint
from fxpils.fem.forms.emission import emit
from fxpils.fem.forms.folding import sparse_term
from fxpils.fem.forms.graph import Node, ancestry
from fxpils.fem.forms.integrand import Atom, Expansion
from fxpils.fem.forms.integration import Integrator
from fxpils.fem.forms.points import Side
from fxpils.fem.spaces import Coefficient, values_of

_ENTRIES_PER_ROW = 1.5
"""How many sparse matrix entries take as long as one row of a program's values, at batch 8."""

_GATHER_COST = 4
"""How many rows of arithmetic take as long as a gathered one."""


def quadrature_term(
    integrand: ufl.core.expr.Expr,
    varying: dict[str, Coefficient],
    sides: list[Side],
    weights: np.ndarray,
    size: int,
) -> Integral:
    """The weighted sum of a lowered integrand over the points, as a vector of ``size`` dofs."""
    terminals = set(ufl.corealg.traversal.traverse_unique_terminals(integrand))
    # One field at least is needed, to tell the batch size.
    names = [name for name in varying if varying[name] in terminals] or list(varying)[:1]
    expansion = Expansion([varying[name] for name in names], sides)
    graph, atoms = expansion.graph, expansion.atoms
    root = expansion.expand(integrand)
    is_functional = not any(isinstance(terminal, ufl.Argument) for terminal in terminals)
    if is_functional:
        root = graph.mul(root, expansion.number(len(names), 0))

    groups = defaultdict(list)
    for node, factor in Adjoint(graph, atoms).gradient(root).items():
        atom = atoms[node]
        groups[atom.input, graph.array(atom.dofs[None])].append((atom.table, factor))
    integrator = Integrator(graph, weights)
    outputs = [(i, dofs, integrator.local_vector(pairs)) for (i, dofs), pairs in groups.items()]

    forward = ancestry(local for i, _, local in outputs if i == len(names))
    work = sum(
        _rows(node) * (_GATHER_COST if node.operation == "gather" else 1)
        for node in forward
        if node.value is None
    )
    sizes = [*(values_of(varying[name]).size for name in names), size]
    entities = len(sides[0].cells)
    # A functional would lose digits in the one long row of its matrix.
    budget = 0 if is_functional else _ENTRIES_PER_ROW * work
    if sparse := sparse_term(graph, root, weights, names, sizes, entities, budget):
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
        size=size,
        entities=entities,
        rows=float(np.mean([_rows(node) for node in registers if node.value is None])),
    )


def _support(atoms: list[Atom]) -> np.ndarray:
    return union(x.dofs[np.broadcast_to(x.table.any(axis=0), x.dofs.shape)] for x in atoms)


def _rows(node: Node) -> int:
    """How many numbers computing a node takes for each sample and entity."""
    table = node.operands[0].value if node.operation == "contract" else None
    return table[..., 0].size if table is not None and table.shape[2] > 1 else node.rows
