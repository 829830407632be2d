"""A multigrid V-cycle replayed by torch on a batch, beside a loop of PETSc's own ``apply``.

The cycle is that of the default loss: GAMG on the Poisson matrix, or on the velocity block of
Stokes. Both sides get one thread, since PETSc has no more, and the layout that suits them: PETSc
a ready vector for each column, always in float64, and torch a matrix with the batch innermost,
as sparse products leave a residual. The difference is that of the results.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import tyro

import fxpils as fx
from benchmarks.measure import print_table, side_by_side
from fxpils.core.constraints import Gauged
from fxpils.core.maps import BlockDiagonal, Chain
from fxpils.problems.poisson import poisson
from fxpils.problems.stokes import stokes
from fxpils.solvers.cycles import replay
from fxpils.solvers.petsc import PetscMap


def bridge_in(linear_map: fx.LinearMap) -> PetscMap:
    match linear_map:
        case Chain([inner]) | Gauged(inner) | BlockDiagonal([(_, inner), *_]):
            return bridge_in(inner)
    assert isinstance(linear_map, PetscMap)
    return linear_map


def compare(problem: fx.Problem, columns: int, repeats: int) -> Iterator[dict[str, Any]]:
    """A row for each dtype."""
    bridge = bridge_in(fx.PreconditionedLoss(problem).metric.preconditioners[0])
    cycle, pc = replay(bridge, portable=True), bridge.solver.ksp.getPC()
    matrix = pc.getOperators()[0]
    residuals = np.random.default_rng(0).standard_normal((matrix.getSize()[0], columns))
    vectors = [matrix.createVecs() for _ in range(columns)]
    for (x, _), column in zip(vectors, residuals.T, strict=True):
        x.array[:] = column

    def loop() -> None:
        for x, y in vectors:
            pc.apply(x, y)

    runs: dict[str, Callable[[], Any]] = {
        dtype: partial(cycle, torch.from_numpy(residuals.astype(dtype)).T)
        for dtype in ("float32", "float64")
    }
    times = side_by_side(runs | {"PETSc": loop}, repeats)
    expected = torch.from_numpy(np.stack([y.array for _, y in vectors]))
    for dtype, run in runs.items():
        yield {
            "Unknowns": len(residuals),
            "dtype": dtype,
            "PETSc, ms": 1e3 * times["PETSc"],
            "Replay, ms": 1e3 * times[dtype],
            "Ratio": times["PETSc"] / times[dtype],
            "Difference": float((run() - expected).norm() / expected.norm()),
        }


def main(columns: int = 64, repeats: int = 25, tiny: bool = False) -> None:
    """Print the times on the benchmarks' meshes, and with ten times the unknowns.

    Args:
        columns: The batch size.
        repeats: The number of timed applications.
        tiny: Whether to use one coarse mesh for each problem instead.
    """
    torch.set_num_threads(1)
    sizes, sides = ([0.12], [17]) if tiny else ([None, 0.0108], [65, 206])
    problems = [("Stokes", partial(stokes, size=size)) for size in sizes]
    problems += [("Poisson", partial(poisson, nodes)) for nodes in sides]
    print_table(
        {"Problem": name} | row
        for name, make in problems
        for row in compare(make(), columns, repeats)
    )


if __name__ == "__main__":
    tyro.cli(main)
