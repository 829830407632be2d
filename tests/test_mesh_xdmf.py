"""XDMF files with several meshes, with cell data that is no tag, and with cubic cells."""

import basix.ufl
import meshio
import numpy as np
import pytest
import ufl
from dolfinx import fem, io, mesh
from mesh_tools import total
from mpi4py import MPI
from pytest import approx

from fxpils import InputError, read_mesh
from fxpils.cli.commands import run


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mesh.xdmf"


def square(n, name, **options):
    domain = mesh.create_unit_square(MPI.COMM_SELF, n, n, **options)
    domain.name = name
    domain.topology.create_connectivity(1, 2)
    return domain


def side(domain, axis, number):
    facets = mesh.locate_entities_boundary(domain, 1, lambda x: np.isclose(x[axis], 0))
    return mesh.meshtags(domain, 1, facets, np.full(len(facets), number, np.int32))


def write(path, *items, pointers=False):
    """Meshes, and the tags that ``side`` makes of a tuple, in the given order."""
    with io.XDMFFile(MPI.COMM_SELF, path, "w") as file:
        for item in items:
            if isinstance(item, mesh.Mesh):
                file.write_mesh(item)
                continue
            domain, tags = item[0], side(*item)
            tags.name = f"tags of {domain.name}"
            pointer = [f"/Xdmf/Domain/Grid[@Name='{domain.name}']/Geometry"] * pointers
            file.write_meshtags(tags, domain.geometry, *pointer)


def midpoints(domain, group):
    return mesh.compute_midpoints(domain.mesh, 1, domain.facets(group))


@pytest.mark.parametrize("pointers", [True, False])
def test_a_mesh_is_chosen_by_name_with_its_own_tags(path, pointers, capsys):
    fine, coarse = square(8, "fine"), square(4, "coarse")
    if pointers:
        write(path, fine, coarse, (coarse, 1, 1), (fine, 0, 1), pointers=True)
    else:
        write(path, fine, (fine, 0, 1), coarse, (coarse, 1, 1))
    for name, n, axis in ("fine", 8, 0), ("coarse", 4, 1):
        domain = read_mesh(path, name=name)
        assert (len(domain.cells()), total(domain)) == (2 * n**2, approx(1))
        assert midpoints(domain, 1)[:, axis].tolist() == [0] * n
    for name, cause in (None, "several meshes"), ("medium", "no mesh 'medium'"):
        with pytest.raises(InputError, match=rf"{cause}.*\['fine', 'coarse'\] with name="):
            read_mesh(path, name=name)
    run(["inspect", str(path), "--name", "coarse"])
    assert capsys.readouterr().out.startswith("32 triangle cells")


@pytest.mark.parametrize(
    "options", [{"diagonal": mesh.DiagonalType.left}, {"cell_type": mesh.CellType.quadrilateral}]
)
def test_other_cells_on_the_same_points_are_another_mesh(path, options):
    write(path, square(2, "a", **options), square(2, "b"))
    with pytest.raises(InputError, match="several meshes"):
        read_mesh(path)


def test_a_mesh_needs_no_name_beside_its_own_boundary(path):
    whole = square(3, "whole")
    boundary = mesh.create_submesh(whole, 1, mesh.exterior_facet_indices(whole.topology))[0]
    write(path, boundary, whole)
    assert len(read_mesh(path).cells()) == 18


def test_tags_that_fit_two_meshes_need_a_pointer(path):
    unit, large = square(2, "unit"), square(2, "large")
    large.geometry.x[:] *= 3
    write(path, unit, large, (large, 0, 1))
    with pytest.raises(InputError, match="geometry_xpath"):
        read_mesh(path, name="large")
    write(path, unit, large, (large, 0, 1), pointers=True)
    assert total(read_mesh(path, name="large"), 1) == approx(3)
    assert read_mesh(path, name="unit").summary().endswith("no groups")


def test_a_facet_file_has_its_own_numbering(path):
    domain, turned, other = square(2, "mesh"), square(2, "mesh"), square(1, "mesh")
    turned.geometry.x[:, :2] = 1 - turned.geometry.x[:, :2]
    facets = path.with_name("facets.xdmf")
    write(path, domain)
    write(facets, turned, (turned, 0, 1))
    assert midpoints(read_mesh(path, facets=facets), 1)[:, 0].tolist() == [0, 0]
    write(facets, other, (other, 0, 1))
    with pytest.raises(InputError, match="off the mesh"):
        read_mesh(path, facets=facets)


def two_triangles(path, data_format="HDF", **data):
    """Of the areas 1 and 2."""
    points, cells = [[0.0, 0], [1, 0], [0, 2], [-2, 0]], {"triangle": [[0, 1, 2], [0, 2, 3]]}
    data = {name: [np.array(values)] for name, values in data.items()}
    meshio.Mesh(points, cells, cell_data=data).write(path, data_format=data_format)
    return read_mesh(path)


def area(measure):
    return fem.assemble_scalar(fem.form(1 * measure))


@pytest.mark.parametrize("data_format", ["HDF", "XML"])
def test_cell_data_beside_tags_gives_no_groups(path, data_format):
    data = {"E": [210e9, 70e9], "density": [2.0, 1.0], "gap": [np.inf, np.nan]}
    domain = two_triangles(path, data_format, material=[1, 2], fibre=[[1, 0], [0, 1]], **data)
    assert [area(domain.dx(1)), area(domain.dx()(2))] == approx([1, 2])
    assert len(domain.summary().split("measure\n")[1].splitlines()) == 2


def test_floats_alone_are_tags_if_they_could_be(path):
    domain = two_triangles(path, material=[1.0, 2.0], E=[210e9, 70e9], gap=[np.inf, 1], nu=[0.3, 1])
    assert area(domain.dx()(2)) == approx(2)
    assert len(domain.summary().split("measure\n")[1].splitlines()) == 2


@pytest.mark.parametrize("numbers", [(-1, 0), (2**31 - 1, 1), (2**40, -(2**40))])
def test_any_integer_is_a_tag(path, numbers):
    domain = two_triangles(path, part=numbers)
    measures = [*map(domain.dx, numbers), domain.dx(*numbers)]
    assert list(map(area, measures)) == approx([1, 2, 3])


@pytest.mark.parametrize("cell", ["triangle", "quadrilateral", "tetrahedron"])
def test_cubic_cells_of_dolfinx(path, cell):
    dim, kind = 2 + (cell == "tetrahedron"), mesh.CellType[cell]
    create = mesh.create_unit_cube if dim == 3 else mesh.create_unit_square
    element = basix.ufl.element("P", cell, 3, basix.LagrangeVariant.equispaced, shape=(dim,))
    space = fem.functionspace(create(MPI.COMM_SELF, *[1] * dim, kind), element)
    x = space.tabulate_dof_coordinates()[:, :dim]
    x = x + 0.1 * np.roll(x, 1, axis=1) ** 3
    cells = np.array([space.dofmap.list[0]], np.int64)
    original = mesh.create_mesh(MPI.COMM_SELF, cells, ufl.Mesh(element), x)
    write(path, original)
    found = read_mesh(path).mesh
    point = np.full((1, dim), [0.1, 0.2, 0.4][:dim])
    mapped = [
        fem.Expression(ufl.SpatialCoordinate(domain), point).eval(domain, np.array([0]))
        for domain in (original, found)
    ]
    np.testing.assert_allclose(*mapped, atol=1e-13)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-6, 0), (1e6, 0), (1e-6, 1e5), (40, 1e5)])
def test_faults_of_a_mesh_are_found_at_any_size_and_place(path, scale, shift):
    def read(points, cells):
        meshio.Mesh(scale * (np.array(points) + shift), {"triangle": cells}).write(path)
        return read_mesh(path)

    corners = [[0, 0, 0], [1, 0, 0], [0, 1, 0]]
    sliver = [[0.003, -0.007, 0], [0.009, -0.021, 0]]
    with pytest.raises(InputError, match="flattened"):
        read(corners + sliver, [[0, 1, 2], [0, 3, 4]])
    with pytest.raises(InputError, match="surface in space"):
        read([*corners, [1, 1, 1e-6]], [[0, 1, 2], [1, 2, 3]])
    with pytest.warns(UserWarning, match="2 node"):
        read([*corners, *corners[1:], [1, 1, 0]], [[0, 1, 2], [3, 4, 5]])
    assert total(read([*corners, [0.5, -1e-6, 0]], [[0, 1, 2], [0, 1, 3]])) == approx(
        scale**2 * (1 + 1e-6) / 2, rel=1e-9, abs=0
    )
