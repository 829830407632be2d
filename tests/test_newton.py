"""Nonlinear problems on which plain Newton steps fail."""

import numpy as np
import ufl
from dolfinx import fem
from small_problems import stokes_blocks, taylor_hood
from ufl import dot, dx, grad, inner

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
