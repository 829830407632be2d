"""The measure ½ (Pr)ᵀ B (Pr) of a residual, as plain data."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, cast

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from fxpils.core.maps import LinearMap, Routed, Scaled, SparseMap, Table
from fxpils.core.problem import SCHUR_WEIGHT, BaseProblem
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.errors import InputError
from fxpils.inputs.scales import Scale, levels
from fxpils.solvers.adaptation import Anchors, Rescaling, Variation, find_anchors, fit_rescaling
from fxpils.solvers.cycles import replay
from fxpils.solvers.policy import LEAST_GAIN, WORST_WIDENING, Shares, _typical_systems
from fxpils.solvers.system import System

FLAT = 1e-12  # Of its squared scale. A part that stays this near rest has no size of its own.

Norm = Literal["auto", "sobolev", "mass", "euclidean", "dual"]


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

    def replayed(self, portable: bool = False) -> "Metric":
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
        unit = matrix.sum() * np.square(scales[part.name].scale).sum()
        if part.name in values and (usual := float(values[part.name].mean())) > FLAT * unit:
            unit = usual
        matrix = matrix / unit
        if part.name in slopes:
            slope = max(float(slopes[part.name].mean()), unit / diameter**2)
            matrix = matrix + signature.laplacians[part.name].matrix / slope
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

    def build(
        self, problem: BaseProblem, states: Fields, inputs: Fields, use_form: bool = True
    ) -> Metric:
        """The metric for a survey of inputs and their states.

        Without ``use_form``, it comes from the Jacobian even if the problem has a form P.
        """
        if self.preconditioner == "none":
            return Metric([], None, "none (plain least squares)")
        # These load PETSc.
        from fxpils.solvers.factorisation import IndividualMetric
        from fxpils.solvers.policy import build, can_factorise

        adaptable = not isinstance(self.preconditioner, LinearMap)
        names = [name for name in inputs if adaptable and name in problem.jacobian_reads]
        variation = Variation(problem, states, inputs, names)
        anchors = find_anchors(variation) if adaptable else None
        first = variation.systems[0] if problem.jacobian_reads else variation.typical
        built = []
        for system in _typical_systems(variation, anchors):
            system.surrogate = system.surrogate if use_form else None
            symmetric = first.row_factors is not None
            built.append(build(system, self.preconditioner, symmetric, self.schur_weight))
        inverses = [b.inverse for b in built if b.inverse]

        @cache
        def spread(rescaling: Rescaling | None) -> float:
            trial = Metric(inverses, None, "", anchors=anchors, rescaling=rescaling)
            return variation.spread(lambda sample: cast(LinearMap, trial.maps(sample)[1]))

        rescaling = (
            fit_rescaling(variation, problem.scales) if names and inverses and not anchors else None
        )
        if rescaling and spread(None) <= LEAST_GAIN * spread(rescaling):
            rescaling = None
        name = " or ".join(dict.fromkeys(b.name for b in built))
        name += f" at the nearest of {len(anchors)} typical inputs" if anchors else ""
        name += " rescaled for each sample" if rescaling else ""
        metric = self._in_norm(problem, built, name, first)
        metric.anchors, metric.rescaling = anchors, rescaling
        # An energy's gradient is exact however poor the preconditioner is.
        automatic = self.preconditioner == self.norm == "auto" and metric.error_norm
        if automatic and names and problem.is_linear and can_factorise(problem.signature):
            widened = spread(rescaling) / built[0].spread
            if widened > WORST_WIDENING:
                return IndividualMetric(variation.linearize, automatic, widened)
        return metric

    def _in_norm(self, problem: BaseProblem, built: list[Any], name: str, system: System) -> Metric:
        """The preconditioners as B in the dual norm, or as P in any other."""
        contraction, norm = max(b.contraction for b in built), self.norm
        inverses = [b.inverse for b in built if b.inverse]
        if norm in ("auto", "dual") and all(b.norm() for b in built):
            shares = Shares(system, built[0].norm(), problem.scales)
            # The dual norm needs one application, not two.
            if norm == "dual" or not (shares.neglects_a_part and len(inverses) == len(built)):
                maps = [shares.levelled(b.norm()) for b in built]
                metric = Metric(maps, None, f"{name}, in the dual norm", contraction)
                if norm == "auto" and all(b.rows is not None for b in built):
                    rows = built[0].rows * shares.factors**2
                    cycles = self.preconditioner != "auto" or all(b.is_good for b in built)
                    diagonal = None if cycles else Table(np.abs(rows) / system.stiffness)
                    metric.energy = Energy(Table(rows), diagonal)
                return metric
        if norm == "dual" or len(inverses) < len(built):
            reason = "is not symmetric positive definite" if norm == "dual" else "is no inverse"
            raise InputError(
                f"The {name} {reason} here, so it cannot serve in the {norm} norm. Use the "
                "automatic loss; a saddle point has an inverse with the preconditioner 'lu'."
            )
        norm = "sobolev" if norm == "auto" else norm
        states = problem.responses.states if norm == "sobolev" else None
        weights = solution_norm(problem.signature, problem.scales, norm != "euclidean", states)
        return Metric(inverses, weights, f"{name}, in the {norm} norm", contraction)
