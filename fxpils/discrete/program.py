"""Straight-line programs of tensor operations, stored as plain data.

Values have the axes ``(batch, rows, entities)``, any of which may have length one and broadcast.
Rows are quadrature points or local dofs. Entities come last so that every kernel has a long,
contiguous inner loop, however small the batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fxpils.discrete.linear import Table


def _gather(field: Tensor, dofs: Tensor) -> Tensor:
    return field.index_select(1, dofs.flatten()).view(len(field), *dofs.shape[1:])


def _contract(table: Tensor, x: Tensor) -> Tensor:
    """Apply a table with the axes ``(new rows, rows, entities)``."""
    if table.shape[2] == 1:
        return torch.bmm(table.permute(2, 0, 1).expand(len(x), -1, -1), x)
    return (table * x[:, None]).sum(2)


_ELEMENTWISE = (
    "add mul div pow addcmul abs sign sqrt exp log erf minimum maximum cos sin tan cosh sinh tanh "
    "acos asin atan atan2 eq ne lt le gt ge logical_and logical_or logical_not"
)

POWERS: dict[float | None, str] = {p: f"pow {p}" for p in (-2, -1, -0.5, 0.5, 2, 3)}
"""The exponents for which torch has kernels of their own, and the names of those operations."""

OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _ELEMENTWISE.split()},
    **{name: partial(torch.pow, exponent=power) for power, name in POWERS.items()},
    "where": lambda condition, true, false: torch.where(condition.bool(), true, false),
    "stack": lambda *rows: torch.cat(torch.broadcast_tensors(*rows), dim=1),
    "gather": _gather,
    "contract": _contract,
}
"""All that a program can do."""

_Step = tuple[int, Callable[..., Tensor], Sequence[int], list[int]]
"""The register to fill, the operation, its operands, and the registers that are then free."""


@dataclass(eq=False)
class Program:
    """Registers are numbered through the inputs, the constants, and one result per operation."""

    inputs: int
    constants: list[Table]
    operations: list[str]
    operands: list[tuple[int, ...]]

    def __post_init__(self) -> None:
        self._plans: dict[tuple[int, ...], tuple[list[int], list[_Step]]] = {}

    def run(
        self, inputs: Sequence[Tensor], outputs: tuple[int, ...], entities: slice
    ) -> list[Tensor]:
        """The registers ``outputs`` on some entities, computing only what those depend on."""
        if outputs not in self._plans:
            self._plans[outputs] = self._plan(outputs)
        constants, steps = self._plans[outputs]
        registers = dict(enumerate(inputs))
        for register in constants:
            values = self.constants[register - self.inputs].like(inputs[0])
            registers[register] = values[..., entities] if values.shape[2] > 1 else values
        for register, operation, operands, finished in steps:
            registers[register] = operation(*[registers[i] for i in operands])
            for i in finished:
                del registers[i]
        return [registers[i] for i in outputs]

    def _plan(self, outputs: tuple[int, ...]) -> tuple[list[int], list[_Step]]:
        first = self.inputs + len(self.constants)
        needed, steps = set(outputs), []
        for i, operands in reversed(list(enumerate(self.operands))):
            if first + i in needed:
                last_uses = list(set(operands) - needed)
                steps.append((first + i, OPERATIONS[self.operations[i]], operands, last_uses))
                needed.update(operands)
        return [i for i in needed if self.inputs <= i < first], steps[::-1]
