"""Nonlinear problems on which plain Newton steps fail."""

import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem
from small_problems import stokes_blocks, taylor_hood
from test_problem import newton_by_dolfinx
from ufl import dot, ds, dx, grad, inner

import fxpils as fx


def assert_solves(problem, inputs):
    """The batched residual, which shares no code with Newton's, vanishes at the solution."""
    solution = problem.solve(inputs)
    nearby = {name: 1.01 * values for name, values in solution.items()}
    at, beside = (problem.signature.stack(problem.residual(x, inputs)) for x in (solution, nearby))
    assert (at.norm(dim=1) < 1e-5 * beside.norm(dim=1)).all()


def test_newton_reaches_a_fast_cavity_flow_from_rest():
    V, Q, walls = taylor_hood(12)
    nu = fem.Constant(V.mesh, 1.0)
    F, (u, p) = stokes_blocks(V, Q, fem.Function(V), nu)
    F[0] += dot(grad(u) * u, ufl.TestFunction(V)) * dx
    lid = fem.locate_dofs_geometrical(V, lambda x: x[1] > 1 - 1e-9)
    bcs = [fem.dirichletbc(np.array([1.0, 0]), lid, V)]
    bcs += [fem.dirichletbc(np.zeros(2), np.setdiff1d(walls, lid), V)]
    problem = fx.Problem(F, [u, p], bcs, {"nu": fx.Uniform(nu, 0.1, 1)})
    assert_solves(problem, {"nu": [[1 / 400], [1 / 1000]]})


def test_newton_solves_the_p_laplacian_from_zero(square):
    s = square(12)
    p = fem.Constant(s.mesh, 3.0)
    F = (dot(grad(s.u), grad(s.u)) ** (p / 2 - 1) * s.laplace - s.c * s.v) * dx
    problem = fx.Problem(F, s.u, [s.wall], {"p": fx.Uniform(p, 2.5, 4), "c": fx.Uniform(s.c, 1, 2)})
    assert_solves(problem, {"p": [[3.0], [4.0], [4.0], [1.7]], "c": [[1.0], [1e-3], [1e3], [1.0]]})
    assert problem.scales["u"].scale > 0


def test_newton_squeezes_a_hyperelastic_block_by_more_than_a_cell(square):
    s = square()
    V = fem.functionspace(s.mesh, ("Lagrange", 1, (2,)))
    u, shift = fem.Function(V), fem.Constant(s.mesh, (0.0, 0.0))
    F = ufl.Identity(2) + grad(u)
    volume = ufl.ln(ufl.det(F))
    energy = s.c * (inner(F, F) / 2 - volume + volume**2) * dx
    bcs = [fem.dirichletbc(np.zeros(2), s.left, V), fem.dirichletbc(shift, s.right, V)]
    inputs = {"shift": fx.Uniform(shift, -0.3, 0.3), "c": fx.Uniform(s.c, 1, 2)}
    problem = fx.Problem(ufl.derivative(energy, u, ufl.TestFunction(V)), u, bcs, inputs)
    assert_solves(problem, {"shift": [[-0.3, 0.2], [1.0, 0.5]], "c": [[1.0]]})
    assert problem.scales["u"].scale[0] > 0


@pytest.mark.parametrize("unit", [1e-20, 1, 1e20])
def test_a_degenerate_equation_is_solved_in_any_units(square, unit):
    s = square()
    size = fem.Constant(s.mesh, float(unit))
    F = (dot(grad(s.u), grad(s.u)) * s.laplace / size**3 - s.c * s.v) * dx
    solution = fx.Problem(F, s.u, [s.wall], {"c": fx.Uniform(s.c, 1, 2)}).solve({"c": 1.0})
    size.value = 1
    s.u.interpolate(lambda x: x[0] * (1 - x[0]))
    assert np.allclose(solution["u"][0] / unit, newton_by_dolfinx(F, s.u, [s.wall]))


@pytest.mark.parametrize("level", [1e-20, 1e20])
def test_a_field_converges_beside_another_of_any_size(square, level):
    s = square()
    W = s.V.clone()
    s.u.name, other, w = "T", fem.Function(W, name="n"), ufl.TestFunction(W)
    F = (1 + s.u) * s.laplace * dx - 50 * s.c * s.v * ds
    bcs = [s.wall, fem.dirichletbc(0.0, s.left, W), fem.dirichletbc(level, s.right, W)]
    forms = [F, dot(grad(other), grad(w)) * dx]
    solution = fx.Problem(forms, [s.u, other], bcs, {"c": fx.Uniform(s.c, 1, 2)}).solve({"c": 1.0})
    assert np.allclose(solution["T"][0], newton_by_dolfinx(F, s.u, [s.wall]), rtol=1e-8)
    assert np.allclose(solution["n"][0] / level, W.tabulate_dof_coordinates()[:, 0])


def test_newton_goes_on_while_it_makes_progress(square):
    """From above, each step on an exponential gains one unit, and Broyden's gain less."""
    s = square(2)
    s.u.x.array[:] = 150
    problem = fx.Problem((ufl.exp(s.u) - s.c) * s.v * dx, s.u, inputs={"c": fx.Uniform(s.c, 1, 3)})
    assert np.allclose(problem.solve({"c": 2.0})["u"], np.log(2))
    assert problem.newton.iterations > 60
    with pytest.raises(fx.SolveError):
        problem.solve({"c": -1.0}, {"u": torch.zeros(1, 9)})


def test_a_field_that_another_drives_quadratically_costs_no_damping(square):
    """Joule heating, beside a source that is far weaker."""
    s = square()
    W = s.V.clone()
    s.u.name, T, w = "phi", fem.Function(W, name="T"), ufl.TestFunction(W)
    heating = dot(grad(s.u), grad(s.u)) / (1 + T) + 1e-8
    F = [(s.laplace / (1 + T) - s.c * s.v) * dx, (dot(grad(T), grad(w)) - heating * w) * dx]
    bcs = [fem.dirichletbc(0.0, s.left, V) for V in (s.V, W)]
    problem = fx.Problem(F, [s.u, T], bcs, {"c": fx.Uniform(s.c, 1, 2)})
    assert_solves(problem, {"c": 2.0})
    assert problem.newton.iterations < 5
