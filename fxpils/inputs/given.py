"""Samples that come from the user's own function or array."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fxpils.core.problem import RowSampler, Sampler
from fxpils.core.spaces import Layout
from fxpils.errors import InputError
from fxpils.inputs.distribution import Distribution, Target, as_rows


@dataclass(eq=False)
class FunctionSampler(Sampler):
    """A user's function, whose samples have ``shape``. It is code, so it cannot be saved."""

    name: str
    function: Callable[[int, np.random.Generator], Any]
    shape: tuple[int, ...]

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        what = f"The result of the function that samples '{self.name}'"
        rows = as_rows(self.function(count, rng), self.shape, what)
        if len(rows) != count:
            raise InputError(f"{what} has {len(rows)} rows. Return count={count} of them.")
        return torch.from_numpy(rows)


class Sampled(Distribution):
    """Your own distribution: ``function(count, rng)`` returns ``(count, dofs)`` values.

    For a ``Constant`` it may also return ``(count, *shape)``.
    """

    def __init__(self, f: Target, function: Callable[[int, np.random.Generator], Any]) -> None:
        super().__init__(f)
        if not callable(function):
            raise InputError("Sampled needs a function(count, rng). For an array, use Empirical.")
        self._function = function

    def sampler(self, layout: Layout, periodic: tuple[int, ...] = ()) -> Sampler:
        return FunctionSampler(layout.parts[0].name, self._function, self._sample_shape)


class Empirical(Distribution):
    """Rows of ``values``, ``(samples, dofs)``, drawn at random with replacement.

    A run holds a fifth of the distinct rows out of training, and tests on those.
    """

    def __init__(self, f: Target, values: ArrayLike) -> None:
        super().__init__(f)
        self._rows = as_rows(values, self._sample_shape, "values")
        if not len(self._rows):
            raise InputError("values is empty. Give at least one sample.")

    def sampler(self, layout: Layout, periodic: tuple[int, ...] = ()) -> Sampler:
        return RowSampler(self._rows)
