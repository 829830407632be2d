"""Periodic and slip conditions, against exact solutions and DOLFINx's matrices."""

import basix.ufl
import numpy as np
import pytest
import scipy.sparse as sp
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import div, dot, dx, grad, inner, pi, sin

import fxpils as fx
from tests.test_spaces import irregular

QUIET = {"test_samples": 8, "quiet": True}


def square(cells):
    return mesh.create_unit_square(MPI.COMM_SELF, cells, cells)


def boundary(domain, marker=lambda x: x[0] < np.inf):
    return mesh.locate_entities_boundary(domain, domain.topology.dim - 1, marker)


def error(u, values, exact):
    u.x.array[:] = values
    missed, size = (inner(x, x) * dx(degree=6) for x in (u - exact, exact))
    return np.sqrt(fem.assemble_scalar(fem.form(missed)) / fem.assemble_scalar(fem.form(size)))


def periodic_poisson(cells, matching=True):
    domain = square(cells)
    if not matching:
        x, y = domain.geometry.x[:, :2].T
        y += 0.05 * x * np.sin(2 * np.pi * y)
    V = fem.functionspace(domain, ("Lagrange", 2))
    u, v, c = fem.Function(V), ufl.TestFunction(V), fem.Constant(domain, 1.0)
    x = ufl.SpatialCoordinate(domain)
    exact = sin(2 * pi * x[0] + 1) * sin(2 * pi * x[1] + 2)
    F = (dot(grad(u), grad(v)) - 8 * pi**2 * c * exact * v) * dx(degree=8)
    return fx.Problem(F, u, [fx.periodic(V)], {"c": fx.Uniform(c, 1, 2)}), u, exact


@pytest.mark.parametrize(("matching", "order"), [(True, 2.8), (False, 1.8)])
def test_a_periodic_solution_converges_and_has_zero_mean(matching, order):
    cases = (periodic_poisson(cells, matching) for cells in (8, 16))
    coarse, fine = (error(u, p.solve({"c": 1})["u"][0], exact) for p, u, exact in cases)
    assert fine < 3e-3 and np.log2(coarse / fine) > order


@pytest.mark.parametrize(
    ("family", "degree", "cell"),
    [
        ("Lagrange", 3, "triangle"),
        ("CR", 1, "triangle"),
        ("BDM", 2, "triangle"),
        ("RT", 1, "tetrahedron"),
        ("N1curl", 2, "tetrahedron"),
    ],
)
def test_the_periodic_functions_are_those_that_the_constraint_keeps(family, degree, cell):
    V = fem.functionspace(irregular(cell, curved=False), (family, degree))
    u, v, c = fem.Function(V), ufl.TestFunction(V), fem.Constant(V.mesh, 1.0)
    F = inner((c + inner(u, u)) * u, v) * dx(degree=2)
    problem = fx.Problem(F, u, [fx.periodic(V)], {"c": fx.Uniform(c, 1, 2)})
    shifts = np.arange(int(np.prod(u.ufl_shape)))[:, None]
    u.interpolate(lambda x: np.sin(2 * np.pi * x + 1).prod(axis=0) + shifts)
    constraint = problem.signature.constraints["u"]
    scrambled = np.where(constraint.free, u.x.array, 7.0)
    imposed = problem.signature.impose({"u": torch.tensor(scrambled)[None]}, {})["u"][0]
    assert imposed == pytest.approx(u.x.array, abs=1e-10)
    # A torus has no boundary, so that Euler's count of its entities gives the dofs.
    counts = {2: [4, 12, 8], 3: [8, 56, 96, 48]}[V.mesh.topology.dim]
    per_entity = [dofs[0] for dofs in V.ufl_element().num_entity_dofs]
    assert constraint.free.sum() == np.dot(counts, per_entity)
    check_against_dolfinx(problem, F, u)


def check_against_dolfinx(problem, F, u):
    """Cᵀr and CᵀJC, for c = 1."""
    rng, C = np.random.default_rng(0), problem.signature.constraints["u"].basis
    state, direction = torch.tensor(rng.standard_normal((2, 1, u.x.array.size)))
    u.x.array[:] = problem.signature.impose({"u": state}, {})["u"][0]
    J = sp.csr_array(fem.assemble_matrix(fem.form(ufl.derivative(F, u))).to_scipy())
    ours = torch.autograd.functional.jvp(
        lambda x: problem.residual({"u": x}, {"c": 1.0})["u"], state, direction
    )
    theirs = C.T @ fem.assemble_vector(fem.form(F)).array, C.T @ (J @ (C @ direction[0].numpy()))
    for found, expected in zip(ours, theirs, strict=True):
        assert np.abs(found[0].numpy() - expected).max() < 1e-10 * np.abs(expected).max()


@pytest.mark.parametrize("cell", ["triangle", "tetrahedron"])
def test_nothing_flows_through_a_curved_slip_wall(cell):
    domain = irregular(cell, curved=True)
    V = fem.functionspace(domain, ("Lagrange", 2, (domain.geometry.dim,)))
    u, v, c = fem.Function(V), ufl.TestFunction(V), fem.Constant(domain, 1.0)
    F = inner((c + inner(u, u)) * grad(u), grad(v)) * dx(degree=2)
    problem = fx.Problem(F, u, [fx.slip(V, boundary(domain))], {"c": fx.Uniform(c, 1, 2)})
    check_against_dolfinx(problem, F, u)
    normal = dot(u, ufl.FacetNormal(domain))
    through, along = (fem.assemble_scalar(fem.form(inner(x, x) * ufl.ds)) for x in (normal, u))
    assert through < 1e-2 * along  # It is held at the nodes only. Without it, this is a half.
    if cell == "triangle":  # There every node has a flux, whose direction is its normal.
        assert abs(fem.assemble_scalar(fem.form(normal * ufl.ds(degree=2)))) < 1e-12


def turned_stokes(cells, angle):
    """A vortex in a square with slip walls, which has no shear stress there."""
    domain, turn = (
        square(cells),
        np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]),
    )
    domain.geometry.x[:, :2] = domain.geometry.x[:, :2] @ turn.T
    velocity, pressure = (
        basix.ufl.element("P", "triangle", 2, shape=(2,)),
        basix.ufl.element("P", "triangle", 1),
    )
    W = fem.functionspace(domain, basix.ufl.mixed_element([velocity, pressure]))
    w, c = fem.Function(W), fem.Constant(domain, 1.0)
    (u, p), (v, q) = ufl.split(w), ufl.TestFunctions(W)
    x = fem.Constant(domain, turn.T.copy()) * ufl.SpatialCoordinate(domain)
    exact = ufl.curl(sin(pi * x[0]) * sin(pi * x[1]))
    F = (inner(grad(u), grad(v)) - p * div(v) - q * div(u) - 2 * pi**2 * c * dot(exact, v)) * dx(
        degree=6
    )
    problem = fx.Problem(F, w, [fx.slip(W.sub(0), boundary(domain))], {"c": fx.Uniform(c, 1, 2)})
    return problem, w, exact


@pytest.mark.parametrize("angle", [0, 0.6, np.pi / 4])
def test_slip_walls_at_any_angle_give_the_exact_vortex(angle):
    problem, w, exact = turned_stokes(8, angle)
    assert problem.signature.constraints["u"].gauge.modes.matrix.shape[1] == 1
    w.x.array[:] = problem.solve({"c": 1})["u"][0]
    u = w.sub(0).collapse()
    assert error(u, u.x.array, exact) < 2e-3


def channel(periodic_axes=0):
    """Periodic along x, with a wall below, and a conductivity that depends on the temperature."""
    domain = square(12)
    V = fem.functionspace(domain, ("Lagrange", 1))
    u, v, k = fem.Function(V), ufl.TestFunction(V), fem.Function(V)
    wall = fem.dirichletbc(293.0, fem.locate_dofs_geometrical(V, lambda x: x[1] < 1e-9), V)
    F = (k * (u / 293) * dot(grad(u), grad(v)) - 50 * v) * dx
    bcs = [wall, fx.periodic(V, periodic_axes)] if periodic_axes is not None else [wall]
    return fx.Problem(F, u, bcs, {"k": fx.LogNormalField(k, length=0.25, sigma=0.4)})


def sides(problem):
    points = problem.unknowns["u"].function_space.tabulate_dof_coordinates()
    ends = (np.flatnonzero(np.isclose(points[:, 0], at)) for at in (0, 1))
    return [end[points[end, 1].argsort()] for end in ends]


@pytest.mark.parametrize("length", [0.05, 0.3, 2.0])
def test_a_random_field_repeats_with_its_problem_and_keeps_its_variance(length):
    V = fem.functionspace(square(12), ("Lagrange", 1))
    u, v, f = fem.Function(V), ufl.TestFunction(V), fem.Function(V)
    inputs = {"f": fx.GaussianField(f, length)}
    problem = fx.Problem((u - f) * v * dx, u, [fx.periodic(V, 0)], inputs)
    values, (left, right) = problem.sample(8000, 0, torch.float64)["f"], sides(problem)
    assert torch.allclose(values[:, left], values[:, right], atol=1e-12)
    assert values.var(dim=0).sub(1).abs().max() < 0.08
    assert (values[:, left[0]] - values[:, left[-1]]).std() > 0.3


def test_the_default_network_is_periodic_by_itself():
    problem = channel()
    left, right = sides(problem)
    raw = fx.LatticeNet(problem)({"k": torch.randn(2, 1) + problem.sample(2, 0)["k"]})["u"]
    assert torch.allclose(raw[:, left], raw[:, right], atol=1e-5) and raw.std() > 1e-3


def test_a_periodic_problem_trains_saves_and_knows_its_axes(tmp_path):
    problem = channel()
    problem.save(tmp_path / "problem.h5", test_samples=8)
    fx.train(fx.load_problem(tmp_path / "problem.h5"), steps=120, out=tmp_path / "run", **QUIET)
    operator, inputs = fx.load(tmp_path / "run"), problem.sample(4, 1, torch.float64)
    prediction, exact, (left, right) = operator(inputs), problem.solve(inputs), sides(problem)
    assert operator.metrics["error_over_rise"]["u"] < 0.05
    assert torch.allclose(prediction["u"][:, left], prediction["u"][:, right], rtol=1e-12)
    norms = problem.signature.squared_norms
    true = (norms({"u": prediction["u"] - exact["u"]})["u"] / norms(exact)["u"]).sqrt()
    assert problem.estimate_error(prediction, inputs)["u"] == pytest.approx(true, rel=0.1)
    with pytest.raises(fx.RangeError, match="periodic axes"):
        operator.on(channel(None))


def test_a_slip_flow_trains():
    problem = turned_stokes(6, 0.6)[0]
    assert fx.train(problem, steps=60, **QUIET).metrics["test_error"]["u[0]"] < 0.05


def test_bad_conditions_are_refused():
    domain = square(4)
    scalar, broken = (fem.functionspace(domain, (family, 1)) for family in ("Lagrange", "DG"))
    vector = fem.functionspace(domain, ("Lagrange", 1, (2,)))
    for make, words in [
        (lambda: fx.periodic(scalar, 2), "Choose among"),
        (lambda: fx.periodic(broken), "continuous element"),
        (lambda: fx.slip(scalar, boundary(domain)), "vector with 2"),
        (lambda: fx.slip(fem.functionspace(domain, ("RT", 1)), boundary(domain)), "dirichletbc"),
        (lambda: fx.slip(vector, np.arange(56)), "of the boundary"),
        (lambda: fx.slip(vector, []), "of the boundary"),
    ]:
        with pytest.raises(fx.InputError, match=words):
            make()
    domain.geometry.x[:, 1] *= 1 + domain.geometry.x[:, 0]
    with pytest.raises(fx.InputError, match="not opposite"):
        fx.periodic(scalar, 0)
