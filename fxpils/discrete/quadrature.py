"""Integrals that are evaluated at quadrature points, for a whole batch at once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxpils.discrete.fields import Fields
from fxpils.discrete.program import Program, Registers

# Numbers in a typical intermediate value: a CPU thread's should stay in its cache, and an
# accelerator's should keep it busy.
_THREAD_CHUNK, _ACCELERATOR_CHUNK = 2**17, 2**22
BATCH_CHUNK = 32
# Numbers kept for the backward pass, which recomputes the rest.
_KEPT = 2**23


class _Chunk(NamedTuple):
    samples: slice
    entities: slice
    known: dict[int, Tensor]


@dataclass(eq=False)
class QuadratureTerm:
    """An integral I(fields, test function), held as the program for its partial derivatives.

    I is linear in the test function. Its derivative in that is the assembled vector, and its
    derivatives in the fields, with the incoming gradient as test function, are the backward pass.
    A functional is tested with a number.

    Attributes:
        names: The fields, which are the program's inputs; the test function follows them.
        program: Computes the local vectors of each entity.
        derivatives: For each input, pairs of registers: dofs, and the local vectors to add there.
        supports: For each field, the dofs that the integral can depend on.
        size: The number of test dofs.
        entities: The number of cells or facets.
        rows: The mean number of rows in the program's values, which sets the size of a chunk.
    """

    names: list[str]
    program: Program
    derivatives: list[list[tuple[int, int]]]
    supports: dict[str, np.ndarray]
    size: int
    entities: int
    rows: float

    def __call__(self, fields: Fields) -> Tensor:
        return _Integrate.apply(self, *(fields[name].contiguous() for name in self.names))

    def chunks(self, field: Tensor) -> list[_Chunk]:
        """The samples of a field and the entities, in pieces of a good size for its device."""
        numbers = _THREAD_CHUNK * torch.get_num_threads() if field.is_cpu else _ACCELERATOR_CHUNK
        chunks = []
        for samples in _slices(len(field), BATCH_CHUNK):
            length = max(1, int(numbers / ((samples.stop - samples.start) * self.rows)))
            chunks += [_Chunk(samples, part, {}) for part in _slices(self.entities, length)]
        return chunks

    def outputs(self, positions: Iterable[int]) -> Registers:
        """The registers that make up the derivatives in some of the inputs."""
        return tuple(
            register for i in positions for pair in self.derivatives[i] for register in pair
        )

    def differentiate(
        self,
        inputs: Sequence[Tensor],
        sizes: dict[int, int],
        chunks: list[_Chunk],
        keep: Registers = (),
    ) -> dict[int, Tensor]:
        """The derivatives in some of the inputs, given by their position and number of dofs.

        The registers ``keep`` are left in the chunks, for as many of them as there is room.
        """
        totals = {i: inputs[0].new_zeros(len(inputs[0]), size) for i, size in sizes.items()}
        targets = [totals[i] for i in sizes for _ in self.derivatives[i]]
        outputs, room = self.outputs(sizes), _KEPT
        for samples, entities, known in chunks:
            kept = keep if room > 0 else ()
            results = self.program.run(
                [x[samples] for x in inputs], outputs + kept, entities, known
            )
            for i, total in enumerate(targets):
                _scatter(total[samples], results[2 * i], results[2 * i + 1], entities)
            for register, value in zip(kept, results[len(outputs) :], strict=True):
                known[register] = value
                room -= value.numel()
        return totals


def _slices(count: int, length: int) -> list[slice]:
    return [slice(start, min(start + length, count)) for start in range(0, count, length)]


def _scatter(total: Tensor, dofs: Tensor, local: Tensor, entities: slice) -> None:
    local = local.expand(len(total), dofs.shape[1], entities.stop - entities.start)
    if dofs.shape[2] == 1:  # All entities share these dofs: a pairwise sum keeps more digits.
        local = local.sum(2)
    total.scatter_add_(1, dofs.flatten(1).expand(len(total), -1), local.flatten(1))


class _Integrate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: QuadratureTerm, *fields: Tensor) -> Tensor:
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
        gradients = term.differentiate([*fields, gradient.contiguous()], ctx.sizes, chunks)
        return None, *(gradients.get(i) for i in range(len(fields)))
