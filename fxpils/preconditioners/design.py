"""Builds a loss's P and B from the Jacobian at typical inputs and states."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, cast

import numpy as np

from fxpils.discrete.fields import Fields
from fxpils.discrete.linear import LinearMap, Table
from fxpils.discrete.problem import SCHUR_WEIGHT, BaseProblem
from fxpils.errors import InputError
from fxpils.preconditioners.anchors import Anchors, find_anchors
from fxpils.preconditioners.metric import Energy, Metric, solution_norm
from fxpils.preconditioners.rescaling import Rescaling, fit_rescaling
from fxpils.preconditioners.shares import Shares
from fxpils.preconditioners.system import System
from fxpils.preconditioners.variation import Variation

Norm = Literal["auto", "sobolev", "mass", "euclidean", "dual"]

# A rescaling has to narrow the samples' spectra by this factor. It does for smooth coefficients;
# across a jump it does harm, more so on finer meshes.
LEAST_GAIN = 1.3
# The factor by which samples may typically widen the spectrum that a preconditioner was made for.
WORST_WIDENING = 30.0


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
        from fxpils.preconditioners.choice import build, can_factorise
        from fxpils.preconditioners.individual import IndividualMetric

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


def _typical_systems(variation: Variation, anchors: Anchors | None) -> Iterator[System]:
    """For each anchor, the Jacobian of the samples that are nearest to it."""
    if anchors is None:
        yield variation.typical
        return
    distances = anchors.distances(variation.inputs)
    for route, column in enumerate(distances.T):
        # A mean over unlike states is stiffer than any of them, so the nearest stands alone.
        members = (
            1 if variation.problem.jacobian_reads_state else (distances.argmin(1) == route).sum()
        )
        yield variation.among(column.argsort()[: max(1, int(members))])
