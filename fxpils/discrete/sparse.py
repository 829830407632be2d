"""Integrals of low order, whose gathers, tables and geometry fit into sparse matrices."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fxpils.discrete.integral import Chunk, Integral
from fxpils.discrete.linear import as_columns
from fxpils.discrete.program import PointMap, Registers


@dataclass(eq=False)
class SparseTerm(Integral):
    """The program goes from whole fields to whole derivatives; one that is zero has no register.

    Attributes:
        maps: Its last inputs, which lead to the quadrature points and back.
    """

    maps: list[PointMap]

    def arranged(self, field: Tensor) -> Tensor:
        return as_columns(field).T

    def entity_slices(self, samples: Tensor) -> list[slice]:
        return [slice(None)]

    def differentiate(
        self, inputs: Sequence[Tensor], sizes: dict[int, int], chunks: list[Chunk], keep: Registers
    ) -> dict[int, Tensor]:
        # The forward pass has no test function.
        further = [*[None] * (len(self.names) + 1 - len(inputs)), *self.maps]
        runs = self.run(inputs, self.outputs(sizes), chunks, keep, further)
        positions = [i for i in sizes if self.derivatives[i]]
        return {
            i: torch.cat(pieces) if pieces[1:] else pieces[0]
            for i, pieces in zip(positions, zip(*runs, strict=True), strict=True)
        }
