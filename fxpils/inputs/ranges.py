"""The check for inputs unlike any that an operator was trained on."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxpils.core import batches
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.inputs.limits import PROBES, Limits, Summary
from fxpils.inputs.proportion import LoadSize
from fxpils.inputs.scales import Scale

# Units that are too large put a field this near zero. What is smaller still is a rounded zero.
WRONG_UNITS = (1e-14, 1e-5)
NUMBERS_AT_ONCE = 2**19
_SIZES = ""  # A key that names no input.
GROWTH = 2.0  # How far a proportional roll-out may outgrow what it was within the horizon.

type Step = int | np.ndarray  # One for all samples, or a column with one for each.


class RangeWarning(UserWarning):
    """An input is unlike those of training, so the prediction is unreliable."""


def warn_of_range(complaint: str) -> None:
    """At the user's own line, however deep the call."""
    ours, theirs = Path(__file__).parents[1], Path(torch.__file__).parent
    warnings.warn(
        complaint, RangeWarning, skip_file_prefixes=(f"{ours}{os.sep}", f"{theirs}{os.sep}")
    )


class RangeCheck:
    """An operator's limits, on its mesh.

    Attributes:
        size: That of the loads, if there are any.
        states: The parts that are fed back, if their roll-outs were surveyed.
    """

    def __init__(
        self,
        signature: Signature,
        scales: dict[str, Scale],
        limits: dict[str, Limits],
        size: LoadSize | None,
    ) -> None:
        self.size, self.loads = size, size.loads if size else []
        self.viewed, self._stepping, signature = (
            signature.viewed,
            signature.stepping,
            signature.view,
        )
        self._at_once = max(1, NUMBERS_AT_ONCE // (signature.input_size + PROBES))
        self.states: list[tuple[Summary, Limits]] = []
        self._parts: list[tuple[Summary, np.ndarray]] = []
        for name, layout in signature.inputs.items():
            for part in layout.parts:
                own = limits[part.name]
                summary = Summary(signature, name, part, scales[part.name], own.groups)
                if len(summary.present):
                    self._parts.append((summary, summary.most(own)))
                    self.states += [(summary, own)] if own.horizon else []

    @property
    def horizon(self) -> int:
        """The number of steps that training rolled out, if that is known."""
        return self.states[0][1].horizon if self.states else 0

    def sizes(self, inputs: Fields) -> Tensor | None:
        """Those of the loads, without a gradient and in bounded memory."""
        if self.size is None:
            return None
        with torch.no_grad():
            if batches.batch_size(inputs) <= self._at_once:
                return self.size(inputs)
            return torch.cat([self.size(chunk) for chunk in batches.chunks(inputs, self._at_once)])

    def complaint(self, inputs: Fields, sizes: Tensor | None, when: str = "") -> str | None:
        """What is wrong with an input that is beyond its limits, if there is one."""

        def search(fields: Fields) -> str | None:
            whole = {name: values.numpy(force=True) for name, values in fields.items()}
            for first in range(0, batches.batch_size(fields), self._at_once):
                arrays = {name: x[first : first + self._at_once] for name, x in whole.items()}
                if complaint := self._complaint(arrays, first, when):
                    return complaint
            return None

        with np.errstate(all="ignore"):
            inputs = self.viewed(inputs)
            return batches.inspect(search, inputs if sizes is None else inputs | {_SIZES: sizes})

    def _complaint(self, inputs: dict[str, np.ndarray], first: int, when: str) -> str | None:
        sizes = inputs.get(_SIZES)
        for summary, most in (pair for pair in self._parts if pair[0].name in inputs):
            values, is_load = inputs[summary.name], summary.name in self.loads
            found = summary(values, sizes if is_load else None)
            beyond = found > most
            if beyond.any():
                if is_load and sizes is not None:
                    # Loads that vanish, or have decayed to the last digits, are exact.
                    precision = np.finfo(values.dtype)
                    largest = np.abs(values).max(axis=1, keepdims=True)
                    beyond &= np.minimum(largest, np.abs(sizes)) > precision.tiny / precision.eps
                for sample, column in np.argwhere(beyond)[:1]:
                    size = sizes[sample, 0] if is_load and sizes is not None else None
                    cause = _cause(summary, found[sample], most, column, size)
                    if summary.name in self._stepping.clocks:
                        cause = "has run past the times of training. Train with a longer horizon."
                    where = f"of sample {first + sample}{when}"
                    return f"The input '{summary.part.name}' {where} {cause}"
            if (
                summary.part.dofs.size > 1
                and not is_load
                and summary.name not in self._stepping.states
            ):
                _warn_of_units(summary, found)
        return None


class Drift:
    """Follows one roll-out, whose states must stay closer to training once past the horizon.

    Limits leave room for the rarest sample, and a growing state looks ordinary once divided by
    its size. Either would let errors add up for many steps.
    """

    def __init__(self, check: RangeCheck, initial: Fields) -> None:
        self._size, self._states, self._initial = check.size, check.states, initial
        self._viewed = check.viewed
        self._driving: Any = 0.0
        self._started: Any = 0  # The step from which each sample's horizon counts.
        self._allowed: dict[str, Any] = {
            summary.part.name: GROWTH if self._size else limits.visited
            for summary, limits in self._states
        }

    def complaint(self, inputs: Fields, sizes: Tensor | None, step: Step) -> str | None:
        if not self._states:
            return None
        with torch.no_grad(), np.errstate(all="ignore"):
            reached = (
                batches.inspect(self._ends, self._viewed(inputs))
                if sizes is None
                else self._gain(inputs, sizes, step)
            )
        horizon = self._states[0][1].horizon
        for name, values in reached.items():
            own = np.where(step <= self._started + horizon, values, np.nan)
            self._allowed[name] = np.fmax(self._allowed[name], GROWTH * own if self._size else own)
            for sample, _ in np.argwhere(values > self._allowed[name])[:1]:
                return (
                    f"The input '{name}' of sample {sample} at step {step + 1} has moved beyond "
                    f"the states of the {horizon} steps that training covered. Train with a longer "
                    "horizon."
                )
        return None

    def _ends(self, inputs: Fields) -> dict[str, np.ndarray]:
        ends = {s.part.name: s.ends(inputs[s.name].numpy(force=True)) for s, _ in self._states}
        return {name: np.hstack([-low, high]) for name, (low, high) in ends.items()}

    def _gain(self, inputs: Fields, sizes: Tensor, step: Step) -> dict[str, np.ndarray]:
        """The size of the loads, over the most that it has been with the initial state.

        A load that is switched on starts the roll-out anew.
        """
        assert self._size is not None
        unmoved = batches.aligned(inputs | {s.name: self._initial[s.name] for s, _ in self._states})
        now, driving = batches.inspect(
            lambda both: [np.abs(size.numpy(force=True)) for size in both.values()],
            {"now": sizes, "driving": self._size(unmoved)},
        )
        self._started = np.where(driving > GROWTH * self._driving, step, self._started)
        self._driving = np.maximum(self._driving, driving)
        return {self._states[0][0].part.name: now / self._driving}


def _cause(
    summary: Summary, found: np.ndarray, most: np.ndarray, column: int, size: float | None
) -> str:
    count, factor = len(summary.present), 1.0 if size is None else size
    if column < 2 * count:
        value = factor * found[column] * (-1 if column < count else 1)
        low, high = sorted(factor * most[column % count :: count][:2] * [-1, 1])
        beside = "" if size is None else " for loads of this overall size"
        return (
            f"reaches {value:.4g}, outside the {low:.4g} to {high:.4g} that training covered"
            f"{beside}. Check its units, or train on a wider distribution."
        )
    if column < 3 * count:
        return (
            f"varies by {abs(factor) * found[column]:.3g} where it was uniform in training. Check "
            "that its values are in the stored order, or train on a field that varies."
        )
    if column == 3 * count:
        return (
            f"lies {found[column]:.3g} standard deviations from its training mean on average; the "
            f"limit is {most[column]:.3g}. Check its units, or train on a wider distribution."
        )
    return (
        "is rougher than any field in training. Check that its values are in the stored order, or "
        "train on rougher fields."
    )


def _warn_of_units(summary: Summary, found: np.ndarray) -> None:
    """Such a field is in range and its prediction is right, as an optimiser's first step needs."""
    largest = found[:, : 2 * len(summary.present)].max()
    if WRONG_UNITS[0] * summary.magnitude < largest < WRONG_UNITS[1] * summary.magnitude:
        warn_of_range(
            f"The input '{summary.part.name}' is at most {largest:.3g}, against "
            f"{summary.magnitude:.3g} in training. Check its units."
        )
