"""The error of a prediction, from its residual."""

from contextlib import suppress

import torch
from torch import Tensor

from fxpils.core import batches
from fxpils.core.maps import LinearMap
from fxpils.core.spaces import Fields
from fxpils.core.stepping import Schedule
from fxpils.errors import SolveError
from fxpils.inputs.scales import relative, relative_gradients, squared_units
from fxpils.inputs.survey import Survey
from fxpils.solvers.factorisation import can_factorise
from fxpils.solvers.metric import Design, solution_norm
from fxpils.solvers.policy import build_metric

# What may remain, relative to the error found: of the linear system, and of the nonlinear one.
REDUCTION = 0.02
NONLINEARITY = 0.25
# The next three are in units of the solution's scale. A large error marks an unusual input, whose
# softest modes show only late in the search, so no more than this may remain of it.
LARGEST_REMAINDER = 5e-5
ROUNDING = 1e-12  # A rounding error.
NUDGE = 1e-6  # The distance between two states whose residuals give the Jacobian's action.
# A part that is far smaller than its scale, or than its error, is lost in those allowances.
SMALLEST_SOLUTION = 1e-6
LARGEST_ERROR = 10.0
MOST_STEPS = 40
MOST_LINEARISATIONS = 3
DOFS_AT_ONCE = 200_000


class ErrorEstimator:
    """Solves Je = r roughly, for a batch at once, with a frozen preconditioner.

    A sample for which that does not converge is solved instead.
    """

    def __init__(self, survey: Survey) -> None:
        self._survey, self._signature = survey, survey.signature
        self._residual = survey.discrete.stacked_residual
        direct = can_factorise(survey.signature)
        self._is_exact = direct and not survey.solver.reads
        design = Design("lu", "mass") if direct else Design("auto")
        self._metric = build_metric(design, survey, *survey.typical(), use_form=not direct)
        self._norm = solution_norm(survey.signature, survey.scales)
        self._membership = torch.from_numpy(survey.signature.membership)

    def __call__(self, solution: Fields, inputs: Fields, gradient: bool) -> Fields:
        return self._distances(solution, self._better(solution, inputs), inputs, gradient)

    def along(self, states: list[Fields], schedule: Schedule, gradient: bool) -> Fields:
        """The error after each step of a roll-out. Each corrected state leads to the next step."""
        signature, remaining = self._signature, iter(states)
        if batches.batch_size(schedule.first) == 1:
            schedule = schedule.select([0] * batches.batch_size(states[0]))
        carried = dict.fromkeys(signature.unknowns, torch.tensor(0.0))

        def step(inputs: Fields) -> Fields:
            # With the error so far taken off, what a search leaves is a part of one step's only.
            batches.check_finite(state := next(remaining))
            better = self._better({n: x - carried[n] for n, x in state.items()}, inputs)
            carried.update({name: x - better[name] for name, x in state.items()})
            return better

        corrected = signature.stepping.run(step, schedule, len(states))
        found = [self._distances(x, *c, gradient) for x, c in zip(states, corrected, strict=True)]
        return {name: torch.stack([own[name] for own in found], dim=1) for name in found[0]}

    def _better(self, solution: Fields, inputs: Fields) -> Fields:
        signature, found = self._signature, []
        for chunk in batches.chunks(solution | inputs, max(1, DOFS_AT_ONCE // signature.size)):
            given = {name: chunk[name] for name in inputs}
            state = signature.stack(signature.impose(chunk, given))
            found.append(signature.gauge(signature.unstack(self._corrected(state, given)), given))
        return batches.concatenate(found)

    def _distances(
        self, solution: Fields, better: Fields, inputs: Fields, gradient: bool
    ) -> Fields:
        signature, scales = self._signature, self._survey.scales
        wrong = {name: x - better[name] for name, x in signature.gauge(solution, inputs).items()}
        squares = signature.squared_gradients if gradient else signature.squared_norms
        errors, sizes = squares(wrong, inputs), squares(better, inputs)
        if gradient:
            found = relative_gradients(errors, sizes, signature, scales)
        else:
            units = squared_units(signature, scales)
            found = {name: relative(errors[name], sizes[name], units[name]) for name in sizes}
        # A sample without a solution must fail a test such as ``estimate > tolerance`` too.
        return {name: e.nan_to_num(torch.inf, torch.inf) for name, e in found.items()}

    def _corrected(self, state: Tensor, inputs: Fields) -> Tensor:
        """States so much nearer to the solution that they can stand in for it."""
        better, rows = state.clone(), torch.arange(len(state))
        settled = torch.zeros(len(state), dtype=torch.bool)
        residual = self._residual(state, inputs)
        for _ in range(MOST_LINEARISATIONS):
            given = batches.select(inputs, rows)
            step, gain = self._iterate(better[rows], given, residual)
            better[rows] -= step
            if self._survey.is_linear:
                settled = gain[:, 0].isfinite()
                break
            # Far from the solution, one linearisation misjudges the distance.
            residual = self._residual(better[rows], given)
            remaining = gain * self._sizes(self._preconditioner(given)(residual))
            done = remaining <= NONLINEARITY * self._sizes((state - better)[rows]) + ROUNDING
            settled[rows] = done.all(dim=1)
            again = remaining.isfinite().all(dim=1) & ~settled[rows]
            rows, residual = rows[again], residual[again]
            if not len(rows):
                break
        least = (self._sizes(state - better) / LARGEST_ERROR).clamp(min=SMALLEST_SOLUTION)
        settled &= (self._sizes(better) > least).all(dim=1)
        for row in torch.nonzero(~settled)[:, 0].tolist():
            better[row] = self._solved(state[[row]], batches.select(inputs, [row]))
        return better

    def _solved(self, state: Tensor, inputs: Fields) -> Tensor:
        is_lost = batches.first_not_finite(inputs)  # An earlier time step had no solution.
        for guess in () if is_lost else (self._signature.unstack(state), None):
            with suppress(SolveError):
                return self._signature.stack(self._survey.solver.solve(inputs, guess))[0]
        return torch.full_like(state[0], torch.nan)

    def _preconditioner(self, inputs: Fields) -> LinearMap:
        inverse, norm = self._metric.maps(inputs)
        precondition = inverse or norm
        assert precondition is not None
        return precondition

    def _iterate(self, state: Tensor, inputs: Fields, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Generalised conjugate residuals, minimising the preconditioned residual in L².

        Returns:
            The steps, and each one's gain: how much the error can exceed the preconditioned
            residual, from the largest ratio of a direction to its image that the search has met.
            It is infinite where the search did not converge.
        """
        precondition, rows = self._preconditioner(inputs), torch.arange(len(state))
        remainder = precondition(residual)
        steps, gains = torch.zeros_like(state), state.new_ones(len(state), 1)
        if self._is_exact:
            return remainder, gains
        searched: list[tuple[Tensor, Tensor]] = []
        for _ in range(MOST_STEPS):
            direction = remainder / self._size(remainder)
            moved = self._residual(state + NUDGE * direction, inputs)
            image = precondition((moved - residual) / NUDGE)
            weighted = self._norm(image)
            for earlier_direction, earlier_image in searched:
                overlap = (weighted * earlier_image).sum(dim=1, keepdim=True)
                direction = direction.addcmul(overlap, earlier_direction, value=-1)
                image = image.addcmul(overlap, earlier_image, value=-1)
            size = self._size(image)
            direction, image = direction / size, image / size
            searched.append((direction, image))
            length = self._inner(remainder, image)
            steps[rows] += length * direction
            remainder = remainder - length * image

            gains[rows] = torch.maximum(gains[rows], self._size(direction))
            remaining = gains[rows] * self._sizes(remainder)
            allowed = (REDUCTION * self._sizes(steps[rows])).clamp(max=LARGEST_REMAINDER)
            done = (remaining <= allowed + ROUNDING).all(dim=1)
            if done.any():  # Those rows leave the batch.
                left = ~done
                rows, remainder = rows[left], remainder[left]
                if not len(rows):
                    break
                state, residual, inputs = state[left], residual[left], batches.select(inputs, left)
                searched = [(direction[left], image[left]) for direction, image in searched]
                precondition = self._preconditioner(inputs)
        gains[rows] = torch.inf
        return steps, gains

    def _size(self, x: Tensor) -> Tensor:
        return self._inner(x, x).clamp(min=1e-300).sqrt()

    def _sizes(self, x: Tensor) -> Tensor:
        """That of each part, ``(batch, parts)``."""
        return ((x * self._norm(x)) @ self._membership).clamp(min=0).sqrt()

    def _inner(self, x: Tensor, y: Tensor) -> Tensor:
        return (x * self._norm(y)).sum(dim=1, keepdim=True)
