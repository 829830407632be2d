"""``fxpils predict``: from a file of inputs to a file of results."""

import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fxpils import memory
from fxpils.cli import arrays, series, tables
from fxpils.core import batches
from fxpils.core.matching import as_inputs
from fxpils.core.per_step import first_inputs
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.errors import InputError
from fxpils.files import xdmf
from fxpils.files.operators import locate
from fxpils.files.results import Results, column_names
from fxpils.files.subdivision import polynomial_nodes
from fxpils.operator import Operator, load
from fxpils.paths import has_hdf5_suffix

NUMBERS_AT_ONCE, ROWS_AT_ONCE = 2**22, 2**11
"""Of the inputs and results behind a table, which is written piece by piece."""


@dataclass
class Samples:
    """Inputs, and where they come from.

    Attributes:
        inputs: ``(batch, dofs)`` values, or for those that change, ``per_step`` such at each step.
        unplaced: The parts that are taken to be in the stored order.
        rows: The rows of a table.
    """

    inputs: Fields
    per_step: dict[str, Any] = field(default_factory=dict)
    unplaced: Sequence[str] = ()
    rows: Sequence[tables.Row] = ()

    def explained(self, message: str, source: Path) -> str:
        """The operator's message in the terms of the command line."""
        message = message.replace("extrapolate=True", "--extrapolate")
        if self.rows and not self.per_step:
            return re.sub(
                r"\bsample (\d+)",
                lambda m: f"line {self.rows[int(m[1])].line} of '{source}'",
                message,
            )
        for name in self.unplaced:
            if f"'{name}'" in message and "stored order" in message:
                message += f" Values in another order need their coordinates in '{name}_points'."
        return message


@dataclass
class Job:
    """What to predict."""

    operator: Operator
    source: Path
    names: list[str]
    steps: int | None
    per_step: series.Named
    extrapolate: bool
    has_warned: bool = False

    @property
    def optional(self) -> list[str]:
        """The inputs that a file may leave out."""
        return list(self.operator.signature.starts) if self.steps else []

    @property
    def size(self) -> int:
        """How many numbers a sample's inputs and results have."""
        signature = self.operator.signature
        results = sum(signature.results[name].size for name in self.names)
        return signature.input_size + (self.steps or 1) * results

    def __call__(self, samples: Samples) -> Results:
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                results = self._predict(samples)
        except InputError as error:
            raise type(error)(samples.explained(str(error), self.source)) from None
        for warning in [] if self.has_warned else caught:
            text = samples.explained(str(warning.message), self.source)
            text += " Other rows may be so too." * (len(samples.rows) > 1)
            warnings.warn(text, warning.category, stacklevel=1)
        self.has_warned |= bool(caught)
        return results

    def _predict(self, samples: Samples) -> Results:
        signature, inputs, per_step = self.operator.signature, samples.inputs, samples.per_step
        if self.steps is None:
            found = self.operator(inputs, extrapolate=self.extrapolate, only=self.names)
        else:
            # The state may move the mesh.
            states = signature.stepping.results if signature.motion else ()
            only = list(dict.fromkeys([*self.names, *states]))
            found = self.operator.rollout(inputs, self.steps, per_step, self.extrapolate, only=only)
        results = Results.of(signature, found, inputs, per_step)
        return replace(
            results,
            layouts={name: results.layouts[name] for name in self.names},
            fields={name: results.fields[name] for name in self.names},
        )


def predict_file(
    run: Path,
    source: Path,
    target: Path,
    steps: int | None,
    per_step: series.Named,
    only: Sequence[str],
    overwrite: bool,
    extrapolate: bool,
) -> None:
    to_table = target.suffix.lower() in tables.SUFFIXES
    if not (
        to_table or target.suffix.lower() in (".npz", *xdmf.SUFFIXES) or has_hdf5_suffix(target)
    ):
        raise InputError(f"Cannot write '{target}'. Name it .csv, .npz, .h5 or .xdmf.")
    operator = load(run)
    signature = operator.signature
    if target.exists():
        if any(path.exists() and target.samefile(path) for path in (source, locate(run))):
            raise InputError(f"'{target}' is read by this command. Write to another file.")
        if not overwrite:
            raise InputError(f"'{target}' exists. Choose another name, or pass --overwrite.")
    if steps is not None and not signature.stepping:
        raise InputError("This operator is no time step. Leave out --steps.")
    if steps is not None and steps < 1:
        raise InputError(f"--steps is {steps}. Ask for at least one.")
    series.check_named(per_step, signature, steps)
    if foreign := [name for name in only if name not in signature.results]:
        raise InputError(f"There is no result {foreign}. Choose from {list(signature.results)}.")
    names = list(only or (to_table and signature.reported) or signature.results)
    job = Job(operator, source, names, steps, per_step, extrapolate)

    table = _table(job) if source.suffix.lower() in tables.SUFFIXES else None
    if table and per_step:
        _require_memory(job, 1, target)
        pieces = iter([_as_series(job, next(_from_table(table, signature, table.count)))])
    elif table and to_table:
        at_once = int(np.clip(NUMBERS_AT_ONCE // job.size, 1, ROWS_AT_ONCE))
        pieces = _from_table(table, signature, at_once)
    elif table:
        _require_memory(job, table.count, target)
        pieces = _from_table(table, signature, table.count)
    else:
        pieces = iter([_from_arrays(job, target)])
    try:
        if to_table:
            style = table.style if table else tables.Style()
            tables.write_table(target, _rows(job, pieces, table.header if table else []), style)
        else:
            job(next(pieces)).write(target)
    except OSError as error:
        raise InputError(
            f"Cannot write '{target}': {error.strerror or error}. Check that there is room and "
            "that you may write there, or choose another place."
        ) from error


def _table(job: Job) -> tables.Table:
    path, signature = job.source, job.operator.signature
    needed = [name for name in signature.inputs if name not in job.optional]
    table = tables.Table(path, _columns(signature, needed or signature.inputs))
    if len(given := _in_table(table, signature)) > len(needed):
        table = tables.Table(path, _columns(signature, given))
    for name in given if job.per_step is None and signature.stepping else ():
        if name not in signature.feedback and series.may_be_steps(
            name, table.count, signature, job.steps
        ):
            raise series.ambiguity(next(iter(signature.changing), name), table.count, job.steps)
    names = _columns(signature, given)
    for column in table.header:
        if column not in names and (name := column.partition("[")[0].strip()) in signature.inputs:
            raise InputError(
                f"The column '{column}' of '{path}' looks like the input '{name}', but only "
                f"{names} are read. Rename or delete it."
            )
    return table


def _columns(signature: Signature, names: Iterable[str]) -> list[str]:
    return [c for n in names for part in signature.inputs[n].view.parts for c in column_names(part)]


def _in_table(table: tables.Table, signature: Signature) -> list[str]:
    return [name for name in signature.inputs if {*_columns(signature, [name])} <= {*table.header}]


def _as_series(job: Job, samples: Samples) -> Samples:
    """A table's rows as the steps of one roll-out."""
    if len(samples.rows) != job.steps:
        raise InputError(
            f"'{job.source}' has {len(samples.rows)} rows, but --steps is {job.steps}. Give one "
            "row for each step."
        )
    per_step = {name: samples.inputs[name][:, None] for name in job.per_step or ()}
    fixed = {name: x for name, x in samples.inputs.items() if name not in per_step}
    if varying := [name for name, x in fixed.items() if (x != x[:1]).any()]:
        raise InputError(
            f"The rows of '{job.source}' are time steps, but they differ in {varying} too. Name "
            "those after --per-step, or give them one value."
        )
    return Samples(batches.select(fixed, [0]), per_step, rows=samples.rows)


def _from_table(table: tables.Table, signature: Signature, at_once: int) -> Iterator[Samples]:
    """A number for a field makes it uniform."""
    views = {name: signature.inputs[name].view for name in _in_table(table, signature)}
    counts = [sum(part.components for part in view.parts) for view in views.values()]
    unread = iter(table)
    while rows := list(itertools.islice(unread, at_once)):
        numbers = torch.tensor([row.numbers for row in rows], dtype=torch.float64)
        inputs: dict[str, Any] = {}
        for name, own in zip(views, numbers.split(counts, dim=1), strict=True):
            if signature.motion and (layout := signature.inputs[name]).view is not layout:
                # The dofs of a uniform field then depend on each row's shape.
                inputs[name] = list(layout.to_complex(own))
            else:
                inputs[name] = signature.inputs[name].to_dofs(own[:, views[name].component_of_dofs])
        first = first_inputs(inputs, 1, None, signature)
        yield Samples(as_inputs(first, signature), rows=rows)


def _from_arrays(job: Job, target: Path) -> Samples:
    signature = job.operator.signature
    inputs, unplaced = arrays.read_inputs(job.source, signature, job.optional)
    per_step = series.by_step(inputs, signature, job.steps, job.per_step)
    inputs = {name: values for name, values in inputs.items() if name not in per_step}
    first = as_inputs(first_inputs(inputs, job.steps or 1, per_step, signature), signature)
    if not (count := batches.batch_size(first)):
        raise InputError(f"'{job.source}' holds no samples. Give each input at least one row.")
    _require_memory(job, count, target)
    return Samples({n: x for n, x in first.items() if n not in per_step}, per_step, unplaced)


def _require_memory(job: Job, count: int, target: Path) -> None:
    """Arrays hold each element's values too, and each sample's points if the mesh moves."""
    signature = job.operator.signature
    moved = signature.mesh.points.shape[1] * bool(signature.motion)
    added = moved * len(signature.mesh.points)
    if target.suffix.lower() not in (*xdmf.SUFFIXES, *tables.SUFFIXES):
        for part in (part for name in job.names for part in signature.results[name].parts):
            added += part.element.to_polynomials.shape[0] * part.components if part.element else 0
            added += moved * len(nodes.points) if (nodes := polynomial_nodes(part)) else 0
    size = job.size + (job.steps or 1) * added
    memory.require(16 * count * size, "The result", "Split the inputs, or use --only.")


def _rows(job: Job, pieces: Iterator[Samples], header: list[str]) -> Iterator[list[Any]]:
    """The header, and a row for each sample or step: the cells that it had, then its results."""
    for index, samples in enumerate(pieces):
        columns = job(samples).summary()
        count = len(next(iter(columns.values()))) // (job.steps or 1)
        if job.steps and not (samples.per_step and "step" in header):
            columns = {"step": np.tile(np.arange(1, job.steps + 1), count)} | columns
        if not index:
            if taken := [name for name in columns if name in header]:
                raise InputError(
                    f"The results go in the columns {taken}, which '{job.source}' already has. "
                    "Rename or delete those."
                )
            yield [*header, *columns]
        given = [row.cells for row in samples.rows] or [[]] * count
        for number, values in enumerate(zip(*(c.tolist() for c in columns.values()), strict=True)):
            yield [*given[number * len(given) // (count * (job.steps or 1))], *values]
