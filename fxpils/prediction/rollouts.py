"""A time step's operator, taken many times."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fxpils import memory
from fxpils.core.matching import Given
from fxpils.core.per_step import as_schedule
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.core.stepping import Schedule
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
    wide: bool,
) -> Schedule:
    """The inputs of each step, if there is memory for those results."""
    if not signature.stepping:
        raise InputError("This operator is no time step. Build its problem with feedback=.")
    found = as_schedule(inputs, steps, per_step, signature, wide)
    first = found.first
    like, dofs = next(iter(first.values())), sum(signature.results[name].size for name in names)
    size = 2 * int(steps) * len(like) * dofs * like.itemsize
    if like.is_cpu and size > SMALL_BYTES:
        remedy = "Take fewer steps or samples, or ask for less with only=."
        memory.require(size, f"A roll-out of {steps:,} steps", remedy)
    return found


def roll_out(
    signature: Signature,
    predictor: Predictor,
    given: Schedule,
    steps: int,
    names: list[str],
    training: bool,
    object_to: Callable[[str], None],
) -> Fields:
    """Those results, ``(batch, steps, dofs)``. Each kind of objection is made once."""
    check, needed = predictor.range, dict.fromkeys([*names, *signature.stepping.results])
    drift, counter, objected = Drift(check, predictor.picked(given.first)), itertools.count(), set()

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

    run = signature.stepping.run(checked_step, given, steps)
    history = [{name: results[name] for name in names} for results, _ in run]
    return {
        name: torch.stack(torch.broadcast_tensors(*(step[name] for step in history)), dim=1)
        for name in names
    }
