"""Samples per second on MPI ranks of one thread each, at a fixed batch per rank.

It also measures the terms of the scaling model in docs/clusters.md, and prints its forecast.
"""

import functools
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import tyro

WARM_UP = 20


def main(
    ranks: tuple[int, ...] = (1, 2),
    batch: int = 8,
    steps: int = 200,
    size: float | None = None,
    bandwidth: float = 10e9,
    latency: float = 2e-6,
) -> None:
    """Train the Stokes problem on each number of ranks.

    Args:
        ranks: The numbers of ranks to measure, starting with 1.
        batch: The samples per rank in a step.
        steps: The number of timed steps.
        size: The element size, in place of the benchmark's own.
        bandwidth: The network's bytes per second, for the forecast.
        latency: Its seconds per message.
    """
    rows = []
    for count in ranks:
        job = ["mpirun", "-n", str(count), sys.executable, __file__, "--worker"]
        job.append(json.dumps({"batch": batch, "steps": steps, "size": size}))
        output = subprocess.check_output(job, env=os.environ | {"OMP_NUM_THREADS": "1"})
        rows.append(json.loads(output.splitlines()[-1]))

    one, terms = rows[0], ("step", "draw", "compute", "sum", "update", "exchange")
    print("| Ranks | Samples/s | Speed-up | " + " | ".join(f"{t} (ms)" for t in terms) + " |")
    print("|---" * (3 + len(terms)) + "|")
    for count, row in zip(ranks, rows, strict=True):
        times = " | ".join(f"{1e3 * row[term]:.2f}" for term in terms)
        speed = count / row["step"]
        print(f"| {count} | {batch * speed:.0f} | {speed * one['step']:.2f} | {times} |")

    print(
        f"\nMessage: {one['bytes'] / 1e6:.2f} MB. Largest group: {1e3 * one['largest']:.2f} ms. "
        f"Forecast at {bandwidth / 1e9:g} GB/s and {1e6 * latency:g} µs:\n"
    )
    print("| Ranks | Speed-up |\n|---|---|")
    for doublings in range(1, 8):
        count = 2**doublings
        messages = 3 * one["bytes"] * (1 - 1 / count) / bandwidth + 6 * doublings * latency
        update = max(one["update"] / count, one["largest"])
        step = one["compute"] + count * one["draw"] + one["sum"] + update + messages
        print(f"| {count} | {count * one['step'] / step:.1f} |")


def measure(batch: int, steps: int, size: float | None) -> None:
    """Print the seconds per step of each part of it on rank 0, waiting included."""
    import fxpils as fx
    from fxpils.models.operator import Operator
    from fxpils.problems.stokes import stokes
    from fxpils.training.loop import Trainer
    from fxpils.training.machine import tuned_for_steps
    from fxpils.training.ranks import world
    from fxpils.training.settings import Settings

    ranks, problem = world(), stokes(size=size)
    operator = Operator(fx.LatticeNet(problem), problem.signature, problem.scales)
    settings = Settings(steps=WARM_UP + steps, batch=batch * ranks.size)
    trainer = Trainer(problem, operator, fx.PreconditionedLoss(problem), settings, ranks)
    seconds: dict[Any, float] = defaultdict(float)

    def timed(owner: Any, method: str, key: Callable[..., Any]) -> None:
        def wrapper(original: Any, *args: Any) -> Any:
            start = time.perf_counter()
            result = original(*args)
            seconds[key(*args)] += (time.perf_counter() - start) / steps
            return result

        setattr(owner, method, functools.partial(wrapper, getattr(owner, method)))

    timed(trainer.samples, "draw", lambda *_: "draw")
    timed(trainer.optimizer, "sum_gradients", lambda: "sum")
    timed(trainer.optimizer, "step", lambda: "optimizer")
    timed(trainer.recipe.optimizer, "step_group", id)
    with tuned_for_steps():
        for _ in trainer.run():
            if len(trainer.losses) == WARM_UP:
                seconds.clear()
                start = trainer.seconds
    groups = [seconds[id(group)] for group in trainer.recipe.optimizer.param_groups]
    step = (trainer.seconds - start) / steps
    row = {
        "step": step,
        "draw": seconds["draw"],
        "compute": step - seconds["draw"] - seconds["sum"] - seconds["optimizer"],
        "sum": seconds["sum"],
        "update": sum(groups),
        "exchange": seconds["optimizer"] - sum(groups),
        "largest": max(groups),
        "bytes": sum(parameter.nbytes for parameter in operator.parameters()),
    }
    if ranks.rank == 0:
        print(json.dumps(row))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        measure(**json.loads(sys.argv[2]))
    else:
        tyro.cli(main)
