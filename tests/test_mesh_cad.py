"""STEP, IGES and BREP files: a block of 10 × 20 × 30 mm, with a pin of radius 3 mm on top."""

import re
from itertools import count

import gmsh
import numpy as np
import pytest
from dolfinx.mesh import compute_midpoints
from mesh_tools import total, written
from pytest import approx

from fxpils import InputError, read_mesh
from fxpils.meshes.from_cad import STYLE
from fxpils.meshes.geometry import entity_measures


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, occ = tmp_path_factory.mktemp("cad"), gmsh.model.occ

    def save(*names):
        occ.synchronize()
        for name in names:
            gmsh.write(str(folder / name))

    gmsh.initialize(readConfigFiles=False, interruptible=False)
    try:
        gmsh.option.setNumber("General.Terminal", 0)
        occ.addBox(0, 0, 0, 10, 20, 30)
        save("block.step", "block.iges", "block.brep")
        occ.addCylinder(5, 10, 30, 0, 0, 10, 3)
        save("pinned.step")
        gmsh.clear()
        for start, length in [(0, 1), (1, 2), (2, 4), (9, 8)]:
            occ.addBox(start, 0, 0, length, 1, 1)
        save("row.step")
        gmsh.clear()
        occ.addWedge(0, 0, 0, 1, 1, 1)
        occ.rotate([(3, occ.addWedge(0, 0, 0, 1, 1, 1))], 0.5, 0.5, 0, 0, 0, 1, np.pi)
        save("halves.step")
        gmsh.clear()
        occ.cut([(2, occ.addRectangle(0, 0, 0, 100, 50))], [(2, occ.addDisk(50, 25, 0, 1, 1))])
        save("plate.step")
        occ.rotate(occ.getEntities(2), 0, 0, 0, 1, 0, 0, 1)
        save("tilted.step")
    finally:
        gmsh.finalize()
    return folder


def test_touching_solids_share_a_face_and_keep_their_names(folder):
    faces = iter(["walls"] * 4 + ["NONE", r"c\X2\00F4\X0\t\X\E9", "shank", "", ""])
    text = (folder / "pinned.step").read_text()
    text = re.sub(r"(?<=ADVANCED_FACE\(')", lambda _: next(faces), text)
    text = text.replace("MANIFOLD_SOLID_BREP('", "MANIFOLD_SOLID_BREP('block", 1)
    # A colour of the file's own must not be taken for a name.
    bottom = re.search(r"#\d+(?= = ADVANCED_FACE\('NONE)", text)[0]
    style = "".join(f"#{9001 + i} = {line.format(9000 + i)};" for i, line in enumerate(STYLE))
    own = f"""#9000 = COLOUR_RGB('',0.,0.,{2 / 255});{style}
    #9007 = STYLED_ITEM('',(#9006),{bottom});
    #9008 = MECHANICAL_DESIGN_GEOMETRIC_PRESENTATION_REPRESENTATION('',(#9007),#23);
    ENDSEC"""
    text = own.join(text.rsplit("ENDSEC", 1))
    text = re.sub(r"'Open[^']* \d+\.2'", "'pin'", text)
    domain = read_mesh(written(folder / "named.stp", text), unit="mm", size=8)

    def volume(group):
        return entity_measures(domain.mesh, 3, domain.cells(group)).sum()

    assert (volume("block"), volume("pin")) == approx((6000, 90 * np.pi), rel=1e-3)
    assert total(domain, "walls") == approx(1800)
    assert total(domain, "shank") == approx(60 * np.pi, rel=1e-3)
    assert total(domain, "côté") == approx(200)
    joint = np.setdiff1d(domain.facets("côté"), domain.facets())
    assert entity_measures(domain.mesh, 2, joint).sum() == approx(9 * np.pi, rel=1e-3)


def test_every_name_stays_on_solids_that_meet_overlap_or_stand_apart(folder):
    text, numbers = (folder / "row.step").read_text(), count()
    text = re.sub(r"(?<=ADVANCED_FACE\(')", lambda _: f"face{next(numbers)}", text)
    text = re.sub(r"(?<=SOLID_BREP\(')", lambda _: f"solid{next(numbers) - 24}", text)
    text = text.replace("'face6'", "''")  # which lies on face1
    domain = read_mesh(written(folder / "row.stp", text), unit="mm", size=2)
    assert total(domain) == approx(14)
    for i, (start, length) in enumerate([(0, 1), (1, 2), (2, 4), (9, 8)]):
        assert entity_measures(domain.mesh, 3, domain.cells(f"solid{i}")).sum() == approx(length)
        faces = [f"face{6 * i + side}".replace("face6", "face1") for side in range(6)]
        assert [total(domain, face) for face in faces] == approx([1, 1, *[length] * 4])
        assert compute_midpoints(domain.mesh, 2, domain.facets(faces[0]))[:, 0] == approx(start)


@pytest.mark.parametrize("named", [5, 10])
def test_a_name_that_gmsh_may_misplace_gives_no_group(folder, named):
    """The halves of a cube have the same box, and so have their triangular faces."""
    text, numbers = (folder / "halves.step").read_text(), count()
    text = re.sub(r"(?<=ADVANCED_FACE\(')", lambda _: f"face{next(numbers)}", text, count=named)
    text = text.replace("SOLID_BREP('", "SOLID_BREP('half", 1)
    with pytest.warns(UserWarning, match="give no group"):
        domain = read_mesh(written(folder / "halves.stp", text), unit="mm", size=1)
    assert total(domain, "face0") == approx(1)
    assert not re.search("half|face[3489]", str(domain))


@pytest.mark.parametrize(("suffix", "scale"), [("step", 1e-3), ("iges", 1e-3), ("brep", 1)])
def test_a_solid_comes_in_metres_with_numbered_faces(folder, suffix, scale):
    domain = read_mesh(folder / f"block.{suffix}", size=10 * scale)
    assert total(domain) == approx(6000 * scale**3)
    areas = sorted(total(domain, face) / scale**2 for face in range(1, 7))
    assert areas == approx([200, 200, 300, 300, 600, 600])


def test_the_unit_of_the_drawing_counts(folder):
    text = (folder / "block.step").read_text().replace(".MILLI.", ".CENTI.")
    domain = read_mesh(written(folder / "large.step", text))
    assert total(domain) == approx(6000e-6)
    assert 1000 < len(domain.cells()) < 5000 and "order 1" in str(domain)


def test_the_default_size_resolves_a_small_hole(folder):
    domain = read_mesh(folder / "plate.step", unit="mm")
    assert domain.mesh.geometry.dim == 2
    assert 5000 - total(domain) == approx(np.pi, rel=1e-3)
    assert min(total(domain, edge) for edge in range(1, 6)) == approx(2 * np.pi, rel=1e-3)


def test_a_sheet_in_space_is_a_surface(folder):
    with pytest.raises(InputError, match="surface=True"):
        read_mesh(folder / "tilted.step")
    domain = read_mesh(folder / "tilted.step", surface=True, unit="cm", size=2)
    assert total(domain) == approx(50 - np.pi / 100)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("block.step", {"size": 2}, "0.0374 m across"),
        ("block.step", {"size": 1e-6}, "choose a larger size"),
        ("block.step", {"unit": "yard"}, "unit must be one of"),
        ("block.brep", {"unit": "mm"}, "has no unit"),
        ("block.msh", {"unit": "mm"}, "only to a STEP or IGES"),
    ],
)
def test_refusals(folder, name, options, message):
    with pytest.raises(InputError, match=message):
        read_mesh(folder / name, **options)


@pytest.mark.parametrize("suffix", ["step", "iges", "brep"])
def test_a_script_under_such_a_name_does_not_run(tmp_path, suffix):
    script = f'Printf("ran") > "{tmp_path / "ran"}";\n// END-ISO-10303-21;\n'
    with pytest.raises(InputError):
        read_mesh(written(tmp_path / f"a.{suffix}", script))
    assert not (tmp_path / "ran").exists()
