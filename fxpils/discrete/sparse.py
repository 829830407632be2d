"""Integrals of low order, whose gathers, tables and geometry fit into sparse matrices."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fxpils.discrete.fields import Fields
from fxpils.discrete.linear import SparseMap
from fxpils.discrete.program import Program
from fxpils.discrete.quadrature import BATCH_CHUNK


@dataclass(eq=False)
class SparseTerm:
    """Sparse matrices from fields to quadrature points, a program there, and matrices back.

    Attributes:
        inputs: For each input of the program, a field and the map from it to the points.
        program: Smooth elementwise operations, and sums over the points.
        outputs: Registers, each with the map whose transpose takes it to the test dofs.
        entities: The number of cells or facets.
    """

    inputs: list[tuple[str, SparseMap]]
    program: Program
    outputs: list[tuple[int, SparseMap]]
    entities: int

    def __call__(self, fields: Fields) -> Tensor:
        used = [fields[name] for name in dict(self.inputs)]
        if len(used[0]) <= BATCH_CHUNK:
            return self._evaluate(*used)
        # Only one chunk's values at the points exist at a time, in the backward pass too.
        chunks = zip(*(x.split(BATCH_CHUNK) for x in used), strict=True)
        if not any(x.requires_grad for x in used):  # The first checkpoint imports for a second.
            return torch.cat([self._evaluate(*x) for x in chunks])
        return torch.cat([checkpoint(self._evaluate, *x, use_reentrant=False) for x in chunks])

    def _evaluate(self, *used: Tensor) -> Tensor:
        fields = dict(zip(dict(self.inputs), used, strict=True))
        inputs = [
            to_points(fields[name]).unflatten(1, (self._rows(to_points), self.entities))
            for name, to_points in self.inputs
        ]
        values = self.program.run(inputs, tuple(i for i, _ in self.outputs), slice(None), {})
        terms = []
        for x, (_, test) in zip(values, self.outputs, strict=True):
            terms.append(test(x.expand(-1, self._rows(test), -1).flatten(1), transpose=True))
        return sum(terms[1:], terms[0])

    def _rows(self, to_points: SparseMap) -> int:
        return to_points.matrix.shape[0] // self.entities

    @property
    def supports(self) -> dict[str, np.ndarray]:
        return {
            name: np.concatenate([x.matrix.nonzero()[1] for key, x in self.inputs if key == name])
            for name in dict(self.inputs)
        }
