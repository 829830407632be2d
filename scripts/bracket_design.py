"""A steel bracket whose thickness, fillet, hole and load vary, in SI units."""

from pathlib import Path

import numpy as np
import ufl
from dolfinx import fem

import fxpils as fx

BRACKET = Path(__file__).parents[1] / "meshes" / "bracket_design.geo"
RANGES = {"thickness": (0.008, 0.015), "fillet": (0.006, 0.018), "hole": (0.005, 0.012)}
FORCES = [-1000, -500, -2000], [1000, 500, -500]
E, NU, DENSITY, WIDTH = 2e11, 0.3, 7850, 0.04


def elasticity(domain: fx.Domain, force: fem.Constant) -> tuple[ufl.Form, fem.Function, list, dict]:
    """The problem on one design: its residual, unknown, conditions and outputs."""
    V = fem.functionspace(domain.mesh, ("Lagrange", 2, (3,)))
    u, v, dx = fem.Function(V), ufl.TestFunction(V), ufl.dx(domain.mesh, degree=2)

    strain = ufl.sym(ufl.grad(u))
    stress = E / (1 + NU) * (strain + NU / (1 - 2 * NU) * ufl.tr(strain) * ufl.Identity(3))
    traction = force / (WIDTH * domain.parameter("thickness"))
    F = ufl.inner(stress, ufl.grad(v)) * dx - ufl.dot(traction, v) * domain.ds("tip")
    wall = fem.dirichletbc(np.zeros(3), fem.locate_dofs_topological(V, 2, domain.facets("wall")), V)

    von_mises = ufl.sqrt(1.5 * ufl.inner(ufl.dev(stress), ufl.dev(stress)))
    outputs = {
        "stress": (von_mises, fem.functionspace(domain.mesh, ("Lagrange", 2))),
        "work": ufl.dot(traction, u) * domain.ds("tip"),
        "mass": DENSITY * dx,
    }
    return F, u, [wall], outputs


def bracket_design(refinement: float = 1.0) -> fx.Problem:
    """Learn the displacement, and so the stress, from three dimensions and the force on the tip.

    Args:
        refinement: The factor by which the mesh's cells are smaller than usual.
    """
    domain = fx.read_mesh(BRACKET, parameters={"refinement": refinement})
    force = fem.Constant(domain.mesh, np.zeros(3))
    F, u, bcs, outputs = elasticity(domain, force)
    inputs = {name: fx.Uniform(domain.parameter(name), *ends) for name, ends in RANGES.items()}
    inputs["force"] = fx.Uniform(force, *FORCES)
    return fx.Problem(F, u, bcs, inputs, outputs=outputs)


if __name__ == "__main__":
    fx.main(bracket_design)
