"""The problems of scripts/, and where their trained operators are kept."""

import runpy
from pathlib import Path
from typing import Any

import fxpils as fx
from fxpils.core.spaces import Fields

SCRIPTS = Path(__file__).parents[1] / "scripts"
RUNS = Path("runs/benchmarks")


def from_script(name: str, **keywords: Any) -> fx.Problem:
    return runpy.run_path(str(SCRIPTS / f"{name}.py"))[name](**keywords)


def relative_errors(problem: fx.Problem, solution: Fields, exact: Fields) -> Fields:
    """For each part, each sample's relative L² error."""
    solution, norms = problem.signature.gauge(solution), problem.signature.squared_norms
    errors, sizes = norms({name: solution[name] - exact[name] for name in exact}), norms(exact)
    return {name: (errors[name] / sizes[name]).sqrt() for name in sizes}


def errors_of_rises(problem: fx.Problem, solution: Fields, exact: Fields) -> Fields:
    """The same against each part's departure from rest, and under ∇ those of its derivative."""
    signature, errors = problem.signature, {}
    missed = {name: solution[name] - exact[name] for name in exact}
    rises = signature.unstack(signature.stack(exact) - problem.survey().rest())
    for prefix, norms in ("", signature.squared_norms), ("∇", signature.squared_gradients):
        sizes = norms(rises)
        errors |= {prefix + name: (x / sizes[name]).sqrt() for name, x in norms(missed).items()}
    return errors


def trained(folders: dict[str, Path | None]) -> dict[str, Path]:
    """The folders that are given, after a default run in each one that holds no operator."""
    given = {name: folder for name, folder in folders.items() if folder}
    for name, folder in given.items():
        if not (folder / "operator.h5").exists():
            fx.train(from_script(name), out=folder, quiet=True)
    return given
