"""The metrics of a run: what it chose, how it went and how the operator tests."""

import platform
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fxpils.core.problem import batches_of_test
from fxpils.core.samplers import row_keys
from fxpils.core.spaces import Fields
from fxpils.core.stepping import Schedule
from fxpils.networks.network import Network
from fxpils.training.diagnosis import explain_failure
from fxpils.training.display import Display
from fxpils.training.evaluation import Case, evaluate
from fxpils.training.loop import Trainer


def choices(trainer: Trainer) -> dict[str, str]:
    model, settings = trainer.operator.model, trainer.settings
    size = sum(parameter.numel() for parameter in model.parameters())
    sizes = model.settings if isinstance(model, Network) else {}
    sizes = {
        name: size
        for name, size in sizes.items()
        if name not in ("details", "carried", "is_linear")
    }
    details = f", {sizes}" if sizes else ""
    solves = "roll-outs" if trainer.problem.signature.stepping else "solves"
    responses = trainer.problem.survey().responses
    swept = responses.reduction.swept if responses.reduction else 0
    solves += f" and {swept} of preconditioner sweeps" if swept else ""
    precision = str(trainer.dtype).removeprefix("torch.")
    return {
        "set-up": f"{responses.solves} finite-element {solves}, none of them a label",
        "network": f"{type(model).__name__}, {size:,} parameters{details}",
        "preconditioner": getattr(trainer.loss, "description", type(trainer.loss).__name__),
        "recipe": f"{settings.optimizer} at rate {trainer.recipe.peak_rate:g}, batches of "
        f"{settings.batch}, residual in {precision}, {trainer.ranks.size} rank(s) of "
        f"{torch.get_num_threads()} thread(s) on {trainer.device.type}",
    }


def training_metrics(trainer: Trainer) -> dict[str, Any]:
    return {
        "steps": len(trainer.losses),
        "train_seconds": trainer.seconds,
        "cores": trainer.ranks.size * torch.get_num_threads(),
        "final_loss": trainer.recent_loss,
        "skipped_steps": trainer.skipped,
        "skipped_samples": trainer.skipped_samples,
        "held_out": trainer.history.held_out_after(trainer.problem.discrete),
        "recoveries": trainer.recovery.returns,
        **choices(trainer),
        "configuration": trainer.settings.as_data(),
        "versions": _versions(),
    }


def measure_errors(trainer: Trainer, display: Display) -> tuple[dict[str, Any], Any]:
    """The metrics of the test, whose batches the ranks take in turn, and an example to show.

    The verdict goes into the trainer's history.
    """
    ranks, count = trainer.ranks, trainer.settings.test_samples or 0
    failures: list[str] = []
    keys: list[dict[str, np.ndarray]] = []
    sizes: list[dict[str, np.ndarray]] = []

    def cases() -> Iterator[Case]:
        mine = batches_of_test(count)[ranks.rank :: ranks.size]
        with display.bar("Testing") as advance:
            for done, (index, size) in enumerate(mine, 1):
                references = trainer.problem.references(index, size)
                failures.extend(references.failures.values())
                if references.states:
                    inputs = _with_histories(references.schedule, len(references.states))
                    keys.append({n: row_keys(x.numpy()) for n, x in inputs.items()})
                    sizes.append(_sizes(inputs))
                    yield references.schedule, references.states
                advance(done / len(mine), f"{count} samples against finite-element solves")

    evaluation = evaluate(trainer.operator, cases(), ranks) if count else None
    metrics, step = {}, len(trainer.losses)
    if evaluation:
        metrics = evaluation.metrics() | _novelty(trainer, _joined(ranks.collect(keys)))
        failure = explain_failure(trainer, evaluation, _joined(ranks.collect(sizes)))
        trainer.history.note_test(failure, step)
        parts = trainer.problem.signature.stacked_parts()
        metrics["derivative"] = {p.name: p.element.derivative for p in parts if p.element}
        metrics["failed"] = False
    if reasons := [reason for share in ranks.collect(failures) for reason in share]:
        tested = metrics.setdefault("tested_samples", 0)
        metrics["failed_solves"] = reasons
        metrics["warning"] = (
            f"Only {tested} of {count} samples were tested, since the rest had no reference. "
            f"{reasons[0]}"
        )
        if not tested and not trainer.history.failure:
            trainer.history.note_test("The operator could not be tested.", step)
    return metrics, evaluation and evaluation.example


def with_verdict(metrics: dict[str, Any], trainer: Trainer) -> dict[str, Any]:
    """The metrics, marked with a failure that stands against the weights."""
    if not (failure := trainer.history.failure):
        return metrics
    sentences = [failure, metrics.get("warning")]
    if len(trainer.losses) > trainer.history.failed_at:
        sentences.insert(1, "It has been trained further since, but not tested again.")
    warning = " ".join(filter(None, sentences))
    return metrics | {"failed": True, "failure": failure, "warning": warning}


def _with_histories(schedule: Schedule, steps: int) -> Fields:
    """The first inputs, but for one that changes its values at several steps, side by side."""
    chosen = range(0, steps, 1 + steps // 16)
    return schedule.first | {
        name: torch.cat([series.at(step) for step in chosen], dim=1)
        for name, series in schedule.series.items()
    }


def _sizes(inputs: Fields) -> dict[str, np.ndarray]:
    """Each sample's value if it is one number, and else its root mean square."""
    return {
        name: (x[:, 0] if (x == x[:, :1]).all() else x.square().mean(dim=1).sqrt()).numpy()
        for name, x in inputs.items()
    }


def _joined(shares: list[list[dict[str, np.ndarray]]]) -> dict[str, np.ndarray]:
    """The batches of all ranks, in the order that an ``Evaluation`` has them."""
    listed = [batch for share in shares for batch in share]
    return {name: np.concatenate([batch[name] for batch in listed]) for name in listed[0]}


def _novelty(trainer: Trainer, keys: dict[str, np.ndarray]) -> dict[str, Any]:
    """How far the test samples with those keys differ from each other and from training's."""
    seen = {name for share in trainer.ranks.collect(trainer.samples.seen(keys)) for name in share}
    seen.update(trainer.history.doubtful(trainer.problem.discrete))
    distinct = len(set(zip(*keys.values(), strict=True)))
    return {"seen_in_training": sorted(seen), "distinct_samples": distinct}


def _versions() -> dict[str, str]:
    libraries = ("fxpils", "torch", "numpy", "scipy", "dolfinx", "petsc4py")
    loaded = {
        name: str(sys.modules[name].__version__) for name in libraries if sys.modules.get(name)
    }
    return {"python": platform.python_version(), **loaded}
