"""What all distributions share: their target, and the checks of their arguments."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fxpils.core.samplers import MappedSampler, Sampler
from fxpils.core.spaces import Layout
from fxpils.errors import InputError

if TYPE_CHECKING:  # A saved problem has its samplers, and no FEniCSx.
    from dolfinx.fem import Constant, Function

type Target = Function | Constant
type Profile = ArrayLike | Function | Callable[[np.ndarray], np.ndarray]
"""A number, one for each component, a ``Function`` or a function of position."""


@dataclass(eq=False)
class PairSampler(Sampler):
    """Complex values, as real and imaginary parts in turn. The latter may be zero."""

    real: Sampler
    imaginary: Sampler | None

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        real = self.real.draw(count, rng)
        imaginary = self.imaginary.draw(count, rng) if self.imaginary else torch.zeros_like(real)
        return torch.stack([real, imaginary], dim=-1).flatten(1)


class Distribution(ABC):
    """Random values for ``target``, a ``Function`` or ``Constant`` of the form.

    Attributes:
        is_complex: Whether they have an imaginary part.
        can_be_part: Whether they can be the real or the imaginary part of a ``Complex``.
    """

    is_complex, can_be_part = False, True

    def __init__(self, target: Target) -> None:
        from dolfinx import fem

        if not isinstance(target, fem.Function | fem.Constant):
            raise InputError(
                f"{type(self).__name__} got a {type(target).__name__} as its first argument. "
                "Pass the fem.Function or fem.Constant that the form uses."
            )
        self.target, self._is_constant = target, isinstance(target, fem.Constant)

    @abstractmethod
    def sampler(self, layout: Layout, periodic: tuple[int, ...] = ()) -> Sampler:
        """What draws the target's dofs, given its layout and the axes along which they repeat."""

    def sampler_for(self, layout: Layout, periodic: tuple[int, ...] = ()) -> Sampler:
        """The same for any layout. Real values may be the first state of a complex problem."""
        if self.is_complex or not layout.is_complex:
            return self.sampler(layout, periodic)
        return PairSampler(self.sampler(layout.real, periodic), None)

    @property
    def _components(self) -> int:
        if self._is_constant:
            return self.target.value.size
        domain = self.target.function_space.ufl_domain()
        return sum(
            e.block_size
            if e.sub_elements
            else math.prod(e.pullback.physical_value_shape(e, domain))
            for e in leaves(self.target.ufl_element())
        )

    @property
    def _sample_shape(self) -> tuple[int, ...]:
        return (self.target.value if self._is_constant else self.target.x.array).shape

    def _per_component(self, values: Any, name: str) -> np.ndarray:
        array = as_finite(values, name)
        if array.shape == self.target.ufl_shape:
            array = array.ravel()
        return one_each(array, name, self._components, "component")


class FieldDistribution(Distribution):
    """A distribution that varies over the mesh."""

    def __init__(self, f: Function) -> None:
        super().__init__(f)
        if self._is_constant:
            raise InputError(
                f"{type(self).__name__} varies in space, so it needs a fem.Function. "
                "For a Constant, use Uniform, LogUniform or Sampled."
            )
        geometry = f.function_space.mesh.geometry
        self._points, self._cells = geometry.x[:, : geometry.dim].copy(), geometry.dofmaps[0]
        self._box = self._points.min(0), self._points.max(0)

    def _profile(self, values: Profile, name: str) -> np.ndarray:
        """A row with a value for each component, or the dofs of a Function."""
        if space := getattr(values, "function_space", None):
            if space != self.target.function_space:
                raise InputError(f"{name} is in another space. Interpolate it into the input's.")
            function: Any = values
        elif callable(values):
            function = self.target.copy()
            try:
                function.interpolate(values)
            except (RuntimeError, TypeError, ValueError, AssertionError) as error:
                raise InputError(
                    f"{name} cannot be interpolated ({error}). Give numbers, a Function of the "
                    "same space, or a function from x of shape (3, points) to (components, points)."
                ) from error
        else:
            return self._per_component(values, name)[None]
        return as_finite(function.x.array, name)


def interpolated(sampler: Sampler, layout: Layout) -> Sampler:
    """A sampler of the dofs, from one of the layout's view."""
    return sampler if layout.view is layout else MappedSampler(sampler, layout.view_maps[1])


def at_nodes(values: np.ndarray, layout: Layout) -> np.ndarray:
    """A profile's value for each dof of the layout's view."""
    if values.ndim == 2:
        return values[0, layout.view.component_of_dofs]
    return layout.to_values(torch.from_numpy(values)[None])[0].numpy()


def leaves(element: Any) -> list[Any]:
    if element.is_mixed:
        return [leaf for sub_element in element.sub_elements for leaf in leaves(sub_element)]
    return [element]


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


def as_finite(values: Any, what: str, dtype: type = np.float64) -> np.ndarray:
    """A copy of a user's numbers, array or tensor."""
    if isinstance(values, Tensor):
        values = values.to(torch.promote_types(values.dtype, torch.float64)).numpy(force=True)
    try:
        array = np.asarray(values)
        if array.dtype.kind == "c" and not array.imag.any():
            array = array.real  # In a complex build of DOLFINx, all data has a complex dtype.
        array = array.astype(dtype, order="C", casting="same_kind")
    except (TypeError, ValueError) as error:
        pair = " For complex values, give fx.Complex a distribution for each part."
        remedy = pair if "complex" in str(error) else ""
        raise InputError(f"{what} must be real numbers, not {values!r:.80}.{remedy}") from error
    if not np.isfinite(array).all():
        raise InputError(f"{what} must be finite, but holds NaN or infinity.")
    return array


def as_rows(values: Any, shape: tuple[int, ...], what: str, pairs: bool = False) -> np.ndarray:
    """A user's samples, each of ``shape`` or flat, as real ``(samples, dofs)``, or as ``pairs``."""
    array, size = as_finite(values, what, np.complex128 if pairs else np.float64), math.prod(shape)
    if array.ndim == 0 or array.shape[1:] not in (shape, (size,)):
        expected = ", ".join(map(str, ("samples", *shape)))
        raise InputError(f"{what} has the shape {array.shape}. Give it the shape ({expected}).")
    return array.reshape(len(array), size).view(np.float64)
