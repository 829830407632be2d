"""The inputs of a time step: where its states start, and how its loads change."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from fxpils.core.histories import KINDS, Timing
from fxpils.core.matching import as_field
from fxpils.core.samplers import FixedSampler, Sampler
from fxpils.core.spaces import Layout
from fxpils.errors import InputError
from fxpils.inputs.distribution import Distribution, Profile, Target, as_finite
from fxpils.inputs.given import JointPart

MOST_CHANGES = 10_000


class Present(Distribution):
    """What a bare Function or Constant stands for: a state that starts at its present values."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._values = np.array(target.value if self._is_constant else target.x.array).ravel()
        self.is_complex = bool(self._values.imag.any())

    def sampler(self, layout: Layout, periodic: tuple[int, ...] = ()) -> Sampler:
        dtype = np.complex128 if layout.is_complex else np.float64
        values = as_finite(self._values, f"The start of '{layout.parts[0].name}'", dtype)
        return FixedSampler(values.view(np.float64))

    sampler_for = sampler


class Same(Distribution):
    """A state that starts equal to the input named ``other``, as in a release from rest."""

    can_be_part = False

    def __init__(self, f: Target, other: str) -> None:
        super().__init__(f)
        if not isinstance(other, str):
            raise InputError("Same takes the name of the other input, as in fx.Same(u2, 'u1').")
        self.other = other

    def sampler(self, layout: Layout, periodic: tuple[int, ...] = ()) -> Sampler:
        raise InputError("Same draws nothing itself. Put it directly into a problem's inputs.")


class History(Distribution):
    """An input that changes from step to step, between values that ``distribution`` draws.

    A quarter of the histories hold one value, and half of those the end of the range that is
    furthest from zero.

    Args:
        distribution: That of the values.
        kinds: Any of ``steps``, ``ramps``, ``pulses`` and ``smooth``.
        start: The value that ramps and smooth histories leave from, and that pulses return to.
            Without steps and pulses, a held value too is approached from there.
        changes: The most changes within the horizon.
    """

    can_be_part = False

    def __init__(
        self,
        distribution: Distribution,
        kinds: str | Sequence[str] = tuple(KINDS),
        start: Profile | None = None,
        changes: int = 12,
    ) -> None:
        if not isinstance(distribution, Distribution) or isinstance(
            distribution, History | Same | JointPart
        ):
            raise InputError(
                f"History cannot take a {type(distribution).__name__}. Give it the distribution "
                "of one input's values, as in fx.History(fx.Uniform(power, 0, 50))."
            )
        super().__init__(distribution.target)
        self._kinds = list(kinds) if isinstance(kinds, list | tuple | set) else [kinds]
        if not self._kinds or not all(kind in list(KINDS) for kind in self._kinds):
            raise InputError(f"kinds is {kinds!r}. Give one or more of {list(KINDS)}.")
        if not isinstance(changes, Integral) or not 1 <= changes <= MOST_CHANGES:
            raise InputError(f"changes is {changes!r}. Give a whole number, 1 to {MOST_CHANGES:,}.")
        self.distribution: Distribution = distribution
        self.is_complex = distribution.is_complex
        self._start: Any = start
        self._changes: int = int(changes)

    def sampler(self, layout: Layout, periodic: tuple[int, ...] = ()) -> Sampler:
        return self.distribution.sampler_for(layout, periodic)

    sampler_for = sampler

    def timing(self, layout: Layout) -> Timing:
        start = None
        if self._start is not None:
            rows = as_finite(as_field(self._start, layout, "start"), "start")
            if rows.shape != (1, layout.size):
                raise InputError(
                    f"start has the shape {rows.shape}. Give one value of '{layout.parts[0].name}'."
                )
            start = rows[0]
        return Timing([kind for kind in KINDS if kind in self._kinds], self._changes, start)
