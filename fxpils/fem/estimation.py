"""The error of a prediction, from its residual."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fxpils.discrete import batches
from fxpils.discrete.fields import Fields
from fxpils.discrete.scales import relative, squared_units
from fxpils.preconditioners.choice import can_factorise
from fxpils.preconditioners.design import Design, first_states
from fxpils.preconditioners.factorisation import Factorisation
from fxpils.preconditioners.metric import solution_norm

if TYPE_CHECKING:
    from fxpils.fem.problem import Problem

REDUCTION = 0.05
MOST_STEPS = 30
DOFS_AT_ONCE = 200_000


class ErrorEstimator:
    """Solves Je = r roughly, for a batch at once, with a frozen preconditioner."""

    def __init__(self, problem: "Problem") -> None:
        self._problem, self._signature = problem, problem.signature
        design = Design("lu" if can_factorise(problem.signature) else "auto")
        self._metric = design.build(problem, *first_states(problem))
        self._norm = solution_norm(problem.signature, problem.scales)

    def __call__(self, solution: Fields, inputs: Fields) -> Fields:
        signature = self._signature
        units, estimates = squared_units(signature, self._problem.scales), []
        for chunk in batches.chunks(solution | inputs, max(1, DOFS_AT_ONCE // signature.size)):
            given = {name: chunk[name] for name in inputs}
            state = signature.stack(signature.impose(chunk, given))
            better = signature.gauge(signature.unstack(state - self._newton_step(state, given)))
            gauged = signature.gauge(chunk)
            errors = signature.squared_norms({name: gauged[name] - better[name] for name in better})
            sizes = signature.squared_norms(better)
            estimates.append(
                {name: relative(errors[name], sizes[name], units[name]) for name in sizes}
            )
        return batches.concatenate(estimates)

    def _residual(self, state: Tensor, inputs: Fields) -> Tensor:
        solution = self._signature.unstack(state)
        return self._signature.stack(self._problem.discrete.residual(solution, inputs))

    def _newton_step(self, state: Tensor, inputs: Fields) -> Tensor:
        """Generalised conjugate residuals, minimising the preconditioned residual in L²."""
        inverse, norm = self._metric.maps(inputs)
        precondition = inverse or norm
        assert precondition is not None
        residual = self._residual(state, inputs)
        remainder = precondition(residual)
        step, start = torch.zeros_like(state), self._inner(remainder, remainder)
        searched: list[tuple[Tensor, Tensor]] = []
        for _ in range(MOST_STEPS):
            # The Jacobian's action is a difference of residuals, a millionth of a scale apart.
            direction = remainder / self._inner(remainder, remainder).sqrt().clamp(min=1e-150)
            moved = self._residual(state + 1e-6 * direction, inputs)
            image = precondition((moved - residual) / 1e-6)
            for earlier_direction, earlier_image in searched:
                overlap = self._inner(image, earlier_image)
                direction, image = (
                    direction - overlap * earlier_direction,
                    image - overlap * earlier_image,
                )
            size = self._inner(image, image).sqrt().clamp(min=1e-150)
            direction, image = direction / size, image / size
            searched.append((direction, image))
            length = self._inner(remainder, image)
            step, remainder = step + length * direction, remainder - length * image
            # Where the preconditioner is too weak, what remains stands for a larger error.
            scale = torch.minimum(start, self._inner(step, step))
            done = self._inner(remainder, remainder) <= REDUCTION**2 * scale + 1e-24
            if done.all():
                break
        for row in torch.nonzero(~done[:, 0])[:, 0].tolist():
            solution = self._signature.unstack(state[[row]])
            system = self._problem.linearize(solution, batches.select(inputs, [row]))
            step[row] = torch.from_numpy(Factorisation(system).correction(residual[row].numpy()))
        return step

    def _inner(self, x: Tensor, y: Tensor) -> Tensor:
        return (x * self._norm(y)).sum(dim=1, keepdim=True)
