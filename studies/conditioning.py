"""Condition numbers of the losses, and how they grow as the mesh is refined."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

import fxpils as fx
from fxpils.core import batches
from fxpils.core.maps import TwoWayMap
from fxpils.core.system import System
from fxpils.solvers.conditioning import condition_number
from fxpils.solvers.methods import LU
from fxpils.solvers.preconditioners import block_norm
from studies.data import Spec, problem_of
from studies.methods import Blend
from studies.page import Page
from studies.runner import Runner


class PublishedNorm(TwoWayMap):
    """diag(A⁻¹, ω / diag(M_p)). The library's second block comes from the Jacobian instead."""

    def __init__(self, system: System, weight: float) -> None:
        self._blocks: Any = block_norm(system, LU, weight).norm()
        pressure = system.parts[-1]
        self._dofs, self._weights = pressure.dofs.ravel(), weight / pressure.mass.diagonal()

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        y = self._blocks.apply(x)
        y[:, self._dofs] = x[:, self._dofs] * x.new_tensor(self._weights)
        return y


class Condition(NamedTuple):
    """A loss whose Hessian is to be measured; ``value`` is a blend's share or a Schur weight."""

    spec: Spec
    loss: str
    value: float = 16.0

    def measure(self) -> float:
        problem = problem_of(self.spec)
        system = problem.linearize(*(batches.select(f, [0]) for f in problem.survey().typical()))
        inverse = norm = None
        if self.loss == "blend":
            inverse = Blend(problem, self.value)
        elif self.loss == "block norm":  # With the exact inverse of the velocity's block.
            norm = block_norm(system, LU, self.value).norm()
        elif self.loss == "published block norm":
            norm = PublishedNorm(system, self.value)
        elif self.loss != "plain":
            cycle = fx.PreconditionedLoss(problem, "gmg", "euclidean").metric.preconditioners[0]
            inverse, norm = (None, cycle) if self.loss == "weighted" else (cycle, None)
        return condition_number(system, inverse, norm)


def conditioning(runner: Runner) -> Page:
    """The condition number against h."""
    grids = {1 / (n - 1): Spec("poisson", n, 10) for n in runner.sizes.condition_nodes}
    meshes = {h: Spec("stokes", h, 10) for h in runner.sizes.condition_sizes}
    families = {
        "Poisson, plain": ("plain", grids, -4),
        "Poisson, V-cycle as B": ("weighted", grids, -2),
        "Poisson, V-cycle as P": ("preconditioned", grids, 0),
        "Stokes, plain": ("plain", meshes, -4),
        "Stokes, block norm": ("block norm", meshes, -2),
    }
    rows, curves = [], {}
    for name, (loss, specs, theory) in families.items():
        numbers = runner.cache.map(Condition.measure, [Condition(s, loss) for s in specs.values()])
        slope = np.polyfit(np.log(list(specs)), np.log(numbers), 1)[0]
        row = {"Loss": name, "h": list(specs), "κ": [f"{number:.3g}" for number in numbers]}
        rows.append(row | {"Fitted power of h": f"{slope:.2f}", "Theory": theory})
        curves[name] = (list(specs), numbers)
    notes = (
        "κ is the condition number of the loss's Hessian in the free nodal values. The block norm "
        "has the exact inverse of the velocity's block, and the Schur weight 16."
    )
    return Page("Condition number against h", notes, rows, curves, "h", "κ")
