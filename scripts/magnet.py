"""The vector potential of an electromagnet with three magnetic materials, in SI units."""

from pathlib import Path

import numpy as np
import ufl
from dolfinx import fem

import fxpils as fx

MAGNET = Path(__file__).parents[1] / "meshes" / "magnet.geo"
MATERIALS = ("yoke", "armature", "shield")


def magnet(mesh: Path = MAGNET, size: float | None = None) -> fx.Problem:
    """Learn the potential, whose curl is the flux density, from the permeabilities and the current.

    Args:
        mesh: A mesh or geometry with the groups of meshes/magnet.geo.
        size: The element size for a geometry, in place of its own.
    """
    domain = fx.read_mesh(mesh, size=size)
    V = fem.functionspace(domain.mesh, ("Lagrange", 2))
    A, v = fem.Function(V, name="A"), ufl.TestFunction(V)
    permeability = fem.Function(fem.functionspace(domain.mesh, ("DG", 0)))
    permeability.x.array[:] = 1
    current = fem.Constant(domain.mesh, 1e6)

    F = ufl.dot(ufl.grad(A), ufl.grad(v)) / (4e-7 * np.pi * permeability) * domain.dx()
    F += current * v * domain.dx("coil out") - current * v * domain.dx("coil in")
    outer = fem.locate_dofs_topological(V, 1, domain.facets("outer"))

    materials = [domain.cells(name) for name in MATERIALS]
    inputs = {
        "permeability": fx.PerGroup(permeability, materials, 5, 5000, log=True),
        "current": fx.Uniform(current, 1e5, 3e6),
    }
    return fx.Problem(F, A, bcs=[fem.dirichletbc(0.0, outer, V)], inputs=inputs)


if __name__ == "__main__":
    fx.main(magnet)
