"""Vortices behind a cylinder in a channel, from rest: Schäfer and Turek's benchmark (1996)."""

from pathlib import Path

import numpy as np
import ufl
from dolfinx import fem

import fxpils as fx

WAKE = Path(__file__).parents[1] / "meshes" / "wake.geo"
HEIGHT, DIAMETER, DT = 0.41, 0.1, 0.01  # The mean inflow and the density are 1.


def shedding(refinement: float = 1.0, horizon: int = 800) -> fx.Problem:
    """Learn a step of BDF2, and so the coefficients of drag and lift, for Re from 60 to 150.

    Args:
        refinement: The factor by which the mesh's cells are smaller than usual.
        horizon: The number of time steps.
    """
    domain = fx.read_mesh(WAKE, parameters={"refinement": refinement})
    V = fem.functionspace(domain.mesh, ("Lagrange", 2, (2,)))
    Q = fem.functionspace(domain.mesh, ("Lagrange", 1))
    u, p = fem.Function(V, name="u"), fem.Function(Q, name="p")
    u1, u2, Re = fem.Function(V), fem.Function(V), fem.Constant(domain.mesh, 100.0)
    v, q, dx = ufl.TestFunction(V), ufl.TestFunction(Q), ufl.dx(degree=4)

    acceleration = (3 * u - 4 * u1 + u2) / (2 * DT) + ufl.grad(u) * u
    stress = DIAMETER / Re * ufl.grad(u) - p * ufl.Identity(2)
    momentum = (ufl.dot(acceleration, v) + ufl.inner(stress, ufl.grad(v))) * dx
    continuity = -q * ufl.div(u) * dx

    def prescribe(velocity: fem.Function, group: str) -> fem.DirichletBC:
        return fem.dirichletbc(velocity, fem.locate_dofs_topological(V, 1, domain.facets(group)))

    inflow, rest = fem.Function(V), fem.Function(V)
    inflow.interpolate(lambda x: (6 * x[1] * (HEIGHT - x[1]) / HEIGHT**2, np.zeros_like(x[1])))
    cylinder = prescribe(rest, "cylinder")
    force = -fx.reaction(cylinder) / (DIAMETER / 2)
    return fx.Problem(
        [momentum, continuity],
        [u, p],
        bcs=[prescribe(inflow, "inlet"), prescribe(rest, "walls"), cylinder],
        inputs={"u1": u1, "u2": u2, "Re": fx.Uniform(Re, 60, 150)},
        outputs={"drag": force[0], "lift": force[1]},
        feedback={"u1": "u", "u2": "u1"},
        horizon=horizon,
    )


if __name__ == "__main__":
    fx.main(shedding)
