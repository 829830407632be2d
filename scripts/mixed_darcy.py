"""Darcy flow around an impermeable disc in mixed form, on Raviart–Thomas elements."""

from pathlib import Path

import ufl
from dolfinx import fem

import fxpils as fx

OBSTACLE = Path(__file__).parents[1] / "meshes" / "obstacle.geo"


def mixed_darcy(mesh: Path = OBSTACLE, size: float = 0.05, degree: int = 2) -> fx.Problem:
    """Learn the flux and the pressure from the log-permeability.

    Args:
        mesh: A mesh or geometry with the boundary group 'obstacle'. Elsewhere the pressure is zero.
        size: The element size for a geometry.
        degree: That of the flux's element.
    """
    domain = fx.read_mesh(mesh, size=size)
    V = fem.functionspace(domain.mesh, ("RT", degree))
    Q = fem.functionspace(domain.mesh, ("DG", degree - 1))
    flux, p = fem.Function(V, name="flux"), fem.Function(Q, name="p")
    v, q = ufl.TestFunction(V), ufl.TestFunction(Q)
    k = fem.Function(fem.functionspace(domain.mesh, ("Lagrange", 2)))

    dx = ufl.dx(degree=2 * degree)
    darcy = (ufl.exp(-k) * ufl.inner(flux, v) - p * ufl.div(v)) * dx
    balance = (1 - ufl.div(flux)) * q * dx
    disc = fem.locate_dofs_topological(V, domain.mesh.topology.dim - 1, domain.facets("obstacle"))

    bcs = [fem.dirichletbc(fem.Function(V), disc)]
    return fx.Problem([darcy, balance], [flux, p], bcs, {"k": fx.GaussianField(k, length=0.2)})


if __name__ == "__main__":
    fx.main(mixed_darcy)
