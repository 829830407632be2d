"""A steel bracket, fixed to a wall and loaded at its tip, in SI units."""

from pathlib import Path

import numpy as np
import ufl
from dolfinx import fem

import fxpils as fx

BRACKET = Path(__file__).parents[1] / "meshes" / "bracket.geo"


def elasticity(mesh: Path = BRACKET, size: float | None = None, nu: float = 0.3) -> fx.Problem:
    """Learn the displacement from the field of Young's modulus and the traction.

    Args:
        mesh: A mesh or geometry with the boundary groups 'wall' and 'tip'.
        size: The element size for a geometry, in place of its own.
        nu: Poisson's ratio.
    """
    domain = fx.read_mesh(mesh, size=size)
    V = fem.functionspace(domain.mesh, ("Lagrange", 2, (3,)))
    u, v = ufl.TrialFunction(V), ufl.TestFunction(V)
    E = fem.Function(fem.functionspace(domain.mesh, ("Lagrange", 1)))
    traction = fem.Constant(domain.mesh, np.zeros(3))

    strain = ufl.sym(ufl.grad(u))
    stress = E / (1 + nu) * (strain + nu / (1 - 2 * nu) * ufl.tr(strain) * ufl.Identity(3))
    a = ufl.inner(stress, ufl.grad(v)) * ufl.dx(degree=2)
    L = ufl.dot(traction, v) * domain.ds("tip")
    wall = fem.dirichletbc(np.zeros(3), fem.locate_dofs_topological(V, 2, domain.facets("wall")), V)

    inputs = {
        "E": fx.LogNormalField(E, length=0.02, median=2e11, sigma=0.25),
        "traction": fx.Uniform(traction, -2e6, 2e6),
    }
    return fx.LinearProblem(a, L, bcs=[wall], inputs=inputs)


if __name__ == "__main__":
    fx.main(elasticity)
