"""Solves a whole batch with its batched residual and one inverse for all samples."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from fxpils.core import batches
from fxpils.core.problem import DiscreteProblem
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.solvers.anderson import Anderson, reciprocal
from fxpils.solvers.factorisation import Factorisation, Inverse, can_factorise
from fxpils.solvers.newton import EPSILON, NOISE_MARGIN, TOLERANCE
from fxpils.solvers.preconditioners import multipliers

DOFS_AT_ONCE, SAMPLES_AT_ONCE = 1_000_000, 32
WINDOW = 5  # The iterations over which a sample's rate of convergence is judged.
USUAL_GAIN, USUAL_ITERATIONS = 2.0, 6
PROBE_LIFE = 16  # In time steps.
NUDGE, RECOVERED = 1e-6, 0.05  # A probe's size against the state's, and what may remain of it.
NOISE = 1e3  # A part within this multiple of its rounding error may be nothing else.


@dataclass(eq=False)
class Batch:
    """Samples on their way to their solutions, one row each.

    Attributes:
        inputs: Their inputs.
        states: Their latest iterates, stacked.
        previous: For a time step, the states before it.
        gains: The most that an error has been seen to exceed the correction for it.
        checked: The last iterates whose residuals were evaluated.
        residuals: Those residuals.
        remainders: The corrections for them, over the error that is allowed.
    """

    inputs: Fields
    states: np.ndarray
    previous: np.ndarray | None

    def __post_init__(self) -> None:
        self.gains = np.full(len(self.states), USUAL_GAIN)
        self.checked, self.residuals = np.empty((2, *self.states.shape))
        self.remainders = np.full(len(self.states), np.inf)


class SharedInverse:
    """Corrects samples with the inverse of a Jacobian that is none of theirs.

    Such a correction understates the error wherever a sample is softer than that Jacobian, and
    is blind to a singular or unstable one. So each solution has to pass a probe too.

    Attributes:
        work: The iterations so far, summed over samples.
    """

    def __init__(self, problem: DiscreteProblem, inverse: Inverse, reads: set[str]) -> None:
        self._problem, self._inverse, self._reads, self.work = problem, inverse, reads, 0
        self._masses = problem.signature.membership * np.abs(inverse.system.masses)[:, None]
        self._is_direct = isinstance(inverse, Factorisation)
        self._budget = newton_cost(problem.signature, reads)
        self._probed: Fields = {}
        self._gains, self._age = np.empty(0), PROBE_LIFE

    def solve(self, batch: Batch, tolerance: float, stable: bool) -> np.ndarray:
        """The rows that it solves, in place. With ``stable``, none is at an energy's saddle."""
        energy, count = self._energy if stable else None, len(batch.states)
        if self._is_direct and not self._reads:  # It is each sample's own inverse.
            self._gains = np.ones(count)
        elif energy is not None or not self._has_recent_probes(batch):
            self._gains, self._age, self._probed = np.full(count, np.nan), 0, batch.inputs
        self._age += 1
        batch.gains = np.fmax(batch.gains, self._gains)
        size = int(np.clip(DOFS_AT_ONCE // len(self._masses), 1, SAMPLES_AT_ONCE))
        solved, before = np.empty(0, int), self.work
        for block in np.split(np.arange(count), range(size, count, size)):
            rows = self._iterate(batch, block, tolerance)
            if len(unprobed := rows[np.isnan(self._gains[rows])]):
                self._gains[unprobed] = self._probe(batch, unprobed, energy)[unprobed]
            batch.gains = np.fmax(batch.gains, self._gains)
            rows = rows[~np.isnan(self._gains[rows])]
            is_short = batch.gains[rows] * batch.remainders[rows] > 1
            further = self._iterate(batch, rows[is_short], tolerance)
            solved = np.concatenate([solved, rows[~is_short], further])
            if self.work - before > len(solved) * self._budget:
                break
        return solved

    def _has_recent_probes(self, batch: Batch) -> bool:
        """Whether it is a time step whose Jacobians have only drifted with the state since then."""
        if batch.previous is None or self._age >= PROBE_LIFE:
            return False
        read = self._reads & batch.inputs.keys() - self._problem.signature.stepping.states.keys()
        return all(batch.inputs[name].equal(self._probed[name]) for name in read)

    @cached_property
    def _energy(self) -> np.ndarray | None:
        """The row factors that make a nonlinear residual the gradient of an energy, if any do."""
        system = self._inverse.system
        if not self._is_direct or self._reads.isdisjoint(system.signature.unknowns):
            return None
        return None if multipliers(system) else system.row_factors

    def _residuals(self, states: np.ndarray, batch: Batch, rows: np.ndarray) -> np.ndarray:
        self.work += len(rows)
        inputs = batches.select(batch.inputs, rows)
        return self._problem.stacked_residual(torch.from_numpy(states), inputs).numpy()

    def _sizes(self, vectors: np.ndarray) -> np.ndarray:
        """The L² norm of each part, with a diagonal mass matrix."""
        return np.sqrt(np.square(vectors) @ self._masses)

    def _rounding(self, states: np.ndarray) -> np.ndarray:
        """The error that each part gets from the rounding of the others' terms."""
        if self._masses.shape[1] == 1:
            return np.zeros((len(states), 1))
        return NOISE_MARGIN * EPSILON * self._sizes(self._inverse.uncertainty(states))

    def _iterate(self, batch: Batch, rows: np.ndarray, tolerance: float) -> np.ndarray:
        """Those of the rows that converge."""
        anderson, done = Anderson(len(rows), self._masses), np.zeros(len(batch.states), bool)
        rounding = np.zeros((len(done), self._masses.shape[1]))
        excesses = np.full((len(done), 2 * self._budget), np.inf)
        last_corrections = np.empty_like(batch.states)
        for count in range(2 * self._budget):
            if not len(rows):
                break
            states = batch.states[rows]
            residuals = self._residuals(states, batch, rows)
            corrections = self._inverse.approximate(residuals)
            if count == USUAL_ITERATIONS:  # Some part may have reached its rounding error.
                rounding[rows] = self._rounding(states - corrections)
            sizes = scales = self._sizes(states - corrections)
            if batch.previous is not None:
                scales = np.minimum(sizes, self._sizes(states - corrections - batch.previous[rows]))
            allowed = np.maximum(tolerance * scales, TOLERANCE * sizes) + rounding[rows]
            following = anderson.advance(states, corrections, allowed)

            remainders = self._against(corrections, allowed)
            if count:
                moved = self._against(states - batch.checked[rows], allowed)
                changed = self._against(corrections - last_corrections[rows], allowed)
                batch.gains[rows] = np.fmax(batch.gains[rows], moved / changed)
            step = self._against(following - states, allowed)
            converged = np.maximum(batch.gains[rows] * remainders, step) <= 1
            # Newton's method tells whether such a part is zero.
            is_noise = ((sizes > 0) & (sizes <= NOISE * rounding[rows])).any(axis=1)
            done[rows] = converged & ~is_noise
            batch.checked[rows], batch.residuals[rows] = states, residuals
            # A state that does not change is to gather no rounding errors.
            is_still = converged & (self._against(following - states, TOLERANCE * sizes) <= 1)
            batch.states[rows] = np.where(is_still[:, None], states, following)
            batch.remainders[rows], last_corrections[rows] = remainders, corrections
            excesses[rows, count] = batch.gains[rows] * remainders
            left = ~converged & _is_on_course(excesses[rows, : count + 1], self._budget)
            anderson.keep(left)
            rows = rows[left]
        return np.flatnonzero(done)

    def _against(self, vectors: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        """The largest ratio of a part's size to what it is allowed."""
        sizes = self._sizes(vectors)
        return np.where(sizes == 0, 0, sizes / allowed).max(axis=1)

    @cached_property
    def _disturbance(self) -> np.ndarray:
        """An error that shows every dof, and the softest modes too."""
        inverse, system = self._inverse, self._inverse.system
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (1, len(system.free)))
        rough = system.admissible(torch.from_numpy(signs / inverse.weights)).numpy()
        smooth = inverse.approximate(system.stiffness * rough)
        return (rough + smooth / np.abs(inverse.weights * smooth).max())[0]

    def _probe(self, batch: Batch, rows: np.ndarray, energy: np.ndarray | None) -> np.ndarray:
        """The gains on the way back from a small disturbance, where the error is known.

        A sample that does not find back, or that is at a saddle of the energy, gets NaN.
        """
        weights, passed = self._inverse.weights, np.zeros(len(batch.states), bool)
        levels = np.abs(weights * batch.checked[rows]).max(axis=1, keepdims=True)
        nudges = NUDGE * np.where(levels > 0, levels, levels.max() or 1.0)
        errors, gains = np.tile(self._disturbance, (len(rows), 1)), np.zeros(len(passed))
        anderson = Anderson(len(rows), weights[:, None] ** 2)
        excesses = np.full((len(passed), 2 * self._budget), np.inf)
        met: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in passed]
        for count in range(2 * self._budget):
            disturbed = self._residuals(batch.checked[rows] + nudges * errors, batch, rows)
            forces = (disturbed - batch.residuals[rows]) / nudges
            corrections = self._inverse.approximate(forces)
            sizes = (np.linalg.norm(weights * x, axis=1) for x in (errors, corrections))
            gains[rows] = np.maximum(gains[rows], next(sizes) / next(sizes))
            if energy is not None:
                for row, error, force in zip(rows, errors, forces, strict=True):
                    met[row].append((error, energy * force))
            errors = anderson.advance(errors, corrections, np.ones((len(rows), 1)))
            excesses[rows, count] = np.abs(weights * errors).max(axis=1) / RECOVERED
            passed[rows] = excesses[rows, count] <= 1
            left = ~passed[rows] & _is_on_course(excesses[rows, : count + 1], self._budget)
            anderson.keep(left)
            rows, errors, nudges = rows[left], errors[left], nudges[left]
            if not len(rows):
                break
        passed[passed] = [_is_convex(met[row]) for row in np.flatnonzero(passed)]
        return np.where(passed, gains, np.nan)


def newton_cost(signature: Signature, reads: set[str]) -> int:
    """In iterations of one sample. It is reckoned, not timed, so that results can be reproduced."""
    if not can_factorise(signature):
        return 60
    # In 3D a factorisation outgrows its assembly, and the passes over its factors.
    linear = np.clip(signature.size ** (2 / 3) / 15 * (signature.mesh.tdim == 3), 15, 60)
    return int(linear) * (1 if reads.isdisjoint(signature.unknowns) else 3)


def _is_on_course(excesses: np.ndarray, budget: int) -> np.ndarray:
    """Whether each row falls so fast that it reaches one within ``budget`` more iterations."""
    is_finite, count = np.isfinite(excesses[:, -1]), excesses.shape[1]
    if count <= WINDOW:
        return is_finite
    now, before = (np.log(x.min(axis=1)) for x in (excesses[:, -2:], excesses[:, :-WINDOW][:, -2:]))
    return is_finite & (now < (before - now) / WINDOW * budget)


def _is_convex(met: list[tuple[np.ndarray, np.ndarray]]) -> bool:
    """Whether the energy curves upwards in the span of some directions, given with their forces."""
    if not met:
        return True
    directions, forces = map(np.array, zip(*met, strict=True))
    curvatures = directions @ forces.T
    scales = reciprocal(np.sqrt(np.abs(curvatures.diagonal())))
    cosines = (curvatures + curvatures.T) * np.outer(scales, scales) / 2
    return bool(np.linalg.eigvalsh(cosines)[0] > -NUDGE)
