"""Samples per second on MPI ranks of one thread each, at a fixed batch per rank.

Each number of ranks is one ``mpirun`` job, which trains the Stokes problem and times the parts of
a step on rank 0. Those of one rank are the terms of the model in docs/clusters.md, whose forecast
is the second table.
"""

import json
import math
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import tyro

from benchmarks.measure import print_table

WARM_UP = 20
TERMS = ("step", "draw", "compute", "sum", "update", "exchange")
FORECAST_RANKS = (2, 4, 8, 16, 32, 64, 128)


def main(
    ranks: tuple[int, ...] = (2,),
    batch: int = 8,
    steps: int = 200,
    size: float | None = None,
    bandwidth: float = 10e9,
    latency: float = 2e-6,
) -> None:
    """Train the Stokes problem on each number of ranks.

    Args:
        ranks: The numbers of ranks to compare with one.
        batch: The samples per rank in a step.
        steps: The number of timed steps.
        size: The element size, in place of the benchmark's own.
        bandwidth: The network's bytes per second, for the forecast.
        latency: Its seconds per message.
    """
    jobs = {count: launch(count, batch, steps, size) for count in sorted({1, *ranks})}
    one = jobs[1]
    print_table(
        {
            "Ranks": count,
            "Samples a second": count * batch / job["step"],
            "Speed-up": count * one["step"] / job["step"],
            **{f"{term.capitalize()} (ms)": 1e3 * job[term] for term in TERMS},
        }
        for count, job in jobs.items()
    )
    print(
        f"\nMessage: {one['bytes'] / 1e6:.2f} MB. Largest group: {1e3 * one['largest']:.2f} ms. "
        f"Forecast at {bandwidth / 1e9:g} GB/s and {1e6 * latency:g} µs:"
    )
    print_table(
        {"Ranks": count, "Speed-up": count * one["step"] / forecast(one, count, bandwidth, latency)}
        for count in FORECAST_RANKS
    )


def forecast(one: dict[str, float], count: int, bandwidth: float, latency: float) -> float:
    """The seconds of a step on ``count`` ranks, from the terms of one."""
    messages = 3 * one["bytes"] * (1 - 1 / count) / bandwidth + 6 * latency * math.log2(count)
    update = max(one["update"] / count, one["largest"])
    return one["compute"] + count * one["draw"] + one["sum"] + update + messages


def launch(count: int, batch: int, steps: int, size: float | None) -> dict[str, float]:
    code = f"from benchmarks.scaling import time_steps; time_steps({batch}, {steps}, {size})"
    command = ["mpirun", "-n", str(count), sys.executable, "-c", code]
    output = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return json.loads(output.splitlines()[-1])


def time_steps(batch: int, steps: int, size: float | None) -> None:
    """Print the seconds per step of each part of it on rank 0, waiting included."""
    # Only the jobs need these, which are slow to import.
    import fxpils as fx
    from fxpils.problems.stokes import stokes
    from fxpils.ranks import world
    from fxpils.training.loop import Trainer
    from fxpils.training.machine import tuned_for_steps
    from fxpils.training.settings import Settings

    ranks, problem = world(), stokes(size=size)
    operator = fx.Operator(fx.LatticeNet(problem), problem.signature, problem.scales)
    settings = Settings(steps=WARM_UP + steps, batch=batch * ranks.size)
    trainer = Trainer(problem, operator, fx.PreconditionedLoss(problem), settings, ranks)
    seconds: dict[Any, float] = defaultdict(float)

    def add_timer(owner: Any, method: str, key: Callable[..., Any]) -> None:
        original = getattr(owner, method)

        def timed(*args: Any) -> Any:
            start = time.perf_counter()
            result = original(*args)
            seconds[key(*args)] += (time.perf_counter() - start) / steps
            return result

        setattr(owner, method, timed)

    add_timer(trainer.samples, "draw", lambda *_: "draw")
    add_timer(trainer.optimizer, "sum_gradients", lambda: "sum")
    add_timer(trainer.optimizer, "step", lambda: "optimizer")
    add_timer(trainer.recipe.optimizer, "step_group", id)
    with tuned_for_steps():
        for _ in trainer.run():
            if len(trainer.losses) == WARM_UP:
                seconds.clear()
                start = trainer.seconds
    groups = [seconds[id(group)] for group in trainer.recipe.optimizer.param_groups]
    step = (trainer.seconds - start) / steps
    terms = {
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
        print(json.dumps(terms))


if __name__ == "__main__":
    tyro.cli(main)
