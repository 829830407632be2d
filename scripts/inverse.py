"""Recover the log-permeability of Darcy flow from a few pressure sensors, through the operator."""

from pathlib import Path

import numpy as np
import torch
import tyro
from darcy import darcy

import fxpils as fx

PRIOR_SAMPLES = 256


def inverse(
    run: Path, /, noise: float = 0.02, steps: int = 100, size: float | None = None, seed: int = 0
) -> dict[str, float]:
    """Find the most probable field given noisy readings, and confirm it with a real solve.

    Args:
        run: The folder of a run of darcy.py.
        noise: The sensors' relative noise.
        steps: The most iterations of L-BFGS.
        size: The element size.
        seed: The seed of the hidden field and of the noise.
    """
    problem = darcy(size=size)
    operator = fx.load(run).on(problem).requires_grad_(False)
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    radii = np.resize([0.28, 0.36, 0.44], len(angles))  # Rings around the disc.
    points = 0.5 + radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    measure = fx.sensors(problem.unknowns["u"], points)

    hidden, prior = problem.sample(1 + PRIOR_SAMPLES, seed)["k"].split([1, PRIOR_SAMPLES])
    exact = measure(problem.solve({"k": hidden})["u"]).float()
    readings = exact * (1 + noise * torch.randn(exact.shape, generator=torch.manual_seed(seed)))

    # With standard normal weights, this sum of samples has the covariance of the prior.
    basis = prior / PRIOR_SAMPLES**0.5
    weights = torch.zeros(1, PRIOR_SAMPLES, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=steps, line_search_fn="strong_wolfe")

    def misfit(pressure: torch.Tensor) -> torch.Tensor:
        return measure(pressure) / readings - 1

    def objective() -> torch.Tensor:
        optimizer.zero_grad()
        pressure = operator.predict({"k": weights @ basis})["u"]
        value = (misfit(pressure) / noise).square().sum() + weights.square().sum()
        value.backward()
        return value

    optimizer.step(objective)
    found = {"k": weights.detach() @ basis}
    pressures = {
        "Misfit of a uniform field": problem.solve({"k": 0 * hidden}),
        "Misfit of the result, predicted": operator(found),
        "Misfit of the result, solved": problem.solve(found),
    }
    report = {name: float(misfit(p["u"]).square().mean().sqrt()) for name, p in pressures.items()}
    report["Error of the field at the nodes"] = float((found["k"] - hidden).norm() / hidden.norm())
    for name, value in report.items():
        print(f"{name:<32} {value:6.1%}")
    return report


if __name__ == "__main__":
    tyro.cli(inverse)
