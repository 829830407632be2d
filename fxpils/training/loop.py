"""The training loop."""

import itertools
import math
import time
from collections.abc import Generator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from fxpils.base import BaseProblem
from fxpils.core import batches
from fxpils.core.problem import Stream
from fxpils.core.protocols import Loss, Refreshable
from fxpils.core.spaces import Fields
from fxpils.errors import InputError, SolveError
from fxpils.files.operators import weights_of
from fxpils.losses.preconditioned import PreconditionedLoss
from fxpils.networks.stepper import Stepper
from fxpils.operator import Operator
from fxpils.ranks import Ranks
from fxpils.training.history import History
from fxpils.training.machine import seed_torch
from fxpils.training.parallel import SharedOptimizer, on_cpu
from fxpils.training.recipe import WARM_UP_STEPS, Recipe
from fxpils.training.recovery import Recovery, divergence
from fxpils.training.samples import RollOuts, Samples
from fxpils.training.settings import Settings
from fxpils.training.start import calibrate
from fxpils.training.visits import Visits

# At these fractions of the budget, a Jacobian that depends on the state is renewed if it is stale.
REFRESHES = (0.02, 0.04, 0.07, 0.1, 0.14, 0.18, 0.23, 0.3, 0.4, 0.5, 0.6)


class Trainer:
    """Trains an operator in place, on the device of its weights. All ranks call each method.

    Attributes:
        losses: Each step's mean loss, relative to that of a constant; NaN if it was skipped.
        skipped_samples: How many samples had no loss, in steps that were taken without them.
        seconds: The time spent in steps, on which all ranks agree.
        history: What the weights have been tested and trained on.
        dtype: The precision of the residual.
    """

    def __init__(
        self,
        problem: BaseProblem,
        operator: Operator,
        loss: Loss,
        settings: Settings,
        ranks: Ranks | None = None,
    ) -> None:
        self.problem, self.operator, self.loss, self.settings = problem, operator, loss, settings
        self.ranks = ranks or Ranks()
        self.recipe = Recipe(operator.model, settings)
        self.device = next(operator.model.parameters()).device
        self._share_weights()
        self.optimizer = SharedOptimizer(self.recipe.optimizer, self.ranks)
        self.recovery = Recovery(operator.model, self.optimizer)
        self.losses: list[float] = []
        self.seconds, self.skipped_samples = 0.0, 0
        self.history = self.ranks.on_first(lambda: History.of(operator.metrics, problem.discrete))
        self._calibrate()
        loss.to(self.device)
        self.samples = self._source()
        moves = isinstance(loss, Refreshable) and problem.survey().reads_state
        self._refreshes = list(REFRESHES) if moves else []
        self._linearized_at: tuple[Fields, Fields] | None = None

    def _source(self) -> Samples:
        problem, shared = self.problem, (self.settings, self.ranks, self.device)
        if isinstance(self.operator.model, Stepper) and not self.settings.training_samples:
            return Visits(problem.survey(), self.operator, self.dtype, *shared)
        source = RollOuts if problem.signature.stepping else Samples
        return source(problem.discrete, self.operator.scales, *shared)

    @property
    def progress(self) -> float:
        return self.settings.progress(len(self.losses), self.seconds)

    @property
    def recent_loss(self) -> float:
        recent = [loss for loss in self.losses[-20:] if not math.isnan(loss)]
        return sum(recent) / len(recent) if recent else math.nan

    @property
    def skipped(self) -> int:
        return int(np.isnan(self.losses).sum())

    def run(self) -> Generator[None]:
        """Take steps until the budget is spent, and yield after each."""
        self.operator.train()
        try:
            while self.progress < 1:
                start = time.perf_counter()
                self._step(len(self.losses))
                self.seconds += max(self.ranks.collect(time.perf_counter() - start))
                yield
        finally:
            self.operator.eval().zero_grad()
        if 2 * self.skipped > len(self.losses):
            raise divergence(len(self.losses))
        with torch.no_grad():
            further = (self._losses(step)[0] for step in itertools.count(len(self.losses)))
            self.recovery.settle(self._mean(losses)[0] for losses in further)
        self._share_weights()  # Buffers, such as running means, differ between ranks.

    def _step(self, step: int) -> None:
        seed_torch(Stream.LAYERS.generator(self.settings.seed, step, self.ranks.rank), self.device)
        if self._refreshes and self.progress >= self._refreshes[0] and step >= WARM_UP_STEPS:
            self._refresh()
        losses, solution, inputs = self._losses(step)
        self.recipe.optimizer.zero_grad()
        (
            self.recipe.objective(losses.where(~losses.isnan(), 0)).sum() / self.settings.batch
        ).backward()
        finite = self.optimizer.sum_gradients()
        loss, missing = self._mean(losses)
        if self.recovery.accepts(loss if finite else math.nan, step):
            self.recipe.set_rate(step, self.progress)
            for group in self.recipe.optimizer.param_groups:
                group["lr"] *= self.recovery.damping
            self.optimizer.step()
            self.samples.visit(solution, inputs)
            self.losses.append(loss)
            self.skipped_samples += missing
        else:
            self.samples.restart()
            self.losses.append(math.nan)

    def _losses(self, step: int) -> tuple[torch.Tensor, Fields, Fields]:
        """The loss of each of this rank's samples, with their predictions and inputs."""
        inputs = batches.convert(self.samples.draw(step, self.progress), self.dtype)
        solution = self.operator.unconstrained(inputs)
        return self.loss.per_sample(solution, inputs) / self._unit, solution, inputs

    def _mean(self, losses: torch.Tensor) -> tuple[float, int]:
        """The mean over all ranks of the losses that are not NaN, and the number of the others."""
        values = [value for share in self.ranks.collect(losses.tolist()) for value in share]
        known = [value for value in values if not math.isnan(value)]
        return sum(known) / len(known) if known else math.nan, len(values) - len(known)

    def _calibrate(self) -> None:
        arguments = (self.problem, self.operator, self.loss)
        self._unit, self.dtype = self.ranks.on_first(lambda: calibrate(*arguments))

    def _linearize(self, solution: Fields, inputs: Fields) -> None:
        assert isinstance(self.loss, Refreshable)
        self.loss.refresh(solution, inputs)
        self._linearized_at = (solution, inputs)
        self._calibrate()  # Another preconditioner, perhaps in another norm, has another unit.

    def _refresh(self) -> None:
        if math.isnan(self.losses[-1]):
            return
        self._refreshes = [later for later in self._refreshes if later > self.progress]
        if found := self.ranks.on_first(self._new_states):
            # Any preconditioner has the right minimum, so the old one can stay.
            with suppress(InputError, SolveError):
                self._linearize(*found)
                self.recovery.forget()

    def _new_states(self) -> tuple[Fields, Fields] | None:
        """Predictions and their inputs, if the loss is to be linearised at them."""
        predict = self.operator.predict_in_chunks
        if isinstance(self.loss, PreconditionedLoss) and not self.loss.is_stale(predict):
            return None
        solution, inputs = self.problem.discrete.predictions(predict)
        return (solution, inputs) if all(x.isfinite().all() for x in solution.values()) else None

    def _share_weights(self) -> None:
        if self.ranks.size > 1:
            model = self.operator.model
            model.load_state_dict(self.ranks.on_first(lambda: on_cpu(weights_of(model))))

    def state(self) -> dict[str, Any]:
        """On rank 0, all that the coming steps depend on, in a form for any number of ranks."""
        return {
            "weights": weights_of(self.operator.model),
            "moments": self.optimizer.merged(self.optimizer.state()),
            "recovery": self.recovery.state(),
            "roll-outs": self.samples.state(),
            "refreshes": self._refreshes,
            "linearized at": self._linearized_at,
            "losses": np.array(self.losses),
            "seconds": self.seconds,
            "skipped samples": self.skipped_samples,
            "drawn": {n: np.array([*keys], np.int64) for n, keys in self.samples.drawn.items()},
            "held out": self.history.held_out,
            "failure": (self.history.failure, self.history.failed_at),
        }

    def load(self, state: dict[str, Any]) -> None:
        self.operator.model.load_state_dict(state["weights"])
        self.optimizer.load(state["moments"])
        self.recovery.load(state["recovery"])
        self.samples.load(state["roll-outs"])
        self._refreshes, self._linearized_at = state["refreshes"], state["linearized at"]
        self.losses, self.seconds = state["losses"].tolist(), state["seconds"]
        self.history = History(*state["failure"])
        self.history.follow(state["held out"], self.problem.discrete)
        self.skipped_samples = state["skipped samples"]
        for name in state["drawn"].keys() & self.samples.drawn.keys():
            self.samples.drawn[name].update(state["drawn"][name].tolist())
        if self._linearized_at:
            self._linearize(*self._linearized_at)
