"""Time to a given error, against neuraloperator's FNO trained on finite-element solutions.

The error is the mean relative L² error on held-out samples. Both sides let the rate fall over
their budget, so each budget is a run of its own. Ours is ``fx.train`` with its defaults, on more
and more steps until it reaches the goal; the time includes the mesh, the problem and all set-up,
with a warm compiler cache. The peer then gets that time, three times as much, and ``longest``.
If it never reaches the goal, the ratio is a lower bound. ``benchmarks.supervised_peer``
gives its settings.
"""

import math
import time
from collections.abc import Iterable
from typing import NamedTuple

import torch
import tyro
import ufl
from dolfinx import fem
from torch import Tensor

import fxpils as fx
from benchmarks.measure import print_table
from benchmarks.problems import relative_errors
from benchmarks.supervised_peer import Peer, Predictor, solve_banded, train_peer
from fxpils.core.spaces import Fields
from fxpils.problems.poisson import clamped_square, poisson


class Run(NamedTuple):
    trainer: str
    steps: int
    seconds: float
    error: float


def darcy(nodes: int) -> fx.Problem:
    V, zero = clamped_square(nodes)
    u, v, k = ufl.TrialFunction(V), ufl.TestFunction(V), fem.Function(V)
    a, L = ufl.exp(k) * ufl.dot(ufl.grad(u), ufl.grad(v)) * ufl.dx, v * ufl.dx
    return fx.LinearProblem(a, L, bcs=[zero], inputs={"k": fx.GaussianField(k, length=0.2)})


PROBLEMS = {
    "Poisson": (poisson, Peer(False, 1, 4.0, (0,), 0.99, 100)),
    "Darcy": (darcy, Peer(True, 2, 2.0, (0, 2, 3), 0.95, 40)),
}


@torch.no_grad()
def mean_error(problem: fx.Problem, predict: Predictor, inputs: Fields, exact: Tensor) -> float:
    return relative_errors(problem, predict(inputs), {"u": exact})["u"].mean().item()


def until(goal: float, runs: Iterable[Run]) -> list[Run]:
    """The runs up to the first that reaches the goal."""
    made = []
    for run in runs:
        made.append(run)
        if run.error <= goal:
            break
    return made


def verdict(ours: Run, theirs: list[Run], goal: float) -> str:
    if ours.error > goal:
        return f"fxpils did not reach {goal:.1%}."
    missed = max((run.seconds for run in theirs if run.error > goal), default=0) / ours.seconds
    if theirs[-1].error > goal:
        return f"fxpils reaches {goal:.1%} more than {missed:.1f} times as fast."
    reached = theirs[-1].seconds / ours.seconds
    return f"fxpils reaches {goal:.1%} {missed:.1f} to {reached:.1f} times as fast."


def race(
    name: str, nodes: int, goal: float, steps: Iterable[int], longest: float, test_samples: int
) -> None:
    make_problem, peer = PROBLEMS[name]
    problem = make_problem(nodes)
    inputs = problem.sample(test_samples, seed=1)
    exact = problem.solve(inputs)["u"]
    difference = (solve_banded(problem, inputs) - exact).norm() / exact.norm()
    print(f"\n{name}: the peer's solver and ours differ by {difference:.1e}.")

    def our_run(steps: int) -> Run:
        start = time.perf_counter()
        operator = fx.train(make_problem(nodes), steps=steps, test_samples=0, quiet=True)
        seconds = time.perf_counter() - start
        return Run("fxpils", steps, seconds, mean_error(problem, operator, inputs, exact))

    def peer_run(budget: float) -> Run:
        predict, steps = train_peer(problem, peer, budget)
        return Run("neuraloperator", steps, budget, mean_error(problem, predict, inputs, exact))

    our_run(1)  # Compiles the forms and loads the modules.
    ours = until(goal, map(our_run, steps))
    budgets = {min(multiple * ours[-1].seconds, longest) for multiple in (1, 3, math.inf)}
    theirs = until(goal, map(peer_run, sorted(budgets)))
    print_table(
        {"Trainer": r.trainer, "Steps": r.steps, "Seconds": r.seconds, "Error (%)": 100 * r.error}
        for r in ours + theirs
    )
    print(f"\n{verdict(ours[-1], theirs, goal)}")


def main(
    nodes: int = 65,
    goal: float = 0.01,
    steps: tuple[int, ...] = (200, 300, 450, 700, 1100, 1700),
    longest: float = 100.0,
    test_samples: int = 128,
) -> None:
    """Race to the goal on Poisson and on Darcy.

    Args:
        nodes: The number of nodes along each side of the square.
        goal: The mean relative L² error to reach.
        steps: Our budgets, in the order to try them.
        longest: The peer's largest budget, in seconds.
        test_samples: The number of held-out samples.
    """
    for name in PROBLEMS:
        race(name, nodes, goal, steps, longest, test_samples)


if __name__ == "__main__":
    tyro.cli(main)
