"""Any integral, by gathering each entity's dofs and scattering its local vector."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fxpils.discrete.integral import Chunk, Integral, slices
from fxpils.discrete.program import Registers

# Numbers in a typical intermediate value: a CPU thread's should stay in its cache, and an
# accelerator's should keep it busy.
_THREAD_CHUNK, _ACCELERATOR_CHUNK = 2**17, 2**22


@dataclass(eq=False)
class QuadratureTerm(Integral):
    """The registers of a derivative come in pairs: dofs, and the local vectors to add there.

    Attributes:
        entities: The number of cells or facets.
        rows: The mean number of rows in the program's values, which sets the size of a chunk.
    """

    entities: int
    rows: float

    def arranged(self, field: Tensor) -> Tensor:
        return field.contiguous()

    def entity_slices(self, samples: Tensor) -> list[slice]:
        numbers = _THREAD_CHUNK * torch.get_num_threads() if samples.is_cpu else _ACCELERATOR_CHUNK
        return slices(self.entities, max(1, int(numbers / max(1, len(samples) * self.rows))))

    def differentiate(
        self, inputs: Sequence[Tensor], sizes: dict[int, int], chunks: list[Chunk], keep: Registers
    ) -> dict[int, Tensor]:
        totals = {i: inputs[0].new_zeros(len(inputs[0]), size) for i, size in sizes.items()}
        targets = [totals[i] for i in sizes for _ in self.derivatives[i][::2]]
        runs = self.run(inputs, self.outputs(sizes), chunks, keep)
        for chunk, results in zip(chunks, runs, strict=True):
            for total, dofs, local in zip(targets, results[::2], results[1::2], strict=True):
                _scatter(total[chunk.samples], dofs, local, chunk.entities)
        return totals


def _scatter(total: Tensor, dofs: Tensor, local: Tensor, entities: slice) -> None:
    local = local.expand(len(total), dofs.shape[1], entities.stop - entities.start)
    if dofs.shape[2] == 1:  # All entities share these dofs: a pairwise sum keeps more digits.
        local = local.sum(2)
    total.scatter_add_(1, dofs.flatten(1).expand(len(total), -1), local.flatten(1))
