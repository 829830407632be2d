"""A script, a live model and each kind of file that gmsh saves of them give the same mesh."""

import gmsh
import numpy as np
import pytest
from mesh_tools import SQUARE, total, written
from pytest import approx

from fxpils import InputError, read_mesh

PLATE = 'SetFactory("OpenCASCADE");\nRectangle(1) = {0, 0, 0, 40, 10};\n'


@pytest.fixture
def readings(tmp_path):
    """The domains that a script gives by every route."""

    def read(script, dim=2):
        path = written(tmp_path / "script.geo", script)
        gmsh.open(str(path))
        gmsh.model.mesh.generate(dim)
        domains = [read_mesh(path), read_mesh(gmsh.model)]
        for version, binary in (2.2, 0), (4.0, 0), (4.1, 1):
            gmsh.option.setNumber("Mesh.MshFileVersion", version)
            gmsh.option.setNumber("Mesh.Binary", binary)
            gmsh.write(str(tmp_path / "saved.msh"))
            domains.append(read_mesh(tmp_path / "saved.msh"))
        return domains

    gmsh.initialize(readConfigFiles=False, interruptible=False)
    gmsh.option.setNumber("General.Terminal", 0)
    yield read
    gmsh.finalize()


def test_reversed_entities_stay_in_their_groups(readings):
    script = """
    SetFactory("OpenCASCADE"); Box(1) = {0, 0, 0, 1, 1, 1}; Mesh.MeshSizeMin = 1;
    Physical Point("corners", 1) = {1, -2};
    Physical Curve("edges", 2) = {-1, 2, -3};
    Physical Surface("walls", 3) = {1, -2, -3, 4};
    Physical Surface("twice", 4) = {5, -5};
    Physical Surface("negative", -5) = {6};
    Physical Volume("solid", 6) = {-1};
    """
    for domain in readings(script, dim=3):
        assert [total(domain, group) for group in ("walls", 3, "twice", "negative")] == approx(
            [4, 4, 1, 1]
        )
        assert [len(domain.entities(0, "corners")), len(domain.entities(1, "edges"))] == [2, 3]
        assert np.array_equal(domain.cells("solid"), domain.cells())


def test_signed_groups_in_format_2(tmp_path):
    text = """$MeshFormat\n2.2 0 8\n$EndMeshFormat
$PhysicalNames\n1\n1 1 "legs"\n$EndPhysicalNames
$Nodes\n3\n1 0 0 0\n2 3 0 0\n3 0 4 0\n$EndNodes
$Elements\n3\n1 1 2 1 1 1 2\n2 1 2 -1 2 1 3\n3 2 2 -2 1 1 2 3\n$EndElements\n"""
    domain = read_mesh(written(tmp_path / "old.msh", text))
    assert (total(domain, "legs"), len(domain.cells(2))) == (approx(7), 1)


def test_the_scaling_factor_applies(readings):
    for domain in readings(PLATE + "Mesh.ScalingFactor = 0.001;\n"):
        assert domain.mesh.geometry.x.max(axis=0) == approx([0.04, 0.01, 0])


def test_size_is_in_the_units_of_the_result(tmp_path):
    path = written(tmp_path / "plate.geo", PLATE + "Mesh.ScalingFactor = 0.001;\n")
    assert len(read_mesh(path, size=0.005).facets()) == 20
    with pytest.raises(InputError, match=r"size of 1e-07 .* is 0\.04 across"):
        read_mesh(path, size=1e-7)
    with pytest.raises(InputError, match="ScalingFactor is zero"):
        read_mesh(written(path, PLATE + "Mesh.ScalingFactor = 0;\n"))


def test_orphans_are_left_out_if_the_script_says_so(tmp_path):
    script = """
    Point(5) = {2, 0, 0}; Line(5) = {2, 5}; Physical Curve("floor") = {1, 5};
    Physical Surface("all") = 1; Mesh.SaveWithoutOrphans = 1;
    """
    assert total(read_mesh(written(tmp_path / "a.geo", SQUARE + script)), "floor") == approx(1)


def test_a_surface_that_gmsh_fails_to_mesh_is_refused(tmp_path):
    crossed = f"""{SQUARE}
    Point(5) = {{0, 0, 0, 2.5}}; Point(6) = {{40, 5, 0, 0}}; Point(7) = {{40, 5, 10, 0}};
    Point(8) = {{0, 10, 0, 2.5}};
    Line(5) = {{5, 6}}; Line(6) = {{6, 7}}; Line(7) = {{8, 7}}; Line(8) = {{5, 8}};
    Curve Loop(2) = {{5, 6, -7, -8}}; Plane Surface(2) = {{2}};
    """
    with pytest.raises(InputError, match="could not mesh surface 2"):
        read_mesh(written(tmp_path / "a.geo", crossed))
    scaffolding = crossed + "Physical Surface(1) = 1;"
    assert total(read_mesh(written(tmp_path / "a.geo", scaffolding))) == approx(1)


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1e6, 0), (1e-6, 1e5), (40, 1e5)])
def test_size_and_place_do_not_matter(readings, scale, shift):
    script = f"""{SQUARE}
    Physical Curve("wall") = {{1, 2, 3}}; Physical Surface("all") = 1; Mesh.ElementOrder = 2;
    Translate {{{shift}, {shift}, {shift}}} {{ Surface{{1}}; }}
    Mesh.ScalingFactor = {scale};
    """
    for domain in readings(script):
        assert domain.mesh.geometry.dim == 2
        assert [total(domain) / scale**2, total(domain, "wall") / scale] == approx([1, 3], 1e-9)
        low, high = domain.summary().split("within [")[1].split("]")[0].split(",")
        assert (float(high) - float(low)) / scale == approx(1)
