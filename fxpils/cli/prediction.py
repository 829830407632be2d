"""``fxpils predict``: from a file of inputs to a file of solutions."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from fxpils import memory
from fxpils.discrete import batches
from fxpils.discrete.fields import Layout, Part, nodes_of
from fxpils.discrete.signature import Signature
from fxpils.errors import InputError
from fxpils.models.files import locate
from fxpils.models.matching import as_fields, match
from fxpils.models.operator import load
from fxpils.output.xdmf import write_xdmf
from fxpils.paths import has_hdf5_suffix, replacing, require_file

Arrays = dict[str, np.ndarray]
_UNREADABLE = (
    *(OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error),  # Damaged bytes.
    *(AttributeError, KeyError, TypeError, ValueError),  # Members that are no arrays.
)


def predict_file(run: Path, source: Path, target: Path, steps: int | None, overwrite: bool) -> None:
    if target.suffix not in (".npz", ".xdmf") and not has_hdf5_suffix(target):
        raise InputError(f"Cannot write '{target}'. Name it .npz, .h5 or .xdmf.")
    operator, arrays = load(run), _read(source)
    if target.exists():
        if any(target.samefile(p) for p in (source, locate(run))):
            raise InputError(f"'{target}' is read by this command. Write to another file.")
        if not overwrite:
            raise InputError(f"'{target}' exists. Choose another name, or pass --overwrite.")

    signature = operator.signature
    inputs = {name: _take(arrays, name, layout) for name, layout in signature.inputs.items()}
    arrays.pop("points", None)
    if arrays:
        raise InputError(
            f"'{source}' also holds {list(arrays)}, which the operator does not read. It takes "
            f"{list(inputs)}, each with optional coordinates in NAME_points."
        )
    per_step = {n: list(v.swapaxes(0, 1)) for n, v in inputs.items() if steps and v.ndim == 3}
    first = as_fields(inputs | {n: v[0] for n, v in per_step.items() if v}, signature.inputs)
    if not (count := batches.batch_size(first)):
        raise InputError(f"'{source}' holds no samples. Give each input at least one row.")
    memory.require(16 * count * (steps or 1) * signature.size, "The result", "Split the inputs.")
    if steps is None:
        solution = operator(first)
    else:
        constant = {name: values for name, values in first.items() if name not in per_step}
        solution = operator.rollout(constant, steps, per_step)
    write = _write_xdmf if target.suffix == ".xdmf" else _write_arrays
    write(target, signature, {name: values.numpy() for name, values in solution.items()})


def _read(path: Path) -> Arrays:
    require_file(path)
    try:
        if has_hdf5_suffix(path):
            with h5py.File(path) as file:
                return _numbers(file, sum(dataset.nbytes for dataset in file.values()))
        with zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as file:
            return _numbers(file, sum(member.file_size for member in archive.infolist()))
    except InputError:
        raise
    except _UNREADABLE as error:
        raise InputError(
            f"Cannot read '{path}' ({error}). It should be an .npz or HDF5 file with one array "
            "of numbers for each input, at its top level."
        ) from error


def _numbers(file: Any, size: int) -> Arrays:
    memory.require(3 * size, "Reading the inputs", "Split them over several files.")
    return {name: batches.as_tensor(file[name][...], name).numpy() for name in file}


def _take(arrays: Arrays, name: str, layout: Layout) -> np.ndarray:
    """One input in the stored order. The arrays that it comes from are removed."""
    if len(layout.parts) == 1 and name in arrays:
        return _take_part(arrays, layout.parts[0])
    if name in arrays and "points" not in arrays:
        return arrays.pop(name)
    if missing := [part.name for part in layout.parts if part.name not in arrays]:
        raise InputError(f"The file has no array {missing}; it holds {list(arrays)}.")
    pieces = [_take_part(arrays, part) for part in layout.parts]
    field = np.zeros((*pieces[0].shape[:-1], layout.size))
    for part, piece in zip(layout.parts, pieces, strict=True):
        if piece.shape != (*field.shape[:-1], part.dofs.size):
            raise InputError(
                f"'{part.name}' has shape {piece.shape}; each sample needs {part.dofs.size} values."
            )
        field[..., part.dofs.ravel()] = piece
    return field


def _take_part(arrays: Arrays, part: Part) -> np.ndarray:
    """One part, sorted by its coordinates if it has any. ``as_fields`` refuses a wrong shape."""
    values = arrays.pop(part.name)
    if part.nodes is None:
        return values
    points = arrays.pop(f"{part.name}_points", arrays.get("points"))
    order = None if points is None or not values.ndim else match(part, points, part.name)
    if values.shape[-2:] == part.dofs.shape:
        values = values.reshape(*values.shape[:-2], -1)
    if order is None or values.shape[-1] != part.dofs.size:
        return values
    return values.reshape(-1, *part.dofs.shape)[:, order].reshape(values.shape)


def _write_xdmf(path: Path, signature: Signature, solution: Arrays) -> None:
    """The frames are the samples, or the steps of roll-outs, each of which is then a field."""
    fields, times = {}, None
    for name, values in solution.items():
        layout = signature.unknowns[name]
        if values.ndim == 2:
            fields[name] = (layout, values)
            continue
        times = np.arange(1, values.shape[1] + 1)
        for index, frames in enumerate(values):
            fields[name if len(values) == 1 else f"{name} ({index})"] = (layout, frames)
    write_xdmf(path, signature.mesh, fields, times)


def _write_arrays(path: Path, signature: Signature, solution: Arrays) -> None:
    arrays = dict(solution)
    for name, layout in signature.unknowns.items():
        for part in layout.parts:
            arrays[f"{part.name}_points"] = nodes_of(part).points
            if part.name != name:
                arrays[part.name] = solution[name][..., part.dofs.ravel()]
    with replacing(path) as temporary:
        if path.suffix == ".npz":
            np.savez(temporary, **arrays)  # type: ignore[arg-type]
        else:
            with h5py.File(temporary, "w") as file:
                file.update(arrays)
