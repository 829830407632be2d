"""How set-up, steps, memory and accuracy change with the number of unknowns.

Each size runs ``fx.train`` with its defaults in a new process. A tiny run of the same problem
comes first, so that neither imports nor the form compiler count, and "added" memory is the peak
beyond that run's. Set-up lasts from before meshing until the first step begins. A step's time is
the median.

``growth`` trains for each of two budgets. The steps to an error are interpolated between them
in logarithms, for the smallest error that both sizes reach. With several unknowns, the error is
the geometric mean of theirs. ``large`` trains briefly, then tests, saves and draws as any run does.
"""

import statistics
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any, Literal
from unittest.mock import patch

import numpy as np
import tyro

from benchmarks.measure import in_new_process, peak_gigabytes, print_table

Name = Literal["darcy", "stokes", "diffusion", "elasticity"]

USUAL = {"darcy": 3_700, "stokes": 4_200, "diffusion": 4_000, "elasticity": 4_000}
LARGE = {"darcy": 1_000_000, "stokes": 1_000_000, "diffusion": 300_000, "elasticity": 300_000}
TINY = 600
COMPARED_SAMPLES = 16


@dataclass
class Run:
    """One call of ``fx.train``: its seconds, gigabytes, each step's loss and its metrics."""

    unknowns: int
    set_up: float
    step: float
    finish: float
    peak: float
    added: float
    losses: list[float]
    metrics: dict[str, Any]

    @property
    def error(self) -> float:
        return statistics.geometric_mean(self.metrics["test_error"].values())


def main(
    growth: tuple[Name, ...] = ("darcy", "stokes"),
    large: tuple[Name, ...] = ("darcy", "diffusion"),
    budgets: tuple[int, int] = (80, 240),
    large_steps: int = 20,
    large_tests: int | None = 2,
    scale: float = 1.0,
) -> None:
    """Print a table for each part.

    Args:
        growth: The problems to train at their usual size and at ten times that.
        large: Those to train with a million unknowns in 2D or 300,000 in 3D, and with a tenth.
        budgets: The two numbers of steps for growth.
        large_steps: The number of steps for large.
        large_tests: Its number of test samples; None takes a run's default.
        scale: A factor on all numbers of unknowns.
    """
    print_table(row for name in growth for row in growth_rows(name, scale * USUAL[name], budgets))
    options = {"steps": large_steps, "test_samples": large_tests}
    print_table(row for name in large for row in large_rows(name, scale * LARGE[name], options))


def growth_rows(name: str, unknowns: float, budgets: tuple[int, int]) -> Iterator[dict[str, Any]]:
    options = [{"steps": steps, "test_samples": COMPARED_SAMPLES} for steps in budgets]
    ladders = [in_new_process(measure, name, int(n * unknowns), options) for n in (1, 10)]
    target = max(longer.error for _, longer in ladders)
    figures = [
        _costs(shorter)
        | {
            f"Error at {budgets[0]} steps (%)": 100 * shorter.error,
            f"At {budgets[1]} (%)": 100 * longer.error,
            "Steps to equal error": steps_to(target, budgets, (shorter.error, longer.error)),
        }
        for shorter, longer in ladders
    ]
    yield from ({"Problem": name} | row for row in figures)
    yield {"Problem": "ratio"} | _ratios(*figures)


def large_rows(name: str, unknowns: float, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    costs = []
    for size in unknowns / 10, unknowns:
        with TemporaryDirectory() as folder:
            (run,) = in_new_process(measure, name, int(size), [options | {"out": folder}])
        costs.append(_costs(run))
        outcome = {
            "First loss": statistics.mean(run.losses[:3]),
            "Last loss": statistics.mean(run.losses[-3:]),
            "Error (%)": 100 * run.error,
            "Tested": run.metrics["tested_samples"],
            "Test and files (s)": run.finish,
        }
        yield {"Problem": name} | costs[-1] | outcome
    yield {"Problem": "ratio"} | _ratios(*costs) | dict.fromkeys(outcome, "")


def steps_to(error: float, budgets: tuple[int, int], errors: tuple[float, float]) -> float:
    """Where the power law through two budgets and their errors reaches ``error``."""
    return float(np.exp(np.polyval(np.polyfit(np.log(errors), np.log(budgets), 1), np.log(error))))


def _costs(run: Run) -> dict[str, Any]:
    return {
        "Unknowns": run.unknowns,
        "Set-up (s)": run.set_up,
        "Step (ms)": 1e3 * run.step,
        "Peak (GB)": run.peak,
        "Added (GB)": run.added,
    }


def _ratios(small: dict[str, Any], large: dict[str, Any]) -> dict[str, Any]:
    return {key: large[key] / small[key] if small[key] else "" for key in small}


def measure(name: str, unknowns: int, runs: list[dict[str, Any]]) -> list[Run]:
    """A run on one problem for each set of options. Only the first's set-up is complete."""
    import fxpils as fx
    from benchmarks import sized
    from fxpils.training.loop import Trainer

    warnings.simplefilter("ignore", fx.TrainingWarning)
    make, take_steps = getattr(sized, name), Trainer.run
    fx.train(make(TINY), steps=1, test_samples=0, quiet=True)
    baseline, measured = peak_gigabytes(), []
    clock: list[float] = []
    losses: list[float] = []

    def timed(trainer: Trainer) -> Iterator[None]:
        clock[:] = [time.perf_counter()]
        for _ in take_steps(trainer):
            clock.append(time.perf_counter())
            yield
        losses[:] = trainer.losses

    start = time.perf_counter()
    problem = make(unknowns)
    for options in runs:
        with patch.object(Trainer, "run", timed):
            metrics = fx.train(problem, quiet=True, **options).metrics
        end, peak = time.perf_counter(), peak_gigabytes()
        times = clock[0] - start, float(np.median(np.diff(clock))), end - clock[-1]
        size = problem.signature.size
        measured.append(Run(size, *times, peak, peak - baseline, list(losses), metrics))
        start = end
    return measured


if __name__ == "__main__":
    tyro.cli(main)
