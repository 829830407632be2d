import itertools

import basix.ufl
import numpy as np
import pytest
import torch
from dolfinx import fem, mesh
from hypothesis import given, settings
from hypothesis import strategies as st
from mpi4py import MPI
from scipy import stats

import fxpils as fx
from fxpils import InputError
from fxpils.forms.spaces import layout_of
from fxpils.inputs import fields


def function(element=("P", 1), n=6, dimension=2, size=1.0, origin=0.0):
    create = [mesh.create_unit_interval, mesh.create_unit_square, mesh.create_unit_cube]
    domain = create[dimension - 1](MPI.COMM_SELF, *[n] * dimension)
    domain.geometry.x[:, :dimension] = origin + size * domain.geometry.x[:, :dimension]
    return fem.Function(fem.functionspace(domain, element))


def constant(shape=()):
    return fem.Constant(function().function_space.mesh, np.zeros(shape))


def points(f):
    return f.function_space.tabulate_dof_coordinates()[:, : f.function_space.mesh.geometry.dim]


def draw(distribution, count, seed=0):
    layout = layout_of("k", distribution.target)
    values = distribution.sampler(layout).draw(count, np.random.default_rng(seed))
    assert values.dtype == torch.float64
    assert values.shape == (count, layout.size)
    return values.numpy()


def kernel(x, length):
    return np.exp(-(((x[:, None] - x) / length) ** 2).sum(2) / 2)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.floats(-1e3, 1e3), st.floats(1e-3, 1e3), st.floats(0.01, 100))
def test_exact_covariance_on_any_interval(low, extent, ratio):
    x, length = np.linspace(low, low + extent, 150)[:, None], np.array([ratio * extent])
    lattice, (factor,) = fields.gaussian_factors(x[0], x[-1], length)
    root = (lattice.spline(x) @ factor).toarray()
    np.testing.assert_allclose(root @ root.T, kernel(x, length), atol=0.003)


@pytest.mark.parametrize(
    ("size", "origin", "length"),
    [([1], 0, 0.2), ([0.1, 0.001], 5000, [0.02, 0.001]), ([1, 2, 1], -3, [0.5, 2, 1])],
)
def test_gaussian_statistics(size, origin, length):
    f = function(n=4, dimension=len(size), size=np.array(size), origin=origin)
    z = (draw(fx.GaussianField(f, length, mean=293, std=5), 6000) - 293) / 5
    np.testing.assert_allclose(z.T @ z / len(z), kernel(points(f), length), atol=0.07)


def test_components_of_a_mixed_space_are_independent():
    vector = basix.ufl.element("P", "triangle", 1, shape=(2,))
    f = function(basix.ufl.mixed_element([vector, basix.ufl.element("DG", "triangle", 0)]))
    values = draw(fx.GaussianField(f, 0.5, mean=[1, 20, 300], std=[1, 2, 3]), 4000)
    spaces = f.function_space.sub(0).sub(0), f.function_space.sub(0).sub(1), f.function_space.sub(1)
    values = values[:, [space.dofmap.list[0, 0] for space in spaces]]
    z = (values - [1, 20, 300]) / [1, 2, 3]
    np.testing.assert_allclose(z.T @ z / len(z), np.eye(3), atol=0.07)


@pytest.mark.parametrize(
    "make", [lambda f: fx.GaussianField(f, 0.2), lambda f: fx.SineSeries(f, 4)]
)
def test_a_seed_names_one_function(make, monkeypatch):
    coarse, fine = function(n=4), function(n=12)
    values = draw(make(coarse), 5)
    assert not np.allclose(values, draw(make(coarse), 5, seed=1))
    monkeypatch.setattr(fields, "WORKSPACE", 512)  # The fine mesh goes in pieces.
    nearest = np.linalg.norm(points(coarse)[:, None] - points(fine), axis=2).argmin(1)
    np.testing.assert_allclose(draw(make(fine), 7)[:5, nearest], values, atol=1e-12)


def test_mean_may_vary_in_space():
    f = function()
    mean = fem.Function(f.function_space)
    mean.x.array[:] = points(f)[:, 1]
    for profile in mean, lambda x: x[1]:
        np.testing.assert_allclose(draw(fx.GaussianField(f, 1, profile, 0), 1)[0], mean.x.array)


@pytest.mark.parametrize(
    ("make", "law"),
    [
        (lambda f: fx.LogNormalField(f, 0.3, 2e11, 0.5), stats.lognorm(0.5, scale=2e11)),
        (lambda f: fx.BoundedField(f, 0.3, 2, 5), stats.uniform(2, 3)),
        (lambda f: fx.Uniform(f, -1, 3), stats.uniform(-1, 4)),
        (lambda f: fx.LogUniform(f, 10, 400), stats.loguniform(10, 400)),
    ],
)
def test_marginals(make, law):
    values = draw(make(function()), 3000)
    assert stats.kstest(values[:, 7], law.cdf).pvalue > 0.01
    assert law.support()[0] <= values.min() < values.max() <= law.support()[1]


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_sine_series_is_exact(dimension):
    f = function(("P", 1, (2,)), n=4, dimension=dimension, size=3.0, origin=7.0)
    x, expected = (points(f) - 7) / 3, 4.0
    a = np.random.default_rng(0).uniform(-1, 1, (5, 1, 2, 3**dimension))
    for k, mode in enumerate(map(np.array, itertools.product([1, 2, 3], repeat=dimension))):
        sines = np.sin(np.pi * mode * x).prod(1)[:, None]
        expected = expected + [2, 3] * a[..., k] * (mode @ mode) ** -0.5 * sines
    values = draw(fx.SineSeries(f, 3, amplitude=[2, 3], mean=4), 5)
    np.testing.assert_allclose(values, expected.reshape(5, -1), atol=1e-12)


def test_uniform_bounds_per_component():
    low = np.array([[0, 10], [20, 30]])
    values = draw(fx.Uniform(constant((2, 2)), low, low + 1), 500)
    np.testing.assert_allclose(
        [values.min(0), values.max(0) - 1], [low.ravel(), low.ravel()], atol=0.02
    )
    values = draw(fx.Uniform(function(("P", 1, (2,))), 0, 1), 3).reshape(3, -1, 2)
    assert not np.ptp(values, axis=1).any()
    assert len(np.unique(values)) == 6


def test_per_group():
    f = function(("DG", 1))
    f.x.array[:] = np.arange(len(f.x.array))
    groups, dofs = [np.arange(5), np.arange(9, 20)], f.function_space.dofmap.list
    values = draw(fx.PerGroup(f, groups, [1, 100], [10, 1000], log=True), 1000)
    for cells, low in zip(groups, [1, 100], strict=True):
        inside = values[:, dofs[cells].ravel()]
        assert not np.ptp(inside, axis=1).any()
        assert stats.kstest(inside[:, 0], stats.loguniform(low, 10 * low).cdf).pvalue > 0.01
    assert (values[:, dofs[20:]] == f.x.array[dofs[20:]]).all()


@pytest.mark.parametrize("shape", [(), (3,), (2, 2)])
@pytest.mark.parametrize("convert", [np.asarray, lambda x: torch.tensor(x, requires_grad=True)])
def test_sampled(shape, convert):
    sampled = fx.Sampled(constant(shape), lambda count, rng: convert(rng.random((count, *shape))))
    values = draw(sampled, 4)
    np.testing.assert_array_equal(values, np.random.default_rng(0).random(values.shape))


def test_empirical_draws_every_row_and_no_other():
    rows = np.arange(6).reshape(3, 2)
    np.testing.assert_array_equal(
        np.unique(draw(fx.Empirical(constant(2), rows), 50), axis=0), rows
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda f: fx.GaussianField(2 * f, 1), "first argument"),
        (lambda f: fx.GaussianField(constant(), 1), "Uniform"),
        (lambda f: fx.GaussianField(f, 2e-4), "noise.*units"),
        (lambda f: fx.GaussianField(function(n=10, dimension=3), 0.011), "lattice.*units"),
        (lambda f: fx.GaussianField(f, 0), "positive"),
        (lambda f: fx.GaussianField(f, "0.2"), "real numbers"),
        (lambda f: fx.GaussianField(f, [1, 1, 1]), "per axis"),
        (lambda f: fx.GaussianField(f, 1, mean=np.nan), "finite"),
        (lambda f: fx.GaussianField(f, 1, mean=function()), "another space"),
        (lambda f: fx.GaussianField(f, 1, mean=lambda x: x), "interpolated"),
        (lambda f: fx.GaussianField(f, 1, std=-1), "negative"),
        (lambda f: fx.LogNormalField(f, 1, median=0), "positive"),
        (lambda f: fx.LogNormalField(f, 1, 2e11, 1e10), "logarithm"),
        (lambda f: fx.BoundedField(f, 1, 2, 1), "above"),
        (lambda f: fx.SineSeries(f, 2.5), "integer"),
        (lambda f: fx.SineSeries(f, 10**6), "at most"),
        (lambda f: fx.Uniform(f, [0, 0], 1), "per component"),
        (lambda f: fx.LogUniform(f, 0, 1), "positive"),
        (lambda f: fx.PerGroup(f, [[0]], 0, 1), "discontinuous"),
        (lambda f: fx.PerGroup(function(("DG", 0)), [[0, 1], [1]], 0, 1), "overlap"),
        (lambda f: fx.PerGroup(function(("DG", 0)), [[0], [72]], 0, 1), "0 to 71"),
        (lambda f: fx.Empirical(f, np.zeros((3, 5))), r"\(samples, 49\)"),
        (lambda f: fx.Empirical(f, np.zeros((0, 49))), "empty"),
        (lambda f: draw(fx.Sampled(f, lambda n, rng: np.zeros((1, 49))), 2), "'k' has 1 rows"),
        (lambda f: draw(fx.Sampled(f, lambda n, rng: np.full((n, 49), np.inf)), 2), "finite"),
        (lambda f: draw(fx.Sampled(f, lambda n, rng: np.full((n, 49), 1j)), 2), "real"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(InputError, match=message):
        make(function())
