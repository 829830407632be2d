"""Why an operator failed its test, from what the run measured."""

import math
from collections.abc import Iterator

import numpy as np

from fxpils.losses.preconditioned import PreconditionedLoss
from fxpils.training.evaluation import Evaluation
from fxpils.training.loop import Trainer
from fxpils.training.recipe import WARM_UP_STEPS

Sizes = dict[str, np.ndarray]
"""For each input, the mean value of each tested sample, or its size if it is a field."""

SMALL_LOSS = 0.01  # Of a constant's, and squared like it: an error of a tenth.
POOR_CONTRACTION = 0.9
MANY_SKIPPED = 0.05
GROWING = 3.0
"""The factor from a roll-out's first error to its last."""
STILL_FALLING = 0.8
"""The factor on the loss over the second half of a run."""
FEW, MOST_OF_THE_ERROR = 0.125, 0.8
END_OF_RANGE = 0.2


def explain_failure(trainer: Trainer, evaluation: Evaluation, sizes: Sizes) -> str | None:
    """The verdict and its likely causes, or None if the operator passes."""
    failed, poor = evaluation.failures(), evaluation.poor_changes()
    if not (failed or poor):
        return None
    causes = [*_causes_in_test(evaluation, (failed or poor)[0], sizes), *_causes_in_steps(trainer)]
    causes = causes or list(_causes_in_loss(trainer))
    if not failed:
        found = evaluation.changes[poor[0]]
        return (
            f"Training failed: roll-outs of {poor[0]} err by {found['error']:.0%} of its change "
            f"since the start, and the worst by {found['worst_error']:.0%}. {' '.join(causes)}"
        )
    return (
        f"Training failed: for {', '.join(failed)} the operator barely beats the mean field, or "
        f"does worse. {' '.join(causes)}"
    )


def _causes_in_test(evaluation: Evaluation, part: str, sizes: Sizes) -> Iterator[str]:
    errors = evaluation.errors[part].sum(dim=1).numpy()
    if broken := int((~np.isfinite(errors)).sum()):
        yield (
            f"Its prediction is NaN or infinite for {broken} of {len(errors)} samples. Check that "
            "the network is finite in evaluation mode, and that a roll-out stays bounded."
        )
        return
    first, *later = evaluation.errors[part].mean(dim=0).sqrt().tolist()
    if later and later[-1] > GROWING * first > 0:
        yield (
            f"Its error grows {later[-1] / first:.2g}-fold over the roll-out. Shorten the horizon, "
            "or train for longer."
        )
    worst = np.argsort(errors)[::-1][: int(FEW * len(errors))]
    if errors[worst].sum() > MOST_OF_THE_ERROR * errors.sum():
        count = 1 + np.searchsorted(errors[worst].cumsum(), MOST_OF_THE_ERROR * errors.sum())
        ends = " and ".join(_ends(sizes, worst[:count]))
        where = f", at {ends}. Narrow the range there" if ends else ". Narrow the distributions"
        yield f"Most of the error is in {count} of {len(errors)} samples{where}."


def _ends(sizes: Sizes, samples: np.ndarray) -> Iterator[str]:
    for name, values in sizes.items():
        typical = np.median(values[samples])
        for end, others in (("low", values > typical), ("high", values < typical)):
            if others.mean() >= 1 - END_OF_RANGE:
                yield f"the {end} end of '{name}'"


def _causes_in_steps(trainer: Trainer) -> Iterator[str]:
    steps, returns = len(trainer.losses), trainer.recovery.returns
    if returns or trainer.skipped > MANY_SKIPPED * steps:
        yield (
            f"{trainer.skipped} of {steps} steps were skipped for a spike or no finite loss. Lower "
            "--rate, and check that the form is finite for any values of the unknown."
        )


def _causes_in_loss(trainer: Trainer) -> Iterator[str]:
    loss, steps = trainer.recent_loss, len(trainer.losses)
    metric = trainer.loss.metric if isinstance(trainer.loss, PreconditionedLoss) else None
    contraction = metric.contraction if metric else None
    unpreconditioned = metric is not None and not (metric.preconditioners or metric.error_norm)
    if poor := unpreconditioned or (contraction or 0) > POOR_CONTRACTION:
        state = "is none" if unpreconditioned else f"is poor (contraction {contraction:.2f})"
        yield f"The preconditioner {state}, so the loss hides errors. Try --preconditioner lu."
    if loss < SMALL_LOSS and not poor:
        yield f"The loss is small ({loss:.1e}) beside that error. {_why_loss_misleads(trainer)}"
    elif steps <= WARM_UP_STEPS or _fall(trainer.losses) < STILL_FALLING:
        yield f"The loss was still falling after {steps:,} step(s). Train for longer (--steps)."
    elif not poor:
        yield (
            f"The loss stalled at {loss:.2g} of a constant's. Narrow the inputs' distributions, or "
            "try a larger network or a lower --rate."
        )


def _why_loss_misleads(trainer: Trainer) -> str:
    for name, (training, _) in trainer.problem.discrete.splits.items():
        return (
            f"It fits the {len(training.keys):,} training rows of '{name}', but not those held "
            "out. Give more rows, or a distribution that covers them."
        )
    if count := trainer.settings.training_samples:
        return f"It fits its {count:,} training samples, but no others. Raise --training-samples."
    is_exact = "LU" in getattr(trainer.loss, "description", "")
    remedy = "more steps" if is_exact else "--preconditioner lu"
    return (
        "The problem may have several solutions or be nearly singular, or the solution may vary "
        f"too little with the inputs. Try {remedy}, or a starting guess in the unknown."
    )


def _fall(losses: list[float]) -> float:
    """The median loss of the last tenth of the steps, over that of the tenth before the middle."""
    tenths = np.array_split([loss for loss in losses if not math.isnan(loss)], 10)
    return float(np.median(tenths[9]) / np.median(tenths[4]))
