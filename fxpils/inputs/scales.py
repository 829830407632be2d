"""Offsets and scales that bring fields in any units to order one."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fxpils.core.maps import Table
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields, Layout, Part

# A spread this far below a field's magnitude is rounding, not variation.
ROUNDING = 1e-9


@dataclass(eq=False)
class Scale:
    """The statistics of one part. They do not depend on the mesh.

    Attributes:
        offset: The mean of each component.
        scale: The spread of each component about its offset.
        logarithmic: Whether offset and scale describe the logarithm of the values.
        low: The least value seen of each component.
        high: The greatest.
    """

    offset: np.ndarray
    scale: np.ndarray
    logarithmic: bool
    low: np.ndarray
    high: np.ndarray

    @property
    def rest(self) -> np.ndarray:
        """For each component, the value nearest zero that was seen: 293 K for a rise from there."""
        return np.clip(0.0, self.low, self.high)

    @property
    def reach(self) -> float:
        """The furthest that a value was seen from its offset, in scales, and at least one."""
        distance = np.maximum(self.high - self.offset, self.offset - self.low) / self.scale
        return max(1.0, float(distance.max()))


def input_scales(
    signature: Signature, inputs: Fields, linear: Collection[str] = ()
) -> dict[str, Scale]:
    """Each input part's statistics over samples, on the dofs that the problem reads.

    No logarithm is taken of the ``linear`` inputs.
    """
    scales, inputs, signature = {}, signature.viewed(inputs), signature.view
    for name, layout in signature.inputs.items():
        for part in layout.parts:
            read = signature.is_read[name][part.dofs].any(axis=1)
            dofs = part.dofs[read] if read.any() else part.dofs
            values = inputs[name].numpy()[:, dofs].reshape(-1, part.components)
            low, high = values.min(axis=0), values.max(axis=0)
            logarithmic = name not in linear and _spans_decades(values)
            if logarithmic:
                values = np.log(values)
            offset, spread = values.mean(axis=0), values.std(axis=0)
            constant = spread <= ROUNDING * np.abs(offset)
            fallback = np.where(offset != 0, np.abs(offset), spread.max() or 1.0)
            scale = np.where(constant, fallback, spread)
            scales[part.name] = Scale(offset, scale, logarithmic, low, high)
    return scales


def _spans_decades(values: np.ndarray) -> bool:
    """Whether positive values span a wide range, with their median nearer the geometric mean."""
    if values.min() <= 0 or (values.max(axis=0) < 4 * values.min(axis=0)).all():
        return False
    logs = np.log(values[:: 1 + len(values) // 100_000])
    median = np.median(logs, axis=0)
    arithmetic = np.log(np.exp(logs).mean(axis=0))
    return bool(np.abs(median - logs.mean(axis=0)).sum() < np.abs(median - arithmetic).sum())


def unknown_scales(
    parts: list[Part], solutions: np.ndarray, uncertainty: Callable[[], np.ndarray]
) -> dict[str, Scale]:
    """Each unknown part's mean, and one spread for all its components, from a few solutions.

    Args:
        parts: The stacked parts.
        solutions: ``(samples, dofs)``, stacked.
        uncertainty: Finds, alike, what the solutions would be if the terms of their equations
            did not cancel. That gives a size to a part that is zero.
    """
    scales = {}
    for part in parts:
        values = part.to_values(solutions[:, part.dofs])
        offset, spread = _moments(part, solutions)
        if is_flat(part, solutions):
            size = np.abs(offset).max() or _moments(part, uncertainty())[1]
            spread = 1e-2 * size or 1.0  # With no term in its equations, it has no size at all.
        scale = np.full_like(offset, spread)
        scales[part.name] = Scale(offset, scale, False, values.min((0, 1)), values.max((0, 1)))
    return scales


def is_flat(part: Part, solutions: np.ndarray) -> bool:
    """Whether a part is one constant in all of the stacked solutions."""
    offset, spread = _moments(part, solutions)
    return spread <= ROUNDING * np.abs(offset).max()


def _moments(part: Part, solutions: np.ndarray) -> tuple[np.ndarray, float]:
    values, volumes = part.to_values(solutions[:, part.dofs]), part.view.mass.diagonal()
    weights = volumes / volumes.sum()
    offset = weights @ values.mean(axis=0)
    return offset, np.sqrt(weights @ np.square(values - offset).mean(axis=(0, 2)))


def is_logarithmic(layout: Layout, scales: dict[str, Scale]) -> bool:
    return all(scales[part.name].logarithmic and not part.element for part in layout.parts)


def squared_units(signature: Signature, scales: dict[str, Scale]) -> dict[str, float]:
    """For each unknown part, the squared L² norm of a field of the size of its scale."""
    return {
        part.name: float(part.volume * np.square(scales[part.name].scale).sum())
        for part in signature.stacked_parts()
    }


def levels(
    signature: Signature, scales: dict[str, Scale], which: Literal["offset", "scale", "rest"]
) -> np.ndarray:
    """One of the unknowns' statistics, laid out over the stacked dofs."""
    values = np.empty(signature.size)
    for part in signature.stacked_parts():
        level = getattr(scales[part.name], which)
        values[part.dofs] = part.units * level[0] if which == "scale" else part.to_dofs(level)
    return values


def relative_gradients(
    errors: Fields, references: Fields, signature: Signature, scales: dict[str, Scale]
) -> Fields:
    """Relative errors from squared gradients. For a flat reference, a usual slope stands in."""
    units, diameter = squared_units(signature, scales), np.ptp(signature.mesh.points, axis=0).max()
    slopes = {name: units[name] / diameter**2 for name in errors}
    return {
        name: (
            e / references[name].where(references[name] > 1e-16 * slopes[name], slopes[name])
        ).sqrt()
        for name, e in errors.items()
    }


def relative(errors: Tensor, references: Tensor, unit: float) -> Tensor:
    """Relative errors from squared norms. Where the reference is zero, ``unit`` stands in."""
    return (errors / torch.where(references > 1e-28 * unit, references, unit)).sqrt()


class Scaling:
    """Between a field's dofs and what a network sees of it: standardized values at nodes."""

    def __init__(self, layout: Layout, scales: dict[str, Scale]) -> None:
        self._layout, self.size = layout, layout.view.size
        offset, scale, logarithmic = np.zeros((3, self.size))
        for part in layout.view.parts:
            offset[part.dofs] = scales[part.name].offset
            scale[part.dofs] = scales[part.name].scale
            logarithmic[part.dofs] = scales[part.name].logarithmic
        self._offset, self._scale = Table(offset), Table(scale)
        self._logarithmic = Table(logarithmic) if logarithmic.any() else None

    def standardize(self, dofs: Tensor) -> Tensor:
        values = self._layout.to_values(dofs)
        if self._logarithmic:
            logs = values.clamp(min=torch.finfo(values.dtype).tiny).log()
            values = torch.where(self._logarithmic.like(values) > 0, logs, values)
        return (values - self._offset.like(values)) / self._scale.like(values)

    def restore(self, values: Tensor) -> Tensor:
        """The inverse of ``standardize``."""
        values = torch.addcmul(self._offset.like(values), values, self._scale.like(values))
        if self._logarithmic:
            is_logarithm = self._logarithmic.like(values) > 0
            values = torch.where(is_logarithm, (values * is_logarithm).exp(), values)
        return self._layout.to_dofs(values)

    def stretch(self, changes: Tensor) -> Tensor:
        """``restore`` for differences, in a field whose logarithm is not taken."""
        return self._layout.to_dofs(changes * self._scale.like(changes))

    def shrink(self, changes: Tensor) -> Tensor:
        """The inverse of ``stretch``."""
        return self._layout.to_values(changes) / self._scale.like(changes)
