"""Darcy flow through two materials with a rough interface, as in Li et al. (2021)."""

import numpy as np
import ufl
from dolfinx import fem
from scipy import fft

import fxpils as fx
from fxpils.problems.poisson import clamped_square


def two_phase_darcy(nodes: int = 85) -> fx.Problem:
    """Learn the pressure from a permeability that is 12 or 3, by the sign of a random field.

    Args:
        nodes: The number of nodes along each side.
    """
    V, zero = clamped_square(nodes)
    u, a, v = fem.Function(V, name="u"), fem.Function(V), ufl.TestFunction(V)
    F = (a * ufl.dot(ufl.grad(u), ufl.grad(v)) - v) * ufl.dx(degree=2)

    rows, columns = np.rint(V.tabulate_dof_coordinates()[:, :2].T * (nodes - 1)).astype(int)
    squares = (np.pi * np.arange(nodes)) ** 2
    amplitudes = 1 / (np.add.outer(squares, squares) + 9)
    amplitudes[0, 0] = 0

    def phases(count: int, rng: np.random.Generator) -> np.ndarray:
        noise = rng.standard_normal((count, nodes, nodes))
        field = fft.idctn(amplitudes * noise, axes=(1, 2), norm="ortho")
        return np.where(field[:, rows, columns] >= 0, 12.0, 3.0)

    return fx.Problem(F, u, bcs=[zero], inputs={"a": fx.Sampled(a, phases)})


if __name__ == "__main__":
    fx.main(two_phase_darcy)
