"""Straight-line programs of tensor operations, stored as plain data.

Values have the axes ``(batch, rows, entities)``, any of which may have length one and broadcast.
Rows are quadrature points or local dofs. Entities come last so that every kernel has a long,
contiguous inner loop, however small the batch.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxpils.core.maps import SparseMap, Table


@dataclass(eq=False)
class PointMap:
    """A sparse matrix from a field's dofs to values on all rows and entities."""

    map: SparseMap
    entities: int

    @property
    def rows(self) -> int:
        return self.map.matrix.shape[0] // self.entities

    def evaluate(self, field: Tensor) -> Tensor:
        return self.map(field).unflatten(1, (self.rows, self.entities))

    def assemble(self, values: Tensor) -> Tensor:
        """The transpose of ``evaluate``."""
        return self.map(values.expand(-1, self.rows, -1).flatten(1), transpose=True)


def _gather(field: Tensor, dofs: Tensor) -> Tensor:
    return (
        field[:, None].expand(-1, dofs.shape[1], -1).gather(2, dofs.expand(field.shape[0], -1, -1))
    )


def _contract(table: Tensor, x: Tensor) -> Tensor:
    """Apply a table with the axes ``(new rows, rows, entities)``."""
    if table.shape[2] > 1:
        return (table * x[:, None]).sum(2)
    if x.stride(0) == 1:  # Sparse products leave the batch innermost; keep it there.
        return torch.tensordot(table[..., 0], x.permute(1, 2, 0), 1).permute(2, 0, 1)
    return torch.bmm(table.permute(2, 0, 1).expand(x.shape[0], -1, -1), x)


def _fractional_power(x: Tensor, exponent: Tensor) -> Tensor:
    if torch.is_grad_enabled():  # The logarithm has no derivative at zero.
        return x**exponent
    return x.log2().mul_(exponent).exp2_()  # Faster than torch.pow on CPUs.


_ELEMENTWISE = (
    "add mul div pow addcmul abs sign sqrt log erf minimum maximum cos sin tan cosh sinh tanh "
    "acos asin atan atan2 eq ne lt le gt ge logical_and logical_or logical_not"
)


POWERS: dict[float, str] = {p: f"pow {p}" for p in (-2, -1, -0.5, 0.5, 2, 3)}
"""The exponents for which torch has kernels of their own, and the names of those operations."""


OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _ELEMENTWISE.split()},
    **{name: partial(torch.pow, exponent=power) for power, name in POWERS.items()},
    "exp": lambda x: torch.exp2(x * math.log2(math.e)),  # Faster than torch.exp on CPUs.
    "fractional pow": _fractional_power,
    "where": lambda condition, true, false: torch.where(condition.bool(), true, false),
    "stack": lambda *rows: torch.cat(torch.broadcast_tensors(*rows), dim=1),
    "gather": _gather,
    "contract": _contract,
    "evaluate": PointMap.evaluate,
    "assemble": PointMap.assemble,
}
"""All that a program can do."""


Registers = tuple[int, ...]


_IN_PLACE = ("add", "mul", "div", "addcmul")


class _Step(NamedTuple):
    """``finished`` are the operands that are free afterwards, and ``spare`` may be overwritten."""

    register: int
    operation: Callable[..., Tensor]
    operands: Registers
    finished: list[int]
    spare: list[int]


_Plan = tuple[list[int], list[_Step]]
"""The constants to load, and the steps to take."""


@dataclass(eq=False)
class Program:
    """Registers are numbered through the inputs, the constants, and one result per operation."""

    inputs: int
    constants: list[Table]
    operations: list[str]
    operands: list[Registers]

    def __post_init__(self) -> None:
        self._plans: dict[tuple[Registers, Registers], _Plan] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plans": {}}  # They hold functions that cannot be pickled.

    def run(
        self,
        inputs: Sequence[Any],
        outputs: Registers,
        entities: slice,
        known: dict[int, Tensor],
    ) -> list[Tensor]:
        """The ``outputs`` on some entities, computing only what is needed and not ``known``."""
        constants, steps = self._plan(outputs, tuple(known))
        registers = dict(enumerate(inputs)) | known
        for register in constants:
            values = self.constants[register - self.inputs].like(inputs[0])
            registers[register] = values[..., entities] if values.shape[2] > 1 else values
        with torch.autocast(inputs[0].device.type, enabled=False):
            for register, operation, operands, finished, spare in steps:
                given = [registers[i] for i in operands]
                out = _with_room([registers[i] for i in spare], given)
                registers[register] = (
                    operation(*given) if out is None else operation(*given, out=out)
                )
                for i in finished:
                    del registers[i]
        return [registers[i] for i in outputs]

    def shared(self, earlier: Registers, later: Registers) -> Registers:
        """The results on the way to ``earlier`` from which a run for ``later`` can start."""
        computed = tuple(step.register for step in self._plan(earlier, ())[1])
        read = {i for step in self._plan(later, computed)[1] for i in step.operands}
        return tuple(i for i in computed if i in read or i in later)

    def _plan(self, outputs: Registers, known: Registers) -> _Plan:
        if (outputs, known) not in self._plans:
            self._plans[outputs, known] = self._make_plan(outputs, known)
        return self._plans[outputs, known]

    def _make_plan(self, outputs: Registers, known: Registers) -> _Plan:
        first = self.inputs + len(self.constants)
        needed, given, steps = set(outputs), set(known), []
        for register, operands in reversed(list(enumerate(self.operands, first))):
            if register in needed and register not in given:
                name, finished = self.operations[register - first], list(set(operands) - needed)
                spare = [i for i in finished if name in _IN_PLACE and i >= first and i not in given]
                steps.append(_Step(register, OPERATIONS[name], operands, finished, spare))
                needed.update(operands)
        return [i for i in needed if self.inputs <= i < first], steps[::-1]


def _with_room(spare: list[Tensor], operands: list[Tensor]) -> Tensor | None:
    """A spare tensor that can take an elementwise result. It is still in the cache."""
    if not spare or torch.is_grad_enabled():
        return None
    shape = tuple(map(max, *(x.shape for x in operands), strict=False))
    return next((x for x in spare if x.shape == shape), None)
