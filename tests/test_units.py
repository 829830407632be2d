"""The same physics in other units trains to about the same error."""

import numpy as np
import pytest
import ufl
from dolfinx import fem

import fxpils as fx


def error_over_variation(square, size=(1, 1), origin=0, modulus=1, level=0.0, variation=1):
    s = square(8, size, origin)
    source = modulus * variation / size[0] ** 2
    F = (s.k * s.laplace - s.f * s.v) * ufl.dx
    length = 0.4 * np.array(size)
    inputs = {
        "k": fx.LogNormalField(s.k, length, median=modulus, sigma=0.3),
        "f": fx.GaussianField(s.f, length, std=source),
    }
    wall = fem.dirichletbc(level, np.union1d(s.left, s.right), s.V)
    operator = fx.train(fx.Problem(F, s.u, [wall], inputs), steps=60, test_samples=16, quiet=True)
    return operator.metrics["error_over_variation"]["u"]


@pytest.fixture(scope="module")
def in_unit_scales(square):
    error = error_over_variation(square)
    assert error < 0.3
    return error


@pytest.mark.parametrize(
    "units",
    [
        {"size": (1e-3, 1e-3), "origin": 500},
        {"modulus": 2e11, "variation": 1e-6},
        {"level": 293.0, "variation": 1e-3},
        {"size": (100, 1)},
    ],
    ids=["millimetres far away", "steel", "kelvin", "long and thin"],
)
def test_units_do_not_matter(square, in_unit_scales, units):
    assert error_over_variation(square, **units) < 1.5 * in_unit_scales
