"""How well the error estimate tracks the true error, what it costs, and what polishing saves.

The true error is the distance from ``problem.solve``. Times are processor time for one sample,
on one thread. Samples for which Newton's method fails are left out.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import tyro

import fxpils as fx
from benchmarks.measure import print_table
from benchmarks.problems import RUNS, from_script, relative_errors, trained
from fxpils.core import batches
from fxpils.core.spaces import Fields

# For each problem, the keywords of a distribution unlike that of training, and factors on it.
OUTSIDE: dict[str, tuple[dict[str, Any], dict[str, float]]] = {
    "stokes": ({"modes": 20}, {"f": 4.0}),
    "darcy": ({"length": 0.1}, {"k": 1.5}),
    "cavity": ({"reynolds": (500, 800)}, {}),
}


def timed(problem: fx.Problem, function: Callable[..., Any], *args: Any) -> tuple[Any, float, int]:
    """The result, its CPU time and the Jacobians that were inverted for it."""
    start, before = time.process_time(), problem.newton.iterations
    return function(*args), time.process_time() - start, problem.newton.iterations - before


def is_solvable(problem: fx.Problem, inputs: Fields, prediction: Fields, row: int) -> bool:
    try:
        for guess in None, batches.select(prediction, [row]):
            problem.solve(batches.select(inputs, [row]), guess)
    except fx.SolveError:
        return False
    return True


def measure(problem: fx.Problem, operator: fx.Operator, inputs: Fields) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore", category=fx.RangeWarning):
        prediction = operator(inputs, extrapolate=True)
    drawn = batches.batch_size(inputs)
    rows = [row for row in range(drawn) if is_solvable(problem, inputs, prediction, row)]
    inputs, prediction = batches.select(inputs, rows), batches.select(prediction, rows)
    first = [batches.select(fields, [0]) for fields in (prediction, inputs)]
    problem.estimate_error(*first)  # Its first call builds a preconditioner.

    estimates, estimating, _ = timed(problem, problem.estimate_error, prediction, inputs)
    exact, solving, cold = timed(problem, problem.solve, inputs)
    _, polishing, warm = timed(problem, problem.solve, inputs, prediction)

    truth = relative_errors(problem, prediction, exact)
    ratios = torch.cat([estimates[name] / truth[name] for name in estimates])
    return {
        "Samples": len(rows),
        "True error, %": [100 * float(values.mean()) for values in truth.values()],
        "Estimate / truth": f"{ratios.min():.2f} to {ratios.max():.2f}",
        "Estimate, ms": 1e3 * estimating / len(rows),
        "Solve, ms": 1e3 * solving / len(rows),
        "From the prediction, ms": 1e3 * polishing / len(rows),
        "Jacobians a solve, without and with it": [cold / len(rows), warm / len(rows)],
    }


def inside_and_outside(name: str, folder: Path, samples: int) -> Iterator[dict[str, Any]]:
    problem, (keywords, factors) = from_script(name), OUTSIDE[name]
    operator = fx.load(folder).on(problem)
    usual = problem.sample(samples, seed=1)
    yield {"Problem": name, "Inputs": "as in training", **measure(problem, operator, usual)}
    drawn = from_script(name, **keywords).sample(samples, seed=2)
    unusual = {n: factors.get(n, 1) * values for n, values in drawn.items()}
    changes = [f"{n} = {v}" for n, v in keywords.items()]
    changes += [f"{n} times {factor:g}" for n, factor in factors.items()]
    yield {"Problem": name, "Inputs": changes, **measure(problem, operator, unusual)}


def main(
    stokes: Path | None = RUNS / "stokes",
    darcy: Path | None = RUNS / "darcy",
    cavity: Path | None = RUNS / "cavity",
    samples: int = 64,
) -> None:
    """Test the estimate on each problem's default mesh, in and outside the training distribution.

    Args:
        stokes: The folder of a run of scripts/stokes.py, which is trained if it holds no operator.
            None leaves the problem out.
        darcy: The same for scripts/darcy.py.
        cavity: The same for scripts/cavity.py.
        samples: The number of samples from each distribution.
    """
    folders = trained({"stokes": stokes, "darcy": darcy, "cavity": cavity})
    torch.set_num_threads(1)
    print_table(row for run in folders.items() for row in inside_and_outside(*run, samples))


if __name__ == "__main__":
    tyro.cli(main)
