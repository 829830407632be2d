"""The loss of a network on a time step's modes."""

import numpy as np
import torch
from torch import Tensor, nn

from fxpils.base import BaseProblem
from fxpils.core.maps import Table
from fxpils.core.spaces import Fields
from fxpils.inputs.reduction import Reduction


class ProjectedLoss(nn.Module):
    """½ eᵀGe, where e is Pr projected onto the modes, and G weighs it by what it grows into.

    The projection of P is a dense matrix with a row for each mode, so no step applies P itself.
    The gradient takes e for the prediction's own error. For a linear step that is exact, and it
    needs no backward pass through the form.
    """

    description = "LU factorisation, projected onto the modes"

    def __init__(self, problem: BaseProblem, reduction: Reduction) -> None:
        super().__init__()
        self.problem, fixed = problem, np.flatnonzero(~problem.signature.free)
        self._tests, self._norm = Table(reduction.tests.T), Table(reduction.norm)
        self._projection = Table(reduction.projection)
        self._fixed, self._at_fixed = Table(fixed), Table(reduction.projection[:, fixed].T)

    def forward(self, solution: Fields, inputs: Fields) -> Tensor:
        return self.per_sample(solution, inputs).mean()

    def per_sample(self, solution: Fields, inputs: Fields) -> Tensor:
        solution, inputs = self.problem.checked(solution, inputs)
        signature = self.problem.signature
        state = signature.stack(solution)
        with torch.no_grad():
            residual = signature.stack(self.problem.discrete.residual(solution, inputs))
            error = residual @ self._tests.like(state)
            if len(self._fixed.values):
                kinks = state - signature.stack(signature.impose(solution, inputs))
                error = error + kinks[:, self._fixed.like(state)] @ self._at_fixed.like(state)
            weighted = error @ self._norm.like(state)
            value = (error * weighted).sum(dim=1) / 2
            slope = weighted.nan_to_num(0, 0, 0) @ self._projection.like(state)
        work = torch.linalg.vecdot(slope, state)
        return value + (work - work.detach())
