"""Kill runs at random moments, resume them, and compare with a run that was left alone.

The problem is a nonlinear time step, so that roll-outs and a refreshed preconditioner have to be
restored too. Every other kill waits until a checkpoint is being written, and one in ten may come
as late as the test and the pictures.
"""

import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import tyro

import fxpils as fx
from benchmarks.measure import print_table
from fxpils.files import formats
from fxpils.training.folder import CHECKPOINT
from tests import tiny

CHECKPOINTS = 12
"""The number of checkpoints in a run that is to be killed."""


def main(kills: int = 20, steps: int = 60, seed: int = 0) -> None:
    """Exit with status 1 unless every resumed run ends with the same numbers, bit for bit.

    Args:
        kills: The number of runs to kill.
        steps: The number of steps in a run.
        seed: The seed of the moments.
    """
    torch.set_num_threads(1)  # A thread pool does not survive a fork.
    # A child has to be told again, or it rounds differently from its parent.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    problem, rng = tiny.diffusion(nonlinear=True, transient=True), random.Random(seed)
    processes = multiprocessing.get_context("fork")

    def train(out: Path, model: torch.nn.Module, interval: float = 60) -> list[Any]:
        options = {"steps": steps, "test_samples": 2, "checkpoint_seconds": interval, "quiet": True}
        operator = fx.train(problem, model, out=out, resume=True, device="cpu", **options)
        weights = [weight.tolist() for weight in fx.load(out).state_dict().values()]
        return [weights, saved_losses(out), operator.metrics["test_error"]]

    with tempfile.TemporaryDirectory() as scratch:
        expected = train(Path(scratch, "whole"), tiny.network(problem))
        interval = fx.load(Path(scratch, "whole")).metrics["train_seconds"] / CHECKPOINTS
        mid_write: list[bool] = []
        resumed_from: list[int] = []
        identical: list[bool] = []
        while (killed := len(identical)) < kills:
            out, reached = Path(tempfile.mkdtemp(dir=scratch)), processes.Event()
            late, aimed_at_write = killed % 10 == 8, killed % 2 == 1
            step = steps if late else rng.randint(1, steps)
            model = tiny.at_step(tiny.network(problem), step, reached.set)
            child = processes.Process(target=train, args=(out, model, interval))
            child.start()
            while child.is_alive() and not reached.wait(0.1):
                pass
            time.sleep(rng.uniform(0, 10 * interval if late else interval))
            partial = f".*.{CHECKPOINT}"
            while aimed_at_write and child.is_alive() and not any(out.glob(partial)):
                time.sleep(1e-3)
            child.kill()
            child.join()
            if child.exitcode == 0:  # It had finished.
                continue
            if child.exitcode != -signal.SIGKILL:
                sys.exit("A run failed on its own.")
            mid_write.append(any(out.glob(partial)))
            resumed_from.append(len(saved_losses(out)))
            identical.append(train(out, tiny.network(problem)) == expected)
    row = {
        "Runs killed": kills,
        "In mid-write": sum(mid_write),
        "Resumed from steps": sorted(set(resumed_from)),
        "Identical results": sum(identical),
    }
    print_table([row])
    if not all(identical):
        sys.exit("A resumed run differs from the uninterrupted one.")


def saved_losses(out: Path) -> list[float]:
    path = out / CHECKPOINT
    return formats.CHECKPOINT.read(path)["state"]["losses"].tolist() if path.exists() else []


if __name__ == "__main__":
    tyro.cli(main)
