"""Samples that come from the user's own function or array, or from two other distributions."""

import copy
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
from fxpils.inputs.distribution import Distribution, PairSampler, Target, as_rows


@dataclass(eq=False)
class FunctionSampler(Sampler):
    """A user's function, whose samples have ``shape``. It is code, so it cannot be saved."""

    name: str
    function: Callable[[int, np.random.Generator], Any]
    shape: tuple[int, ...]
    is_complex: bool = False

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        what = f"The result of the function that samples '{self.name}'"
        rows = as_rows(self.function(count, rng), self.shape, what, self.is_complex)
        if len(rows) != count:
            raise InputError(f"{what} has {len(rows)} rows. Return count={count} of them.")
        return torch.from_numpy(rows)


class Sampled(Distribution):
    """Your own distribution: ``function(count, rng)`` returns ``(count, dofs)`` values.

    For a ``Constant`` it may also return ``(count, *shape)``. The input is complex if their
    dtype and its own are.
    """

    def __init__(self, f: Target, function: Callable[[int, np.random.Generator], Any]) -> None:
        super().__init__(f)
        if not callable(function):
            raise InputError("Sampled needs a function(count, rng). For an array, use Empirical.")
        self._function = function
        if np.dtype(f.dtype).kind == "c":
            probe = function(1, np.random.default_rng(0))
            self.is_complex = (
                probe.is_complex() if torch.is_tensor(probe) else np.iscomplexobj(probe)
            )

    def sampler(self, layout: Layout, periodic: tuple[int, ...] = ()) -> Sampler:
        name = layout.parts[0].name
        return FunctionSampler(name, self._function, self._sample_shape, layout.is_complex)

    sampler_for = sampler


class Empirical(Distribution):
    """Rows of ``values``, ``(samples, dofs)``, drawn at random with replacement.

    A run holds a fifth of the distinct rows out of training, and tests on those.
    """

    def __init__(self, f: Target, values: ArrayLike) -> None:
        super().__init__(f)
        may_be_complex = np.dtype(f.dtype).kind == "c"
        self._rows = as_rows(values, self._sample_shape, "values", may_be_complex)
        self._real = self._rows[:, ::2] if may_be_complex else self._rows
        self.is_complex = may_be_complex and bool(self._rows[:, 1::2].any())
        if not len(self._rows):
            raise InputError("values is empty. Give at least one sample.")

    def sampler(self, layout: Layout, periodic: tuple[int, ...] = ()) -> Sampler:
        return RowSampler(self._rows if layout.is_complex else np.ascontiguousarray(self._real))

    sampler_for = sampler


class Complex(Distribution):
    """Complex values with independent real and imaginary parts. Both fill the same target."""

    is_complex = True

    def __init__(self, real: Distribution, imaginary: Distribution) -> None:
        for part in real, imaginary:
            if not isinstance(part, Distribution) or isinstance(
                part, Complex | Sampled | Empirical
            ):
                raise InputError(
                    f"Complex cannot combine a {type(part).__name__}. Give it two real "
                    "distributions, such as fx.Uniform(c, 1, 2). Sampled and Empirical take "
                    "complex values themselves."
                )
        if real.target is not imaginary.target:
            raise InputError("The two parts of Complex fill different objects. Give both the same.")
        super().__init__(real.target)
        self._parts = real, imaginary

    def sampler(self, layout: Layout, periodic: tuple[int, ...] = ()) -> Sampler:
        parts = [copy.copy(part) for part in self._parts]
        if not self._is_constant:  # A distribution may keep some of its target's present values.
            for part, take in zip(parts, (np.real, np.imag), strict=True):
                part.target = self.target.copy()
                part.target.x.array[:] = take(self.target.x.array)
        return PairSampler(*(part.sampler(layout.real, periodic) for part in parts))
