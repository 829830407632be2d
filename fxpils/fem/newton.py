"""Reference solves: a damped Newton method on DOLFINx's assembly."""

from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import scipy.sparse as sp

from fxpils.discrete.signature import Signature
from fxpils.errors import InputError, SolveError
from fxpils.fem.assembler import Assembler, Sample
from fxpils.fem.nullspace import entry_rounding
from fxpils.preconditioners.choice import can_factorise
from fxpils.preconditioners.factorisation import Factorisation, Inverse
from fxpils.preconditioners.krylov import Krylov
from fxpils.preconditioners.system import System

TOLERANCE = 1e-10
ROUNDING_FLOOR = 1e-6  # An ill-conditioned problem stalls between the two.
MOST_ITERATIONS = 60
SLOWEST_CONTRACTION = 0.4  # Past this, a new Jacobian costs less than more steps with the old.
LOAD_STEP_ITERATIONS = 12
SMALLEST_LOAD_STEP = 1e-3
# Interpolated boundary data misses a conservation law by a discretisation error. More is a mistake.
LARGEST_IMBALANCE = 1e-3

Load = np.ndarray | float


def roughness(state: np.ndarray) -> np.ndarray:
    """Repeatable noise that takes a state off any special point."""
    return np.random.default_rng(0).random(len(state)) * max(1, np.abs(state).max())


def restricted(matrix: sp.csr_array, signature: Signature) -> System:
    """The system of ``matrix``, whose Dirichlet rows and columns are zeroed in place."""
    system = System(matrix, signature)
    matrix.data *= np.repeat(system.free, np.diff(matrix.indptr)) & system.free[matrix.indices]
    return system


class _Secants:
    """Broyden's rank-one updates of an inverse Jacobian, which need only the steps taken."""

    def __init__(self, weights: np.ndarray) -> None:
        self.steps: list[np.ndarray] = []
        self._duals: list[np.ndarray] = []
        self._metric = weights**2

    def updated(self, correction: np.ndarray, last: np.ndarray) -> np.ndarray:
        """What the inverse that gave the step ``last`` makes of the original's ``correction``."""
        for dual, step in zip(self._duals, [*self.steps, last][1:], strict=True):
            correction += (dual @ correction) * step
        return correction

    def next_step(self, following: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Accept the step ``last``, after which the correction is ``following``."""
        dual = self._metric * last
        self.steps.append(last)
        self._duals.append(dual / (dual @ last))
        return following / (1 - self._duals[-1] @ following)


@dataclass
class Newton:
    """Solves one sample after another.

    Each sample is solved with its own Jacobians, so that neither the solution found nor the
    refusal of a singular one depends on the samples before it.

    Attributes:
        iterations: The Jacobians inverted so far.
    """

    assembler: Assembler
    signature: Signature
    iterations: int = 0
    _inverse: Inverse | None = None
    _inverted_at: list[np.ndarray] = field(default_factory=list)

    @np.errstate(over="ignore", invalid="ignore")  # A trial step may overflow; it is rejected.
    def solve(self, inputs: Sample, guess: np.ndarray, imposed: np.ndarray) -> np.ndarray:
        """The solution from ``guess``; ``imposed`` is the same with its Dirichlet values."""
        self.assembler.set_inputs(inputs)
        try:
            state, system = self._iterate(imposed, MOST_ITERATIONS)
        except SolveError as failure:
            if self.assembler.is_linear:
                raise
            try:
                state, system = self._recover(guess, imposed)
            except SolveError:
                raise failure from None
        self._check_balance(system, state)
        return state

    def _iterate(self, state: np.ndarray, most: int, load: Load = 0.0) -> tuple[np.ndarray, System]:
        """The state whose residual is ``load``, and the last Jacobian."""
        residual = self.assembler.residual(state) - load
        if not np.isfinite(residual).all():
            raise SolveError("the residual is NaN or infinite")
        for _ in range(most):
            inverse = self._invert(state)
            state, residual, converged = self._descend(inverse, state, residual, load)
            if converged:
                return state, inverse.system
        raise SolveError(f"Newton's method did not converge in {most} iterations")

    def _recover(self, guess: np.ndarray, imposed: np.ndarray) -> tuple[np.ndarray, System]:
        with suppress(SolveError):
            return self._step_loads(guess, imposed)
        # A degenerate equation has no Jacobian where the state is flat, so roughen it.
        return self._iterate(imposed + self.signature.free * roughness(imposed), MOST_ITERATIONS)

    def _step_loads(self, guess: np.ndarray, imposed: np.ndarray) -> tuple[np.ndarray, System]:
        """Continuation: move the Dirichlet values and the residual from the guess's, in steps."""
        initial, lift = self.assembler.residual(guess), imposed - guess
        state, done, step = guess, 0.0, 0.5
        while True:
            # The tangent carries the interior along, where a jump would turn cells inside out.
            force = initial + self.assembler.jacobian(state) @ lift
            tangent = lift - self._invert(state).correction(force)
            while True:
                step = min(step, 1 - done)
                load = (1 - done - step) * initial
                with suppress(SolveError):
                    state, system = self._iterate(
                        state + step * tangent, LOAD_STEP_ITERATIONS, load
                    )
                    break
                if (step := step / 4) < SMALLEST_LOAD_STEP:
                    raise SolveError("the load steps stalled")
            done, step = done + step, 2 * step
            if done == 1:  # The steps are binary fractions, so their sum is exact.
                return np.where(system.free, state, imposed), system

    def _invert(self, state: np.ndarray) -> Inverse:
        arguments = self.assembler.jacobian_arguments(state)
        inverse, self._inverse = self._inverse, None  # One that fails is not used again.
        if not (inverse and all(map(np.array_equal, arguments, self._inverted_at))):
            system = restricted(self.assembler.jacobian(state), self.signature)
            if inverse:
                inverse.update(system)
            else:
                inverse = (Factorisation if can_factorise(self.signature) else Krylov)(system)
            self.iterations += 1
        self._inverse, self._inverted_at = inverse, arguments
        return inverse

    def _descend(
        self, inverse: Inverse, state: np.ndarray, residual: np.ndarray, load: Load
    ) -> tuple[np.ndarray, np.ndarray, bool]:
        """One Newton step, then Broyden's with the same factors for as long as they converge fast.

        Progress is judged by the size of the next correction (Deuflhard's monotonicity test),
        which unlike the residual's does not depend on how the equations are scaled.
        """
        step = inverse.correction(residual, negligible=TOLERANCE * inverse.size(state))
        damping, secants = 1.0, _Secants(inverse.weights)
        while (size := inverse.size(step)) > TOLERANCE * inverse.size(state):
            trial = state - damping * step
            trial_residual = self.assembler.residual(trial) - load
            following = np.inf * inverse.weights
            if np.isfinite(trial_residual).all():
                negligible = TOLERANCE * inverse.size(trial)
                plain = inverse.correction(trial_residual, negligible=negligible)
                following = secants.updated(plain, step)
            contraction = inverse.size(following) / size
            if contraction <= 1 - damping / 4:
                state, residual = trial, trial_residual
                if damping < 1 or contraction > SLOWEST_CONTRACTION:
                    return state, residual, False
                step = secants.next_step(following, step)
            elif secants.steps:
                return state, residual, False
            elif size <= ROUNDING_FLOOR * inverse.size(state):
                break
            elif (damping := damping / 2) < 1e-8:
                raise SolveError("Newton's method found no step that reduces the residual")
        return state, residual, True

    def _check_balance(self, system: System, state: np.ndarray) -> None:
        if not system.gauge:
            return
        # Compare each mode's net residual with the terms that should have cancelled in it.
        residual, interior = self.assembler.residual(state), system.jacobian @ state
        modes = system.gauge.modes.matrix.T
        weights = np.sqrt(system.stiffness)
        noise = entry_rounding(self.signature.mesh) * weights * np.abs(weights * state).max()
        allowed = LARGEST_IMBALANCE * np.abs(residual - interior) + noise
        if (np.abs(modes @ residual) > modes @ allowed).any():
            raise InputError(
                "The problem has no solution: a constant is undetermined (enclosed flow or pure "
                "Neumann conditions), but the sources and boundary fluxes do not sum to zero. "
                "Remove their mean, or add a Dirichlet condition or an outlet."
            )
