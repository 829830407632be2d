"""Reference solves: a damped Newton method on DOLFINx's assembly and a direct solver."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from fxpils.discrete.signature import Signature
from fxpils.errors import InputError, SolveError
from fxpils.fem.assembler import Assembler, Sample
from fxpils.preconditioners.factorisation import Factorisation
from fxpils.preconditioners.system import System

TOLERANCE = 1e-10
ROUNDING_FLOOR = 1e-6  # An ill-conditioned problem stalls between the two.
MOST_ITERATIONS = 60
# Interpolated boundary data misses a conservation law by a discretisation error. More is a mistake.
LARGEST_IMBALANCE = 1e-3


def restricted(matrix: sp.csr_array, signature: Signature) -> System:
    """``matrix`` with zeros in the rows and columns of the Dirichlet dofs."""
    system = System(matrix, signature)
    matrix.data *= np.repeat(system.free, np.diff(matrix.indptr)) & system.free[matrix.indices]
    return system


@dataclass
class Newton:
    """Solves one sample after another.

    Attributes:
        iterations: The Jacobians factorised so far.
    """

    assembler: Assembler
    signature: Signature
    iterations: int = 0
    _constant: Factorisation | None = None

    def solve(self, inputs: Sample, state: np.ndarray) -> np.ndarray:
        """The solution from the guess ``state``, which has the right Dirichlet values."""
        self.assembler.set_inputs(inputs)
        residual = self.assembler.residual(state)
        if not np.isfinite(residual).all():
            raise SolveError("the residual is NaN or infinite")
        for _ in range(MOST_ITERATIONS):
            inverse = self._factorise(state)
            state, residual, converged = self._descend(inverse, state, residual)
            if converged:
                self._check_balance(inverse.system, state, residual)
                return state
        raise SolveError(f"Newton's method did not converge in {MOST_ITERATIONS} iterations")

    def _factorise(self, state: np.ndarray) -> Factorisation:
        if self._constant:
            return self._constant
        inverse = Factorisation(restricted(self.assembler.jacobian(state), self.signature))
        self.iterations += 1
        self._constant = None if self.assembler.jacobian_reads else inverse
        return inverse

    def _descend(
        self, inverse: Factorisation, state: np.ndarray, residual: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, bool]:
        """One Newton step, then more with the same factors for as long as they converge fast.

        Progress is judged by the size of the next correction (Deuflhard's monotonicity test),
        which unlike the residual's does not depend on how the equations are scaled.
        """
        step, damping, fresh = inverse.correction(residual), 1.0, True
        while (size := inverse.size(step)) > TOLERANCE * inverse.size(state):
            trial = state - damping * step
            trial_residual = self.assembler.residual(trial)
            finite = np.isfinite(trial_residual).all()
            following = inverse.correction(trial_residual) if finite else np.inf * inverse.weights
            contraction = inverse.size(following) / size
            if contraction <= 1 - damping / 4:
                state, residual, step, fresh = trial, trial_residual, following, False
                if contraction > 0.2:
                    return state, residual, False
            elif not fresh:
                return state, residual, False
            elif size <= ROUNDING_FLOOR * inverse.size(state):
                break
            elif (damping := damping / 2) < 1e-8:
                raise SolveError("Newton's method found no step that reduces the residual")
        return state, residual, True

    def _check_balance(self, system: System, state: np.ndarray, residual: np.ndarray) -> None:
        if not system.gauge:
            return
        # Compare each mode's net residual with the terms that should have cancelled in it.
        interior = system.jacobian @ state
        modes = system.gauge.modes.matrix.T
        terms = np.abs(residual - interior) + ROUNDING_FLOOR * abs(system.jacobian) @ np.abs(state)
        if (np.abs(modes @ residual) > LARGEST_IMBALANCE * (modes @ terms)).any():
            raise InputError(
                "The problem has no solution: a constant is undetermined (enclosed flow or pure "
                "Neumann conditions), but the sources and boundary fluxes do not sum to zero. "
                "Remove their mean, or add a Dirichlet condition or an outlet."
            )
