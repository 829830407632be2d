"""PINO's loss (Li et al., 2024): the strong residual by central differences."""

import numpy as np
import torch
from torch import Tensor, nn

from fxpils.base import BaseProblem
from fxpils.baselines.equation import Equation, Jet, input_dofs
from fxpils.core.lattice import grid_of
from fxpils.core.maps import Table
from fxpils.core.spaces import Fields
from fxpils.errors import InputError


class DifferenceLoss(nn.Module):
    """The mean square of the strong residual at the interior nodes of a uniform grid."""

    description = "none (PINO: the strong form by central differences)"

    def __init__(self, problem: BaseProblem, equation: Equation) -> None:
        super().__init__()
        self._signature, self._equation = problem.signature, equation
        part, *others = self._signature.stacked_parts()
        grid = grid_of(part, "PINO", "Use the loss 'pi-deeponet' on this mesh.")
        self._spacings = [float(np.diff(ticks).mean()) for ticks in grid.ticks]
        uniform = all(np.ptp(np.diff(ticks)) < 1e-8 * np.ptp(ticks) for ticks in grid.ticks)
        interior = grid.nodes[(slice(1, -1),) * grid.nodes.ndim].ravel()
        self._inputs = input_dofs(self._signature, interior)
        free = np.flatnonzero(self._signature.constraints[part.name].free)
        if others or not uniform or not np.array_equal(free, np.sort(part.dofs[interior], None)):
            raise InputError(
                "PINO's differences need one unknown on a uniform grid, with Dirichlet values on "
                "the whole boundary. Use the preconditioned loss for this problem."
            )
        self._name, self._dofs = part.name, Table(part.dofs[grid.nodes])

    def per_sample(self, solution: Fields, inputs: Fields) -> Tensor:
        values = self._signature.impose(solution, inputs)[self._name]
        grid = values[:, self._dofs.like(values)]

        def shifted(axis: int, step: int) -> Tensor:
            window = [slice(1, -1)] * len(self._spacings)
            window[axis] = slice(1 + step, step - 1 or None)
            return grid[:, *window].flatten(1, -2)

        centre, slopes, curvatures = shifted(0, 0), [], []
        for axis, h in enumerate(self._spacings):
            before, after = shifted(axis, -1), shifted(axis, 1)
            slopes.append((after - before) / (2 * h))
            curvatures.append((after - 2 * centre + before) / h**2)
        jet = Jet(centre, torch.stack(slopes, dim=3), torch.stack(curvatures).sum(dim=0))
        given = {name: inputs[name][:, dofs.like(values)] for name, dofs in self._inputs.items()}
        return self._equation.mean_square(**{self._name: jet}, **given)
