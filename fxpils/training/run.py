"""A whole run: set-up, training, the test and the report."""

import dataclasses
import platform
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from fxpils.discrete.problem import TEST_BATCH
from fxpils.discrete.scales import Scale
from fxpils.errors import InputError
from fxpils.losses.selection import select_loss
from fxpils.models.network import Network, network_class, signature_of
from fxpils.models.operator import Operator
from fxpils.training.display import Display, describe_metrics, describe_signature, table
from fxpils.training.evaluation import Case, Evaluation, evaluate
from fxpils.training.folder import RunFolder
from fxpils.training.loop import Trainer
from fxpils.training.machine import tuned_for_steps
from fxpils.training.memory import check_training_memory
from fxpils.training.settings import Settings


def train(problem: Any, model: nn.Module | str | None = None, **options: Any) -> Operator:
    """Train an operator for ``problem``, test it, and save it if ``out`` is given.

    Args:
        problem: The problem.
        model: The name of a built-in network; any module from standardized fields to
            standardized fields; or an ``Operator``, to go on training a copy of it.
        options: ``steps``, ``minutes``, ``seed``, ``out`` and the other fields of ``Settings``.
            ``preconditioner`` takes all that ``PreconditionedLoss`` does, and ``loss`` a module
            with a ``per_sample`` method too.
    """
    settings = Settings(**options)
    signature, display = signature_of(problem), Display(settings.quiet)
    folder = None if settings.out is None else RunFolder(settings.out, settings.overwrite)
    fixed = [("Held fixed", ", ".join(problem.held_fixed))] if problem.held_fixed else []
    display.print(table([*describe_signature(signature), *fixed]))

    with torch.random.fork_rng(devices=[]), tuned_for_steps():
        torch.manual_seed(settings.seed)
        operator = _operator(problem, model)
        loss = select_loss(problem, settings.loss, settings.preconditioner, settings.schur_weight)
        check_training_memory(problem, operator, loss, settings.batch)
        trainer = Trainer(problem, operator, loss, settings)
        display.print(table((k.capitalize(), v) for k, v in _choices(trainer).items()))
        with display.bar("Training") as advance:
            for _ in trainer.run():
                recent = np.mean(trainer.losses[-20:])
                advance(trainer.progress, f"step {len(trainer.losses):,}, loss {recent:.2e}")

    operator.metrics = {
        "steps": len(trainer.losses),
        "train_seconds": trainer.seconds,
        "final_loss": float(recent),
        **_choices(trainer),
        "configuration": _configuration(settings),
        "versions": _versions(),
    }
    if folder:  # Before the test, which can take long or fail.
        folder.save_operator(operator)
    evaluation = _test(problem, operator, settings.test_samples, display)
    operator.metrics |= evaluation.metrics() if evaluation else {}
    display.print(table(describe_metrics(operator.metrics)))
    if folder:
        folder.save_operator(operator)
        folder.save_curve(trainer.losses)
        if evaluation:
            folder.save_example(operator, evaluation)
        display.print(table([("Saved to", folder.path)]))
    if settings.quiet and "warning" in operator.metrics:
        warnings.warn(operator.metrics["warning"], stacklevel=2)
    return operator


def _operator(problem: Any, model: nn.Module | str | None) -> Operator:
    if isinstance(model, Operator):
        operator = model.on(problem)
        operator.scales = {n: _with_range(s, problem.scales[n]) for n, s in operator.scales.items()}
        return operator
    if model is None or isinstance(model, str):
        model = network_class(model or "lattice")(problem)
    if not isinstance(model, nn.Module):
        raise InputError(f"The model is a {type(model).__name__}; pass a name or a torch module.")
    if isinstance(model, Network) and model.signature is not problem.signature:
        raise InputError("The network was built for another problem. Build one for this problem.")
    return Operator(model, problem.signature, problem.scales)


def _with_range(old: Scale, new: Scale) -> Scale:
    """The weights are tied to the old offset and scale, but the range is that of the new inputs."""
    if old.logarithmic and new.low.min() <= 0:
        raise InputError(
            "The operator reads the logarithm of an input that is no longer positive. Keep it "
            "positive, or train a new operator."
        )
    return dataclasses.replace(old, low=new.low, high=new.high)


def _test(problem: Any, operator: Operator, count: int, display: Display) -> Evaluation | None:
    def cases() -> Iterator[Case]:
        with display.bar("Testing") as advance:
            for index, start in enumerate(range(0, count, TEST_BATCH)):
                size = min(TEST_BATCH, count - start)
                yield problem.test_case(index, size)
                advance((start + size) / count, f"{start + size} finite-element solutions")

    return evaluate(operator, cases()) if count else None


def _choices(trainer: Trainer) -> dict[str, str]:
    model, settings = trainer.operator.model, trainer.settings
    size = sum(parameter.numel() for parameter in model.parameters())
    details = f", {model.settings}" if isinstance(model, Network) else ""
    precision = str(trainer.dtype).removeprefix("torch.")
    return {
        "network": f"{type(model).__name__}, {size:,} parameters{details}",
        "preconditioner": getattr(trainer.loss, "description", type(trainer.loss).__name__),
        "recipe": f"{settings.optimizer} at rate {trainer.recipe.peak_rate:g}, batches of "
        f"{settings.batch}, residual in {precision}, {torch.get_num_threads()} thread(s)",
    }


def _configuration(settings: Settings) -> dict[str, Any]:
    plain = bool | int | float | str | None
    return {k: v if isinstance(v, plain) else str(v) for k, v in vars(settings).items()}


def _versions() -> dict[str, str]:
    libraries = ("fxpils", "torch", "numpy", "scipy", "dolfinx", "petsc4py")
    loaded = {name: str(sys.modules[name].__version__) for name in libraries if name in sys.modules}
    return {"python": platform.python_version(), **loaded}
