"""Saved problems on a GPU and on the CPU, side by side. This needs no FEniCSx.

Each problem is trained on the GPU with the defaults, and tested on the samples in its file. Then
both devices take turns at training steps, and at predicting one batch with that operator, checks
included. Each has its inputs in its own memory, in float32.
"""

import copy
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import tyro

import fxpils as fx
from benchmarks.measure import print_table, side_by_side
from fxpils.core import batches
from fxpils.core.spaces import Fields
from fxpils.losses.selection import select_loss
from fxpils.saved import SavedProblem
from fxpils.training.loop import Trainer
from fxpils.training.machine import tuned_for_steps
from fxpils.training.settings import DEFAULT_STEPS, Settings
from fxpils.training.start import operator_to_train

TURN = 20  # Steps. SOAP renews its bases once in so many.


def main(
    problems: tuple[Path, ...],
    /,
    device: str = "cuda",
    steps: int | None = None,
    batch: int = 8,
    samples: int = 256,
    repeats: int = 3,
) -> None:
    """Print a row for each problem.

    Args:
        problems: Files that ``problem.save`` wrote.
        device: The device to compare with the CPU.
        steps: The steps of the tested run, in place of the default.
        batch: The samples in a training step.
        samples: The samples in a prediction.
        repeats: The number of timed turns.
    """
    card = torch.cuda.get_device_name(device) if device.startswith("cuda") else device
    print(f"{card} against {torch.get_num_threads()} CPU threads; torch {torch.__version__}")
    print_table(compare(path, device, steps, batch, samples, repeats) for path in problems)


def compare(
    path: Path, device: str, steps: int | None, batch: int, samples: int, repeats: int
) -> dict[str, Any]:
    problem, sides = fx.load_problem(path), {"CPU": "cpu", "GPU": device}
    operator = fx.train(problem, steps=steps, batch=batch, device=device, quiet=True)
    turns = {side: _turns(problem, torch.device(name), batch) for side, name in sides.items()}
    training = side_by_side(turns, repeats)

    inputs = problem.sample(samples, seed=0, dtype=torch.float32)
    calls = {
        side: partial(_predict, copy.deepcopy(operator).to(name), batches.convert(inputs, name))
        for side, name in sides.items()
    }
    prediction = side_by_side(calls, repeats)
    cpu, gpu = (call() for call in calls.values())
    differences = [(gpu[name].cpu() - y).abs().max() / y.abs().max() for name, y in cpu.items()]
    return {
        "Problem": path.stem,
        "Unknowns": problem.signature.size,
        **{f"Step, {side} (ms)": 1e3 * time / TURN for side, time in training.items()},
        **{f"{samples} predictions, {side} (ms)": 1e3 * time for side, time in prediction.items()},
        "Their difference": float(max(differences)),
        "Run on the GPU (s)": operator.metrics["train_seconds"],
        "Its steps": operator.metrics["steps"],
        "Test error (%)": [100 * x for x in operator.metrics.get("test_error", {}).values()],
    }


def _turns(problem: SavedProblem, device: torch.device, batch: int) -> Callable[[], None]:
    """Each call takes the next steps of a default run."""
    torch.manual_seed(0)
    operator = operator_to_train(problem, None).to(device)
    loss = select_loss(problem, "auto", "auto", problem.schur_weight(None))
    steps = Trainer(problem, operator, loss, Settings(steps=DEFAULT_STEPS, batch=batch)).run()

    def turn() -> None:
        with tuned_for_steps(device):
            list(islice(steps, TURN))
        torch.get_device_module(device).synchronize()

    return turn


def _predict(operator: fx.Operator, inputs: Fields) -> Fields:
    results = operator(inputs)
    torch.get_device_module(next(operator.parameters()).device).synchronize()
    return results


if __name__ == "__main__":
    tyro.cli(main)
