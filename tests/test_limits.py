"""The memory and the cores that launchers, cgroups and ulimit leave to a process."""

import resource
from types import SimpleNamespace

import psutil
import pytest
import torch

import fxpils as fx
from fxpils import memory
from fxpils.ranks import Ranks
from fxpils.training.machine import sharing_cores

GB = 10**9
STEP = {"SLURM_STEP_NUM_TASKS": "11", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}


@pytest.fixture(autouse=True)
def cgroups(tmp_path, monkeypatch):
    """A machine with 1,200 GB free, and a function that puts the process in cgroups."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1200 * GB))
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)

    def enter(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return enter


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ({"SLURM_NTASKS_PER_NODE": "120"}, 1),
        (STEP | {"SLURM_NODEID": "1"}, 4),
        (STEP | {"SLURM_NODEID": "2"}, 3),
        (STEP | {"OMPI_COMM_WORLD_LOCAL_SIZE": "6"}, 6),
        ({"MPI_LOCALNRANKS": "2", "SLURM_NTASKS_PER_NODE": "120"}, 2),
    ],
)
def test_memory_is_divided_among_the_ranks_that_run(monkeypatch, variables, ranks):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert memory.available_bytes() == 1200 * GB / ranks


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": 400 * GB, "job/step/memory.max": "max"}),
        ("0::/job:1", {"job:1/memory.max": 400 * GB}),
        (
            "4:memory:/job\n1:cpu:/other\n0::/",
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/job/memory.limit_in_bytes": 400 * GB,
                "memory/other/memory.limit_in_bytes": GB,
            },
        ),
        ("4:memory:/docker/hidden", {"memory/memory.limit_in_bytes": 400 * GB}),
    ],
)
def test_each_rank_pays_for_what_it_holds_of_a_cgroup(cgroups, monkeypatch, membership, files):
    cgroups(membership, files)
    monkeypatch.setenv("MPI_LOCALNRANKS", "4")
    held = psutil.Process().memory_info()
    assert memory.available_bytes() == pytest.approx(100 * GB - held.rss + held.shared, abs=1e7)


@pytest.mark.parametrize(
    ("kind", "used"), [(resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")]
)
def test_a_job_beyond_a_ulimit_is_refused(kind, used):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), used) + GB, before[1]))
    try:
        memory.require(0.9 * GB, "The job", "")
        with pytest.raises(fx.InputError, match=r"1\.0 GB are available"):
            memory.require(1.1 * GB, "The job", "")
    finally:
        resource.setrlimit(kind, before)


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/pod/box", {"pod/cpu.max": "350000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "9600000 100000"}, 64),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": 100000, "cpu/cpu.cfs_period_us": 50000}, 2),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_a_cpu_quota_limits_the_threads(cgroups, monkeypatch, membership, files, threads):
    cgroups(membership, files)
    counts = [64]
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with sharing_cores(Ranks()):
        assert counts[-1] == threads
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    with sharing_cores(Ranks()):
        assert counts[-1] == 64
