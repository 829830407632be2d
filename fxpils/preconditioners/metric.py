"""The measure ½ (Pr)ᵀ B (Pr) of a residual, as plain data."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from fxpils.discrete.fields import Fields
from fxpils.discrete.linear import LinearMap, SparseMap
from fxpils.discrete.maps import Routed, Scaled
from fxpils.discrete.scales import Scale
from fxpils.discrete.signature import Signature
from fxpils.preconditioners.anchors import Anchors
from fxpils.preconditioners.replay import replay
from fxpils.preconditioners.rescaling import Rescaling


@dataclass(eq=False)
class Metric:
    """P and B.

    Attributes:
        preconditioners: None, one, or one for each anchor.
        error_norm: B, with the preconditioner as P. Without it the preconditioner is B.
        description: What was chosen, in words.
        contraction: The measured contraction of the preconditioner.
        anchors: What routes each sample to its preconditioner.
        rescaling: What adapts the preconditioner to each sample.
    """

    preconditioners: list[LinearMap]
    error_norm: LinearMap | None
    description: str
    contraction: float | None = None
    anchors: Anchors | None = None
    rescaling: Rescaling | None = None

    def __call__(self, residual: Tensor, inputs: Fields) -> Tensor:
        """The value for each sample, from the stacked residual."""
        inverse, norm = self.maps(inputs)
        error = inverse(residual) if inverse else residual
        return half_square(error, norm) if norm else error.square().sum(dim=1) / 2

    def maps(self, inputs: Fields) -> tuple[LinearMap | None, LinearMap | None]:
        """P and B for a batch; none stands for the identity."""
        if not self.preconditioners:
            return None, None
        adapted = self.preconditioners[0]
        if self.anchors:
            adapted = Routed(self.preconditioners, self.anchors.nearest(inputs))
        if self.rescaling:
            adapted = Scaled(adapted, self.rescaling.factors(inputs))
        return (adapted, self.error_norm) if self.error_norm else (None, adapted)

    def replayed(self, portable: bool = False) -> "Metric":
        """This metric with ``replay`` applied. A portable one is plain data."""
        return replace(self, preconditioners=[replay(p, portable) for p in self.preconditioners])


def solution_norm(signature: Signature, scales: dict[str, Scale], mass: bool = True) -> SparseMap:
    """The mean square of an error in the unknowns, with each part against its own scale."""
    total: Any = 0
    for part in signature.stacked_parts():
        matrix = part.mass if mass else sp.eye_array(len(part.dofs))
        weight = 1 / (matrix.sum() * np.square(scales[part.name].scale).sum())
        total = total + part.spread(weight * matrix, signature.size)
    return SparseMap(total)


def half_square(x: Tensor, norm: LinearMap) -> Tensor:
    """½ xᵀBx for each row and a symmetric B, whose one product serves the gradient too."""
    return _HalfSquare.apply(x, norm)


class _HalfSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: LinearMap) -> Tensor:
        ctx.norm, product = norm, norm(x)
        ctx.save_for_backward(x, product)
        return (x * product).sum(dim=1) / 2

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        x, product = ctx.saved_tensors
        return gradient[:, None] * (ctx.norm(x) if torch.is_grad_enabled() else product), None
