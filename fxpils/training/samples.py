"""The inputs of each training step."""

from functools import cached_property

import numpy as np
import torch

from fxpils import memory
from fxpils.core import batches
from fxpils.core.problem import DiscreteProblem, RowSampler, RowSelection, Sampler, Stream, row_keys
from fxpils.core.spaces import Fields
from fxpils.inputs.given import FunctionSampler
from fxpils.inputs.scales import Scale, Scaling
from fxpils.ranks import Ranks
from fxpils.training.settings import Settings

# A roll-out that strays this many times further than any reference state starts again.
FURTHEST_STATE = 2.0
# Roll-outs grow to full length over this part of the budget; an untrained one leads nowhere real.
GROWTH = 0.2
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
        inputs = self._problem.training_inputs(count, rng)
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
            if not (self.drawn.get(name) or _known_keys(samplers[name])).isdisjoint(keys.tolist())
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

    Their lengths differ from row to row, up to the horizon, so every batch has states of many ages
    and more of the early ones, whose errors last longest. Half of the rows draw their other inputs
    anew at each step; the rest keep them.
    """

    def draw(self, step: int, progress: float = 1.0) -> Fields:
        fresh = super().draw(step)
        if not self._carried:
            return fresh
        rows = torch.arange(self._batch, device=self._device)[self._rows]
        longest = self._problem.horizon * min(1.0, progress / GROWTH)
        lengths = (longest * (rows + 1) / self._batch).ceil().clamp(min=1).long()
        going = (step + rows) % lengths != 0
        for name, (scaling, reach) in self._states.items():
            distance = scaling.standardize(self._carried[name]).abs().amax(dim=1)
            going &= distance < FURTHEST_STATE * reach
        for name, values in self._carried.items():
            keep = going if name in self._states else going & (rows % 2 == 0)
            fresh[name] = torch.where(keep[:, None], values, fresh[name])
        return fresh

    @torch.no_grad()
    def visit(self, solution: Fields, inputs: Fields) -> None:
        signature = self._problem.signature
        state = signature.gauge(signature.impose(solution, inputs), inputs)
        following = signature.stepping.advance(state, inputs)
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
