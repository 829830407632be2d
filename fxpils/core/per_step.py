"""The arguments of a roll-out as users give them, brought to a ``Schedule``."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxpils.core import batches
from fxpils.core.matching import Given, as_inputs
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.core.stepping import Listed, Schedule, Series
from fxpils.errors import InputError

PerStep = Mapping[str, Sequence[Any] | Tensor | np.ndarray] | None
"""For each input that changes, its value at every step, in any form that an input may have."""


def as_schedule(
    inputs: Given, steps: int, per_step: PerStep, signature: Signature, wide: bool = False
) -> Schedule:
    """All of it finite, and of one batch size and dtype: float64 if ``wide``."""
    if not isinstance(steps, Integral) or steps < 1:
        raise InputError(f"Cannot roll out {steps} steps; ask for a whole number from 1 up.")
    first = as_inputs(first_inputs(inputs, steps, per_step, signature), signature, wide)
    listed = {n: _stacked(n, values, first, signature) for n, values in (per_step or {}).items()}
    rows = {f"per_step['{name}']": values[0] for name, values in listed.items()}
    count = batches.batch_size(batches.aligned(first | rows))
    series: dict[str, Series] = {n: Listed(x.expand(-1, count, -1)) for n, x in listed.items()}
    return Schedule({name: x.expand(count, -1) for name, x in first.items()}, series)


def first_inputs(inputs: Given, steps: int, per_step: PerStep, signature: Signature) -> Given:
    """Those of the first step, still as they were given. States that are left out get a start."""
    per_step = {} if per_step is None else per_step
    if not isinstance(inputs, Mapping) or not isinstance(per_step, Mapping):
        raise InputError(f"Pass inputs and per_step as dictionaries of {list(signature.inputs)}.")
    for name, values in per_step.items():
        is_series = hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0
        if name in signature.feedback or name in inputs or not is_series or len(values) != steps:
            raise InputError(
                f"per_step['{name}'] must hold {steps} values of an input that is neither fed "
                "back nor in inputs."
            )
    given = {**inputs, **{name: values[0] for name, values in per_step.items()}}
    starts = {name: start for name, start in signature.starts.items() if name not in given}
    arrays = [value for value in given.values() if isinstance(value, Tensor | np.ndarray)]
    like = batches.as_tensor(arrays[0][None][:0].real, "inputs") if arrays else torch.empty(0)
    for name, start in starts.items():
        if not isinstance(start, str):  # It must not widen the others.
            given[name] = torch.tensor(start[None]).to(like if arrays else torch.float64)
    return given | {n: given[s] for n, s in starts.items() if isinstance(s, str) and s in given}


def by_step(solution: Given, signature: Signature, per_step: PerStep) -> list[Given]:
    """The unknowns of each step of a roll-out, or nothing if ``solution`` is a single step's."""
    given = solution.items() if isinstance(solution, Mapping) else ()
    shapes = {n: tuple(getattr(x, "shape", ())) for n, x in given if n not in signature.outputs}
    if not per_step and all(len(shape) != 3 for shape in shapes.values()):
        return []
    lengths = {shape[1] if len(shape) == 3 else 0 for shape in shapes.values()}
    if len(lengths) != 1 or 0 in lengths:
        raise InputError(
            f"The solution has the shapes {shapes}. Give every step of each unknown, as rollout "
            "returns them: (batch, steps, dofs)."
        )
    return [{name: solution[name][:, step] for name in shapes} for step in range(lengths.pop())]


def _stacked(name: str, values: Any, first: Fields, signature: Signature) -> Tensor:
    """``(steps, batch, dofs)``, or with one row if that serves the whole batch."""
    layout, like = signature.inputs[name], first[name]
    if isinstance(values, Tensor | np.ndarray) and not layout.is_complex:
        array = batches.as_tensor(values, name).to(like)
        array = array[:, None, None] if array.ndim == layout.size == 1 else array
        if array.shape[2:] == (layout.size,):
            if found := batches.first_not_finite({name: array.flatten(1)}):
                raise InputError(
                    f"'{name}' is NaN or infinite at step {found[1] + 1}; pass finite values."
                )
            return array
    fields = (as_inputs(first | {name: value}, signature)[name] for value in values)
    rows = [(x if x.stride(0) else x[:1]).to(like) for x in fields]
    if len({len(x) for x in rows} - {1}) > 1:
        raise InputError(f"The steps of per_step['{name}'] differ in batch size. Give each alike.")
    return torch.stack(torch.broadcast_tensors(*rows))
