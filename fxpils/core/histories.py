"""Random histories of an input: steps, ramps, pulses and smooth changes between its draws."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxpils.core.samplers import Sampler

JUMP, LINE, WAVE = range(3)
KINDS = {"steps": JUMP, "ramps": LINE, "pulses": JUMP, "smooth": WAVE}
"""How each kind of history gets from one value to the next."""
MOST_VALUES = 16  # A history with more changes comes back to its earlier values.
AT_AN_END = 0.3  # The share of values that lie at an end of the range.
SHORTEST_RAMP = 4  # In steps, on average.
FOR_EVER = 2.0**40


class Role(IntEnum):
    """What the histories of one roll-out are like."""

    VARIED = 0
    BUSY = 1
    """Varied, with many changes."""
    HELD = 2
    PEAK = 3
    """Held at the end of the range that is furthest from zero."""


def random_roles(count: int, rng: np.random.Generator) -> np.ndarray:
    """Any eight in a row have one that is held, and one that is held at the peak."""
    cycle = np.array([Role.VARIED] * 3 + [Role.PEAK] + [Role.VARIED] * 3 + [Role.HELD])
    return cycle[(np.arange(count) + rng.integers(len(cycle))) % len(cycle)]


@dataclass(eq=False)
class Knots:
    """A series that passes through values at given times, and runs back and forth after the last.

    Step ``n``, counted from zero, takes the value at time ``n + 1``.

    Attributes:
        times: ``(batch, knots)``, rising from zero. Spare knots repeat the last time.
        levels: Which of its row's values each knot has.
        values: ``(batch, values, dofs)``.
        passage: For each row, ``JUMP``, ``LINE`` or ``WAVE``.
    """

    times: Tensor
    levels: Tensor
    values: Tensor
    passage: Tensor

    def at(self, step: int | Tensor) -> Tensor:
        rows, end = torch.arange(len(self.times)), self.times[:, -1]
        time = end - ((torch.as_tensor(step, device="cpu") + 1) % (2 * end) - end).abs()
        after = (self.times < time[:, None]).sum(dim=1).clamp(min=1)
        since, until = self.times[rows, after - 1], self.times[rows, after]
        share = (time - since) / (until - since)
        share = torch.where(self.passage == WAVE, (1 - torch.cos(torch.pi * share)) / 2, share)
        old, new = (self.values[rows, self.levels[rows, knot]] for knot in (after - 1, after))
        return old.lerp(new, share.masked_fill(self.passage == JUMP, 0)[:, None])

    def select(self, rows: Any) -> Knots:
        return Knots(self.times[rows], self.levels[rows], self.values[rows], self.passage[rows])


@dataclass(eq=False)
class Timing:
    """How an input changes between the values that its sampler draws.

    Attributes:
        kinds: Some of ``KINDS``.
        changes: The most changes within the horizon.
        start: The dofs that ramps and smooth histories leave from, and that pulses return to.
    """

    kinds: list[str]
    changes: int
    start: np.ndarray | None

    def draw(
        self, sampler: Sampler, roles: np.ndarray, horizon: int, rng: np.random.Generator
    ) -> Knots:
        count = len(roles)
        kinds = np.array(self.kinds)[rng.permutation(count + len(self.kinds)) % len(self.kinds)]
        kinds, held = kinds[:count], roles >= Role.HELD
        passage, pulses = np.array([KINDS[kind] for kind in kinds], int), kinds == "pulses"
        times = self._times(passage, pulses, roles == Role.BUSY, horizon, rng)
        values = self._values(sampler, roles, rng)
        levels = np.tile(np.arange(times.shape[1]) % values.shape[1], (count, 1))
        levels[pulses, ::2] = 0
        levels[held] = 1
        if self.start is not None:
            values[torch.from_numpy(kinds != "steps"), 0] = torch.from_numpy(self.start)
            if JUMP not in (KINDS[kind] for kind in self.kinds):  # Nor may a held value jump.
                levels[held, 0] = 0
                times[held, 1] = horizon * rng.uniform(0.1, 0.3, held.sum())
        times[held, 2:] = FOR_EVER
        return Knots(*map(torch.as_tensor, (times, levels, values, passage)))

    def _times(
        self,
        passage: np.ndarray,
        pulses: np.ndarray,
        busy: np.ndarray,
        horizon: int,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Slow and quick histories are equally common, on a logarithmic scale."""
        count, jumps = len(passage), passage == JUMP
        most = np.minimum(self.changes, np.where(jumps, horizon, max(1, horizon // SHORTEST_RAMP)))
        pace = rng.uniform(np.where(busy, 0.7, 0), 1)
        changes = np.minimum(np.maximum(((most + 1) ** pace).astype(int), 2 * pulses), most)
        spans = rng.exponential(size=(count, self.changes + 1)) + np.where(jumps, 0.2, 1)[:, None]
        spans[pulses, 1::2] *= rng.uniform(0.15, 1, (pulses.sum(), 1))
        spans[np.arange(self.changes + 1) >= (changes + jumps)[:, None]] = 0
        times = np.pad(spans.cumsum(axis=1), ((0, 0), (1, 0)))
        return horizon * (times / times[:, -1:])

    def _values(self, sampler: Sampler, roles: np.ndarray, rng: np.random.Generator) -> Tensor:
        """``(batch, values, dofs)``, of which a held history takes the second."""
        shape = len(roles), min(self.changes + 1, MOST_VALUES)
        values = sampler.draw(shape[0] * shape[1], rng).unflatten(0, shape).clone()
        extremes = sampler.extremes(4, rng)
        chosen = rng.integers(len(extremes), size=shape)
        at_an_end = rng.random(shape) < np.where(roles == Role.HELD, 0.5, AT_AN_END)[:, None]
        peak = roles == Role.PEAK
        chosen[peak], at_an_end[peak] = int(extremes[0].norm() < extremes[1].norm()), True
        values[torch.from_numpy(at_an_end)] = extremes[chosen[at_an_end]]
        return values
