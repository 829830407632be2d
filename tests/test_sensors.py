"""Sensors as outputs, against DOLFINx's evaluation on meshes that were really moved."""

import subprocess
import sys
from contextlib import contextmanager
from functools import cache

import basix.ufl
import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, geometry, mesh
from mpi4py import MPI
from operators import HIDDEN, hiding, square, surveyed

import fxpils as fx
from fxpils.core.measure import Measure
from tests.form_checks import assert_close, random_fields, setting
from tests.test_only import agrees, computed, lattice, wide

INSIDE = np.array([[0.4, 0.55, 0.45], [0.7, 0.3, 0.6], [0.25, 0.35, 0.3]])
MESHES = [
    ("triangle", 1, ("Lagrange", 2)),
    ("triangle", 2, ("N1curl", 2)),
    ("quadrilateral", 2, ("Lagrange", 2, (2,))),
    ("tetrahedron", 2, ("Lagrange", 1)),
    ("hexahedron", 1, ("Lagrange", 1)),
]


def problem_of(s, outputs, displacement=None):
    F = ufl.inner(s.u, s.v) * ufl.dx + s.k * s.c**2 * ufl.inner(s.u, s.v) * ufl.dx(degree=1)
    inputs = {"k": fx.Uniform(s.k, 0.2, 0.8), "c": fx.Uniform(s.c, -1, 1)}
    s.u.name = "u"
    return fx.Problem(F, s.u, inputs=inputs, outputs=outputs, displacement=displacement)


def sway(x):
    return [0.12 * (1 + x[i - 1] ** 2 - x[i] / 2) for i in range(len(x))]


def swaying(s):
    return s.c * ufl.as_vector(sway(list(s.x)))


def sample(s, amounts):
    fields = random_fields({"u": s.u, "k": s.k}, len(amounts))
    return {"u": fields["u"]}, {"k": fields["k"], "c": torch.tensor(amounts).double()[:, None]}


@contextmanager
def really(s, fields, i, moves=True):
    """DOLFINx's own objects as they are in one sample."""
    arrays = s.u.x.array, s.k.x.array, s.c.value, s.mesh.geometry.x[:, : len(s.x)]
    saved = [array.copy() for array in arrays]
    for array, name in zip(arrays, "ukc", strict=False):
        array[...] = fields[name][i].detach().reshape(array.shape)
    arrays[3][:] += moves * s.c.value * np.transpose(sway(saved[3].T))
    yield
    for array, values in zip(arrays, saved, strict=True):
        array[...] = values


def places(domain, points):
    """Each point's cell and reference coordinates, by DOLFINx's pull-back."""
    tree = geometry.bb_tree(domain, domain.topology.dim, padding=0.02)
    near = geometry.compute_collisions_points(
        tree, np.pad(points, ((0, 0), (0, 3 - points.shape[1])))
    )
    for i, point in enumerate(points):
        for cell in near.links(i):
            corners = domain.geometry.x[domain.geometry.dofmaps[0][cell], : len(point)].copy()
            x = domain.geometry.cmaps[0].pull_back(point[None].copy(), corners)
            if x.min() >= 0 and (x.sum() if domain.ufl_cell().is_simplex else x.max()) <= 1:
                yield cell, x
                break


def evaluated(expression, domain, found):
    return np.concatenate(
        [fem.Expression(expression, x).eval(domain, np.int32([cell])).ravel() for cell, x in found]
    )


def at(function, found):
    domain, rows = function.function_space.mesh, []
    for cell, x in found:
        corners = domain.geometry.x[domain.geometry.dofmaps[0][cell]]
        rows.append(function.eval(domain.geometry.cmaps[0].push_forward(x, corners), [cell]))
    return np.ravel(rows)


def flux(s):
    slope = ufl.grad(s.u)
    return ufl.as_vector([ufl.sqrt(ufl.inner(slope, slope)) * ufl.exp(s.k), s.c * s.x[0] * s.f])


@cache
def moving(cell, degree, element):
    s = setting(cell, element, degree=degree)
    points = INSIDE[:, : len(s.x)]
    outputs = {
        "field": fx.sensors(s.u, points),
        "flux": fx.sensors(flux(s), points[:1]),
        "gauge": fx.sensors(flux(s), points[:1], attached=True),
    }
    return s, points, problem_of(s, outputs, swaying(s))


@pytest.mark.parametrize(("cell", "degree", "element"), MESHES)
def test_sensors_stay_or_ride_as_the_mesh_moves(cell, degree, element):
    s, points, problem = moving(cell, degree, element)
    solution, inputs = sample(s, [0.9, *np.random.default_rng(0).uniform(-1, 1, 4)])
    values, resting = problem.evaluate(solution, inputs), list(places(s.mesh, points))
    for i in range(5):
        with really(s, solution | inputs, i):
            found = list(places(s.mesh, points))
            assert_close(values["field"][i], at(s.u, found), 1e-7)
            if not i:  # Each point of an Expression costs a compilation.
                assert [cell for cell, _ in found] != [cell for cell, _ in resting] or len(s.x) > 2
                assert_close(values["flux"][i], evaluated(flux(s), s.mesh, found[:1]), 1e-7)
                assert_close(values["gauge"][i], evaluated(flux(s), s.mesh, resting[:1]), 1e-7)

    def outputs(u, k, c):
        return torch.hstack(list(problem.evaluate({"u": u}, {"k": k, "c": c}).values()))

    given = [x[:2].clone().requires_grad_() for x in (solution | inputs).values()]
    assert torch.autograd.gradcheck(outputs, given, fast_mode=True)
    assert torch.autograd.gradgradcheck(outputs, given, fast_mode=True)
    whole = torch.autograd.functional.jacobian(lambda c: outputs(*given[:2], c), given[2])
    torch.testing.assert_close(torch.func.jacfwd(outputs, 2)(*given), whole)


def plate(n=4):
    s = setting()
    s.mesh = mesh.create_unit_square(MPI.COMM_SELF, n, n)
    V = fem.functionspace(s.mesh, ("Lagrange", 1))
    s.u, s.k, s.v, s.c = (
        fem.Function(V),
        fem.Function(V),
        ufl.TestFunction(V),
        fem.Constant(s.mesh, 0.0),
    )
    s.u.name = "u"
    s.x, s.dofs = ufl.SpatialCoordinate(s.mesh), torch.tensor(V.tabulate_dof_coordinates())
    s.stretch = ufl.as_vector([0.2 * s.c * s.x[0], 0])
    return s


def stretched(s, amounts):
    """The solution x + 2y, on the square stretched to a width of 1 + c / 5."""
    c = torch.tensor(amounts, dtype=torch.float64)[:, None].requires_grad_()
    return {"u": (1 + 0.2 * c) * s.dofs[:, 0] + 2 * s.dofs[:, 1]}, {"k": 0.5, "c": c}


def test_the_choices_for_a_point_that_some_shapes_leave_outside():
    s, points = plate(), [[0.5, 0.5], [0.801, 0.25], [1.1, 1.0]]
    with pytest.raises(fx.InputError, match=r"0.801.*some of its shapes.*attached.*nearest.*nan"):
        problem_of(s, {"a": fx.sensors(s.u, points[:2])}, s.stretch)
    outputs = {how: fx.sensors(s.u, points, outside=how) for how in ("nearest", "nan")}
    outputs["root"] = fx.sensors(ufl.sqrt(s.u - 1.4), points, outside="nan")
    solution, inputs = stretched(s, [-1, 0, 1])
    values = problem_of(s, outputs, s.stretch).evaluate(solution, inputs)
    nearest = np.array([[1.5, 1.3, 2.8], [1.5, 1.301, 3], [1.5, 1.301, 3.1]])
    outside = np.array([[0, 1, 1], [0, 0, 1], [0, 0, 0]], bool)
    assert_close(values["nearest"], nearest)
    np.testing.assert_allclose(values["nan"].detach(), np.where(outside, np.nan, nearest))

    # The first sensor is on a vertex and the last on the boundary, and neither rides with those.
    (slope,) = torch.autograd.grad(values["nearest"].sum(), inputs["c"], retain_graph=True)
    assert_close(slope[:, 0], np.array([0.4, 0.2, 0]))
    (slope,) = torch.autograd.grad(values["root"][:1].square().nansum(), inputs["c"])
    assert slope[0].abs() < 1e-10  # The root is NaN only where a sensor is missing.


@pytest.mark.parametrize("outside", ["error", "nearest", "nan"])
def test_a_sensor_reads_few_dofs_and_says_when_it_is_lost(outside):
    s = plate(24)
    problem = problem_of(s, {"a": fx.sensors(s.u, [[0.5, 0.5]], outside)}, s.stretch)
    read = problem.signature.outputs["a"].form.support("u")
    assert len(read) < len(s.dofs) / (2 if outside == "nearest" else 10)
    solution, inputs = stretched(s, [-1.5, 0.3, 1.5])
    rest = torch.full_like(solution["u"], 1e9)
    rest[:, read] = solution["u"][:, read]
    assert_close(problem.evaluate({"u": rest}, inputs)["a"], np.full((3, 1), 1.5))
    with pytest.warns(UserWarning, match="beyond its range"):
        values = problem.evaluate(*stretched(s, [0, 30]))["a"]
    assert values.isnan().ravel().tolist() == [False, True]


def test_the_choices_on_a_mesh_at_rest():
    s, points = plate(), [[0.3, 0.1], [1.5, 0.4], [-1, -1]]
    for given in s.u, 2 * s.u:
        with pytest.raises(fx.InputError, match=r"outside the mesh.*'nearest'.*'nan'"):
            problem_of(s, {"a": fx.sensors(given, points)})
    maps = {how: fx.sensors(s.u, points, how) for how in ("nearest", "nan")}
    solution, inputs = stretched(s, [0])
    values = problem_of(s, maps).evaluate(solution, inputs)
    for how, expected in ("nearest", [0.5, 1.8, 0]), ("nan", [0.5, np.nan, np.nan]):
        for measured in values[how], maps[how](solution["u"]):
            np.testing.assert_allclose(measured[0].detach(), expected, atol=1e-12)
            (slope,) = torch.autograd.grad(
                measured.square().nansum(), solution["u"], retain_graph=True
            )
            assert slope.isfinite().all()


def test_a_speed_of_zero_has_a_finite_gradient():
    s = plate()
    speed = fx.sensors(ufl.sqrt(ufl.inner(ufl.grad(s.u), ufl.grad(s.u))), [[0.3, 0.4]])
    u = torch.zeros(1, len(s.dofs), dtype=torch.float64, requires_grad=True)
    value = problem_of(s, {"a": speed}, s.stretch).evaluate({"u": u}, {"k": 0.5, "c": 0.5})["a"]
    assert torch.autograd.grad(value, u)[0].isfinite().all()


def test_quadrature_elements_and_submeshes():
    s, points = plate(), np.array([[0.31, 0.4], [0.2, 0.65]])
    q = fem.Function(fem.functionspace(s.mesh, basix.ufl.quadrature_element("triangle", degree=3)))
    q.x.array[:] = np.random.default_rng(0).random(len(q.x.array))
    with pytest.raises(fx.InputError, match="attached=True"):
        problem_of(s, {"a": fx.sensors(q * s.k, points)}, s.stretch)
    right = mesh.locate_entities(s.mesh, 2, lambda x: x[1] > 0.2)
    part, entity_map, *_ = mesh.create_submesh(s.mesh, 2, right)
    m = fem.Function(fem.functionspace(part, ("Lagrange", 1)))
    m.interpolate(lambda x: x[0])
    outputs = {"q": fx.sensors(q * s.k, points, attached=True), "m": fx.sensors(m * s.u, points)}
    s.u.name, F = "u", (s.u - m * s.k) * s.v * ufl.dx(s.mesh)
    inputs = {"k": fx.Uniform(s.k, 0.2, 0.8), "c": fx.Uniform(s.c, -1, 1)}
    options = {"outputs": outputs, "displacement": s.stretch, "entity_maps": [entity_map]}
    values = fx.Problem(F, s.u, inputs=inputs, **options).evaluate(*stretched(s, [1]))
    assert_close(values["q"], fx.sensors(q, points)(torch.tensor(q.x.array)[None]).numpy() / 2)
    assert_close(values["m"][0], points[:, 0] / 1.2 * (points @ [1, 2]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda u: (u * ufl.dx, [[0.5, 0.5]]), "cannot read this Form"),
        (lambda u: (2 * u, [0.5, 0.5]), "finite coordinates"),
        (lambda u: (u, [[0.5, 0.5], [1]]), "finite coordinates"),
        (lambda u: (u, [[0.5, 0.5]], "zero"), "no choice"),
    ],
)
def test_bad_sensors_are_refused(arguments, message):
    with pytest.raises(fx.InputError, match=message):
        fx.sensors(*arguments(plate().u))


def test_a_point_that_an_unforeseen_shape_leaves_outside_draws_a_warning():
    s = plate()
    problem = problem_of(s, {"a": fx.sensors(s.u, [[0.79, 0.3]])}, s.stretch)
    with pytest.warns(UserWarning, match="outside this shape"):
        assert problem.evaluate(*stretched(s, [-1.2]))["a"].isnan().all()


@pytest.mark.parametrize(("cell", "degree", "element"), MESHES)
def test_sensors_chosen_later_read_the_same(cell, degree, element):
    s, points, problem = moving(cell, degree, element)
    if element[0] == "N1curl":
        with pytest.raises(fx.InputError, match="as an output"):
            Measure(problem.signature, "u", points, "error", False)
        return
    solution, inputs = sample(s, [0.9, -0.4])
    staying, riding = (Measure(problem.signature, "u", points, "error", x) for x in (False, True))
    torch.testing.assert_close(riding(solution), fx.sensors(s.u, points)(solution["u"]))

    def both(c):
        given = solution, inputs | {"c": c}
        return staying(*given), problem.evaluate(*given)["field"]

    torch.testing.assert_close(*both(inputs["c"]))
    torch.testing.assert_close(*torch.func.jacrev(both)(inputs["c"]))


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_sensors_chosen_later_take_mixed_and_edge_elements(dtype):
    kinds = [basix.ufl.element(family, "triangle", 2) for family in ("N1curl", "DG")]
    W = fem.functionspace(square(2), basix.ufl.mixed_element(kinds))
    w, c = fem.Function(W, name="w", dtype=dtype), fem.Constant(W.mesh, 1.0)
    w.x.array[:] = np.random.default_rng(0).random(w.x.array.nbytes // 8).view(dtype)
    points, F = INSIDE[:2, :2], c * ufl.inner(w, ufl.TestFunction(W)) * ufl.dx
    outputs = {"at": fx.sensors(w, points)}
    problem = fx.Problem(F, w, inputs={"c": fx.Uniform(c, 1, 2)}, outputs=outputs)
    found = list(places(W.mesh, points))
    expected = np.hstack([at(w.sub(i).collapse(), found).reshape(2, -1) for i in range(2)]).ravel()
    assert_close(Measure(problem.signature, "w", points, "error", False)({"w": w})[0], expected)
    assert_close(problem.evaluate({"w": w}, {"c": 1})["at"][0], expected)


@cache
def bar(n=4):
    """A bar that a number stretches past its last sensor."""
    s, points = plate(n), [[0.3, 0.4], [0.9, 0.6]]
    F = (ufl.inner(ufl.grad(s.u), ufl.grad(s.v)) + (s.u - s.x[0]) * s.v) * ufl.dx
    outputs = {how: fx.sensors(s.u.dx(0) * s.u, points, how) for how in ("nan", "nearest")}
    outputs |= {"gauge": fx.sensors(s.u.dx(0), points, attached=True), "slope": s.u.dx(0)}
    outputs["probe"] = fx.sensors(s.u, [[0.01, 0.4]])  # Few cells pass by here.
    inputs = {"c": fx.Uniform(s.c, -1, 1)}
    return fx.Problem(F, s.u, inputs=inputs, outputs=outputs, displacement=s.stretch)


def test_an_operators_own_sensors():
    operator, inputs = surveyed(bar(), lattice), {"c": [-1.0, 1.0]}
    results, points = operator(inputs), [[0.3, 0.4], [0.9, 0.6]]
    gauge = operator.sensors("slope", points, attached=True)(results)
    torch.testing.assert_close(gauge, results["gauge"])
    u, slope = (operator.sensors(n, points, "nan")(results, inputs) for n in ("u", "slope"))
    torch.testing.assert_close(u * slope, results["nan"], equal_nan=True)
    for name, given, message in [
        ("gauge", (), "need a field"),
        ("u", (results,), "pass the inputs"),
        ("u", (results["u"], inputs), "dictionary"),
        ("u", (results, inputs), "outside the mesh in some"),
    ]:
        with pytest.raises(fx.InputError, match=message):
            operator.sensors(name, points)(*given)


def test_only_sensors_cost_no_more_on_a_finer_mesh():
    coarse, problems = surveyed(bar(), lattice), (bar(8), bar(32))
    operators = [coarse.on(problem) for problem in problems]
    c = torch.tensor([[0.4]], dtype=torch.float64)  # The first call of its kind makes a plan.
    slopes = [
        torch.func.jacrev(lambda c, only=only: coarse({"c": c}, only=only)["nearest"])(c)
        for only in ("nearest", None)
    ]
    torch.testing.assert_close(*slopes)
    agrees(operators[0], problems[0], wide(problems[0]), ["nearest", "gauge"])
    for name in "gauge", "probe":
        small, large = (sum(computed(operator, {"c": 0.5}, name)) for operator in operators)
        assert large - small < 33**2 - 9**2  # Less than one number for each further node.
        agrees(operators[1], problems[1], wide(problems[1]), [name])


@pytest.mark.filterwarnings("error:No complete tensor")
def test_sensors_are_tested_stored_and_exported(tmp_path):
    with pytest.warns(fx.TrainingWarning):
        operator = fx.train(bar(), lattice(bar(), 0), steps=2, test_samples=16, quiet=True)
    operator.save(tmp_path)
    assert 0 < operator.metrics["outputs"]["nan"]["error"] < np.inf
    inputs, only = {"c": torch.tensor([[-0.9], [0.2], [0.8]]).double()}, ["nan", "gauge"]
    expected = operator(inputs, only=only)
    assert expected["nan"].isnan().sum() == 1
    operator.export(tmp_path / "sensors.pt2", torch.float64, only)
    torch.save((inputs, expected), tmp_path / "case.pt")
    program = """
import torch
inputs, expected = torch.load("case.pt")
exported = torch.export.load("sensors.pt2").module()(inputs)
import fxpils as fx
operator = fx.load(".")
for found in exported, operator(inputs, only=expected):
    torch.testing.assert_close(found, expected, equal_nan=True)
operator.sensors("u", [[0.5, 0.5]])(operator(inputs), inputs)
"""
    subprocess.run([sys.executable, "-c", hiding(*HIDDEN) + program], cwd=tmp_path, check=True)
