"""Fields as an XDMF time series, for ParaView."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree import ElementTree as ET

import h5py
import numpy as np
from numpy.typing import ArrayLike

from fxpils.core.cells import Nodes
from fxpils.core.spaces import Layout, Part
from fxpils.errors import InputError
from fxpils.files.container import new_hdf5
from fxpils.files.subdivision import Refinement, entries, named_parts
from fxpils.paths import replacing_together

SUFFIXES = (".xdmf", ".xmf")
_MARK = "fxpils_xdmf"
_Store = Callable[[np.ndarray], ET.Element]


def write_xdmf(
    path: str | Path,
    mesh: Nodes,
    fields: dict[str, tuple[Layout, np.ndarray]],
    times: ArrayLike | None = None,
) -> None:
    """Write ``NAME.xdmf``, with its numbers in ``NAME.xdmf.h5`` beside it.

    Each part of a field is one attribute. Constants and piecewise constant fields are cell data.
    Vectors are padded to three entries, and matrices, symmetric or not, to 3 × 3. What is larger
    becomes the scalars ``name_0``, ``name_1``, ...

    Args:
        path: The XDMF file, which is replaced only once the new one is complete.
        mesh: The geometry, with its cells in the same order as the fields'.
        fields: Each field's layout and ``(frames, dofs)`` values. A lone frame holds throughout.
        times: The frames' increasing times; 0, 1, 2, ... by default.
    """
    path = Path(path)
    data_path = _data_path(path)
    parts = _parts(mesh, fields)
    times = _times(times, [len(values) for _, values in parts.values()])
    grid = Refinement(mesh, [part.nodes for part, _ in parts.values() if part.nodes])

    root = ET.Element("Xdmf", Version="3.0")
    series = ET.SubElement(
        ET.SubElement(root, "Domain"), "Grid", GridType="Collection", CollectionType="Temporal"
    )
    with replacing_together(data_path, path) as (new_data, new_text):
        with new_hdf5(new_data) as data:
            data.attrs[_MARK] = True
            store = partial(_store, data, data_path.name)
            lasting = _mesh(store, grid)
            for frame, time in enumerate(times):
                step = copy.copy(lasting)
                ET.SubElement(step, "Time", Value=str(time))
                for name, (part, values) in parts.items():
                    if frame < len(values):
                        attribute = _attribute(store, grid, name, part, values[frame])
                        step.append(attribute)
                        if len(values) == 1:
                            lasting.append(attribute)
                series.append(step)
        ET.indent(root)
        ET.ElementTree(root).write(new_text, "utf-8", xml_declaration=True)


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


def _parts(
    mesh: Nodes, fields: dict[str, tuple[Layout, np.ndarray]]
) -> dict[str, tuple[Part, np.ndarray]]:
    parts = {}
    for field, (layout, values) in fields.items():
        values = np.asarray(values)
        if values.ndim != 2 or not len(values) or values.shape[1] != layout.size:
            raise InputError(
                f"'{field}' has the shape {values.shape}. Give it as (frames, {layout.size})."
            )
        for name, part in _writable_parts(field, layout):
            if not name or not name.isprintable() or name in parts:
                raise InputError(f"The name {name!r} is empty, unprintable or taken. Rename it.")
            if part.nodes and len(part.nodes.cells) != len(mesh.cells):
                raise InputError(f"'{name}' lives on another mesh. Write it to a file of its own.")
            parts[name] = part, values
    return parts


def _writable_parts(field: str, layout: Layout) -> Iterator[tuple[str, Part]]:
    """One of ParaView's readers scrambles XDMF's general matrices, so those are taken apart."""
    for name, part in named_parts(field, layout):
        index = entries(part)
        if index.ndim <= 2 and max(index.shape, default=1) <= 3:
            yield name, part
        else:
            for i, component in enumerate(index.flat):
                yield f"{name}_{i}", replace(part, dofs=part.dofs[:, [component]], shape=())


def _times(times: ArrayLike | None, counts: list[int]) -> np.ndarray:
    frames = max(counts, default=1)
    if set(counts) - {1, frames}:
        raise InputError(f"The fields have {counts} frames. Give each the same number, or one.")
    times = np.asarray(range(frames) if times is None else times, float)
    if times.shape != (frames,) or not np.isfinite(times).all() or (np.diff(times) <= 0).any():
        raise InputError(f"times must be {frames} increasing numbers, one for each frame.")
    return times


def _mesh(store: _Store, grid: Refinement) -> ET.Element:
    element = ET.Element("Grid", Name="mesh", GridType="Uniform")
    count, nodes = map(str, grid.cells.shape)
    ET.SubElement(
        element,
        "Topology",
        TopologyType=grid.topology,
        NumberOfElements=count,
        NodesPerElement=nodes,
    ).append(store(grid.cells))
    ET.SubElement(element, "Geometry", GeometryType="XYZ").append(store(_pad(grid.points)))
    return element


def _attribute(
    store: _Store, grid: Refinement, name: str, part: Part, field: np.ndarray
) -> ET.Element:
    values = field[part.dofs].astype(np.float64)
    if part.nodes is None:
        center, values = "Cell", values.repeat(len(grid.cells), axis=0)
    elif part.nodes.degree == 0:
        center, values = "Cell", grid.at_cells(part.nodes, values)
    else:
        center, values = "Node", grid.at_points(part.nodes, values)
    if part.components > 1:
        values = _pad(values[:, entries(part)]).reshape(len(values), -1)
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
