"""A time step's operator, taken many times."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from fxpils import memory
from fxpils.core.maps import is_transformed
from fxpils.core.spaces import Fields
from fxpils.core.stepping import Schedule
from fxpils.errors import InputError
from fxpils.inputs.ranges import Drift
from fxpils.inputs.reduction import roots
from fxpils.prediction.modal import Decoder, Trace, missed, needed_for, stays_on_modes
from fxpils.prediction.predictor import Predictor

SMALL_BYTES = 2**27  # Asking for the free memory would cost more than such a roll-out risks.


class RollOut:
    """Some results at some steps, ``(batch, steps, dofs)``.

    Args:
        predictors: Gives the cheapest predictor of some results, or without any the whole one.
        training: Whether gradients are to reach the weights.
    """

    def __init__(
        self,
        predictors: Callable[..., Predictor],
        schedule: Schedule,
        steps: int,
        names: list[str],
        keep: slice | Sequence[int] | None,
        training: bool,
    ) -> None:
        self._predictors, self._whole, self._schedule = predictors, predictors([]), schedule
        self._names, self._training, kept = names, training, _kept_steps(keep, steps)
        self._like = like = next(iter(schedule.first.values()))
        dofs = sum(self._whole.signature.results[name].size for name in names)
        size = 2 * len(kept) * len(like) * dofs * like.itemsize
        if like.is_cpu and size > SMALL_BYTES:
            remedy = "Take fewer steps or samples, or ask for less with only= or keep=."
            memory.require(size, f"A roll-out of {steps:,} steps", remedy)
        self._kept = np.array(kept)
        self._steps = int(self._kept.max()) + 1

    def __call__(self, object_to: Callable[[str], None]) -> Fields:
        given = [*self._schedule.first.values(), *self._schedule.at(0).values()]
        if stays_on_modes(self._whole) and not any(map(is_transformed, given)):
            wanted = self._training or any(values.requires_grad for values in given)
            with torch.set_grad_enabled(wanted and torch.is_grad_enabled()):
                trace = Trace.of(self._whole, self._schedule, self._steps)
                if self._is_ordinary(trace):
                    return self._decoded(trace)
        return self._step_by_step(object_to)

    def _decoded(self, trace: Trace) -> Fields:
        """Outputs are decoded apart from the unknowns, since they may read only a few dofs."""
        signature, kept = self._whole.signature, torch.from_numpy(self._kept).to(self._like.device)
        results: Fields = {}
        for kind in signature.unknowns, signature.outputs:
            if names := [name for name in self._names if name in kind]:
                predictor = self._predictors(names, roots(signature))
                decoder = Decoder(predictor, self._like, needed_for(predictor.signature, names))
                results |= decoder.results(trace, names, kept)
        return {name: results[name] for name in self._names}

    @torch.no_grad()
    def _is_ordinary(self, trace: Trace) -> bool:
        """Whether the steps that are most likely to fail the checks pass them.

        If not, it takes the steps one by one to say where they go wrong.
        """
        whole, first = self._whole, self._schedule.first
        check, signature = whole.range, whole.signature
        if not all(x.sum().isfinite() for x in trace.coefficients.values()):
            return False
        changing = [*self._schedule.series, *signature.stepping.clocks]
        series = {n: trace.given[n].flatten(0, 1) for n in changing if n not in check.loads}
        if series and check.complaint(series, None):
            return False
        sizes, drift = check.sizes(first), Drift(check, first)
        if whole.complaint(first, sizes) or drift.complaint(first, sizes, 0):
            return False
        decoder = Decoder(whole, self._like, signature.inputs)
        rows = torch.arange(len(self._like), device=self._like.device)
        for steps in self._suspects(trace):
            inputs = decoder.fields(trace, steps, rows)
            sizes, when = check.sizes(inputs), steps.numpy(force=True)[:, None]
            if whole.complaint(inputs, sizes) or drift.complaint(inputs, sizes, when):
                return False
        if signature.motion and {*changing, *signature.feedback} & {*signature.motion.supports}:
            each = (decoder.fields(trace, 0 * rows + step, rows) for step in range(1, self._steps))
            if any(map(whole.folds.complaint, each)):
                return False
        return not whole.folds.complaint(first)

    def _suspects(self, trace: Trace) -> Tensor:
        """Each roll-out's steps with the largest states and the most unusual fields, in order.

        Past the horizon the checks are closer, and compare with the largest loads before.
        """
        whole, series, found = self._whole, self._schedule.series, list[Tensor]()
        signature, end = whole.signature, whole.range.horizon + 1

        def sizes(names: Iterable[str]) -> Tensor:
            return torch.cat([trace.coefficients[n] for n in names], dim=2).double().norm(dim=2)

        measures = [sizes(names)] if (names := roots(signature)) else []
        if is_longer := self._steps > end:
            found.append(self._like.new_full([len(self._like)], self._steps - 1, dtype=torch.long))
            measures += [sizes([name]) for name in series if name in whole.range.loads]
        found += [x[:end].argmax(dim=0) for x in measures]
        found += [x[end:].argmax(dim=0) + end for x in measures if is_longer]
        fields = (name for name in series if signature.view.inputs[name].parts[0].nodes)
        found += [missed(whole, trace, name).argmax(dim=0) for name in fields]
        return torch.stack(found).sort(dim=0).values if found else torch.empty(0)

    def _step_by_step(self, object_to: Callable[[str], None]) -> Fields:
        """Each kind of objection is made once."""
        stepping, names = self._whole.signature.stepping, self._names
        predictor = self._predictors(needed := dict.fromkeys([*names, *stepping.results]))
        drift = Drift(predictor.range, predictor.picked(self._schedule.first))
        counter, objected = itertools.count(), set()

        def object_once(kind: str, complaint: str | None) -> None:
            if complaint and kind not in objected:
                object_to(complaint)
                objected.add(kind)

        def checked_step(whole: Fields) -> Fields:
            step, inputs = next(counter), predictor.picked(whole)
            when, sizes = f" at step {step + 1}", predictor.range.sizes(inputs)
            if "input" not in objected:
                complaint = predictor.complaint(inputs, sizes, when)
                complaint = complaint or predictor.folds.complaint(whole, when)
                object_once("input", complaint or drift.complaint(inputs, sizes, step))
            results = predictor.in_chunks(inputs, needed, True, sizes, self._training)
            object_once("result", predictor.not_finite(results, when))
            return results

        run, kept = (
            stepping.run(checked_step, self._schedule, self._steps),
            set(self._kept.tolist()),
        )
        history = {i: [found[n] for n in names] for i, (found, _) in enumerate(run) if i in kept}
        columns = zip(*(history[step] for step in self._kept), strict=True)
        return {name: torch.stack(x, dim=1) for name, x in zip(names, columns, strict=True)}


def _kept_steps(keep: slice | Sequence[int] | None, steps: int) -> Sequence[int]:
    every, keep = range(steps), slice(None) if keep is None else keep
    try:
        kept = every[keep] if isinstance(keep, slice) else [every[index] for index in keep]
    except IndexError, TypeError, ValueError:
        kept = []
    if not kept:
        raise InputError(
            f"keep={keep!r} picks none of the {steps} steps. Give a slice or a list of indices "
            "that count from zero, such as [-1] for the last."
        )
    return kept
