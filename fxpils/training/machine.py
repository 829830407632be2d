"""How a process uses its machine: memory, threads and the device."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxpils import memory
from fxpils.base import BaseProblem
from fxpils.core.problem import Stream
from fxpils.core.protocols import Loss
from fxpils.errors import InputError
from fxpils.memory import cgroup_limits
from fxpils.networks.precision import without_tf32
from fxpils.operator import Operator
from fxpils.ranks import Ranks

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4

# Gradients and temporaries about double what the backward pass keeps.
OVERHEAD = 2


@contextmanager
def tuned_for_steps(device: torch.device | None = None) -> Iterator[None]:
    """Keep freed memory in the process, treat denormal numbers as zero, and make a GPU repeatable.

    Otherwise glibc returns each large tensor to the system, and faulting its pages back in can
    triple the time of a step.
    """
    libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    if libc:
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
    torch.set_flush_denormal(True)
    try:
        with _repeatable(device) if device and device.type == "cuda" else nullcontext():
            yield
    finally:
        torch.set_flush_denormal(False)
        if libc:  # glibc no longer adapts its thresholds, so they get values that suit tensors.
            libc.mallopt(_M_MMAP_MAX, int(os.environ.get("MALLOC_MMAP_MAX_", 2**16)))
            libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
            libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


@contextmanager
def _repeatable(device: torch.device) -> Iterator[None]:
    """Deterministic CUDA kernels in full float32. A user's layer that has none draws a warning."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Read once, at the first product.
    cudnn, buffers = torch.backends.cudnn, torch.utils.deterministic
    mode = torch.get_deterministic_debug_mode()
    flags = cudnn.benchmark, buffers.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.set_deterministic_debug_mode(mode or "warn")
    cudnn.benchmark = buffers.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        # The fused kernels for attention become deterministic only in the mode that raises.
        with without_tf32(device), sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        cudnn.benchmark, buffers.fill_uninitialized_memory = flags  # type: ignore[attr-defined]


@contextmanager
def sharing_cores(ranks: Ranks) -> Iterator[None]:
    """Take no more threads than this rank's share of the cores, unless OMP_NUM_THREADS is set."""
    threads = torch.get_num_threads()
    logical = psutil.cpu_count()
    mine = os.sched_getaffinity(0) if sys.platform == "linux" else set(range(logical))
    places = ranks.collect((platform.node(), mine))
    neighbours = [cpus for host, cpus in places if host == platform.node()]
    cores = len(mine) * (psutil.cpu_count(logical=False) or logical) // logical
    share = cores // sum(bool(cpus & mine) for cpus in neighbours) if ranks.size > 1 else threads
    share = max(1, int(min(share, _cpu_quota() / len(neighbours))))
    if "OMP_NUM_THREADS" not in os.environ and share != threads:
        torch.set_num_threads(share)
    try:
        yield
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


def _cpu_quota() -> float:
    """The cores' worth of time that a container or a scheduler grants, on cores that all show."""
    limits = cgroup_limits("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min((quota / period for quota, period in limits), default=math.inf)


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


def check_training_memory(problem: BaseProblem, operator: Operator, loss: Loss, batch: int) -> None:
    one, two = (_kept_bytes(problem, operator, loss, count) for count in (1, 2))
    inputs = 8 * problem.signature.input_size
    each = OVERHEAD * (max(two - one, 0) + inputs + 8 * problem.signature.size)
    fitting = (memory.available_bytes() - OVERHEAD * one) // each + 1
    remedy = f"Use a batch of at most {fitting}, " if fitting > 0 else "Use "
    memory.require(
        OVERHEAD * one + each * (batch - 1),
        f"Training on batches of {batch}",
        remedy + "a smaller network or a coarser mesh.",
    )


def _kept_bytes(problem: BaseProblem, operator: Operator, loss: Loss, count: int) -> int:
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    inputs = {
        n: x.float() for n, x in problem.discrete.sample(count, Stream.SURVEY.generator()).items()
    }
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss.per_sample(operator.unconstrained(inputs), inputs)
    return sum(kept.values())
