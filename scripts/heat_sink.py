"""A finned aluminium heat sink on a gallium arsenide chip whose power varies, in SI units."""

from pathlib import Path

import ufl
from dolfinx import fem

import fxpils as fx

SINK = Path(__file__).parents[1] / "meshes" / "heat_sink.geo"
AMBIENT, FILM, CHIP_VOLUME, FULL_POWER, DT = 293.0, 100.0, 1.28e-7, 80.0, 0.3
JUNCTION = [0, 0, -0.002]  # The middle of the chip's insulated face.
# The heat capacity of a volume, the conductivity at 300 K, and the power of T that it follows.
MATERIALS = {"sink": (2.43e6, 160.0, 0.25), "chip": (1.76e6, 50.0, -1.25)}


def heat_sink(refinement: float = 1.0, horizon: int = 300) -> fx.Problem:
    """Learn a step of backward Euler, from the ambient temperature under any history of power.

    Args:
        refinement: The factor by which the mesh's cells are smaller than usual.
        horizon: The number of time steps.
    """
    domain = fx.read_mesh(SINK, parameters={"refinement": refinement})
    V = fem.functionspace(domain.mesh, ("Lagrange", 1))
    T, T_old, v = fem.Function(V, name="T"), fem.Function(V), ufl.TestFunction(V)
    T.x.array[:] = T_old.x.array[:] = AMBIENT
    power = fem.Constant(domain.mesh, 0.0)

    F = FILM * (T - AMBIENT) * v * domain.ds("cooled") - power / CHIP_VOLUME * v * domain.dx("chip")
    for name, (capacity, k, exponent) in MATERIALS.items():
        conduction = k * (T / 300) ** exponent * ufl.dot(ufl.grad(T), ufl.grad(v))
        F += (capacity * (T - T_old) / DT * v + conduction) * domain.dx(name)(degree=2)

    return fx.Problem(
        F,
        T,
        inputs={"T_old": T_old, "power": fx.History(fx.Uniform(power, 0, FULL_POWER))},
        outputs={"junction": fx.sensors(T, [JUNCTION])},
        feedback={"T_old": "T"},
        horizon=horizon,
    )


if __name__ == "__main__":
    fx.main(heat_sink)
