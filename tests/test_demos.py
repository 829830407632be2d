"""The problems of some DOLFINx demos, written as their users would, and trained briefly."""

import re
from pathlib import Path

import basix.ufl
import numpy as np
import pytest
import ufl
from dolfinx import cpp, fem, mesh
from mpi4py import MPI
from ufl import avg, div, dot, dS, dx, grad, inner, jump

import fxpils as fx


def learned(problem, steps=80):
    """The worst part's error after a short run, relative to the variation between samples."""
    operator = fx.train(problem, steps=steps, test_samples=8, quiet=True)
    return max(operator.metrics["error_over_variation"].values())


def exterior(grid):
    grid.topology.create_connectivity(1, 2)
    return mesh.exterior_facet_indices(grid.topology)


def test_poisson_with_neumann_data_as_the_porting_guide_has_it(tmp_path, monkeypatch):
    guide = (Path(__file__).parents[1] / "docs" / "porting.md").read_text()
    script = "\n".join(re.findall(r"```python\n(.*?)```", guide, re.DOTALL)[:4])
    script = script.replace("minutes=2", "steps=80, test_samples=8").replace("32, 16", "12, 6")
    monkeypatch.chdir(tmp_path)
    exec(script, names := {})
    assert names["operator"].metrics["error_over_variation"]["u"] < 0.3
    assert names["uh"].x.array.any()


def test_stokes_in_a_cavity_with_a_preconditioning_form():
    grid = mesh.create_unit_square(MPI.COMM_WORLD, 6, 6)
    V, Q = (fem.functionspace(grid, e) for e in [("Lagrange", 2, (2,)), ("Lagrange", 1)])
    (u, p), (v, q) = map(ufl.TrialFunction, (V, Q)), map(ufl.TestFunction, (V, Q))
    lid = fem.Function(V)
    top = mesh.locate_entities_boundary(grid, 1, lambda x: np.isclose(x[1], 1))
    walls = np.setdiff1d(exterior(grid), top)
    bcs = [
        fem.dirichletbc(np.zeros(2), fem.locate_dofs_topological(V, 1, walls), V),
        fem.dirichletbc(lid, fem.locate_dofs_topological(V, 1, top)),
    ]
    viscous = inner(grad(u), grad(v)) * dx
    a = [[viscous, p * div(v) * dx], [div(u) * q * dx, None]]
    L = [dot(fem.Constant(grid, (0.0, 0.0)), v) * dx, ufl.ZeroBaseForm((q,))]
    inputs = {"lid": fx.Uniform(lid, (0.5, 0), (2, 0))}
    P = [[viscous, None], [None, p * q * dx]]
    assert learned(fx.LinearProblem(a, L, bcs=bcs, inputs=inputs, P=P)) < 0.5


def test_cahn_hilliard_on_a_mixed_element():
    grid = mesh.create_unit_square(MPI.COMM_WORLD, 8, 8)
    linear = basix.ufl.element("Lagrange", "triangle", 1)
    W = fem.functionspace(grid, basix.ufl.mixed_element([linear, linear]))
    state, previous = fem.Function(W), fem.Function(W)
    (c, mu), (c_old, mu_old), (q, v) = ufl.split(state), ufl.split(previous), ufl.TestFunctions(W)
    c = ufl.variable(c)
    well = ufl.diff(100 * c**2 * (1 - c) ** 2, c)
    F = ((c - c_old) * q + 5e-6 * dot(grad(mu + mu_old), grad(q)) / 2) * dx
    F += ((mu - well) * v - 1e-2 * dot(grad(c), grad(v))) * dx
    inputs = {"old": fx.GaussianField(previous, length=0.2, mean=(0.63, 0), std=(0.02, 0))}
    assert learned(fx.Problem(F, state, inputs=inputs, feedback={"old": "u"}, horizon=3)) < 0.5


def test_the_biharmonic_equation_with_an_interior_penalty():
    grid = mesh.create_unit_square(MPI.COMM_WORLD, 5, 5)
    V = fem.functionspace(grid, ("Lagrange", 2))
    u, v, f = ufl.TrialFunction(V), ufl.TestFunction(V), fem.Function(V)
    n, h, rigidity = ufl.FacetNormal(grid), ufl.CellDiameter(grid), fem.Constant(grid, 1.0)
    bend_u, bend_v, kink_u, kink_v = div(grad(u)), div(grad(v)), jump(grad(u), n), jump(grad(v), n)
    edges = 8 / avg(h) * kink_u * kink_v - avg(bend_u) * kink_v - kink_u * avg(bend_v)
    a = rigidity * bend_u * bend_v * dx + rigidity * edges * dS
    bc = fem.dirichletbc(0.0, fem.locate_dofs_topological(V, 1, exterior(grid)), V)
    inputs = {"f": fx.SineSeries(f, modes=2), "rigidity": fx.Uniform(rigidity, 1, 2)}
    assert learned(fx.LinearProblem(a, f * v * dx, bcs=[bc], inputs=inputs)) < 0.5


def test_an_unknown_on_all_facets_whose_mesh_has_every_vertex():
    grid = mesh.create_unit_square(MPI.COMM_SELF, 4, 4)
    grid.topology.create_entities(1)
    facets = np.arange(grid.topology.index_map(1).size_local, dtype=np.int32)
    skeleton, to_grid = mesh.create_submesh(grid, 1, facets)[:2]
    V, T = (fem.functionspace(m, ("DG", 1)) for m in (grid, skeleton))
    W = ufl.MixedFunctionSpace(V, T)
    (u, trace), (v, test), f = ufl.TrialFunctions(W), ufl.TestFunctions(W), fem.Function(V)
    sides = np.indices((len(V.dofmap.list), 3), np.int32).reshape(2, -1).T.ravel()
    around = ufl.Measure("ds", grid, subdomain_data=[(1, sides)])(1)
    a = u * v * dx(grid) + (u - trace) * (v - test) * around
    inputs = {"f": fx.GaussianField(f, length=0.5)}
    problem = fx.LinearProblem(a, f * v * dx(grid), inputs=inputs, entity_maps=[to_grid])
    solution = problem.solve({"f": lambda x: x[0]})
    assert solution["u1"][0].numpy() == pytest.approx(T.tabulate_dof_coordinates()[:, 0])
    assert learned(problem) < 0.5


def triangle_beside_square():
    kinds = mesh.CellType.triangle, mesh.CellType.quadrilateral
    cells = [np.array([1, 4, 3]), np.array([0, 1, 2, 3])]
    points = np.array([[0.0, 0], [1, 0], [0, 1], [1, 1], [2, 0]])
    elements = [fem.coordinate_element(kind, 1)._cpp_object for kind in kinds]
    partitioner = mesh.create_cell_partitioner(mesh.GhostMode.none, 2)
    both = cpp.mesh.create_mesh(MPI.COMM_SELF, cells, elements, points, partitioner, 2)
    return mesh.Mesh(both, ufl.Mesh(basix.ufl.element("Lagrange", "triangle", 1, shape=(2,))))


def test_a_mesh_of_several_cell_types_is_refused():
    grid = triangle_beside_square()
    space = ufl.FunctionSpace(grid.ufl_domain(), basix.ufl.element("Lagrange", "triangle", 1))
    u, v, f = ufl.TrialFunction(space), ufl.TestFunction(space), fem.Constant(grid, 1.0)
    with pytest.raises(fx.InputError, match="several types of cell"):
        fx.LinearProblem(u * v * dx, f * v * dx, inputs={"f": fx.Uniform(f, 1, 2)})


def test_a_linear_problem_in_single_precision_is_refused():
    V = fem.functionspace(mesh.create_unit_interval(MPI.COMM_SELF, 2, np.float32), ("Lagrange", 1))
    u, v, f = ufl.TrialFunction(V), ufl.TestFunction(V), fem.Function(V, dtype=np.float32)
    with pytest.raises(fx.InputError, match="single precision"):
        fx.LinearProblem(u * v * dx, f * v * dx, inputs={"f": fx.Uniform(f, 1, 2)})


def mixed_poisson():
    grid = mesh.create_unit_square(MPI.COMM_SELF, 5, 5)
    V, Q = (fem.functionspace(grid, e) for e in [("RT", 1), ("DG", 0)])
    W = ufl.MixedFunctionSpace(V, Q)
    (flux, p), (v, q) = ufl.TrialFunctions(W), ufl.TestFunctions(W)
    a = (dot(flux, v) - p * div(v) - div(flux) * q) * dx
    P = (dot(flux, v) + div(flux) * div(v) + p * q) * dx
    head = fem.Function(fem.functionspace(grid, ("Lagrange", 1)))
    L = -head * dot(v, ufl.FacetNormal(grid)) * ufl.ds
    return a, [L, None], {"head": fx.GaussianField(head, length=0.7)}, P


def test_a_definite_preconditioning_form_gives_a_saddle_point_no_energy():
    a, L, inputs, P = mixed_poisson()
    assert learned(fx.LinearProblem(a, L, inputs=inputs, P=P)) < 0.5


def test_the_error_in_a_divergence_of_zero_is_not_relative_to_its_rounding():
    a, L, inputs, _ = mixed_poisson()
    operator = fx.train(fx.LinearProblem(a, L, inputs=inputs), steps=80, quiet=True)
    assert operator.metrics["worst_gradient_error"]["u0"] < 1


def test_a_complex_mean_is_refused_with_the_remedy():
    V = fem.functionspace(mesh.create_unit_interval(MPI.COMM_SELF, 2), ("Lagrange", 1))
    with pytest.raises(fx.InputError, match=r"give fx\.Complex"):
        fx.GaussianField(fem.Function(V, dtype=complex), 1, mean=lambda x: np.exp(1j * x[0]))


def test_boundary_data_with_most_of_its_nodes_on_an_axis():
    """SciPy's tree for such nodes overflows the stack while training flushes denormal numbers."""
    grid = mesh.create_rectangle(MPI.COMM_SELF, [(0, 0), (2, 1)], (4, 20))
    V = fem.functionspace(grid, ("Lagrange", 1))
    u, v, g = ufl.TrialFunction(V), ufl.TestFunction(V), fem.Function(V)
    corner = fem.locate_dofs_geometrical(V, lambda x: np.isclose(x[0] * x[1], 0))
    bcs, inputs = [fem.dirichletbc(g, corner)], {"g": fx.GaussianField(g, length=1)}
    problem = fx.LinearProblem(dot(grad(u), grad(v)) * dx, None, None, bcs, inputs)
    operator = fx.train(problem, steps=1, test_samples=0, quiet=True)
    samples = problem.sample(2, seed=0)
    assert np.allclose(operator(samples)["u"].detach()[:, corner], samples["g"][:, corner])


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_a_fixed_coefficient_on_a_mixed_element(dtype):
    grid = mesh.create_unit_square(MPI.COMM_SELF, 2, 2)
    elements = [basix.ufl.element(family, "triangle", 1) for family in ("N1curl", "Lagrange")]
    W = fem.functionspace(grid, basix.ufl.mixed_element(elements))
    u, v, given = ufl.TrialFunction(W), ufl.TestFunction(W), fem.Function(W, dtype=dtype)
    given.x.array.view(np.float64)[:] = np.cos(np.arange(given.x.array.nbytes // 8))
    c = fem.Constant(grid, dtype(1))
    inputs = {"c": fx.Uniform(c, 1, 2)}
    problem = fx.LinearProblem(inner(u, v) * dx, c * inner(given, v) * dx, inputs=inputs)
    assert problem.solve({"c": 2.0})["u"][0].numpy() == pytest.approx(2 * given.x.array)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_differentiated_unknown_without_a_block_of_its_own():
    line = mesh.create_unit_interval(MPI.COMM_SELF, 8)
    S, V = (fem.functionspace(line, e) for e in [("DG", 0), ("Lagrange", 1)])
    W, stiffness = ufl.MixedFunctionSpace(S, V), fem.Function(S)
    (stress, u), (t, v) = ufl.TrialFunctions(W), ufl.TestFunctions(W)
    a = ((stress - stiffness * u.dx(0)) * t + stress * v.dx(0)) * dx
    bc = fem.dirichletbc(0.0, fem.locate_dofs_geometrical(V, lambda x: np.isclose(x[0], 0)), V)
    inputs = {"E": fx.LogNormalField(stiffness, length=0.3)}
    problem = fx.LinearProblem(a, [None, v * dx], bcs=[bc], inputs=inputs)
    fx.train(problem, steps=1, test_samples=0, quiet=True)
