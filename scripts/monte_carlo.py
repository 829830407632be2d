"""The mean pressure of Darcy flow over random permeabilities, with a confidence interval.

Many predictions take the noise out of the mean, and a few solves take the operator's bias out.
"""

from pathlib import Path

import torch
import tyro
import ufl
from darcy import darcy
from scipy import stats

import fxpils as fx


def monte_carlo(
    run: Path, /, samples: int = 10_000, solves: int = 32, size: float | None = None, seed: int = 0
) -> tuple[float, float]:
    """Estimate the expected integral of the pressure.

    Args:
        run: The folder of a run of darcy.py.
        samples: The number of predictions.
        solves: The number of finite-element solves, each paired with a prediction.
        size: The element size.
        seed: The seed of the samples.
    """
    if min(samples, solves) < 2:
        raise SystemExit("An interval needs at least two samples and two solves.")
    problem = darcy(size=size)
    operator = fx.load(run).on(problem)
    total_pressure = problem.functional(problem.unknowns["u"] * ufl.dx)
    seeds = iter(range(seed << 32, (seed + 1) << 32))  # Every batch is independent of the others.

    chunks = []
    for start in range(0, samples, 500):
        inputs = problem.sample(min(500, samples - start), next(seeds))
        chunks.append(total_pressure(operator(inputs), inputs))
    predicted = torch.cat(chunks).double()

    inputs = problem.sample(solves, next(seeds))
    solved = total_pressure(problem.solve(inputs), inputs)
    differences = solved - total_pressure(operator(inputs), inputs)

    quantile = stats.t.ppf(0.975, min(samples, solves) - 1)
    mean = float(predicted.mean() + differences.mean())
    width = float(quantile * (predicted.var() / samples + differences.var() / solves).sqrt())
    solves_width = quantile * solved.std() / solves**0.5
    print(f"{samples} predictions alone: {predicted.mean():.6f}, bias {-differences.mean():+.6f}")
    print(f"{solves} solves alone: {solved.mean():.6f} ± {solves_width:.6f}")
    print(f"Both: {mean:.6f} ± {width:.6f} (95 % confidence)")
    return mean, width


if __name__ == "__main__":
    tyro.cli(monte_carlo)
