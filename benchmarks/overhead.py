"""What a label-free training step costs beyond a supervised step of the same network.

Three trainers of one network take turns at single steps on one batch held in memory: one
against labels solved beforehand, one with the multigrid cycle replayed by torch, and one through
the PETSc bridge. A step is all that the training loop does, the optimiser included. Each
label-free step is set against the supervised step of its own round, so that drift cancels. The
figures are medians, which leave out the optimiser's occasional dearer steps.
Drawing a fresh batch, which only label-free training can afford, is timed on its own.
The difference is that between the losses through the replay and through the bridge.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import tyro

import fxpils as fx
from benchmarks.measure import print_table, seconds
from benchmarks.problems import from_script
from fxpils import SupervisedLoss
from fxpils.networks.network import network_class
from fxpils.problems.allen_cahn import allen_cahn
from fxpils.problems.paper import NETWORKS
from fxpils.problems.poisson import poisson
from fxpils.problems.stokes import stokes
from fxpils.training.loop import Trainer
from fxpils.training.machine import tuned_for_steps
from fxpils.training.settings import Settings


def compare(
    problem: fx.Problem, network: Callable[[fx.Problem], Any], settings: Settings, repeats: int
) -> dict[str, Any]:
    inputs = problem.sample(settings.batch, seed=0)
    torch.manual_seed(0)
    operator = fx.Operator(network(problem), problem.signature, problem.scales)

    def trainer(loss: Any) -> Trainer:
        made = Trainer(problem, operator, loss, settings)
        vars(made.samples)["draw"] = lambda *_: inputs
        return made

    supervised = SupervisedLoss(problem)
    trainers = {
        "supervised": trainer(supervised),
        "replay": trainer(fx.PreconditionedLoss(problem, replay=True)),
        "bridge": trainer(fx.PreconditionedLoss(problem)),
    }
    labels = supervised.labels(inputs).to(trainers["supervised"].dtype)
    vars(supervised)["labels"] = lambda _: labels
    runs: dict[str, Callable[[], Any]]
    runs = {name: partial(next, made.run()) for name, made in trainers.items()}
    runs["drawing"] = partial(problem.sample, settings.batch)
    with tuned_for_steps():
        rounds = np.array([[seconds(run) for run in runs.values()] for _ in range(1 + repeats)])
    times = dict(zip(runs, rounds[1:].T, strict=True))
    assert not any(made.skipped for made in trainers.values())
    with torch.no_grad():
        solution = operator.unconstrained(inputs)
        replayed, bridged = (trainers[name].loss(solution, inputs) for name in ("replay", "bridge"))
    return {
        "Unknowns": problem.signature.size,
        "Supervised, ms": 1e3 * np.median(times["supervised"]),
        "Replay, % more": 100 * np.median(times["replay"] / times["supervised"] - 1),
        "Bridge, % more": 100 * np.median(times["bridge"] / times["supervised"] - 1),
        "Drawing a batch, ms": 1e3 * np.median(times["drawing"]),
        "Difference": abs(float(replayed / bridged) - 1),
    }


def main(batch: int = 8, repeats: int = 60, tiny: bool = False) -> None:
    """Print the supervised step's time, and how much longer the label-free steps take.

    Args:
        batch: The batch size.
        repeats: The number of timed steps; the large network takes a quarter as many.
        tiny: Whether to use coarse meshes, and no large network.
    """
    size, nodes = (0.12, {"nodes": 17}) if tiny else (None, {})
    problems: dict[str, Callable[[], fx.Problem]] = {
        "Stokes": partial(stokes, size=size),
        "Poisson": partial(poisson, **nodes),
        "Allen–Cahn": partial(allen_cahn, **nodes),
        "Darcy": partial(from_script, "darcy", size=size),
    }
    settings = partial(Settings, batch=batch, steps=10**6)

    def rows() -> Iterator[dict[str, Any]]:
        for name, make in problems.items():
            row = compare(make(), network_class("lattice"), settings(), repeats)
            yield {"Problem": name, "Network": "default"} | row
        if not tiny:
            large = partial(network_class("fno"), **NETWORKS["fno"])
            row = compare(poisson(), large, settings(optimizer="adam", rate=3e-4), repeats // 4)
            yield {"Problem": "Poisson", "Network": "the paper's FNO"} | row

    print_table(rows())


if __name__ == "__main__":
    tyro.cli(main)
