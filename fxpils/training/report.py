"""The metrics of a run: what it chose, how it went and how the operator tests."""

import platform
import sys
from collections.abc import Iterator
from typing import Any

import torch

from fxpils.discrete.problem import batches_of_test
from fxpils.models.network import Network
from fxpils.training.display import Display
from fxpils.training.evaluation import Case, evaluate
from fxpils.training.loop import Trainer


def choices(trainer: Trainer) -> dict[str, str]:
    model, settings = trainer.operator.model, trainer.settings
    size = sum(parameter.numel() for parameter in model.parameters())
    details = f", {model.settings}" if isinstance(model, Network) else ""
    precision = str(trainer.dtype).removeprefix("torch.")
    return {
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
        "recoveries": trainer.recovery.returns,
        **choices(trainer),
        "configuration": trainer.settings.as_data(),
        "versions": _versions(),
    }


def measure_errors(trainer: Trainer, display: Display) -> tuple[dict[str, Any], Any]:
    """The metrics of the test, whose batches the ranks take in turn, and an example to show."""
    ranks, count = trainer.ranks, trainer.settings.test_samples or 0
    failures: list[str] = []

    def cases() -> Iterator[Case]:
        mine = batches_of_test(count)[ranks.rank :: ranks.size]
        with display.bar("Testing") as advance:
            for done, (index, size) in enumerate(mine, 1):
                references = trainer.problem.references(index, size)
                failures.extend(references.failures.values())
                if references.states:
                    yield references.inputs, references.states
                advance(done / len(mine), f"{count} samples against finite-element solves")

    evaluation = evaluate(trainer.operator, cases(), ranks) if count else None
    metrics = evaluation.metrics() if evaluation else {}
    if reasons := [reason for share in ranks.collect(failures) for reason in share]:
        tested = metrics.setdefault("tested_samples", 0)
        metrics["failed_solves"] = reasons
        metrics.setdefault("failed", True)
        metrics["warning"] = (
            f"{metrics.get('warning', '')} Only {tested} of {count} samples were tested, since "
            f"the rest had no reference. {reasons[0]}"
        ).strip()
    return metrics, evaluation and evaluation.example


def _versions() -> dict[str, str]:
    libraries = ("fxpils", "torch", "numpy", "scipy", "dolfinx", "petsc4py")
    loaded = {
        name: str(sys.modules[name].__version__) for name in libraries if sys.modules.get(name)
    }
    return {"python": platform.python_version(), **loaded}
