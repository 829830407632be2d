"""Abaqus and Nastran decks, as their preprocessors and people write them."""

from itertools import combinations

import numpy as np
import pytest
from dolfinx.mesh import compute_midpoints
from hypothesis import given, settings
from hypothesis import strategies as st
from mesh_tools import total, written
from pytest import approx

from fxpils import InputError, read_mesh

BRICK = np.array([[x, y, z] for z in (0, 3) for x, y in [(0, 0), (1, 0), (1, 2), (0, 2)]])
NODES = "".join(f"{10 + i}, {x}., {y}., {z}.\n" for i, (x, y, z) in enumerate(BRICK))
PART = f"""*Heading
** Job name: a
*Part, name=Brick
*Node
{NODES}*Element, type=C3D8R
5, 10, 11, 12, 13,
** a comment within the data
14, 15, 16, 17
*Elset, elset=Steel, generate
1, 999999999999, 1
*Solid Section, elset=Steel, material=M
,
*End Part
*Assembly, name=Assembly
"""
ASSEMBLY = f"""{PART}*Instance, name=Brick-1, part=Brick
10., 0., 0.
10., 0., 0., 10., 0., 1., 90.
*End Instance
*Node
1, 50., 50., 50.
*Nset, nset="Fixed end",
 instance=Brick-1
10, 11, 12, 13,
*Elset, elset=_Load_S4, internal, instance=Brick-1
5,
*Surface, type=ELEMENT, name=Load
_Load_S4, S4
*Surface, name=Skin
Brick-1.Steel,
*Nset, nset=Hinge
Brick-1.10, Brick-1.14
*End Assembly
*Step
*Static
*Node Output
U,
*End Step
"""
PLATE = """*NODE, NSET=ALL
1, 0, 0
2, 1.0D0, 0
3, 2, 0
4, 0, 1
5, 1, 1
6, 2, 1
*ELEMENT, TYPE=CPE4R, ELSET=LEFT
1, 1, 2, 5, 4
*ELEMENT, TYPE=DC2D4, ELSET=RIGHT
2, 2, 3, 6, 5
*ELEMENT, TYPE=MASS, ELSET=LUMP
3, 6
*ELSET, ELSET=BOTH
left, Right, LUMP
*NSET, NSET=JOINT
2, 5
*NSET, NSET=FLOOR, GENERATE
1, 3
*SURFACE, NAME=TOP
BOTH, S3
"""


def centres(domain, group):
    dim = domain.mesh.topology.dim - 1
    return compute_midpoints(domain.mesh, dim, domain.facets(group))


@pytest.mark.parametrize("lower", [False, True])
def test_an_instance_is_moved_and_turned_and_keeps_its_sets(tmp_path, lower):
    spelt = str.lower if lower else str
    (path := tmp_path / "a.inp").write_text(spelt(ASSEMBLY), "utf-8-sig", newline="\r\n")
    domain = read_mesh(path)
    assert total(domain) == approx(6)
    assert centres(domain, spelt("Fixed end")) == approx(np.array([[9, 0.5, 0]]))
    assert centres(domain, spelt("Load")) == approx(np.array([[9, 1, 1.5]]))
    assert total(domain, spelt("Skin")) == approx(22)
    assert len(domain.cells(spelt("Steel"))) == len(domain.entities(1, spelt("Hinge"))) == 1
    assert spelt("_Load_S4") not in str(domain)


def test_instances_of_one_part_are_separate_bodies(tmp_path):
    one = "*Instance, name={}, part=brick\n{}*End Instance\n"
    text = PART + one.format("A", "") + one.format("B", "5., 0., 0.\n") + "*End Assembly\n"
    with pytest.warns(UserWarning, match="A, B share no nodes"):
        domain = read_mesh(written(tmp_path / "a.inp", text))
    assert total(domain) == approx(12)
    assert compute_midpoints(domain.mesh, 3, domain.cells("B.Steel"))[0] == approx([5.5, 1, 1.5])


@pytest.mark.parametrize(
    ("element", "sides"),
    [
        ("C3D8\n1, 10, 11, 12, 13, 14, 15, 16, 17", "1234 5876 1562 2673 3784 4851"),
        ("C3D4\n1, 10, 11, 13, 14", "124 152 254 451"),
    ],
)
def test_the_sides_are_those_of_the_manual(tmp_path, element, sides):
    surfaces = [f"*Surface, name=S{i}\n1, S{i}\n" for i in range(1, len(sides.split()) + 1)]
    text = f"*Node\n{NODES}*Element, type={element}\n{''.join(surfaces)}"
    domain = read_mesh(written(tmp_path / "a.inp", text))
    for i, side in enumerate(sides.split(), 1):
        assert centres(domain, f"S{i}")[0] == approx(BRICK[[int(c) - 1 for c in side]].mean(0))


def test_a_flat_deck_with_included_files_and_a_local_system(tmp_path):
    nodes = PLATE[PLATE.index("1, 0") : PLATE.index("*ELEMENT")]
    written(tmp_path / "nodes.txt", nodes)
    written(tmp_path / "Rest.inp", PLATE[PLATE.index("*ELEMENT") :])
    text = "*System\n0, 7, 0, 0, 8, 0\n*Node\n*Include, input=nodes.txt\n*INCLUDE,INPUT=Rest.inp"
    domain = read_mesh(written(tmp_path / "a.inp", text))
    assert len(domain.cells("BOTH")) == 2
    assert centres(domain, "TOP")[:, 0] == approx([-1, -1])
    assert centres(domain, "FLOOR")[:, 0] == approx([0, 0])
    assert centres(domain, "JOINT")[0] == approx([-0.5, 8, 0])
    domain.dS("JOINT")


def test_a_node_set_on_the_boundary_has_no_interior_facets(tmp_path):
    domain = read_mesh(written(tmp_path / "a.inp", PLATE))
    assert np.array_equal(domain.facets("ALL"), domain.facets())


def test_what_is_left_out_draws_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="not defined, such as 99"):
        read_mesh(written(tmp_path / "a.inp", PLATE + "*Nset, nset=old\n1, 99\n"))
    with pytest.warns(UserWarning, match="1 element.* shells or beams"):
        read_mesh(
            written(tmp_path / "a.inp", PLATE + "*Node\n7, 3, 3\n*Element, type=B21\n9, 6, 7")
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLATE.replace("CPE4R", "COH2D4"), "COH2D4 are not supported"),
        (PLATE.replace("2, 5, 4", "2, 5, 5"), "repeat a corner"),
        (PLATE.replace("2, 5, 4", "2, 5"), "line 8 .* does not have the 4 nodes"),
        (PLATE.replace("2, 5, 4", "2, 5, 44"), "refers to 44"),
        (PLATE.replace("1.0D0", "<width>"), "line 1 is malformed.*<width>"),
        (PLATE.replace("NSET=ALL", "SYSTEM=C"), "SYSTEM= at line 1 is not supported"),
        (PLATE + "*NGEN\n1, 3\n", r"\*NGEN"),
        (PLATE + "*Node\n1, 5, 5\n", "defined twice"),
        (PLATE + "*Include, input=a.inp\n", "includes itself"),
        (PLATE + "*Include, input=absent.inp\n", "Cannot open .*absent.inp"),
        (PART[: PART.index("*Elset")], "cut short"),
        (ASSEMBLY.replace("part=Brick", "part=Other"), "refers to 'OTHER'"),
    ],
)
def test_abaqus_refusals(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_mesh(written(tmp_path / "a.inp", text))


def card(form, name, *fields):
    count = 4 if form == "large" else 8
    rows = [fields[start : start + count] for start in range(0, len(fields), count)]
    first, later = {"large": (name + "*", "*"), "marked": (name, "+A")}.get(form, (name, ""))
    lines = []
    for head, row in zip([first] + [later] * len(rows), rows, strict=False):
        if form in ("free", "tabs"):
            lines.append(("," if form == "free" else "\t").join([head, *map(str, row)]))
        else:
            line = f"{head:8}" + "".join(f"{field:>{64 // count}}" for field in row)
            lines.append(f"{line:72}+A" if form == "marked" else line + " $ a note, too")
    return "\n".join(lines) + "\n"


def bulk(cards, forms=("free",)):
    lines = [card(forms[i % len(forms)], *fields) for i, fields in enumerate(cards)]
    return f"SOL 101\nCEND\n  SPC = 1\nBEGIN BULK\n{''.join(lines)}ENDDATA\n"


GRIDS = [("GRID", i, "", f"{x}.", f"{y}0.-1", f".{z}D+1") for i, (x, y, z) in enumerate(BRICK, 1)]
HEXA = ("CHEXA", 70, 4, *range(1, 9))


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    st.permutations([*GRIDS, HEXA, ("SPC1", 1, 123, 1, "THRU", 4), ("CONM2", 9, 1, "", "1.")]),
    st.lists(st.sampled_from(["small", "marked", "large", "free", "tabs"]), min_size=1),
)
def test_nastran_cards_in_any_order_and_form(tmp_path_factory, cards, forms):
    text = bulk([*cards, ("PLOAD4", 2, 70, "1.", "", "", "", 2, 7)], forms)
    domain = read_mesh(written(tmp_path_factory.mktemp("deck") / "a.dat", text))
    assert total(domain) == approx(6)
    assert len(domain.cells(4)) == 1
    assert centres(domain, "spc:1") == approx(np.array([[0.5, 1, 0]]))
    assert centres(domain, "pload:2") == approx(np.array([[1, 1, 1.5]]))


def test_a_pressure_on_each_face_of_a_tetrahedron(tmp_path):
    faces = list(combinations({1, 2, 4, 5}, 3))
    loads = [("PLOAD4", i, 1, "1.", "", "", "", f[0], 12 - sum(f)) for i, f in enumerate(faces)]
    written(tmp_path / "Grids.blk", "".join(card("small", *grid).lower() for grid in GRIDS))
    text = bulk([("CTETRA", 1, "", 1, 2, 4, 5), *loads]).replace(
        "ENDD", "include 'Grids.blk'\nENDD"
    )
    domain = read_mesh(written(tmp_path / "a.bdf", text))
    for i, face in enumerate(faces):
        assert centres(domain, f"pload:{i}")[0] == approx(BRICK[np.array(face) - 1].mean(0))


def test_nodes_in_nested_and_cylindrical_systems(tmp_path):
    polar = [(1, 0), (2, 0), (2, 90), (1, 90)]
    cards = [
        ("CORD2R", 1, "", "5.", "0.", "0.", "5.", "0.", "1.", "5.", "1.", "0."),
        ("CORD2C", 2, 1, "1.", "0.", "0.", "1.", "0.", "1.", "2.", "0.", "0."),
        *(("GRID", i, 2, f"{r}.", f"{angle}.") for i, (r, angle) in enumerate(polar, 1)),
        ("CQUAD4", 1, 1, 1, 2, 3, 4, "30.", "0.1"),
    ]
    x = read_mesh(written(tmp_path / "a.nas", bulk(cards))).mesh.geometry.x[:, :2]
    assert sorted(x.round(12).tolist()) == [[3, 1], [4, 1], [5, 2], [5, 3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (bulk([*GRIDS, HEXA, ("CPENTA", 2, 1, 1, 2, 3, 5, 6, 7)]), "CPENTA are not supported"),
        (bulk([*GRIDS[1:], HEXA]), "CHEXA at line 12 refers to 1"),
        (bulk([*GRIDS, ("CTETRA", 1, 1, 1, 2, 4, 5, "", 3)]), "not all mid-side"),
        (bulk([*GRIDS, HEXA, ("GRID", 9, 3, "1.")]), "coordinate system 3"),
        (bulk([*GRIDS, HEXA, ("=", "*1")]), "repeats a card"),
        (bulk([*GRIDS, HEXA], ["marked"]).replace("\n+A", "\n+B"), "continues another card"),
        (bulk([*GRIDS, HEXA]).replace("ENDDATA", "CROD 1 2 3 4\nENDDATA"), "their columns"),
        (bulk([*GRIDS, HEXA]).replace("ENDDATA", ""), "cut short"),
        (bulk([*GRIDS, HEXA]).replace("ENDDATA", "BEGIN SUPER=1"), "further model"),
    ],
)
def test_nastran_refusals(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_mesh(written(tmp_path / "a.bdf", text))
