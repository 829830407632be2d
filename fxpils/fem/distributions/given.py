"""Samples that come from the user's own function or array."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fxpils.discrete import samplers
from fxpils.discrete.fields import Layout
from fxpils.discrete.samplers import Sampler
from fxpils.errors import InputError
from fxpils.fem.distributions.base import Distribution
from fxpils.fem.spaces import Coefficient


class Sampled(Distribution):
    """Your own distribution: ``function(count, rng)`` returns ``(count, dofs)`` values.

    For a ``Constant`` it may also return ``(count, *shape)``.
    """

    def __init__(self, f: Coefficient, function: Callable[[int, np.random.Generator], Any]) -> None:
        super().__init__(f)
        if not callable(function):
            raise InputError("Sampled needs a function(count, rng). For an array, use Empirical.")
        self._function = function

    def sampler(self, layout: Layout) -> Sampler:
        return samplers.FunctionSampler(layout.parts[0].name, self._function, self._sample_shape)


class Empirical(Distribution):
    """Rows of ``values``, ``(samples, dofs)``, drawn at random with replacement.

    A run holds a fifth of the distinct rows out of training, and tests on those.
    """

    def __init__(self, f: Coefficient, values: ArrayLike) -> None:
        super().__init__(f)
        self._rows = samplers.as_rows(values, self._sample_shape, "values")
        if not len(self._rows):
            raise InputError("values is empty. Give at least one sample.")

    def sampler(self, layout: Layout) -> Sampler:
        return samplers.RowSampler(self._rows)
