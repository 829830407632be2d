import subprocess
import sys
from dataclasses import replace

import basix.ufl
import h5py
import matplotlib.image
import meshio
import numpy as np
import pytest
import scipy.sparse as sp
import ufl
from dolfinx import fem, mesh
from dolfinx.cpp.io import perm_vtk
from mpi4py import MPI

from fxpils import InputError, plot_curves
from fxpils.core.cells import Nodes
from fxpils.core.spaces import Layout, Part
from fxpils.files.pictures import plot_comparison
from fxpils.files.raster import Raster
from fxpils.files.subdivision import Refinement
from fxpils.files.xdmf import write_xdmf
from fxpils.forms.spaces import layout_of, mesh_nodes

CELLS = ["interval", "triangle", "quadrilateral", "tetrahedron", "hexahedron"]


def unit_mesh(cell, n=2):
    if cell == "interval":
        return mesh.create_unit_interval(MPI.COMM_SELF, n)
    if cell in CELLS[1:3]:
        return mesh.create_unit_square(MPI.COMM_SELF, n, n, mesh.CellType[cell])
    return mesh.create_unit_cube(MPI.COMM_SELF, n, n, n, mesh.CellType[cell])


def annulus():
    """Curved triangles between the radii 0.5 and 1."""
    element = basix.ufl.element("P", "triangle", 2, shape=(2,))
    square = fem.functionspace(unit_mesh("triangle", 8), ("P", 2))
    r, turn, _ = square.tabulate_dof_coordinates().T
    x = (1 + r[:, None]) / 2 * np.stack([np.cos(2 * np.pi * turn), np.sin(2 * np.pi * turn)], 1)
    return mesh.create_mesh(MPI.COMM_SELF, square.dofmap.list.astype(int), ufl.Mesh(element), x)


def space(domain, element, components=1):
    """A layout, with a stand-in for the mass matrix so that no form is compiled."""
    V = fem.functionspace(domain, element)
    points = V.tabulate_dof_coordinates()[:, : domain.geometry.dim]
    reference = V.ufl_element().basix_element.points
    nodes = Nodes(points, V.dofmap.list, reference, domain.topology.cell_name(), element[1])
    dofs = np.arange(len(points) * components).reshape(-1, components)
    return Layout([Part("u", dofs, nodes, sp.eye_array(len(points)))]), points


def read(path):
    with meshio.xdmf.TimeSeriesReader(path) as reader:
        points, (block,) = reader.read_points_cells()
        return points, block, [reader.read_data(k) for k in range(reader.num_steps)]


@pytest.mark.parametrize("degree", [1, 2, 3, 5])
@pytest.mark.parametrize("cell", CELLS)
def test_polynomials_survive(tmp_path, cell, degree):
    domain = unit_mesh(cell)
    (high, x), (low, y) = space(domain, ("P", degree)), space(domain, ("P", 1))
    fields = {"u": (high, np.outer([1, 2], x.sum(1) ** degree)), "p": (low, y[None, :, 0])}
    write_xdmf(tmp_path / "a.xdmf", mesh_nodes(domain), fields, times=[0.5, 2])
    points, _, frames = read(tmp_path / "a.xdmf")
    assert [time for time, _, _ in frames] == [0.5, 2]
    assert len(points) == {1: 3, 2: 5, 3: 9, 5: 13}[degree] ** x.shape[1]
    np.testing.assert_allclose(frames[1][1]["u"][:, 0], 2 * points.sum(1) ** degree, atol=1e-9)
    np.testing.assert_allclose(frames[1][1]["p"][:, 0], points[:, 0], atol=1e-12)


@pytest.mark.parametrize("degree", [1, 2, 5])
@pytest.mark.parametrize("cell", CELLS)
def test_cells_are_in_vtk_order_and_fill_the_domain(cell, degree):
    domain = unit_mesh(cell)
    grid = Refinement(mesh_nodes(domain), [space(domain, ("P", degree))[0].parts[0].nodes])
    reference = basix.ufl.element("P", cell, min(degree, 2)).basix_element.points
    x = grid.points[grid.cells[:, perm_vtk(mesh.CellType[cell], len(reference))]]
    affine = np.pad(reference, [(0, 0), (0, 1)], constant_values=1)
    maps = np.linalg.pinv(affine) @ x
    np.testing.assert_allclose(affine @ maps, x, atol=1e-12)
    volumes = np.linalg.det(maps[:, :-1]) * basix.cell.volume(basix.CellType[cell])
    assert volumes.sum() == pytest.approx(1)
    assert len(np.unique(x.mean(1).round(9), axis=0)) == len(x)


def test_curved_cells_keep_their_nodes(tmp_path):
    write_xdmf(tmp_path / "a.xdmf", mesh_nodes(annulus()), {})
    points, block, _ = read(tmp_path / "a.xdmf")
    assert block.type == "triangle6"
    assert np.isclose(np.linalg.norm(points, axis=1), 1).sum() == 17


def test_jumps_cell_data_tensors_and_constants(tmp_path):
    domain = unit_mesh("triangle")
    (broken, _), (flat, centres) = space(domain, ("DG", 1)), space(domain, ("DG", 0))
    tensor, x = space(domain, ("P", 3), 4)
    fields = {
        "jump": (broken, centres[:, 0].repeat(3)[None]),
        "cell": (flat, centres[None, :, 0]),
        "stress": (tensor, np.tile([1, 2, 3, 4], (1, len(x)))),
        "six": (space(domain, ("P", 1), 6)[0], np.tile(np.arange(6), (1, 9))),
        "wind": (layout_of("wind", fem.Constant(domain, np.zeros(2))), np.array([[5, 6]])),
    }
    write_xdmf(tmp_path / "a.xdmf", mesh_nodes(domain), fields)
    points, block, [(_, at_points, at_cells)] = read(tmp_path / "a.xdmf")
    assert np.allclose(at_points["jump"][block.data, 0], at_cells["cell"][0])
    parents = points[block.data, 0].reshape(len(centres), -1).mean(1)
    assert np.allclose(at_cells["cell"][0][:, 0], parents.repeat(4))
    assert np.allclose(at_points["stress"], [1, 2, 0, 3, 4, 0, 0, 0, 0])
    assert all(np.allclose(at_points[f"six_{i}"], i) for i in range(6))
    assert np.allclose(at_cells["wind"][0], [5, 6, 0])


def linear_tensor(domain, shape, symmetry=None):
    """Entry ``i`` of the flattened tensor, as UFL sees it, is ``factors[i] * (1 + x)``."""
    element = basix.ufl.element("P", domain.basix_cell(), 1, shape=shape, symmetry=symmetry)
    field = fem.Function(fem.functionspace(domain, element))
    x = field.function_space.tabulate_dof_coordinates()[:, 0]
    field.x.array[:] = np.outer(1 + x, 1 + np.arange(element.block_size)).ravel()
    flat = ufl.as_vector([field[index] for index in np.ndindex(shape)])
    ratio = flat / (1 + ufl.SpatialCoordinate(domain)[0])
    point = np.zeros((1, domain.topology.dim))
    return field, fem.Expression(ratio, point).eval(domain, np.array([0])).reshape(shape)


@pytest.mark.parametrize(
    ("cell", "shape", "symmetry"),
    [
        ("triangle", (2, 2), True),
        ("triangle", (3, 3), True),
        ("triangle", (2, 2), None),
        ("triangle", (3,), None),
        ("tetrahedron", (2, 2), None),
        ("tetrahedron", (2, 3), None),
    ],
)
def test_vectors_and_tensors_are_padded(tmp_path, cell, shape, symmetry):
    domain = unit_mesh(cell, 1)
    field, factors = linear_tensor(domain, shape, symmetry)
    fields = {"s": (layout_of("s", field), field.x.array[None])}
    write_xdmf(tmp_path / "a.xdmf", mesh_nodes(domain), fields)
    points, _, [(_, at_points, _)] = read(tmp_path / "a.xdmf")
    padded = np.pad(factors, [(0, 3 - size) for size in shape])
    np.testing.assert_allclose(at_points["s"], np.outer(1 + points[:, 0], padded), atol=1e-12)
    kind = ["Vector", "Tensor"][len(shape) - 1]
    assert f'AttributeType="{kind}"' in (tmp_path / "a.xdmf").read_text()


@pytest.mark.parametrize("shape", [(4,), (9,), (2, 2, 2)])
def test_what_is_no_vector_or_matrix_in_space_becomes_scalars(tmp_path, shape):
    domain, values = unit_mesh("triangle"), np.arange(np.prod(shape), dtype=float)
    layout = layout_of("c", fem.Constant(domain, values.reshape(shape)))
    write_xdmf(tmp_path / "a.xdmf", mesh_nodes(domain), {"c": (layout, values[None])})
    _, _, [(_, _, at_cells)] = read(tmp_path / "a.xdmf")
    assert [at_cells[f"c_{i}"][0][0, 0] for i in range(values.size)] == values.tolist()


def test_a_picture_shows_the_frobenius_norm_of_a_symmetric_tensor(tmp_path):
    domain = unit_mesh("interval", 1)
    field, factors = linear_tensor(domain, (2, 2), symmetry=True)
    layouts, sample = {"s": layout_of("s", field)}, {"s": field.x.array}
    figure = plot_comparison(tmp_path / "a.png", mesh_nodes(domain), layouts, sample, sample)
    x, y = figure.axes[0].lines[0].get_data()
    np.testing.assert_allclose(y, np.linalg.norm(factors) * (1 + x))


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1e6, 0), (1e-6, 1e5), (40, 1e5)])
@pytest.mark.parametrize("cell", ["triangle", "tetrahedron"])
def test_output_follows_the_size_and_place_of_the_mesh(tmp_path, cell, scale, shift):
    domain = unit_mesh(cell)
    layout, x = space(domain, ("P", 3))
    values, unit = np.sin(3 * x.sum(1)), mesh_nodes(domain)
    moved = replace(unit, points=scale * (unit.points + shift))
    grids, images = [], []
    for nodes in unit, moved:
        write_xdmf(tmp_path / "a.xdmf", nodes, {"u": (layout, values[None])})
        grids.append(read(tmp_path / "a.xdmf"))
        plot_comparison(
            tmp_path / "a.png", nodes, {"u": layout}, {"u": 0.9 * values}, {"u": values}
        )
        images.append(matplotlib.image.imread(tmp_path / "a.png"))
    (points, block, _), (moved_points, moved_block, _) = grids
    gdim = x.shape[1]
    np.testing.assert_allclose(moved_points[:, :gdim] / scale - shift, points[:, :gdim], atol=1e-10)
    assert np.array_equal(moved_block.data, block.data)
    assert (abs(images[0] - images[1]).max(axis=2) > 0.05).mean() < 1e-3


def test_mixed_spaces_and_names_that_look_like_markup(tmp_path):
    domain, name = unit_mesh("triangle"), '../<a b="$">&θ:'
    vector = basix.ufl.element("P", "triangle", 1, shape=(2,))
    element = basix.ufl.mixed_element([vector, basix.ufl.element("DG", "triangle", 0)])
    w = fem.Function(fem.functionspace(domain, element))
    w.sub(0).interpolate(lambda x: x[:2])
    w.sub(1).interpolate(lambda x: 0 * x[0] + 7)
    write_xdmf(tmp_path / "a.xdmf", mesh_nodes(domain), {name: (layout_of("w", w), [w.x.array])})
    points, _, [(_, at_points, at_cells)] = read(tmp_path / "a.xdmf")
    assert np.allclose(at_points[name + "[0]"], points)
    assert np.allclose(at_cells[name + "[1]"], 7)


def test_other_files_and_earlier_results_are_safe(tmp_path, monkeypatch):
    domain = unit_mesh("triangle")
    nodes, fields = mesh_nodes(domain), {"u": (space(domain, ("P", 1))[0], np.ones((1, 9)))}
    for name in "a.h5", "b.xdmf.h5":
        with h5py.File(tmp_path / name, "w") as file:
            file["precious"] = 1
    others = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for _ in range(2):
        write_xdmf(tmp_path / "a.xdmf", nodes, fields)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()} | others
    for name, message in ("b.xdmf", "other data"), ("a.h5", "End it"), ("a:b.xdmf", "colons"):
        with pytest.raises(InputError, match=message):
            write_xdmf(tmp_path / name, nodes, fields)
    monkeypatch.setattr("fxpils.files.xdmf._attribute", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write_xdmf(tmp_path / "a.xdmf", nodes, fields)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("shapes", "times", "message"),
    [
        ({"u": (9,)}, None, r"\(frames, 9\)"),
        ({"u": (2, 9), "v": (3, 9)}, None, "same number"),
        ({"u": (2, 9)}, [1, 1], "increasing"),
        ({"u\0": (1, 9)}, None, "unprintable"),
    ],
)
def test_xdmf_refusals(tmp_path, shapes, times, message):
    domain = unit_mesh("triangle")
    fields = {name: (space(domain, ("P", 1))[0], np.ones(shape)) for name, shape in shapes.items()}
    with pytest.raises(InputError, match=message):
        write_xdmf(tmp_path / "a.xdmf", mesh_nodes(domain), fields, times)


@pytest.mark.parametrize("cell", CELLS)
def test_basis_matches_basix(cell):
    nodes = space(unit_mesh(cell), ("P", 4))[0].parts[0].nodes
    x = np.random.default_rng(0).random((5, nodes.reference.shape[1])) / 3
    expected = basix.ufl.element("P", cell, 4).basix_element.tabulate(0, x)[0, :, :, 0]
    np.testing.assert_allclose(nodes.basis(x), expected, atol=1e-10)


def test_pixels_show_the_true_domain():
    nodes = mesh_nodes(annulus())
    image = Raster(nodes, 200).image(nodes, nodes.points)
    y, x = (np.indices((202, 202)) - 100.5) / 100
    radius = np.hypot(x, y)
    inside, outside = abs(radius - 0.75) < 0.24, abs(radius - 0.75) > 0.26
    np.testing.assert_allclose(image[inside], np.stack([x, y], 2)[inside], atol=1e-9)
    assert np.isnan(image[outside]).all()


@pytest.mark.parametrize("cell", CELLS[3:])
def test_pixels_show_the_near_faces_of_a_cube(cell):
    nodes = mesh_nodes(unit_mesh(cell))
    image = Raster(nodes, 100).image(nodes, nodes.points)
    on_face = np.isclose(image[~np.isnan(image[..., 0])], [1, 0, 1])
    assert on_face.any(1).all()
    assert on_face.sum(0).min() > 1000


@pytest.mark.parametrize("cell", ["interval", "quadrilateral", "tetrahedron"])
def test_comparison(tmp_path, cell):
    domain, name = unit_mesh(cell), r"$\nonsense$"
    layout, x = space(domain, ("P", 2))
    samples = {name: 1.02 * x[:, 0]}, {name: x[:, 0]}
    figure = plot_comparison(tmp_path / "a.png", mesh_nodes(domain), {name: layout}, *samples)
    assert figure.axes[2].get_title() == "Error (2 % in L²)"
    assert matplotlib.image.imread(tmp_path / "a.png").std() > 0.02
    with pytest.raises(InputError, match="shape"):
        plot_comparison(tmp_path / "a.png", mesh_nodes(domain), {name: layout}, samples[0], {})


def test_a_thin_domain_with_a_diverged_prediction_of_zero(tmp_path):
    domain = unit_mesh("triangle")
    domain.geometry.x[:] = 1e3 + domain.geometry.x * [1, 1e-3, 0]
    layouts = {"u": space(domain, ("P", 1))[0]}
    samples = {"u": np.full(9, np.inf)}, {"u": np.zeros(9)}
    figure = plot_comparison(tmp_path / "a.png", mesh_nodes(domain), layouts, *samples)
    assert figure.texts[-1].get_text() == "Height stretched 200 times"


@pytest.mark.parametrize(("y", "scale"), [([1, 0.1, np.nan], "log"), ([0, 0, 0], "linear")])
def test_curves(tmp_path, y, scale):
    name = r"_$\nonsense$"
    (axes,) = plot_curves(tmp_path / "a.png", {name: ([1, 2, 3], y)}, name, name).axes
    assert axes.get_yscale() == scale
    assert [text.get_text() for text in axes.get_legend().get_texts()] == [name]


def test_output_needs_neither_fenicsx_nor_pyplot():
    code = "import sys, fxpils.files.xdmf, fxpils.files.pictures; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"dolfinx", "basix", "petsc4py", "matplotlib.pyplot"} & set(modules)
