"""The input files of Abaqus and CalculiX as raw meshes.

meshio silently ignores instances and surfaces, and puts every part on the nodes of the last.
"""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from basix import CellType
from scipy.spatial.transform import Rotation

from fxpils.errors import InputError
from fxpils.meshes.decks import Place, among, axes, included, numbered_lines, reading, real, sides
from fxpils.meshes.raw import RawMesh, dimension
from fxpils.meshes.sets import Sets, grouped, unusable

SOLID = r"(?:(?:C|DC|DCC|AC|EC|EMC|FC|Q)3D|SC|CSS)"
PLANE = r"(?:CPS|CPEG?|(?:C|CG|DC|DCC|AC)AX|(?:DC|DCC|AC|EMC)2D)"
SHELL = r"(?:D?S|STRI|(?:M|R|SFM)3D)"
LINE = r"(?:(?:T|R|RB)[23]D|(?:DC|DCC|AC)1D|RAX)"
# Patterns for the start of a type's name, each with its shape and number of nodes.
TYPES = [
    *((f"{SOLID}{n}", CellType.tetrahedron, n) for n in (4, 10)),
    *((f"{SOLID}{n}", CellType.hexahedron, n) for n in (8, 20)),
    *((f"(?:{PLANE}|{SHELL}){n}", CellType.triangle, n) for n in (3, 6)),
    *((f"(?:{PLANE}|{SHELL}){n}", CellType.quadrilateral, n) for n in (4, 8, 9)),
    (f"{LINE}2|(?:B|PIPE)[23][13]|SAX1", CellType.interval, 2),
    (f"{LINE}3|(?:B|PIPE)[23]2|SAX2", CellType.interval, 3),
]
WITHOUT_EXTENT = re.compile("MASS|ROTARYI|HEATCAP|SPRING|DASHPOT|CONN|JOINT|DCOUP|D?GAP")
GENERATORS = {"NGEN", "NFILL", "NCOPY", "NMAP", "ELGEN", "ELCOPY", "IMPORT"}
FIELD = re.compile(r'(?:"[^"]*"|[^,"])+')
MORE_OPTIONS = re.compile(r"[a-z ]+=|(?:generate|internal|unsorted)\b", re.IGNORECASE)


@dataclass
class Card:
    """A keyword line and the data lines below it."""

    keyword: str
    options: dict[str, str]
    place: Place
    lines: list[str] = field(default_factory=list)

    def option(self, name: str) -> str:
        if not self.options.get(name):
            raise ValueError(f"it lacks {name}=")
        return self.options[name]

    def rows(self) -> Iterator[list[str]]:
        for line in self.lines:
            fields = FIELD.findall(line) if '"' in line else line.rstrip(", \t").split(",")
            yield [text.replace('"', "").strip() for text in fields]

    def numbers(self) -> list[np.ndarray]:
        return [np.array([real(text) for text in row]) for row in self.rows()]


class Element(NamedTuple):
    shape: CellType
    nodes: list[int]
    is_shell: bool

    def sides(self) -> list[list[int]]:
        return sides(self.shape, self.nodes)


class Numbering:
    """The nodes or the elements of one instance: their indices in the mesh, by label and by set."""

    def __init__(self) -> None:
        self.labels: dict[int, list[int]] = {}  # no index for a spring or a mass
        self.sets: dict[str, list[int]] = {}
        self.names: dict[str, str] = {}  # Abaqus ignores case; groups keep the first spelling

    def extend(self, name: str, members: Iterable[int]) -> None:
        self.names.setdefault(name.upper(), name)
        self.sets.setdefault(name.upper(), []).extend(list(members))

    def find(self, key: str) -> list[int]:
        return self.labels[int(key)] if key.isdigit() else self.sets[key.upper()]


class Model:
    """The mesh so far. The instance "" is the assembly, or all of a deck that has none."""

    def __init__(self) -> None:
        self.points: list[np.ndarray] = []
        self.elements: list[Element] = []
        self.faces: dict[tuple[str, str], list[list[int]]] = defaultdict(list)
        self.numberings: dict[tuple[str, str], Numbering] = defaultdict(Numbering)
        self.instances: dict[str, str] = {}

    def add(self, cards: list[Card], instance: str, move: Callable = np.asarray) -> None:
        """Read an instance's cards, in an order in which each follows what it refers to."""
        self.instances[instance.upper()], self.instance = instance, instance.upper()
        self.move, self.origin, self.axes = move, np.zeros(3), np.eye(3)
        self.__dict__.pop("_side_uses", None)
        for readers in (
            {"SYSTEM": self._system, "NODE": self._nodes},
            {"ELEMENT": self._elements},
            {"ELSET": self._set},
            {"NSET": self._set},
            {"SURFACE": self._surface},
        ):
            for card in (card for card in cards if card.keyword in readers):
                with reading(f"*{card.keyword}", card.place):
                    readers[card.keyword](card)

    def _own(self, kind: str) -> Numbering:
        return self.numberings[self.instance, kind]

    def _find(self, kind: str, key: str, instance: str = "") -> list[int]:
        """The members that a label or a set's name stands for, as in `7` or `Bolt-1.Head`."""
        prefix, _, rest = key.partition(".")
        if rest and prefix.upper() in self.instances:
            instance, key = prefix, rest
        return self.numberings[instance.upper() or self.instance, kind].find(key)

    def _system(self, card: Card) -> None:
        given = [*card.numbers(), np.zeros(0), np.zeros(0)]
        origin, on_x = np.pad(given[0], (0, 6))[:6].reshape(2, 3)
        self.origin, self.axes = origin, np.eye(3)
        if len(given[0]) > 3:
            across = np.cross([0, 0, 1], on_x - origin)
            self.axes = axes(on_x - origin, given[1] - origin if len(given[1]) else across)

    def _nodes(self, card: Card) -> None:
        if card.options.get("SYSTEM", "R").upper() != "R":
            raise _not_followed(card, "*NODE with SYSTEM=")
        rows, nodes = list(card.rows()), self._own("NSET")
        local = np.reshape([[real(x) for x in [*row, "", ""][1:4]] for row in rows], (-1, 3))
        indices = range(len(self.points), len(self.points) + len(rows))
        self.points.extend(self.move(self.origin + local @ self.axes))
        for row, index in zip(rows, indices, strict=True):
            (known,) = nodes.labels.setdefault(int(row[0]), [index])
            if known != index and (self.points[known] != self.points[index]).any():
                raise ValueError(f"node {row[0]} is defined twice")
        if "NSET" in card.options:
            nodes.extend(card.option("NSET"), (nodes.labels[int(row[0])][0] for row in rows))

    def _elements(self, card: Card) -> None:
        name, start, own = card.option("TYPE").upper(), len(self.elements), self._own("ELSET")
        if WITHOUT_EXTENT.match(name):
            own.labels.update((int(row[0]), []) for row in card.rows() if row[0].isdigit())
        else:
            kinds = [kind for pattern, *kind in TYPES if re.match(pattern, name)]
            if not kinds:
                raise unusable(name)
            (shape, count), is_shell = kinds[0], bool(re.match(SHELL + r"\d", name))
            fields: list[str] = []
            for row in card.rows():
                if len(fields := fields + row) <= count:
                    continue
                # A beam may name one more node, which orients it.
                if len(fields) > 1 + count + (shape == CellType.interval):
                    break
                nodes = [self._find("NSET", key)[0] for key in fields[1 : count + 1]]
                own.labels[int(fields[0])], fields = [len(self.elements)], []
                # The middle one of a line's three nodes comes last in VTK.
                nodes = nodes[::2] + nodes[1::2] if shape == CellType.interval else nodes
                self.elements.append(Element(shape, nodes, is_shell))
            if fields:
                raise ValueError(f"element {fields[0]} does not have the {count} nodes of {name}")
        if "ELSET" in card.options:
            own.extend(card.option("ELSET"), range(start, len(self.elements)))

    def _set(self, card: Card) -> None:
        kind, instance = card.keyword, card.options.get("INSTANCE", "")
        name, members, missing = card.option(kind), [], []
        if instance and instance.upper() not in self.instances:
            raise KeyError(instance)
        for row in card.rows():
            if "GENERATE" in card.options:
                first, last, step = map(int, [*row, "1"][:3])
                labels = self.numberings[instance.upper() or self.instance, kind].labels
                members += [
                    i for n in among(range(first, last + 1, step), labels) for i in labels[n]
                ]
                continue
            for key in filter(None, row):
                try:
                    members += self._find(kind, key, instance)
                except KeyError:
                    missing.append(key)
        if kind == "NSET" and "ELSET" in card.options:
            elements = self._find("ELSET", card.option("ELSET"), instance)
            members += [node for i in elements for node in self.elements[i].nodes]
        if missing:
            warnings.warn(
                f"The set {name!r} at {card.place} lists {len(missing)} member(s) that are not "
                f"defined, such as {missing[0]}. They are left out.",
                stacklevel=2,
            )
        self._own(kind).extend(name, members)

    def _surface(self, card: Card) -> None:
        name, kind = card.option("NAME"), card.options.get("TYPE", "ELEMENT").upper()
        if kind not in ("NODE", "ELEMENT") or card.options.keys() & {"COMBINE", "CROP"}:
            return
        for key, side, *_ in ([*row, ""] for row in card.rows()):
            if kind == "NODE":
                self._own("NODE SURFACE").extend(name, self._find("NSET", key))
                continue
            for index in self._find("ELSET", key):
                element, side = self.elements[index], side.upper()
                if re.fullmatch(r"E\d" if element.is_shell else r"S\d", side):
                    self.faces[self.instance, name].append(element.sides()[int(side[1]) - 1])
                elif element.is_shell or element.shape == CellType.interval:
                    if side not in ("", "SPOS", "SNEG"):
                        raise ValueError(f"the side {side} of a shell or beam is not understood")
                    self._own("SURFACE").extend(name, [index])
                elif not side:
                    free = [s for s in element.sides() if self._side_uses[frozenset(s)] == 1]
                    self.faces[self.instance, name] += free
                else:
                    raise ValueError(f"the side {side} is none of S1, S2, ...")

    @cached_property
    def _side_uses(self) -> Counter:
        return Counter(frozenset(side) for element in self.elements for side in element.sides())

    def sets(self) -> Sets:
        """An instance's sets go by `instance.set`, or by `set` if no other instance has one."""
        owners = defaultdict(set)
        for (instance, _), numbering in self.numberings.items():
            for key in numbering.sets:
                owners[key].add(instance)
        for instance, name in self.faces:
            owners[name.upper()].add(instance)

        def full(instance: str, name: str) -> str:
            shared = instance and len(owners[name.upper()]) > 1
            return f"{self.instances[instance]}.{name}" if shared else name

        nodes: dict[str, list[int]] = {}
        elements: dict[str, list[int]] = {}
        # Abaqus/CAE builds a surface from one element set a side, such as _Top_S3.
        for (instance, kind), numbering in sorted(self.numberings.items(), key=_surfaces_last):
            target = nodes if kind.startswith("N") else elements
            for key, name in numbering.names.items():
                if not re.fullmatch(r"_.+_(S\d|E\d|SPOS|SNEG)(_\d+)?", key):
                    target[full(instance, name)] = numbering.sets[key]
        faces = {full(*key): faces for key, faces in self.faces.items()}
        return Sets(elements=elements, faces=faces, nodes=nodes)


def _surfaces_last(item: tuple[tuple[str, str], Numbering]) -> bool:
    return "SURFACE" in item[0][1]


def read_abaqus(path: Path) -> RawMesh:
    model = Model()
    parts, instances, assembly = _sections(_cards(numbered_lines(path)))
    for opening, *cards in instances:
        with reading("*INSTANCE", opening.place):
            part = parts[opening.option("PART").upper()]
            model.add(part + cards, opening.option("NAME"), _placement(opening))
    for opening, *cards in [] if instances else parts.values():
        model.add(cards, opening.options["NAME"])
    model.add(assembly, "")
    if not model.points:
        raise InputError("it has no *NODE, so it is no Abaqus mesh. Export the model as one.")
    _warn_of_several_bodies(model)
    kinds = groupby(model.elements, lambda element: (element.shape, len(element.nodes)))
    runs = [(shape, np.array([element.nodes for element in run])) for (shape, _), run in kinds]
    return grouped(np.array(model.points), runs, model.sets())


def _cards(lines: Iterator[tuple[Place, str]]) -> list[Card]:
    cards: list[Card] = []
    sources, continued = [lines], False
    while sources:
        place, text = next(sources[-1], (None, ""))
        text = text.strip()
        if place is None:
            sources.pop()
        elif text.startswith("**") or not text.strip(", \t"):
            continue
        elif text.startswith("*") or (continued and MORE_OPTIONS.match(text)):
            pairs = [option.partition("=") for option in FIELD.findall(text)]
            options = {k.replace(" ", "").upper(): v.strip().strip('"') for k, _, v in pairs}
            if text.startswith("*"):
                cards.append(Card(next(iter(options))[1:].strip(), {}, place))
            card, continued = cards[-1], text.endswith(",")
            card.options.update(options)
            if "INPUT" in options and card.keyword in ("INCLUDE", "NODE", "ELEMENT"):
                sources.append(included(options["INPUT"], place))
                if card.keyword == "INCLUDE":  # whose lines may go on with the card before it
                    cards.pop()
        elif cards:
            cards[-1].lines.append(text)
            continued = False
    return cards


def _sections(cards: list[Card]) -> tuple[dict[str, list[Card]], list[list[Card]], list[Card]]:
    """The cards of each part, of each instance, and the rest."""
    parts: dict[str, list[Card]] = {}
    instances: list[list[Card]] = []
    assembly: list[Card] = []
    section = assembly
    for card in cards:
        if card.keyword in GENERATORS:
            raise _not_followed(card, f"*{card.keyword}")
        if card.keyword == "PART":
            with reading("*PART", card.place):
                section = parts[card.option("NAME").upper()] = []
        elif card.keyword == "INSTANCE":
            instances.append(section := [])
        section.append(card)
        if card.keyword in ("ENDPART", "ENDINSTANCE"):
            section = assembly
    if section is not assembly:
        raise InputError(
            f"the file is cut short: *{section[0].keyword} has no *END. Export it again."
        )
    return parts, instances, assembly


def _placement(instance: Card) -> Callable[[np.ndarray], np.ndarray]:
    """An instance is moved first, and then turned about the axis through two points."""
    shift, *turn = instance.numbers() or [np.zeros(3)]
    shift = np.pad(shift, (0, 3 - len(shift)))
    if not turn:
        return lambda points: points + shift
    start, axis, angle = turn[0][:3], turn[0][3:6] - turn[0][:3], turn[0][6]
    rotation = Rotation.from_rotvec(angle * axis / np.linalg.norm(axis), degrees=True).as_matrix()
    return lambda points: (points + shift - start) @ rotation.T + start


def _not_followed(card: Card, what: str) -> InputError:
    return InputError(
        f"{what} at {card.place} is not supported. Import the deck into Abaqus/CAE and write it "
        "again, which lists every node and element."
    )


def _warn_of_several_bodies(model: Model) -> None:
    dims = {
        instance: max((dimension(model.elements[i].shape) for i in indices), default=0)
        for (instance, kind), numbering in model.numberings.items()
        if kind == "ELSET"
        for indices in [[i for found in numbering.labels.values() for i in found]]
    }
    bodies = [model.instances[key] for key, dim in dims.items() if dim == max(dims.values()) > 0]
    if len(bodies) > 1:
        warnings.warn(
            f"The instances {', '.join(bodies)} share no nodes, and ties and contact are not read, "
            "so they are separate bodies. To join them, merge them into one part in Abaqus.",
            stacklevel=2,
        )
