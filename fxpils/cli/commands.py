"""The ``fxpils`` command."""

import io
import runpy
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tyro

from fxpils.cli import script
from fxpils.cli.failures import reported
from fxpils.errors import InputError
from fxpils.paths import has_hdf5_suffix

PROBLEMS = ("stokes", "poisson", "allen-cahn")


def train(problem: str, flags: Sequence[str] = (), /) -> None:
    """Train an operator. 'fxpils train stokes --help' lists the flags.

    Args:
        problem: A built-in problem (stokes, poisson, allen-cahn), a saved problem's .h5 file,
            or a Python file that calls fx.main or defines make_problem().
        flags: The flags of that problem, and those that all share.
    """
    if problem in PROBLEMS:
        from fxpils.problems.paper import BENCHMARKS, extras

        script.main(BENCHMARKS[problem].make_problem, flags, **extras(problem))
    elif has_hdf5_suffix(problem):
        script.main(_loader(problem), flags, name=Path(problem).stem)
    elif Path(problem).suffix.lower() == ".py" and Path(problem).is_file():
        _run_script(problem, flags)
    else:
        raise InputError(f"'{problem}' is none of {list(PROBLEMS)} and no Python file that exists.")


def _run_script(path: str, flags: Sequence[str]) -> None:
    """Run it as Python would, and train its ``make_problem`` unless it called ``fx.main``."""
    sys.argv = [path, *flags]
    sys.path.insert(0, str(Path(path).resolve().parent))
    script.has_run = False
    names = runpy.run_path(path, run_name="__main__")
    if script.has_run:
        return
    if not callable(names.get("make_problem")):
        raise InputError(
            f"'{path}' neither calls fx.main nor defines make_problem(). Put the problem in a "
            "function that returns it, and call fx.main(that_function)."
        )
    script.main(names["make_problem"], flags)


def _loader(path: str) -> Callable[[], Any]:
    """A ``make_problem`` without flags, whose docstring heads the help."""

    def load() -> Any:
        """Train from a saved problem, with the preconditioner and the test set that it holds."""
        from fxpils.saved import load_problem

        return load_problem(path)

    return load


def predict(
    operator: Path,
    inputs: Path,
    output: Path,
    /,
    steps: int | None = None,
    per_step: tuple[str, ...] | None = None,
    only: tuple[str, ...] = (),
    overwrite: bool = False,
    extrapolate: bool = False,
) -> None:
    """Apply an operator to the inputs in a file.

    Args:
        operator: A run's folder or an operator's file.
        inputs: A .csv table with a column for each input, an .npz or HDF5 file with an array for
            each, or an .npy file for just one.
        output: A .csv, .npz, .h5 or .xdmf file to write.
        steps: For a time step, the length of the roll-out.
        per_step: The inputs whose rows are time steps. Without names, all rows are samples.
        only: The unknowns and outputs to write. By default, all; in a table, the outputs.
        overwrite: Replace the output if it exists.
        extrapolate: Predict, with a warning, for inputs unlike those of training.
    """
    from fxpils.cli.prediction import predict_file

    with warnings.catch_warnings():
        warnings.showwarning = lambda text, *_, **__: print(f"Warning: {text}", file=sys.stderr)
        predict_file(operator, inputs, output, steps, per_step, only, overwrite, extrapolate)


def inspect(
    file: Path, /, surface: bool = False, curve: bool = False, name: str | None = None
) -> None:
    """Summarise a mesh, an operator or a saved problem.

    Args:
        file: A mesh, .geo or STEP file, an .h5 file that fxpils wrote, or a run's folder.
        surface: Accept a surface in space as a mesh.
        curve: Accept a one-dimensional mesh.
        name: Which mesh to read, of an XDMF or MED file that holds several.
    """
    if not file.exists():
        raise InputError(f"There is no file or folder '{file}'. Check the path.")
    if file.is_dir() or has_hdf5_suffix(file):
        print(_summary(file))
    else:
        from fxpils.meshes.read import read_mesh

        print(read_mesh(file, surface=surface, curve=curve, name=name).summary())


def _summary(file: Path) -> str:
    from fxpils.files.formats import PROBLEM
    from fxpils.files.operators import read
    from fxpils.saved import load_problem
    from fxpils.training.display import describe_operator, describe_problem, table

    if not PROBLEM.is_format_of(file):
        return table(describe_operator(read(file)))
    problem = load_problem(file)
    return table([*describe_problem(problem), ("Preconditioner", problem.metric.description)])


def run(args: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if args is None else args)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack the letters of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    with reported():
        # A problem's own flags are only known once it is loaded.
        if words[:1] == ["train"] and len(words) > 1 and not words[1].startswith("-"):
            train(words[1], words[2:])
        else:
            tyro.extras.subcommand_cli_from_dict(
                {"train": train, "predict": predict, "inspect": inspect},
                prog="fxpils",
                description="Neural operators from FEniCSx weak forms, with no solution data.",
                args=words,
                config=(tyro.conf.FlagCreatePairsOff,),
            )
