"""Residuals, solves and functionals against DOLFINx's own."""

import itertools

import basix.ufl
import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
from dolfinx.fem import petsc
from mpi4py import MPI
from small_problems import stokes_blocks, taylor_hood
from ufl import div, dot, ds, dx, grad, inner

import fxpils as fx
from fxpils.forms.assembly import values_of
from fxpils.problems.stokes import stokes

PREFIXES = (f"test_problem_{index}_" for index in itertools.count())
DIRECT = {"ksp_type": "preonly", "pc_type": "lu", "pc_factor_mat_solver_type": "mumps"}


def draw(problem, count=2):
    return problem.sample(count, seed=0, dtype=torch.float64)


def assign(distributions, inputs, index):
    for name, distribution in distributions.items():
        values_of(distribution.target)[:] = inputs[name][index].numpy()


def newton_by_dolfinx(F, u, bcs):
    options = DIRECT | {"snes_rtol": 1e-12, "snes_error_if_not_converged": True}
    petsc.NonlinearProblem(
        F, u, bcs=bcs, petsc_options=options, petsc_options_prefix=next(PREFIXES)
    ).solve()
    return u.x.array


@pytest.fixture
def heated(square):
    """A nonlinear problem with every kind of input, and overlapping Dirichlet conditions."""
    s = square(3)
    g, flux, robin = fem.Function(s.V), fem.Function(s.V), fem.Constant(s.mesh, 1.0)
    s.F = (ufl.exp(s.k) * s.laplace + (s.u**3 - s.f) * s.v) * dx + (robin * s.u - flux) * s.v * ds
    s.bcs = [
        fem.dirichletbc(g, s.left),
        fem.dirichletbc(0.7, np.union1d(s.left[:1], s.right[:2]), s.V),
        fem.dirichletbc(s.c, s.right[1:], s.V),
    ]
    fields = {"k": s.k, "f": s.f, "g": g, "flux": flux}
    s.inputs = {name: fx.GaussianField(f, length=0.5) for name, f in fields.items()}
    s.inputs |= {"c": fx.Uniform(s.c, 1, 2), "robin": fx.Uniform(robin, 1, 2)}
    s.problem = fx.Problem(s.F, s.u, s.bcs, s.inputs)
    return s


def test_the_obstacle_mesh_has_the_papers_size():
    signature = stokes().signature
    assert signature.size == 9031
    assert sum(len(c.fixed) for c in signature.constraints.values()) == 568


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.float64, 1e-12)])
def test_residual_matches_assembly(heated, dtype, tolerance):
    s, inputs = heated, heated.problem.sample(2, seed=0, dtype=dtype)
    state = torch.rand(2, 16, dtype=dtype, generator=torch.Generator().manual_seed(0))
    residual = s.problem.residual({"u": state}, inputs)["u"]
    assert residual.dtype == dtype
    for index in range(2):
        assign(s.inputs, inputs, index)
        s.u.x.array[:] = state[index].numpy()
        for bc in s.bcs:
            bc.set(s.u.x.array)
        expected = fem.assemble_vector(fem.form(s.F)).array
        expected[np.union1d(s.left, s.right)] = 0
        assert np.abs(residual[index].numpy() - expected).max() < tolerance * np.abs(expected).max()


def test_residual_and_functional_pass_gradcheck(heated):
    s, inputs = heated, draw(heated.problem)
    functional = s.problem.functional(s.c * s.k * s.u**2 * dx + s.u * ds)

    def both(u, *values):
        fields = {"u": u}, dict(zip(inputs, values, strict=True))
        return s.problem.residual(*fields)["u"], functional(*fields)

    leaves = [x.clone().requires_grad_() for x in (inputs["f"], *inputs.values())]
    assert torch.autograd.gradcheck(both, leaves, fast_mode=True)


def test_solve_and_functional_match_dolfinx(heated):
    s, inputs = heated, draw(heated.problem)
    quantity = s.c * s.k * s.u**2 * dx + s.u * ds
    solution = s.problem.solve(inputs)
    values = s.problem.functional(quantity)(solution, inputs)
    for index in range(2):
        assign(s.inputs, inputs, index)
        assert np.allclose(solution["u"][index], newton_by_dolfinx(s.F, s.u, s.bcs), atol=1e-8)
        assert values[index].item() == pytest.approx(fem.assemble_scalar(fem.form(quantity)))


def test_the_users_objects_keep_their_values(heated):
    s = heated
    targets = [values_of(x) for x in (s.u, *(d.target for d in s.inputs.values()))]
    for values in targets:
        values[:] = 0.25
    problem = fx.Problem(s.F, s.u, s.bcs, s.inputs)
    inputs, guess = draw(problem), {"u": torch.zeros(2, 16, dtype=torch.float64)}
    problem.solve(inputs, guess)
    assert problem.scales
    assert all((values == 0.25).all() for values in targets)
    assert not guess["u"].any()


def test_conditions_on_a_subspace_and_a_component_of_a_mixed_element():
    V, Q, _ = taylor_hood(3)
    W = fem.functionspace(V.mesh, basix.ufl.mixed_element([V.ufl_element(), Q.ufl_element()]))
    (u, p), (v, q) = ufl.TrialFunctions(W), ufl.TestFunctions(W)
    a = (inner(grad(u), grad(v)) - p * div(v) - q * div(u)) * dx
    L = dot(fem.Constant(V.mesh, (0.0, -1.0)), v) * dx
    inlet, suction = fem.Function(W.sub(0).collapse()[0]), fem.Constant(V.mesh, 0.0)
    left, floor = (mesh.locate_entities(V.mesh, 1, lambda x, i=i: x[i] < 1e-9) for i in (0, 1))
    at_inlet = fem.locate_dofs_topological((W.sub(0), inlet.function_space), 1, left)
    upward = W.sub(0).sub(1)
    bcs = [
        fem.dirichletbc(inlet, at_inlet, W.sub(0)),
        fem.dirichletbc(suction, fem.locate_dofs_topological(upward, 1, floor), upward),
    ]
    varying = {"inlet": fx.GaussianField(inlet, length=0.5), "suction": fx.Uniform(suction, 1, 2)}
    problem = fx.LinearProblem(a, L, bcs=bcs, inputs=varying)
    inputs = draw(problem, 1)
    solution = problem.solve(inputs)["u"][0]
    assign(varying, inputs, 0)
    expected = petsc.LinearProblem(
        a, L, bcs=bcs, petsc_options=DIRECT, petsc_options_prefix=next(PREFIXES)
    ).solve()
    assert np.allclose(solution, expected.x.array, atol=1e-8)
    assert set(problem.scales) == {"inlet", "suction", "u[0]", "u[1]"}


@pytest.mark.parametrize("style", ["none", "zero", "mixed space", "mixed space residual"])
def test_every_way_to_write_blocks_gives_one_solution(style):
    V, Q, walls = taylor_hood(3)
    f, nu = fem.Function(V), fem.Constant(V.mesh, 1.0)
    varying = {"f": fx.SineSeries(f, modes=2), "nu": fx.Uniform(nu, 1, 2)}
    options = {"bcs": [fem.dirichletbc(np.zeros(2), walls, V)], "inputs": varying}
    reference = fx.Problem(*stokes_blocks(V, Q, f, nu), **options)
    (u, p), (v, q) = map(ufl.TrialFunction, (V, Q)), map(ufl.TestFunction, (V, Q))
    if "mixed" in style:
        W = ufl.MixedFunctionSpace(V, Q)
        (u, p), (v, q) = ufl.TrialFunctions(W), ufl.TestFunctions(W)
    if "residual" in style:
        u, p = reference.unknowns.values()
    A, Bt, B, L = (
        nu * inner(grad(u), grad(v)) * dx,
        -p * div(v) * dx,
        -q * div(u) * dx,
        dot(f, v) * dx,
    )
    if style == "none":
        problem = fx.LinearProblem([[A, Bt], [B, None]], [L, None], **options)
    elif style == "zero":
        a = [[A, Bt], [B, ufl.ZeroBaseForm((q, p))]]
        problem = fx.LinearProblem(a, [L, ufl.ZeroBaseForm((q,))], **options)
    elif style == "mixed space":
        problem = fx.LinearProblem(A + Bt + B, L, **options)
    else:
        problem = fx.Problem(A + Bt + B - L, [u, p], **options)
    inputs = draw(problem)
    pairs = zip(problem.solve(inputs).values(), reference.solve(inputs).values(), strict=True)
    assert all(torch.allclose(ours, theirs, atol=1e-10) for ours, theirs in pairs)
    assert len(problem.scales) == 4


def test_taylor_hood_converges_at_its_rates():
    errors = []
    for cells in (8, 16):
        V, Q, walls = taylor_hood(cells)
        x, y = ufl.pi * ufl.SpatialCoordinate(V.mesh)
        sx, cx, sy, cy = ufl.sin(x), ufl.cos(x), ufl.sin(y), ufl.cos(y)
        velocity, pressure = ufl.as_vector([sx**2 * sy * cy, -(sy**2) * sx * cx]), 20 * cx * cy
        c = fem.Constant(V.mesh, 1.0)
        F, (u, p) = stokes_blocks(V, Q, c * (grad(pressure) - div(grad(velocity))))
        bcs = [fem.dirichletbc(np.zeros(2), walls, V)]
        problem = fx.Problem(F, [u, p], bcs, {"c": fx.Uniform(c, 1, 2)})
        inputs = {"c": np.ones((1, 1))}
        solution = problem.solve(inputs)
        squares = [inner(e, e) * dx(degree=6) for e in (u - velocity, p - pressure)]
        errors.append([problem.functional(e)(solution, inputs).item() ** 0.5 for e in squares])
    velocity_rate, pressure_rate = np.log2(np.divide(*errors))
    assert 2.8 < velocity_rate < 4.1
    assert 1.8 < pressure_rate < 2.4


def test_fields_that_are_all_zero_get_usable_scales(square):
    s = square()
    problem = fx.Problem((s.laplace - s.f * s.v) * dx, s.u, [s.wall], {"f": fx.Uniform(s.f, 0, 0)})
    assert not problem.solve(draw(problem), {"u": np.ones((1, 49))})["u"].abs().max() > 1e-12
    assert all(0 < scale.scale[0] < np.inf for scale in problem.scales.values())


def test_a_preconditioning_form_follows_its_coefficients(square):
    s = square()
    P, inputs = s.c * ufl.TrialFunction(s.V) * s.v * dx, {"f": fx.Uniform(s.f, 0, 1)}
    problem = fx.Problem((s.laplace - s.f * s.v) * dx, s.u, [s.wall], inputs, P=P)
    point = {"u": np.zeros((1, 49))}, draw(problem, 1)
    before = problem.linearize(*point).surrogate.jacobian.sum()
    s.c.value = 3
    assert problem.linearize(*point).surrogate.jacobian.sum() == pytest.approx(3 * before)


def test_a_rod_with_a_varying_modulus():
    rod = mesh.create_unit_interval(MPI.COMM_SELF, 8)
    V = fem.functionspace(rod, ("Lagrange", 1))
    u, v, k = fem.Function(V), ufl.TestFunction(V), fem.Constant(rod, 1.0)
    ends = fem.locate_dofs_geometrical(V, lambda x: np.isclose(abs(x[0] - 0.5), 0.5))
    F = (k * u.dx(0) * v.dx(0) - v) * dx
    problem = fx.Problem(F, u, [fem.dirichletbc(0.0, ends, V)], {"k": fx.Uniform(k, 1, 2)})
    x = V.tabulate_dof_coordinates()[:, 0]
    assert np.allclose(problem.solve({"k": [[2.0]]})["u"][0], x * (1 - x) / 4)
    assert 1 / 16 < problem.scales["u"].high[0] < 1 / 8
