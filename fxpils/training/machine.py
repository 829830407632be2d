"""How a process uses its machine: memory, threads and the device."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import psutil
import torch

from fxpils.errors import InputError
from fxpils.ranks import Ranks

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


@contextmanager
def tuned_for_steps() -> Iterator[None]:
    """Keep freed memory in the process, and treat denormal numbers as zero.

    Otherwise glibc returns each large tensor to the system, and faulting its pages back in can
    triple the time of a step.
    """
    libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    if libc:
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        if libc:  # glibc no longer adapts its thresholds, so they get values that suit tensors.
            libc.mallopt(_M_MMAP_MAX, int(os.environ.get("MALLOC_MMAP_MAX_", 2**16)))
            libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
            libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


@contextmanager
def sharing_cores(ranks: Ranks) -> Iterator[None]:
    """Divide the cores among the ranks that may run on them, unless OMP_NUM_THREADS is set."""
    threads = torch.get_num_threads()
    if ranks.size > 1:
        logical = psutil.cpu_count()
        mine = os.sched_getaffinity(0) if sys.platform == "linux" else set(range(logical))
        places = ranks.collect((platform.node(), mine))
        rivals = sum(host == platform.node() and bool(cpus & mine) for host, cpus in places)
        cores = len(mine) * (psutil.cpu_count(logical=False) or logical) // logical
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, cores // rivals))
    try:
        yield
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


def select_device(name: str, ranks: Ranks) -> torch.device:
    """The device of that name. The ranks of a node take its GPUs in turn."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    neighbours = ranks.collect(platform.node())[: ranks.rank].count(platform.node())
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    numbered = [f"cuda:{index}" for index in range(count)]
    if not count or name not in ("auto", "cuda", *numbered):
        raise InputError(
            f"There is no device '{name}'; torch sees {count} GPU(s). Use one of "
            f"{['auto', 'cpu', *numbered]}, or install a build of torch with CUDA."
        )
    device = torch.device(name if name in numbered else numbered[neighbours % count])
    torch.cuda.set_device(device)
    return device


def seed_torch(rng: np.random.Generator, device: torch.device) -> None:
    """Seed the generators that layers such as dropout draw from."""
    seed = int(rng.integers(2**63))
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
