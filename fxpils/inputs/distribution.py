"""What all distributions share: their target, and the checks of their arguments."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from dolfinx import fem
from numpy.typing import ArrayLike
from torch import Tensor

from fxpils.core.problem import (
    Sampler,
)
from fxpils.core.spaces import Layout
from fxpils.errors import InputError
from fxpils.forms.assembly import Coefficient
from fxpils.forms.spaces import mesh_nodes

Profile: TypeAlias = ArrayLike | fem.Function | Callable[[np.ndarray], np.ndarray]
"""A number, one for each component, a ``Function`` or a function of position."""


class Distribution(ABC):
    """Random values for ``target``, a ``Function`` or ``Constant`` of the form."""

    def __init__(self, target: Coefficient) -> None:
        if not isinstance(target, Coefficient):
            raise InputError(
                f"{type(self).__name__} got a {type(target).__name__} as its first argument. "
                "Pass the fem.Function or fem.Constant that the form uses."
            )
        self.target = target

    @abstractmethod
    def sampler(self, layout: Layout) -> Sampler:
        """What draws the values, given the target's layout."""

    @property
    def _components(self) -> int:
        if isinstance(self.target, fem.Constant):
            return self.target.value.size
        return sum(leaf.block_size for leaf in leaves(self.target.ufl_element()))

    @property
    def _sample_shape(self) -> tuple[int, ...]:
        is_constant = isinstance(self.target, fem.Constant)
        return (self.target.value if is_constant else self.target.x.array).shape

    def _per_component(self, values: Any, name: str) -> np.ndarray:
        array = as_finite(values, name)
        if array.shape == self.target.ufl_shape:
            array = array.ravel()
        return one_each(array, name, self._components, "component")


class FieldDistribution(Distribution):
    """A distribution that varies over the mesh."""

    def __init__(self, f: fem.Function) -> None:
        super().__init__(f)
        if isinstance(f, fem.Constant):
            raise InputError(
                f"{type(self).__name__} varies in space, so it needs a fem.Function. "
                "For a Constant, use Uniform, LogUniform or Sampled."
            )
        self._mesh = mesh_nodes(f.function_space.mesh)
        self._box = self._mesh.points.min(0), self._mesh.points.max(0)

    def _profile(self, values: Profile, name: str) -> np.ndarray:
        """A value for each component, or for each dof."""
        space = self.target.function_space
        if isinstance(values, fem.Function):
            if values.function_space != space:
                raise InputError(f"{name} is in another space. Interpolate it into the input's.")
            return as_finite(values.x.array, name)
        if not callable(values):
            return self._per_component(values, name)[None]
        function = fem.Function(space)
        try:
            function.interpolate(values)
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            raise InputError(
                f"{name} cannot be interpolated ({error}). Give numbers, a Function of the same "
                "space, or a function from x of shape (3, points) to (components, points)."
            ) from error
        return as_finite(function.x.array, name)


def leaves(element: Any) -> list[Any]:
    if element.is_mixed:
        return [leaf for sub_element in element.sub_elements for leaf in leaves(sub_element)]
    return [element]


def component_of_dofs(layout: Layout) -> np.ndarray:
    component, first = np.empty(layout.size, np.int64), 0
    for part in layout.parts:
        component[part.dofs] = first + np.arange(part.components)
        first += part.components
    return component


def one_each(values: Any, name: str, count: int, item: str) -> np.ndarray:
    array = as_finite(values, name)
    if array.shape not in ((), (count,)):
        raise InputError(
            f"{name} has the shape {array.shape}. Give one number, or one per {item} ({count})."
        )
    return np.full(count, array)


def positive(values: np.ndarray, name: str) -> np.ndarray:
    if (values <= 0).any():
        raise InputError(f"{name} must be positive, but reaches {values.min():g}.")
    return values


def checked_bounds(
    low: np.ndarray, high: np.ndarray, log: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    if (low > high).any():
        raise InputError(f"low={low} is above high={high}. Swap them.")
    return positive(low, "low, on a logarithmic scale,") if log else low, high


def as_finite(values: Any, what: str) -> np.ndarray:
    """A float64 copy of a user's numbers, array or tensor."""
    if isinstance(values, Tensor):
        values = values.to(torch.promote_types(values.dtype, torch.float64)).numpy(force=True)
    try:
        array = np.asarray(values).astype(np.float64, order="C", casting="same_kind")
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be real numbers, not {values!r:.80}.") from error
    if not np.isfinite(array).all():
        raise InputError(f"{what} must be finite, but holds NaN or infinity.")
    return array


def as_rows(values: Any, shape: tuple[int, ...], what: str) -> np.ndarray:
    """A user's samples, each of ``shape`` or flat, as a ``(samples, dofs)`` array."""
    array, size = as_finite(values, what), math.prod(shape)
    if array.ndim == 0 or array.shape[1:] not in (shape, (size,)):
        expected = ", ".join(map(str, ("samples", *shape)))
        raise InputError(f"{what} has the shape {array.shape}. Give it the shape ({expected}).")
    return array.reshape(len(array), size)
