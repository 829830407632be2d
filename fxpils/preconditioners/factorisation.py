"""A direct solver that notices a singular matrix."""

import numpy as np
import torch

from fxpils.errors import SolveError
from fxpils.preconditioners.methods import LU
from fxpils.preconditioners.petsc import PetscSolver
from fxpils.preconditioners.system import System, balanced


class Factorisation:
    """The exact inverse of a Jacobian, on the residuals that a solution can explain."""

    def __init__(self, system: System) -> None:
        if not np.isfinite(system.jacobian.data).all():
            raise SolveError("the Jacobian is NaN or infinite")
        self.system = system
        self.weights = np.sqrt(system.stiffness)
        matrix = system.regular(pin=True)
        self._solver = PetscSolver(balanced(matrix, system.stiffness), LU.options)
        probe = np.random.default_rng(0).standard_normal(len(self.weights)) / self.weights
        missed = self._solve(matrix @ probe)[0] - probe
        if self._solver.failed or not self.size(missed) < 1e-3 * self.size(probe):
            raise SolveError(
                "the problem is singular. Check that the boundary conditions hold every rigid "
                "motion, that each unknown has an equation everywhere, and that the initial "
                "values of a nonlinear problem's unknown give an invertible Jacobian"
            )

    def _solve(self, residual: np.ndarray, transpose: bool = False) -> np.ndarray:
        return self._solver.solve(residual[None] / self.weights, transpose) / self.weights

    def size(self, vector: np.ndarray) -> float:
        """A norm of a correction that does not depend on the units of its parts."""
        return float(np.linalg.norm(self.weights * vector))

    def correction(self, residual: np.ndarray, transpose: bool = False) -> np.ndarray:
        residual, gauge = residual * self.system.free, self.system.gauge
        if gauge:
            residual = residual - gauge.means.matrix.T @ (gauge.modes.matrix.T @ residual)
        step = self._solve(residual, transpose)
        return (gauge.remove(torch.from_numpy(step)).numpy() if gauge else step)[0]
