"""A notched steel bar in plane strain, pulled and pushed well past yield, in SI units."""

from pathlib import Path

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem

import fxpils as fx

BAR = Path(__file__).parents[1] / "meshes" / "notched_bar.geo"
SHEAR, BULK, YIELD, HARDENING = 7.7e10, 1.67e11, 2.5e8, 2e9
STROKE = 2.5e-4  # The section between the notches has yielded at about a quarter of this.


def strain(u: ufl.core.expr.Expr) -> ufl.core.expr.Expr:
    e = ufl.sym(ufl.grad(u))
    return ufl.as_matrix([[e[0, 0], e[0, 1], 0], [e[0, 1], e[1, 1], 0], [0, 0, 0]])


def plasticity(refinement: float = 1.0, horizon: int = 60) -> fx.Problem:
    """Learn a load step of von Mises plasticity with linear isotropic hardening.

    Args:
        refinement: The factor by which the mesh's cells are smaller than usual.
        horizon: The number of load steps.
    """
    domain = fx.read_mesh(BAR, parameters={"refinement": refinement})
    V = fem.functionspace(domain.mesh, ("Lagrange", 2, (2,)))
    u, v, pull = fem.Function(V, name="u"), ufl.TestFunction(V), fem.Constant(domain.mesh, 0.0)
    points = (basix.ufl.quadrature_element("triangle", shape, degree=2) for shape in [(3,), ()])
    eps_p, p = (fem.Function(fem.functionspace(domain.mesh, element)) for element in points)

    xx, yy, xy = eps_p  # The plastic strain has no trace.
    plastic = ufl.as_matrix([[xx, xy, 0], [xy, yy, 0], [0, 0, -xx - yy]])
    trial = 2 * SHEAR * (ufl.dev(strain(u)) - plastic)
    von_mises = ufl.sqrt(1.5 * ufl.inner(trial, trial) + 1.0)  # 1 Pa² keeps it differentiable.
    dp = ufl.max_value(von_mises - YIELD - HARDENING * p, 0) / (3 * SHEAR + HARDENING)
    flow = 1.5 * dp * trial / von_mises
    stress = trial - 2 * SHEAR * flow + BULK * ufl.div(u) * ufl.Identity(3)
    F = ufl.inner(stress, strain(v)) * ufl.dx(degree=2)

    held = fem.locate_dofs_topological(V, 1, domain.facets("held"))
    pulled = fem.locate_dofs_topological(V.sub(0), 1, domain.facets("pulled"))
    grip = fem.dirichletbc(pull, pulled, V.sub(0))
    length = np.ptp(domain.mesh.geometry.x[:, 0])
    cycles = fx.History(fx.Uniform(pull, -STROKE, STROKE), kinds=("ramps", "smooth"), start=0)
    return fx.Problem(
        F,
        u,
        bcs=[fem.dirichletbc(np.zeros(2), held, V), grip],
        inputs={"pull": cycles, "eps_p": eps_p, "p": p},
        # Equal for a solution, but the mean over the bar evens out a prediction's error.
        outputs={"force": stress[0, 0] / length * ufl.dx(degree=2), "reaction": fx.reaction(grip)},
        feedback={
            "eps_p": eps_p + ufl.as_vector([flow[0, 0], flow[1, 1], flow[0, 1]]),
            "p": p + dp,
        },
        horizon=horizon,
    )


if __name__ == "__main__":
    fx.main(plasticity)
