"""A time step's operator, taken many times."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch

from fxpils import memory
from fxpils.core import batches
from fxpils.core.matching import Given
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.errors import InputError
from fxpils.inputs.ranges import Drift
from fxpils.prediction.predictor import Predictor

SMALL_BYTES = 2**27  # Asking for the free memory would cost more than such a roll-out risks.


def schedule(
    signature: Signature,
    inputs: Given,
    steps: int,
    per_step: Mapping[str, Sequence[Any]],
    names: list[str],
    convert: Callable[[Given], Fields],
) -> tuple[Fields, list[Fields]]:
    """The inputs of the first step, and for each step those that it changes."""
    if not (stepping := signature.stepping):
        raise InputError("This operator is no time step. Build its problem with feedback=.")
    if not isinstance(steps, Integral) or steps < 1:
        raise InputError(f"Cannot roll out {steps} steps; ask for a whole number from 1 up.")
    for name, values in per_step.items():
        if name in stepping.states or name in inputs or len(values) != steps:
            raise InputError(
                f"per_step['{name}'] must hold {steps} values of an input that is neither fed "
                "back nor in inputs."
            )
    first = convert({**inputs, **{name: v[0] for name, v in per_step.items()}})
    like, dofs = next(iter(first.values())), sum(signature.results[name].size for name in names)
    size = 2 * int(steps) * len(like) * dofs * like.itemsize
    if like.is_cpu and size > SMALL_BYTES:
        remedy = "Take fewer steps or samples, or ask for less with only=."
        memory.require(size, f"A roll-out of {steps:,} steps", remedy)

    def changes(step: int) -> Fields:
        given = {name: values[step] for name, values in per_step.items()}
        fields = convert(first | given) if given else {}
        return {name: fields[name] for name in given}

    return first, list(map(changes, range(steps)))


def roll_out(
    predictor: Predictor,
    first: Fields,
    changes: list[Fields],
    names: list[str],
    training: bool,
    object_to: Callable[[str], None],
) -> Fields:
    """Those results, ``(batch, steps, dofs)``. Each kind of objection is made once."""
    stepping, check = predictor.signature.stepping, predictor.range
    needed = dict.fromkeys([*names, *stepping.states.values()])
    drift, counter, objected = Drift(check, predictor.picked(first)), itertools.count(), set()

    def object_once(kind: str, complaint: str | None) -> None:
        if complaint and kind not in objected:
            object_to(complaint)
            objected.add(kind)

    def checked_step(whole: Fields) -> Fields:
        step, inputs = next(counter), predictor.picked(whole)
        when, sizes = f" at step {step + 1}", check.sizes(inputs)
        if "input" not in objected:
            complaint = check.complaint(inputs, sizes, when) or predictor.folds.complaint(
                whole, when
            )
            object_once("input", complaint or drift.complaint(inputs, sizes, step))
        results = predictor.in_chunks(inputs, needed, True, sizes, training)
        object_once("result", predictor.not_finite(results, when))
        return results

    def drive(step: int, inputs: Fields) -> Fields:
        return batches.aligned(inputs | changes[step])

    run = stepping.run(checked_step, first, len(changes), drive)
    history = [{name: results[name] for name in names} for results, _ in run]
    return {
        name: torch.stack(torch.broadcast_tensors(*(step[name] for step in history)), dim=1)
        for name in names
    }
