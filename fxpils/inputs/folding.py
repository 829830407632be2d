"""The check for given inputs that fold a moving mesh."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from fxpils.core import batches
from fxpils.core.folds import Folds
from fxpils.core.residual import BatchedForm
from fxpils.core.restriction import mask_of, on_rows, renumbered
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.errors import InputError

NUMBERS_AT_ONCE = 2**21


class FoldCheck:
    """Tests every cell, or with ``in_range`` only those that such inputs can fold.

    Set-up has tested the ranges of numbers. A field within its limits can still have a shape that
    no draw had, which tells on the cells where it is read.
    """

    def __init__(self, signature: Signature, in_range: bool = False) -> None:
        self._signature, self._in_range = signature, in_range

    def require_none(self, inputs: Fields) -> None:
        if complaint := self.complaint(inputs):
            raise InputError(complaint)

    def complaint(self, inputs: Fields, when: str = "") -> str | None:
        if self._watched is None:
            return None
        motion, folds = self._watched

        @torch.no_grad()
        def search(fields: Fields) -> str | None:
            step = max(1, NUMBERS_AT_ONCE // len(motion.vector.values))
            folded = torch.cat([folds.folded(motion(c)) for c in batches.chunks(fields, step)])
            for sample in folded.nonzero()[:1, 0].tolist():
                return (
                    f"The inputs {list(fields)} of sample {sample}{when} fold cells of the mesh. "
                    "Give a smaller or smoother change of shape."
                )
            return None

        moving = {name: inputs[name] for name in motion.supports}
        return batches.inspect(search, moving) if moving and batches.batch_size(moving) else None

    @cached_property
    def _watched(self) -> tuple[BatchedForm, Folds] | None:
        mesh, motion = self._signature.mesh, self._signature.motion
        if motion is None:
            return None
        cells = mesh.cells[self._under_fields(motion)] if self._in_range else mesh.cells
        if not len(cells):
            return None
        nodes = mask_of(cells.ravel(), len(mesh.points))
        patch = replace(mesh, points=mesh.points[nodes], cells=renumbered(cells, nodes))
        return on_rows(motion, nodes.repeat(mesh.points.shape[1])), Folds(patch)

    def _under_fields(self, motion: BatchedForm) -> np.ndarray:
        view = self._signature.view
        found = np.zeros(len(view.mesh.cells), bool)
        for name in motion.supports:
            for part in view.inputs[name].parts:
                if nodes := part.nodes:
                    is_read = view.is_read[name][part.dofs].any(axis=1)
                    found |= bool(nodes.submesh) or is_read[nodes.cells].any(axis=1)
        return found
