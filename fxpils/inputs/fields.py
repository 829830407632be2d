"""Smooth random fields, each beside the sampler that draws it without FEniCSx."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fxpils.core.lattice import Lattice
from fxpils.core.maps import SparseMap
from fxpils.core.problem import WORKSPACE
from fxpils.core.samplers import Sampler
from fxpils.core.spaces import Layout, nodes_of
from fxpils.errors import InputError
from fxpils.inputs.distribution import (
    FieldDistribution,
    Profile,
    Target,
    as_finite,
    at_nodes,
    checked_bounds,
    interpolated,
    one_each,
    positive,
)

MAX_LATTICE_POINTS = 2**22

MAX_MODES = 2**18
# In units of the length: the spacings of the lattice and of the noise, and the blur's reach.
# Together they hold the variance to a few tenths of a percent.
SPACING, NOISE_SPACING, REACH = 0.4, 0.7, 2.5


@dataclass(eq=False)
class GaussianSampler(Sampler):
    """``offset + scale * z``, for a smooth Gaussian field ``z`` of unit variance.

    Attributes:
        factors: For each axis, the map from white noise to a lattice (see ``gaussian_factors``).
        components: The number of independent fields.
        to_dofs: The map from their lattice values, one field after another, to the dofs.
        offset: A value for each dof, as is ``scale``.
        uniform: Whether ``z`` first goes through the normal distribution function.
        log: Whether the result is the logarithm of the values.
    """

    factors: list[sp.csr_array]
    components: int
    to_dofs: SparseMap
    offset: np.ndarray
    scale: np.ndarray
    uniform: bool = False
    log: bool = False

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        values = torch.empty(count, len(self.offset), dtype=torch.float64)
        if count:
            for piece in values.split(max(1, WORKSPACE // max(self.to_dofs.matrix.shape))):
                piece.copy_(self._standard(len(piece), rng))
        if self.uniform:
            values.mul_(-math.sqrt(0.5)).erfc_().mul_(0.5)
        values.mul_(torch.from_numpy(self.scale)).add_(torch.from_numpy(self.offset))
        return values.exp_() if self.log else values

    def _standard(self, count: int, rng: np.random.Generator) -> Tensor:
        sizes = [factor.shape[1] for factor in self.factors]
        field = rng.standard_normal(count * self.components * math.prod(sizes))
        for factor in reversed(self.factors):  # Each pass moves the last axis to the front.
            field = factor @ field.reshape(-1, factor.shape[1]).T
        columns = field.reshape(-1, count, self.components).transpose(2, 0, 1).reshape(-1, count)
        return self.to_dofs.apply(torch.from_numpy(columns).T)


def gaussian_factors(
    low: np.ndarray, high: np.ndarray, length: np.ndarray, periodic: tuple[int, ...] = ()
) -> tuple[Lattice, list[sp.csr_array]]:
    """A lattice around a box, and for each axis the blur that takes white noise to it.

    The splines of the blurred noise have the covariance ``exp(-|r / length|² / 2)``. Along
    the ``periodic`` axes it is summed over the box's images, and scaled back to a variance of one.
    """
    # The odd margin keeps round sizes off the steps of ceil, where round-off would pick the count.
    extent = (high - low) / length + 0.0137
    sizes = np.ceil(extent / SPACING) + 2
    if sizes.prod() > MAX_LATTICE_POINTS:
        raise InputError(
            f"length={length} in a domain of size {high - low} needs a lattice of "
            f"{sizes.prod():.3g} points; the limit is {MAX_LATTICE_POINTS}. Check that the length "
            "is in the mesh's units, or use a longer one."
        )
    spacings, factors = SPACING * length, []
    for axis, size in enumerate(sizes.astype(int)):
        if axis not in periodic:
            factors.append(_blur(size, SPACING, NOISE_SPACING))
            continue
        period = max((high - low)[axis] / length[axis], 0.1)  # In a shorter one it is constant.
        noises, spacings[axis] = math.ceil(extent[axis] / NOISE_SPACING), (high - low)[axis] / size
        images = np.exp(-np.square(period * np.arange(-50, 51)) / 2).sum()
        factors.append(_blur(size, period / size, period / noises, noises) / math.sqrt(images))
    origin = (low + high) / 2 - (sizes - 1) / 2 * spacings
    return Lattice(origin, spacings, tuple(map(int, sizes)), periodic), factors


def _blur(size: int, spacing: float, noise_spacing: float, wrap: int = 0) -> sp.csr_array:
    """From white noise to ``size`` points. With ``wrap``, the noise repeats after so many."""
    variance = 0.5 - spacing**2 / 4  # The splines blur too, by a quarter of the squared spacing.
    height = math.sqrt(noise_spacing / (math.sqrt(2 * math.pi) * variance))
    band = np.arange(-math.ceil(REACH / noise_spacing), math.ceil(REACH / noise_spacing) + 1)
    position = np.arange(size)[:, None] * spacing
    sources = np.rint(position / noise_spacing).astype(int) + band
    weights = height * np.exp(-((position - sources * noise_spacing) ** 2) / (2 * variance))
    columns = sources % wrap if wrap else sources - band[0]
    return sp.csr_array((weights.ravel(), columns.ravel(), np.arange(size + 1) * len(band)))


@dataclass(eq=False)
class SineSampler(Sampler):
    """``offset`` plus a sine series whose coefficients are uniform on [-1, 1].

    Attributes:
        weights: Each mode's factor, ``(components, modes, ...)`` with ``modes`` for each axis.
        points: For each part, its nodes in the unit box, ``(nodes, axes)``.
        dofs: For each part, its positions in the field, ``(nodes, components of the part)``.
        offset: A value for each dof.
    """

    weights: np.ndarray
    points: list[np.ndarray]
    dofs: list[np.ndarray]
    offset: np.ndarray

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        weights = self.weights.reshape(len(self.weights), -1)
        coefficients = torch.from_numpy(rng.uniform(-1, 1, (count, *weights.shape)) * weights)
        by_part = coefficients.split([dofs.shape[1] for dofs in self.dofs], dim=1)
        sums = [self._sum(i, part).flatten(1) for i, part in enumerate(by_part)]
        values = torch.cat(sums, dim=1).numpy().take(self._order, axis=1)
        values += self.offset
        return torch.from_numpy(values)

    def _sum(self, part: int, coefficients: Tensor) -> Tensor:
        points, step = self.points[part], WORKSPACE // self.weights[0].size
        if len(points) <= step:
            if part not in self._bases:
                self._bases[part] = self._basis(points)
            return coefficients @ torch.from_numpy(self._bases[part])
        pieces = np.split(points, range(step // 16, len(points), step // 16))
        return torch.cat([coefficients @ torch.from_numpy(self._basis(x)) for x in pieces], dim=2)

    def _basis(self, points: np.ndarray) -> np.ndarray:
        frequencies = np.pi * np.arange(1, self.weights.shape[1] + 1)[:, None]
        basis = np.ones((1, len(points)))
        for x in points.T:
            basis = (basis[:, None] * np.sin(frequencies * x)).reshape(-1, len(points))
        return basis

    @cached_property
    def _bases(self) -> dict[int, np.ndarray]:
        return {}

    @cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(np.concatenate([dofs.T.ravel() for dofs in self.dofs]))


class GaussianField(FieldDistribution):
    """A Gaussian field with the covariance ``std² exp(-r² / (2 length²))``.

    Args:
        f: The function to fill. Its components are independent.
        length: The correlation length in the mesh's units: one, or one for each axis.
        mean: A number, one for each component, a ``Function`` of the same space, or a function
            of position as ``Function.interpolate`` takes it.
        std: The standard deviation: one, or one for each component.
    """

    _uniform = _log = False

    def __init__(self, f: Target, length: ArrayLike, mean: Profile = 0, std: ArrayLike = 1) -> None:
        super().__init__(f)
        lengths = positive(one_each(length, "length", len(self._box[0]), "axis"), "length")
        cell_size = np.median(np.ptp(self._points[self._cells], axis=1), axis=0)
        if (lengths < cell_size / 10).any():
            raise InputError(
                f"length={lengths} is under a tenth of the typical cell's size, {cell_size}, so "
                "the field would be noise. Check that it is in the mesh's units, or refine."
            )
        gaussian_factors(*self._box, lengths)  # It refuses too fine a lattice.
        self._lengths = lengths
        self._offset, self._scale = self._profile(mean, "mean"), self._spread(std, "std")

    def _spread(self, values: ArrayLike, name: str) -> np.ndarray:
        spread = self._per_component(values, name)
        if (spread < 0).any():
            raise InputError(f"{name} must not be negative, but is {spread}.")
        return spread[None]

    def sampler(self, layout: Layout, periodic: tuple[int, ...] = ()) -> Sampler:
        lattice, factors = gaussian_factors(*self._box, self._lengths, periodic)
        splines: list[sp.csr_array] = []
        for part in layout.view.parts:
            splines += [lattice.spline(nodes_of(part).points)] * part.components
        dofs = np.concatenate([part.dofs.T.ravel() for part in layout.view.parts])
        to_dofs = SparseMap(sp.block_diag(splines, format="csr")[np.argsort(dofs)])
        offset, scale = at_nodes(self._offset, layout), at_nodes(self._scale, layout)
        offset = np.log(positive(offset, "median")) if self._log else offset
        return interpolated(
            GaussianSampler(
                factors, len(splines), to_dofs, offset, scale, self._uniform, self._log
            ),
            layout,
        )


class LogNormalField(GaussianField):
    """A positive field whose logarithm is a ``GaussianField`` of standard deviation ``sigma``."""

    _log = True

    def __init__(
        self, f: Target, length: ArrayLike, median: Profile = 1, sigma: ArrayLike = 1
    ) -> None:
        super().__init__(f, length)
        self._offset = self._profile(median, "median")
        if self._offset.ndim == 2:  # Dofs need not be values, so the sampler checks those.
            positive(self._offset, "median")
        self._scale = self._spread(sigma, "sigma")
        if self._scale.max() > 10:
            raise InputError(
                f"sigma={sigma!r} is above the limit of 10. It is the standard deviation of the "
                "logarithm, which has no units: 1 gives a contrast of about 50."
            )


class BoundedField(GaussianField):
    """A ``GaussianField`` squashed to be uniform between ``low`` and ``high`` at every point."""

    _uniform = True

    def __init__(self, f: Target, length: ArrayLike, low: ArrayLike, high: ArrayLike) -> None:
        super().__init__(f, length)
        low, high = checked_bounds(
            self._per_component(low, "low"), self._per_component(high, "high")
        )
        self._offset, self._scale = low[None], (high - low)[None]


class SineSeries(FieldDistribution):
    """``mean + amplitude Σ a_ij (i² + j²)^-decay sin(iπx) sin(jπy)``, and alike in 1D and 3D.

    The coordinates run from 0 to 1 across the mesh's bounding box and the indices from 1 to
    ``modes``. Each component has its own ``a_ij``, uniform on [-1, 1].
    """

    def __init__(
        self,
        f: Target,
        modes: int,
        decay: float = 0.5,
        amplitude: ArrayLike = 1,
        mean: Profile = 0,
    ) -> None:
        super().__init__(f)
        extent = self._box[1] - self._box[0]
        rounding = 1e-10 * extent.max() + 1e-14 * np.abs(self._box).max(axis=0)
        self._axes = extent > rounding  # A plane in 3D has two.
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

    def sampler(self, layout: Layout, periodic: tuple[int, ...] = ()) -> Sampler:
        low, high = (corner[self._axes] for corner in self._box)
        points = [nodes_of(part).points[:, self._axes] for part in layout.view.parts]
        sampler = SineSampler(
            self._weights,
            [(x - low) / (high - low) for x in points],
            [part.dofs for part in layout.view.parts],
            at_nodes(self._offset, layout),
        )
        return interpolated(sampler, layout)
