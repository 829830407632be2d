"""What set-up measures on a problem: its scales, and states that it really takes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fxpils.core import batches
from fxpils.core.problem import DiscreteProblem, Stream
from fxpils.core.protocols import Solver
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.core.stepping import STEP_TOLERANCE, Schedule
from fxpils.inputs.reduction import Reduction
from fxpils.inputs.scales import Scale, input_scales, is_flat, levels, unknown_scales
from fxpils.inputs.spread import spread_roll_outs

FIRST_SOLVES, MOST_SOLVES = 4, 32
UNREPRESENTATIVE = 1e-3
"""The first samples are not enough if their loads all stay under this fraction of the usual."""


@dataclass(eq=False)
class Modes:
    """The leading shapes of one part, about its level at rest.

    Attributes:
        shapes: ``(modes, the view's values)``, for a solution whose root mean square is one.
        mean: Their mean coefficients. A start there is on the responses' own branch.
        size: That root mean square, for a usual sample.
        reach: How far its logarithm strays from the usual one.
        missed: The part of another sample that they miss, in the norm that they are orthogonal in.
        remainder: The same in L².
    """

    shapes: np.ndarray
    mean: np.ndarray
    size: float
    reach: float
    missed: float
    remainder: float


@dataclass(eq=False)
class Responses:
    """Samples with states at or near their solutions. They never enter a loss as labels.

    Attributes:
        inputs: The samples.
        states: Their states.
        solves: How many finite-element solves, or roll-outs, they and the scales took.
        modes: Those of each part, if they miss little of any.
        has_few_numbers: Whether the inputs are known to come down to a few numbers.
        reduction: A time step on its modes, if a few dozen are enough.
    """

    inputs: Fields
    states: Fields
    solves: int
    modes: dict[str, Modes]
    has_few_numbers: bool = False
    reduction: Reduction | None = None


@dataclass(frozen=True, eq=False)
class Survey:
    """A problem with what has been measured on it: all that a loss and a network are built from.

    Attributes:
        discrete: The problem as plain data.
        solver: Its solves and Jacobians.
        scales: An offset and a scale for each part.
        responses: States that it takes. A problem saved in version 1 has none.
        is_linear: Whether the residual is linear in the unknowns.
    """

    discrete: DiscreteProblem
    solver: Solver
    scales: dict[str, Scale]
    responses: Responses
    is_linear: bool

    @property
    def signature(self) -> Signature:
        return self.discrete.signature

    @property
    def reads_state(self) -> bool:
        """Whether the Jacobian depends on the unknowns, or on those of the previous time step."""
        return bool(self.solver.reads & {*self.signature.unknowns, *self.signature.stepping.states})

    def rest(self) -> Tensor:
        """Each part's level at rest, stacked, ``(1, dofs)``."""
        return torch.from_numpy(levels(self.signature, self.scales, "rest"))[None]

    def at_rest(self, inputs: Fields) -> Fields:
        """That state, for each of some samples."""
        return self.signature.unstack(self.rest().expand(batches.batch_size(inputs), -1))

    def typical(self) -> tuple[Fields, Fields]:
        """States and their inputs, to linearise at. Where no state matters, many samples."""
        if self.reads_state:
            return self.responses.states, self.responses.inputs
        inputs = self.discrete.many(Stream.JACOBIANS.generator())
        return self.at_rest(inputs), inputs


class Screening(Protocol):
    """Finds the size of the residual in each part's equations, ``(samples, parts)``."""

    def check(self, inputs: Fields) -> Tensor:
        """At the first iterates. It refuses samples that have no solution."""

    def loads(self, inputs: Fields, state: Fields) -> Tensor:
        """At one state."""


def take_survey(
    problem: DiscreteProblem,
    solver: Solver,
    screen: Screening,
    uncertainty: Callable[[Fields, Fields], np.ndarray],
    spread: bool = True,
) -> Survey:
    """The scales, with the few solves or roll-outs that gave them as the responses.

    Without ``spread``, those are the first roll-outs that are drawn.
    """
    signature, inputs = problem.signature, problem.many(Stream.SURVEY.generator())
    loads, stepping = screen.check(inputs), signature.stepping
    if stepping:
        drawn = Schedule(inputs).select(slice(FIRST_SOLVES))
        schedule = spread_roll_outs(problem) if spread else drawn
        step = solver.stepper(STEP_TOLERANCE)
        states, given = stepping.visited(step, schedule, problem.horizon)
        last = (batches.select(fields, slice(-FIRST_SOLVES, None)) for fields in (states, given))
        after = signature.advance(*last)
        inputs |= {name: torch.cat([given[name], after[name]]) for name in stepping.states}
        for name, timing in problem.histories.items():
            if timing.start is not None:
                inputs[name] = torch.cat([inputs[name], torch.from_numpy(timing.start)[None]])
    else:
        states, given = _first_solves(signature, solver, screen, inputs, loads)
    first = (batches.select(fields, slice(FIRST_SOLVES)) for fields in (states, given))
    parts, stacked = signature.stacked_parts(), signature.stack(states).numpy()
    linear = [*stepping.states, *_sources(problem, solver, states, given)] if stepping else []
    scales = input_scales(signature, inputs, linear)
    scales |= unknown_scales(parts, stacked, cache(partial(uncertainty, *first)))
    responses = Responses(given, states, len(stacked) // problem.horizon, {})
    return Survey(problem, solver, scales, responses, solver.reads.isdisjoint(signature.unknowns))


def _sources(problem: DiscreteProblem, solver: Solver, states: Fields, given: Fields) -> list[str]:
    """The inputs that only add a term in proportion to themselves, as a power does.

    A time step is linear in those, and not in their logarithms.
    """
    signature, found = problem.signature, []
    states, given = (batches.select(f, slice(-FIRST_SOLVES, None)) for f in (states, given))
    for name in given.keys() - {*solver.reads, *signature.stepping.states}:
        low, middle, high = (
            signature.stack(problem.residual(states, given | {name: factor * given[name]}))
            for factor in (0.5, 0.75, 1)
        )
        if (low + high - 2 * middle).abs().sum() < 1e-6 * (high - low).abs().sum():
            found.append(name)
    return found


def _first_solves(
    signature: Signature, solver: Solver, screen: Screening, inputs: Fields, loads: Tensor
) -> tuple[Fields, Fields]:
    """Solutions and their inputs: of the first few samples, and of any that differ in kind."""
    rows = list(range(FIRST_SOLVES))
    states = solver.solve(batches.select(inputs, rows))
    if any(is_flat(part, signature.stack(states).numpy()) for part in signature.stacked_parts()):
        # A load that is seldom on may hide behind a steady one, which a solution balances.
        loads = screen.loads(inputs, batches.select(states, [0]))
    if overlooked := _overlooked(loads):
        states = batches.concatenate([states, solver.solve(batches.select(inputs, overlooked))])
    return states, batches.select(inputs, rows + overlooked)


def _overlooked(loads: Tensor) -> list[int]:
    """Samples that load a part which the first few leave all but unloaded."""
    samples: list[int] = []
    for load in loads.T:
        usual = load.square().mean().sqrt()
        if load[:FIRST_SOLVES].max() < UNREPRESENTATIVE * usual:
            samples += torch.nonzero(load >= usual)[:FIRST_SOLVES, 0].tolist()
    return list(dict.fromkeys(samples))[: MOST_SOLVES - FIRST_SOLVES]
