"""Inputs from a file of arrays."""

import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from fxpils import memory
from fxpils.core import batches
from fxpils.core.matching import match
from fxpils.core.signature import Signature
from fxpils.core.spaces import Layout, Part
from fxpils.errors import InputError
from fxpils.files.subdivision import is_uniform
from fxpils.paths import has_hdf5_suffix, require_file

Arrays = dict[str, np.ndarray]
_UNREADABLE = (
    *(OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error),  # Damaged bytes.
    *(AttributeError, KeyError, TypeError, ValueError),  # Members that are no arrays.
)


def read_inputs(
    path: Path, signature: Signature, optional: Collection[str] = ()
) -> tuple[Arrays, list[str]]:
    """Each input in the stored order, and the parts that came without coordinates."""
    needed = [name for name in signature.inputs if name not in optional]
    arrays = _read(path, needed or list(signature.inputs))
    unplaced = _without_coordinates(arrays, signature)
    inputs = {
        name: _take(arrays, name, layout.real)
        for name, layout in signature.inputs.items()
        if name in needed or {name, *(part.name for part in layout.parts)} & arrays.keys()
    }
    arrays.pop("points", None)
    if arrays:
        raise InputError(
            f"'{path}' also holds {list(arrays)}, which the operator does not read. It takes "
            f"{list(signature.inputs)}, each with optional coordinates in NAME_points."
        )
    return inputs, unplaced


def _read(path: Path, names: list[str]) -> Arrays:
    require_file(path)
    remedy = (
        f"Save one array of numbers for each of {names} with numpy.savez, or at the top level of "
        "an .h5 file."
    )
    try:
        if has_hdf5_suffix(path):
            with h5py.File(path) as file:
                return _numbers(file, sum(dataset.nbytes for dataset in file.values()))
        if path.suffix.lower() == ".npy":
            if len(names) > 1:
                raise InputError(f"'{path}' is one array, but there are several inputs. {remedy}")
            array = np.lib.format.open_memmap(path, "r")
            return _numbers({names[0]: array}, array.nbytes)
        if not zipfile.is_zipfile(path):
            cause = "it is cut short, or numpy.savez did not write it"
            if path.suffix.lower() != ".npz":
                cause = "only .csv, .npz, .npy and .h5 files are read"
            raise InputError(f"Cannot read '{path}': {cause}. {remedy}")
        with zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as file:
            return _numbers(file, sum(member.file_size for member in archive.infolist()))
    except InputError:
        raise
    except _UNREADABLE as error:
        raise InputError(f"Cannot read '{path}' ({error}). {remedy}") from error


def _numbers(file: Any, size: int) -> Arrays:
    memory.require(3 * size, "Reading the inputs", "Split them over several files.")
    return {n: batches.as_tensor(file[n][...], n, allow_complex=True).numpy() for n in file}


def _without_coordinates(arrays: Arrays, signature: Signature) -> list[str]:
    """The parts whose values are taken to be in the stored order."""
    parts = [part for layout in signature.inputs.values() for part in layout.parts if part.nodes]
    return [part.name for part in parts if not {"points", f"{part.name}_points"} & arrays.keys()]


def _take(arrays: Arrays, name: str, layout: Layout) -> np.ndarray:
    """One input in the stored order. The arrays that it comes from are removed."""
    for part in layout.parts:
        coordinates = {"points", f"{name}_points", f"{part.name}_points"} & arrays.keys()
        if coordinates and part.element and not is_uniform(part):
            raise InputError(
                f"The dofs of '{part.name}' are not values at nodes, so the coordinates in "
                f"'{max(coordinates)}' do not identify them. Give them in the stored order, and "
                "coordinates only for other inputs, each in its own NAME_points."
            )
    if len(layout.parts) == 1 and name in arrays:
        return _take_part(arrays, layout.parts[0])
    if name in arrays and "points" not in arrays:
        return arrays.pop(name)
    if missing := [part.name for part in layout.parts if part.name not in arrays]:
        raise InputError(f"The file has no array {missing}; it holds {list(arrays)}.")
    pieces = [_take_part(arrays, part) for part in layout.parts]
    field = np.zeros((*pieces[0].shape[:-1], layout.size), np.result_type(*pieces))
    for part, piece in zip(layout.parts, pieces, strict=True):
        if piece.shape != (*field.shape[:-1], part.dofs.size):
            raise InputError(
                f"'{part.name}' has shape {piece.shape}; each sample needs {part.dofs.size} values."
            )
        field[..., part.dofs.ravel()] = piece
    return field


def _take_part(arrays: Arrays, part: Part) -> np.ndarray:
    """One part, sorted by its coordinates if it has any. ``as_inputs`` refuses a wrong shape."""
    values = arrays.pop(part.name)
    if is_uniform(part):
        return values
    points = arrays.pop(f"{part.name}_points", arrays.get("points"))
    order = None if points is None or not values.ndim else match(part, points, part.name)
    if values.shape[-2:] == part.dofs.shape:
        values = values.reshape(*values.shape[:-2], -1)
    if order is None or values.shape[-1] != part.dofs.size:
        return values
    return values.reshape(-1, *part.dofs.shape)[:, order].reshape(values.shape)
