"""How well the error estimate tracks the true error, what it costs, and what polishing saves."""

import runpy
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tyro

import fxpils as fx
from fxpils.discrete import batches
from fxpils.discrete.fields import Fields

SCRIPTS = Path(__file__).parents[1] / "scripts"

# For each problem, the keywords of a distribution unlike that of training, and factors on it.
OUTSIDE: dict[str, tuple[dict[str, Any], dict[str, float]]] = {
    "stokes": ({"modes": 20}, {"f": 4.0}),
    "darcy": ({"length": 0.1}, {"k": 1.5}),
    "cavity": ({"reynolds": (500, 800)}, {}),
}


def timed(problem: fx.Problem, function: Callable[..., Any], *args: Any) -> tuple[Any, float, int]:
    """The result, its CPU time and the Jacobians that were factorised for it."""
    start, before = time.process_time(), problem.newton.iterations
    return function(*args), time.process_time() - start, problem.newton.iterations - before


def is_solvable(problem: fx.Problem, inputs: Fields, prediction: Fields, row: int) -> bool:
    try:
        for guess in None, batches.select(prediction, [row]):
            problem.solve(batches.select(inputs, [row]), guess)
    except fx.SolveError:
        return False
    return True


def measure(problem: fx.Problem, operator: fx.Operator, inputs: Fields) -> None:
    with warnings.catch_warnings(action="ignore", category=fx.RangeWarning):
        prediction = operator(inputs)
    drawn = batches.batch_size(inputs)
    rows = [row for row in range(drawn) if is_solvable(problem, inputs, prediction, row)]
    if (count := len(rows)) < drawn:
        print(f"  Left out: {drawn - count} samples for which Newton's method fails")
    inputs, prediction = batches.select(inputs, rows), batches.select(prediction, rows)
    first = [batches.select(fields, [0]) for fields in (prediction, inputs)]
    _, setup, _ = timed(problem, problem.estimate_error, *first)

    estimates, estimating, factorised = timed(problem, problem.estimate_error, prediction, inputs)
    exact, solving, cold = timed(problem, problem.solve, inputs)

    norms = problem.signature.squared_norms
    errors, sizes = norms({name: prediction[name] - exact[name] for name in exact}), norms(exact)
    for name, estimate in estimates.items():
        truth = (errors[name] / sizes[name]).sqrt()
        ratio = estimate / truth
        share = ((ratio > 1 / 1.5) & (ratio < 1.5)).double().mean()
        print(
            f"  {name}: mean error {truth.mean():.2%}; {share:.1%} of estimates within a factor of "
            f"1.5; estimate / truth from {ratio.min():.2f} to {ratio.max():.2f}"
        )
    print(
        f"  CPU time a sample: estimate {1e3 * estimating / count:.1f} ms, solve "
        f"{1e3 * solving / count:.1f} ms; the estimate's first call took {setup:.1f} s"
    )
    print(f"  Jacobians factorised for all samples: estimate {factorised}, solve {cold}")
    if not problem.is_linear:
        _, polishing, warm = timed(problem, problem.solve, inputs, prediction)
        print(
            f"  Newton iterations a sample: {cold / count:.2f} from rest, {warm / count:.2f} from "
            f"the prediction ({1e3 * polishing / count:.1f} ms)"
        )


def trust(
    stokes: Path | None = None,
    darcy: Path | None = None,
    cavity: Path | None = None,
    samples: int = 64,
) -> None:
    """Test the estimate on each problem's default mesh, in and outside the training distribution.

    Args:
        stokes: The folder of a run of scripts/stokes.py.
        darcy: The same for scripts/darcy.py.
        cavity: The same for scripts/cavity.py.
        samples: The number of samples from each distribution.
    """
    runs = {"stokes": stokes, "darcy": darcy, "cavity": cavity}
    if not any(runs.values()):
        raise SystemExit("Give at least one of --stokes, --darcy and --cavity.")
    for name, run in runs.items():
        if run is None:
            continue
        make_problem = runpy.run_path(str(SCRIPTS / f"{name}.py"))[name]
        problem, (keywords, factors) = make_problem(), OUTSIDE[name]
        operator = fx.load(run).on(problem)
        print(f"{name}, in distribution")
        measure(problem, operator, problem.sample(samples, seed=1))
        print(f"{name}, outside it: {keywords}, inputs times {factors or 1}")
        unusual = make_problem(**keywords).sample(samples, seed=2)
        measure(problem, operator, {n: factors.get(n, 1) * v for n, v in unusual.items()})


if __name__ == "__main__":
    tyro.cli(trust)
