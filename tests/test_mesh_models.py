"""Meshing gmsh's scripts and live models, and the groups and measures of the result."""

import signal
from pathlib import Path

import gmsh
import numpy as np
import pytest
import ufl
from dolfinx import fem, io, mesh
from mesh_tools import SQUARE, total, written
from mpi4py import MPI
from pytest import approx

from fxpils import InputError, read_mesh
from fxpils.meshes.geometry import entity_measures

OBSTACLE = Path(__file__).parents[1] / "meshes" / "obstacle.geo"
OCC = 'SetFactory("OpenCASCADE");\n'
HALVES = f"""{OCC}
Rectangle(1) = {{0, 0, 0, 1, 1}}; Rectangle(2) = {{1, 0, 0, 2, 1}}; Coherence;
Physical Surface("small", 1) = 1; Physical Surface("large", 2) = 2;
Physical Surface("both", 3) = {{1, 2}};
Physical Curve("left", 1) = Curve In BoundingBox{{-0.1, -0.1, -0.1, 0.1, 1.1, 0.1}};
Physical Curve("outer", 2) = Abs(CombinedBoundary{{ Surface{{:}}; }});
Physical Curve("joint", 3) = Curve In BoundingBox{{0.9, -0.1, -0.1, 1.1, 1.1, 0.1}};
Physical Curve("around small", 4) = Abs(Boundary{{ Surface{{1}}; }});
Physical Point("origin", 5) = Point In BoundingBox{{-0.1, -0.1, -0.1, 0.1, 0.1, 0.1}};
"""


def assemble(form):
    return fem.assemble_scalar(fem.form(form))


@pytest.fixture
def live(tmp_path):
    """Meshes a script in this process and returns the model."""

    def generate(script, dim=2):
        gmsh.open(str(written(tmp_path / "live.geo", script + "\n")))
        gmsh.model.mesh.generate(dim)
        return gmsh.model

    gmsh.initialize(readConfigFiles=False, interruptible=False)
    gmsh.option.setNumber("General.Terminal", 0)
    yield generate
    gmsh.finalize()


@pytest.fixture
def halves(live):
    return read_mesh(live(HALVES))


def test_obstacle_is_the_papers_mesh(capfd):
    domain = read_mesh(OBSTACLE)
    assert capfd.readouterr() == ("", "")
    assert not gmsh.isInitialized()
    assert domain.mesh.comm.size == 1
    assert str(domain).startswith("1,928 triangle cells of order 2, 1,035 vertices, 3,998 nodes")
    assert total(domain) == approx(1 - np.pi * 0.14**2, rel=1e-6)
    assert total(domain, "obstacle") == approx(2 * np.pi * 0.14, rel=1e-5)
    V = fem.functionspace(domain.mesh, ("Lagrange", 2))
    assert len(fem.locate_dofs_topological(V, 1, domain.facets("outer", "obstacle"))) == 284
    assert np.array_equal(domain.mesh.geometry.x, read_mesh(OBSTACLE).mesh.geometry.x)


def test_gmsh_is_left_alone(live):
    model = live(HALVES + "Mesh.ElementOrder = 3;")

    def state():
        order = gmsh.option.getNumber("Mesh.ElementOrder")
        nodes = model.mesh.getNodes()[1].tolist()
        return model.list(), model.getCurrent(), order, nodes, signal.getsignal(signal.SIGINT)

    before = state()
    assert "order 3" in str(read_mesh(model))
    assert "order 2" in str(read_mesh(OBSTACLE, size=0.3))
    assert state() == before


@pytest.mark.parametrize("size", [0.05, 0.5])
@pytest.mark.parametrize(
    "sizing",
    [
        'Field[1] = MathEval; Field[1].F = "0.1"; Background Field = 1; Mesh.MeshSizeFactor = 2;',
        "Transfinite Curve{:} = 6; Transfinite Surface{1}; Recombine Surface{1}; Mesh 2;",
    ],
)
def test_size_overrides_the_script(tmp_path, sizing, size):
    domain = read_mesh(written(tmp_path / "a.geo", f"{SQUARE}{sizing}\n"), size=size, order=2)
    assert len(domain.facets()) == round(4 / size)
    assert "order 2" in str(domain)


def test_size_overrides_layers(tmp_path):
    script = written(tmp_path / "a.geo", f"// Layers{SQUARE}{EXTRUDE.replace('{2}', '{9}')}")
    x = read_mesh(script, size=0.5).mesh.geometry.x
    assert np.sum(np.hypot(x[:, 0], x[:, 1]) < 1e-9) == 3


def test_a_size_that_has_no_effect_is_refused(tmp_path):
    written(tmp_path / "square.geo", SQUARE + "Transfinite Curve{:} = 6;\n")
    with pytest.raises(InputError, match="keeps 5 edges"):
        read_mesh(written(tmp_path / "a.geo", 'Include "square.geo";\n'), size=0.05)


def test_the_cell_limit_spares_a_slender_shape(tmp_path):
    script = written(tmp_path / "a.geo", OCC + "Box(1) = {0, 0, 0, 1, 0.005, 0.005};\n")
    assert total(read_mesh(script, size=0.005)) == approx(0.005**2)
    with pytest.raises(InputError, match="limit"):
        read_mesh(script, size=1e-5)


def test_last_line_without_a_newline_and_includes(tmp_path):
    written(tmp_path / "square.geo", SQUARE)
    (tmp_path / "cases").mkdir()
    script = 'Include "../square.geo";\nPhysical Surface(1) = 1; Physical Curve("top") = 3;'
    assert total(read_mesh(written(tmp_path / "cases" / "a.geo", script)), "top") == approx(1)


def test_scaffolding_is_left_out(live):
    assert total(read_mesh(live(f"{HALVES} Disk(9) = {{0, 0, 0, 1}};"))) == approx(3)


DISC = OCC + "Disk(1) = {0, 0, 0, 1}; Mesh.MeshSizeMax = 0.4; Mesh.ElementOrder = 2;"
QUADS = DISC + "Recombine Surface{1}; Mesh.RecombinationAlgorithm = 3;"
EXTRUDE = "Extrude {0, 0, 1} { Surface{1}; Layers{2}; Recombine; }"


@pytest.mark.filterwarnings("ignore:The mesh mixes")
@pytest.mark.parametrize(
    ("script", "dim"),
    [
        (DISC + "Mesh.ElementOrder = 4;", 2),
        (DISC + "Recombine Surface{1}; Mesh.RecombinationAlgorithm = 0;", 2),
        (QUADS + "Mesh.ElementOrder = 3;", 2),
        (QUADS + "Mesh.SecondOrderIncomplete = 1;", 2),
        (QUADS + EXTRUDE, 3),
        (DISC + "Extrude {0, 0, 1} { Surface{1}; } Mesh.ElementOrder = 3;", 3),
    ],
    ids=["triangle15", "mixed", "quadrilateral16", "quadrilateral8", "hexahedron27", "tetra20"],
)
def test_curved_cells(live, script, dim):
    domain = read_mesh(live(script, dim))
    boundary = entity_measures(domain.mesh, dim - 1, domain.facets()).sum()
    assert [total(domain), boundary] == approx([np.pi, 2 * np.pi * (dim - 1)], rel=2e-4)


def test_prisms_are_refused_by_name(live):
    with pytest.raises(InputError, match="Prism 6"):
        read_mesh(live(SQUARE + EXTRUDE, 3))


def test_an_unmeshed_model_is_refused(live):
    with pytest.raises(InputError, match="no cells"):
        read_mesh(live(SQUARE, 0))


def test_unjoined_parts_draw_a_warning(live):
    with pytest.warns(UserWarning, match="on top of others"):
        read_mesh(live(OCC + "Rectangle(1) = {0, 0, 0, 1, 1}; Rectangle(2) = {1, 0, 0, 1, 1};"))


def test_branching_surface(live):
    boxes = OCC + "Box(1) = {0, 0, 0, 1, 1, 1}; Box(2) = {1, 0, 0, 1, 1, 1}; Coherence;"
    assert total(read_mesh(live(boxes), surface=True)) == approx(11)


def test_interval(live):
    script = (
        'Point(1) = {0, 0, 0}; Point(2) = {2, 0, 0}; Line(1) = {1, 2}; Physical Point("end") = 2;'
    )
    domain = read_mesh(live(script, 1), curve=True)
    (x,) = ufl.SpatialCoordinate(domain.mesh)
    assert assemble(x * ufl.dx + 10 * x * domain.ds("end")) == approx(22)


def test_measures_mix_in_either_order(halves):
    x = ufl.SpatialCoordinate(halves.mesh)[0]
    terms = [
        ((1 + x) * ufl.ds, 20),
        ((2 + x) * ufl.dx, 10.5),
        (3 * halves.ds("left"), 3),
        (5 * halves.ds("outer"), 40),
        (7 * halves.ds("left", "outer"), 56),
        (11 * halves.ds("around small"), 33),
        (13 * halves.dx("small")(degree=1), 13),
        (17 * halves.dx("both"), 51),
        (19 * halves.dx()(2), 38),
        (23 * halves.dS("joint"), 23),
        (29 * halves.dS("around small"), 29),
    ]
    forms, values = zip(*terms, strict=True)
    assert [assemble(sum(forms)), assemble(sum(forms[::-1]))] == approx([sum(values)] * 2)


def test_the_wrong_facet_measure_is_refused(halves):
    with pytest.raises(InputError, match=r"inside the mesh.*dS"):
        halves.ds("left", "joint")
    with pytest.raises(InputError, match=r"on the boundary.*ds"):
        halves.dS("outer")


def test_groups_locate_degrees_of_freedom(halves):
    V = fem.functionspace(halves.mesh, ("Lagrange", 1))
    x = V.tabulate_dof_coordinates()
    for dim, entities, expected in [
        (2, halves.cells("small"), x[:, 0] < 1 + 1e-9),
        (1, halves.facets("left", 3), np.isin(x[:, 0].round(9), [0, 1])),
        (0, halves.entities(0, "origin"), (x == 0).all(axis=1)),
    ]:
        assert entities.dtype == np.int32
        dofs = fem.locate_dofs_topological(V, dim, entities)
        assert np.array_equal(np.sort(dofs), np.flatnonzero(expected))


def test_summary(halves):
    rows = [" ".join(line.split()) for line in halves.summary().splitlines()]
    assert "area 3 within [0, 3] × [0, 1]" in rows
    assert f"'joint' (3) {len(halves.facets(3))} interior facets length 1" in rows


@pytest.mark.parametrize("encoding", ["HDF5", "ASCII"])
@pytest.mark.parametrize(
    ("script", "dim"), [(DISC, 2), (SQUARE, 2), (QUADS + EXTRUDE, 3)], ids=["tri6", "tri", "hex27"]
)
def test_xdmf_from_dolfinx(tmp_path, live, script, dim, encoding):
    original = read_mesh(live(script, dim))
    msh, path = original.mesh, tmp_path / "mesh.xdmf"
    tagged = {dim: original.cells()[::2].copy(), dim - 1: original.facets()[::3].copy()}
    with io.XDMFFile(MPI.COMM_SELF, path, "w", io.XDMFFile.Encoding[encoding]) as file:
        file.write_mesh(msh)
        for d, entities in tagged.items():
            tags = mesh.meshtags(msh, d, entities, np.full(len(entities), 7, dtype=np.int32))
            tags.name = f"tags{d}"
            file.write_meshtags(tags, msh.geometry)
    domain = read_mesh(path)
    assert total(domain) == approx(total(original), rel=1e-5)
    for d, entities in tagged.items():
        found = mesh.compute_midpoints(domain.mesh, d, domain.entities(d, 7))
        expected = mesh.compute_midpoints(msh, d, entities)
        assert np.sort(found, axis=0) == approx(np.sort(expected, axis=0), abs=1e-5)
