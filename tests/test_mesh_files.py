"""Reading mesh files. Those in meshes/ are a unit square less an octagon of radius 0.2."""

import io
from pathlib import Path

import meshio
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from mesh_tools import SQUARE, total, written
from pytest import approx

from fxpils import InputError, read_mesh
from fxpils.cli.commands import run
from fxpils.meshes.raw import find_rows

FILES = Path(__file__).parent / "meshes"
AREA = 1 - 4 * 0.2**2 * np.sin(np.pi / 4)
HOLE = 16 * 0.2 * np.sin(np.pi / 8)


@pytest.mark.parametrize(
    "name",
    [
        *("v22_binary", "v22_entity_zero", "v22_overlap_cells", "v22_node_gaps", "v40"),
        *("v41_binary", "v41_partitioned", "v41_half_saveall", "v41_z_offset"),
    ],
)
def test_msh_files(name):
    domain = read_mesh(FILES / f"{name}.msh")
    assert domain.mesh.geometry.dim == 2
    assert [total(domain), total(domain, "outer"), total(domain, 2)] == approx([AREA, 4, HOLE])


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_msh_from_a_text_editor(tmp_path, newline):
    path = tmp_path / "Maillage é.MSH"
    path.write_text((FILES / "v41.msh").read_text(), encoding="utf-8-sig", newline=newline)
    assert total(read_mesh(path), "hole") == approx(HOLE)


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_geo_from_a_text_editor(tmp_path, newline):
    text = f'{SQUARE}Physical Curve("côté") = 1; // One side\nPhysical Curve("côté") += 2;'
    (tmp_path / "a.geo").write_text(text, encoding="utf-8-sig", newline=newline)
    assert total(read_mesh(tmp_path / "a.geo"), "côté") == approx(2)


def test_inspect_on_a_terminal_that_knows_only_ascii(monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    run(["inspect", str(FILES / "v41.msh")])
    terminal.seek(0)
    assert "within [0, 1] \\xd7 [0, 1]" in terminal.read()


def test_cells_and_facets_may_share_a_name():
    domain = read_mesh(FILES / "v41_same_name.msh")
    assert (len(domain.cells("domain")), total(domain, "domain")) == (48, approx(HOLE))


def test_mixed_cells_are_split_with_a_notice():
    with pytest.warns(UserWarning, match="split into triangles"):
        domain = read_mesh(FILES / "v41_mixed.msh")
    assert total(domain) == approx(AREA)
    assert np.array_equal(domain.cells("domain"), domain.cells())


@pytest.mark.parametrize(
    ("name", "dim", "group", "message"),
    [
        ("v22_saveall", 1, "outer", "no groups at all"),
        ("v41_stray_line", 1, "stray", "does not lie on the mesh"),
        ("v41_unused_point", 0, "centre", "does not lie on the mesh"),
        ("v41_empty", 1, "ghost", "no facet group"),
        ("v41", 1, "Outter", r"Did you mean 'outer'\?.*'domain' \(10\).*'hole' \(2\)"),
    ],
)
def test_unusable_groups_are_refused_on_use(name, dim, group, message):
    domain = read_mesh(FILES / f"{name}.msh")
    with pytest.raises(InputError, match=message):
        domain.entities(dim, group)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("v22_half.msh", {}, "reach beyond the cells"),
        ("v41_boundary_only.msh", {}, "add a Physical Surface"),
        ("v41_z_tilted.msh", {}, "surface=True"),
        ("v41.msh", {"size": 0.1}, "only to a .geo"),
        ("v41.msh", {"facets": "facets.xdmf"}, "only to an XDMF"),
        ("absent.msh", {}, "Cannot open .*absent.msh"),
        ("absent.geo", {"size": float("nan")}, "positive number"),
        ("absent.geo", {"order": 0}, "whole number"),
        ("mesh.dwg", {}, "names no format that is read"),
    ],
)
def test_refusals(name, options, message):
    with pytest.raises(InputError, match=message):
        read_mesh(FILES / name, **options)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("empty.msh", "", "empty"),
        ("lfs.msh", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("short.msh", (FILES / "v41.msh").read_text()[:-99], "cut short"),
        ("typo.geo", "Pointt(1) = {0, 0, 0};\n", "typo.geo.*line 1"),
        ("pasted.geo", SQUARE + "Physical Curve(1) = {\N{MINUS SIGN}1};", "line 6.*minus signs"),
        ("exit.geo", SQUARE + "Exit;\n", "Exit"),
        ("fine.geo", SQUARE + "Mesh.MeshSizeMax = 1e-5;\n", r"2e\+10 cells.*50,000,000"),
        ("text.xdmf", "not XML", "not an XDMF mesh"),
    ],
    ids=lambda value: value[:10],
)
def test_bad_files(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read_mesh(written(tmp_path / name, text))


def test_a_msh_file_runs_no_script(tmp_path):
    trace = tmp_path / "trace"
    script = f'Printf("ran") > "{trace}";\n'
    with pytest.raises(InputError, match="not a gmsh mesh"):
        read_mesh(written(tmp_path / "script.msh", script))
    written(tmp_path / "good.msh.opt", script)
    read_mesh(written(tmp_path / "good.msh", (FILES / "v41.msh").read_text()))
    assert not trace.exists()
    read_mesh(written(tmp_path / "script.geo", SQUARE + script))
    assert trace.exists()


@pytest.mark.parametrize("data_format", ["HDF", "XML"])
def test_xdmf_from_meshio_with_mixed_topology(tmp_path, data_format):
    source = meshio.read(FILES / "v41.msh", "gmsh")
    source.write(tmp_path / "mesh.xdmf", data_format=data_format)
    domain = read_mesh(tmp_path / "mesh.xdmf")
    assert [total(domain), total(domain, 1), total(domain, 2)] == approx([AREA, 4, HOLE])
    assert len(domain.cells(10)) == 48


def test_xdmf_from_meshio_with_a_facet_file(tmp_path):
    source = meshio.read(FILES / "v41.msh", "gmsh")
    last = len(source.points) - 1
    for kind, points, cells in [
        ("triangle", source.points[:, :2], source.get_cells_type("triangle")),
        ("line", source.points[::-1], last - source.get_cells_type("line")),
    ]:
        tags = {"name_to_read": [source.get_cell_data("gmsh:physical", kind)]}
        meshio.Mesh(points, {kind: cells}, cell_data=tags).write(tmp_path / f"{kind}.xdmf")
    domain = read_mesh(tmp_path / "triangle.xdmf", facets=tmp_path / "line.xdmf")
    assert [total(domain), total(domain, 1), total(domain, 2)] == approx([AREA, 4, HOLE])
    (tmp_path / "triangle.h5").unlink()
    with pytest.raises(InputError, match=r"triangle\.h5, is missing"):
        read_mesh(tmp_path / "triangle.xdmf")


def test_flat_cells_are_refused(tmp_path):
    points = [[0.0, 0], [1, 0], [0, 1], [2, 0]]
    meshio.Mesh(points, {"triangle": [[0, 1, 2], [0, 1, 3]]}).write(tmp_path / "flat.xdmf")
    with pytest.raises(InputError, match="flattened"):
        read_mesh(tmp_path / "flat.xdmf")


ROWS = arrays(np.int64, st.tuples(st.integers(0, 9), st.just(2)), elements=st.integers(0, 2))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(ROWS, ROWS)
def test_find_rows_agrees_with_a_dictionary(rows, table):
    position = {tuple(row): i for i, row in enumerate(table)}
    assert find_rows(rows, table).tolist() == [position.get(tuple(row), -1) for row in rows]
