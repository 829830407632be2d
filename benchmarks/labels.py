"""Label-free against supervised training, with the same network, seed, samples and steps.

Errors are mean relative L² errors in %, over the first test samples, of each unknown and of its
derivative. For a time step they are those of one step. Labels are dear, so both runs visit one
fixed set of samples. The supervised loss is an L² distance, so it does not see derivatives.
"""

from typing import Any

import tyro

import fxpils as fx
from benchmarks.measure import in_new_process, print_table
from benchmarks.problems import errors_of_rises, from_script
from fxpils.core import batches

TRAINING_SAMPLES = {
    "poisson": 1024,
    "helmholtz": 1024,
    "darcy": 1024,
    "convection": 512,
    "two_phase_darcy": 512,
    "stokes": 512,
    "magnet": 256,
    "channel": 128,
    "allen_cahn": None,
    "cavity": 128,
    "elasticity": 128,
    "heated_cavity": 64,
    "beam": 64,
}
"""Fewer where a solve takes longer. Roll-outs reach new states anyway."""


def measure(name: str, steps: int, seed: int, samples: int) -> dict[str, Any]:
    problem, count = from_script(name), TRAINING_SAMPLES[name]
    inputs = batches.concatenate(problem.test_batches(samples))
    exact = problem.solve(inputs)

    def errors(loss: str) -> dict[str, float]:
        operator = fx.train(
            problem,
            loss=loss,
            steps=steps,
            seed=seed,
            training_samples=count,
            test_samples=0,
            quiet=True,
        )
        found = errors_of_rises(problem, operator(inputs), exact)
        return {key: 100 * values.mean().item() for key, values in found.items()}

    ours, supervised = errors("auto"), errors("supervised")
    return {
        "Problem": name,
        "Training samples": count or "fresh",
        "Of": list(ours),
        "Label-free": list(ours.values()),
        "Supervised": list(supervised.values()),
        "Ratio": [round(ours[key] / supervised[key], 2) for key in ours],
    }


def main(
    names: tuple[str, ...] = tuple(TRAINING_SAMPLES),
    /,
    steps: int = 400,
    seed: int = 0,
    samples: int = 32,
) -> None:
    """Train each script's problem without labels and with them.

    Args:
        names: The scripts.
        steps: The number of steps of each run.
        seed: The seed.
        samples: The number of test samples.
    """
    print_table(in_new_process(measure, name, steps, seed, samples) for name in names)


if __name__ == "__main__":
    tyro.cli(main)
