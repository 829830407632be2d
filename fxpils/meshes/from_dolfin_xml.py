"""Legacy FEniCS's XML meshes and markers as raw meshes.

meshio drops the markers within a mesh's file, and cannot read those of facets beside it.
"""

import gzip
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, parse

import numpy as np
from basix import CellType

from fxpils.errors import InputError
from fxpils.meshes.raw import RawMesh, label_rows
from fxpils.meshes.sets import Sets, grouped, unusable

SIMPLICES = [CellType.point, CellType.interval, CellType.triangle, CellType.tetrahedron]
UNMARKED = 2**64 - 1


def read_dolfin_xml(path: Path, tag_files: Sequence[Path] | None) -> RawMesh:
    if tag_files is None:  # those that dolfin-convert writes
        stem, dot, suffix = path.name.rpartition(".xml")
        names = [f"{stem}_{kind}_region{dot}{suffix}" for kind in ("physical", "facet")]
        tag_files = [path.with_name(name) for name in names if path.with_name(name).exists()]
    try:
        return _read({file.name: _root(file) for file in [path, *tag_files]})
    except InputError:
        raise
    except (ParseError, ValueError, LookupError, EOFError, gzip.BadGzipFile) as error:
        raise InputError(
            f"this is not a mesh with markers in DOLFIN's XML ({error}). Write it again."
        ) from error


def _root(file: Path) -> Element:
    with (gzip.open if file.suffix.lower() == ".gz" else open)(file, "rb") as stream:
        return parse(stream).getroot()


def _columns(items: list[Element], keys: Sequence[str], dtype: type = int) -> np.ndarray:
    values = [[dtype(item.attrib[key]) for key in keys] for item in items]
    return np.array(values, dtype=dtype).reshape(-1, len(keys))


def _by_index(items: list[Element], keys: Sequence[str], dtype: type = int) -> np.ndarray:
    indices = _columns(items, ["index"])[:, 0]
    if not np.array_equal(np.sort(indices), np.arange(len(items))):
        raise ValueError("its indices have gaps")
    return _columns(items, keys, dtype)[np.argsort(indices)]


def _read(roots: dict[str, Element]) -> RawMesh:
    mesh = next(iter(roots.values())).find("mesh")
    if mesh is None:
        raise InputError("it has no mesh. A file of markers goes in facets=.")
    kind, names = mesh.attrib["celltype"], [shape.name for shape in SIMPLICES]
    if kind not in names:
        raise unusable(f"{kind!r} in DOLFIN's XML")
    points = _by_index(mesh.findall("vertices/vertex"), "xyz"[: int(mesh.attrib["dim"])], float)
    corners = [f"v{i}" for i in range(names.index(kind) + 1)]
    cells = np.sort(_by_index(mesh.findall("cells/*"), corners))  # as DOLFIN orders them
    found = list(_markers(roots, cells))
    runs = [cells, *(nodes for _, nodes, _ in found)]
    ends = np.cumsum([len(nodes) for nodes in runs])
    tags: dict[str, np.ndarray] = {}
    for (name, _, values), end in zip(found, ends[1:], strict=True):
        tags.setdefault(name, np.full(ends[-1], UNMARKED, object))[end - len(values) : end] = values
    return grouped(points, [(SIMPLICES[nodes.shape[1] - 1], nodes) for nodes in runs], Sets(tags))


def _markers(
    roots: dict[str, Element], cells: np.ndarray
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each collection's name, the corners of what it marks, and its values."""
    tdim, regions = cells.shape[1] - 1, np.zeros(len(cells), dtype=object)
    found = [
        (file.partition(".")[0], item)
        for file, root in roots.items()
        for item in [*root.iter("mesh_value_collection"), *root.iterfind("mesh_function[entity]")]
    ]
    if empty := [f for f in list(roots)[1:] if f.partition(".")[0] not in dict(found)]:
        raise InputError(f"{empty[0]} has no markers. Give a MeshFunction's file.")
    for name, item in sorted(found, key=lambda pair: -int(pair[1].attrib["dim"])):
        if item.get("type") not in ("uint", "size_t", "int"):
            continue  # data, such as a modulus
        dim, entries = int(item.attrib["dim"]), list(item)
        values = np.array([int(entry.attrib["value"]) for entry in entries], dtype=object)
        # DOLFIN numbers a cell's edges and faces by the corners that they lack.
        local = list(combinations(range(tdim + 1), dim + 1))[:: -1 if dim else 1]
        entities = cells[:, local]
        if item.tag == "mesh_value_collection":
            indices, within = _columns(entries, ["cell_index", "local_entity"]).T
            nodes = entities[indices, within]
        elif dim in (0, tdim):
            indices = _columns(entries, ["index"])[:, 0]
            nodes = cells[indices] if dim else indices[:, None]
        else:
            values = values[np.argsort(_columns(entries, ["index"])[:, 0])]
            nodes = _numbered_facets(entities, values, regions, name)
        if dim == tdim:
            regions[indices] = values
        yield name, nodes, values


def _numbered_facets(
    entities: np.ndarray, values: np.ndarray, regions: np.ndarray, name: str
) -> np.ndarray:
    """The facets in the order in which the DOLFIN that wrote the values had numbered them.

    The file does not record it: later versions sort facets by their corners, and earlier ones
    count them cell by cell. In the right order, marked facets bound the mesh or its regions.
    """
    rows = entities.reshape(-1, entities.shape[2])
    labels = label_rows(rows[:, ::-1])
    _, first, uses = np.unique(labels, return_index=True, return_counts=True)
    region = np.repeat(regions, entities.shape[1])
    bounding = uses == 1
    bounding[labels[region != region[first][labels]]] = True
    marked = (values != 0) & (values != UNMARKED)
    orders = [np.arange(len(first)), np.argsort(first)] if len(values) == len(first) else []
    fitting = [order for order in orders if bounding[order[marked]].all()]
    if (
        entities.shape[1] != entities.shape[2] + 1
        or len({o[marked].tobytes() for o in fitting}) != 1
    ):
        raise InputError(
            f"{name} lists facets or edges by DOLFIN's own numbers, which could not be recovered. "
            "Read it in legacy FEniCS and write it with XDMFFile, or leave it out with facets=[]."
        )
    return rows[first[fitting[0]]]
