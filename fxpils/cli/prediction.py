"""``fxpils predict``: from a file of inputs to a file of solutions."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from fxpils import memory
from fxpils.core import batches
from fxpils.core.matching import as_field, as_fields, match
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields, Layout, Part
from fxpils.errors import InputError, RangeError
from fxpils.files import xdmf
from fxpils.files.container import new_hdf5
from fxpils.files.operators import locate
from fxpils.files.subdivision import is_uniform, nodal_values
from fxpils.operator import load
from fxpils.paths import has_hdf5_suffix, replacing, require_file

Arrays = dict[str, np.ndarray]
_UNREADABLE = (
    *(OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error),  # Damaged bytes.
    *(AttributeError, KeyError, TypeError, ValueError),  # Members that are no arrays.
)


def predict_file(
    run: Path, source: Path, target: Path, steps: int | None, overwrite: bool, extrapolate: bool
) -> None:
    suffix = target.suffix.lower()
    if suffix not in (".npz", *xdmf.SUFFIXES) and not has_hdf5_suffix(target):
        raise InputError(f"Cannot write '{target}'. Name it .npz, .h5 or .xdmf.")
    operator = load(run)
    signature = operator.signature
    arrays = _read(source, list(signature.inputs))
    if target.exists():
        if any(target.samefile(p) for p in (source, locate(run))):
            raise InputError(f"'{target}' is read by this command. Write to another file.")
        if not overwrite:
            raise InputError(f"'{target}' exists. Choose another name, or pass --overwrite.")

    unplaced = _without_coordinates(arrays, signature)
    inputs = {name: _take(arrays, name, layout.real) for name, layout in signature.inputs.items()}
    arrays.pop("points", None)
    if arrays:
        raise InputError(
            f"'{source}' also holds {list(arrays)}, which the operator does not read. It takes "
            f"{list(inputs)}, each with optional coordinates in NAME_points."
        )
    per_step = {} if steps is None else _per_step(inputs, signature, steps)
    first = as_fields(inputs | {n: v[0] for n, v in per_step.items()}, signature.inputs)
    if not (count := batches.batch_size(first)):
        raise InputError(f"'{source}' holds no samples. Give each input at least one row.")
    size = signature.size + (0 if suffix in xdmf.SUFFIXES else _values_at_points(signature))
    memory.require(16 * count * (steps or 1) * size, "The result", "Split the inputs.")
    try:
        if steps is None:
            solution = operator(inputs, extrapolate=extrapolate)
        else:
            constant = {name: values for name, values in inputs.items() if name not in per_step}
            solution = operator.rollout(constant, steps, per_step, extrapolate=extrapolate)
    except RangeError as error:
        message = str(error).replace("extrapolate=True", "--extrapolate")
        for name in unplaced:
            if f"'{name}'" in message and "stored order" in message:
                message += f" Values in another order need their coordinates in '{name}_points'."
        raise RangeError(message) from None
    write = _write_xdmf if suffix in xdmf.SUFFIXES else _write_arrays
    try:
        write(target, signature, solution)
    except OSError as error:
        raise InputError(
            f"Cannot write '{target}': {error.strerror or error}. Check that there is room and "
            "that you may write there, or choose another place."
        ) from error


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
                cause = "only .npz, .npy and .h5 files are read"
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
    """One part, sorted by its coordinates if it has any. ``as_fields`` refuses a wrong shape."""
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


def _per_step(inputs: Arrays, signature: Signature, steps: int) -> dict[str, list[np.ndarray]]:
    """Each step's ``(batch, dofs)`` values of the inputs that change during a roll-out."""
    if not signature.stepping:
        raise InputError("This operator is no time step. Leave out --steps.")
    if steps < 1:
        raise InputError(f"--steps is {steps}. Ask for at least one.")
    series, fixed = {}, {}
    for name, values in inputs.items():
        layout = signature.inputs[name]
        if values.ndim == 2 and layout.real.size == 1 < values.shape[1]:
            values = values[..., None]
        if values.ndim != 3:
            fixed[name] = layout.to_complex(as_field(values, layout, name)).numpy()
        elif name in signature.stepping.states:
            size = layout.real.size
            raise InputError(f"'{name}' is the initial state. Shape it (samples, {size}).")
        elif values.shape[1] not in (1, steps):
            raise InputError(
                f"'{name}' has values for {values.shape[1]} steps, but --steps is {steps}. Make "
                "them agree."
            )
        else:
            series[name] = values.repeat(steps // values.shape[1], axis=1)

    # As many rows as steps may be samples or a series. Only the other inputs can tell.
    unclear = [
        n for n, v in fixed.items() if len(v) == steps > 1 and n not in signature.stepping.states
    ]
    samples = {len(v) for n, v in (fixed | series).items() if n not in unclear} - {1}
    if unclear and not samples:
        size = signature.inputs[unclear[0]].real.size
        raise InputError(
            f"The {steps} rows of '{unclear[0]}' could be steps or samples. Shape it "
            f"(1, {steps}, {size}) for one value a step, or ({steps}, 1, {size}) for {steps} "
            "roll-outs that each keep their value."
        )
    if steps not in samples:
        series |= {name: fixed[name][None] for name in unclear}
    return {name: list(values.swapaxes(0, 1)) for name, values in series.items()}


def _write_xdmf(path: Path, signature: Signature, solution: Fields) -> None:
    """The frames are the samples, or the steps of roll-outs, each of which is then a field."""
    fields, times = {}, None
    for name, layout in signature.unknowns.items():
        values = layout.to_real(solution[name]).numpy()
        if values.ndim == 2:
            fields[name] = (layout, values)
            continue
        times = np.arange(1, values.shape[1] + 1)
        for index, frames in enumerate(values):
            fields[name if len(values) == 1 else f"{name} ({index})"] = (layout, frames)
    xdmf.write_xdmf(path, signature.mesh, fields, times)


def _values_at_points(signature: Signature) -> int:
    """How many numbers ``_write_arrays`` adds to each solution."""
    parts = signature.stacked_parts()
    return sum(p.element.to_polynomials.shape[0] * p.components for p in parts if p.element)


def _write_arrays(path: Path, signature: Signature, solution: Fields) -> None:
    arrays = {name: values.numpy() for name, values in solution.items()}
    for name, layout in signature.unknowns.items():
        field = arrays[name]
        for part in layout.real.parts:
            if part.nodes:
                arrays[f"{part.name}_points"] = part.nodes.points
            elif part.element and not is_uniform(part):
                arrays[f"{part.name}_values"] = nodal_values(part, field).astype(field.dtype)
                arrays[f"{part.name}_values_points"] = part.element.polynomials.points
            if part.name != name:
                arrays[part.name] = field[..., part.dofs.ravel()]
    with replacing(path) as temporary:
        if has_hdf5_suffix(path):
            with new_hdf5(temporary) as file:
                file.update(arrays)
        else:
            with temporary.open("wb") as stream:  # Given a name, NumPy would add .npz to .NPZ.
                np.savez(stream, **arrays)  # type: ignore[arg-type]
