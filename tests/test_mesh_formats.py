"""Meshes that gmsh, meshio and legacy FEniCS write in other formats than gmsh's own."""

import gzip
import subprocess
import sys
from itertools import combinations

import gmsh
import meshio
import numpy as np
import pytest
from dolfinx.mesh import compute_midpoints
from mesh_tools import total, written
from pytest import approx

from fxpils import InputError, read_mesh
from fxpils.cli.commands import run

CYLINDER = """SetFactory("OpenCASCADE"); Mesh.MeshSizeMax = 0.7; Mesh.ElementOrder = 2;
Cylinder(1) = {0, 0, 0, 0, 0, 1, 1};
Physical Volume("body", 1) = {1}; Physical Surface("wall", 2) = {1};
"""
# A quarter of a tube, with radii 1 and 2.
TUBE = """Point(1) = {1, 0, 0}; Point(2) = {2, 0, 0}; Line(1) = {1, 2}; Transfinite Curve{1} = 2;
a[] = Extrude {{0, 0, 1}, {0, 0, 0}, Pi / 2} {Curve{1}; Layers{4}; Recombine;};
b[] = Extrude {0, 0, 1} {Surface{a[1]}; Layers{2}; Recombine;};
Physical Volume("body", 1) = {b[1]}; Physical Surface("wall", 2) = {b[3]}; Mesh.ElementOrder = 2;
"""
# A quarter of a ring, whose outer arc is the wall.
RING = (
    TUBE[: TUBE.index("b[] =")]
    + """Mesh.ElementOrder = 2;
Physical Surface("body", 1) = {a[1]}; Physical Curve("wall", 2) = {Abs(a[2])};
"""
)
SHAPES = {
    "triangle6": (RING.replace("Recombine;", ""), 3 * np.pi / 4, np.pi),
    "quad9": (RING, 3 * np.pi / 4, np.pi),
    "quad8": (RING + "Mesh.SecondOrderIncomplete = 1;\n", 3 * np.pi / 4, np.pi),
    "tetra10": (CYLINDER, np.pi, 2 * np.pi),
    "hexahedron27": (TUBE, 3 * np.pi / 4, np.pi),
    "hexahedron20": (TUBE + "Mesh.SecondOrderIncomplete = 1;\n", 3 * np.pi / 4, np.pi),
}
POINTS = np.array([[0.0, 0], [1, 0], [2, 0], [0, 1], [1, 1], [2, 1]])
CELLS = np.array([[4, 1, 5], [0, 1, 4], [1, 2, 5], [0, 4, 3]])


def exported(script, path):
    gmsh.initialize(readConfigFiles=False, interruptible=False)
    try:
        gmsh.option.setNumber("General.Terminal", 0)
        gmsh.open(str(written(path.with_suffix(".geo"), script)))
        gmsh.model.mesh.generate(3)
        gmsh.write(str(path))
    finally:
        gmsh.finalize()
    return path


@pytest.mark.parametrize(
    ("suffix", "kind", "option"),
    [
        *(("med", kind, "") for kind in SHAPES),
        *(("vtk", kind, "") for kind in SHAPES),
        *(("inp", kind, "") for kind in ("triangle6", "quad8", "quad9", "tetra10")),
        ("inp", "hexahedron20", "Mesh.SaveGroupsOfNodes = 1;"),
        *(("bdf", "tetra10", f"Mesh.BdfFieldFormat = {form};") for form in range(3)),
        *(("bdf", kind, "") for kind in ("triangle6", "quad8", "hexahedron20")),
    ],
)
def test_curved_cells_keep_their_shape_and_groups(tmp_path, suffix, kind, option):
    script, volume, area = SHAPES[kind]
    script += f"Mesh.SaveElementTagType = 2; {option}\n"
    domain = read_mesh(exported(script, tmp_path / f"a.{suffix}"))
    body, wall = ("body", "wall") if suffix in ("med", "inp") else (1, 2)
    assert total(domain) == approx(volume, rel=1e-3)
    assert total(domain, wall) == approx(area, rel=1e-3)
    assert np.array_equal(domain.cells(body), domain.cells())
    assert "order 2" in str(domain)


@pytest.mark.parametrize("suffix", ["vtu", "vtk", "mesh", "vol"])
def test_integer_cell_data_gives_groups(tmp_path, suffix, capfd):
    name = {"mesh": "medit:ref", "vol": "netgen:index"}.get(suffix, "region")
    cells = [("triangle", CELLS), ("line", [[0, 3], [2, 5]])]
    data = {name: [np.array([5, 6, 5, 6]), np.array([7, 8])], "E": [np.ones(4), np.ones(2)]}
    meshio.Mesh(POINTS, cells, cell_data=data).write(path := tmp_path / f"a.{suffix}")
    capfd.readouterr()
    domain = read_mesh(path)
    assert total(domain) == approx(2)
    assert compute_midpoints(domain.mesh, 1, domain.facets(8))[:, 0].tolist() == [2]
    assert capfd.readouterr() == ("", "")


def test_arrays_that_share_a_number_go_by_name_and_indices_are_no_groups(tmp_path):
    data = {"steel": [[1, 0, 1, 0]], "hot": [[1, 1, 1, 2]], "vtkOriginalCellIds": [[3, 4, 5, 6]]}
    meshio.Mesh(POINTS, {"triangle": CELLS}, cell_data=data).write(tmp_path / "a.vtu")
    domain = read_mesh(tmp_path / "a.vtu")
    assert (len(domain.cells("steel:1")), len(domain.cells("hot:1"))) == (2, 3)
    with pytest.raises(InputError, match="no cell group 4"):
        domain.cells(4)


def test_med_families_overlap_and_hold_nodes(tmp_path):
    tags = {"cell_tags": [np.array([-1, -2, -1, 0])]}
    mesh = meshio.Mesh(POINTS, {"triangle": CELLS}, {"point_tags": [1, 1, 1, 0, 0, 0]}, tags)
    mesh.cell_tags, mesh.point_tags = {-1: ["right", "hot"], -2: ["hot"]}, {1: ["floor"]}
    mesh.write(tmp_path / "a.med")
    domain = read_mesh(tmp_path / "a.med")
    assert (len(domain.cells("right")), len(domain.cells("hot"))) == (2, 3)
    assert total(domain, "floor") == approx(2)
    with pytest.raises(InputError, match=r"Choose one of \['mesh'\]"):
        read_mesh(tmp_path / "a.med", name="other")


def test_med_with_an_accent_and_elements_in_no_group(tmp_path):
    script = RING.replace("wall", "côté") + "Mesh.SaveAll = 1;\n"
    assert total(read_mesh(exported(script, tmp_path / "a.med")), "côté") == approx(np.pi, rel=1e-3)


def test_what_meshio_would_drop_is_refused(tmp_path):
    meshio.Mesh(POINTS, {"triangle": CELLS}).write(path := tmp_path / "a.vtu", binary=False)
    text = path.read_text()
    piece = text[text.index("<Piece") : text.index("</UnstructuredGrid")]
    with pytest.raises(InputError, match="several pieces"):
        read_mesh(written(path, text.replace(piece, 2 * piece)))
    with pytest.raises(InputError, match="type 6 in VTK's numbering"):
        read_mesh(written(path, text.replace("5\n5\n5\n5\n", "5\n5\n5\n6\n")))
    meshio.Mesh(np.eye(6, 3), {"wedge": [range(6)]}).write(path)
    with pytest.raises(InputError, match="'wedge' are not supported"):
        read_mesh(path)


def test_nodes_in_another_order_are_refused(tmp_path):
    points = [[0, 0], [1, 0], [0, 1], [0.5, 0.5], [0, 0.5], [0.5, 0]]
    meshio.Mesh(points, {"triangle6": [range(6)]}).write(tmp_path / "a.vtu")
    with pytest.raises(InputError, match="not in the format's order"):
        read_mesh(tmp_path / "a.vtu")


@pytest.mark.parametrize("text", ["", "hello\n"])
@pytest.mark.parametrize(
    "suffix", ["vtu", "vtk", "inp", "bdf", "dat", "med", "xml", "xml.gz", "off", "node", "ply"]
)
def test_a_file_that_is_no_mesh_is_refused_quietly(tmp_path, suffix, text, capfd):
    with pytest.raises(InputError, match="Cannot"):
        read_mesh(written(tmp_path / f"a.{suffix}", text))
    assert capfd.readouterr() == ("", "")


def test_inspect_takes_these_formats(tmp_path, capsys):
    meshio.Mesh(POINTS, {"triangle": CELLS}).write(tmp_path / "a.inp")
    run(["inspect", str(tmp_path / "a.inp")])
    assert "4 triangle cells" in capsys.readouterr().out


def test_meshio_loads_only_for_its_formats():
    code = "import sys, fxpils.meshes.read; sys.exit('meshio' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


# Legacy FEniCS

EDGES = sorted({edge for cell in CELLS.tolist() for edge in combinations(sorted(cell), 2)})
UNSET = 2**64 - 1


def item(values, kind=""):
    rows, text = np.shape(values), " ".join(map(str, np.ravel(np.array(values, dtype=object))))
    shape = f"{rows[0]} {rows[1] if rows[1:] else 1}"
    return f'<DataItem Dimensions="{shape}" {kind} Format="XML">{text}</DataItem>'


def grid(nodes, values=None, own_points=True):
    kind = "Triangle" if len(nodes[0]) == 3 else "PolyLine"
    data = item(nodes, 'NumberType="UInt"')
    text = f'<Topology NumberOfElements="{len(nodes)}" TopologyType="{kind}">{data}</Topology>'
    if own_points:
        text += f'<Geometry GeometryType="XY">{item(POINTS)}</Geometry>'
    else:
        text += '<Geometry Reference="XML">/Xdmf/Domain/Grid/Geometry</Geometry>'
    if values is not None:
        text += f'<Attribute Name="f" Center="Cell">{item(values)}</Attribute>'
    return f'<Grid Name="mesh" GridType="Uniform">{text}</Grid>'


def xdmf(path, *grids):
    return written(path, f'<Xdmf Version="3.0"><Domain>{"".join(grids)}</Domain></Xdmf>')


def assert_marked(domain):
    assert compute_midpoints(domain.mesh, 1, domain.facets(7)).tolist() == [[2, 0.5, 0]]
    assert (compute_midpoints(domain.mesh, 2, domain.cells(5))[:, 0] > 1).tolist() == [True] * 2


@pytest.mark.parametrize("unset", [0, UNSET])
def test_legacy_xdmf_with_mesh_functions_and_value_collections(tmp_path, unset):
    mesh = xdmf(tmp_path / "mesh.xdmf", grid(CELLS))
    regions = xdmf(tmp_path / "regions.xdmf", grid(CELLS, [5, 6, 5, 6]))
    values = [7 if edge == (2, 5) else unset for edge in EDGES]
    function = xdmf(tmp_path / "function.xdmf", grid(EDGES, values))
    collection = xdmf(tmp_path / "mvc.xdmf", grid(CELLS), grid([[2, 5]], [7], own_points=False))
    together = xdmf(tmp_path / "all.xdmf", grid(CELLS, [5, 6, 5, 6]), grid(EDGES, values, False))
    assert_marked(read_mesh(mesh, facets=[regions, function]))
    assert_marked(read_mesh(regions, facets=collection))
    assert_marked(read_mesh(together))


def test_legacy_xdmf_of_a_solution_gives_its_mesh(tmp_path):
    series = f'<Grid GridType="Collection" CollectionType="Temporal">{2 * grid(CELLS)}</Grid>'
    assert total(read_mesh(xdmf(tmp_path / "u.xdmf", series))) == approx(2)


def mesh_function(path, dim, values):
    rows = "".join(f'<entity index="{i}" value="{value}"/>' for i, value in enumerate(values))
    return written(
        path, f'<dolfin><mesh_function type="uint" dim="{dim}">{rows}</mesh_function></dolfin>'
    )


def test_dolfin_xml_with_markers_in_each_of_its_forms(tmp_path):
    meshio.Mesh(POINTS, {"triangle": CELLS}).write(path := tmp_path / "a.xml")
    regions = mesh_function(tmp_path / "a_physical_region.xml", 2, [5, 6, 5, 6])
    in_turn = [e for cell in CELLS.tolist() for e in list(combinations(sorted(cell), 2))[::-1]]
    for edges in (EDGES, list(dict.fromkeys(in_turn))):
        values = [{(2, 5): 7, (0, 1): 1, (0, 3): 1, (1, 4): 2}.get(edge, 0) for edge in edges]
        mesh_function(tmp_path / "a_facet_region.xml", 1, values)
        assert_marked(read_mesh(path))
    mesh_function(tmp_path / "a_facet_region.xml", 1, range(9))
    with pytest.raises(InputError, match="could not be recovered"):
        read_mesh(path)
    assert total(read_mesh(path, facets=[])) == approx(2)

    value = '<value cell_index="2" local_entity="0" value="7"/>'
    collection = f'<mesh_value_collection type="uint" dim="1">{value}</mesh_value_collection>'
    text = path.read_text().replace("</mesh>", f"<domains>{collection}</domains></mesh>")
    (tmp_path / "b.xml.gz").write_bytes(gzip.compress(text.encode()))
    assert_marked(read_mesh(tmp_path / "b.xml.gz", facets=regions))
