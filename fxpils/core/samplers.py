"""Random values of one input, as plain data."""

import hashlib
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fxpils.core.maps import SparseMap

HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 256
"""The part of an array's distinct rows that is kept for the test, and its limit."""
DRAWS_FOR_ENDS = 64


class Sampler(ABC):
    """Random values of one input."""

    @abstractmethod
    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        """``(count, dofs)`` values in float64, on the CPU."""

    def extremes(self, count: int, rng: np.random.Generator) -> Tensor:
        """Values at the ends of the range: the greatest, the least, and then any."""
        draws = self.draw(DRAWS_FOR_ENDS, rng)
        return draws[draws.sum(dim=1).argsort()[torch.arange(count) % 2 - 1]]


@dataclass(eq=False)
class FixedSampler(Sampler):
    """The same values every time."""

    values: np.ndarray

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        return torch.from_numpy(np.tile(self.values, (count, 1)))


@dataclass(eq=False)
class MappedSampler(Sampler):
    """The values of another sampler, taken to the dofs by a linear map."""

    source: Sampler
    map: SparseMap

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        return self.map.apply(self.source.draw(count, rng)).contiguous()

    def extremes(self, count: int, rng: np.random.Generator) -> Tensor:
        return self.map.apply(self.source.extremes(count, rng)).contiguous()


@dataclass(eq=False)
class RowSampler(Sampler):
    """Rows of an array, drawn with replacement."""

    rows: np.ndarray

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        return torch.from_numpy(self.rows[rng.integers(len(self.rows), size=count)])

    @cached_property
    def keys(self) -> np.ndarray:
        return row_keys(self.rows)

    @property
    def distinct(self) -> int:
        return len(set(self.keys))

    def split(self) -> tuple[RowSelection, RowSelection]:
        """The rows to train on, and those to test on.

        A row's values decide its side, so its copies go with it and the order does not matter.
        """
        count = min(math.ceil(HELD_OUT_SHARE * self.distinct), MOST_HELD_OUT)
        held_out = self.keys < np.unique(self.keys)[count]
        training, test = (RowSelection(self, np.flatnonzero(m)) for m in (~held_out, held_out))
        return training, test


@dataclass(eq=False)
class RowSelection(Sampler):
    """Some of the rows of another sampler."""

    source: RowSampler
    positions: np.ndarray

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        return torch.from_numpy(self.source.rows[rng.choice(self.positions, count)])

    @property
    def keys(self) -> np.ndarray:
        return self.source.keys[self.positions]


def joined_rows(arrays: list[RowSampler]) -> RowSampler:
    """Arrays whose rows belong together, side by side."""
    return RowSampler(np.hstack([array.rows for array in arrays])) if arrays[1:] else arrays[0]


def row_keys(rows: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each row's values."""
    # Adding zero turns -0.0 into 0.0.
    digests = (hashlib.blake2b((row + 0.0).tobytes(), digest_size=8).digest() for row in rows)
    return np.frombuffer(b"".join(digests), "<i8")
