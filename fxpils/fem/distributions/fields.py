"""Smooth random fields."""

import numpy as np
import scipy.sparse as sp
from dolfinx import fem
from numpy.typing import ArrayLike

from fxpils.discrete import samplers
from fxpils.discrete.fields import Layout, nodes_of
from fxpils.discrete.linear import SparseMap
from fxpils.discrete.samplers import Sampler, as_finite
from fxpils.errors import InputError
from fxpils.fem.distributions.base import (
    FieldDistribution,
    Profile,
    checked_bounds,
    component_of_dofs,
    one_each,
    positive,
)

MAX_MODES = 2**18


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

    def __init__(
        self, f: fem.Function, length: ArrayLike, mean: Profile = 0, std: ArrayLike = 1
    ) -> None:
        super().__init__(f)
        lengths = positive(one_each(length, "length", len(self._box[0]), "axis"), "length")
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
            splines += [self._lattice.spline(nodes_of(part).points)] * part.components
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
        self._offset = np.log(positive(self._profile(median, "median"), "median"))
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
        f: fem.Function,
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

    def sampler(self, layout: Layout) -> Sampler:
        low, high = (corner[self._axes] for corner in self._box)
        points = [nodes_of(part).points[:, self._axes] for part in layout.parts]
        return samplers.SineSampler(
            self._weights,
            [(x - low) / (high - low) for x in points],
            [part.dofs for part in layout.parts],
            _at_dofs(self._offset, layout),
        )


def _at_dofs(values: np.ndarray, layout: Layout) -> np.ndarray:
    """A value for each dof, from those or from a row with one for each component."""
    return values if values.ndim == 1 else values[0, component_of_dofs(layout)]
