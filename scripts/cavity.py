"""Steady Navier–Stokes flow in a lid-driven cavity."""

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import fxpils as fx


def cavity(cells: int = 32, reynolds: tuple[float, float] = (10, 400)) -> fx.Problem:
    """Learn the velocity and pressure from the Reynolds number and the lid's velocity profile.

    Args:
        cells: The number of cells along each side.
        reynolds: The range of the Reynolds number.
    """
    square = mesh.create_unit_square(MPI.COMM_SELF, cells, cells)
    V = fem.functionspace(square, ("Lagrange", 2, (2,)))
    Q = fem.functionspace(square, ("Lagrange", 1))
    u, p = fem.Function(V, name="u"), fem.Function(Q, name="p")
    v, q = ufl.TestFunction(V), ufl.TestFunction(Q)
    Re, lid = fem.Constant(square, 100.0), fem.Function(V)

    viscous = ufl.inner(ufl.grad(u), ufl.grad(v)) / Re
    momentum = (viscous + ufl.dot(ufl.grad(u) * u, v) - p * ufl.div(v)) * ufl.dx
    continuity = -q * ufl.div(u) * ufl.dx

    top = fem.locate_dofs_geometrical(V, lambda x: np.isclose(x[1], 1))
    walls = fem.locate_dofs_geometrical(V, lambda x: np.isclose(x[0] * (1 - x[0]) * x[1], 0))
    bcs = [fem.dirichletbc(lid, top), fem.dirichletbc(np.zeros(2), walls, V)]

    sines = np.sin(np.pi * np.outer([1, 2, 3, 4], V.tabulate_dof_coordinates()[:, 0]))

    def profiles(count: int, rng: np.random.Generator) -> np.ndarray:
        """Half a sine wave of height one, bent by three overtones; along x only."""
        speed = rng.uniform([1, -0.3, -0.3, -0.15], [1, 0.3, 0.3, 0.15], (count, 4)) @ sines
        return np.stack([speed, np.zeros_like(speed)], axis=2).reshape(count, -1)

    inputs = {"Re": fx.LogUniform(Re, *reynolds), "lid": fx.Sampled(lid, profiles)}
    return fx.Problem([momentum, continuity], [u, p], bcs=bcs, inputs=inputs)


if __name__ == "__main__":
    fx.main(cavity)
