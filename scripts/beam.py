"""A neo-Hookean cantilever, 20 × 1 × 1, bent by up to three quarters of its length."""

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import fxpils as fx


def beam(cells: tuple[int, int, int] = (16, 2, 2), load: float = 13.5) -> fx.Problem:
    """Learn the displacement from the field of Young's modulus and the load on the tip.

    Args:
        cells: The number of cells along each axis.
        load: The largest downward traction.
    """
    box = mesh.create_box(MPI.COMM_SELF, [(0, 0, 0), (20, 1, 1)], cells, mesh.CellType.hexahedron)
    V = fem.functionspace(box, ("Lagrange", 2, (3,)))
    u, v = fem.Function(V, name="u"), ufl.TestFunction(V)
    E, traction = fem.Function(fem.functionspace(box, ("Lagrange", 1))), fem.Constant(box, 0.0)

    nu, deformation = 0.3, ufl.variable(ufl.Identity(3) + ufl.grad(u))
    mu, lame = E / (2 + 2 * nu), E * nu / ((1 + nu) * (1 - 2 * nu))
    log_J = ufl.ln(ufl.det(deformation))
    energy = mu / 2 * (ufl.inner(deformation, deformation) - 3) - mu * log_J + lame / 2 * log_J**2
    stress = ufl.diff(energy, deformation)

    tip = mesh.meshtags(box, 2, mesh.locate_entities(box, 2, lambda x: np.isclose(x[0], 20)), 1)
    ds = ufl.Measure("ds", box, subdomain_data=tip)
    F = ufl.inner(stress, ufl.grad(v)) * ufl.dx(degree=4) + traction * v[2] * ds(1)
    wall = fem.locate_dofs_geometrical(V, lambda x: np.isclose(x[0], 0))

    inputs = {
        "E": fx.LogNormalField(E, length=3, median=1e4, sigma=0.2),
        "traction": fx.Uniform(traction, 0, load),
    }
    return fx.Problem(F, u, bcs=[fem.dirichletbc(np.zeros(3), wall, V)], inputs=inputs)


if __name__ == "__main__":
    fx.main(beam)
