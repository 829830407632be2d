"""Convection and diffusion in a uniform flow of any direction, with boundary layers."""

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import fxpils as fx


def convection(cells: int = 64, peclet: float = 100) -> fx.Problem:
    """Learn the concentration from the flow's direction and the source.

    Args:
        cells: The number of cells along each side; more than half the Péclet number.
        peclet: The Péclet number.
    """
    square = mesh.create_unit_square(MPI.COMM_SELF, cells, cells)
    V = fem.functionspace(square, ("Lagrange", 1))
    u, v = ufl.TrialFunction(V), ufl.TestFunction(V)
    angle, f = fem.Constant(square, 0.0), fem.Function(V)

    flow = ufl.as_vector([ufl.cos(angle), ufl.sin(angle)])
    a = (ufl.dot(ufl.grad(u), ufl.grad(v)) / peclet + ufl.dot(flow, ufl.grad(u)) * v) * ufl.dx
    L = f * v * ufl.dx
    square.topology.create_connectivity(1, 2)
    boundary = fem.locate_dofs_topological(V, 1, mesh.exterior_facet_indices(square.topology))

    inputs = {"angle": fx.Uniform(angle, 0, 2 * np.pi), "f": fx.GaussianField(f, length=0.15)}
    return fx.LinearProblem(a, L, bcs=[fem.dirichletbc(0.0, boundary, V)], inputs=inputs)


if __name__ == "__main__":
    fx.main(convection)
