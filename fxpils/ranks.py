"""The processes that train together. MPI loads only if a launcher or the script needs it."""

import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from fxpils.errors import Error, InputError

# Where launchers state the number of ranks. Slurm is last, since mpirun may run inside its step.
LAUNCHERS = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


class Ranks:
    """Collective operations, which need no MPI when the process is alone.

    Attributes:
        comm: The communicator, or None for one process.
    """

    def __init__(self, comm: Any = None) -> None:
        self.comm = comm
        self.rank: int = comm.rank if comm else 0
        self.size: int = comm.size if comm else 1

    def share(self, count: int) -> slice:
        """This rank's run of ``count`` items. Shares differ by one item at most."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def collect[T](self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return self.comm.allgather(value) if self.comm else [value]

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value on rank 0, and none elsewhere."""
        return (self.comm.gather(value) or []) if self.comm else [value]

    def on_first[T](self, job: Callable[[], T]) -> T:
        """Do a job on rank 0. All ranks get its result, or raise its ``Error``."""
        if not self.comm:
            return job()
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = job()
            except Error as error:
                outcome = error
        outcome = self.comm.bcast(outcome)
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    def abort(self, report: Callable[[], Any], status: int) -> None:
        """Report a failure and end all ranks, which would otherwise wait for this one for ever."""
        if self.rank:
            time.sleep(2)  # If all ranks fail alike, rank 0 ends the job with a single report.
            print(f"Rank {self.rank} failed.", file=sys.stderr)
        report()
        if self.comm:
            sys.stdout.flush()
            sys.stderr.flush()
            time.sleep(0.3)  # A launcher drops the output that it has not yet forwarded.
            self.comm.Abort(status)


@functools.cache
def world() -> Ranks:
    """All ranks of the job. From the first call on, an uncaught exception ends them all."""
    variable = next((name for name in LAUNCHERS if name in os.environ), "")
    launched = int(os.environ.get(variable, 1))
    alone = launched == 1 if variable else "PMIX_RANK" not in os.environ
    if alone and "mpi4py.MPI" not in sys.modules:
        return Ranks()
    from mpi4py import MPI

    if MPI.COMM_WORLD.size == 1:
        if launched > 1:
            raise InputError(
                f"The launcher started {launched} processes, but MPI sees each as rank 0 of 1. "
                "Use the mpirun of the MPI that mpi4py was built with, or srun with --mpi=pmi2 for "
                f"MPICH and --mpi=pmix for Open MPI. To run alone, unset {variable}."
            )
        return Ranks()
    end_job_on_error()
    return Ranks(MPI.COMM_WORLD)


def running() -> Ranks:
    """The ranks that may be waiting for this one: those of MPI, if it has been started."""
    MPI = sys.modules.get("mpi4py.MPI")
    if MPI and MPI.Is_initialized() and not MPI.Is_finalized() and MPI.COMM_WORLD.size > 1:
        return Ranks(MPI.COMM_WORLD)
    return Ranks()


def is_launched() -> bool:
    return any(name in os.environ for name in (*LAUNCHERS, "PMIX_RANK"))


@functools.cache
def end_job_on_error() -> None:
    """From now on, an uncaught exception ends all ranks if MPI is running. This loads no MPI."""
    report = sys.excepthook
    sys.excepthook = lambda *failure: running().abort(lambda: report(*failure), 1)
