"""Inputs and solutions that are given on other meshes, in other spaces, or by position."""

import basix.ufl
import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from operators import square, untrained
from torch.testing import assert_close

import fxpils as fx
from fxpils.core.measure import Measure

TRIANGLE = basix.CellType.triangle
VECTORS = {
    "P1": ("P", 1, (2,)),
    "DG2": ("DG", 2, (2,)),
    "RT": ("RT", 2),
    "N1curl": ("N1curl", 2),
}


def linear(x):
    return np.stack([1 + x[0] - 2 * x[1], 3 * x[0] + x[1]])


def wavy(x):
    return np.stack([np.sin(3 * x[0] + x[1]), np.cos(2 * x[0] * x[1])])


def interpolant(domain, element, formula):
    function = fem.Function(fem.functionspace(domain, element))
    function.interpolate(formula)
    return function


def holding(domain, element, motion=None):
    """A problem whose Dirichlet data is its input on all dofs, so ``impose`` shows that."""
    V = fem.functionspace(domain, element)
    u, g, a = fem.Function(V), fem.Function(V), fem.Constant(domain, 0.0)
    inputs, options = {"g": fx.Uniform(g, 0, 1)}, {}
    if motion:
        inputs["a"] = fx.Uniform(a, 0, 1)
        options["displacement"] = a * ufl.as_vector(motion(ufl.SpatialCoordinate(domain)))
    F = ufl.inner(u - g, ufl.TestFunction(V)) * ufl.dx
    return fx.Problem(F, u, inputs=inputs, **options)


def read(problem, value, **others):
    """The dofs that the problem takes ``value`` for, as an input and as a solution."""
    solution, inputs = problem.checked({"u": value}, {"g": value} | others)
    assert torch.equal(solution["u"], inputs["g"])
    return inputs["g"]


def disc(n, radius=1.0, hole=0.0):
    """Its boundary vertices are on the circles."""
    if hole:
        domain = mesh.create_rectangle(MPI.COMM_SELF, [(hole, 0), (radius, 3)], (n, 2 * n))
        r, angle = domain.geometry.x[:, :2].T.copy()
        domain.geometry.x[:, :2] = np.transpose([r * np.cos(angle), r * np.sin(angle)])
        return domain
    domain = mesh.create_rectangle(
        MPI.COMM_SELF, [(-1, -1), (1, 1)], (n, n), diagonal=mesh.DiagonalType.crossed
    )
    x = domain.geometry.x
    x *= radius * (abs(x).max(axis=1) / np.linalg.norm(x, axis=1).clip(1e-30))[:, None]
    return domain


@pytest.mark.parametrize("target", VECTORS)
def test_a_function_of_any_mesh_and_element_is_interpolated(target):
    problem, rng = holding(square(3), VECTORS[target]), np.random.default_rng(0)
    expected = interpolant(square(3), VECTORS[target], linear).x.array
    quadrilaterals = mesh.create_unit_square(MPI.COMM_SELF, 2, 5, mesh.CellType.quadrilateral)
    larger = square(int(rng.integers(2, 9)), shuffled=True)
    larger.geometry.x[:, :2] = 1.5 * larger.geometry.x[:, :2] ** 3 - rng.uniform(0, 0.4, 2)
    sources = [(domain, e) for domain in (square(3), larger) for e in VECTORS.values()]
    for domain, element in [*sources, (quadrilaterals, VECTORS["P1"])]:
        assert np.allclose(read(problem, interpolant(domain, element, linear))[0], expected)


def test_each_node_takes_its_own_side_of_a_jump():
    source = fem.Function(fem.functionspace(square(2), ("DG", 0)))
    source.x.array[:] = np.random.default_rng(0).random(8)
    fine = square(4)
    middles = mesh.compute_midpoints(fine, 2, np.arange(32, dtype=np.int32))
    expected = fx.sensors(source, middles[:, :2])(torch.tensor(source.x.array)[None])
    assert_close(read(holding(fine, ("DG", 1)), source), expected.repeat_interleave(3, dim=1))


def test_quadrature_real_and_symmetric_elements():
    domain, formula = square(2), lambda x: np.stack([x[0], x[1], x[1], 1 + x[0]])
    symmetric = basix.ufl.element("P", TRIANGLE, 1, shape=(2, 2), symmetry=True)
    problem = holding(domain, symmetric)
    x, y = problem.signature.inputs["g"].parts[0].nodes.points.T
    for element in symmetric, ("P", 2, (2, 2)):
        dofs = read(problem, interpolant(square(3), element, formula))
        assert np.allclose(dofs.reshape(-1, 3).T, [x, y, 1 + x])
    with pytest.raises(fx.InputError, match="not symmetric"):
        read(problem, interpolant(domain, ("P", 1, (2, 2)), lambda x: formula(x)[[0, 1, 3, 2]]))

    points = basix.ufl.quadrature_element(TRIANGLE, degree=2)
    dofs = read(holding(domain, points), interpolant(square(3), ("P", 1), lambda x: x[0]))
    assert np.allclose(dofs[0], interpolant(domain, points, lambda x: x[0]).x.array)
    problem = holding(domain, ("P", 1))
    dofs = read(problem, interpolant(square(20), points, lambda x: x[0]))
    assert np.allclose(dofs[0], x, atol=0.05)
    number = fem.Function(fem.functionspace(square(3), basix.ufl.real_element(TRIANGLE, ())))
    number.x.array[:] = 7
    assert np.allclose(read(problem, number), 7)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
@pytest.mark.parametrize("hole", [0, 0.5])
def test_the_gap_of_a_curved_boundary_is_covered(unit, hole):
    formula = lambda x: linear(x / unit)  # noqa: E731
    for ours, theirs in (2, 11), (11, 2):
        domain = disc(ours, unit, hole * unit)
        source = interpolant(disc(theirs, unit, hole * unit), VECTORS["P1"], formula)
        expected = interpolant(domain, VECTORS["DG2"], formula).x.array
        problem = holding(domain, VECTORS["DG2"])
        assert np.allclose(read(problem, source)[0], expected, atol=0.05 if ours == 2 else 1e-8)
    with pytest.raises(fx.InputError, match="does not cover"):
        read(problem, interpolant(disc(8, 0.9 * unit, hole * unit), VECTORS["P1"], formula))


def test_a_function_that_does_not_cover_the_mesh_is_refused():
    domain, short = square(4), square(2)
    short.geometry.x[:, 0] *= 0.97
    half = mesh.create_submesh(domain, 2, mesh.locate_entities(domain, 2, lambda x: x[0] < 0.6))[0]
    problem = holding(domain, ("P", 1))
    for other in short, half:
        with pytest.raises(fx.InputError, match="'g' does not cover"):
            read(problem, interpolant(other, ("P", 1), lambda x: x[0]))
    with pytest.raises(fx.InputError, match="mesh in 3D"):
        cube = mesh.create_unit_cube(MPI.COMM_SELF, 1, 1, 1)
        read(problem, interpolant(cube, ("P", 1), lambda x: x[0]))


def edge(domain):
    facets = mesh.locate_entities_boundary(domain, 1, lambda x: np.isclose(x[0], 1))
    return mesh.meshtags(domain, 1, facets, 1), *mesh.create_submesh(domain, 1, facets)[:2]


@pytest.mark.parametrize("a", [None, 0.5])
def test_an_input_on_a_submesh(a):
    domain, formula = square(3), lambda x: x[0] + x[1] ** 2
    tags, side, entity_map = edge(domain)
    V, g = fem.functionspace(domain, ("P", 1)), fem.Function(fem.functionspace(side, ("P", 2)))
    u, v, c = fem.Function(V), ufl.TestFunction(V), fem.Constant(domain, 0.0)
    F = (u - c) * v * ufl.dx - g * v * ufl.ds(domain, subdomain_data=tags)(1)
    inputs = {"g": fx.Uniform(g, 0, 1), "a": fx.Uniform(c, 0, 1)}
    displacement = a and c * ufl.SpatialCoordinate(domain)
    problem = fx.Problem(F, u, inputs=inputs, entity_maps=[entity_map], displacement=displacement)
    x, scale = g.function_space.tabulate_dof_coordinates().T, 1 + (a or 0)
    others = [square(5), edge(square(4))[1]]
    for other in others:
        other.geometry.x[:] *= scale
    for other in domain, side, *others:
        given = {"g": interpolant(other, ("P", 3), formula), "a": a or 0}
        expected = formula(x * (scale if other in others else 1))
        assert np.allclose(problem.checked({"u": 0}, given)[1]["g"][0], expected)


def bend(x):
    return [0.3 * x[0] * x[1] + 0.2 * x[1], 0.4 * x[0] ** 2]


def bent(domain, a):
    domain.geometry.x[:, :2] += a * np.transpose(bend(domain.geometry.x.T))
    return domain


@pytest.mark.parametrize("target", VECTORS)
def test_on_a_moving_mesh_positions_are_those_of_each_sample(target):
    problem, amounts = holding(square(3), VECTORS[target], bend), [0.2, 0.9]

    def expected(formula):
        return [interpolant(bent(square(3), a), VECTORS[target], formula).x.array for a in amounts]

    assert np.allclose(read(problem, wavy, a=amounts), expected(wavy))
    assert np.allclose(read(problem, (1, 2), a=amounts), expected(lambda x: [[1], [2]] + 0 * x[:2]))
    designs = [interpolant(bent(square(7), a), VECTORS["RT"], linear) for a in amounts]
    assert np.allclose(read(problem, designs, a=amounts), expected(linear))
    with pytest.raises(fx.InputError, match="does not cover"):
        read(problem, designs[::-1], a=amounts)
    with pytest.raises(fx.InputError, match="2 samples, but the mesh has 3 shapes"):
        read(problem, designs, a=[0.1, 0.2, 0.3])

    # On the problem's own mesh, a Function keeps its dofs as that moves.
    for source in ["P1", "RT"] if target in ("DG2", "RT") else ["P1"]:
        own = interpolant(square(3), VECTORS[source], linear)
        dofs = read(problem, own, a=0.9)[0]
        moved = interpolant(bent(own.function_space.mesh, 0.9), VECTORS[target], own)
        assert np.allclose(dofs, moved.x.array)


def test_derivatives_in_the_shape_include_the_moving_points():
    problem = holding(square(2), VECTORS["RT"], bend)
    larger = mesh.create_rectangle(MPI.COMM_SELF, [(-1, -1), (2, 2)], (1, 1))
    a = torch.tensor([0.3, 0.6], dtype=torch.float64, requires_grad=True)
    for value in wavy, interpolant(larger, VECTORS["DG2"], lambda x: x[:2] ** 2):

        def dofs(a, value=value):
            return problem.checked({"u": 0}, {"g": value, "a": a})[1]["g"]

        assert torch.autograd.gradcheck(dofs, a, fast_mode=True)
        assert_close(torch.func.jacfwd(dofs)(a), torch.autograd.functional.jacobian(dofs, a))


def test_what_moves_the_mesh_is_read_on_it_at_rest():
    V = fem.functionspace(square(3), ("P", 1))
    u, g, h = fem.Function(V), fem.Function(V), fem.Function(V)
    inputs = {"g": fx.Uniform(g, 0, 1), "h": fx.Uniform(h, 0, 1)}
    F = (u - g) * ufl.TestFunction(V) * ufl.dx
    problem = fx.Problem(F, u, inputs=inputs, displacement=ufl.as_vector([h, 0]))
    given = {"g": lambda x: x[0], "h": interpolant(square(5), ("P", 1), lambda x: x[0] / 2)}
    assert np.allclose(problem.solve(given)["u"][0], 1.5 * V.tabulate_dof_coordinates()[:, 0])


def test_every_call_takes_them():
    problem = holding(square(3), ("P", 1))
    given = {"g": interpolant(square(5), ("P", 2), lambda x: 0.2 + x[0] * x[1] / 2)}
    solution = {"u": interpolant(square(2), ("DG", 1), lambda x: x[0])}
    x = torch.tensor(problem.inputs["g"].function_space.tabulate_dof_coordinates()).T[:, None]
    u, operator = problem.unknowns["u"], untrained(problem)
    calls = [
        problem.residual,
        problem.estimate_error,
        problem.functional(u * problem.inputs["g"] * ufl.dx),
        fx.PreconditionedLoss(problem),
        fx.SupervisedLoss(problem),
        lambda solution, inputs: problem.solve(inputs, solution),
        lambda solution, inputs: problem.linearize(solution, inputs).jacobian.toarray(),
        lambda _, inputs: problem.trajectory(inputs, 1),
        lambda _, inputs: operator.lenient()(inputs),
    ]
    for call in calls:
        assert_close(call(solution, given), call({"u": x[0]}, {"g": 0.2 + x[0] * x[1] / 2}))


def test_results_from_a_new_mesh_of_the_design_are_written_and_measured(tmp_path):
    problem, inputs = holding(square(3), VECTORS["P1"], bend), {"g": 0, "a": 0.9}
    results = {"u": interpolant(bent(square(5), 0.9), VECTORS["P1"], linear)}
    point = np.array([[0.6, 0.7]])
    assert np.allclose(
        Measure(problem.signature, "u", point, "error", False)(results, inputs), linear(point.T).T
    )
    fx.write_fields(tmp_path / "u.npz", problem, results, inputs)
    expected = interpolant(bent(square(3), 0.9), VECTORS["P1"], linear).x.array
    assert np.allclose(np.load(tmp_path / "u.npz")["u"].ravel(), expected)
