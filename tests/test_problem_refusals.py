"""Problems without a solution are refused with their cause, and sound ones are not."""

from unittest import mock

import basix
import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from ufl import dx, grad, inner, sym

import fxpils as fx


def poisson(s, bcs=None, **inputs):
    inputs = inputs or {"f": fx.GaussianField(s.f, length=0.3)}
    F = (s.c * s.laplace - s.f * s.v) * dx
    return fx.Problem(F, s.u, [s.wall] if bcs is None else bcs, inputs)


def test_mistaken_arguments(square):
    s, other = square(), square()
    with pytest.raises(fx.InputError, match="constrains no dofs"):
        poisson(s, [fem.dirichletbc(0.0, s.left[:0], s.V)])
    with pytest.raises(fx.InputError, match="not on the function space"):
        poisson(s, [other.wall])
    with pytest.raises(fx.InputError, match="dirichletbc"):
        poisson(s, [s.left])
    with pytest.raises(fx.InputError, match="Nothing uses the input 'k'"):
        poisson(s, k=fx.Uniform(s.k, 1, 2))
    with pytest.raises(fx.InputError, match="entity_maps"):
        F = (s.laplace - other.k * s.v) * dx(s.mesh)
        fx.Problem(F, s.u, [s.wall], {"k": fx.Uniform(other.k, 1, 2)})
    with pytest.raises(fx.InputError, match="feedback"):
        poisson(s).trajectory(poisson(s).sample(1, seed=0), 2)


def test_an_unsupported_element_is_named(square):
    s = square()
    V = fem.functionspace(s.mesh, (basix.ElementFamily.Hermite, 3))
    u, v = fem.Function(V), ufl.TestFunction(V)
    with pytest.raises(fx.InputError, match=r"hold derivatives.*Hermite"):
        fx.Problem(s.c * u * v * dx, u, inputs={"c": fx.Uniform(s.c, 1, 2)})


def test_a_distributed_mesh(square):
    s = square()
    inputs = {"c": fx.Uniform(s.c, 1, 2)}
    two_ranks = mock.patch.object(mesh.Mesh, "comm", mock.Mock(size=2))
    with two_ranks, pytest.raises(fx.InputError, match="COMM_SELF"):
        poisson(s, **inputs)


@pytest.mark.parametrize("changed", ["Constant", r"bcs\[0\]", r"bcs\[1\]", "mesh"])
def test_a_change_after_set_up(square, changed):
    s = square()
    level = fem.Constant(s.mesh, 1.0)
    problem = poisson(s, [fem.dirichletbc(s.k, s.left), fem.dirichletbc(level, s.right, s.V)])
    inputs = problem.sample(1, seed=0)
    assert problem.held_fixed == ["Constant (1)", "bcs[1] = Constant (1)"]
    arrays = {"Constant": s.c.value, r"bcs\[0\]": s.k.x.array, r"bcs\[1\]": level.value}
    arrays.get(changed, s.mesh.geometry.x)[...] += 1
    with pytest.raises(fx.InputError, match=f"{changed}.* has changed"):
        problem.solve(inputs)


def test_a_body_free_to_turn_is_singular(square):
    s = square()
    V = fem.functionspace(s.mesh, ("Lagrange", 1, (2,)))
    u, v = fem.Function(V), ufl.TestFunction(V)
    F = inner(sym(grad(u)) - s.c * ufl.Identity(2), sym(grad(v))) * dx
    with pytest.raises(fx.SolveError, match="singular"):
        fx.train(fx.Problem(F, u, inputs={"c": fx.Uniform(s.c, 1, 2)}), steps=1, quiet=True)


@pytest.mark.parametrize("mean, every", [(1, 1), (3e-3, 1), (0.1, 50)])
def test_a_source_that_does_not_sum_to_zero(square, mean, every):
    s = square()
    balanced = s.V.tabulate_dof_coordinates()[:, 0] - 0.5

    def sources(count, rng):
        return balanced + mean * (np.arange(1, count + 1)[:, None] % every == 0)

    with pytest.raises(fx.InputError, match="do not sum to zero"):
        fx.train(poisson(s, [], f=fx.Sampled(s.f, sources)), steps=1, quiet=True)


@pytest.mark.parametrize("mean, std", [(0, 1), (1, 0.5)])
@pytest.mark.parametrize("kind", ["diffusion", "convection", "nonlinear", "root"])
def test_a_modulus_that_turns_negative(square, kind, mean, std):
    s = square()
    term = {
        "diffusion": s.k * s.laplace,
        "convection": s.k * s.laplace + 10 * s.u.dx(0) * s.v,
        "nonlinear": s.k * (1 + s.u**2) * s.laplace,
        "root": ufl.sqrt(s.k) * s.laplace,
    }[kind]
    inputs = {"k": fx.GaussianField(s.k, length=0.3, mean=mean, std=std)}
    with pytest.raises(fx.InputError, match=r"'k' \(-.*LogNormalField"):
        fx.train(fx.Problem((term - s.v) * dx, s.u, [s.wall], inputs), steps=1, quiet=True)


@pytest.mark.parametrize("kind", ["convection", "reaction", "perturbation", "profile", "kelvin"])
def test_sound_problems_pass(square, kind):
    s = square()
    x, bc = ufl.SpatialCoordinate(s.mesh)[0], s.wall
    inputs = {"k": fx.BoundedField(s.k, length=0.3, low=-0.9, high=0.9)}
    F = {
        "convection": (s.laplace + 100 * s.k * s.u.dx(0) * s.v) * dx,
        "reaction": (s.laplace + 1000 * s.k * s.u * s.v) * dx,
        "perturbation": s.laplace * dx + s.k * s.laplace * dx(degree=3),
        "profile": (s.k - 5 * x) * s.laplace * dx,
        "kelvin": (1 + s.k * (s.u - 293) / 50) * s.laplace * dx,
    }[kind]
    if kind == "profile":
        inputs = {"k": fx.GaussianField(s.k, length=0.3, mean=lambda x: 1 + 5 * x[0], std=0.1)}
    if kind == "kelvin":
        bc = fem.dirichletbc(293.0, np.union1d(s.left, s.right), s.V)
    assert fx.Problem(F - s.v * dx, s.u, [bc], inputs).scales["u"].scale > 0


def test_a_failed_solve_names_its_sample(square):
    s = square()
    bratu = (s.laplace - s.c * ufl.exp(s.u) * s.v) * dx
    problem = fx.Problem(bratu, s.u, [s.wall], {"c": fx.Uniform(s.c, 1, 2)})
    with pytest.raises(fx.SolveError, match="sample 1 failed"):
        problem.solve({"c": [[1.0], [10.0]]})
