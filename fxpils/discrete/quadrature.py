"""Integrals that are evaluated at quadrature points, for a whole batch at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxpils.discrete.fields import Fields
from fxpils.discrete.program import Program

# Numbers in a typical intermediate value: a CPU thread's should stay in its cache, and an
# accelerator's should keep it busy.
_THREAD_CHUNK, _ACCELERATOR_CHUNK = 2**16, 2**22
_BATCH_CHUNK = 32


@dataclass(eq=False)
class QuadratureTerm:
    """An integral I(fields, test function), held as the program for its partial derivatives.

    I is linear in the test function. Its derivative in that is the assembled vector, and its
    derivatives in the fields, with the incoming gradient as test function, are the backward pass.
    So nothing is kept between the two passes but the fields. A functional is tested with a number.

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

    def differentiate(self, inputs: Sequence[Tensor], sizes: dict[int, int]) -> dict[int, Tensor]:
        """The derivatives in some of the inputs, given by their position and number of dofs."""
        batch = len(inputs[0])
        if batch > _BATCH_CHUNK:
            chunks = zip(*(x.split(_BATCH_CHUNK) for x in inputs), strict=True)
            parts = [self.differentiate(chunk, sizes) for chunk in chunks]
            return {i: torch.cat([part[i] for part in parts]) for i in sizes}

        totals = {i: inputs[0].new_zeros(batch, size) for i, size in sizes.items()}
        targets = [totals[i] for i in sizes for _ in self.derivatives[i]]
        outputs = tuple(
            register for i in sizes for pair in self.derivatives[i] for register in pair
        )
        on_cpu = inputs[0].is_cpu
        numbers = _THREAD_CHUNK * torch.get_num_threads() if on_cpu else _ACCELERATOR_CHUNK
        step = max(1, int(numbers / (max(batch, 1) * self.rows)))
        for start in range(0, self.entities, step):
            count = min(step, self.entities - start)
            results = self.program.run(inputs, outputs, slice(start, start + count))
            for total, dofs, local in zip(targets, results[::2], results[1::2], strict=True):
                local = local.expand(batch, dofs.shape[1], count)
                if dofs.shape[2] == 1:  # Shared dofs: a pairwise sum keeps more digits.
                    local = local.sum(2)
                total.scatter_add_(1, dofs.flatten(1).expand(batch, -1), local.flatten(1))
        return totals


class _Integrate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: QuadratureTerm, *fields: Tensor) -> Tensor:
        ctx.term = term
        ctx.save_for_backward(*fields)
        test = len(fields)
        return term.differentiate(fields, {test: term.size})[test]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        fields = ctx.saved_tensors
        sizes = {i: x.shape[1] for i, x in enumerate(fields) if ctx.needs_input_grad[i + 1]}
        gradients = ctx.term.differentiate([*fields, gradient.contiguous()], sizes)
        return None, *(gradients.get(i) for i in range(len(fields)))
