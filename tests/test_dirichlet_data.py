"""Dirichlet values that are expressions of the inputs, and the net flux that they may have."""

import basix.ufl
import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from operators import square, untrained
from torch.testing import assert_close
from ufl import div, dx, grad, inner

import fxpils as fx

P1, P2 = (basix.ufl.element("P", "triangle", d, shape=s) for d, s in ((1, ()), (2, (2,))))
SYMMETRIC = basix.ufl.element("P", "triangle", 1, shape=(2, 2), symmetry=True)


def located(V, marker=lambda x: x[0] > -1):
    return fem.locate_dofs_topological(V, 1, mesh.locate_entities_boundary(V.mesh, 1, marker))


def holding(V, bcs, inputs, **options):
    """A problem whose solution is its Dirichlet data."""
    u = fem.Function(V)
    inputs = {name: fx.Uniform(target, 0, 1) for name, target in inputs.items()}
    return fx.Problem(inner(u, ufl.TestFunction(V)) * dx, u, bcs, inputs, **options)


def imposed(problem, inputs):
    return problem.signature.impose(*problem.checked({"u": 0}, inputs))["u"]


@pytest.mark.parametrize("moves", [False, True])
@pytest.mark.parametrize(
    "element, path",
    [
        (P2, ()),
        (P2, (1,)),
        (basix.ufl.mixed_element([P1, P2]), (1,)),
        (basix.ufl.mixed_element([P1, P2]), (1, 0)),
        (("RT", 2), ()),
        (("N1curl", 2), ()),
    ],
)
def test_values_are_dolfinxs_interpolant(element, path, moves):
    domain = square(2, shuffled=True)
    V = W = fem.functionspace(domain, element)
    for index in path:
        V = V.sub(index)
    t, g = fem.Constant(domain, 0.0), fem.Function(fem.functionspace(domain, ("P", 1)))
    x, y = ufl.SpatialCoordinate(domain)
    value = ufl.as_vector([ufl.sin(3 * t + x) * g, y * t + 1])
    value, dofs = value if V.value_shape else value[0], located(V, lambda x: x[0] * x[1] < 1e-9)
    motion = t * ufl.as_vector([0.3 * x * y + 0.2 * y, 0.4 * x * x]) if moves else None
    problem = holding(W, [fx.dirichletbc(value, dofs, V)], {"t": t, "g": g}, displacement=motion)
    assert len(problem.signature.support["g"]) == 5

    t.value, g.x.array[:] = 0.7, np.random.default_rng(0).random(9)
    found = imposed(problem, {"t": t, "g": g})[0]
    x, y, _ = domain.geometry.x.T.copy()
    domain.geometry.x[:, :2] += moves * 0.7 * np.transpose([0.3 * x * y + 0.2 * y, 0.4 * x * x])
    own, whole = fem.Function(V.collapse()[0] if path else V), fem.Function(W)
    own.interpolate(fem.Expression(value, own.function_space.element.interpolation_points))
    target = whole
    for index in path:
        target = target.sub(index)
    target.interpolate(own)
    blocks = np.isin(np.arange(len(found)) // V.dofmap.bs, dofs)
    assert np.allclose(found, whole.x.array * blocks) and whole.x.array[blocks].any()


def test_a_symmetric_tensor():
    V = fem.functionspace(square(1), SYMMETRIC)
    a = fem.Constant(V.mesh, 0.0)
    problem = holding(V, [fx.dirichletbc([[1, a], [a, 3]], located(V), V)], {"a": a})
    assert np.allclose(imposed(problem, {"a": 2}).reshape(-1, 3), [1, 2, 3])


def test_the_later_condition_holds_and_values_need_not_exist_inside():
    V = fem.functionspace(square(2), ("P", 2))
    a, fixed, (x, y) = *(fem.Constant(V.mesh, 5.0) for _ in "ab"), ufl.SpatialCoordinate(V.mesh)
    left, right = (located(V, lambda x, at=at: np.isclose(x[0], at)) for at in (0, 1))
    bcs = [
        fem.dirichletbc(a, located(V), V),
        fx.dirichletbc(a * ufl.sqrt(1 - 9 * x), left, V),
        fx.dirichletbc(fixed * y, right, V),
        fem.dirichletbc(7.0, located(V, lambda x: x[1] < 1e-9), V),
        fx.dirichletbc(a**2, located(V, lambda x: x[1] > 0.99), V),
    ]
    problem, (x, y, _) = holding(V, bcs, {"a": a}), V.tabulate_dof_coordinates().T
    places = [np.isclose(*pair) for pair in ((y, 1), (y, 0), (x, 1), (x, 0))]
    assert np.allclose(imposed(problem, {"a": 3})[0], np.select(places, [9, 7, 5 * y, 3]))
    a = torch.tensor([[0.5]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda a: imposed(problem, {"a": a}), a)
    fixed.value = 6
    with pytest.raises(fx.InputError, match="has changed"):
        problem.solve({"a": 1})


def harmonic(n=3, rate=1):
    V = fem.functionspace(square(n), ("P", 2))
    u, (x, y) = fem.Function(V), ufl.SpatialCoordinate(V.mesh)
    t, s = fem.Constant(V.mesh, 0.0), fem.Constant(V.mesh, 0.0)
    bc = fx.dirichletbc(ufl.sin(rate * t) * (x * x - y * y), located(V), V)
    inputs = {"t": fx.Uniform(t, 0, 3), "s": fx.Uniform(s, 0, 1)}
    F = inner(grad(u), grad(ufl.TestFunction(V))) * dx
    return fx.Problem(F, u, [bc], inputs, displacement=ufl.as_vector([s * y, 0]))


def test_solves_and_stored_operators_have_them(tmp_path):
    problem, inputs = harmonic(), {"t": np.array([0.5, 2]), "s": np.array([0.2, 0.9])}
    x, y, _ = problem.unknowns["u"].function_space.tabulate_dof_coordinates().T
    exact = np.sin(inputs["t"])[:, None] * ((x + inputs["s"][:, None] * y) ** 2 - y**2)
    assert np.allclose(problem.solve(inputs)["u"], exact)
    untrained(problem).save(tmp_path / "operator.h5")
    operator, edge = fx.load(tmp_path / "operator.h5"), problem.signature.constraints["u"].fixed
    assert np.allclose(operator(inputs)["u"][:, edge], exact[:, edge])
    operator.on(harmonic(4))
    with pytest.raises(fx.InputError, match="is another"):
        operator.on(harmonic(4, rate=2))


@pytest.mark.parametrize("element", [P2, ("RT", 2)])
def test_an_operator_is_not_moved_to_a_problem_with_the_values_on_another_side(element):
    def driven(n, side):
        V = fem.functionspace(square(n), element)
        c, y = fem.Constant(V.mesh, 1.0), ufl.SpatialCoordinate(V.mesh)[1]
        inlet = fx.dirichletbc([c * (1 + y), 0], located(V, lambda x: np.isclose(x[0], side)), V)
        return holding(V, [fx.dirichletbc([0, 0], located(V), V), inlet], {"c": c})

    operator = untrained(driven(4, 0))
    operator.on(driven(7, 0))
    with pytest.raises(fx.RangeError, match="other Dirichlet conditions"):
        operator.on(driven(7, 1))


def test_bad_values_are_refused():
    V = fem.functionspace(square(2), P2)
    u, a, dofs = fem.Function(V), fem.Constant(V.mesh, np.ones(2)), located(V)
    x, mixed = ufl.SpatialCoordinate(V.mesh), basix.ufl.mixed_element([P2, P1])
    cases = {
        "depends on an unknown": (u + a, dofs, V),
        "has the shape": (a[0], dofs, V),
        "not mixed": (a, dofs, fem.functionspace(V.mesh, mixed)),
        "not the space's own": (a[0], dofs, V.sub(0)),
        "constrains no dofs": (a, dofs[:0], V),
        "not finite": (x / x[0], dofs, V),
        "only facets have": (ufl.FacetNormal(V.mesh), dofs, V),
        "Give a UFL expression": (np.sin, dofs, V),
    }
    F = inner(u - a, ufl.TestFunction(V)) * dx
    for message, arguments in cases.items():
        with pytest.raises(fx.InputError, match=message):
            fx.Problem(F, u, [fx.dirichletbc(*arguments)], {"a": fx.Uniform(a, 0, 1)})


def enclosed(domain, values, distribution):
    """Stokes flow with all of its boundary given, by a function of the input and x."""
    cell, dim = domain.basix_cell(), domain.topology.dim
    elements = [basix.ufl.element("P", cell, 2, shape=(dim,)), basix.ufl.element("P", cell, 1)]
    W = fem.functionspace(domain, basix.ufl.mixed_element(elements))
    w, g = fem.Function(W, name="w"), fem.Function(fem.functionspace(domain, ("P", 1)))
    (u, p), (v, q) = ufl.split(w), ufl.TestFunctions(W)
    F = (inner(grad(u), grad(v)) - p * div(v) - q * div(u)) * dx
    domain.topology.create_connectivity(dim - 1, dim)
    facets = mesh.exterior_facet_indices(domain.topology)
    dofs = fem.locate_dofs_topological(W.sub(0), dim - 1, facets)
    bc = fx.dirichletbc(values(g, ufl.SpatialCoordinate(domain)), dofs, W.sub(0))
    return fx.Problem(F, w, [bc], {"g": distribution(g)}, outputs={"net": div(u) * dx})


def on_lid(value, x):
    return ufl.conditional(x[1] > 1 - 1e-9, value, 0)


@pytest.mark.parametrize("dim", [2, 3])
def test_a_random_lid_is_balanced(dim):
    domain = square(5) if dim == 2 else mesh.create_unit_cube(MPI.COMM_SELF, 2, 2, 2)
    values = lambda g, x: [on_lid(g, x), 0, 0][:dim]  # noqa: E731
    problem = enclosed(domain, values, lambda g: fx.GaussianField(g, 0.5))
    inputs = problem.sample(8, 0, torch.float64)
    solution = problem.solve(inputs)
    assert problem.evaluate(solution, inputs)["net"].abs().max() > 0.03
    loss = fx.PreconditionedLoss(problem)
    assert loss(solution, inputs) < 1e-10 * loss({"w": 0 * solution["w"]}, inputs)


def test_only_a_small_net_inflow_is_balanced():
    def values(g, x):
        return [ufl.conditional(x[0] < 0.5, g, 1) * x[1] * (1 - x[1]), 0]

    problem = enclosed(square(4), values, lambda g: fx.Uniform(g, 0.96, 1.04))
    solution = problem.solve({"g": 1.04})
    pressure = problem.signature.unknowns["w"].parts[1]
    source = problem.residual(solution, {"g": 1.04})["w"][0, pressure.dofs[:, 0]]
    assert_close(source, torch.from_numpy(0.04 / 6 * pressure.mass.sum(axis=1)))
    with pytest.raises(fx.InputError, match=r"do not sum to zero. They leave 0.01,"):
        problem.solve({"g": 1.06})

    problem = enclosed(
        square(4), lambda g, x: [on_lid(1, x), on_lid(g, x)], lambda g: fx.Uniform(g, 0, 1)
    )
    with pytest.raises(fx.InputError, match="do not sum to zero"):
        problem.solve({"g": 0.1})


def test_periodic_and_slip_conditions_follow_a_motion_that_keeps_them():
    def solution(shift, amount):
        V = fem.functionspace(square(3), P2)
        x, y, _ = V.mesh.geometry.x.T.copy()
        V.mesh.geometry.x[:, :2] += shift * np.transpose([x, y * (1 + x * (1 - x))])
        u, v, a = fem.Function(V), ufl.TestFunction(V), fem.Constant(V.mesh, 0.0)
        x = ufl.SpatialCoordinate(V.mesh)
        F = (inner(grad(u), grad(v)) + inner(u - x, v)) * dx
        floor = mesh.locate_entities_boundary(V.mesh, 1, lambda x: x[1] < 1e-9)
        bcs, inputs = [fx.periodic(V, 0), fx.slip(V, floor)], {"a": fx.Uniform(a, 0, 0.5)}
        motion = a * ufl.as_vector([x[0], x[1] * (1 + x[0] * (1 - x[0]))])
        problem = fx.Problem(F, u, bcs, inputs, displacement=a * x if shift else motion)
        return problem.solve({"a": amount})

    assert_close(solution(0, 0.4), solution(0.4, 0))
