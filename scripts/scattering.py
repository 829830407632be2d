"""A plane wave scattered by a random inclusion, with a perfectly matched layer around it."""

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import grad, inner

import fxpils as fx


def scattering(cells: int = 32, wavelengths: float = 2) -> fx.Problem:
    """Learn the scattered wave from the refractive index and the angle of incidence.

    Args:
        cells: The number of cells along each side; a multiple of 8 fits the layer.
        wavelengths: The number of wavelengths across the square inside the layer.
    """
    half, layer, radius = 0.75, 0.25, 0.5
    square = mesh.create_rectangle(MPI.COMM_SELF, [(-1, -1), (1, 1)], (cells, cells))
    V = fem.functionspace(square, ("Lagrange", 2))
    u, v = fem.Function(V, name="u", dtype=np.complex128), ufl.TestFunction(V)
    n = fem.Function(fem.functionspace(square, ("Lagrange", 1)), dtype=np.complex128)
    angle = fem.Constant(square, np.complex128(0))

    x, y = ufl.SpatialCoordinate(square)
    k = np.pi * wavelengths / half
    incident = ufl.exp(1j * k * (x * ufl.cos(angle) + y * ufl.sin(angle)))
    contrast = ufl.conditional(x**2 + y**2 < radius**2, n**2 - 1, 0)
    # The layer stretches each coordinate into the complex plane, where outgoing waves decay.
    depths = (ufl.max_value(abs(t) - half, 0) / layer for t in (x, y))
    sx, sy = (1 + 12j * depth**2 / (k * layer) for depth in depths)
    stretch = ufl.as_matrix([[sy / sx, 0], [0, sx / sy]])

    source = k**2 * (sx * sy * u + contrast * (u + incident))
    F = (inner(stretch * grad(u), grad(v)) - inner(source, v)) * ufl.dx(degree=4)
    inputs = {
        "n": fx.BoundedField(n, length=0.3, low=1.0, high=1.3),
        "angle": fx.Uniform(angle, -np.pi / 8, np.pi / 8),
    }
    return fx.Problem(F, u, inputs=inputs)


if __name__ == "__main__":
    fx.main(scattering)
