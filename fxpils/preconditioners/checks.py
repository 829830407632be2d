"""Checks that a map is linear and that its transpose is true. Otherwise gradients are wrong."""

from collections.abc import Callable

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


def check_linear(apply: Map, size: int) -> None:
    x, y = probes(2, size)
    # The tiny multiple exposes an absolute tolerance, which would zero small residuals.
    tiny = 2.0**-70
    px, py, combined, small = apply(torch.stack([x, y, x - 2 * y, tiny * x]))
    if not (px.isfinite().all() and px.any()):
        raise InputError(
            "The preconditioner returns zero, NaN or infinite values. Use preconditioner='auto' "
            "or 'lu'."
        )
    defect = max((combined - px + 2 * py).norm(), (small / tiny - px).norm()) / px.norm()
    if not defect <= TOLERANCE:
        raise InputError(
            f"The preconditioner is not linear (off by {defect:.1e}), so its gradients would be "
            "wrong. Remove Krylov methods and tolerances from it: use ksp_type=preonly, and "
            "Chebyshev or Richardson smoothers with a fixed number of steps."
        )


def is_transpose(apply: Map, transpose: Map, size: int) -> bool:
    """Whether ⟨Px, y⟩ = ⟨x, Pᵀy⟩, relative to the size of such products."""
    x = probes(4, size)
    forward, backward = apply(x) @ x.T, x @ transpose(x).T
    # The diagonal agrees for any map that is claimed to be symmetric, and is by far the largest.
    mask = 1 - torch.eye(4, dtype=x.dtype)
    return bool((forward - backward).norm() <= TOLERANCE * (mask * forward).norm())


def check_transpose(apply: Map, transpose: Map, size: int) -> None:
    if not is_transpose(apply, transpose, size):
        raise InputError(
            "The preconditioner's transpose fails the identity <Px, y> = <x, P'y>, so its "
            "gradients would be wrong. Use a symmetric or Jacobi smoother, or 'gamg' or 'lu'."
        )
