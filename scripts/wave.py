"""A membrane with a random wave speed, released from rest in a random shape."""

import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import fxpils as fx

DT = 0.01


def wave(cells: int = 24, horizon: int = 200) -> fx.Problem:
    """Learn a step of Newmark's average acceleration, which conserves the energy.

    Args:
        cells: The number of cells along each side.
        horizon: The number of time steps. A wave crosses the square in about 100.
    """
    square = mesh.create_unit_square(MPI.COMM_SELF, cells, cells)
    V = fem.functionspace(square, ("Lagrange", 2))
    u, u1, u2, v = fem.Function(V, name="u"), fem.Function(V), fem.Function(V), ufl.TestFunction(V)
    c = fem.Function(fem.functionspace(square, ("Lagrange", 1)))

    tension = c**2 * ufl.grad(u + 2 * u1 + u2) / 4
    F = ((u - 2 * u1 + u2) / DT**2 * v + ufl.dot(tension, ufl.grad(v))) * ufl.dx
    square.topology.create_connectivity(1, 2)
    rim = fem.locate_dofs_topological(V, 1, mesh.exterior_facet_indices(square.topology))

    inputs = {
        "c": fx.BoundedField(c, length=0.25, low=0.8, high=1.2),
        "u1": fx.SineSeries(u1, modes=4, decay=1),
        "u2": fx.Same(u2, "u1"),
    }
    bcs = [fem.dirichletbc(0.0, rim, V)]
    return fx.Problem(F, u, bcs, inputs, feedback={"u1": "u", "u2": "u1"}, horizon=horizon)


if __name__ == "__main__":
    fx.main(wave)
