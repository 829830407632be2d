"""An operator's or a solver's results as pictures, files and a few numbers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fxpils.core import batches
from fxpils.core.maps import SparseMap
from fxpils.core.matching import Given, as_field, as_inputs, shapes_of
from fxpils.core.per_step import as_schedule
from fxpils.core.shapes import Shapes
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields, Layout, Part
from fxpils.errors import InputError
from fxpils.files import xdmf
from fxpils.files.container import new_hdf5
from fxpils.files.placement import Placement, following, peaks
from fxpils.files.subdivision import is_uniform
from fxpils.networks.network import Fielded, signature_of
from fxpils.paths import has_hdf5_suffix, replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def points(source: Fielded, name: str | None = None, inputs: Given | None = None) -> Tensor:
    """The coordinates of a field's nodes on each sample's mesh, ``(batch, nodes, gdim)``.

    Args:
        source: An operator or a problem.
        name: An input, unknown or output, or a part such as ``w[0]``. By default, the nodes are
            those of the mesh's ``geometry.x``.
        inputs: Those that move the mesh, along with all others. The result is differentiable in
            them. Without any, the mesh is at rest.
    """
    signature = signature_of(source)
    layouts = (signature.inputs | signature.results).values()
    spaces = {part.name: part.nodes for layout in layouts for part in layout.parts if part.nodes}
    if name is not None and name not in spaces:
        raise InputError(f"There are no values of '{name}' at nodes. Name one of {list(spaces)}.")
    nodes = signature.mesh if name is None else spaces[name]
    rest = torch.tensor(nodes.points)[None]
    fields = {} if inputs is None else as_inputs(inputs, signature, wide=True)
    if not (fields and signature.motion):
        return rest.expand(batches.batch_size(fields) if fields else 1, -1, -1)
    shifts = signature.motion(fields).unflatten(1, signature.mesh.points.shape).mT
    moved = SparseMap(following(signature.mesh, nodes))(shifts.flatten(0, 1))
    return rest.to(moved) + moved.unflatten(0, shifts.shape[:2]).mT


def plot_fields(
    path: str | Path, source: Fielded, results: Given, inputs: Given, sample: int = 0
) -> Figure:
    """Save a picture of one sample's results on its mesh; of a roll-out, the last step.

    Args:
        path: An image file, such as ``stress.png``.
        source: The operator or the problem.
        results: Any of its unknowns and outputs.
        inputs: Those that they came from.
        sample: Which of the batch to show.
    """
    return Results.of(signature_of(source), results, inputs).plot(path, sample)


def write_fields(
    path: str | Path,
    source: Fielded,
    results: Given,
    inputs: Given,
    per_step: Mapping[str, Sequence[Any]] | None = None,
) -> None:
    """Write results to an .xdmf, .npz or .h5 file, as ``fxpils predict`` does.

    The arguments are those of ``plot_fields``, and ``per_step`` is that of a roll-out.
    """
    Results.of(signature_of(source), results, inputs, per_step).write(Path(path))


@dataclass(eq=False)
class Results:
    """Fields, with the inputs that put each on its mesh.

    Attributes:
        layouts: Each field's.
        fields: ``(samples, steps, dofs)`` values, with complex numbers as pairs.
        inputs: Those of each step.
        is_rollout: Whether the steps are shown. Otherwise there is one.
    """

    signature: Signature
    layouts: dict[str, Layout]
    fields: Fields
    inputs: list[Fields]
    is_rollout: bool

    @classmethod
    def of(
        cls,
        signature: Signature,
        results: Given,
        inputs: Given,
        per_step: Mapping[str, Sequence[Any]] | None = None,
    ) -> Results:
        """From what a user gave an operator, and got from it."""
        known, per_step = signature.results, per_step or {}
        if not isinstance(results, Mapping) or not results or results.keys() - known.keys():
            raise InputError(f"Pass the results as a dictionary of some of {list(known)}.")
        layouts = {name: known[name] for name in results}
        first = next(iter(results.values()))
        steps = first.shape[1] if getattr(first, "ndim", 0) == 3 else 1
        if any(len(values) != steps for values in per_step.values()):
            raise InputError(f"The results have {steps} step(s). Give per_step as many values.")
        schedule = as_schedule(inputs, steps, per_step, signature)
        meshes = shapes_of(schedule.first, signature)
        fields = {name: _by_step(results[name], layouts[name], name, meshes) for name in layouts}
        shapes = {name: tuple(values.shape[:2]) for name, values in fields.items()}
        count, given = batches.batch_size(fields), batches.batch_size(schedule.first)
        if len({*shapes.values()}) > 1 or given not in (1, count):
            raise InputError(
                f"The results have {shapes} samples and steps, and the inputs {given} samples. "
                "Pass those of one call."
            )
        stepping = signature.stepping
        by_step = [schedule.first | schedule.at(step) for step in range(steps)]
        if fields.keys() >= {*stepping.results}:
            states = [{name: x[:, step] for name, x in fields.items()} for step in range(steps)]
            by_step = [own for _, own in stepping.replay(states, schedule)]
        elif signature.motion and steps > 1:
            raise InputError(
                f"The state of a roll-out may move the mesh. Pass {stepping.results} too."
            )
        by_step = [{name: x.expand(count, -1) for name, x in own.items()} for own in by_step]
        is_rollout = any(getattr(values, "ndim", 0) == 3 for values in results.values())
        return cls(signature, layouts, fields, by_step, is_rollout)

    @cached_property
    def displacements(self) -> np.ndarray | None:
        """Those of the mesh's nodes, ``(samples, steps, nodes * gdim)``, if they move."""
        if (motion := self.signature.motion) is None:
            return None
        return np.stack([motion(batches.on_host(step)).numpy() for step in self.inputs], axis=1)

    def _displacement(self, index: Any) -> np.ndarray | None:
        return None if self.displacements is None else self.displacements[index]

    def _places(self) -> Iterator[Placement]:
        """That of each step of each sample."""
        for index in np.ndindex(batches.batch_size(self.fields), len(self.inputs)):
            yield Placement(self.signature.mesh, self._displacement(index))

    def values(self, part: Part, name: str) -> np.ndarray:
        """A part of that field at its polynomial nodes, ``(samples * steps, nodes, *shape)``."""
        flat = self.fields[name].flatten(0, 1).numpy()
        if not part.element:  # Values at nodes are the same wherever those are.
            return Placement(self.signature.mesh).values(part, flat)
        return np.stack([p.values(part, x) for p, x in zip(self._places(), flat, strict=True)])

    def summary(self) -> dict[str, np.ndarray]:
        """Each number, and each field's extremes, as ``(samples * steps,)`` columns."""
        columns: dict[str, np.ndarray] = {}
        for name, layout in self.layouts.items():
            for part in layout.parts:
                if is_uniform(part):
                    numbers = self.fields[name].flatten(0, 1).numpy()[:, part.dofs[0]]
                    columns |= zip(column_names(part), numbers.T, strict=True)
                    continue
                values = self.values(part, name)
                if values.ndim == 2 and not part.is_complex:
                    columns[f"max({part.name})"] = values.max(axis=1)
                    columns[f"min({part.name})"] = values.min(axis=1)
                else:
                    columns[f"max(abs({part.name}))"] = peaks(values)
        return columns

    def plot(self, path: str | Path, sample: int, references: Fields | None = None) -> Figure:
        """That sample's last step, beside any references."""
        from fxpils.files import pictures  # Matplotlib is slow to import.

        if not -(count := batches.batch_size(self.fields)) <= sample < count:
            raise InputError(f"There is no sample {sample}. Choose one from 0 to {count - 1}.")

        def last(fields: Fields) -> dict[str, np.ndarray]:
            return {name: values[sample, -1].numpy() for name, values in fields.items()}

        mesh, displacement = self.signature.mesh, self._displacement((sample, -1))
        shown = last(self.fields), None if references is None else last(references)
        return pictures.plot_comparison(path, mesh, self.layouts, *shown, displacement)

    def write(self, path: Path) -> None:
        if path.suffix.lower() in xdmf.SUFFIXES:
            self._write_xdmf(path)
            return
        if path.suffix.lower() != ".npz" and not has_hdf5_suffix(path):
            raise InputError(f"Cannot write '{path}'. Name it .npz, .h5 or .xdmf.")
        shape = batches.batch_size(self.fields), *[len(self.inputs)] * self.is_rollout
        arrays = dict(self._arrays(shape))
        with replacing(path) as temporary:
            if has_hdf5_suffix(path):
                with new_hdf5(temporary) as file:
                    file.update(arrays)
            else:
                with temporary.open("wb") as stream:  # Given a name, NumPy would add .npz to .NPZ.
                    np.savez(stream, **arrays)  # type: ignore[arg-type]

    def _arrays(self, shape: tuple[int, ...]) -> Iterator[tuple[str, np.ndarray]]:
        def coordinates(nodes: Any) -> np.ndarray:
            if self.displacements is None:
                return nodes.points
            moved = [place.points(nodes) for place in self._places()]
            return np.reshape(moved, (*shape, *nodes.points.shape))

        for name, layout in self.layouts.items():
            field = layout.to_complex(self.fields[name]).numpy().reshape(*shape, -1)
            yield name, field
            for part in layout.parts:
                if part.nodes:
                    yield f"{part.name}_points", coordinates(part.nodes)
                elif part.element and not is_uniform(part):
                    values = self.values(part, name).astype(field.dtype)
                    yield f"{part.name}_values", values.reshape(*shape, *values.shape[1:])
                    yield f"{part.name}_values_points", coordinates(part.element.polynomials)
                if part.name != name:
                    yield part.name, field[..., part.real.dofs.ravel()]

    def _write_xdmf(self, path: Path) -> None:
        """The frames are the samples, or the steps of roll-outs, each of which is then a field."""

        def named(index: Any, suffix: str = "") -> dict[str, tuple[Layout, np.ndarray]]:
            return {n + suffix: (self.layouts[n], x[index].numpy()) for n, x in self.fields.items()}

        mesh, count = self.signature.mesh, batches.batch_size(self.fields)
        times = np.arange(1, len(self.inputs) + 1) if self.is_rollout else None
        if not self.is_rollout or count == 1:
            frames = 0 if self.is_rollout else (slice(None), 0)
            xdmf.write_xdmf(path, mesh, named(frames), times, self._displacement(frames))
        elif self.displacements is None:
            fields = {n: x for i in range(count) for n, x in named(i, f" ({i})").items()}
            xdmf.write_xdmf(path, mesh, fields, times)
        else:
            scenes = [xdmf.Scene(named(i), moves) for i, moves in enumerate(self.displacements)]
            xdmf.write_scenes(path, mesh, scenes, times)


def column_names(part: Part) -> list[str]:
    """Those of a part's components in a table."""
    count = part.real.components
    names = [part.name] if count == 1 else [f"{part.name}[{i}]" for i in range(count)]
    prefixes = ("real_", "imag_") if part.is_complex else ("",)
    return [prefix + name for name in names for prefix in prefixes]


def _by_step(value: Any, layout: Layout, name: str, shapes: Shapes) -> Tensor:
    steps = value.shape[1] if getattr(value, "ndim", 0) == 3 else None
    field = as_field(value.reshape(-1, value.shape[2]) if steps else value, layout, name, shapes)
    field = batches.checked({name: field}, {name: layout}, "result")[name]
    return field.detach().cpu().unflatten(0, (-1, steps or 1))
