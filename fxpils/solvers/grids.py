"""The nested grids of geometric multigrid, found from the coordinates of the nodes."""

from functools import reduce

import numpy as np
import scipy
import scipy.sparse as sp

from fxpils.core.lattice import grid_of
from fxpils.core.maps import SparseMap
from fxpils.core.spaces import Part
from fxpils.errors import InputError
from fxpils.solvers.spectrum import arnoldi, probes

JACOBI_WEIGHT = 8 / 9  # The best smoother for bilinear elements.


def find_grid(part: Part) -> tuple[list[np.ndarray], np.ndarray]:
    """The ticks on each axis of the part's dyadic grid, and its dofs in the grid's shape."""
    remedy = "Use such a mesh, or preconditioner='gamg'."
    grid = grid_of(part, "Geometric multigrid", remedy)
    if any((len(ticks) - 1).bit_count() != 1 for ticks in grid.ticks):
        raise InputError(
            f"Geometric multigrid needs 2^k + 1 nodes along each axis, but the nodes of "
            f"'{part.name}' form a grid of {' × '.join(map(str, grid.nodes.shape))}. {remedy}"
        )
    return grid.ticks, part.dofs[grid.nodes]


def prolongations(parts: list[Part], free: np.ndarray) -> list[sp.csr_array]:
    """Multilinear interpolation between free dofs, finest first, for the parts side by side."""
    grids = [find_grid(part) for part in parts]
    fine = np.concatenate([dofs.ravel() for _, dofs in grids])
    found: list[sp.csr_array] = []
    while True:
        grids, blocks = map(list, zip(*(_coarsen(*grid) for grid in grids), strict=True))
        coarse = np.concatenate([dofs.ravel() for _, dofs in grids])
        if len(coarse) == len(fine) or not free[coarse].any():
            return found
        matrix = sp.diags_array(1.0 * free[fine]) @ sp.block_diag(blocks, format="csr")
        # The finest level has all dofs, in the problem's order; the others only free ones.
        rows = free[fine] if found else np.argsort(fine)
        found.append(sp.csr_array(matrix[rows][:, free[coarse]]))
        fine = coarse


def _coarsen(
    axes: list[np.ndarray], dofs: np.ndarray
) -> tuple[tuple[list[np.ndarray], np.ndarray], sp.sparray]:
    """The next grid and the interpolation from it. Stretched cells first become square."""
    spacings = [np.ptp(ticks) / (len(ticks) - 1) if len(ticks) > 3 else np.inf for ticks in axes]
    steps = [2 if spacing < 1.5 * min(spacings) else 1 for spacing in spacings]
    coarse = [ticks[::step] for ticks, step in zip(axes, steps, strict=True)]
    factors = [
        *map(_linear_interpolation, coarse, axes, strict=True),
        sp.eye_array(dofs.shape[-1]),
    ]
    matrix = reduce(lambda a, b: sp.kron(a, b, format="csr"), factors)
    return (coarse, dofs[tuple(slice(None, None, step) for step in steps)]), matrix


def _linear_interpolation(ticks: np.ndarray, points: np.ndarray) -> sp.csr_array:
    knots = np.pad(ticks, 1, mode="edge")
    matrix = scipy.interpolate.BSpline.design_matrix(points, knots, 1)  # It loads on first use.
    matrix.eliminate_zeros()
    return matrix


def smoother_options(matrix: sp.csr_array, transfers: list[sp.csr_array]) -> dict[str, float]:
    """Each level's Jacobi weight: less than 8/9 where that would not damp the roughest modes."""
    options = {}
    for level, prolongation in zip(range(len(transfers), 0, -1), transfers, strict=True):
        jacobi = SparseMap(sp.diags_array(1 / matrix.diagonal()) @ matrix)
        largest = np.abs(arnoldi(jacobi, probes(1, matrix.shape[0]), 12)).max()
        options[f"mg_levels_{level}_ksp_richardson_scale"] = min(JACOBI_WEIGHT, 4 / 3 / largest)
        matrix = prolongation.T @ matrix @ prolongation
    return options
