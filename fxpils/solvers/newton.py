"""Reference solves: a damped Newton method on DOLFINx's assembly."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from fxpils.core.protocols import Assembly, Sample
from fxpils.core.signature import Signature
from fxpils.core.system import System
from fxpils.errors import SolveError
from fxpils.solvers.balance import check_balance
from fxpils.solvers.factorisation import Inverse, can_factorise
from fxpils.solvers.krylov import inverse_of
from fxpils.solvers.nullspace import EXTREME, remoteness
from fxpils.solvers.preconditioners import multipliers
from fxpils.solvers.stability import descend, instability

TOLERANCE = 1e-10
ROUNDING_FLOOR = 1e-6  # An ill-conditioned problem stalls between the two.
EPSILON = np.finfo(float).eps
NOISE_MARGIN = 10  # By which rounding errors may exceed their estimate.
PATIENCE = 60  # Iterations in a row without progress, after which there will be none.
PROGRESS = 0.99
SLOWEST_CONTRACTION = 0.4  # Past this, a new Jacobian costs less than more steps with the old.
LOAD_STEP_ITERATIONS = 12
SMALLEST_LOAD_STEP = 1e-3

Load = np.ndarray | float


class _Secants:
    """Broyden's rank-one updates of an inverse Jacobian, which need only the steps taken."""

    def __init__(self) -> None:
        self.steps: list[np.ndarray] = []
        self._duals: list[np.ndarray] = []

    def updated(self, correction: np.ndarray, last: np.ndarray) -> np.ndarray:
        """What the inverse that gave the step ``last`` makes of the original's ``correction``."""
        for dual, step in zip(self._duals, [*self.steps, last][1:], strict=True):
            correction += (dual @ correction) * step
        return correction

    def next_step(self, following: np.ndarray, last: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Accept the step ``last``, after which the correction is ``following``."""
        dual = weights**2 * last
        self.steps.append(last)
        self._duals.append(dual / (dual @ last))
        return following / (1 - self._duals[-1] @ following)


class _Yardstick:
    """Measures the corrections that follow one Newton step, each part against its own size.

    Attributes:
        rounding: The size of each part's rounding error, once ``weights`` has been needed.
    """

    def __init__(self, inverse: Inverse, state: np.ndarray, step: np.ndarray) -> None:
        self._inverse, self._ends = inverse, (state, state - step)
        self.rounding = np.zeros(len(inverse.system.parts))

    @cached_property
    def weights(self) -> np.ndarray:
        """Those of a norm for all parts together. A part that is still zero has no say in it."""
        inverse = self._inverse
        if len(self.rounding) == 1:
            return inverse.weights
        uncertainty = inverse.sizes(inverse.uncertainty(self._ends[1]))
        self.rounding = NOISE_MARGIN * EPSILON * np.nan_to_num(uncertainty, posinf=0)
        sizes = np.maximum(*map(inverse.sizes, self._ends))
        units = np.where(sizes > self.rounding, sizes + self.rounding / TOLERANCE, np.inf)
        return inverse.weights / units[inverse.system.owners]

    def negligible(self, state: np.ndarray) -> np.ndarray:
        return TOLERANCE * self._inverse.sizes(state) + self.rounding

    def has_converged(self, step: np.ndarray, state: np.ndarray) -> bool:
        sizes = self._inverse.sizes(step)
        return bool((np.isfinite(sizes) & (sizes <= self.negligible(state))).all())

    def is_near_rounding(self, step: np.ndarray, state: np.ndarray) -> bool:
        allowed = ROUNDING_FLOOR * self._inverse.sizes(state) + NOISE_MARGIN * self.rounding
        return bool((self._inverse.sizes(step) <= allowed).all())

    def contraction(self, following: np.ndarray, step: np.ndarray) -> float:
        return float(np.linalg.norm(self.weights * following) / np.linalg.norm(self.weights * step))


@dataclass
class Newton:
    """Solves one sample after another.

    Each sample is solved with its own Jacobians, so that neither the solution found nor the
    refusal of a singular one depends on the samples before it.

    Attributes:
        restricted: Applies the constraints to a Jacobian.
        iterations: The Jacobians inverted so far.
    """

    assembler: Assembly
    signature: Signature
    restricted: Callable[[sp.csr_array], System]
    iterations: int = 0
    _inverse: Inverse | None = None
    _inverted_at: list[np.ndarray] = field(default_factory=list)
    _rounding: np.ndarray = field(init=False)
    _rows: list[np.ndarray | None] = field(default_factory=list)

    @np.errstate(all="ignore")  # A trial step may overflow; it is rejected.
    def solve(
        self, inputs: Sample, guess: np.ndarray, imposed: np.ndarray, stable: bool = False
    ) -> np.ndarray:
        """The solution from ``guess``; ``imposed`` is the same with its Dirichlet values.

        With ``stable``, one that is a saddle of an energy gives way to a minimum, if there is one.
        """
        self.assembler.set_inputs(inputs)
        try:
            state, system = self._iterate(imposed)
        except SolveError as failure:
            if self.assembler.is_linear:
                raise
            try:
                state, system = self._recover(guess, imposed)
            except SolveError:
                raise failure from None
        if stable and not self.assembler.is_linear and self._is_unstable():
            unstable = self._without_noise(state)
            if not self._starts_stable(inputs, imposed):
                return unstable
            try:
                state, system = self._settle(imposed)
            except SolveError:
                return unstable
        check_balance(self.assembler, self.signature, system, state)
        return self._without_noise(state)

    def _energy_rows(self, system: System) -> np.ndarray | None:
        """The factors that make the residual an energy's gradient, judging by one Jacobian."""
        if not self._rows:
            has_energy = system.row_factors is not None and not multipliers(system)
            self._rows.append(system.row_factors if has_energy else None)
        return self._rows[0]

    def _is_unstable(self) -> bool:
        """Whether the last Jacobian is that of an energy, and is not definite."""
        if not ((inverse := self._inverse) and can_factorise(self.signature)):
            return False
        rows = self._energy_rows(inverse.system)
        # The first Jacobian may have been symmetric by chance, as that of a fluid at rest is.
        return (
            rows is not None
            and instability(inverse, rows) > 0
            and inverse.system.row_factors is not None
        )

    def _starts_stable(self, inputs: Sample, start: np.ndarray) -> bool:
        """Whether the start is stable, if need be without some input, so that loading buckles it.

        A wave equation is indefinite with no load at all, and has lost no stability.
        """
        try:
            for zeroed in [], *([name] for name in inputs), list(inputs):
                self.assembler.set_inputs(inputs | {name: 0 * inputs[name] for name in zeroed})
                with suppress(SolveError):
                    self._invert(start)
                    if not self._is_unstable():
                        return True
            return False
        finally:
            self.assembler.set_inputs(inputs)

    def _settle(self, imposed: np.ndarray) -> tuple[np.ndarray, System]:
        """The minimum of the energy that lies downhill from the start."""

        def linearize(state: np.ndarray) -> System:
            return self.restricted(self.assembler.jacobian(state))

        start = linearize(imposed)
        if not can_factorise(self.signature) or start.row_factors is None or multipliers(start):
            raise SolveError("there is no energy to descend")
        solved = self._iterate(
            descend(imposed, start.row_factors, self.assembler.residual, linearize)
        )
        if self._is_unstable():
            raise SolveError("no stable solution was found")
        return solved

    def uncertainty(self, inputs: Sample, solution: np.ndarray) -> np.ndarray:
        """``Inverse.uncertainty`` of a sample's solution."""
        self.assembler.set_inputs(inputs)
        return self._invert(solution).uncertainty(solution)

    def _without_noise(self, state: np.ndarray) -> np.ndarray:
        """``state`` with zero for a part that is only the rounding of the other parts' terms."""
        inverse = self._inverse
        if not (inverse and self._rounding.any()):
            return state
        mesh, sizes, cleared = self.signature.mesh, inverse.sizes(state), state.copy()
        # Only an affine cell's Jacobian is exact wherever the cell lies.
        margin = NOISE_MARGIN + (0 if mesh.is_simplex and mesh.degree == 1 else remoteness(mesh))
        for index in np.flatnonzero((sizes > 0) & (sizes <= margin * self._rounding)):
            own = inverse.system.owners == index
            noise = EPSILON * inverse.sizes(inverse.uncertainty(state * ~own))[index]
            if sizes[index] <= margin * NOISE_MARGIN * noise:
                cleared[own & inverse.system.free] = 0
        return cleared

    def _iterate(
        self, state: np.ndarray, most: int | None = None, load: Load = 0.0
    ) -> tuple[np.ndarray, System]:
        """The state whose residual is ``load``, and the last Jacobian.

        It goes on while any part's residual or correction keeps falling to new lows.
        """
        residual = self.assembler.residual(state) - load
        if not np.isfinite(residual).all():
            raise SolveError("the residual is NaN or infinite")
        lows, count, last_progress = np.array(np.inf), 0, 0
        while count != most and count < last_progress + PATIENCE:
            inverse, count = self._invert(state), count + 1
            step = inverse.correction(residual, negligible=TOLERANCE * inverse.sizes(state))
            state, residual, converged = self._descend(inverse, state, residual, step, load)
            if converged:
                return state, inverse.system
            system = inverse.system
            sizes = np.append(system.norms(step), system.norms(self.signature.restrict(residual)))
            if (fallen := (sizes > 0) & (sizes < PROGRESS * lows)).any():
                lows, last_progress = np.where(fallen, sizes, lows), count
        raise SolveError(f"Newton's method did not converge in {count} iterations")

    def _recover(self, guess: np.ndarray, imposed: np.ndarray) -> tuple[np.ndarray, System]:
        with suppress(SolveError):
            return self._step_loads(guess, imposed)
        for start in self._other_starts(imposed):
            with suppress(SolveError):
                return self._iterate(start)
        return self._settle(imposed)

    def _other_starts(self, state: np.ndarray) -> Iterator[np.ndarray]:
        """A degenerate equation has no Jacobian where the state is flat, nor has a loose body.

        So one start is rough, and two are shifted either way until something holds them.
        """
        rng, parts = np.random.default_rng(0), self.signature.stacked_parts()
        rough, level = rng.random(len(state)), np.empty(len(state))
        for part in parts:
            level[part.dofs] = rng.uniform(0.5, 1, part.components)
        for shape in rough, level, -level:
            start = state.copy()
            for part in parts:
                direction = np.zeros(len(state))
                direction[part.dofs] = shape[part.dofs] * part.units
                direction = self.signature.expand(direction)
                start += self._amplitude(state, direction) * direction
            yield start

    def _amplitude(self, state: np.ndarray, direction: np.ndarray) -> float:
        """The multiple of ``direction`` that changes its own equations' residual by its size."""
        rows = direction != 0

        def residual(amplitude: float) -> np.ndarray:
            return self.assembler.residual(state + amplitude * direction)[rows]

        # The residual need not exist at the state itself.
        present = np.abs(state[rows]).max(initial=0)
        low, high = max(1e-8 * present, 1 / EXTREME), EXTREME
        base = residual(low)
        while high > 1.01 * low:
            middle = np.sqrt(low * high)
            is_weak = np.linalg.norm(residual(middle) - base) < np.linalg.norm(base)
            low, high = (middle, high) if is_weak else (low, middle)
        return max(present, high if high < EXTREME else 0.0)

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
                fixed = imposed + self.signature.expand(state - imposed)
                return np.where(system.free, state, fixed), system

    def _invert(self, state: np.ndarray) -> Inverse:
        arguments = self.assembler.jacobian_arguments(state)
        inverse, self._inverse = self._inverse, None  # One that fails is not used again.
        if not (inverse and all(map(np.array_equal, arguments, self._inverted_at, strict=False))):
            inverse = inverse_of(self.restricted(self.assembler.jacobian(state)), inverse)
            self.iterations += 1
        self._inverse, self._inverted_at = inverse, arguments
        return inverse

    def _descend(
        self,
        inverse: Inverse,
        state: np.ndarray,
        residual: np.ndarray,
        step: np.ndarray,
        load: Load,
    ) -> tuple[np.ndarray, np.ndarray, bool]:
        """One Newton step, then Broyden's with the same factors for as long as they converge fast.

        Progress is judged by the size of the next correction (Deuflhard's monotonicity test),
        which unlike the residual's does not depend on how the equations are scaled.
        """
        damping, secants, yardstick = 1.0, _Secants(), _Yardstick(inverse, state, step)

        def tried(trial: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """The residual there, and the correction for it."""
            residual = self.assembler.residual(trial) - load
            if not np.isfinite(residual).all():
                return residual, np.full_like(residual, np.inf)
            return residual, inverse.correction(residual, negligible=yardstick.negligible(trial))

        while not yardstick.has_converged(step, state):
            trial = state - damping * step
            trial_residual, following = tried(trial)
            following = secants.updated(following, step)
            if yardstick.has_converged(following, trial):
                state, residual = trial, trial_residual
                break
            if (contraction := yardstick.contraction(following, step)) <= 1 - damping / 4:
                state, residual = trial, trial_residual
                if damping < 1 or contraction > SLOWEST_CONTRACTION:
                    return state, residual, False
                step = secants.next_step(following, step, yardstick.weights)
            elif secants.steps:
                return state, residual, False
            elif yardstick.is_near_rounding(step, state):
                break
            else:
                if damping == 1 and len(yardstick.rounding) > 1 and np.isfinite(contraction):
                    # A part that another drives nonlinearly shows its size one step late.
                    further, both = trial - following, step + following
                    trial_residual, following = tried(further)
                    if _Yardstick(inverse, state, both).contraction(following, both) < 1 / 2:
                        return further, trial_residual, False
                if (damping := damping / 2) < 1e-8:
                    raise SolveError("Newton's method found no step that reduces the residual")
        self._rounding = yardstick.rounding
        return state, residual, True
