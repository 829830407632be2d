"""Prediction against the fastest solve, and the number of queries after which training has paid.

Both sides get one thread and the same inputs, in one batch and then singly. Each solver of
``benchmarks.solvers`` runs at the loosest tolerance that keeps its error below ``accuracy``, and
the fastest is reported; its set-up is not counted. An error is the mean relative L² distance from
``problem.solve``, for the worst unknown. Training has paid off after its core-seconds divided by
the time that a query saves. Each operator is then moved to a finer mesh, with no more training,
and timed there on a quarter of the samples.
"""

import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import tyro

import fxpils as fx
from benchmarks.measure import in_new_process, print_table, side_by_side
from benchmarks.problems import RUNS, from_script, relative_errors, trained
from benchmarks.solvers import Solver, candidates
from fxpils.core import batches
from fxpils.core.spaces import Fields

TOLERANCES = [0.04 * 2 ** (-step / 2) for step in range(30)]
FINER = {"darcy": {"size": 0.0108}, "cavity": {"cells": 101}, "elasticity": {"size": 0.0026}}

Method = Callable[[Fields], Fields]


def error(problem: fx.Problem, solution: Fields, exact: Fields) -> float:
    means = [errors.mean() for errors in relative_errors(problem, solution, exact).values()]
    return float(torch.stack(means).max())


def loosest(solver: Solver, inputs: Fields, is_accurate: Callable[[Fields], bool]) -> Method:
    for tolerance in TOLERANCES:
        if is_accurate(solver(inputs, tolerance)):
            return lambda queries: solver(queries, tolerance)
    raise SystemExit("A solver does not reach the accuracy at any tolerance. Ask for less.")


def in_chunks(method: Method, inputs: Fields, size: int) -> list[Fields]:
    return [method(chunk) for chunk in batches.chunks(inputs, size)]


def compare(
    problem: fx.Problem,
    operator: fx.Operator,
    batch: int,
    checked: int,
    accuracy: float,
    repeats: int,
) -> Iterator[dict[str, Any]]:
    """A row for the whole batch, and one for single queries."""
    cost = operator.metrics["train_seconds"] * operator.metrics["cores"]
    operator = operator.on(problem)
    inputs = problem.sample(batch, seed=1, dtype=torch.float64)
    few = batches.select(inputs, slice(checked))
    exact = problem.solve(few)
    solvers = {
        name: loosest(solver, few, lambda found: error(problem, found, exact) <= accuracy)
        for name, solver in candidates(problem)
    }
    predicted = error(problem, operator(batches.convert(few, torch.float32)), exact)
    for size, queries in (batch, inputs), (1, few):
        runs = {name: partial(in_chunks, solve, queries, size) for name, solve in solvers.items()}
        runs["operator"] = partial(
            in_chunks, operator, batches.convert(queries, torch.float32), size
        )
        count = batches.batch_size(queries)
        times = {name: total / count for name, total in side_by_side(runs, repeats).items()}
        best = min(solvers, key=times.__getitem__)
        saved = times[best] - times["operator"]
        yield {
            "Unknowns": problem.signature.size,
            "Batch": size,
            "Fastest solver": best,
            "Solve, ms": 1e3 * times[best],
            "Solve's error, %": 100 * error(problem, solvers[best](few), exact),
            "Prediction, ms": 1e3 * times["operator"],
            "Prediction's error, %": 100 * predicted,
            "Times as fast": times[best] / times["operator"],
            "Queries to pay off": round(cost / saved) if saved > 0 else "never",
        }


def measure(name: str, mesh: dict[str, Any], folder: Path, *options: Any) -> list[dict[str, Any]]:
    rows = compare(from_script(name, **mesh), fx.load(folder), *options)
    return [{"Problem": name, **row} for row in rows]


def main(
    darcy: Path | None = RUNS / "darcy",
    cavity: Path | None = RUNS / "cavity",
    elasticity: Path | None = RUNS / "elasticity",
    batch: int = 256,
    checked: int = 32,
    accuracy: float = 1e-3,
    repeats: int = 3,
    finer: bool = True,
) -> None:
    """Time a sample's prediction and its fastest solve, on each script's mesh and a finer one.

    Args:
        darcy: The folder of a run of scripts/darcy.py, which is trained if it holds no operator.
            None leaves the problem out.
        cavity: The same for scripts/cavity.py.
        elasticity: The same for scripts/elasticity.py.
        batch: The number of samples in a batch.
        checked: How many of them give the errors, and are timed singly.
        accuracy: The relative error that the solvers may have.
        repeats: The number of timings, of which the median counts.
        finer: Whether to use the finer meshes too, which takes most of the time.
    """
    folders = trained({"darcy": darcy, "cavity": cavity, "elasticity": elasticity})
    # The solvers' libraries read these once, so the measurements need a new process.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    jobs = [(name, {}, folder, batch, checked) for name, folder in folders.items()]
    if finer:
        fewer = math.ceil(batch / 4), math.ceil(checked / 4)
        jobs += [(name, FINER[name], folder, *fewer) for name, folder in folders.items()]
    print_table(row for job in jobs for row in in_new_process(measure, *job, accuracy, repeats))


if __name__ == "__main__":
    tyro.cli(main)
