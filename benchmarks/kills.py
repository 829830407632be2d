"""Kill runs at random moments, resume them, and compare with a run that was left alone.

The problem is a nonlinear time step, so that roll-outs and a refreshed preconditioner have to be
restored too. Every other kill waits until a checkpoint is being written, and one in ten
may come as late as the test and the pictures.
"""

import multiprocessing
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch
import tyro

import fxpils as fx
from fxpils.training.checkpoint import FORMAT

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny


def main(kills: int = 20, steps: int = 60, seed: int = 0) -> None:
    """Exit with status 1 unless every resumed run ends with the same numbers, bit for bit."""
    torch.set_num_threads(1)  # A thread pool does not survive a fork.
    problem, rng = tiny.diffusion(nonlinear=True, transient=True), random.Random(seed)
    processes = multiprocessing.get_context("fork")

    def train(out: Path, model: torch.nn.Module, every: float = 60) -> list:
        options = {"steps": steps, "test_samples": 2, "checkpoint_seconds": every, "quiet": True}
        operator = fx.train(problem, model, out=out, resume=True, device="cpu", **options)
        weights = [weight.tolist() for weight in fx.load(out).state_dict().values()]
        return [weights, saved_losses(out), operator.metrics["test_error"]]

    with tempfile.TemporaryDirectory() as scratch:
        expected = train(Path(scratch, "whole"), tiny.network(problem))
        every = fx.load(Path(scratch, "whole")).metrics["train_seconds"] / 12
        killed = same = torn = 0
        while killed < kills:
            out, reached = Path(tempfile.mkdtemp(dir=scratch)), processes.Event()
            late, writing = killed % 10 == 8, killed % 2 == 1
            step = steps if late else rng.randint(1, steps)
            model = tiny.at_step(tiny.network(problem), step, reached.set)
            child = processes.Process(target=train, args=(out, model, every))
            child.start()
            while child.is_alive() and not reached.wait(0.1):
                pass
            time.sleep(rng.uniform(0, 10 * every if late else every))
            partial = out / f".{child.pid}.checkpoint.h5"
            while writing and child.is_alive() and not partial.exists():
                time.sleep(1e-3)
            child.kill()
            child.join()
            if child.exitcode == 0:  # It had finished.
                continue
            if child.exitcode != -signal.SIGKILL:
                sys.exit("A run failed on its own.")
            mid_write, step = partial.exists(), len(saved_losses(out))
            equal = train(out, tiny.network(problem)) == expected
            killed, same, torn = killed + 1, same + equal, torn + mid_write
            moment = " in mid-write" if mid_write else ""
            print(f"killed{moment}, resumed from step {step}: {'same' if equal else 'DIFFERENT'}")
    print(f"{same} of {kills} match the uninterrupted run; {torn} were killed in mid-write")
    sys.exit(same != kills)


def saved_losses(out: Path) -> list[float]:
    path = out / "checkpoint.h5"
    return FORMAT.read(path)["state"]["losses"].tolist() if path.exists() else []


if __name__ == "__main__":
    tyro.cli(main)
