"""Creeping flow of water past a cylinder, with an open outlet, on a mixed element."""

from pathlib import Path

import basix.ufl
import ufl
from dolfinx import fem

import fxpils as fx

CHANNEL = Path(__file__).parents[1] / "meshes" / "channel.geo"


def channel(mesh: Path = CHANNEL, size: float | None = None, viscosity: float = 1e-3) -> fx.Problem:
    """Learn the velocity w[0] and pressure w[1] from the inflow and a body force.

    Args:
        mesh: A mesh or geometry with the boundary groups 'inlet' and 'walls'.
        size: The element size for a geometry, in place of its own.
        viscosity: The dynamic viscosity.
    """
    domain = fx.read_mesh(mesh, size=size)
    cell = domain.mesh.basix_cell()
    P2, P1 = basix.ufl.element("P", cell, 2, shape=(2,)), basix.ufl.element("P", cell, 1)
    W = fem.functionspace(domain.mesh, basix.ufl.mixed_element([P2, P1]))
    V = W.sub(0).collapse()[0]
    (u, p), (v, q) = ufl.TrialFunctions(W), ufl.TestFunctions(W)
    inflow, f = fem.Function(V), fem.Function(V)

    viscous = viscosity * ufl.inner(ufl.grad(u), ufl.grad(v))
    a = (viscous - p * ufl.div(v) + q * ufl.div(u)) * ufl.dx
    L = ufl.dot(f, v) * ufl.dx

    def prescribe(velocity: fem.Function, group: str) -> fem.DirichletBC:
        dofs = fem.locate_dofs_topological((W.sub(0), V), 1, domain.facets(group))
        return fem.dirichletbc(velocity, dofs, W.sub(0))

    bcs = [prescribe(inflow, "inlet"), prescribe(fem.Function(V), "walls")]
    inputs = {
        "inflow": fx.GaussianField(inflow, length=0.2, mean=[1e-4, 0], std=[5e-5, 2e-5]),
        "f": fx.GaussianField(f, length=0.15, std=2e-5),
    }
    return fx.LinearProblem(a, L, u=fem.Function(W, name="w"), bcs=bcs, inputs=inputs)


if __name__ == "__main__":
    fx.main(channel)
