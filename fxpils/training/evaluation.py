"""An operator's errors on test samples, against finite-element solves."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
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
from fxpils.training.outputs import Measured, measure, output_metrics

# An error above this fraction of the variation between samples is no better than a mean field.
FAILURE = 0.5

Case = tuple[Schedule, list[Fields]]
"""A batch of inputs, and its reference solution after each time step."""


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
        example: The inputs, predictions and references of this rank's first batch, with outputs.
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
    example: tuple[Fields, Fields, Fields] | None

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
    signature = operator.signature

    def norms(
        stacked: Tensor, inputs: Fields | None = None, of: Callable[..., Fields] | None = None
    ) -> Fields:
        flat = (of or signature.squared_norms)(signature.unstack(stacked.flatten(0, 1)), inputs)
        return {name: values.view(stacked.shape[:2]) for name, values in flat.items()}

    def gradients(stacked: Tensor, inputs: Fields | None) -> Fields:
        return {n: x.sum(1) for n, x in norms(stacked, inputs, signature.squared_gradients).items()}

    scales, parts = operator.scales, signature.stacked_parts()
    raised = [p.name for p in parts if _is_raised(scales[p.name])]
    errors, references, spreads, slopes, rises, example = [], [], [], [], [], None
    resting, measured = [], []
    sums: Any = 0
    for schedule, states in cases:
        inputs = schedule.first
        exact = torch.stack([signature.stack(state) for state in states], dim=1)
        # Unlike ``rollout``, this goes on however far a state strays.
        steps = list(signature.stepping.run(operator.predict_in_chunks, schedule, len(states)))
        predicted = torch.stack([signature.stack(state) for state, _ in steps], dim=1)
        solved = list(signature.stepping.replay(states, schedule))
        given = [own for _, own in solved]
        outputs = _outputs(signature, steps), _outputs(signature, solved)
        measured.append(measure(signature, *outputs, given))
        if example is None:
            guessed, true = signature.unstack(predicted), signature.unstack(exact)
            example = (inputs, guessed | outputs[0], true | outputs[1])
            # Variances are taken about one sample, lest they cancel against a large mean.
            pivot = exact[:1]
        initial = {name: torch.zeros_like(values) for name, values in states[0].items()}
        initial |= signature.stepping.previous(inputs)
        moved = _placed(signature, given)
        errors.append(norms(predicted - exact, moved))
        resting.append(norms(predicted - exact) if moved else errors[-1])
        whole = torch.cat([signature.stack(initial)[:, None], exact], dim=1)
        references.append(norms(whole, _placed(signature, [inputs, *given])))
        spreads.append(norms(exact - pivot))
        wrong, right = gradients(predicted - exact, moved), gradients(exact, moved)
        slopes.append(relative_gradients(wrong, right, signature, scales))
        rest = torch.from_numpy(levels(signature, scales, "rest")) if raised else None
        above = {} if rest is None else norms(exact - rest, moved)
        rises.append({name: above[name] for name in raised})
        sums = sums + (exact - pivot).sum(dim=0, keepdim=True)

    share = None
    if example is not None:
        spread = batches.concatenate(spreads)
        count = batches.batch_size(spread)
        shift = norms(sums / count)
        variance = {name: spread[name].mean(dim=0) - shift[name][0] for name in spread}
        mean = pivot + sums / count
        share = _Share(errors, resting, references, slopes, rises, measured, count, mean, variance)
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
    return Evaluation(
        batches.concatenate(batch for share in shares for batch in share.errors),
        batches.concatenate(batch for share in shares for batch in share.resting),
        batches.concatenate(batch for share in shares for batch in share.references),
        variations,
        departures,
        batches.concatenate(batch for share in shares for batch in share.slopes),
        batches.concatenate(batch for share in shares for batch in share.rises),
        squared_units(signature, operator.scales),
        output_metrics(signature, [batch for share in shares for batch in share.measured]),
        example,
    )


def _outputs(signature: Signature, steps: list[tuple[Fields, Fields]]) -> Fields:
    """From each step's solution and inputs to ``(samples, steps, dofs)``."""
    outputs = [signature.evaluate(*step) for step in steps]
    return {name: torch.stack([own[name] for own in outputs], dim=1) for name in signature.outputs}


def _placed(signature: Signature, steps: list[Fields]) -> Fields | None:
    """If the mesh moves, the inputs of every step of every sample as one batch."""
    if signature.motion is None:
        return None
    flat = {n: torch.stack([own[n] for own in steps], dim=1).flatten(0, 1) for n in steps[0]}
    return signature.placed(flat)


def _is_raised(scale: Scale) -> bool:
    """Whether a part is further from zero than it varies, as a temperature in kelvin is."""
    return bool(np.abs(scale.rest).max() > (scale.high - scale.low).max())


class _Share(NamedTuple):
    """One rank's norms, and the mean and variance of its references."""

    errors: list[Fields]
    resting: list[Fields]
    references: list[Fields]
    slopes: list[Fields]
    rises: list[Fields]
    measured: list[Measured]
    samples: int
    mean: Tensor
    variance: Fields
