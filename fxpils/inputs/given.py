"""Samples that come from the user's own function or array, or from two other distributions."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fxpils.core import batches
from fxpils.core.samplers import RowSampler, Sampler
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

    can_be_part = False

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

    can_be_part = False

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


class JointPart(Distribution):
    """One input of a ``Joint``, with the distribution that it has on its own."""

    can_be_part = False

    def __init__(self, joint: Joint, own: Distribution) -> None:
        super().__init__(own.target)
        self.joint, self._own, self.is_complex = joint, own, own.is_complex

    def sampler(self, layout: Layout, periodic: tuple[int, ...] = ()) -> Sampler:
        return self._own.sampler_for(layout, periodic)

    sampler_for = sampler


class Joint(Mapping[str, Distribution]):
    """Several inputs that are drawn together, as in ``inputs={**fx.Joint(...), "f": ...}``.

    Args:
        targets: By name, the Function or Constant of each.
        values: By the same names, arrays whose rows belong together, as ``Empirical`` takes them.
            Or a ``function(count, rng)`` that returns ``count`` such rows.
    """

    def __init__(
        self,
        targets: Mapping[str, Target],
        values: Mapping[str, ArrayLike] | Callable[[int, np.random.Generator], Mapping[str, Any]],
    ) -> None:
        if not isinstance(targets, Mapping) or not targets:
            raise InputError("Joint takes its inputs by name, as in {'E': E, 'nu': nu}.")
        self._targets, self._values = dict(targets), values
        self._last: tuple[Any, Mapping[str, Any]] = None, {}
        own: dict[str, Distribution]
        if callable(values):
            own = {name: Sampled(f, partial(self._draw, name)) for name, f in targets.items()}
        else:
            batches.check_names(values, targets, "joint input")
            own = {name: Empirical(f, values[name]) for name, f in targets.items()}
            if len(set((counts := {n: np.shape(x)[0] for n, x in values.items()}).values())) > 1:
                raise InputError(f"The joint inputs have {counts} rows. Give each as many.")
        self._parts = {name: JointPart(self, part) for name, part in own.items()}

    def _draw(self, name: str, count: int, rng: np.random.Generator) -> Any:
        """The inputs that get the same random numbers share one call."""
        assert callable(self._values)
        if (key := (count, rng.integers(2**63))) != self._last[0]:
            drawn = self._values(count, np.random.default_rng(key[1]))
            batches.check_names(drawn, self._targets, "joint input")
            self._last = key, drawn
        return self._last[1][name]

    def __getitem__(self, name: str) -> Distribution:
        return self._parts[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


def joint_groups(inputs: Mapping[str, Distribution]) -> list[list[str]]:
    """The names of the inputs that come from each ``Joint``."""
    groups: dict[int, list[str]] = {}
    for name, distribution in inputs.items():
        if isinstance(distribution, JointPart):
            groups.setdefault(id(distribution.joint), []).append(name)
    return list(groups.values())


class Complex(Distribution):
    """Complex values with independent real and imaginary parts. Both fill the same target."""

    is_complex, can_be_part = True, False

    def __init__(self, real: Distribution, imaginary: Distribution) -> None:
        for part in real, imaginary:
            if not isinstance(part, Distribution) or not part.can_be_part:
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
