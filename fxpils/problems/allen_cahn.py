"""One convex–concave time step of the Allen–Cahn equation on the unit square."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import ufl
from dolfinx import fem
from torch import Tensor

import fxpils as fx
from fxpils.problems.poisson import clamped_square

EPSILON, TIME_STEP = 32.0, 0.01
FINAL_TIME = 1.0
BOUND = 1.25
"""The solution stays within ±1; a roll-out that stays within this counts as bounded."""


def allen_cahn(nodes: int = 129, modes: int = 4) -> fx.Problem:
    """Learn a time step of the Allen–Cahn equation.

    The cubic term is integrated with 2 × 2 Gauss points, where the paper takes it at the nodes.

    Args:
        nodes: The number of nodes along each side.
        modes: The number of sine modes of the initial state along each axis.
    """
    V, zero = clamped_square(nodes)
    u, u_old, v = fem.Function(V, name="u"), fem.Function(V), ufl.TestFunction(V)
    rate = (u - u_old) / TIME_STEP + EPSILON**2 * (u**3 - u_old)
    F = (rate * v + ufl.dot(ufl.grad(u), ufl.grad(v))) * ufl.dx(degree=3)
    initial = fx.SineSeries(u_old, modes=modes, amplitude=np.pi / modes**2)
    return fx.Problem(F, u, bcs=[zero], inputs={"u_old": initial}, feedback={"u_old": "u"})


def report(
    problem: fx.Problem, operator: fx.Operator, folder: Path, samples: int = 3
) -> dict[str, Any]:
    """Follow a few test samples' free roll-outs to the final time, and plot error and energy."""
    tested = operator.metrics.get("tested_samples", 0)
    inputs = next(problem.test_batches(min(samples, tested)), None)
    if inputs is None:
        return {}
    u, steps = problem.unknowns["u"], round(FINAL_TIME / TIME_STEP)
    density = ufl.dot(ufl.grad(u), ufl.grad(u)) / 2 + EPSILON**2 / 4 * (1 - u**2) ** 2
    energy = problem.functional(density * ufl.dx(degree=3))
    square = problem.functional(u**2 * ufl.dx)
    predicted = operator.rollout(inputs, steps)["u"].unbind(1)
    exact = [state["u"] for state in problem.trajectory(inputs, steps)]

    def over_time(functional: Any, states: Iterable[Tensor]) -> Tensor:
        return torch.stack([functional({"u": state}, inputs) for state in states])

    missed = over_time(square, map(torch.sub, predicted, exact, strict=True))
    errors = (missed / over_time(square, exact)).sqrt().mean(dim=1)
    times = TIME_STEP * np.arange(1, steps + 1)
    energies = {
        "operator": (times, over_time(energy, predicted).mean(dim=1)),
        "finite elements": (times, over_time(energy, exact).mean(dim=1)),
    }
    fx.plot_curves(folder / "long_error.png", {"u": (times, errors)}, "time", "mean relative error")
    fx.plot_curves(folder / "long_energy.png", energies, "time", "mean energy", logy=False)
    largest = float(torch.stack(predicted).abs().max())
    return {
        "long_rollout": {
            "time": FINAL_TIME,
            "samples": len(inputs["u_old"]),
            "final_error": float(errors[-1]),
            "final_energy": {name: float(curve[-1]) for name, (_, curve) in energies.items()},
            "largest_value": largest,
            "bounded": largest <= BOUND,
        }
    }
