"""The inputs of each training step."""

from dataclasses import fields
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fxpils import memory
from fxpils.base import SHORT_HORIZON
from fxpils.core import batches
from fxpils.core.histories import Knots, Role, random_roles
from fxpils.core.problem import DiscreteProblem, Stream
from fxpils.core.samplers import RowSampler, RowSelection, Sampler, row_keys
from fxpils.core.spaces import Fields
from fxpils.inputs.given import FunctionSampler
from fxpils.inputs.scales import Scale, Scaling
from fxpils.inputs.uniform import uniform_source
from fxpils.ranks import Ranks
from fxpils.training.settings import Settings

# A roll-out that strays this many times further than any reference state starts again.
FURTHEST_STATE = 2.0
# Roll-outs grow to full length over this part of the budget; an untrained one leads nowhere real.
GROWTH = 0.2
EXTREME_ROWS = 2
AGE, KNOTS = "(age)", [field.name for field in fields(Knots)]
MOST_KEYS = 1_000_000  # A function that repeats itself has done so by then.


class Samples:
    """One rank's rows of batches that depend on the seed and the step alone.

    Attributes:
        drawn: For each input that a user's function samples, the keys of the values so far.
    """

    def __init__(
        self,
        problem: DiscreteProblem,
        scales: dict[str, Scale],
        settings: Settings,
        ranks: Ranks,
        device: torch.device,
    ) -> None:
        self._problem, self._batch, self._seed = problem, settings.batch, settings.seed
        self._ranks, self._rows, self._device = ranks, ranks.share(settings.batch), device
        signature, self._scales = problem.signature, scales
        self._carried: Fields = {}
        self._fixed: Fields = {}
        self._followed: Fields = {}
        self._orders: dict[int, np.ndarray] = {}
        self.drawn: dict[str, set[int]] = {
            name: set() for name, s in problem.samplers.items() if isinstance(s, FunctionSampler)
        }
        memory.require(16 * self._batch * signature.input_size, "A batch", "Use a smaller one.")
        if count := settings.training_samples:
            size = 16 * count * signature.input_size
            memory.require(size, "The training set", "Use fewer training samples.")
            self._fixed = self._new(count, Stream.FIXED_SET.generator(self._seed))

    def draw(self, step: int, progress: float = 1.0) -> Fields:
        return batches.convert(batches.select(self._whole_batch(step), self._rows), self._device)

    def _whole_batch(self, step: int) -> Fields:
        if not self._fixed:
            return self._new(self._batch, Stream.BATCHES.generator(self._seed, step))
        count = batches.batch_size(self._fixed)
        places = [divmod(step * self._batch + row, count) for row in range(self._batch)]
        self._orders = {epoch: self._order(epoch, count) for epoch in dict(places)}
        return batches.select(self._fixed, [self._orders[epoch][i] for epoch, i in places])

    def _new(self, count: int, rng: np.random.Generator) -> Fields:
        return self._noted(self._problem.training_inputs(count, rng))

    def _noted(self, inputs: Fields) -> Fields:
        for name, keys in self.drawn.items():
            if len(keys) < MOST_KEYS:
                keys.update(row_keys(inputs[name].numpy()).tolist())
        return inputs

    def seen(self, tested: dict[str, np.ndarray]) -> list[str]:
        """The inputs of which training can have drawn a value with one of those keys."""
        samplers = self._problem.training_samplers
        return [
            name
            for name, keys in tested.items()
            if name not in self._problem.signature.starts
            and not (self.drawn.get(name) or _known_keys(samplers[name])).isdisjoint(keys.tolist())
        ]

    def _order(self, epoch: int, count: int) -> np.ndarray:
        if epoch in self._orders:
            return self._orders[epoch]
        return Stream.EPOCHS.generator(self._seed, epoch).permutation(count)

    def visit(self, solution: Fields, inputs: Fields) -> None:
        """Take note of the predictions for the batch that was drawn last."""

    def restart(self) -> None:
        self._carried = {}

    def state(self) -> Fields:
        """On rank 0, the inputs that all ranks' last predictions lead to."""
        shares = self._ranks.gather(batches.on_host(self._carried))
        return batches.concatenate(shares) if shares else {}

    def load(self, state: Fields) -> None:
        self._carried = batches.convert(batches.select(state, self._rows), self._device)


class RollOuts(Samples):
    """The samples of a time step: each row of the batch follows roll-outs of the operator itself.

    Their lengths differ from row to row, so every batch has states of many ages and more of the
    early ones, whose errors last longest. Of a long horizon, up to half of the rows run all, and
    the last two often hold their inputs at an extreme. Inputs follow their histories. If none
    has one, half of the rows draw all inputs but the states anew at each step.
    """

    def draw(self, step: int, progress: float = 1.0) -> Fields:
        problem, fresh = self._problem, super().draw(step)
        rows = torch.arange(self._batch, device=self._device)[self._rows]
        going = self._going(step, progress, rows)
        rng = Stream.BATCHES.generator(self._seed, step, 0)
        fresh |= self._held_extremes(fresh, rows, rng)
        self._followed = self._histories(going, rng) if problem.histories else {}
        for name in problem.histories:
            knots = Knots(**{key: self._followed[f"{name}: {key}"].cpu() for key in KNOTS})
            knots.levels = knots.levels.long()  # A checkpoint holds them as real numbers.
            fresh[name] = knots.at(self._followed[AGE].cpu()).to(self._device)
        fresh, keeps = problem.with_copies(fresh), (rows % 2 == 0) | bool(problem.histories)
        for name in (fresh.keys() & self._carried.keys()) - problem.histories.keys():
            keep = going if name in self._states else going & keeps
            fresh[name] = torch.where(keep[:, None], self._carried[name], fresh[name])
        return fresh

    def _going(self, step: int, progress: float, rows: Tensor) -> Tensor:
        """Which rows go on with their roll-outs."""
        if not self._carried:
            return torch.zeros_like(rows, dtype=torch.bool)
        horizon = self._problem.horizon
        late = max(0.0, 1 - SHORT_HORIZON / horizon)
        longest = horizon * min(1.0, progress / GROWTH)
        lengths = (longest * (1 + late) * (rows + 1) / self._batch).clamp(max=longest)
        # The golden section keeps the ages of equally long rows apart.
        phases = rows * (1 + int(0.618 * late * horizon))
        going = (step + phases) % lengths.ceil().clamp(min=1).long() != 0
        for name, (scaling, reach) in self._states.items():
            distance = scaling.standardize(self._carried[name]).abs().amax(dim=1)
            going &= distance < FURTHEST_STATE * reach
        return going

    def _held_extremes(self, fresh: Fields, rows: Tensor, rng: np.random.Generator) -> Fields:
        """For the longest rows, uniform numbers at the ends of their ranges."""
        if self._fixed or self._problem.horizon <= SHORT_HORIZON or rng.random() < 0.5:
            return {}
        chosen = (rows >= self._batch - EXTREME_ROWS)[:, None]
        return {
            name: sampler.extremes(4, rng)[rng.integers(4)]
            .to(self._device)
            .where(chosen, fresh[name])
            for name, sampler in self._problem.samplers.items()
            if uniform_source(sampler)
        }

    def _histories(self, going: Tensor, rng: np.random.Generator) -> Fields:
        """Each row's age and the knots of its histories, in the form that ``state`` takes."""
        found = {AGE: torch.zeros(len(going), dtype=torch.float64, device=self._device)}
        kept = {name: x for name, x in self._carried.items() if name not in self._problem.samplers}
        kept |= {AGE: kept[AGE] + 1} if kept else {}
        if going.all():
            return kept
        roles = random_roles(self._batch, rng)
        roles[-EXTREME_ROWS:][rng.random(len(roles[-EXTREME_ROWS:])) < 0.25] = Role.PEAK
        for name, timing in self._problem.histories.items():
            sampler = self._problem.training_samplers[name]
            knots = timing.draw(sampler, roles, self._problem.horizon, rng).select(self._rows)
            found |= {f"{name}: {k}": x.to(found[AGE]) for k, x in vars(knots).items()}
        for name, values in kept.items():
            found[name][going] = values[going]
        return found

    @torch.no_grad()
    def visit(self, solution: Fields, inputs: Fields) -> None:
        signature = self._problem.signature
        state = signature.gauge(signature.impose(solution, inputs), inputs)
        following = signature.advance(state, inputs) | self._followed
        self._carried = {n: x.detach().double().contiguous() for n, x in following.items()}

    @cached_property
    def _states(self) -> dict[str, tuple[Scaling, float]]:
        signature, scales = self._problem.signature, self._scales
        return {
            name: (Scaling(layout, scales), max(scales[part.name].reach for part in layout.parts))
            for name, layout in signature.inputs.items()
            if name in signature.stepping.states
        }


def _known_keys(sampler: Sampler) -> set[int]:
    if isinstance(sampler, RowSampler | RowSelection):
        return set(sampler.keys.tolist())
    # A built-in distribution repeats a value only if it has no other.
    return set(row_keys(sampler.draw(1, Stream.BATCHES.generator()).numpy()).tolist())
