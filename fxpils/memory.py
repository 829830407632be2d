"""Refuses a job that cannot fit in memory, before it starts."""

import math
import os
from pathlib import Path

import psutil

from fxpils.errors import InputError

LARGEST_FACTORISATION = {1: math.inf, 2: 2_000_000, 3: 150_000}
"""By dimension, the most unknowns for which a direct solver is preferred to multigrid."""


def available_bytes() -> int:
    """This rank's share of free memory, within a container's or a scheduler's cgroup limit."""
    limits = [psutil.virtual_memory().available]
    membership = Path("/proc/self/cgroup")
    if membership.exists():
        group = Path("/sys/fs/cgroup" + membership.read_text().split(":")[-1].strip())
        files = [folder / "memory.max" for folder in (group, *group.parents)]
        texts = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
        used = psutil.Process().memory_info().rss
        limits += [int(text) - used for text in texts if text.isdigit()]
    # The ranks on a node each hold the whole problem.
    ranks = os.environ.get("MPI_LOCALNRANKS") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE")
    return min(limits) // int(ranks or os.environ.get("SLURM_NTASKS_PER_NODE") or 1)


def require(needed: float, job: str, remedy: str) -> None:
    if needed > (available := available_bytes()):
        raise InputError(
            f"{job} needs about {needed / 1e9:.1f} GB of memory, but {available / 1e9:.1f} GB are "
            f"available. {remedy}"
        )


def problem_bytes(entries: int, dofs: int, dimension: int) -> float:
    """The peak of all set-up before the first step, from the entries of all element matrices.

    The factors of a direct solver grow as nested dissection predicts. The constants are fitted to
    the peak resident memory of Darcy, Stokes and elasticity problems, of up to a million unknowns
    in 2D and 300,000 in 3D.
    """
    factors = {1: 0.0, 2: 3 * math.log2(dofs + 1), 3: 1.2 * dofs ** (1 / 3)}[dimension]
    factors *= dofs <= LARGEST_FACTORISATION[dimension]
    return 2e8 + 3500 * dofs + entries * (50 + factors)
