"""Integrals that are evaluated at quadrature points, for a whole batch at once."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxpils.discrete.fields import Fields
from fxpils.discrete.linear import is_transformed
from fxpils.discrete.program import Program, Registers

_SAMPLES_AT_ONCE = 32
# Numbers kept for the backward pass, which recomputes the rest.
_KEPT = 2**23


class Chunk(NamedTuple):
    """A piece of the work, and the registers that the forward pass has left for it."""

    samples: slice
    entities: slice
    known: dict[int, Tensor]


@dataclass(eq=False)
class Integral(ABC):
    """An integral I(fields, test function), held as the program for its partial derivatives.

    I is linear in the test function. Its derivative in that is the assembled vector, and its
    derivatives in the fields, with the incoming gradient as test function, are the backward pass.
    A functional is tested with a number.

    Attributes:
        names: The fields, which are the program's first inputs; the test function follows them.
        program: Computes the derivatives.
        derivatives: For each of those inputs, the registers that make up the derivative in it.
        supports: For each field, the dofs that the integral can depend on.
        size: The number of test dofs.
    """

    names: list[str]
    program: Program
    derivatives: list[Registers]
    supports: dict[str, np.ndarray]
    size: int

    def __call__(self, fields: Fields) -> Tensor:
        given = [self.arranged(fields[name]) for name in self.names]
        if not any(map(is_transformed, given)):
            return _Integrate.apply(self, *given)
        # torch.func follows the program's own operations. Those that add in place need all
        # fields to be mapped over if one is, which a sum of none of their values brings about.
        with torch.enable_grad():
            zero, test = sum(x[:, :0].sum(dim=1, keepdim=True) for x in given), len(given)
            given = [x + zero for x in given]
            return self.differentiate(given, {test: self.size}, self.chunks(given[0]), ())[test]

    @abstractmethod
    def arranged(self, field: Tensor) -> Tensor:
        """A field with the layout in memory that the program is fastest on."""

    @abstractmethod
    def entity_slices(self, samples: Tensor) -> list[slice]:
        """The entities, in pieces of a good size for these samples and their device."""

    @abstractmethod
    def differentiate(
        self, inputs: Sequence[Tensor], sizes: dict[int, int], chunks: list[Chunk], keep: Registers
    ) -> dict[int, Tensor]:
        """The derivatives in some of the inputs, given by their position and number of dofs."""

    def chunks(self, field: Tensor) -> list[Chunk]:
        return [
            Chunk(samples, entities, {})
            for samples in slices(max(1, len(field)), _SAMPLES_AT_ONCE)
            for entities in self.entity_slices(field[samples])
        ]

    def outputs(self, positions: Iterable[int]) -> Registers:
        return tuple(register for i in positions for register in self.derivatives[i])

    def run(
        self,
        inputs: Sequence[Tensor],
        outputs: Registers,
        chunks: list[Chunk],
        keep: Registers,
        further: Sequence[Any] = (),
    ) -> Iterator[list[Tensor]]:
        """Each chunk's outputs. The registers ``keep`` stay in the chunks while there is room."""
        room = _KEPT
        for samples, entities, known in chunks:
            kept = keep if room > 0 else ()
            given = [*(self.arranged(x[samples]) for x in inputs), *further]
            results = self.program.run(given, outputs + kept, entities, known)
            for register, value in zip(kept, results[len(outputs) :], strict=True):
                known[register] = value
                room -= value.numel()
            yield results[: len(outputs)]


def slices(count: int, length: int) -> list[slice]:
    return [slice(start, min(start + length, count)) for start in range(0, count, length)]


class _Integrate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Integral, *fields: Tensor) -> Tensor:
        ctx.term, ctx.chunks = term, term.chunks(fields[0])
        ctx.sizes = {i: x.shape[1] for i, x in enumerate(fields) if ctx.needs_input_grad[i + 1]}
        ctx.save_for_backward(*fields)
        test = len(fields)
        keep = term.program.shared(term.outputs([test]), term.outputs(ctx.sizes))
        return term.differentiate(fields, {test: term.size}, ctx.chunks, keep)[test]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        term, fields = ctx.term, ctx.saved_tensors
        # Kept values have no history, which a second derivative would need.
        chunks = term.chunks(gradient) if torch.is_grad_enabled() else ctx.chunks
        gradients = term.differentiate([*fields, term.arranged(gradient)], ctx.sizes, chunks, ())
        return None, *(gradients.get(i) for i in range(len(fields)))
