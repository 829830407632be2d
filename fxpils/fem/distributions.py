"""Input distributions, each bound to the ``Function`` or ``Constant`` that it fills."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp
from dolfinx import fem
from numpy.typing import ArrayLike

from fxpils.discrete import samplers
from fxpils.discrete.fields import Layout, Nodes
from fxpils.discrete.linear import SparseMap
from fxpils.discrete.samplers import Sampler, as_finite
from fxpils.errors import InputError
from fxpils.fem.spaces import Coefficient, mesh_nodes, values_of

MAX_MODES = 2**18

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
        return sum(leaf.block_size for leaf in _leaves(self.target.ufl_element()))

    @property
    def _sample_shape(self) -> tuple[int, ...]:
        is_constant = isinstance(self.target, fem.Constant)
        return (self.target.value if is_constant else self.target.x.array).shape

    def _per_component(self, values: Any, name: str) -> np.ndarray:
        array = as_finite(values, name)
        if array.shape == self.target.ufl_shape:
            array = array.ravel()
        return _one_each(array, name, self._components, "component")


class _FieldDistribution(Distribution):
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


class GaussianField(_FieldDistribution):
    """A Gaussian field with the covariance ``std² exp(-r² / (2 length²))``.

    Args:
        f: The function to fill. Its components are independent.
        length: The correlation length in the mesh's units: one, or one for each axis.
        mean: A number, one for each component, a ``Function`` of the same space, or a function
            of position as ``Function.interpolate`` takes it.
        std: The standard deviation: one, or one for each component.
    """

    _uniform = _log = False

    def __init__(
        self, f: fem.Function, length: ArrayLike, mean: Profile = 0, std: ArrayLike = 1
    ) -> None:
        super().__init__(f)
        lengths = _positive(_one_each(length, "length", len(self._box[0]), "axis"), "length")
        cell_size = np.median(np.ptp(self._mesh.points[self._mesh.cells], axis=1), axis=0)
        if (lengths < cell_size / 10).any():
            raise InputError(
                f"length={lengths} is under a tenth of the typical cell's size, {cell_size}, so "
                "the field would be noise. Check that it is in the mesh's units, or refine."
            )
        self._lattice, self._factors = samplers.gaussian_factors(*self._box, lengths)
        self._offset, self._scale = self._profile(mean, "mean"), self._spread(std, "std")

    def _spread(self, values: ArrayLike, name: str) -> np.ndarray:
        spread = self._per_component(values, name)
        if (spread < 0).any():
            raise InputError(f"{name} must not be negative, but is {spread}.")
        return spread[None]

    def sampler(self, layout: Layout) -> Sampler:
        splines: list[sp.csr_array] = []
        for part in layout.parts:
            splines += [self._lattice.spline(_nodes(part.nodes).points)] * part.components
        dofs = np.concatenate([part.dofs.T.ravel() for part in layout.parts])
        to_dofs = SparseMap(sp.block_diag(splines, format="csr")[np.argsort(dofs)])
        offset, scale = _at_dofs(self._offset, layout), _at_dofs(self._scale, layout)
        return samplers.GaussianSampler(
            self._factors, len(splines), to_dofs, offset, scale, self._uniform, self._log
        )


class LogNormalField(GaussianField):
    """A positive field whose logarithm is a ``GaussianField`` of standard deviation ``sigma``."""

    _log = True

    def __init__(
        self, f: fem.Function, length: ArrayLike, median: Profile = 1, sigma: ArrayLike = 1
    ) -> None:
        super().__init__(f, length)
        self._offset = np.log(_positive(self._profile(median, "median"), "median"))
        self._scale = self._spread(sigma, "sigma")
        if self._scale.max() > 10:
            raise InputError(
                f"sigma={sigma!r} is above the limit of 10. It is the standard deviation of the "
                "logarithm, which has no units: 1 gives a contrast of about 50."
            )


class BoundedField(GaussianField):
    """A ``GaussianField`` squashed to be uniform between ``low`` and ``high`` at every point."""

    _uniform = True

    def __init__(self, f: fem.Function, length: ArrayLike, low: ArrayLike, high: ArrayLike) -> None:
        super().__init__(f, length)
        low, high = _bounds(self._per_component(low, "low"), self._per_component(high, "high"))
        self._offset, self._scale = low[None], (high - low)[None]


class SineSeries(_FieldDistribution):
    """``mean + amplitude Σ a_ij (i² + j²)^-decay sin(iπx) sin(jπy)``, and alike in 1D and 3D.

    The coordinates run from 0 to 1 across the mesh's bounding box and the indices from 1 to
    ``modes``. Each component has its own ``a_ij``, uniform on [-1, 1].
    """

    def __init__(
        self,
        f: fem.Function,
        modes: int,
        decay: float = 0.5,
        amplitude: ArrayLike = 1,
        mean: Profile = 0,
    ) -> None:
        super().__init__(f)
        extent = self._box[1] - self._box[0]
        self._axes = extent > 1e-10 * extent.max()  # A plane in 3D has two.
        dimension = int(self._axes.sum())
        if (
            not isinstance(modes, int | np.integer)
            or modes < 1
            or int(modes) ** dimension > MAX_MODES
        ):
            raise InputError(
                f"modes={modes!r} must be a positive integer that gives at most {MAX_MODES} terms "
                f"in {dimension}D."
            )
        exponent = as_finite(decay, "decay")
        if exponent.ndim or abs(exponent) > 10:
            raise InputError(f"decay={decay!r} must be one number between -10 and 10.")
        squares = ((np.indices((modes,) * dimension) + 1) ** 2).sum(0)
        amplitudes = self._per_component(amplitude, "amplitude")
        self._weights = np.multiply.outer(amplitudes, squares**-exponent)
        self._offset = self._profile(mean, "mean")

    def sampler(self, layout: Layout) -> Sampler:
        low, high = (corner[self._axes] for corner in self._box)
        points = [_nodes(part.nodes).points[:, self._axes] for part in layout.parts]
        return samplers.SineSampler(
            self._weights,
            [(x - low) / (high - low) for x in points],
            [part.dofs for part in layout.parts],
            _at_dofs(self._offset, layout),
        )


class Uniform(Distribution):
    """An independent number for each component of ``c``, the same everywhere in space."""

    _log = False

    def __init__(self, c: Coefficient, low: ArrayLike, high: ArrayLike) -> None:
        super().__init__(c)
        low, high = self._per_component(low, "low"), self._per_component(high, "high")
        self._bounds = _bounds(low, high, self._log)

    def sampler(self, layout: Layout) -> Sampler:
        return samplers.UniformSampler(*self._bounds, _component_of_dofs(layout), self._log)


class LogUniform(Uniform):
    """As ``Uniform``, with every decade between the positive bounds equally likely."""

    _log = True


class PerGroup(_FieldDistribution):
    """An independent number for each material group, and each component, of a discontinuous ``f``.

    Args:
        f: The function to fill. Cells in no group keep their present value.
        groups: The cell indices of each group, as ``Domain.cells`` returns them.
        low: The lower bound, one or one for each group; ``high`` is the upper.
        log: Whether the numbers are uniform in their logarithm.
    """

    def __init__(
        self,
        f: fem.Function,
        groups: Sequence[ArrayLike],
        low: ArrayLike,
        high: ArrayLike,
        log: bool = False,
    ) -> None:
        super().__init__(f)
        if not all(leaf.discontinuous for leaf in _leaves(f.ufl_element())):
            raise InputError('PerGroup needs a discontinuous space, such as ("DG", 0).')
        self._group = _group_of_cells(groups, len(self._mesh.cells))
        low = _one_each(low, "low", len(groups), "group")
        self._bounds = _bounds(low, _one_each(high, "high", len(groups), "group"), log)
        self._log = bool(log)

    def sampler(self, layout: Layout) -> Sampler:
        group = np.empty(layout.size, np.int64)
        for part in layout.parts:
            group[part.dofs[_nodes(part.nodes).cells]] = self._group[:, None, None]
        index = np.where(group < 0, -1, group * self._components + _component_of_dofs(layout))
        low, high = (bound.repeat(self._components) for bound in self._bounds)
        fixed = values_of(self.target).astype(np.float64) if (group < 0).any() else None
        return samplers.UniformSampler(low, high, index, self._log, fixed)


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
    """Rows of ``values``, ``(samples, dofs)``, drawn at random with replacement."""

    def __init__(self, f: Coefficient, values: ArrayLike) -> None:
        super().__init__(f)
        self._rows = samplers.as_rows(values, self._sample_shape, "values")
        if not len(self._rows):
            raise InputError("values is empty. Give at least one sample.")

    def sampler(self, layout: Layout) -> Sampler:
        return samplers.RowSampler(self._rows)


def _leaves(element: Any) -> list[Any]:
    if element.is_mixed:
        return [leaf for sub_element in element.sub_elements for leaf in _leaves(sub_element)]
    return [element]


def _nodes(nodes: Nodes | None) -> Nodes:
    assert nodes is not None  # Only a Constant has none.
    return nodes


def _component_of_dofs(layout: Layout) -> np.ndarray:
    component, first = np.empty(layout.size, np.int64), 0
    for part in layout.parts:
        component[part.dofs] = first + np.arange(part.components)
        first += part.components
    return component


def _at_dofs(values: np.ndarray, layout: Layout) -> np.ndarray:
    """A value for each dof, from those or from a row with one for each component."""
    return values if values.ndim == 1 else values[0, _component_of_dofs(layout)]


def _group_of_cells(groups: Sequence[ArrayLike], count: int) -> np.ndarray:
    if not isinstance(groups, list | tuple) or not groups:
        raise InputError("groups must be a list of arrays, such as [domain.cells('steel')].")
    group = np.full(count, -1)
    for i, cells in enumerate(map(np.asarray, groups)):
        is_list = cells.ndim == 1 and cells.size and cells.dtype.kind in "iu"
        if not is_list or cells.min() < 0 or cells.max() >= count:
            raise InputError(
                f"groups[{i}] must hold one or more cell indices, from 0 to {count - 1}."
            )
        if (other := group[cells].max()) >= 0:
            raise InputError(f"groups[{other}] and groups[{i}] overlap. Put a cell in one only.")
        group[cells] = i
    return group


def _one_each(values: Any, name: str, count: int, item: str) -> np.ndarray:
    array = as_finite(values, name)
    if array.shape not in ((), (count,)):
        raise InputError(
            f"{name} has the shape {array.shape}. Give one number, or one per {item} ({count})."
        )
    return np.full(count, array)


def _positive(values: np.ndarray, name: str) -> np.ndarray:
    if (values <= 0).any():
        raise InputError(f"{name} must be positive, but reaches {values.min():g}.")
    return values


def _bounds(low: np.ndarray, high: np.ndarray, log: bool = False) -> tuple[np.ndarray, np.ndarray]:
    if (low > high).any():
        raise InputError(f"low={low} is above high={high}. Swap them.")
    return _positive(low, "low, on a logarithmic scale,") if log else low, high
