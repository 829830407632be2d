"""Reference solves: what they reuse from earlier samples, and the iterative route."""

import numpy as np
import pytest
import scipy.sparse.linalg as sla
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from torch.testing import assert_close
from ufl import div, dot, dx, grad, inner, sym

import fxpils as fx
from fxpils.core import batches
from fxpils.solvers import factorisation, krylov
from fxpils.solvers.factorisation import Factorisation


def transport(s, sign=1):
    """Definite, indefinite or nonsymmetric, as the reaction ``c`` and the wind ``k`` decide."""
    F = (s.laplace + s.c * s.u * s.v + s.k * s.u.dx(0) * s.v - s.v) * dx
    inputs = {"c": fx.Uniform(s.c, 0, 1), "k": fx.Uniform(s.k, 0, 1)}
    return fx.Problem(sign * F, s.u, [s.wall], inputs)


def conduction(s):
    F = (ufl.exp(s.k) * (1 + s.u**2) * s.laplace - 10 * s.v) * dx
    return fx.Problem(F, s.u, [s.wall], {"k": fx.GaussianField(s.k, length=0.3)})


def elastic(s, held=True):
    V = fem.functionspace(s.mesh, ("Lagrange", 1, (2,)))
    u, v = fem.Function(V), ufl.TestFunction(V)
    F = inner(ufl.exp(s.k) * sym(grad(u)) - ufl.Identity(2), sym(grad(v))) * dx
    bcs = [fem.dirichletbc(np.zeros(2), s.left, V)] if held else []
    return fx.Problem(F, u, bcs, {"k": fx.GaussianField(s.k, length=0.3)})


def enclosed_flow(s):
    V = fem.functionspace(s.mesh, ("Lagrange", 2, (2,)))
    u, p, v = fem.Function(V, name="u"), fem.Function(s.V, name="p"), ufl.TestFunction(V)
    F = [(s.c * inner(grad(u), grad(v)) - p * div(v) - s.f * v[0]) * dx, -s.v * div(u) * dx]
    facets = mesh.locate_entities_boundary(s.mesh, 1, lambda x: x[0] < np.inf)
    walls = fem.dirichletbc(np.zeros(2), fem.locate_dofs_topological(V, 1, facets), V)
    inputs = {"c": fx.Uniform(s.c, 1, 3), "f": fx.GaussianField(s.f, length=0.3)}
    return fx.Problem(F, [u, p], [walls], inputs)


def assert_same(first, second):
    for name, values in second.items():
        assert_close(first[name], values, rtol=0, atol=1e-8 * values.abs().max())


@pytest.fixture
def too_large(monkeypatch):
    return lambda: monkeypatch.setattr(factorisation, "LARGEST_FACTORISATION", {2: 0})


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("cases", [[(1, 0), (-60, 0), (1, 0)], [(1, 0), (1, 5)], [(1, 5), (2, 0)]])
@pytest.mark.parametrize("largest", [0, 10**6])
def test_factors_follow_a_jacobian_that_changes_its_kind(
    square, capfd, monkeypatch, sign, cases, largest
):
    monkeypatch.setattr(factorisation, "LARGEST_FOR_CHOLMOD", largest)
    problem, inverse = transport(square(16), sign), None
    right = np.random.default_rng(0).standard_normal(problem.signature.size)
    for c, k in cases:
        system = problem.linearize({"u": right[None]}, {"c": [[c]], "k": k + 0 * right[None]})
        inverse = inverse or Factorisation(system)
        inverse.update(system)
        matrix = system.regular(pin=True)
        for transpose, exact in (False, matrix), (True, matrix.T):
            expected = sla.spsolve(exact, right * system.free)
            assert np.allclose(inverse.correction(right, transpose), expected, rtol=1e-9)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("make", [conduction, enclosed_flow])
def test_the_order_of_the_samples_does_not_matter(square, make):
    problem = make(square())
    inputs = problem.sample(4, seed=0)
    backwards = make(square()).solve(batches.select(inputs, [3, 2, 1, 0]))
    for name, values in problem.solve(inputs).items():
        assert_close(values, backwards[name].flip(0), rtol=0, atol=1e-13 * values.abs().max())


def test_a_singular_sample_is_refused_between_sound_ones():
    rod = mesh.create_unit_interval(MPI.COMM_SELF, 20)
    V = fem.functionspace(rod, ("Lagrange", 1))
    u, v, c = fem.Function(V), ufl.TestFunction(V), fem.Constant(rod, 1.0)
    F = (dot(grad(u), grad(v)) + c * (u - 3) * v) * dx
    problem = fx.Problem(F, u, inputs={"c": fx.Uniform(c, 1, 2)})
    with pytest.raises(fx.SolveError, match=r"sample 1 .* singular"):
        problem.solve({"c": [[1.0], [0.0]]})
    assert np.allclose(problem.solve({"c": [[1.0]]})["u"], 3)


def test_an_unchanged_jacobian_is_inverted_once(square):
    problem = enclosed_flow(square())
    problem.solve(problem.sample(3, seed=0) | {"c": torch.tensor([[1.0], [1.0], [2.0]])})
    assert problem.newton.iterations == 2


@pytest.mark.parametrize("make", [conduction, elastic, enclosed_flow])
def test_multigrid_finds_what_a_factorisation_finds(square, too_large, monkeypatch, make):
    problem = make(square(12))
    exact = problem.solve(inputs := problem.sample(2, seed=0))
    too_large()
    monkeypatch.setattr(krylov, "Factorisation", None)
    assert_same(make(square(12)).solve(inputs), exact)


def test_a_stalled_iteration_gives_way_to_a_factorisation(square, too_large, monkeypatch):
    problem = elastic(square(12))
    exact = problem.solve(inputs := problem.sample(2, seed=0))
    too_large()
    problem = elastic(square(12))
    problem.solve(batches.select(inputs, [1]))
    monkeypatch.setattr(krylov, "RESTART", 1)
    monkeypatch.setattr(krylov, "RESTARTS_IF_FRESH", 1)
    assert_same(problem.solve(inputs), exact)


def test_a_singular_problem_is_refused_at_any_size(square, too_large):
    too_large()
    problem = elastic(square(12), held=False)
    with pytest.raises(fx.SolveError, match="singular"):
        problem.solve(problem.sample(1, seed=0))
