"""The measure ½ (Pr)ᵀ B (Pr) of a residual, as plain data."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from fxpils.core.maps import LinearMap, Routed, Scaled, SparseMap, Table
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.inputs.scales import Scale, levels
from fxpils.solvers.adaptation import Anchors, Rescaling
from fxpils.solvers.cycles import replay

FLAT = 1e-12  # Of its squared scale. A part that stays this near rest has no size of its own.

Norm = Literal["auto", "sobolev", "mass", "euclidean", "dual"]

SCHUR_WEIGHT = 8.0


@dataclass(eq=False)
class Energy:
    """What a problem has whose Jacobian is symmetric and definite.

    Attributes:
        rows: The factors that make the residual the gradient of that energy.
        diagonal: Weights on the residual's squares that give a sample's size, if no cycle does.
    """

    rows: Table
    diagonal: Table | None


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
        energy: The problem's, if it has one and the norm is left to fxpils.
    """

    preconditioners: list[LinearMap]
    error_norm: LinearMap | None
    description: str
    contraction: float | None = None
    anchors: Anchors | None = None
    rescaling: Rescaling | None = None
    energy: Energy | None = None

    def __call__(self, residual: Tensor, inputs: Fields, factors: Tensor | None = None) -> Tensor:
        """The value for each sample, from the stacked residual; ``factors`` multiply Pr."""
        inverse, norm = self.maps(inputs)
        error = inverse(residual) if inverse else residual
        error = error if factors is None else error * factors
        return half_square(error, norm) if norm else error.square().sum(dim=1) / 2

    def maps(self, inputs: Fields) -> tuple[LinearMap | None, LinearMap | None]:
        """P and B for a batch; none stands for the identity."""
        if not self.preconditioners:
            return None, None
        adapted = self.preconditioners[0]
        if self.anchors:
            adapted = Routed(self.preconditioners, self.anchors.distances(inputs).argmin(dim=1))
        if self.rescaling:
            adapted = Scaled(adapted, self.rescaling.factors(inputs))
        return (adapted, self.error_norm) if self.error_norm else (None, adapted)

    def replayed(self, portable: bool = False) -> Metric:
        """This metric with ``replay`` applied. A portable one is plain data."""
        return replace(self, preconditioners=[replay(p, portable) for p in self.preconditioners])


def solution_norm(
    signature: Signature, scales: dict[str, Scale], mass: bool = True, states: Fields | None = None
) -> SparseMap:
    """The mean square of an error in the unknowns, with each part against its own scale.

    With ``states``, it is an H¹ norm, against the sizes of their values and of their gradients.
    """
    total: Any = 0
    values, slopes = {}, {}
    if states:
        rest = torch.from_numpy(levels(signature, scales, "rest"))
        values = signature.squared_norms(signature.unstack(signature.stack(states) - rest))
        slopes = signature.squared_gradients(states)
    diameter = np.ptp(signature.mesh.points, axis=0).max()
    for part in signature.stacked_parts():
        matrix = part.mass if mass else sp.eye_array(len(part.dofs))
        unit = (part.volume if mass else np.square(part.units).sum()) * np.square(
            scales[part.name].scale
        ).sum()
        if part.name in values and (usual := float(values[part.name].mean())) > FLAT * unit:
            unit = usual
        matrix = matrix / unit
        if part.name in slopes:
            slope = max(float(slopes[part.name].mean()), unit / diameter**2)
            matrix = matrix + signature.seminorms[part.name].matrix / slope
        total = total + part.spread(matrix, signature.size)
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


@dataclass(frozen=True)
class Design:
    """The choices that ``PreconditionedLoss`` documents."""

    preconditioner: Any
    norm: Norm = "auto"
    schur_weight: float = SCHUR_WEIGHT
