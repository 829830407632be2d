"""The default loss of a run."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fxpils.core import batches
from fxpils.core.maps import LinearMap, Table
from fxpils.core.spaces import Fields, dof_volumes
from fxpils.inputs.scales import levels
from fxpils.losses.preconditioned import PreconditionedLoss
from fxpils.solvers.metric import FLAT, half_square, solution_norm

SMALLEST = 0.1  # A quantile of the samples' sizes.
LARGEST = 4.0  # A multiple of the largest one's square.
NUDGE = 1e-4  # Of the way from a solution to rest: small enough for any form to be linear.


class RelativeLoss(PreconditionedLoss):
    """Each sample's preconditioned loss, over the square of its own solution's size.

    Where the problem has an energy, the gradient is that energy's, which is the residual itself.
    That needs no backward pass through the form, and does not square its nonlinearity. So the
    gradient is not the value's, and suits no line search.

    Where a prediction has no finite residual, as with an inverted cell under ``ln(J)``, it is
    drawn towards rest until it has one.
    """

    def _prepare(self) -> None:
        survey, signature = self._survey, self.problem.signature
        responses = survey.responses
        states, rest = signature.stack(responses.states), survey.rest()
        # A network's values at the Dirichlet dofs mean nothing.
        volumes = dof_volumes(signature.stacked_parts()) * signature.free
        self._rest = Table(rest.numpy())
        self._scales = Table(levels(signature, survey.scales, "scale"))
        weights = volumes[:, None] * signature.membership
        sizes = (((states - rest).numpy() / self._scales.values) ** 2) @ weights
        totals = weights.sum(axis=0).clip(min=1e-300)
        # A part that is zero throughout counts as of its usual size.
        usual = np.where(sizes.mean(axis=0) > FLAT * totals, sizes.mean(axis=0), np.inf)
        # A sample counts as no smaller than the smallest few, lest it drown the others.
        present = [column[column > 1e-10] for column in (sizes / usual).T]
        least = np.array([np.quantile(x, SMALLEST) if len(x) else 1.0 for x in present])
        self._weights, self._least = Table(weights / usual), Table(least)
        # Nor does it count as far larger than any, or a diverging one would look ordinary.
        self._most = Table(LARGEST * (sizes / usual + least).max(axis=0))
        self._owners = Table(signature.owners)
        nudged = signature.unstack(states.lerp(rest, NUDGE))
        change = self._residual(nudged, responses.inputs)
        change -= self._residual(responses.states, responses.inputs)
        # The calmest sample gives the unit: undoing a large rotation stretches a body a great deal.
        units = self.metric(change / NUDGE, responses.inputs).numpy()
        units /= (sizes / usual + least).mean(axis=1)
        self._unit = float(units.min(where=units > 1e-12 * np.nanmax(units), initial=np.inf))
        self._unit = self._unit if self._unit < np.inf else 1.0

    @property
    def description(self) -> str:
        if not (energy := self.metric.energy):
            return super().description
        weights = "the Jacobian's diagonal" if energy.diagonal else super().description
        return f"the energy's gradient, with each sample weighed by {weights}"

    def is_stale(self, predict: Callable[[Fields], Fields]) -> bool:
        """An energy's gradient is exact at any state."""
        return not self.metric.energy and super().is_stale(predict)

    def per_sample(self, solution: Fields, inputs: Fields) -> Tensor:
        solution, inputs = self.problem.checked(solution, inputs)
        signature, energy = self.problem.signature, self.metric.energy
        state = signature.stack(signature.gauge(solution))
        with torch.set_grad_enabled(torch.is_grad_enabled() and not energy):
            residual = self._residual(solution, inputs)
        if not residual.is_meta and not (finite := residual.sum(dim=1).isfinite()).all():
            return self._with_retreat(solution, inputs, finite)
        departure = (state.detach() - self._rest.like(state)) / self._scales.like(state)
        sizes = departure.square() @ self._weights.like(state) + self._least.like(state)
        sizes = sizes.minimum(self._most.like(state))
        if self.metric.error_norm:
            factors = sizes.rsqrt()[:, self._owners.like(state)]
            return self.metric(residual, inputs, factors) / self._unit
        if energy and energy.diagonal:
            value = (residual * energy.diagonal.like(state) * residual).sum(dim=1) / 2
        else:
            value = self.metric(residual, inputs)
        if energy:
            value = value + (residual * energy.rows.like(state) * (state - state.detach())).sum(1)
        return value / self._unit / sizes.mean(dim=1)

    @cached_property
    def _smoothness(self) -> LinearMap:
        survey = self._survey
        return solution_norm(survey.signature, survey.scales, states=survey.responses.states)

    def _with_retreat(self, solution: Fields, inputs: Fields, finite: Tensor) -> Tensor:
        """The smoothest field with the Dirichlet values is the likeliest to be admissible."""
        signature = self.problem.signature
        imposed = signature.stack(signature.impose(solution, inputs))
        losses = half_square(imposed - self._rest.like(imposed), self._smoothness)
        if finite.any():
            rest = self.per_sample(*(batches.select(f, finite) for f in (solution, inputs)))
            losses = losses.masked_scatter(finite, rest)
        return losses
