"""Darcy flow around an impermeable disc: -div(exp(k) grad u) = 1."""

from pathlib import Path

import ufl
from dolfinx import fem

import fxpils as fx

OBSTACLE = Path(__file__).parents[1] / "meshes" / "obstacle.geo"


def darcy(mesh: Path = OBSTACLE, size: float | None = None, length: float = 0.2) -> fx.Problem:
    """Learn the pressure from the log-permeability.

    Args:
        mesh: A mesh or geometry with the boundary group 'outer'.
        size: The element size for a geometry, in place of its own.
        length: The correlation length of the log-permeability.
    """
    domain = fx.read_mesh(mesh, size=size)
    V = fem.functionspace(domain.mesh, ("Lagrange", 2))
    u, k, v = fem.Function(V, name="u"), fem.Function(V), ufl.TestFunction(V)

    dx = ufl.dx(degree=4)
    F = (ufl.exp(k) * ufl.inner(ufl.grad(u), ufl.grad(v)) - v) * dx
    outer = fem.locate_dofs_topological(V, domain.mesh.topology.dim - 1, domain.facets("outer"))

    inputs = {"k": fx.GaussianField(k, length=length)}
    return fx.Problem(F, u, bcs=[fem.dirichletbc(0.0, outer, V)], inputs=inputs)


if __name__ == "__main__":
    fx.main(darcy)
