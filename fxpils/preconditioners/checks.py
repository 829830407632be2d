"""Checks that a map is linear and that its transpose is true. Otherwise gradients are wrong."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from fxpils.errors import InputError

Map = Callable[[Tensor], Tensor]

# Loose enough for a map in single precision; the faults that occur are a percent or more.
TOLERANCE = 1e-5


def probes(count: int, size: int) -> Tensor:
    """The same random rows on every call."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(count, size, generator=generator, dtype=torch.float64)


class Inspector:
    """Tries approximate inverses of ``matrix`` on random residuals, in balanced units.

    The response to white noise consists of the smoothest modes, so on a fine mesh it hides a
    faulty smoother. Each test therefore runs on the residuals of white errors too.
    """

    def __init__(self, matrix: sp.csr_array, stiffness: np.ndarray) -> None:
        self._noise = probes(4, len(stiffness))
        # Each source of residuals is a matrix times a diagonal, which spares a copy of the matrix.
        self._sources = (
            (sp.eye_array(len(stiffness)), stiffness**0.5),
            (matrix, stiffness**-0.5),
        )

    def _responses(self, apply: Map, x: Tensor) -> list[Tensor]:
        """SᵀPS x for each source S. Its transpose is SᵀPᵀS."""
        responses = []
        for matrix, diagonal in self._sources:
            residuals = torch.from_numpy((x.numpy() * diagonal) @ matrix.T).contiguous()
            responses.append(
                torch.from_numpy(apply(residuals).numpy(force=True) @ matrix * diagonal)
            )
        return responses

    def agree(self, first: Map, second: Map) -> bool:
        x = self._noise[:1]
        pairs = zip(self._responses(first, x), self._responses(second, x), strict=True)
        return all((a - b).norm() <= TOLERANCE * a.norm() for a, b in pairs)

    def check_linear(self, apply: Map) -> None:
        x, y = self._noise[:2]
        # The tiny multiple exposes an absolute tolerance, which would zero small residuals.
        tiny = 2.0**-70
        for response in self._responses(apply, torch.stack([x, y, x - 2 * y, tiny * x])):
            px, py, combined, small = response
            if not (px.isfinite().all() and px.any()):
                raise InputError(
                    "The preconditioner returns zero, NaN or infinite values. Use "
                    "preconditioner='auto' or 'lu'."
                )
            defect = max((combined - px + 2 * py).norm(), (small / tiny - px).norm()) / px.norm()
            if not defect <= TOLERANCE:
                raise InputError(
                    f"The preconditioner is not linear (off by {defect:.1e}), so its gradients "
                    "would be wrong. Remove Krylov methods and tolerances from it: use "
                    "ksp_type=preonly, and Chebyshev or Richardson smoothers with a fixed number "
                    "of steps."
                )

    def is_transpose(self, apply: Map, transpose: Map) -> bool:
        """Whether ⟨Px, y⟩ = ⟨x, Pᵀy⟩. For white y such a product is about as large as ‖Px‖."""
        x = self._noise
        forward = self._responses(apply, x)
        backward = forward if transpose == apply else self._responses(transpose, x)
        return all(
            (px @ x.T - x @ tx.T).norm() <= TOLERANCE * px.norm()
            for px, tx in zip(forward, backward, strict=True)
        )

    def check_transpose(self, apply: Map, transpose: Map) -> None:
        if not self.is_transpose(apply, transpose):
            raise InputError(
                "The preconditioner's transpose fails the identity <Px, y> = <x, P'y>, so its "
                "gradients would be wrong. Use a symmetric or Jacobi smoother, or 'gamg' or 'lu'."
            )
