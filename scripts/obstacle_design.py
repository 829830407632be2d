"""Steady Navier–Stokes flow along a channel, past an obstacle of any smooth outline."""

from pathlib import Path

import numpy as np
import ufl
from dolfinx import fem
from dolfinx.fem.petsc import NonlinearProblem

import fxpils as fx

CHANNEL = Path(__file__).parents[1] / "meshes" / "obstacle_design.geo"
HEIGHT, DIAMETER, SPEED = 0.41, 0.1, 0.2
OUTLINE, REYNOLDS = (-0.015, 0.015), (5, 40)
NEWTON = {
    "ksp_type": "preonly",
    "pc_type": "lu",
    "pc_factor_mat_solver_type": "mumps",
    "snes_error_if_not_converged": True,
}


def flow(domain: fx.Domain, Re: fem.Constant) -> tuple[list, list, list]:
    """The problem on one outline: its residuals, unknowns and conditions."""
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
    return [momentum, continuity], [u, p], bcs


def solve(F: list, unknowns: list, bcs: list) -> None:
    NonlinearProblem(F, unknowns, bcs=bcs, petsc_options_prefix="ns_", petsc_options=NEWTON).solve()


def force(domain: fx.Domain, F: list, state: list, direction: tuple[float, float]) -> ufl.Form:
    """The coefficient of the force on the obstacle: the residual, tested with an adjoint flow.

    For a solution, every test field that is ``direction`` on the obstacle and zero on the inlet
    and the walls gives the same force, that of ``fx.reaction``. With the adjoint flow, an error in
    a prediction near ``state`` cancels to first order.
    """
    z, s = (fem.Function(unknown.function_space) for unknown in state)
    V, tested = z.function_space, ufl.action(F[0], z) + ufl.action(F[1], s)
    held = fem.locate_dofs_topological(V, 1, domain.facets("inlet", "walls"))
    pulled = fem.locate_dofs_topological(V, 1, domain.facets("obstacle"))
    bcs = [fem.dirichletbc(np.zeros(2), held, V), fem.dirichletbc(np.array(direction), pulled, V)]
    solve([ufl.derivative(tested, unknown) for unknown in state], [z, s], bcs)
    return -2 / (SPEED**2 * DIAMETER) * tested


def obstacle_design(
    refinement: float = 1.0, reynolds: tuple[float, float] = REYNOLDS
) -> fx.Problem:
    """Learn the flow, and so the coefficients of drag and lift, from the outline and Re.

    Args:
        refinement: The factor by which the mesh's cells are smaller than usual.
        reynolds: The range of the Reynolds number.
    """
    domain = fx.read_mesh(CHANNEL, parameters={"refinement": refinement})
    Re = fem.Constant(domain.mesh, np.sqrt(reynolds[0] * reynolds[1]))
    F, unknowns, bcs = flow(domain, Re)

    solve(F, unknowns, bcs)  # The plain cylinder, whose adjoint flows serve every outline.
    directions = {"drag": (1.0, 0.0), "lift": (0.0, 1.0)}
    outputs = {name: force(domain, F, unknowns, d) for name, d in directions.items()}
    for unknown in unknowns:
        unknown.x.array[:] = 0

    inputs = {
        "outline": fx.BoundedField(domain.boundary_motion("obstacle"), 0.05, *OUTLINE),
        "Re": fx.LogUniform(Re, *reynolds),
    }
    return fx.Problem(F, unknowns, bcs, inputs, outputs=outputs)


if __name__ == "__main__":
    fx.main(obstacle_design)
