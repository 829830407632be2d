"""Burgers' equation on a periodic interval: the benchmark of Wang, Wang and Perdikaris (2021)."""

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import fxpils as fx

VISCOSITY, DT = 0.01, 0.01


def initial_states(x: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Draws of N(0, 625² (−Δ + 25)⁻⁴) at ``x``, without the constant mode."""
    k = 2 * np.pi * np.arange(1, 33)[:, None]
    modes = np.sqrt(2) * 625 / (k**2 + 25) ** 2 * np.array([np.cos(k * x), np.sin(k * x)])
    return np.tensordot(np.random.default_rng(seed).standard_normal((count, 2, len(k))), modes)


def burgers(cells: int = 64, horizon: int = 100) -> fx.Problem:
    """Learn a step of the implicit midpoint rule.

    Args:
        cells: The number of quadratic cells.
        horizon: The number of time steps.
    """
    V = fem.functionspace(mesh.create_unit_interval(MPI.COMM_SELF, cells), ("Lagrange", 2))
    u, u_old, v = fem.Function(V, name="u"), fem.Function(V), ufl.TestFunction(V)

    mid = (u + u_old) / 2
    F = (((u - u_old) / DT + mid * mid.dx(0)) * v + VISCOSITY * mid.dx(0) * v.dx(0)) * ufl.dx

    states = initial_states(V.tabulate_dof_coordinates()[:, 0], 10_000, seed=0)
    inputs = {"u_old": fx.Empirical(u_old, states)}
    return fx.Problem(F, u, [fx.periodic(V)], inputs, feedback={"u_old": "u"}, horizon=horizon)


if __name__ == "__main__":
    fx.main(burgers)
