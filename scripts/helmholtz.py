"""Time-harmonic waves from a small source in a random medium, as real and imaginary parts."""

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import fxpils as fx


def helmholtz(cells: int = 32, wavelengths: float = 3) -> fx.Problem:
    """Learn the wave field from the wave speed, which varies by ±10 %.

    Args:
        cells: The number of cells along each side.
        wavelengths: The number of wavelengths across the square at the mean speed.
    """
    square = mesh.create_unit_square(MPI.COMM_SELF, cells, cells)
    V = fem.functionspace(square, ("Lagrange", 2))
    re, im = fem.Function(V, name="re"), fem.Function(V, name="im")
    c, v = fem.Function(fem.functionspace(square, ("Lagrange", 1))), ufl.TestFunction(V)

    x, y = ufl.SpatialCoordinate(square)
    source = ufl.exp(-((x - 0.3) ** 2 + (y - 0.4) ** 2) / 0.05**2)
    k = 2 * np.pi * wavelengths / c
    dx, ds = ufl.dx(degree=4), ufl.ds(degree=4)

    def wave(u: fem.Function) -> ufl.Form:
        return (ufl.dot(ufl.grad(u), ufl.grad(v)) - k**2 * u * v) * dx

    # The absorbing condition du/dn = iku couples the two parts.
    F = [wave(re) + k * im * v * ds - source * v * dx, wave(im) - k * re * v * ds]
    return fx.Problem(F, [re, im], inputs={"c": fx.BoundedField(c, length=0.2, low=0.9, high=1.1)})


if __name__ == "__main__":
    fx.main(helmholtz)
