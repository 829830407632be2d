"""From a graph to a ``Program``."""

from functools import partial

from fxpils.discrete.linear import Table
from fxpils.discrete.program import POWERS, Program
from fxpils.fem.forms.graph import Node, ancestry


def emit(inputs: list[Node], outputs: list[Node], fuse: bool) -> tuple[Program, dict[Node, int]]:
    """The program that computes some nodes from others, and the register of each node in it.

    ``fuse`` merges products into sums. That saves a pass, but costs autograd two.
    """
    given = set(inputs)
    instruction = partial(_instruction, given=given, fuse=fuse)
    nodes = ancestry(outputs, lambda node: () if node in given else instruction(node)[1])
    tables = {node: Table(node.value) for node in nodes if node.value is not None}
    steps = {node: instruction(node) for node in nodes if node.operands and node not in given}
    registers = {node: i for i, node in enumerate([*inputs, *tables, *steps])}
    program = Program(
        len(inputs),
        list(tables.values()),
        [operation for operation, _ in steps.values()],
        [tuple(registers[node] for node in operands) for _, operands in steps.values()],
    )
    return program, registers


def _instruction(node: Node, given: set[Node], fuse: bool) -> tuple[str, tuple[Node, ...]]:
    """A node's operation and operands, in the variant that torch runs fastest."""
    if fuse and node.operation == "add":
        for a, b in (node.operands, node.operands[::-1]):
            if b.operation == "mul" and b not in given:
                return "addcmul", (a, *b.operands)
    if node.operation == "pow" and (name := POWERS.get(node.operands[1].number)):
        return name, node.operands[:1]
    return node.operation, node.operands
