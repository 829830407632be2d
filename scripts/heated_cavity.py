"""Natural convection of air in a square cavity with a hot and a cold wall."""

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import div, dot, grad, inner

import fxpils as fx

PRANDTL = 0.71


def heated_cavity(cells: int = 24, rayleigh: tuple[float, float] = (1e3, 1e6)) -> fx.Problem:
    """Learn velocity, pressure and temperature from the Rayleigh number and the hot wall's profile.

    Args:
        cells: The number of cells along each side.
        rayleigh: The range of the Rayleigh number.
    """
    square = mesh.create_unit_square(MPI.COMM_SELF, cells, cells)
    x = square.geometry.x
    x -= 0.7 * np.sin(2 * np.pi * x) / (2 * np.pi)  # Finer in the boundary layers.
    V, Q, S = (fem.functionspace(square, e) for e in [("P", 2, (2,)), ("P", 1), ("P", 2)])
    u, p, T = fem.Function(V, name="u"), fem.Function(Q, name="p"), fem.Function(S, name="T")
    v, q, s = map(ufl.TestFunction, (V, Q, S))
    Ra, hot, dx = fem.Constant(square, 1e3), fem.Function(S), ufl.dx(degree=5)

    viscous, buoyancy = PRANDTL * inner(grad(u), grad(v)), Ra * PRANDTL * T * v[1]
    momentum = (viscous + dot(grad(u) * u, v) - p * div(v) - buoyancy) * dx
    heat = (dot(grad(T), grad(s)) + dot(u, grad(T)) * s) * dx

    edge = fem.locate_dofs_geometrical(V, lambda x: np.isclose(abs(x[:2] - 0.5).max(axis=0), 0.5))
    left = fem.locate_dofs_geometrical(S, lambda x: np.isclose(x[0], 0))
    right = fem.locate_dofs_geometrical(S, lambda x: np.isclose(x[0], 1))
    bcs = [
        fem.dirichletbc(np.zeros(2), edge, V),
        fem.dirichletbc(hot, left),
        fem.dirichletbc(-0.5, right, S),
    ]
    inputs = {
        "Ra": fx.LogUniform(Ra, *rayleigh),
        "hot": fx.GaussianField(hot, length=0.4, mean=0.5, std=0.1),
    }
    return fx.Problem([momentum, -q * div(u) * dx, heat], [u, p, T], bcs=bcs, inputs=inputs)


if __name__ == "__main__":
    fx.main(heated_cavity)
