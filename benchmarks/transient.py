"""Default runs of the time-dependent scripts, against DOLFINx's time loops and the fastest solvers.

Each run has a process of its own, and its time counts everything from building the problem to the
last step. Errors are relative, in %, as "mean / worst" over roll-outs; ``benchmarks.time_cases``
defines them. The growth is the largest value in ten horizons over the largest in the first.

For speed, both sides get one thread. Each kind of solver runs at its cheapest setting that is as
accurate as the operator, or else at its best, and its set-up is not counted.
"""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import tyro
from torch import Tensor

import fxpils as fx
from benchmarks.measure import in_new_process, print_table, side_by_side
from benchmarks.problems import RUNS, from_script
from benchmarks.time_cases import CASES, Case
from benchmarks.time_loops import RollOuts
from benchmarks.time_solvers import Solver
from fxpils.core.spaces import Fields

Row = dict[str, Any]
Errors = dict[str, Tensor]


@torch.no_grad()
def roll_out(operator: fx.Operator, given: RollOuts, **options: Any) -> Fields:
    # A state that strays is to show in the figures, not to end the run.
    return operator.rollout(given.inputs, given.steps, given.per_step, extrapolate=True, **options)


def growth(case: Case, operator: fx.Operator) -> float:
    name, given = next(iter(case.problem.unknowns)), case.judged(horizons=10)
    stride = max(1, case.horizon // 20)
    states = roll_out(operator, given, only=[name], keep=slice(stride - 1, None, stride))[name]
    sizes = (states - case.rest).abs().amax(2)
    return float(sizes.max() / sizes[:, : case.horizon // stride].max())


def shown(errors: Errors) -> str:
    return "; ".join(f"{k} {100 * e.mean():.3f} / {100 * e.max():.3f}" for k, e in errors.items())


def shortfall(case: Case, errors: Errors) -> float:
    """The largest of the mean errors, each in units of its target."""
    shares = torch.stack([errors[name].mean() / target for name, target in case.targets.items()])
    return float(shares.nan_to_num(math.inf).max())


def rivals(
    case: Case, judge: Callable[[Solver], Errors], allowed: float
) -> Iterator[tuple[str, Solver, Errors]]:
    """Of each family, the cheapest solver whose shortfall is allowed, or else its last."""
    for family, settings in case.solvers(case.loop).families().items():
        for index, (setting, solver) in enumerate(settings.items(), 1):
            if shortfall(case, errors := judge(solver)) <= allowed or index == len(settings):
                yield f"{family}, {setting}", solver, errors
                break


def speeds(
    case: Case, operator: fx.Operator, chosen: list[tuple[str, Solver, Errors]], repeats: int
) -> Iterator[Row]:
    """For whole fields and for what a user would keep, a row for each solver."""
    for count, options in zip(case.batches, ({}, case.brief), strict=True):
        given = case.draw(count).in_float32()
        block = given[: case.batches[0]]  # A solver gains nothing from more.
        runs = {name: partial(solver, block, bool(options)) for name, solver, _ in chosen}
        runs["operator"] = partial(roll_out, operator, given, **options)
        seconds = side_by_side(runs, repeats)
        ours = seconds["operator"] / count
        for name, _, errors in chosen:
            yield {
                "Kept": "; ".join(f"{k}={v}" for k, v in options.items()) or "all",
                "Batch": count,
                "Operator, ms each": 1e3 * ours,
                "Solver": name,
                "Its errors": shown(errors),
                "Solver, ms each": 1e3 * seconds[name] / len(block),
                "Ratio": seconds[name] / len(block) / ours,
            }


def trained(name: str, folder: Path | None, seed: int) -> tuple[fx.Operator, int | str]:
    """The operator, and the seconds of its set-up and training if they were measured here."""
    if folder:
        return fx.load(folder / name / "operator.h5"), "loaded"
    start = time.perf_counter()
    operator = fx.train(from_script(name), seed=seed, test_samples=0, quiet=True)
    return operator, round(time.perf_counter() - start)


def assess(
    case: Case, operator: fx.Operator, cache: Path | None, repeats: int
) -> tuple[Row, list[Row]]:
    """The operator's accuracy, and its speeds."""
    given = case.judged()
    exact = case.reference(given, cache)
    errors = case.errors(roll_out(operator, given, only=list(case.names)), exact, given)
    row = {"Roll-outs": len(given), "Errors": shown(errors), "Growth": growth(case, operator)}
    if not case.solvers or not repeats:
        return row, []

    def judge(solver: Solver) -> Errors:
        return case.errors(solver(given, False), exact, given)

    chosen = list(rivals(case, judge, shortfall(case, errors)))
    return row, list(speeds(case, operator, chosen, repeats))


def measure(
    name: str, folder: Path | None, seed: int, cache: Path, repeats: int
) -> tuple[Row, list[Row]]:
    operator, seconds = trained(name, folder, seed)
    torch.set_num_threads(1)
    case = CASES[name](name)
    row, timings = assess(case, operator, cache, repeats)
    sizes = {"Unknowns": case.problem.signature.size, "Steps": case.horizon, "Seconds": seconds}
    return {"Problem": name} | sizes | row, [{"Problem": name} | timing for timing in timings]


def main(
    names: tuple[str, ...] = tuple(CASES),
    /,
    operators: Path | None = None,
    seed: int = 0,
    cache: Path = RUNS / "roll_outs",
    repeats: int = 3,
) -> None:
    """Train, judge and time the time-dependent scripts.

    Args:
        names: The scripts.
        operators: A folder with NAME/operator.h5 for each, to judge in place of training.
        seed: The seed of training.
        cache: The folder that keeps DOLFINx's roll-outs.
        repeats: The number of timings of each call. With 0, nothing is timed.
    """
    timings = []

    def rows() -> Iterator[Row]:
        for name in names:
            row, more = in_new_process(measure, name, operators, seed, cache, repeats)
            timings.extend(more)
            yield row

    print_table(rows())
    print_table(timings)


if __name__ == "__main__":
    tyro.cli(main)
