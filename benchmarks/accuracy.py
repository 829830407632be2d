"""The errors of default runs, on the test samples that every script uses.

Each run is what ``python scripts/NAME.py --seed SEED`` does. With several seeds, a row holds the
worst of each figure. Training time leaves out set-up and the test. The first seed's run stays in
``runs/benchmarks/NAME``, where other benchmarks find it.
"""

import functools
from collections.abc import Iterator
from typing import Any

import tyro

import fxpils as fx
from benchmarks.measure import in_new_process, print_table
from benchmarks.problems import RUNS, from_script

TARGETED = ("allen_cahn", "darcy", "poisson", "stokes")
EXAMPLES = ("channel", "cavity", "elasticity", "convection", "helmholtz")
ERRORS = {
    "Mean, %": "test_error",
    "Worst sample, %": "worst_error",
    "Of variation, %": "error_over_variation",
}


def measure(name: str, seeds: int, options: dict[str, Any]) -> dict[str, Any]:
    problem = from_script(name)
    problem.references = functools.cache(problem.references)  # The seeds share the solves.
    folders = [None if seed or options else RUNS / name for seed in range(seeds)]
    runs = [
        fx.train(problem, seed=seed, out=out, overwrite=True, quiet=True, **options).metrics
        for seed, out in enumerate(folders)
    ]
    parts = list(runs[0]["test_error"])
    flags = "".join(f" --{flag} {value}" for flag, value in options.items())
    return {
        "Script": f"`{name}{flags}`: {', '.join(parts)}",
        "Unknowns": problem.signature.size,
        "Seeds": seeds,
        **{
            label: [100 * max(run[key][part] for run in runs) for part in parts]
            for label, key in ERRORS.items()
        },
        "Gradient, %": [
            100 * max(run["gradient_error"][part] for run in runs)
            for part in runs[0]["gradient_error"]
        ],
        "Training, s": max(run["train_seconds"] for run in runs),
    }


def main(
    targeted: tuple[str, ...] = TARGETED,
    timed: tuple[str, ...] = ("stokes",),
    examples: tuple[str, ...] = EXAMPLES,
    seeds: int = 3,
    minutes: float = 1,
) -> None:
    """Train and test the problems of scripts/.

    Args:
        targeted: The scripts to run with several seeds.
        timed: Those to run with several seeds and a budget of time.
        examples: Those to run once.
        seeds: The number of seeds.
        minutes: The budget of time.
    """

    def rows() -> Iterator[dict[str, Any]]:
        yield from (in_new_process(measure, name, seeds, {}) for name in targeted)
        yield from (in_new_process(measure, name, seeds, {"minutes": minutes}) for name in timed)
        yield from (in_new_process(measure, name, 1, {}) for name in examples)

    print_table(rows())


if __name__ == "__main__":
    tyro.cli(main)
