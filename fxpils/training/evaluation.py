"""An operator's errors on test samples, against finite-element solves."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxpils.core import batches
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.core.stepping import Schedule
from fxpils.inputs.scales import Scale, levels, relative, relative_gradients, squared_units
from fxpils.operator import Operator
from fxpils.ranks import Ranks
from fxpils.training.changes import change_metrics, squares
from fxpils.training.outputs import Measured, measure, output_metrics

# An error above this fraction of the variation between samples is no better than a mean field.
FAILURE = 0.5

Case = tuple[Schedule, list[Fields]]
"""A batch of inputs, and its reference solution after each time step."""


class Example(NamedTuple):
    """Some test samples, with their unknowns and outputs as ``(samples, steps, dofs)``."""

    schedule: Schedule
    predictions: Fields
    references: Fields


@dataclass
class Evaluation:
    """Squared L² norms of each part, ``(samples, steps)``, and the first samples' fields.

    Attributes:
        errors: Those of prediction minus reference, on each sample's mesh.
        errors_at_rest: The same on the unmoved mesh, where samples are compared with each other.
        references: Those of the reference; the first column is a roll-out's initial state.
        variations: Those of the reference minus its mean over samples, averaged over samples.
        departures: Those of the mean reference minus the part's offset.
        gradient_errors: Each sample's relative error in each gradient that the form uses.
        rises: Those of the reference above its level at rest, for a part that stays far from zero.
        units: That of a field of the part's usual size, which stands in for a reference of zero.
        outputs: The errors of the outputs.
        changes: For a time step, those of all results relative to their change since the start.
        example: The first of this rank's samples.
    """

    errors: Fields
    errors_at_rest: Fields
    references: Fields
    variations: Fields
    departures: Fields
    gradient_errors: Fields
    rises: Fields
    units: dict[str, float]
    outputs: dict[str, dict[str, float]]
    changes: dict[str, dict[str, Any]]
    example: Example | None

    def relative_errors(self) -> Fields:
        """Each sample's error, over all time steps together."""
        return {
            name: relative(errors.sum(1), self.references[name].sum(1), self.units[name])
            for name, errors in self.errors.items()
        }

    def errors_over(self, baseline: Fields) -> dict[str, float]:
        """The root-mean-square error over a baseline's, wherever that is more than rounding."""
        return {
            name: (errors.mean(0).sum() / baseline[name].sum()).sqrt().item()
            for name, errors in self.errors_at_rest.items()
            if baseline[name].sum() > 1e-14 * self.units[name]
        }

    def failures(self) -> list[str]:
        """The parts that are no better than their mean field, or a constant if they do not vary.

        So is one whose gradient is half wrong.
        """
        errors = {name: e.mean().item() for name, e in self.relative_errors().items()}
        errors |= self.errors_over(self.departures) | self.errors_over(self.variations)
        slopes = {name: e.mean().item() for name, e in self.gradient_errors.items()}
        return [n for n, e in errors.items() if not (e < FAILURE and slopes.get(n, 0) < FAILURE)]

    def poor_changes(self) -> list[str]:
        """The parts whose roll-outs err by half of their change, or in one case by all of it."""
        return [
            name
            for name, found in self.changes.items()
            if name in self.errors
            and not (found["error"] < FAILURE and found["worst_error"] < 2 * FAILURE)
        ]

    def metrics(self) -> dict[str, Any]:
        errors = self.relative_errors()
        metrics: dict[str, Any] = {
            "tested_samples": batches.batch_size(errors),
            "test_error": {name: e.mean().item() for name, e in errors.items()},
            "worst_error": {name: e.max().item() for name, e in errors.items()},
            "error_over_variation": self.errors_over(self.variations),
            "gradient_error": {name: e.mean().item() for name, e in self.gradient_errors.items()},
            "worst_gradient_error": {n: e.max().item() for n, e in self.gradient_errors.items()},
            "error_over_rise": {
                name: relative(self.errors[name].sum(1), rise.sum(1), self.units[name])
                .mean()
                .item()
                for name, rise in self.rises.items()
            },
        }
        if self.outputs:
            metrics["outputs"] = self.outputs
        if self.changes:
            metrics["over_change"] = self.changes
        if any(e.shape[1] > 1 for e in self.errors.values()):
            metrics["error_by_step"] = {
                name: relative(e, self.references[name][:, 1:], self.units[name]).mean(0).tolist()
                for name, e in self.errors.items()
            }
        return metrics


@torch.no_grad()
def evaluate(
    operator: Operator, cases: Iterable[Case], ranks: Ranks | None = None
) -> Evaluation | None:
    """Compare free roll-outs (of one step, for a steady problem) with the references.

    Each rank brings its own cases. Without any, there is no evaluation.
    """
    signature, scales, share = operator.signature, operator.scales, None
    comparison, norms = _Comparison(operator), partial(_norms, signature)
    compared = [comparison.of_batch(*case) for case in cases]
    if compared:
        spread = batches.concatenate(batch.figures["spreads"] for batch in compared)
        count = batches.batch_size(spread)
        shift = comparison.sums.div_(count)[None]
        variance = {n: spread[n].mean(dim=0) - x[0] for n, x in norms(shift).items()}
        share = _Share(compared, count, shift + comparison.pivot, variance)
    shares = [share for share in (ranks or Ranks()).collect(share) if share]
    if not shares:
        return None
    # The whole variance is that within the shares plus that between their means.
    weights = torch.tensor([share.samples for share in shares], dtype=torch.float64)
    weights /= weights.sum()
    means = torch.cat([share.mean for share in shares])
    between = norms(means - torch.tensordot(weights, means, 1))
    variations = {
        n: weights @ (b + torch.stack([s.variance[n] for s in shares])) for n, b in between.items()
    }
    offsets = torch.from_numpy(levels(signature, scales, "offset"))
    departures = norms(torch.tensordot(weights, means, 1)[None] - offsets)
    compared = [batch for share in shares for batch in share.batches]
    figures = {k: batches.concatenate(b.figures[k] for b in compared) for k in compared[0].figures}
    wrong, right = ({n: x.sum(1) for n, x in figures[k].items()} for k in ("wrong", "right"))
    return Evaluation(
        figures["errors"],
        figures["resting"],
        figures["references"],
        variations,
        departures,
        relative_gradients(wrong, right, signature, scales),
        figures["rises"],
        squared_units(signature, scales),
        output_metrics(signature, [batch.outputs for batch in compared]),
        change_metrics(signature, figures["changes"]),
        comparison.example,
    )


def _norms(signature: Signature, stacked: Tensor) -> Fields:
    """From ``(rows, steps, dofs)`` to each part's ``(rows, steps)``."""
    return _by_step([signature.squared_norms(signature.unstack(x)) for x in stacked.unbind(1)])


def _by_step(steps: list[Fields]) -> Fields:
    return {name: torch.stack([step[name] for step in steps], dim=1) for name in steps[0]}


class _Compared(NamedTuple):
    """One batch's squared norms of each kind, ``(samples, steps)``, and its outputs' figures."""

    figures: dict[str, Fields]
    outputs: Measured


class _Comparison:
    """Takes predictions and references step by step, and keeps little more than their norms.

    Attributes:
        pivot: One reference, ``(steps, dofs)``. Variances are taken about it, lest they cancel
            against a large mean.
        sums: Those of all references' differences from it.
        example: The first batch of a steady problem, or else the first roll-out.
    """

    def __init__(self, operator: Operator) -> None:
        self._operator, self._signature, scales = operator, operator.signature, operator.scales
        parts = self._signature.stacked_parts()
        self._raised = [part.name for part in parts if _is_raised(scales[part.name])]
        self._rest = torch.from_numpy(levels(self._signature, scales, "rest"))[None]
        self.example: Example | None = None

    def of_batch(self, schedule: Schedule, states: list[Fields]) -> _Compared:
        signature, stepping = self._signature, self._signature.stepping
        if is_first := self.example is None:
            self.pivot = torch.cat([signature.stack(batches.select(x, [0])) for x in states])
            self.sums = torch.zeros_like(self.pivot)
        previous = stepping.previous(schedule.first)
        start = signature.unstack(self._rest) | previous
        initial = {n: previous.get(n, torch.zeros_like(x)) for n, x in states[0].items()}
        rows = torch.arange(1 if stepping else batches.batch_size(schedule.first))
        # Unlike ``rollout``, this goes on however far a state strays.
        predictions = stepping.run(self._operator.predict_in_chunks, schedule, len(states))
        figures, outputs, shown = list[dict[str, Fields]](), [], []
        for pair in zip(predictions, stepping.replay(states, schedule), strict=True):
            predicted, exact = (u | signature.evaluate(u, given) for u, given in pair)
            start, inputs = {n: start.get(n, x) for n, x in exact.items()}, pair[1][1]
            changes = squares(signature, predicted, exact, start) if stepping else {}
            figures.append(self._of_step(len(figures), predicted, exact, inputs, changes))
            outputs.append(measure(signature, predicted, exact, inputs))
            shown += [[batches.select(x, rows) for x in (predicted, exact)]] if is_first else []
        if is_first:
            guessed, true = (_by_step(list(steps)) for steps in zip(*shown, strict=True))
            self.example = Example(schedule.select(rows), guessed, true)
        found = {kind: _by_step([step[kind] for step in figures]) for kind in figures[0]}
        for name, x in signature.squared_norms(initial, schedule.first).items():
            found["references"][name] = torch.cat([x[:, None], found["references"][name]], dim=1)
        return _Compared(found, {n: np.stack([o[n] for o in outputs], axis=1) for n in outputs[0]})

    def _of_step(
        self, step: int, predicted: Fields, exact: Fields, inputs: Fields, changes: Fields
    ) -> dict[str, Fields]:
        signature = self._signature
        norms, stacked = signature.squared_norms, signature.stack(exact)
        moved = signature.placed(inputs) if signature.motion else None
        exact = {name: exact[name] for name in signature.unknowns}
        error = {name: predicted[name] - values for name, values in exact.items()}
        above = norms(signature.unstack(stacked - self._rest), moved) if self._raised else {}
        self.sums[step] += (spread := stacked - self.pivot[step]).sum(dim=0)
        return {
            "errors": (errors := norms(error, moved)),
            "resting": norms(error) if moved else errors,
            "references": norms(exact, moved),
            "spreads": norms(signature.unstack(spread)),
            "wrong": signature.squared_gradients(error, moved),
            "right": signature.squared_gradients(exact, moved),
            "rises": {name: above[name] for name in self._raised},
            "changes": changes,
        }


def _is_raised(scale: Scale) -> bool:
    """Whether a part is further from zero than it varies, as a temperature in kelvin is."""
    return bool(np.abs(scale.rest).max() > (scale.high - scale.low).max())


class _Share(NamedTuple):
    """One rank's norms, and the mean and variance of its references."""

    batches: list[_Compared]
    samples: int
    mean: Tensor
    variance: Fields
