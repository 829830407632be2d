"""A steel strip in tension, with a hole whose radius and position vary, in SI units."""

from pathlib import Path

import ufl
from dolfinx import fem

import fxpils as fx

PLATE = Path(__file__).parents[1] / "meshes" / "plate.geo"
RANGES = {"radius": (0.005, 0.02), "along": (-0.03, 0.03), "across": (-0.015, 0.015)}
E, NU, TENSION = 2e11, 0.3, 1e8


def elasticity(domain: fx.Domain) -> tuple[ufl.Form, fem.Function, list, dict]:
    """The problem on one design: its residual, unknown, conditions and outputs."""
    V = fem.functionspace(domain.mesh, ("Lagrange", 2, (2,)))
    u, v = fem.Function(V), ufl.TestFunction(V)

    strain = ufl.sym(ufl.grad(u))
    stress = E / (1 + NU) * (strain + NU / (1 - NU) * ufl.tr(strain) * ufl.Identity(2))
    F = ufl.inner(stress, ufl.grad(v)) * ufl.dx(degree=2) - TENSION * v[0] * domain.ds("pulled")
    held = fem.locate_dofs_topological(V.sub(0), 1, domain.facets("held"))
    pin = fem.locate_dofs_topological(V.sub(1), 0, domain.entities(0, "pin"))
    bcs = [fem.dirichletbc(0.0, held, V.sub(0)), fem.dirichletbc(0.0, pin, V.sub(1))]

    von_mises = ufl.sqrt(1.5 * ufl.inner(stress, stress) - 0.5 * ufl.tr(stress) ** 2)
    return F, u, bcs, {"stress": von_mises, "work": TENSION * u[0] * domain.ds("pulled")}


def plate(refinement: float = 1.0) -> fx.Problem:
    """Learn the displacement, and so the stress, from the hole's radius and position.

    Args:
        refinement: The factor by which the mesh's cells are smaller than usual.
    """
    domain = fx.read_mesh(PLATE, parameters={"refinement": refinement})
    F, u, bcs, outputs = elasticity(domain)
    inputs = {name: fx.Uniform(domain.parameter(name), *ends) for name, ends in RANGES.items()}
    return fx.Problem(F, u, bcs, inputs, outputs=outputs)


if __name__ == "__main__":
    fx.main(plate)
