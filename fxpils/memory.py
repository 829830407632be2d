"""Refuses a job that cannot fit in memory, before it starts."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from fxpils.errors import InputError

LARGEST_FACTORISATION = {1: math.inf, 2: 2_000_000, 3: 150_000}
"""By dimension, the most unknowns for which a direct solver is preferred to multigrid."""

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def available_bytes() -> int:
    """This rank's share of free memory, within the limits of its cgroups and of ``ulimit``."""
    ranks = _ranks_on_node()  # Each holds the whole problem.
    limits = [psutil.virtual_memory().available // ranks]
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for (limit,) in cgroup_limits("memory", ["memory.max"], ["memory.limit_in_bytes"]):
            limits.append(limit // ranks - (used.rss - used.shared))
        for resource, taken in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                limits.append(limit - taken)
    return max(0, min(limits))


def _ranks_on_node() -> int:
    """As the launcher counts them. An allocation's count says nothing of what runs in it."""
    for name in "MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE":
        if name in os.environ:
            return int(os.environ[name])
    if "SLURM_STEP_NUM_TASKS" not in os.environ:
        return 1
    # "4(x2),3" stands for 4, 4 and 3.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    return dict(enumerate(counts)).get(int(os.environ.get("SLURM_NODEID", 0)), 1)


def cgroup_limits(controller: str, v2: list[str], v1: list[str]) -> Iterator[list[int]]:
    """The numbers in those files, for each cgroup around this process that sets a limit."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root, names = (CGROUPS / controller, v1) if controllers else (CGROUPS, v2)
        group = Path(path.lstrip("/"))
        for folder in group, *group.parents:  # A container sees its own group as the root.
            files = [root / folder / name for name in names]
            if all(os.access(file, os.R_OK) for file in files):
                words = [word for file in files for word in file.read_text().split()]
                if all(word.isdigit() for word in words):  # No limit is "max" or -1.
                    yield [int(word) for word in words]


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
