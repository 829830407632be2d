"""Times multigrid cycles replayed by torch against a loop of PETSc's own application."""

import timeit

import torch
import tyro

import fxpils as fx
from fxpils.preconditioners.replay import replay
from fxpils.problems.stokes import stokes


def milliseconds(linear_map: fx.LinearMap, x: torch.Tensor) -> float:
    return 1e3 * min(timeit.repeat(lambda: linear_map(x), number=1, repeat=15))


def main(columns: int = 64, size: float | None = None) -> None:
    """Time the block norm of the Stokes benchmark.

    Args:
        columns: The batch size.
        size: The element size, in place of the paper's.
    """
    problem = stokes(size=size)
    (bridge,) = fx.PreconditionedLoss(problem, "gamg").metric.preconditioners
    replayed = replay(bridge, portable=True)
    print(
        f"{problem.signature.size:,} unknowns, {columns} columns, {torch.get_num_threads()} threads"
    )
    for dtype in torch.float32, torch.float64:
        # A residual arrives with the batch innermost, as sparse products leave it.
        x = torch.randn(problem.signature.size, columns, dtype=dtype).T
        loop, batch = milliseconds(bridge, x), milliseconds(replayed, x)
        print(f"{dtype}: PETSc {loop:.1f} ms, replay {batch:.1f} ms, ratio {loop / batch:.1f}")


if __name__ == "__main__":
    tyro.cli(main)
