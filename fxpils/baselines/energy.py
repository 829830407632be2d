"""The energy of a symmetric positive definite problem, in a polynomial's inner product."""

import numpy as np
import torch
from scipy.sparse.linalg import splu
from torch import Tensor, nn

from fxpils.base import BaseProblem
from fxpils.core import batches
from fxpils.core.maps import SparseMap
from fxpils.core.spaces import Fields
from fxpils.errors import InputError


def require_one_matrix(problem: BaseProblem, method: str) -> None:
    if problem.solver.reads or len(problem.signature.stacked_parts()) > 1:
        raise InputError(
            f"{method} needs a linear problem with one unknown and the same matrix for every "
            "sample, such as Poisson's. Use the preconditioned loss for this one."
        )


class EnergyLoss(nn.Module):
    """Descends ½ uᵀPAu − bᵀPu, where P is a Chebyshev polynomial in A, which commutes with it.

    That energy is negative near its unknown minimum. So a sample's value is ½ |Pr|², which
    vanishes there, while its gradient is the energy's, Pr.

    Args:
        problem: A problem with one symmetric positive definite matrix A.
        degree: The polynomial's degree. Zero gives the plain energy.
    """

    def __init__(self, problem: BaseProblem, degree: int = 16) -> None:
        super().__init__()
        require_one_matrix(problem, "The energy loss")
        system = problem.solver.linearize(
            *(batches.select(f, [0]) for f in problem.survey().typical())
        )
        matrix, free = system.jacobian, system.free
        # With a symmetric ordering and no pivoting, the pivots have the eigenvalues' signs.
        options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0}
        if (
            system.row_factors is None
            or system.gauge
            or splu(matrix[free][:, free].tocsc(), **options).U.diagonal().min() <= 0
        ):
            raise InputError(
                "The matrix is not symmetric positive definite, so the solution minimises no "
                "energy. Use the preconditioned loss."
            )
        if degree < 0:
            raise InputError(f"The polynomial's degree is {degree}; it must not be negative.")
        self.description = f"Chebyshev polynomial of degree {degree}, in the energy"
        self._problem, self._degree = problem, degree
        self._matrix = SparseMap(matrix)
        self._highest = float(np.abs(matrix).sum(axis=1).max())  # No eigenvalue is larger.

    def polynomial(self, residual: Tensor) -> Tensor:
        """Chebyshev's iteration for the part of the spectrum that its steps can reach."""
        lowest = self._highest / (self._degree + 2) ** 2
        centre, radius = (self._highest + lowest) / 2, (self._highest - lowest) / 2
        total = step = residual / centre
        ratio = radius / centre
        for _ in range(self._degree):
            residual = residual - self._matrix.apply(step)
            previous, ratio = ratio, 1 / (2 * centre / radius - ratio)
            step = ratio * previous * step + 2 * ratio / radius * residual
            total = total + step
        return total

    def per_sample(self, solution: Fields, inputs: Fields) -> Tensor:
        stack = self._problem.signature.stack
        with torch.no_grad():
            gradient = self.polynomial(
                stack(self._problem.discrete.residual(*self._problem.checked(solution, inputs)))
            )
        u = stack(solution)
        return (gradient * (gradient / 2 + (u - u.detach()))).sum(dim=1)
