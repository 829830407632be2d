"""The vector potential of a holding magnet, on Nédélec elements and in SI units."""

from pathlib import Path

import numpy as np
import ufl
from dolfinx import fem
from ufl import curl, inner

import fxpils as fx

HOLDER = Path(__file__).parents[1] / "meshes" / "holder.geo"
MU_0 = 4e-7 * np.pi


def magnet_3d(
    mesh: Path = HOLDER, size: float | None = None, degree: int = 1, field: bool = False
) -> fx.Problem:
    """Learn the potential, whose curl is the flux density, from the iron and the magnet.

    Args:
        mesh: A mesh or geometry with the groups of meshes/holder.geo.
        size: The element size for a geometry, in place of its own.
        degree: The element's.
        field: Vary the permeability from point to point, and not only between the two parts.
    """
    domain = fx.read_mesh(mesh, size=size)
    V = fem.functionspace(domain.mesh, ("N1curl", degree))
    A, v = fem.Function(V, name="A"), ufl.TestFunction(V)
    permeability = fem.Function(fem.functionspace(domain.mesh, ("DG", 0)))
    remanence = fem.Constant(domain.mesh, np.zeros(3))

    F = (
        inner(curl(A), curl(v))
        / (MU_0 * permeability)
        * (domain.dx("yoke") + domain.dx("workpiece"))
    )
    F += inner(curl(A) - remanence, curl(v)) / MU_0 * domain.dx("magnet")
    F += inner(curl(A), curl(v)) / MU_0 * domain.dx("air")
    # Too weak to change the flux density, this picks the potential that has no divergence.
    F += 1e-2 / MU_0 * inner(A, v) * domain.dx()
    outer = fem.locate_dofs_topological(V, 2, domain.facets("outer"))

    iron = fx.PerGroup(
        permeability, [domain.cells("yoke"), domain.cells("workpiece")], 5, 5000, log=True
    )
    random = fx.LogNormalField(permeability, length=0.02, median=100, sigma=1)
    inputs = {
        "permeability": random if field else iron,
        "remanence": fx.Uniform(remanence, [-0.4, -0.4, 0.8], [0.4, 0.4, 1.4]),
    }
    return fx.Problem(F, A, bcs=[fem.dirichletbc(fem.Function(V), outer)], inputs=inputs)


if __name__ == "__main__":
    fx.main(magnet_3d)
