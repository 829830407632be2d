"""The time of each public call and command, and of each script until its first training step.

Calls and commands use the Darcy example, at its usual size and at ten times the unknowns. Each
is timed once; the calls run on a tiny mesh first, so that they include no imports or compilation.
Commands and scripts are timed from their launch. Run this twice if the compiler's cache is cold.
"""

import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal
from unittest.mock import patch

import gmsh
import numpy as np
import tyro

import fxpils as fx
from benchmarks import sized
from benchmarks.measure import print_table, seconds
from benchmarks.problems import SCRIPTS
from benchmarks.width import TINY, USUAL
from fxpils.files.pictures import plot_comparison
from fxpils.files.xdmf import write_xdmf

OBSTACLE = SCRIPTS.parent / "meshes" / "obstacle.geo"
FXPILS = [sys.executable, "-m", "fxpils"]


def main(
    parts: tuple[Literal["calls", "help", "scripts"], ...] = ("calls", "help", "scripts"),
    unknowns: tuple[int, ...] = (USUAL["darcy"], 10 * USUAL["darcy"]),
    scripts: tuple[str, ...] | None = None,
) -> None:
    """Print a table for each part.

    Args:
        parts: What to time.
        unknowns: The sizes for the calls, and for the commands that read files.
        scripts: The training scripts to launch, in place of all. The last also runs on two ranks.
    """
    warnings.simplefilter("ignore")  # One step trains no good operator.
    with TemporaryDirectory() as name:
        folder = Path(name)
        if "calls" in parts:
            time_calls(TINY, folder)
            columns = {
                f"{n:,} (ms)": time_calls(n, folder) | time_commands(folder) for n in unknowns
            }
            print_table(
                {"Call, by unknowns": call} | {k: 1e3 * times[call] for k, times in columns.items()}
                for call in next(iter(columns.values()))
            )
        if "help" in parts:
            print_table({"Command": label, "Seconds": time} for label, time in time_help())
        if "scripts" in parts:
            rows = time_scripts(scripts or training_scripts(), folder)
            print_table({"Script": label, "First step (s)": time} for label, time in rows)


def time_calls(unknowns: int, folder: Path) -> dict[str, float]:
    """The seconds of each call. It leaves the files that ``time_commands`` reads."""
    times = {}

    def timed(label: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments, **options)
        times[label] = time.perf_counter() - start
        return result

    size = sized.obstacle_size(unknowns)
    _write_mesh(folder / "mesh.msh", size)
    timed("`read_mesh`, .geo", fx.read_mesh, OBSTACLE, size=size)
    domain = timed("`read_mesh`, .msh", fx.read_mesh, folder / "mesh.msh")
    with patch.object(fx, "read_mesh", return_value=domain):
        problem = timed("`Problem`", sized.darcy, unknowns)
    many = timed("`sample`, 256", problem.sample, 256, seed=0)
    few, one = ({"k": many["k"][:count]} for count in (8, 1))
    timed("`scales`", lambda: problem.scales)
    exact = timed("`solve`, 8", problem.solve, few)
    timed("`residual`, 8", problem.residual, exact, few)
    loss = timed("`PreconditionedLoss`", fx.PreconditionedLoss, problem)
    options = {"steps": 1, "test_samples": 0, "quiet": True}
    operator = timed("`train`, 1 step of that loss", fx.train, problem, loss=loss, **options)
    timed("`operator.save`", operator.save, folder / "operator.h5")
    operator = timed("`load`", fx.load, folder / "operator.h5")
    timed("`operator.on`", operator.on, problem)
    timed("Prediction, the first", operator, one)
    timed("Prediction, 1", operator, one)
    predicted = timed("Prediction, 256", operator, many)["u"][:8]
    timed("`estimate_error`, 8", problem.estimate_error, {"u": predicted}, few)
    saved = folder / "problem.h5"
    timed("`problem.save`, 8 tests", problem.save, saved, test_samples=8, overwrite=True)
    timed("`load_problem`", fx.load_problem, saved)

    mesh, layouts = problem.signature.mesh, problem.signature.unknowns
    pair = ({"u": values[0].numpy()} for values in (predicted, exact["u"]))
    timed("Picture", plot_comparison, folder / "picture.png", mesh, layouts, *pair)
    fields = {"u": (layouts["u"], predicted.numpy())}
    timed("XDMF, 8", write_xdmf, folder / "fields.xdmf", mesh, fields)
    np.savez(folder / "inputs.npz", k=few["k"].numpy())
    return times


def _write_mesh(path: Path, size: float) -> None:
    gmsh.initialize(readConfigFiles=False, interruptible=False)
    try:
        gmsh.option.setNumber("General.Terminal", 0)
        gmsh.open(str(OBSTACLE))
        for bound in "Min", "Max":
            gmsh.option.setNumber(f"Mesh.MeshSize{bound}", size)
        gmsh.model.mesh.generate(2)
        gmsh.write(str(path))
    finally:
        gmsh.finalize()


def time_commands(folder: Path) -> dict[str, float]:
    commands = {
        "`fxpils inspect`, mesh": "inspect mesh.msh",
        "`fxpils inspect`, operator": "inspect operator.h5",
        "`fxpils predict`, 8": "predict operator.h5 inputs.npz outputs.npz --overwrite",
    }
    return {label: _launch([*FXPILS, *words.split()], folder) for label, words in commands.items()}


def time_help() -> Iterator[tuple[str, float]]:
    for code in "import fxpils", "from fxpils import load", "from fxpils import Problem, train":
        yield f"`{code}`", _launch([sys.executable, "-c", code])
    for words in "--help", "train stokes --help":
        yield f"`fxpils {words}`", _launch([*FXPILS, *words.split()])


def _launch(command: list[str], folder: Path | None = None) -> float:
    return seconds(lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True))


def training_scripts() -> tuple[str, ...]:
    paths = sorted(SCRIPTS.glob("*.py"))
    return tuple(path.stem for path in paths if "fx.main(" in path.read_text())


def time_scripts(names: tuple[str, ...], folder: Path) -> Iterator[tuple[str, float]]:
    for name in names:
        flags = f"--steps 1 --test-samples 0 --overwrite --out {name}".split()
        command = [sys.executable, "-u", str(SCRIPTS / f"{name}.py"), *flags]
        yield name, _first_step(command, folder)
    ranks = ["mpirun", "-n", "2", *command]
    yield f"{name}, `mpirun -n 2`", _first_step(ranks, folder, OMP_NUM_THREADS="1")


def _first_step(command: list[str], folder: Path, **variables: str) -> float:
    """The seconds until the first line of progress, which follows a run's only step."""
    start, environment = time.perf_counter(), os.environ | variables
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=folder, env=environment) as job:
        times = [time.perf_counter() for line in job.stdout or () if line.startswith(b"Training")]
    if job.returncode:
        raise subprocess.CalledProcessError(job.returncode, command)
    return times[0] - start


if __name__ == "__main__":
    tyro.cli(main)
