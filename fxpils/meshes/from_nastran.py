"""Nastran's bulk data as raw meshes.

meshio silently ignores coordinate systems, included files, sets, supports and loads.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
from basix import CellType

from fxpils.errors import InputError
from fxpils.meshes.decks import Place, among, axes, included, numbered_lines, reading, real, sides
from fxpils.meshes.raw import RawMesh, dimension
from fxpils.meshes.sets import Sets, grouped, unusable

# Each card's shape, and its numbers of corners and of nodes at most.
ELEMENTS = {
    **dict.fromkeys(["CBAR", "CBEAM", "CROD", "CTUBE"], (CellType.interval, 2, 2)),
    **dict.fromkeys(["CTRIA3", "CTRIAR", "CPLSTN3", "CPLSTS3"], (CellType.triangle, 3, 3)),
    **dict.fromkeys(["CTRIA6", "CTRIAX", "CPLSTN6", "CPLSTS6"], (CellType.triangle, 3, 6)),
    **dict.fromkeys(["CQUAD4", "CQUADR", "CSHEAR"], (CellType.quadrilateral, 4, 4)),
    **dict.fromkeys(["CPLSTN4", "CPLSTS4"], (CellType.quadrilateral, 4, 4)),
    **dict.fromkeys(["CQUAD8", "CPLSTN8", "CPLSTS8"], (CellType.quadrilateral, 4, 8)),
    **dict.fromkeys(["CQUAD", "CQUAD9", "CQUADX"], (CellType.quadrilateral, 4, 9)),
    "CTETRA": (CellType.tetrahedron, 4, 10),
    "CHEXA": (CellType.hexahedron, 8, 20),
}
# Other cards of this form fill space too, and would leave holes.
CELL = re.compile(r"C(I?(TRI|TRA|QUAD|TET|HEX|PENT|PYR)|[TQ](\d|AXI|PS)|IF|GASK|AXIF|FLUID)")
HEXAHEDRON_AS_VTK = [*range(12), *range(16, 20), *range(12, 16)]
NO_PROPERTY = 2**63  # a tag that makes no group


@dataclass
class Card:
    name: str
    fields: list[str]
    place: Place

    def __getitem__(self, index: int) -> str:
        return self.fields[index] if index < len(self.fields) else ""

    def point(self, start: int) -> list[float]:
        return [real(self[index]) for index in range(start, start + 3)]


def is_nastran(path: Path) -> bool:
    """Tecplot's files end in .dat too."""
    return bool(re.search(rb"(?im)^\s*(BEGIN\s+BULK|GRID[*,\s])", path.read_bytes()))


def read_nastran(path: Path) -> RawMesh:
    cards = defaultdict(list)
    for card in _cards(_bulk(path)):
        if card.name not in ELEMENTS and CELL.match(card.name):
            raise unusable(card.name)
        cards[card.name].append(card)
    if not cards["GRID"]:
        raise InputError("it has no GRID, so it is no Nastran mesh. Export the model's bulk data.")
    points, nodes = _grids(cards)
    elements, properties = {}, []
    for name, (shape, corners, most) in ELEMENTS.items():
        for card in cards[name]:
            with reading(name, card.place):
                labels = [int(card[i] or 0) for i in range(2, 2 + most)]
                while len(labels) > corners and not labels[-1]:
                    labels.pop()
                if not all(labels):
                    raise ValueError("it lacks a corner, or some but not all mid-side nodes")
                if len(labels) == 20:
                    labels = [labels[i] for i in HEXAHEDRON_AS_VTK]
                if int(card[0]) in elements:
                    raise ValueError(f"element {card[0]} is defined twice")
                elements[int(card[0])] = shape, [nodes[label] for label in labels]
                properties.append(int(card[1] or NO_PROPERTY))
    sets = _sets(cards, nodes, elements)
    sets.tags["property"] = np.array(properties, dtype=np.uint64)
    kinds = groupby(elements.values(), lambda element: (element[0], len(element[1])))
    runs = [(shape, np.array([row for _, row in run])) for (shape, _), run in kinds]
    return grouped(points, runs, sets)


def _statements(lines: Iterator[tuple[Place, str]]) -> Iterator[tuple[Place, str]]:
    """The lines without comments, with those of included files in their place."""
    for place, text in lines:
        if found := re.match(r"(?i)\s*INCLUDE\b(.*)", text):
            name = found[1].partition("$")[0].strip()
            while name.count("'") == 1:  # a long name runs over several lines
                name += next(lines, (place, "'"))[1].strip()
            yield from _statements(included(name, place))
        elif (text := text.partition("$")[0].rstrip()) and not text.startswith(("//", "#")):
            yield place, text.upper()


def _bulk(path: Path) -> list[tuple[Place, str]]:
    """The lines of bulk data. A file that is made to be included has nothing else."""
    lines: list[tuple[Place, str]] = []
    begun = False
    for place, text in _statements(numbered_lines(path)):
        if text.lstrip().startswith("ENDDATA"):
            return lines
        if not text.lstrip().startswith("BEGIN"):
            lines.append((place, text))
        elif text.split() == ["BEGIN", "BULK"] and not begun:
            lines, begun = [], True
        else:
            raise InputError(f"{text!r} at {place} starts a further model. Export one at a time.")
    if begun:
        raise InputError("the file is cut short: it has no ENDDATA. Export it again.")
    return lines


def _cards(lines: list[tuple[Place, str]]) -> list[Card]:
    """A line holds eight fields of eight columns, four of sixteen after a `*`, or commas."""
    cards: list[Card] = []
    marker = ""  # by which a line names the one that continues it
    for place, text in lines:
        free = "," in text[:80]
        head, *fields = text.split(",") if free else [(text := text.expandtabs(8))[:8]]
        count = 4 if "*" in head else 8
        if not free:
            fields = [text[start : start + 64 // count] for start in range(8, 72, 64 // count)]
        fields = [field.strip() for field in fields]
        expected, marker = marker, "" if free else text[72:80].strip()
        if len(fields) == count + 1 and fields[-1][:1] in "+*":
            marker = fields.pop()
        fields += [""] * (-len(fields) % count if fields else count)
        name = head.strip()
        if name.startswith("="):
            raise InputError(f"{place} repeats a card with `=`. Export the model with all cards.")
        if name[:1] not in "+*":
            cards.append(Card(name.rstrip("* "), fields, place))
            if re.match(r"(GRID|C[A-Z]+\d?)\*?\s+\d", name):
                raise InputError(f"{place} has its fields out of their columns. Use commas there.")
        elif cards:
            wanted, given = expected[1:].strip(), name[1:].strip()
            if cards[-1].name in ELEMENTS and wanted and given and wanted != given:
                raise InputError(f"{place} continues another card. Put it just below its own.")
            cards[-1].fields += fields
    return cards


def _grids(cards: dict[str, list[Card]]) -> tuple[np.ndarray, dict[int, int]]:
    """The nodes in the basic coordinate system, and the index of each label."""
    systems = {}
    for card in cards["CORD2R"] + cards["CORD2C"] + cards["CORD2S"]:
        with reading(card.name, card.place):
            systems[int(card[0])] = card
    default = cards["GRDSET"][0][1] if cards["GRDSET"] else ""
    nodes: dict[int, int] = {}
    local, used = [], []
    for card in cards["GRID"]:
        with reading("GRID", card.place):
            local.append(card.point(2))
            used.append(int(card[1] or default or 0))
            known = nodes.setdefault(int(card[0]), len(local) - 1)
            if (local[known], used[known]) != (local[-1], used[-1]):
                raise ValueError(f"node {card[0]} is defined twice")
    points = np.array(local)
    for number in set(used):
        rows = np.equal(used, number)
        points[rows] = _in_basic_system(points[rows], number, systems)
    return points, nodes


def _in_basic_system(points: np.ndarray, number: int, systems: dict[int, Card]) -> np.ndarray:
    if number == 0:
        return points
    if number not in systems:
        raise InputError(
            f"no CORD2R, CORD2C or CORD2S defines the coordinate system {number}. Export the "
            "nodes in the basic system."
        )
    card, others = systems[number], {n: card for n, card in systems.items() if n != number}
    with reading(card.name, card.place):
        given = np.array([card.point(start) for start in (2, 5, 8)])
        origin, on_z, in_xz = _in_basic_system(given, int(card[1] or 0), others)
        z, x, y = axes(on_z - origin, in_xz - origin)
    r, theta, phi = points[:, 0], *np.radians(points[:, 1:].T)
    if card.name == "CORD2C":
        points = np.column_stack([r * np.cos(theta), r * np.sin(theta), points[:, 2]])
    elif card.name == "CORD2S":
        across = r * np.sin(theta)
        points = np.column_stack([across * np.cos(phi), across * np.sin(phi), r * np.cos(theta)])
    return origin + points @ [x, y, z]


def _sets(
    cards: dict[str, list[Card]],
    nodes: dict[int, int],
    elements: dict[int, tuple[CellType, list[int]]],
) -> Sets:
    """Nastran has no boundaries, but its supports, loads and sets show where they are."""
    positions = {label: index for index, label in enumerate(elements)}
    node_sets: dict[str, list[int]] = defaultdict(list)
    element_sets: dict[str, list[int]] = defaultdict(list)
    faces = defaultdict(list)
    for name in ("SPC", "SPC1", "FORCE", "SET3", "PLOAD4"):
        for card in cards[name]:
            group = f"{name.rstrip('134').lower()}:{card[0]}"
            with reading(name, card.place):
                if name == "SET3" and card[1] == "ELEM":
                    element_sets[group] += _listed(card.fields[2:], positions)
                elif name == "SPC1" or (name == "SET3" and card[1] == "GRID"):
                    node_sets[group] += _listed(card.fields[2:], nodes)
                elif name in ("SPC", "FORCE"):
                    node_sets[group] += _listed([card[1], card[4] * (name == "SPC")], nodes)
                elif name == "PLOAD4" and dimension(elements[int(card[1])][0]) == 3:
                    first, other = nodes[int(card[6])], nodes[int(card[7])]
                    faces[group].append(_loaded_face(*elements[int(card[1])], first, other))
                elif name == "PLOAD4":
                    through = card.fields[6:8] if card[6] == "THRU" else []
                    element_sets[group] += _listed([card[1], *through], positions)
    return Sets(elements=element_sets, faces=faces, nodes=node_sets)


def _listed(fields: list[str], indices: dict[int, int]) -> list[int]:
    """The indices of labels such as `1 4 THRU 9`. Some may be unused, or of springs."""
    labels: list[int] = []
    words = iter(filter(None, fields))
    for word in words:
        if word == "THRU":
            labels += among(range(labels[-1] + 1, int(next(words, "")) + 1), indices)
        else:
            labels.append(int(word))
    return [indices[label] for label in labels if label in indices]


def _loaded_face(shape: CellType, nodes: list[int], first: int, other: int) -> list[int]:
    """PLOAD4 names a tetrahedron's corner off the face, or a diagonal of a hexahedron's."""
    on_face = shape == CellType.hexahedron
    faces = [face for face in sides(shape, nodes) if first in face and (other in face) == on_face]
    if len(faces) != 1:
        raise ValueError("its two nodes do not single out a face")
    return faces[0]
