"""Builds a loss's P and B from the Jacobian at typical inputs and states."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, cast

import numpy as np
import torch

from fxpils.discrete import batches
from fxpils.discrete.fields import Fields
from fxpils.discrete.linear import LinearMap
from fxpils.discrete.problem import SCHUR_WEIGHT, BaseProblem, Stream
from fxpils.discrete.scales import Scale, Scaling
from fxpils.errors import InputError
from fxpils.preconditioners.anchors import Anchors, find_anchors
from fxpils.preconditioners.metric import Metric, solution_norm
from fxpils.preconditioners.rescaling import Rescaling, fit_rescaling
from fxpils.preconditioners.shares import Shares
from fxpils.preconditioners.system import System
from fxpils.preconditioners.variation import Variation

Norm = Literal["auto", "mass", "euclidean", "dual"]

AVERAGED_STATES = 6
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
        self, problem: BaseProblem, solution: Fields, inputs: Fields, use_form: bool = True
    ) -> Metric:
        """The metric for a survey of inputs, and states that are typical of them.

        Without ``use_form``, it comes from the Jacobian even if the problem has a form P.
        """
        if self.preconditioner == "none":
            return Metric([], None, "none (plain least squares)")
        # These load PETSc.
        from fxpils.preconditioners.choice import build, can_factorise
        from fxpils.preconditioners.individual import IndividualMetric

        def linearize(varied: Fields) -> System:
            return problem.linearize(batches.select(solution, [0]), varied)

        signature, scales = problem.signature, problem.scales
        adaptable = not isinstance(self.preconditioner, LinearMap)
        names = [name for name in inputs if adaptable and name in problem.jacobian_reads]
        variation = Variation(inputs, names, linearize)
        first = variation.systems[0] if names else linearize(batches.select(inputs, [0]))
        symmetric = first.row_factors is not None
        anchors = find_anchors(variation, signature, scales)
        built = []
        for system in _typical_systems(problem, solution, inputs, anchors):
            system.surrogate = system.surrogate if use_form else None
            built.append(build(system, self.preconditioner, symmetric, self.schur_weight))
        name = " or ".join(dict.fromkeys(b.name for b in built))
        norm, maps = self._norm_and_maps(built, name, first, scales)
        inverses = [b.inverse for b in built if b.inverse]

        @cache
        def spread(rescaling: Rescaling | None) -> float:
            trial = Metric(inverses, None, name, anchors=anchors, rescaling=rescaling)
            return variation.spread(lambda sample: cast(LinearMap, trial.maps(sample)[1]))

        rescaling = fit_rescaling(variation, scales) if names and inverses and not anchors else None
        if rescaling and spread(None) <= LEAST_GAIN * spread(rescaling):
            rescaling = None
        if anchors:
            name += f" at the nearest of {len(anchors)} typical inputs"
        if rescaling:
            name += " rescaled for each sample"
        weights = None if norm == "dual" else solution_norm(signature, scales, norm == "mass")
        contraction = max(b.contraction for b in built)
        name += f", in the {norm} norm"
        metric = Metric(maps, weights, name, contraction, anchors, rescaling)
        automatic = self.preconditioner == self.norm == "auto" and all(b.inverse for b in built)
        if automatic and names and problem.is_linear and can_factorise(signature):
            widened = spread(rescaling) / built[0].spread
            if widened > WORST_WIDENING:
                return IndividualMetric(linearize, solution_norm(signature, scales), widened)
        return metric

    def _norm_and_maps(
        self, built: list[Any], name: str, system: System, scales: dict[str, Scale]
    ) -> tuple[Norm, list[LinearMap]]:
        """The norm, and what each preconditioner contributes to it: B if it is dual, or else P."""
        norm = self.norm
        if norm == "auto":
            # The dual norm sees the error's gradient too, and needs one application, not two.
            dual = all(b.inverse is None or (not b.locks and b.norm()) for b in built)
            norm = "dual" if dual else "mass"
        maps = [m for b in built if (m := b.norm() if norm == "dual" else b.inverse)]
        if len(maps) < len(built):
            reason = "is not symmetric positive definite" if norm == "dual" else "is no inverse"
            raise InputError(
                f"The {name} {reason} here, so it cannot serve in the {norm} norm. Use the "
                "automatic loss; a saddle point has an inverse with the preconditioner 'lu'."
            )
        if norm != "dual":
            return norm, maps
        shares = Shares(system, maps[0], scales)
        if shares.neglects_a_part and self.norm == "auto" and all(b.inverse for b in built):
            return "mass", [b.inverse for b in built]
        return norm, [shares.levelled(m) for m in maps]


def _typical_systems(
    problem: BaseProblem, solution: Fields, inputs: Fields, anchors: Anchors | None
) -> Iterator[System]:
    """For each anchor, the Jacobian at its median input, averaged over some of its states."""
    everyone = torch.arange(batches.batch_size(inputs))
    routes = anchors.nearest(inputs) if anchors else torch.zeros_like(everyone)
    for route in range(len(anchors) if anchors else 1):
        members = everyone[routes == route] if route in routes else everyone
        count = 1 if problem.is_linear else AVERAGED_STATES
        states = members if batches.batch_size(solution) == len(everyone) else everyone
        yield problem.linearize(
            batches.select(solution, states[:count]),
            batches.median(batches.select(inputs, members)),
        )


def first_states(problem: Any) -> tuple[Fields, Fields]:
    """States of the solution's size, and a survey of inputs, for use before any training.

    The states are smooth waves in pairs of opposite sign, so that on average odd powers of the
    unknown vanish from the Jacobian and even ones have their usual size.
    """
    rng = Stream.FIRST_STATES.generator()
    solution = {}
    for name, layout in problem.signature.unknowns.items():
        waves = np.zeros((AVERAGED_STATES // 2, layout.size))
        for part in layout.parts:
            points, scale = part.nodes.points, problem.scales[part.name]
            unit = (points - points.min(axis=0)) / np.ptp(points, axis=0).max()
            shape = (len(waves), unit.shape[1], part.components)
            phase = rng.uniform(0, 2 * np.pi, (len(waves), 1, part.components))
            wave = np.sqrt(2) * scale.scale * np.sin(unit @ rng.normal(0, 3, shape) + phase)
            reach = np.minimum(scale.offset - scale.low, scale.high - scale.offset)
            waves[:, part.dofs] = np.clip(wave, -reach, reach) / scale.scale
        pairs = np.stack([waves, -waves], axis=1).reshape(-1, layout.size)
        solution[name] = Scaling(layout, problem.scales).restore(torch.from_numpy(pairs))
    return solution, problem.discrete.survey(rng)
