"""From a graph to a ``Program``."""

from fxpils.discrete.linear import Table
from fxpils.discrete.program import POWERS, Program
from fxpils.fem.forms.graph import Node, ancestry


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
