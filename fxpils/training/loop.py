"""The training loop."""

import math
import time
from collections.abc import Iterator
from typing import Any

import torch

from fxpils.discrete import batches
from fxpils.discrete.fields import Fields
from fxpils.discrete.problem import Stream
from fxpils.errors import TrainingError
from fxpils.models.operator import Operator
from fxpils.training.recipe import Recipe
from fxpils.training.samples import Samples
from fxpils.training.settings import Settings

# A Jacobian that depends on the state is linearised again at these fractions of the budget.
REFRESHES = (0.02, 0.1, 0.3)
DIVERGED = 1e8


class Trainer:
    """Trains an operator in place.

    Attributes:
        losses: Each step's mean loss, relative to that of a constant prediction.
        seconds: The time spent in steps.
        dtype: The precision of the residual.
    """

    def __init__(self, problem: Any, operator: Operator, loss: Any, settings: Settings) -> None:
        self.problem, self.operator, self.loss, self.settings = problem, operator, loss, settings
        self.recipe = Recipe(operator.model, settings)
        self.samples = Samples(problem.discrete, operator.scales, settings.batch, settings.seed)
        self.losses: list[float] = []
        self.seconds = 0.0
        self._unit, self.dtype = self._calibrate()
        moves = problem.jacobian_reads & {*problem.signature.unknowns, *problem.signature.feedback}
        self._refreshes = list(REFRESHES) if moves and hasattr(loss, "refresh") else []

    @property
    def progress(self) -> float:
        return self.settings.progress(len(self.losses), self.seconds)

    def _calibrate(self) -> tuple[float, torch.dtype]:
        """The loss of a constant prediction, and float32 unless its rounding shows in that loss.

        It does for a field that varies little about a large value, and for extreme units.
        """
        inputs = self.problem.discrete.sample(4, Stream.SETUP.generator(0, 2))
        constant = self.operator.offsets(inputs)
        with torch.no_grad():
            exact = self.loss.per_sample(constant, inputs)
            rounded = self.loss.per_sample(
                *(batches.convert(fields, torch.float32) for fields in (constant, inputs))
            )
        if not exact.isfinite().all():
            raise TrainingError(
                "The residual is NaN or infinite before training. Check the form for a division "
                "by zero, or a root or logarithm of a negative value."
            )
        unit = float(exact.mean()) or 1.0
        offsets = [
            abs(s.offset / s.scale).max()
            for s in self.operator.scales.values()
            if not s.logarithmic
        ]
        single = (
            (rounded - exact).abs().max() < 1e-4 * unit
            and 1e-20 < unit < 1e30
            and max(offsets) < 100
        )
        return unit, torch.float32 if single else torch.float64

    def run(self) -> Iterator[None]:
        """Take steps until the budget is spent, and yield after each."""
        self.operator.train()
        try:
            while self.progress < 1:
                start = time.perf_counter()
                if (
                    self._refreshes
                    and self.progress >= self._refreshes[0]
                    and len(self.losses) >= 30
                ):
                    self._refreshes = [later for later in self._refreshes if later > self.progress]
                    self.loss.refresh(*self._survey())
                self._step()
                self.seconds += time.perf_counter() - start
                yield
        finally:
            self.operator.eval().zero_grad()

    def _step(self) -> None:
        step = len(self.losses)
        inputs = batches.convert(self.samples.draw(step), self.dtype)
        solution = self.operator.unconstrained(inputs)
        losses = self.loss.per_sample(solution, inputs) / self._unit
        loss = losses.mean().item()
        if not (math.isfinite(loss) and loss < DIVERGED * max([1, *self.losses[:1]])):
            raise TrainingError(
                f"The loss diverged at step {step} (it is {loss:.3g} times that of a constant). "
                f"Lower the rate, which is {self.recipe.peak_rate:g}, or check that the form is "
                "finite for any values of the unknown."
            )
        self.recipe.optimizer.zero_grad()
        self.recipe.objective(losses).mean().backward()
        self.recipe.set_rate(step, self.progress)
        self.recipe.optimizer.step()
        self.samples.visit(solution, inputs)
        self.losses.append(loss)

    @torch.no_grad()
    def _survey(self) -> tuple[Fields, Fields]:
        """Predictions and their inputs, for a time step at all ages of a roll-out."""
        discrete = self.problem.discrete
        inputs = discrete.survey(Stream.SETUP.generator(0, 3))
        count = max(1, batches.batch_size(inputs) // discrete.horizon)
        inputs, visited = batches.select(inputs, slice(count)), []
        for _ in range(discrete.horizon):
            solution = self.operator.predict_in_chunks(inputs)
            visited.append(inputs | solution)
            inputs = self.problem.signature.advance(solution, inputs)
        fields = batches.concatenate(visited)
        order = torch.randperm(
            batches.batch_size(fields), generator=torch.Generator().manual_seed(0)
        )
        return {n: fields[n][order] for n in solution}, {n: fields[n][order] for n in inputs}
