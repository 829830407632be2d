"""Stokes flow around a disc, driven by a random body force."""

from pathlib import Path

import ufl
from dolfinx import fem

import fxpils as fx

OBSTACLE = Path(__file__).with_name("obstacle.geo")


def stokes(mesh: Path = OBSTACLE, size: float | None = None, modes: int = 10) -> fx.Problem:
    """Learn the velocity and pressure of Stokes flow from its body force.

    Args:
        mesh: A mesh or geometry with the boundary groups 'outer' and 'obstacle'.
        size: The element size for a geometry, in place of its own.
        modes: The number of sine modes of the force along each axis.
    """
    domain = fx.read_mesh(mesh, size=size)
    dim = domain.mesh.geometry.dim
    V = fem.functionspace(domain.mesh, ("Lagrange", 2, (dim,)))
    Q = fem.functionspace(domain.mesh, ("Lagrange", 1))
    u, p, f = fem.Function(V, name="u"), fem.Function(Q, name="p"), fem.Function(V)
    v, q = ufl.TestFunction(V), ufl.TestFunction(Q)

    momentum = (ufl.inner(ufl.grad(u), ufl.grad(v)) - p * ufl.div(v) - ufl.dot(f, v)) * ufl.dx
    continuity = -q * ufl.div(u) * ufl.dx
    walls = fem.locate_dofs_topological(V, dim - 1, domain.facets("outer", "obstacle"))
    no_slip = fem.dirichletbc(fem.Function(V), walls)

    inputs = {"f": fx.SineSeries(f, modes=modes)}
    return fx.Problem([momentum, continuity], [u, p], bcs=[no_slip], inputs=inputs)
