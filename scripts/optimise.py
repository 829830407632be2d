"""Find the lightest bracket under a stress limit with the operator, and confirm it by a solve."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import tyro
from bracket_design import BRACKET, FORCES, RANGES, elasticity
from dolfinx import fem
from scipy.optimize import minimize

import fxpils as fx

Vector = tuple[float, float, float]


def lightest(operator: fx.Operator, force: Vector, limit: float) -> dict[str, float]:
    """The dimensions that SciPy finds. Its variables run from 0 to 1 over their ranges."""
    low, high = torch.tensor(list(RANGES.values()), dtype=torch.float64).T

    def dimensions(x: np.ndarray | torch.Tensor) -> dict[str, torch.Tensor]:
        return dict(zip(RANGES, low.lerp(high, torch.as_tensor(x)), strict=True))

    def mass(x: torch.Tensor) -> torch.Tensor:
        return operator(dimensions(x) | {"force": force}, only="mass")["mass"].sum()

    def margin(x: torch.Tensor) -> torch.Tensor:
        return 1 - operator(dimensions(x) | {"force": force}, only="stress")["stress"].max() / limit

    def with_gradient(f: Callable) -> dict:
        return {
            "fun": lambda x: f(x).item(),
            "jac": lambda x: torch.autograd.functional.jacobian(f, torch.tensor(x)).numpy(),
        }

    found = minimize(
        **with_gradient(mass),
        x0=np.full(len(RANGES), 0.5),
        method="SLSQP",
        bounds=[(0, 1)] * len(RANGES),
        constraints={"type": "ineq", **with_gradient(margin)},
    )
    if not found.success:
        sys.exit(f"SciPy found no bracket: {found.message}. Raise the limit, or lower the force.")
    return {name: value.item() for name, value in dimensions(found.x).items()}


def solved(design: dict[str, float], force: Vector, refinement: float) -> dict[str, torch.Tensor]:
    """The outputs of a finite-element solve on a mesh that gmsh makes for that design."""
    domain = fx.read_mesh(BRACKET, parameters=design | {"refinement": refinement})
    load, inputs = fem.Constant(domain.mesh, np.zeros(3)), {"force": force}
    F, u, bcs, outputs = elasticity(domain, load)
    problem = fx.Problem(F, u, bcs, {"force": fx.Uniform(load, *FORCES)}, outputs=outputs)
    return problem.evaluate(problem.solve(inputs), inputs)


def optimise(
    run: Path,
    /,
    limit: float = 1.8e8,
    force: Vector = (0, 300, -1500),
    refinement: float = 1.5,
    picture: Path | None = None,
) -> dict[str, float]:
    """Minimise the mass over the thickness, the fillet and the hole.

    Args:
        run: The folder of a run of bracket_design.py.
        limit: The highest von Mises stress, in Pa.
        force: The force on the tip, in N.
        refinement: The factor by which the confirming mesh's cells are smaller than usual.
        picture: An image file for the predicted stress in the result.
    """
    operator = fx.load(run).requires_grad_(False)
    start = time.perf_counter()
    design = lightest(operator, force, limit)
    report = {"Search (s)": time.perf_counter() - start}
    report |= {f"{name.capitalize()} (mm)": 1e3 * value for name, value in design.items()}

    inputs = design | {"force": force}
    predicted = operator(inputs, only=["stress", "mass"])
    if picture:
        fx.plot_fields(picture, operator, predicted, inputs)
    for how, results in {
        "predicted": predicted,
        "solved": solved(design, force, refinement),
    }.items():
        report[f"Mass, {how} (g)"] = 1e3 * results["mass"].item()
        report[f"Peak stress, {how} (MPa)"] = results["stress"].max().item() / 1e6
    for name, value in report.items():
        print(f"{name:<30} {value:7.2f}")
    return report


if __name__ == "__main__":
    tyro.cli(optimise)
