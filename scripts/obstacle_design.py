"""Steady Navier–Stokes flow along a channel, past an obstacle of any smooth outline."""

from pathlib import Path

import numpy as np
import ufl
from dolfinx import fem

import fxpils as fx

CHANNEL = Path(__file__).parents[1] / "meshes" / "channel.geo"
HEIGHT, DIAMETER, SPEED = 0.41, 0.1, 0.2


def flow(domain: fx.Domain, Re: fem.Constant) -> tuple[list, list, list, dict]:
    """The problem on one outline: its residuals, unknowns, conditions and outputs."""
    V = fem.functionspace(domain.mesh, ("Lagrange", 2, (2,)))
    Q = fem.functionspace(domain.mesh, ("Lagrange", 1))
    u, p = fem.Function(V, name="u"), fem.Function(Q, name="p")
    v, q, dx = ufl.TestFunction(V), ufl.TestFunction(Q), ufl.dx(degree=4)

    stress = SPEED * DIAMETER / Re * ufl.grad(u) - p * ufl.Identity(2)
    momentum = (ufl.inner(stress, ufl.grad(v)) + ufl.dot(ufl.grad(u) * u, v)) * dx
    continuity = -q * ufl.div(u) * dx

    inflow = fem.Function(V)
    inflow.interpolate(lambda x: (6 * SPEED * x[1] * (HEIGHT - x[1]) / HEIGHT**2, 0 * x[1]))
    inlet, walls = (fem.locate_dofs_topological(V, 1, domain.facets(g)) for g in ("inlet", "walls"))
    bcs = [fem.dirichletbc(inflow, inlet), fem.dirichletbc(np.zeros(2), walls, V)]

    force = -stress * ufl.FacetNormal(domain.mesh) / (SPEED**2 * DIAMETER / 2)
    outputs = {"drag": force[0] * domain.ds("cylinder"), "lift": force[1] * domain.ds("cylinder")}
    return [momentum, continuity], [u, p], bcs, outputs


def obstacle_design(segments: int = 48, reynolds: tuple[float, float] = (5, 40)) -> fx.Problem:
    """Learn the flow, and so the coefficients of drag and lift, from the outline and Re.

    Args:
        segments: The number of cells around the obstacle.
        reynolds: The range of the Reynolds number.
    """
    domain = fx.read_mesh(CHANNEL, parameters={"segments": segments})
    Re = fem.Constant(domain.mesh, 20.0)
    F, unknowns, bcs, outputs = flow(domain, Re)
    inputs = {
        "outline": fx.BoundedField(domain.boundary_motion("cylinder"), 0.05, -0.015, 0.015),
        "Re": fx.LogUniform(Re, *reynolds),
    }
    return fx.Problem(F, unknowns, bcs, inputs, outputs=outputs)


if __name__ == "__main__":
    fx.main(obstacle_design)
