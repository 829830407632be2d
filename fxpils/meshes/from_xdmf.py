"""XDMF files, as DOLFINx, legacy FEniCS and meshio write them, as raw meshes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, parse

import h5py
import numpy as np
import scipy.sparse as sp
from basix import CellType

from fxpils.errors import InputError
from fxpils.meshes.raw import Block, RawMesh, find_rows, unsupported
from fxpils.meshes.sets import from_vtk_order, tagged, tags_among, with_tag_names

# Each of XDMF's topologies: its shape and number of nodes.
TOPOLOGIES = {
    "polyvertex": (CellType.point, 1),
    "polyline": (CellType.interval, 2),
    "edge_3": (CellType.interval, 3),
    "triangle": (CellType.triangle, 3),
    "triangle_6": (CellType.triangle, 6),
    "quadrilateral": (CellType.quadrilateral, 4),
    "quadrilateral_8": (CellType.quadrilateral, 8),
    "quadrilateral_9": (CellType.quadrilateral, 9),
    "tetrahedron": (CellType.tetrahedron, 4),
    "tetrahedron_10": (CellType.tetrahedron, 10),
    "hexahedron": (CellType.hexahedron, 8),
    "hexahedron_27": (CellType.hexahedron, 27),
    "triangle_10": (CellType.triangle, 10),
    "quadrilateral_16": (CellType.quadrilateral, 16),
    "tetrahedron_20": (CellType.tetrahedron, 20),
}
# The code that precedes each element of a mixed topology. DOLFINx's cubic cells have none.
CODES = dict(zip((1, 2, 34, 4, 36, 5, 37, 35, 6, 38, 9, 50), TOPOLOGIES, strict=False))
RUN = 4096  # elements of a mixed topology that are looked at in one step


@dataclass(eq=False)
class Grid:
    """A mesh or a set of tags. DOLFINx's tags have no points, only a pointer to a mesh's."""

    name: str
    points: np.ndarray
    blocks: list[Block]
    pointer: str

    @property
    def is_mesh(self) -> bool:
        return len(self.points) > 0


def read_xdmf(path: Path, tag_files: Sequence[Path], name: str | None) -> RawMesh:
    grids = _grids(path)
    meshes = [grid for grid in grids if grid.is_mesh]
    mesh = _choose(meshes, name)
    blocks = []
    for grid in grids:
        if grid is mesh or (not grid.is_mesh and mesh in _owners(grid, grids)):
            blocks += grid.blocks
        elif grid.is_mesh and _is_part(grid, mesh):
            blocks += _moved(grid.blocks, grid.points, mesh)
    for file in tag_files:
        blocks += _from_facet_file(file, mesh, meshes)
    if not _within(blocks, mesh.points):
        raise InputError("its tags refer to points that the mesh lacks. Write them again.")
    blocks = with_tag_names(blocks, {})
    return RawMesh(mesh.points, blocks, sorted({g for block in blocks for g in block.groups}))


def _choose(meshes: list[Grid], name: str | None) -> Grid:
    if not meshes:
        raise InputError("it has no points. A file of tags goes in facets=.")
    for mesh in meshes if name is None else []:
        if all(other is mesh or _is_part(other, mesh) for other in meshes):
            return mesh
    names = [mesh.name for mesh in meshes]
    if name is None or name not in names:
        cause = "it holds several meshes" if name is None else f"it has no mesh {name!r}"
        raise InputError(f"{cause}. Choose one of {names} with name=.")
    if names.count(name) > 1:
        raise InputError(f"several meshes are called {name!r}. Set mesh.name before writing each.")
    return meshes[names.index(name)]


def _owners(tags: Grid, grids: list[Grid]) -> list[Grid]:
    """The meshes whose numbering a grid of tags uses. DOLFINx's default pointer names none."""
    meshes = [grid for grid in grids if grid.is_mesh]
    named = re.findall(r"""@Name=(['"])(.*?)\1""", tags.pointer)
    meshes = [mesh for mesh in meshes if named and mesh.name == named[-1][1]] or meshes
    if len(meshes) == 1 or not tags.blocks:
        return meshes
    owners = [mesh for mesh in meshes if _fit(tags.blocks, mesh)]
    # Where each mesh is followed by tags, those are its own.
    if not any(grid.is_mesh and after.is_mesh for grid, after in pairwise([*grids, meshes[0]])):
        earlier = [grid for grid in grids[: grids.index(tags)] if grid.is_mesh]
        owners = [mesh for mesh in earlier[-1:] if mesh in owners] or owners
    nodes = np.concatenate([block.nodes.ravel() for block in tags.blocks])
    if len({owner.points[nodes].tobytes() for owner in owners}) != 1:
        raise InputError(
            f"the tags {tags.name!r} do not say which of {[mesh.name for mesh in meshes]} they "
            "belong to. Give write_meshtags its geometry_xpath, or write one mesh to a file."
        )
    return owners


def _from_facet_file(file: Path, mesh: Grid, meshes: list[Grid]) -> Iterator[Block]:
    """Its elements in the mesh's numbering. It may hold a copy of the mesh with another one."""
    grids = _grids(file)
    context = grids if any(grid.is_mesh for grid in grids) else meshes + grids
    tdim = max((block.dim for block in mesh.blocks), default=0)
    for grid in grids:
        owners = [grid] if grid.is_mesh else _owners(grid, context)
        points = mesh.points if mesh in owners else owners[0].points
        if _within(grid.blocks, points):
            blocks = _moved(grid.blocks, points, mesh)
            if _within(blocks, mesh.points) and _fit([b for b in blocks if b.dim >= tdim], mesh):
                yield from blocks
                continue
        raise InputError(f"{file} has points or cells off the mesh. Export one mesh with tags.")


def _moved(blocks: list[Block], points: np.ndarray, mesh: Grid) -> list[Block]:
    """Blocks on other points, with the numbers of the mesh's points at the same places, or -1."""
    if np.array_equal(points, mesh.points):
        return blocks
    numbers = find_rows(points, mesh.points)
    return [replace(block, nodes=numbers[block.nodes]) for block in blocks]


def _is_part(grid: Grid, mesh: Grid) -> bool:
    """Whether a grid with points of its own only repeats some of the mesh's cells or facets."""
    return _fit(_moved(grid.blocks, grid.points, mesh), mesh)


def _within(blocks: list[Block], points: np.ndarray) -> bool:
    return all(block.nodes.min() >= 0 and block.nodes.max() < len(points) for block in blocks)


def _fit(blocks: list[Block], mesh: Grid) -> bool:
    """Whether every element is one of the mesh's, or lies in one that has more dimensions."""

    def incidence(block: Block) -> sp.csr_array:
        count, width = block.nodes.shape
        entries = np.ones(count * width), block.nodes.ravel(), width * np.arange(count + 1)
        return sp.csr_array(entries, (count, len(mesh.points)))

    def fits(block: Block) -> bool:
        width = block.nodes.shape[1]
        hosts = [
            incidence(host)
            for host in mesh.blocks
            if not host.groups
            and (host.dim > block.dim or (host.shape, host.degree) == (block.shape, block.degree))
        ]
        return bool(hosts) and (incidence(block) @ sp.vstack(hosts).T).max(axis=1).min() >= width

    return _within(blocks, mesh.points) and all(map(fits, blocks))


def _grids(file: Path) -> list[Grid]:
    try:
        root = parse(file)
        # A time series has the mesh in its first step.
        steps = root.findall("Domain/Grid[@CollectionType='Temporal']/Grid[Topology]")
        elements = root.findall("Domain/Grid[Topology]") or steps[:1]
        if not elements:
            raise ValueError("it has no grid with a topology")
        return [_grid(element, elements[0], file) for element in elements]
    except InputError:
        raise
    except (ParseError, ValueError, LookupError) as error:
        raise InputError(
            f"{file.name} is not an XDMF mesh ({error}). Write it with DOLFINx or meshio."
        ) from error


def _grid(element: Element, first: Element, file: Path) -> Grid:
    geometry, blocks = element.find("Geometry"), list(_blocks(element, file))
    if geometry is not None and "Reference" in geometry.attrib:  # as legacy FEniCS writes tags
        if (geometry.text or "").strip() != "/Xdmf/Domain/Grid/Geometry":
            raise ValueError("its points are a reference to another grid than the first")
        geometry = first.find("Geometry")
    points = np.empty((0, 3)) if geometry is None else _points(geometry, file)
    if geometry is not None and not _within(blocks, points):
        raise ValueError("its cells refer to points that it lacks")
    pointer = "".join(include.get("xpointer", "") for include in element.findall("{*}include"))
    return Grid(element.get("Name", ""), points, blocks, pointer)


def _array(parent: Element, file: Path) -> np.ndarray:
    item = parent.find("DataItem")
    if item is None:
        raise ValueError(f"its {parent.tag} has no data")
    text, storage = (item.text or "").strip(), item.get("Format", "XML")
    if storage == "XML":
        shape = [int(length) for length in item.attrib["Dimensions"].split()]
        values = np.array(text.split(), dtype=float).reshape(shape)
        kind = item.get("NumberType") or item.get("DataType", "Float")
        if kind == "Float":
            return values
        if (values == 2.0**64).any():  # the largest size_t, which no float holds
            return np.array(text.split(), dtype=np.uint64).reshape(shape)
        return values.astype(np.int64)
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


def _blocks(grid: Element, file: Path) -> Iterator[Block]:
    """The grid's elements, and again those of each tag, in a group named after the tags."""
    runs = list(_elements(grid.findall("Topology")[0], file))
    attributes = grid.findall("Attribute[@Center='Cell']")
    arrays = {item.get("Name", ""): _array(item, file).ravel() for item in attributes}
    count, start = sum(len(nodes) for _, nodes in runs), 0
    tags = tags_among({name: values for name, values in arrays.items() if len(values) == count})
    for kind, nodes in runs:
        block, rows = from_vtk_order(TOPOLOGIES[kind][0], nodes), slice(start, start + len(nodes))
        yield block
        yield from tagged(block, {name: values[rows] for name, values in tags.items()})
        start += len(nodes)


def _elements(topology: Element, file: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Runs of elements of one topology, in the file's order."""
    name = topology.get("TopologyType") or topology.attrib["Type"]
    data = _array(topology, file).astype(np.int64)
    if name.lower() != "mixed":
        if name.lower() not in TOPOLOGIES:
            raise unsupported(repr(name))
        if data.size:
            count = TOPOLOGIES[name.lower()][1]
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
        width = header + TOPOLOGIES[kind][1]
        codes = data[: RUN * width : width]
        length = np.argmax(np.append(codes != data[0], True))
        yield kind, data[: length * width].reshape(length, width)[:, header:]
        data = data[length * width :]
