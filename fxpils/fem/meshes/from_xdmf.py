"""XDMF files, as DOLFINx and meshio write them, as raw meshes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, parse

import h5py
import numpy as np
from basix import CellType
from dolfinx.cpp.io import perm_vtk
from dolfinx.mesh import to_type

from fxpils.errors import InputError
from fxpils.fem.meshes.raw import Block, Group, RawMesh, find_rows, unsupported

# Each of XDMF's topologies: its shape, degree and number of nodes.
TOPOLOGIES = {
    "polyvertex": (CellType.point, 1, 1),
    "polyline": (CellType.interval, 1, 2),
    "edge_3": (CellType.interval, 2, 3),
    "triangle": (CellType.triangle, 1, 3),
    "triangle_6": (CellType.triangle, 2, 6),
    "quadrilateral": (CellType.quadrilateral, 1, 4),
    "quadrilateral_8": (CellType.quadrilateral, 2, 8),
    "quadrilateral_9": (CellType.quadrilateral, 2, 9),
    "tetrahedron": (CellType.tetrahedron, 1, 4),
    "tetrahedron_10": (CellType.tetrahedron, 2, 10),
    "hexahedron": (CellType.hexahedron, 1, 8),
    "hexahedron_27": (CellType.hexahedron, 2, 27),
}
# The code that precedes each element of a mixed topology.
CODES = dict(zip((1, 2, 34, 4, 36, 5, 37, 35, 6, 38, 9, 50), TOPOLOGIES, strict=True))
RUN = 4096  # elements of a mixed topology that are looked at in one step


def read_xdmf(path: Path, facets: Path | None) -> RawMesh:
    points = None
    blocks: list[Block] = []
    for file in [path, facets] if facets else [path]:
        try:
            grids = parse(file).findall("Domain/Grid[Topology]")
            if not grids:
                raise ValueError("it has no grid with a topology")
            for grid in grids:
                geometry = grid.find("Geometry")
                # A grid of DOLFINx's mesh tags has no points of its own.
                own = points if geometry is None else _points(geometry, file)
                if own is None:
                    raise ValueError("it has no points; a file of tags goes in facets=")
                points = own if points is None else points
                same = np.array_equal(own, points)
                renumber = np.arange(len(own)) if same else find_rows(own, points)
                if (renumber < 0).any():
                    raise InputError(f"{file} has points off the mesh. Export one mesh with tags.")
                blocks += _blocks(grid, file, renumber)
        except InputError:
            raise
        except (ParseError, ValueError, LookupError) as error:
            raise InputError(
                f"{file.name} is not an XDMF mesh ({error}). Write it with DOLFINx or meshio."
            ) from error
    assert points is not None
    return _with_group_names(points, blocks)


def _array(parent: Element, file: Path) -> np.ndarray:
    item = parent.find("DataItem")
    if item is None:
        raise ValueError(f"its {parent.tag} has no data")
    text, storage = (item.text or "").strip(), item.get("Format", "XML")
    if storage == "XML":
        shape = [int(length) for length in item.attrib["Dimensions"].split()]
        return np.array(text.split(), dtype=float).reshape(shape)
    if storage != "HDF":
        raise ValueError(f"its data is stored as {storage}, not as HDF or XML")
    name, _, dataset = text.rpartition(":/")
    try:
        with h5py.File(file.parent / name) as data:
            return data[dataset][()]
    except OSError as error:
        raise InputError(
            f"its data, {file.parent / name}, is missing, damaged or still open for writing. "
            "Keep the two files together, under the names that they were written with."
        ) from error


def _points(geometry: Element, file: Path) -> np.ndarray:
    gdim = {"XY": 2, "XYZ": 3}[geometry.get("GeometryType", "XYZ")]
    return np.pad(_array(geometry, file).astype(float).reshape(-1, gdim), [(0, 0), (0, 3 - gdim)])


def _blocks(grid: Element, file: Path, renumber: np.ndarray) -> Iterator[Block]:
    """The grid's elements, and again those of each tag, in a group named after the tags."""
    tags = _tags(grid, file)
    start = 0
    for kind, nodes in _elements(grid.findall("Topology")[0], file):
        if nodes.min() < 0 or nodes.max() >= len(renumber):
            raise ValueError("its cells refer to points that it lacks")
        shape, degree, count = TOPOLOGIES[kind]
        if count > 1:
            nodes = nodes[
                :, perm_vtk(to_type(shape.name), 9 if kind.endswith("_8") else count)[:count]
            ]
        block = Block(shape, degree, renumber[nodes])
        yield block
        for name, values in tags.items():
            values = values[start + np.arange(len(nodes))]
            order = np.argsort(values, kind="stable")
            numbers, starts = np.unique(values[order], return_index=True)
            for number, rows in zip(numbers, np.split(order, starts[1:]), strict=True):
                group = Group(block.dim, int(number), name)
                yield replace(block, nodes=block.nodes[rows], groups=(group,))
        start += len(nodes)


def _tags(grid: Element, file: Path) -> dict[str, np.ndarray]:
    """The attributes that give each element a whole number, less gmsh's bookkeeping."""
    tags = {}
    for attribute in grid.findall("Attribute[@Center='Cell']"):
        name, values = attribute.get("Name", ""), _array(attribute, file)
        bookkeeping = name.startswith("gmsh:") and name != "gmsh:physical"
        if not bookkeeping and values.size == len(values) and (values % 1 == 0).all():
            tags[name] = values.ravel()
    return tags


def _elements(topology: Element, file: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Runs of elements of one topology, in the file's order."""
    name = topology.get("TopologyType") or topology.attrib["Type"]
    data = _array(topology, file).astype(np.int64)
    if name.lower() != "mixed":
        if name.lower() not in TOPOLOGIES:
            raise unsupported(repr(name))
        if data.size:
            count = TOPOLOGIES[name.lower()][2]
            if data.ndim == 2 and data.shape[1] != count:
                raise unsupported(f"{name!r} with {data.shape[1]} nodes")
            yield name.lower(), data.reshape(-1, count)
        return
    data = data.ravel()
    while len(data):
        if data[0] not in CODES:
            raise unsupported(f"{data[0]} in XDMF's numbering")
        kind = CODES[data[0]]
        header = 2 if kind.startswith("poly") else 1  # these also give their number of nodes
        width = header + TOPOLOGIES[kind][2]
        codes = data[: RUN * width : width]
        length = np.argmax(np.append(codes != data[0], True))
        yield kind, data[: length * width].reshape(length, width)[:, header:]
        data = data[length * width :]


def _with_group_names(points: np.ndarray, blocks: list[Block]) -> RawMesh:
    """XDMF's groups go by number; where two sets of tags share one, also by `tags:number`."""
    groups = {group for block in blocks for group in block.groups}
    uses = Counter((group.dim, group.number) for group in groups)
    named = {
        g: g._replace(name=f"{g.name}:{g.number}" if uses[g.dim, g.number] > 1 else "")
        for g in groups
    }
    blocks = [replace(block, groups=tuple(named[g] for g in block.groups)) for block in blocks]
    return RawMesh(points, blocks, sorted(named.values()))
