"""Finds the responses of a problem, with as few solves as a measurement allows."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from fxpils.core import batches
from fxpils.core.problem import Stream
from fxpils.core.spaces import Fields
from fxpils.errors import InputError, SolveError
from fxpils.inputs.scales import Scaling
from fxpils.inputs.survey import FIRST_SOLVES, MOST_SOLVES, Responses, Survey
from fxpils.solvers.factorisation import Factorisation, can_factorise
from fxpils.solvers.metric import solution_norm
from fxpils.solvers.modes import Decomposition
from fxpils.solvers.preconditioners import needs_auxiliary
from fxpils.solvers.reduction import find_reduction

MOST_STATES = 64
MOST_SWEEPS = 12
# Relative errors in a norm with derivatives. Sweeps that miss more of a known solution are no
# stand-in for solves, and modes that miss more of another sample help only a soft one.
WORST_SWEEP, USEFUL = 0.03, 0.1
# A lattice learns faster than modes do, unless the problem locks or its inputs come down to this.
FEW_NUMBERS = 6


def find_responses(survey: Survey) -> Responses:
    """The responses, from the solves or roll-outs that have given the scales."""
    inputs, states = survey.responses.inputs, survey.responses.states
    signature, count = survey.signature, batches.batch_size(inputs)
    if signature.stepping:
        rows = np.random.default_rng(0).permutation(count)[:MOST_STATES]
        inputs, states = batches.select(inputs, rows), batches.select(states, rows)
        return Responses(
            inputs, states, count // survey.discrete.horizon, {}, False, find_reduction(survey)
        )
    spent = count
    if survey.discrete.splits:  # The scales' samples may hold rows that are kept for the test.
        inputs = survey.discrete.training_inputs(FIRST_SOLVES, Stream.RESPONSES.generator(0, 0))
        states, count, spent = survey.solver.solve(inputs), FIRST_SOLVES, spent + FIRST_SOLVES
    total = int(np.clip(4e6 // signature.size, MOST_SOLVES, MOST_STATES))
    size = int(np.clip(4e6 // signature.input_size, total, 256))
    pool = survey.discrete.training_inputs(size, Stream.RESPONSES.generator())
    positions = _positions(survey, batches.concatenate([inputs, pool]))
    decomposition = Decomposition(survey, inputs, states)
    is_soft = decomposition.is_soft()
    few = sum(map(_dimension, positions)) <= FEW_NUMBERS
    # Smooth values do not reach what an edge or face element adds to a nodal one.
    wants_modes = is_soft or few or any(map(needs_auxiliary, signature.stacked_parts()))
    if survey.is_linear and not wants_modes:
        return Responses(inputs, states, spent, {})
    if not (chosen := _spread_out(torch.cat(positions, dim=1), count, total - count)):
        return Responses(inputs, states, spent, {})
    further = batches.select(pool, chosen)
    everyone = batches.concatenate([inputs, further])
    if (swept := _swept(survey, everyone, states)) is not None:
        inputs, states = everyone, swept
    else:
        pairs = [(inputs, states)]
        for row in range(min(len(chosen), MOST_SOLVES - spent)):
            spent += 1
            sample = batches.select(further, [row])
            with suppress(SolveError, InputError):  # The test reports samples without a solution.
                pairs.append((sample, survey.solver.solve(sample)))
        inputs, states = map(batches.concatenate, zip(*pairs, strict=True))
    modes = decomposition.modes(inputs, states) if wants_modes else {}
    missed = max((m.missed for m in modes.values() if len(m.shapes)), default=np.inf)
    is_useful = missed < (1 if is_soft else USEFUL)
    return Responses(inputs, states, spent, modes if is_useful else {}, few)


def _positions(survey: Survey, inputs: Fields) -> list[Tensor]:
    """For each input, coordinates in which distances between samples mean alike."""
    positions = []
    for name, layout in survey.signature.inputs.items():
        read = survey.signature.view.support[name]
        values = Scaling(layout, survey.scales).standardize(inputs[name])
        values = values[:, read[:: 1 + len(read) // 1000]]
        # The few numbers of a Constant tend to matter more than the many of a field.
        positions.append(values / values.shape[1] ** 0.5 / (2 if layout.view.parts[0].nodes else 1))
    return positions


def _dimension(positions: Tensor) -> int:
    """How many principal components hold 99 % of the variance."""
    squares = torch.linalg.svdvals(positions - positions.mean(dim=0)).square()
    return int((squares.cumsum(0) - squares < 0.99 * squares.sum()).sum())


def _spread_out(positions: Tensor, known: int, count: int) -> list[int]:
    """Samples that are each furthest from those before, so that they reach the ranges' ends."""
    distances = torch.cdist(positions, positions[known:])
    gaps = distances[:known].amin(dim=0)
    chosen: list[int] = []
    # A repeat of a given row would pass for a sample that the others' modes explain.
    while len(chosen) < count and gaps.max() > 1e-6 * distances.max():
        chosen.append(int(gaps.argmax()))
        gaps = gaps.minimum(distances[known + chosen[-1]])
    return chosen


def _swept(survey: Survey, inputs: Fields, solved: Fields) -> Fields | None:
    """States from a few applications of one factorisation, if they are near the known solutions.

    Those are the solutions of the first samples. Step lengths are Barzilai and Borwein's.
    """
    signature, known = survey.signature, survey.signature.stack(solved)
    if not (survey.solver.reads and can_factorise(signature)):
        return None  # Each application would be a solve, and is counted as one.
    first, others = (batches.select(inputs, rows) for rows in np.s_[: len(known), len(known) :])
    try:
        inverse = Factorisation(survey.solver.linearize(solved, first))
    except SolveError:
        return None
    norm = solution_norm(signature, survey.scales, states=solved)

    def inner(x: Tensor, y: Tensor) -> Tensor:
        return (x * norm(y)).sum(dim=1, keepdim=True)

    def sweeps(given: Fields) -> Iterator[Tensor]:
        start = survey.at_rest(given)
        state, last = signature.stack(signature.impose(start, given)), None
        for _ in range(MOST_SWEEPS):
            residual = survey.discrete.stacked_residual(state, given)
            step = torch.from_numpy(np.stack([inverse.correction(r) for r in residual.numpy()]))
            length: Tensor | float = 1.0
            if last:
                moved, change = state - last[0], step - last[1]
                length = (inner(moved, change) / inner(change, change)).nan_to_num(0, 0, 0)
            state, last = state - length * step, (state, step)
            yield signature.stack(signature.gauge(signature.unstack(state)))

    def squares(x: Tensor) -> Tensor:
        return x * norm(x) @ torch.from_numpy(signature.membership)

    allowed = WORST_SWEEP**2 * squares(known - survey.rest())
    with np.errstate(all="ignore"):
        for count, state in enumerate(sweeps(first)):
            if (squares(state - known) <= allowed).all():
                # Other samples may be harder, which their last step shows.
                *_, before, states = islice(sweeps(others), count + 3)
                bound = (2 * WORST_SWEEP) ** 2 * squares(states - survey.rest())
                settled = (squares(states - before) <= bound).all()
                return signature.unstack(torch.cat([known, states])) if settled else None
    return None
