"""Run the benchmarks one after another, all with the same threads and allocator settings."""

import os
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Literal, get_args

import tyro

Name = Literal[
    "accuracy",
    "stresses",
    "transient",
    "designs",
    "labels",
    "geometry",
    "fno",
    "supervised",
    "residual",
    "cycle",
    "overhead",
    "prediction",
    "outputs",
    "trust",
    "width",
    "calls",
    "scaling",
    "kills",
]
PACKAGES = ("fxpils", "torch", "fenics-dolfinx", "petsc4py", "neuraloperator", "tensormesh-fem")
# glibc keeps freed memory, as fx.train arranges for itself. Page faults would slow a peer down.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def main(
    names: tuple[Name, ...] = get_args(Name),
    /,
    threads: int = 2,
    out: Path = Path("runs/benchmarks"),
) -> None:
    """Print each benchmark's tables, and write them to NAME.md. Keep the machine idle meanwhile.

    Args:
        names: The benchmarks. `python -m benchmarks.NAME --help` shows the sizes of each.
        threads: The number of threads, except beside a peer that can use only one.
        out: The folder for the tables.
    """
    installed = {d.name: d.version for d in metadata.distributions() if d.name in PACKAGES}
    versions = ", ".join(f"{name} {installed.get(name, 'missing')}" for name in PACKAGES)
    setting = f"{threads} threads on {platform.platform()}; {versions}"
    environment = os.environ | ALLOCATOR | {"OMP_NUM_THREADS": str(threads)}
    out.mkdir(parents=True, exist_ok=True)
    failed = [name for name in names if not _run(name, setting, environment, out)]
    sys.exit(f"These benchmarks failed: {', '.join(failed)}." if failed else 0)


def _run(name: str, setting: str, environment: dict[str, str], out: Path) -> bool:
    command, lines = [sys.executable, "-m", f"benchmarks.{name}"], [f"## {name}\n\n{setting}\n"]
    print(f"\n{lines[0]}", end="", flush=True)
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode == 0:
        (out / f"{name}.md").write_text("".join(lines), encoding="utf-8")
    return process.returncode == 0


if __name__ == "__main__":
    tyro.cli(main, prog="python -m benchmarks")
