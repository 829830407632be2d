"""Files, pictures and sensors of other elements than Lagrange's, against ``Function.eval``."""

from xml.etree import ElementTree as ET

import h5py
import numpy as np
import pytest
import torch
import ufl
from basix.ufl import (
    blocked_element,
    element,
    enriched_element,
    mixed_element,
    quadrature_element,
    real_element,
)
from dolfinx import fem, mesh
from form_checks import make_mesh
from mpi4py import MPI
from operators import untrained
from ufl import curl, div, dx, exp, grad, inner

import fxpils as fx
from fxpils.cli.commands import run
from fxpils.files.pictures import plot_comparison
from fxpils.files.xdmf import write_xdmf
from fxpils.forms.spaces import layout_of, mesh_nodes

MINI = blocked_element(
    enriched_element([element("P", "triangle", 1), element("Bubble", "triangle", 3)]), (2,)
)
ELEMENTS = [
    ("triangle", ("RT", 2)),
    ("quadrilateral", ("RTCE", 1)),
    ("tetrahedron", ("N1curl", 2)),
    ("triangle", MINI),
    ("triangle", ("CR", 1)),
    ("triangle", ("Regge", 1)),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def square(n=4):
    return mesh.create_unit_square(MPI.COMM_SELF, n, n)


def random_function(domain, kind, dtype=float):
    u = fem.Function(fem.functionspace(domain, kind), dtype=dtype)
    numbers = u.x.array.view(float)
    numbers[:] = np.random.default_rng(0).uniform(-1, 1, numbers.size)
    return u


def described(u, domain):
    layout = layout_of("u", u, domain)
    return layout.complexified() if np.iscomplexobj(u.x.array) else layout


def write(domain, **functions):
    fields = {n: (described(u, domain), u.x.array.view(float)[None]) for n, u in functions.items()}
    write_xdmf("a.xdmf", mesh_nodes(domain), fields)


def draw(domain, **functions):
    layouts = {name: described(u, domain) for name, u in functions.items()}
    exact = {name: u.x.array.view(float) for name, u in functions.items()}
    predicted = {name: 1.02 * values for name, values in exact.items()}
    return plot_comparison("a.png", mesh_nodes(domain), layouts, predicted, exact)


def read(path="a.xdmf"):
    """The first frame of each series, with the points and values that each cell has."""
    grids = {}
    with h5py.File(f"{path}.h5") as file:
        for series in ET.parse(path).getroot()[0]:
            items = [item for item in series[0] if item.tag != "Time"]
            cells, points, *arrays = (file[item[0].text.split(":")[1]][...] for item in items)
            grids[series.get("Name")] = {"points": points[cells]} | {
                item.get("Name"): values[cells] if item.get("Center") == "Node" else values
                for item, values in zip(items[2:], arrays, strict=True)
            }
    return grids


def evaluated(u, points):
    """At the ``(cells or their pieces, points, 3)`` of a file, padded as there."""
    cells = np.arange(len(u.function_space.dofmap.list), dtype=np.int32)
    values = u.eval(points.reshape(-1, 3), cells.repeat(points[..., 0].size // len(cells)))
    padding = [(0, 0), *((0, 3 - size) for size in u.ufl_shape)]
    return np.pad(values.reshape(-1, *u.ufl_shape), padding).reshape(*points.shape[:2], -1)


@pytest.mark.parametrize(("cell", "kind"), ELEMENTS)
def test_files_sensors_and_pictures_hold_the_elements_values(cell, kind):
    domain = make_mesh(cell, 1)
    if cell == "quadrilateral":  # Only on affine cells is a Piola map a polynomial.
        domain = mesh.create_unit_square(MPI.COMM_SELF, 3, 2, mesh.CellType.quadrilateral)
    u = random_function(domain, kind)
    write(domain, u=u)
    grid = read()["mesh"]
    np.testing.assert_allclose(grid["u"], evaluated(u, grid["points"]), atol=1e-10)

    corners = domain.geometry.x[domain.geometry.dofmaps[0]]
    inside = 0.7 * corners.mean(axis=1) + 0.3 * corners[:, 0]
    measured = fx.sensors(u, inside[:, : domain.geometry.dim])(torch.tensor(u.x.array)[None])
    exact = u.eval(inside, np.arange(len(inside), dtype=np.int32))
    np.testing.assert_allclose(measured[0], exact.ravel(), atol=1e-10)
    if kind == ("RTCE", 1):
        assert draw(domain, u=u).axes[2].get_title() == "Error (2 % in L²)"


def test_sensors_of_a_mixed_space_go_point_after_point():
    kinds = [element("RT", "triangle", 1), element("P", "triangle", 1, shape=(2,))]
    w, points = random_function(square(1), mixed_element(kinds)), [[0.7, 0.2, 0], [0.1, 0.6, 0]]
    cells = np.arange(2, dtype=np.int32)
    exact = np.hstack([w.sub(i).collapse().eval(points, cells) for i in range(2)])
    measured = fx.sensors(w, np.array(points)[:, :2])(torch.tensor(w.x.array)[None])
    np.testing.assert_allclose(measured[0], exact.ravel())


def test_quadrature_and_real_elements_are_cell_data():
    domain = make_mesh("triangle", 2)
    q = random_function(domain, quadrature_element("triangle", degree=4))
    r = random_function(domain, real_element("triangle", (2,)))
    write(domain, q=q, r=r)
    test = ufl.TestFunction(fem.functionspace(domain, ("DG", 0)))
    total, area = (fem.assemble_vector(fem.form(f * test * dx(degree=4))).array for f in (q, 1))
    grid = read()["mesh"]
    np.testing.assert_allclose(grid["q"][:, 0], total / area)
    np.testing.assert_allclose(grid["r"], np.tile([*r.x.array, 0], (len(area), 1)))
    assert [text.get_text() for text in draw(domain, q=q, r=r).texts] == ["q"]
    centre = mesh.compute_midpoints(domain, 2, np.zeros(1, np.int32))[:, :2]
    np.testing.assert_allclose(fx.sensors(r, centre)(torch.tensor(r.x.array)[None])[0], r.x.array)


@pytest.mark.parametrize(("gdim", "tdim"), [(2, 2), (2, 1), (3, 1)])
def test_a_submesh_has_its_own_grid_and_row(gdim, tdim):
    domain = square(2) if gdim == 2 else mesh.create_unit_cube(MPI.COMM_SELF, 2, 2, 2)
    inside = mesh.locate_entities(domain, tdim, lambda x: x[0] < (0.6 if tdim == gdim else 0.1))
    part = mesh.create_submesh(domain, tdim, inside)[0]
    u, m, n = (random_function(home, ("P", 1)) for home in (domain, part, part))
    write(domain, m=m, u=u, n=n)
    grids = read()
    assert [list(grid) for grid in grids.values()] == [["points", "m", "n"], ["points", "u"]]
    for grid, name, f in (grids["submesh 0"], "m", m), (grids["mesh"], "u", u):
        np.testing.assert_allclose(grid[name], evaluated(f, grid["points"]), atol=1e-12)
    centres = grids["submesh 0"]["points"].mean(axis=1, keepdims=True)
    measured = fx.sensors(m, centres[:, 0, :gdim])(torch.tensor(m.x.array)[None])
    np.testing.assert_allclose(measured[0], evaluated(m, centres).ravel(), atol=1e-12)

    ghost, field = (image.get_array() for image in draw(domain, m=m).axes[0].images)
    _, columns = np.nonzero(field[..., 3])
    assert 0.015 < len(columns) / ghost.count() < 0.6
    assert columns.mean() < 0.4 * field.shape[1]


def test_a_field_on_the_ends_of_an_interval():
    domain = mesh.create_unit_interval(MPI.COMM_SELF, 3)
    ends = mesh.locate_entities_boundary(domain, 0, lambda x: x[0] > -1)
    m = fem.Function(fem.functionspace(mesh.create_submesh(domain, 0, ends)[0], ("DG", 0)))
    m.x.array[:] = 2 + m.function_space.tabulate_dof_coordinates()[:, 0]
    write(domain, m=m)
    grid = read()["submesh 0"]
    np.testing.assert_allclose(grid["m"], 2 + grid["points"][..., 0])
    assert sorted(draw(domain, m=m).axes[1].lines[0].get_xydata().tolist()) == [[0, 2], [1, 3]]


def test_complex_fields_and_their_sensors():
    domain = square(2)
    u, s = (random_function(domain, k, complex) for k in (("N1curl", 1), ("P", 1)))
    write(domain, u=u, s=s)
    grid = read()["mesh"]
    for name, f in ("u", u), ("s", s):
        written = grid[f"real_{name}"] + 1j * grid[f"imag_{name}"]
        np.testing.assert_allclose(written, evaluated(f, grid["points"]), atol=1e-12)
    centres = grid["points"].mean(axis=1, keepdims=True)
    measure, dofs = fx.sensors(u, centres[:, 0, :2]), torch.tensor(u.x.array)[None]
    np.testing.assert_allclose(measure(dofs)[0], evaluated(u, centres)[..., :2].ravel())
    assert torch.autograd.gradcheck(measure, dofs.requires_grad_())

    line = mesh.create_unit_interval(MPI.COMM_SELF, 1)
    wave = random_function(line, ("P", 1), complex)
    wave.x.array[:] = -3 + 4j
    panels = draw(line, u=wave).axes
    assert panels[0].get_ylabel() == "Re u"
    assert [axes.lines[0].get_ydata()[0] for axes in panels] == pytest.approx([-3.06, -3, 0.1])


def unknown(domain, kind, name="u", dtype=float):
    space = fem.functionspace(domain, kind)
    return fem.Function(space, name=name, dtype=dtype), ufl.TestFunction(space)


def walls(domain):
    domain.topology.create_connectivity(1, 2)
    return mesh.exterior_facet_indices(domain.topology)


def held(space):
    dofs = fem.locate_dofs_topological(space, 1, walls(space.mesh))
    return [fem.dirichletbc(fem.Function(space), dofs)]


def darcy(n=4):
    domain = square(n)
    kinds = [element("RT", "triangle", 1), element("DG", "triangle", 0)]
    (w, z), (k, _) = unknown(domain, mixed_element(kinds), "w"), unknown(domain, ("P", 1))
    (u, p), (v, q) = ufl.split(w), ufl.split(z)
    F = (exp(-k) * inner(u, v) - p * div(v) - (div(u) - 1) * q) * dx
    return fx.Problem(F, w, inputs={"k": fx.GaussianField(k, 0.5)})


def maxwell(n=4):
    (u, v), (k, _) = unknown(domain := square(n), ("N1curl", 1)), unknown(domain, ("P", 1))
    f = fem.Function(u.function_space)
    F = (exp(k) * curl(u) * curl(v) + inner(u - f, v)) * dx
    inputs = {"f": fx.GaussianField(f, 0.5), "k": fx.GaussianField(k, 0.5)}
    return fx.Problem(F, u, held(u.function_space), inputs)


def stokes(n=4):
    (u, v), (p, q) = unknown(domain := square(n), MINI), unknown(domain, ("P", 1), "p")
    f, _ = unknown(domain, ("P", 1, (2,)))
    F = [(inner(grad(u), grad(v)) - p * div(v) - inner(f, v)) * dx, -div(u) * q * dx]
    return fx.Problem(F, [u, p], held(u.function_space), {"f": fx.GaussianField(f, 0.5)})


def nonconforming(n=4):
    u, v = unknown(square(n), ("CR", 1))
    f = fem.Function(u.function_space)
    F = (inner(grad(u), grad(v)) - f * v) * dx
    return fx.Problem(F, u, held(u.function_space), {"f": fx.GaussianField(f, 0.5)})


def internal_variable(n=4):
    u, v = unknown(domain := square(n), ("P", 1))
    h, g = unknown(domain, quadrature_element("triangle", degree=2), "h")
    f = fem.Function(h.function_space)
    F = [(inner(grad(u), grad(v)) + h * v) * dx, (h - u + f) * g * dx]
    return fx.Problem(F, [u, h], held(u.function_space), {"f": fx.GaussianField(f, 0.5)})


def zero_mean(n=4):
    u, v = unknown(domain := square(n), ("P", 1))
    (c, d), f = unknown(domain, real_element("triangle", ()), "c"), fem.Function(u.function_space)
    F = [(inner(grad(u), grad(v)) + (c - f) * v) * dx, u * d * dx]
    return fx.Problem(F, [u, c], inputs={"f": fx.GaussianField(f, 0.5)})


def multiplier(n=4):
    u, v = unknown(domain := square(n), ("P", 1))
    edge, to_parent, *_ = mesh.create_submesh(domain, 1, walls(domain))
    (m, mu), ds = unknown(edge, ("P", 1), "m"), ufl.ds(domain)
    g = fem.Function(m.function_space)
    F = [(inner(grad(u), grad(v)) + u * v) * dx + m * v * ds, (u - g) * mu * ds]
    return fx.Problem(F, [u, m], inputs={"g": fx.GaussianField(g, 0.5)}, entity_maps=[to_parent])


def subdomain(n=4):
    u, v = unknown(domain := square(n), ("P", 1))
    cells = mesh.locate_entities(domain, 2, lambda x: x[0] < 0.501)
    half, to_parent, *_ = mesh.create_submesh(domain, 2, cells)
    (s, t), f = unknown(half, ("P", 1), "s"), fem.Function(u.function_space)
    inside = ufl.Measure("dx", domain, subdomain_data=mesh.meshtags(domain, 2, cells, 1))(1)
    F = [
        (inner(grad(u), grad(v)) - f * v) * dx + (u - s) * v * inside,
        (inner(grad(s), grad(t)) + (s - u) * t) * inside,
    ]
    inputs = {"f": fx.GaussianField(f, 0.5)}
    return fx.Problem(F, [u, s], held(u.function_space), inputs, entity_maps=[to_parent])


def waves(n=4):
    """A time step in a complex Nédélec space, with a complex load and damping."""
    u, v = unknown(domain := square(n), ("N1curl", 1), dtype=complex)
    f, _ = unknown(domain, ("P", 1, (2,)), dtype=complex)
    old, z = fem.Function(u.function_space, dtype=complex), fem.Constant(domain, 1j)
    F = (inner(curl(u), curl(v)) + inner((2 + z) * u - old - f, v)) * dx
    inputs = {
        name: fx.Complex(fx.GaussianField(g, 0.5), fx.GaussianField(g, 0.5))
        for name, g in {"old": old, "f": f}.items()
    }
    inputs["z"] = fx.Complex(fx.Uniform(z, 0, 1), fx.Uniform(z, 0, 1))
    return fx.Problem(F, u, inputs=inputs, feedback={"old": "u"}, horizon=2)


def test_complex_arrays_go_in_and_out():
    problem = waves()
    operator, inputs = untrained(problem), problem.sample(2, seed=0, dtype=torch.float64)
    operator.save("operator.h5")
    points = problem.signature.inputs["f"].parts[0].nodes.points[::-1]
    load, damping = inputs["f"].view(2, -1, 2).flip(1), np.array([0.5j, 0.2, 0.4 + 0.3j])
    np.savez("in.npz", old=inputs["old"], f=load, f_points=points, z=damping)
    for name in "out.h5", "a.xdmf":
        run(["predict", ".", "in.npz", name, "--steps", "3"])
    expected = operator.rollout({n: inputs[n] for n in ("old", "f")}, 3, {"z": damping})["u"]
    u, grid = fem.Function(problem.unknowns["u"].function_space, dtype=complex), read()["mesh"]
    u.x.array[:] = expected[1, 0]
    written = grid["real_u (1)"] + 1j * grid["imag_u (1)"]
    np.testing.assert_allclose(written, evaluated(u, grid["points"]), atol=1e-12)
    with h5py.File("out.h5") as file:
        np.testing.assert_allclose(file["u"], expected, atol=1e-12)
        points = np.pad(file["u_values_points"], [(0, 0), (0, 1)])[:, None]
        np.testing.assert_allclose(file["u_values"][1, 0], evaluated(u, points)[:, 0, :2])


@pytest.mark.parametrize(
    "make", [darcy, stokes, nonconforming, internal_variable, zero_mean, multiplier, subdomain]
)
def test_a_saved_operator_predicts_to_xdmf(make):
    problem = make()
    operator, inputs = untrained(problem), problem.sample(1, seed=0, dtype=torch.float64)
    operator.save("operator.h5")
    np.savez("in.npz", **inputs)
    run(["predict", ".", "in.npz", "a.xdmf"])
    grids = {name: grid for grid in read().values() for name in grid}
    for name, dofs in operator(inputs).items():
        u = fem.Function(problem.unknowns[name].function_space)
        u.x.array[:] = dofs[0]
        if (kind := u.ufl_element()).is_mixed:
            name, u = f"{name}[0]", u.sub(0).collapse()
        written = grids[name][name]
        if kind.is_real or kind.is_quadrature:  # The cells and the weights are all equal.
            assert written.mean() == pytest.approx(u.x.array.mean())
        else:
            np.testing.assert_allclose(written, evaluated(u, grids[name]["points"]), atol=1e-10)


@pytest.mark.filterwarnings("ignore:.*Training failed")
def test_a_saved_problem_trains_to_a_full_folder(tmp_path):
    multiplier().save("problem.h5", test_samples=1)
    fx.train(fx.load_problem("problem.h5"), steps=2, test_samples=1, out="run", quiet=True)
    assert (tmp_path / "run/prediction.png").exists() and read("run/prediction.xdmf")
    finer = multiplier(6)
    solution = fx.load("run").on(finer)(finer.sample(1, seed=0))
    assert finer.signature.stack(solution).shape == (1, finer.signature.size)


def test_predictions_come_with_values_at_points(capsys):
    problem = maxwell()
    operator, inputs = untrained(problem), problem.sample(2, seed=0, dtype=torch.float64)
    operator.save("operator.h5")
    np.savez("in.npz", **inputs)
    run(["predict", ".", "in.npz", "out.npz"])
    out, u = np.load("out.npz"), fem.Function(problem.unknowns["u"].function_space)
    assert list(out) == ["u", "u_values", "u_values_points"]
    u.x.array[:] = operator(inputs)["u"][1]
    np.testing.assert_allclose(out["u"][1], u.x.array, atol=1e-12)
    points = np.pad(out["u_values_points"], [(0, 0), (0, 1)])[:, None]
    np.testing.assert_allclose(out["u_values"][1], evaluated(u, points)[:, 0, :2], atol=1e-12)
    for name in "f_points", "points":
        np.savez("in.npz", **inputs, **{name: points[:, 0]})
        with pytest.raises(SystemExit):
            run(["predict", ".", "in.npz", "other.npz"])
        assert f"the coordinates in '{name}' do not identify them" in capsys.readouterr().err


def test_the_loss_sees_a_field_that_only_its_multiplier_holds():
    problem = zero_mean(8)
    inputs, loss = problem.sample(4, seed=0, dtype=torch.float64), fx.PreconditionedLoss(problem)
    exact = problem.solve(inputs)
    without_u, without_c = (loss(exact | {name: 0 * exact[name]}, inputs) for name in "uc")
    assert without_u > 1e-3 * without_c
