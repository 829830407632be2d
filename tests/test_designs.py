"""Parameters and free-form boundaries, against exact shapes and solves on new meshes."""

import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem
from dolfinx.mesh import locate_entities_boundary
from scipy.sparse.linalg import spsolve
from ufl import dx, grad, inner

import fxpils as fx
from fxpils.core.folds import Folds
from fxpils.core.restriction import mask_of, on_columns, on_rows
from tests.mesh_tools import SQUARE, written
from tests.operators import untrained

PLATE = """
SetFactory("OpenCASCADE");
DefineConstant[radius = 0.2, along = 0, length = 2, size = 0.16, spare = 1];
Rectangle(1) = {-1, -0.5, 0, length, 1}; Disk(2) = {along, 0, 0, radius};
BooleanDifference(3) = { Surface{1}; Delete; }{ Surface{2}; Delete; };
Physical Curve("hole") = Curve In BoundingBox{-0.99, -0.499, -1, 0.79, 0.499, 1};
Physical Curve("top") = Curve In BoundingBox{-2, 0.499, -1, 9, 1, 1};
Physical Surface("plate") = {3};
Mesh.MeshSizeMax = size; Mesh.MeshSizeFromCurvature = 16; Mesh.ElementOrder = 2;
"""
# The bore meets the ball in curves that have no formula.
BALL = """
SetFactory("OpenCASCADE");
DefineConstant[radius = 1, bore = 0.35];
Sphere(1) = {0, 0, 0, radius, 0, Pi / 2}; Cylinder(2) = {-0.15, 0.1, -1, 0, 0, 3, bore};
BooleanDifference(3) = { Volume{1}; Delete; }{ Volume{2}; Delete; };
Mesh.MeshSizeMax = 0.3; Mesh.ElementOrder = 2;
"""
RANGES = {"radius": (0.1, 0.3), "along": (-0.3, 0.3), "length": (1.8, 2.4)}


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return written(tmp_path_factory.mktemp("designs") / "plate.geo", PLATE)


@pytest.fixture(scope="module")
def plate(script):
    return fx.read_mesh(script)


def heat(domain, source=1.0):
    """A plate that is heated throughout, and cooled at its hole."""
    V = fem.functionspace(domain.mesh, ("Lagrange", 2))
    u, v = fem.Function(V, name="u"), ufl.TestFunction(V)
    F = (inner(grad(u), grad(v)) - source * v) * dx(degree=4)
    bcs = [fem.dirichletbc(0.0, fem.locate_dofs_topological(V, 1, domain.facets("hole")), V)]
    outputs = {"heat": u * dx(degree=4), "rim": u.dx(0) ** 2 * domain.ds("hole")(degree=4)}
    return SimpleNamespace(V=V, u=u, F=F, bcs=bcs, outputs=outputs)


def heated(domain, inputs, source=1.0):
    s = heat(domain, source)
    return fx.Problem(s.F, s.u, s.bcs, inputs, outputs=s.outputs)


def heat_on_new_mesh(script, **design):
    s = heat(fx.read_mesh(script, parameters=design | {"size": 0.08}))
    matrix = fem.assemble_matrix(fem.form(ufl.derivative(s.F, s.u)), s.bcs).to_scipy()
    loads = -fem.assemble_vector(fem.form(s.F)).array
    s.bcs[0].set(loads)
    s.u.x.array[:] = spsolve(matrix, loads)
    return fem.assemble_scalar(fem.form(s.outputs["heat"]))


def projection(domain, inputs, **options):
    u = fem.Function(fem.functionspace(domain.mesh, ("Lagrange", 1)))
    return fx.Problem((u - 1) * ufl.TestFunction(u.function_space) * dx, u, [], inputs, **options)


def uniform(domain, ranges):
    return {name: fx.Uniform(domain.parameter(name), *ends) for name, ends in ranges.items()}


def moved_nodes(problem, count=16):
    """Some samples, and the nodes before and after they move the mesh."""
    inputs, signature = problem.sample(count, seed=1, dtype=torch.float64), problem.signature
    before, motion = signature.mesh.points, signature.motion(inputs)
    assert not Folds(signature.mesh).folded(motion).any()
    inputs = {name: values.numpy() for name, values in inputs.items()}
    return inputs, before, before + motion.numpy().reshape(count, *before.shape)


def distance(points, x=0.0, y=0.0):
    return np.hypot(points[..., 0] - x, points[..., 1] - y)


@pytest.fixture(scope="module")
def parametric(plate):
    """Its source is the radius over the size, which is no input and so stays 0.16."""
    source = plate.parameter("radius") / plate.parameter("size")
    return heated(plate, uniform(plate, RANGES), source)


@pytest.fixture(scope="module")
def free_form(plate):
    return heated(
        plate, {"outline": fx.BoundedField(plate.boundary_motion("hole"), 0.2, -0.05, 0.05)}
    )


def test_boundary_nodes_stay_on_the_geometry(parametric):
    design, before, after = moved_nodes(parametric)
    hole = after[:, np.isclose(distance(before), 0.2)]
    assert hole.shape[1] >= 32
    assert np.abs(distance(hole, design["along"]) - design["radius"]).max() < 1e-9
    for axis, old, new in (0, -1, -1), (0, 1, design["length"] - 1), (1, -0.5, -0.5), (1, 0.5, 0.5):
        assert np.abs(after[:, np.isclose(before[:, axis], old), axis] - new).max() < 1e-9


def test_nodes_stay_on_curved_surfaces_and_where_those_meet(tmp_path):
    domain = fx.read_mesh(written(tmp_path / "ball.geo", BALL))
    problem = projection(domain, uniform(domain, {"radius": (0.95, 1.2), "bore": (0.28, 0.4)}))
    design, before, after = moved_nodes(problem)
    for measure, old, new in [
        (lambda x: np.linalg.norm(x, axis=-1), 1, design["radius"]),
        (lambda x: distance(x, -0.15, 0.1), 0.35, design["bore"]),
        (lambda x: x[..., 2], 0, 0),
    ]:
        is_on = np.abs(measure(before) - old) < 1e-6
        assert is_on.sum() > 50 and np.abs(measure(after[:, is_on]) - new).max() < 1e-4


def test_solutions_and_their_slopes_are_those_of_new_meshes(parametric, script):
    ours, theirs = [], []
    for radius in 0.12, 0.28:
        design = {"radius": radius, "along": 0.25, "length": 2.3}
        ours.append(parametric.evaluate(parametric.solve(design), design)["heat"].item())
        theirs.append(radius / 0.16 * heat_on_new_mesh(script, **design))
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    np.testing.assert_allclose(np.diff(ours), np.diff(theirs), rtol=1e-2)


def test_a_parameter_that_is_no_input_moves_nothing(plate):
    c = fem.Constant(plate.mesh, 1.0)
    problem = heated(plate, {"c": fx.Uniform(c, 1, 2)}, c * plate.parameter("radius"))
    assert problem.signature.motion is None and plate.parameter("radius").value == 0.2
    plate.parameter("spare").value = 3
    with pytest.raises(fx.InputError, match="'spare' was set to 3, but the mesh has 1"):
        heated(plate, {"c": fx.Uniform(c, 1, 2)}, c * plate.parameter("spare"))
    s = heat(plate, c)
    with pytest.raises(fx.InputError, match="'spare' was set to 3"):
        outputs = {"nominal": s.u / plate.parameter("spare")}
        fx.Problem(s.F, s.u, s.bcs, {"c": fx.Uniform(c, 1, 2)}, outputs=outputs)


@pytest.mark.parametrize("kind", ["parametric", "free_form"])
def test_outputs_are_differentiable_in_the_shape(kind, request):
    problem = request.getfixturevalue(kind)
    inputs = problem.sample(2, seed=0, dtype=torch.float64)
    solution = problem.solve(inputs)

    def outputs(*values):
        return (*problem.evaluate(solution, dict(zip(inputs, values, strict=True))).values(),)

    values = [x.clone().requires_grad_() for x in inputs.values()]
    assert torch.autograd.gradcheck(outputs, values, fast_mode=True)


@pytest.mark.parametrize("kind", ["parametric", "free_form"])
def test_some_rows_of_the_motion_read_only_their_own_dofs(kind, request):
    problem = request.getfixturevalue(kind)
    signature, inputs = problem.signature, problem.sample(3, seed=0, dtype=torch.float64)
    rows = np.random.default_rng(0).random(signature.mesh.points.size) < 0.1
    masks = {n: mask_of(signature.support[n], x.shape[1]) for n, x in inputs.items()}
    small = on_columns(on_rows(signature.motion, rows), masks)
    picked = {name: values[:, masks[name]] for name, values in inputs.items()}
    torch.testing.assert_close(small(picked), signature.motion(inputs)[:, rows])
    assert "AdaptedTerm" not in repr(small)  # That would compute all rows.


def test_a_boundary_moves_along_its_normal_and_the_others_stay(free_form, plate):
    design, before, after = moved_nodes(free_form)
    dofs = plate.boundary_motion("hole").function_space.tabulate_dof_coordinates()[:, :2]
    for node in np.flatnonzero(np.isclose(distance(before), 0.2)):
        inward = design["outline"][:, [distance(dofs, *before[node]).argmin()]]
        np.testing.assert_allclose(after[:, node], before[node] * (1 - inward / 0.2), atol=1e-4)
    outer = np.isclose(np.abs(before), [1, 0.5]).any(axis=1)
    assert np.abs(after - before)[:, outer].max() < 1e-12


def test_a_uniform_motion_of_a_hole_is_another_radius(free_form, script):
    ours = free_form.evaluate(free_form.solve({"outline": -0.05}), {"outline": -0.05})["heat"]
    assert ours.item() == pytest.approx(heat_on_new_mesh(script, radius=0.25), rel=1e-3)


def test_the_ends_of_a_moving_side_slide_along_its_neighbours(plate):
    top = fx.BoundedField(plate.boundary_motion("top"), 0.5, -0.1, 0.1)
    _, before, after = moved_nodes(projection(plate, {"top": top}))
    sides, moved = np.isclose(np.abs(before[:, 0]), 1), after - before
    assert np.abs(moved[:, sides, 0]).max() < 1e-12
    assert (moved[:, sides & np.isclose(before[:, 1], 0.5), 1].std(axis=0) > 0.02).all()
    assert np.abs(moved[:, np.isclose(distance(before), 0.2)]).max() < 1e-12


@pytest.mark.parametrize("kind", ["dirichlet", "neumann"])
def test_a_wall_slides_only_if_it_carries_no_profile(plate, kind):
    s = heat(plate)
    profile = fem.Function(s.V)
    profile.interpolate(lambda x: 1 - x[0] ** 2)
    if kind == "dirichlet":
        s.bcs += [
            fem.dirichletbc(profile, fem.locate_dofs_topological(s.V, 1, plate.facets("top")))
        ]
    else:
        s.F -= profile * ufl.TestFunction(s.V) * plate.ds("top")
    problem = fx.Problem(s.F, s.u, s.bcs, uniform(plate, {"along": (-0.2, 0.2)}))
    _, before, after = moved_nodes(problem)
    top, bottom = (np.abs(after - before)[:, np.isclose(before[:, 1], y)] for y in (0.5, -0.5))
    assert top.max() < 1e-12 and bottom.max() > 0.02


PREDICT = """
import sys
sys.modules.update(gmsh=None, dolfinx=None, ufl=None)
import fxpils as fx
print(fx.load(sys.argv[1])({"radius": 0.25, "outline": 0.01}, only=["rim"])["rim"].item())
"""


@pytest.mark.filterwarnings("ignore:.*barely beats")
def test_shapes_are_stored_and_predicted_without_gmsh(plate, tmp_path):
    outline = fx.BoundedField(plate.boundary_motion("hole"), 0.2, -0.02, 0.02)
    problem = heated(plate, uniform(plate, {"radius": (0.15, 0.3)}) | {"outline": outline})
    problem.save(tmp_path / "problem.h5", test_samples=1)
    saved, inputs = fx.load_problem(tmp_path / "problem.h5"), problem.sample(2, seed=0)
    assert torch.equal(saved.signature.motion(inputs), problem.signature.motion(inputs))
    operator = fx.train(saved, steps=2, out=tmp_path / "run", quiet=True)
    printed = subprocess.check_output([sys.executable, "-c", PREDICT, tmp_path / "run"], text=True)
    expected = operator({"radius": 0.25, "outline": 0.01})["rim"].item()
    assert float(printed) == pytest.approx(expected, rel=1e-4)


def test_an_operator_is_moved_only_to_a_mesh_that_moves_alike(parametric, free_form, plate):
    def shaped(ranges):
        source = plate.parameter("radius") / plate.parameter("size")
        return heated(plate, uniform(plate, ranges), source)

    operator = untrained(parametric)
    operator.on(parametric)
    with pytest.raises(fx.RangeError, match=r"moves in another way.*fx\.train"):
        operator.on(shaped(RANGES | {"radius": (0.18, 0.22), "along": (0, 0.05)}))
    operator = untrained(free_form)
    operator.on(free_form)
    top = fx.BoundedField(plate.boundary_motion("top"), 0.2, -0.05, 0.05)
    with pytest.raises(fx.RangeError, match="moves in another way"):
        operator.on(heated(plate, {"outline": top}))


@pytest.mark.filterwarnings("ignore:.*barely beats")
def test_a_given_shape_that_folds_cells_is_refused(square):
    """The step has only values that training had, and is no rougher than its samples."""
    s = square()
    x = s.V.tabulate_dof_coordinates()[:, 0]
    rows = np.linspace(-0.2, 0.2, 9)[:, None] + 0.1 * np.cos(12 * x)
    inputs, outputs = {"f": fx.Empirical(s.f, rows)}, {"side": s.u.dx(0) * ufl.ds}
    options = {"displacement": ufl.as_vector([s.f, 0]) * 0.7, "outputs": outputs}
    problem = fx.Problem((s.laplace - s.v) * dx, s.u, [s.wall], inputs, **options)
    operator = fx.train(problem, steps=1, test_samples=1, quiet=True)
    usual = {"f": torch.from_numpy(rows[4:5])}
    torch.func.jvp(operator, (usual,), (usual,))  # The first call sets the check up.
    folding = {"f": np.stack([rows[0], np.where(x < 0.4, 0.15, -0.15)])}
    for only in None, ["side"]:
        with pytest.raises(fx.RangeError, match="sample 1 fold cells"):
            operator(folding, only=only)
    for call in (
        lambda: problem.solve(folding),
        lambda: problem.trajectory(folding, 1),
        lambda: problem.estimate_error({"u": 0}, folding),
    ):
        with pytest.raises(fx.InputError, match="sample 1 fold cells"):
            call()


def advice(make, cause):
    with pytest.raises(fx.InputError, match=cause) as refusal:
        make()
    return str(refusal.value).partition("What would work is")[2]


def advised_range(make, cause):
    return [*map(float, re.search(r"from (\S+) to (\S+)\.(?: |$)", advice(make, cause)).groups())]


def test_a_range_that_changes_the_topology_is_refused_with_one_that_works(plate):
    def make(low=-0.9, high=0.1):
        return projection(plate, uniform(plate, {"along": (low, high), "length": (2, 2.1)}))

    low, high = advised_range(make, "along = -0.9.*topology changes")
    assert -0.8 < low < -0.5 and high == 0.1
    moved_nodes(make(low, high))


def test_a_displacement_that_folds_cells_is_refused_with_a_range_that_works(square):
    s = square()

    def make(low=-2, high=1):
        stretch = ufl.as_vector([s.c * ufl.SpatialCoordinate(s.mesh)[0], 0])
        return projection(s, {"c": fx.Uniform(s.c, low, high)}, displacement=stretch)

    low, high = advised_range(make, r"c = -[\d.]+, cells fold")
    assert -1 < low < -0.7 and high == 1
    moved_nodes(make(low, high))


def test_a_field_that_folds_cells_is_refused_with_a_spread_that_works(plate):
    def make(reach=0.4):
        field = fx.BoundedField(plate.boundary_motion("hole"), 0.2, -reach, reach)
        return projection(plate, {"outline": field})

    factor = float(re.search(r"outline with (\S+) times", advice(make, "cells fold"))[1])
    assert 0.1 < factor < 0.5
    moved_nodes(make(0.4 * factor))


def test_boundaries_that_cross_are_refused(square):
    """A strip is rolled up by more than a full turn, which folds no cell."""
    s = square(cells=24, size=(1, 0.02))
    x = ufl.SpatialCoordinate(s.mesh)
    rolled = (1 / s.c + x[1]) * ufl.as_vector([ufl.sin(s.c * x[0]), ufl.cos(s.c * x[0])]) - x
    inputs = {"c": fx.Uniform(s.c, 1, 8)}
    _, high = advised_range(lambda: projection(s, inputs, displacement=rolled), "boundaries cross")
    assert 5 < high < 2 * np.pi


@pytest.mark.parametrize(
    ("condition", "kept", "broken", "message"),
    [
        (
            lambda V, top: fx.periodic(V, 0),
            lambda x: [x[0] + x[1], 0],
            lambda x: [x[0] * x[1], 0],
            "two sides",
        ),
        (fx.slip, lambda x: [x[0] ** 2, x[1]], lambda x: [0, x[0] * x[1]], "inputs turn"),
    ],
)
def test_a_motion_must_keep_periodic_and_slip_conditions(square, condition, kept, broken, message):
    s = square(cells=3)
    V = fem.functionspace(s.mesh, ("Lagrange", 1, (2,)))
    u, x = fem.Function(V), ufl.SpatialCoordinate(s.mesh)
    bcs = [condition(V, locate_entities_boundary(s.mesh, 1, lambda x: np.isclose(x[1], 1)))]
    arguments = inner(u - x, ufl.TestFunction(V)) * dx, u, bcs, {"c": fx.Uniform(s.c, 0, 0.2)}
    fx.Problem(*arguments, displacement=s.c * ufl.as_vector(kept(x)))
    with pytest.raises(fx.InputError, match=message):
        fx.Problem(*arguments, displacement=s.c * ufl.as_vector(broken(x)))


def test_what_cannot_change_a_shape_is_refused(plate, square, tmp_path):
    with pytest.raises(fx.InputError, match=r"no parameter 'radios'.*Its parameters are: along"):
        plate.parameter("radios")
    with pytest.raises(fx.InputError, match="'spare' moves no part"):
        projection(plate, uniform(plate, {"spare": (1, 2)}))
    with pytest.raises(fx.InputError, match="another mesh"):
        projection(square(), uniform(plate, {"radius": (0.1, 0.2)}))
    with pytest.raises(fx.InputError, match=r"read from a \.geo file"):
        fx.Domain(square().mesh, {}).parameter("radius")
    seam = SQUARE + "Point(5) = {0.3, 0.5, 0}; Point(6) = {0.7, 0.5, 0}; Line(5) = {5, 6};"
    seam += 'Line{5} In Surface{1}; Physical Curve("seam") = {5}; Physical Surface(1) = {1};'
    with pytest.raises(fx.InputError, match="out_of="):
        fx.read_mesh(written(tmp_path / "seam.geo", seam)).boundary_motion("seam")
