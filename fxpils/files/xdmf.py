"""Fields as an XDMF time series, for ParaView."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree as ET

import h5py
import numpy as np
from numpy.typing import ArrayLike

from fxpils.core.cells import Nodes
from fxpils.core.spaces import Layout, Part
from fxpils.errors import InputError
from fxpils.files.container import new_hdf5
from fxpils.files.placement import Placement
from fxpils.files.subdivision import (
    Refinement,
    meshes_of,
    named_parts,
    nodal_values,
    polynomial_nodes,
)
from fxpils.paths import replacing_together

SUFFIXES = (".xdmf", ".xmf")
_MARK = "fxpils_xdmf"
_MOST_NUMBERS = 9
"""Of a quantity that is copied to every cell. A thousand sensors would fill the disk."""
_Store = Callable[[np.ndarray], ET.Element]
_Parts = dict[str, tuple[Part, np.ndarray]]


class Scene(NamedTuple):
    """Fields, and the ``(frames, nodes * gdim)`` displacements of the mesh that they ride on."""

    fields: dict[str, tuple[Layout, np.ndarray]]
    displacements: np.ndarray | None = None


def write_xdmf(
    path: str | Path,
    mesh: Nodes,
    fields: dict[str, tuple[Layout, np.ndarray]],
    times: ArrayLike | None = None,
    displacements: np.ndarray | None = None,
) -> None:
    """Write ``NAME.xdmf``, with its numbers in ``NAME.xdmf.h5`` beside it.

    Each part of a field is one attribute. Constants and piecewise constant fields are cell data,
    as are the means of a quadrature element. Vectors are padded to three entries, and matrices,
    symmetric or not, to 3 × 3. What is larger becomes the scalars ``name_0``, ``name_1``, ...
    Complex values become ``real_name`` and ``imag_name``, as in DOLFINx. Each submesh is a series
    of its own in the same file.

    Args:
        path: The XDMF file, which is replaced only once the new one is complete.
        mesh: The geometry, with its cells in the same order as the fields'.
        fields: Each field's layout and ``(frames, dofs)`` values. A lone frame holds throughout.
        times: The frames' increasing times; 0, 1, 2, ... by default.
        displacements: Those of the mesh's nodes in each frame, if it moves.
    """
    write_scenes(path, mesh, [Scene(fields, displacements)], times)


def write_scenes(
    path: str | Path, mesh: Nodes, scenes: list[Scene], times: ArrayLike | None = None
) -> None:
    """``write_xdmf`` for several shapes of the mesh at once, each with series of its own."""
    path = Path(path)
    data_path = _data_path(path)
    parts = [_parts(scene.fields) for scene in scenes]
    times = _times(times, [len(values) for own in parts for _, values in own.values()])

    root = ET.Element("Xdmf", Version="3.0")
    domain = ET.SubElement(root, "Domain")
    with replacing_together(data_path, path) as (new_data, new_text):
        with new_hdf5(new_data) as data:
            data.attrs[_MARK] = True
            store = partial(_store, data, data_path.name)
            for index, (_, moves) in enumerate(scenes):
                frames = [None] * len(times) if moves is None else moves
                places = [Placement(mesh, displacement) for displacement in frames]
                for title, home, own in _by_mesh(mesh, parts[index]):
                    title += f" ({index})" * (len(scenes) > 1)
                    domain.append(_series(store, title, home, own, times, places))
        ET.indent(root)
        ET.ElementTree(root).write(new_text, "utf-8", xml_declaration=True)


def _by_mesh(mesh: Nodes, parts: _Parts) -> Iterator[tuple[str, Nodes, _Parts]]:
    homes = meshes_of(mesh, (polynomial_nodes(part) for part, _ in parts.values()))
    submeshes = dict.fromkeys(home for home in homes if home is not mesh)
    # Of several series, meshio reads the last.
    titles = {home: f"submesh {i}" for i, home in enumerate(submeshes)} | {mesh: "mesh"}
    for home, title in titles.items():
        yield title, home, {n: parts[n] for n, at in zip(parts, homes, strict=True) if at is home}


def _data_path(path: Path) -> Path:
    name = path.name
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"'{path}' is not the name of an XDMF file. End it in .xdmf.")
    if ":" in name or name != name.strip() or not name.isprintable():
        raise InputError(
            f"XDMF cannot refer to a file named {name!r}. Leave out colons, control characters "
            "and leading spaces."
        )
    data_path = path.with_name(name + ".h5")
    if data_path.exists() and not _is_ours(data_path):
        raise InputError(f"'{data_path}' holds other data. Move it, or choose another name.")
    return data_path


def _is_ours(path: Path) -> bool:
    if not h5py.is_hdf5(path):
        return False
    with h5py.File(path) as file:
        return _MARK in file.attrs


def _parts(fields: dict[str, tuple[Layout, np.ndarray]]) -> _Parts:
    parts, taken = {}, set[str]()
    for field, (layout, values) in fields.items():
        values = np.asarray(values)
        if values.ndim != 2 or not len(values) or values.shape[1] != layout.size:
            raise InputError(
                f"'{field}' has the shape {values.shape}. Give it as (frames, {layout.size})."
            )
        for name, part in named_parts(field, layout):
            names = {label for label, _ in _writable(name, nodal_values(part, values[0]))}
            if not name or not name.isprintable() or name in parts or names & taken:
                raise InputError(f"The name {name!r} is empty, unprintable or taken. Rename it.")
            parts[name], taken = (part, values), taken | names
    return parts


def _writable(name: str, values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """``(nodes, *shape)`` values as named ones of 1, 3 or 9 columns."""
    shape, columns = values.shape[1:], values.reshape(len(values), -1)
    if np.iscomplexobj(values):
        yield from _writable(f"real_{name}", values.real)
        yield from _writable(f"imag_{name}", values.imag)
    elif columns.shape[1] == 1:
        yield name, columns
    elif len(shape) <= 2 and max(shape) <= 3:
        yield name, _pad(values).reshape(len(values), -1)
    else:  # One of ParaView's readers scrambles XDMF's general matrices.
        yield from ((f"{name}_{i}", column[:, None]) for i, column in enumerate(columns.T))


def _times(times: ArrayLike | None, counts: list[int]) -> np.ndarray:
    frames = max(counts, default=1)
    if set(counts) - {1, frames}:
        raise InputError(f"The fields have {counts} frames. Give each the same number, or one.")
    times = np.asarray(range(frames) if times is None else times, float)
    if times.shape != (frames,) or not np.isfinite(times).all() or (np.diff(times) <= 0).any():
        raise InputError(f"times must be {frames} increasing numbers, one for each frame.")
    return times


def _series(
    store: _Store,
    title: str,
    mesh: Nodes,
    parts: _Parts,
    times: np.ndarray,
    places: list[Placement],
) -> ET.Element:
    spaces = {n: nodes for n, (part, _) in parts.items() if (nodes := polynomial_nodes(part))}
    for name, nodes in spaces.items():
        if len(nodes.cells) != len(mesh.cells):
            raise InputError(f"'{name}' lives on another mesh. Write it to a file of its own.")
    grid = Refinement(mesh, list(spaces.values()))
    series = ET.Element("Grid", Name=title, GridType="Collection", CollectionType="Temporal")
    lasting, moves = _topology(store, title, grid), places[0].displacement is not None
    if not moves:
        lasting.append(_geometry(store, grid.points))
    for frame, (time, place) in enumerate(zip(times, places, strict=True)):
        step = copy.copy(lasting)
        if moves:
            step.append(_geometry(store, grid.points_on(place.geometry(mesh))))
        ET.SubElement(step, "Time", Value=str(time))
        for name, (part, field) in parts.items():
            if frame < len(field) or moves:
                values = place.values(part, field[frame % len(field)].astype(np.float64))
                attributes = _attributes(store, grid, place, part, name, values)
                step.extend(attributes)
                if len(field) == 1 and not moves:
                    lasting.extend(attributes)
        series.append(step)
    return series


def _topology(store: _Store, title: str, grid: Refinement) -> ET.Element:
    element = ET.Element("Grid", Name=title, GridType="Uniform")
    count, nodes = map(str, grid.cells.shape)
    ET.SubElement(
        element,
        "Topology",
        TopologyType=grid.topology,
        NumberOfElements=count,
        NodesPerElement=nodes,
    ).append(store(grid.cells))
    return element


def _geometry(store: _Store, points: np.ndarray) -> ET.Element:
    element = ET.Element("Geometry", GeometryType="XYZ")
    element.append(store(_pad(points)))
    return element


def _attributes(
    store: _Store, grid: Refinement, place: Placement, part: Part, name: str, values: np.ndarray
) -> list[ET.Element]:
    if part.nodes or part.element or values.size <= _MOST_NUMBERS:
        return [_attribute(store, grid, place, part, *piece) for piece in _writable(name, values)]
    element = ET.Element("Information", Name=name, Value="numbers")
    element.append(store(values.ravel().view(np.float64)))
    return [element]


def _attribute(
    store: _Store, grid: Refinement, place: Placement, part: Part, name: str, values: np.ndarray
) -> ET.Element:
    if (nodes := polynomial_nodes(part)) is None:
        center, values = "Cell", values.repeat(len(grid.cells), axis=0)
    elif nodes.degree == 0:
        weights = np.ones(len(values)) if part.element else place.weights(part)
        center, values = "Cell", grid.at_cells(nodes, values, weights)
    else:
        center, values = "Node", grid.at_points(nodes, values)
    kind = {1: "Scalar", 3: "Vector", 9: "Tensor"}[values.shape[1]]
    element = ET.Element("Attribute", Name=name, AttributeType=kind, Center=center)
    element.append(store(values))
    return element


def _pad(values: np.ndarray) -> np.ndarray:
    return np.pad(values, [(0, 0), *((0, 3 - size) for size in values.shape[1:])])


def _store(data: h5py.File, file_name: str, values: np.ndarray) -> ET.Element:
    """Datasets are numbered, so that no name of a user's reaches an HDF5 path."""
    dataset = data.create_dataset(str(len(data)), data=values)
    item = ET.Element(
        "DataItem",
        Dimensions=" ".join(map(str, values.shape)),
        NumberType="Float" if values.dtype.kind == "f" else "Int",
        Precision=str(values.itemsize),
        Format="HDF",
    )
    item.text = f"{file_name}:{dataset.name}"
    return item
