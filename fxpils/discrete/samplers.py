"""Input distributions as plain data, which draw values without FEniCSx."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from fxpils.discrete.lattice import Lattice
from fxpils.discrete.linear import SparseMap
from fxpils.errors import InputError

MAX_LATTICE_POINTS = 2**22
WORKSPACE = 2**24
"""The most numbers in a temporary array; larger jobs go in pieces."""
HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 256
"""The part of an array's distinct rows that is kept for the test, and its limit."""


class Sampler(ABC):
    """Random values of one input."""

    @abstractmethod
    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        """``(count, dofs)`` values in float64, on the CPU."""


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
    low: np.ndarray, high: np.ndarray, length: np.ndarray
) -> tuple[Lattice, list[sp.csr_array]]:
    """A lattice around a box, and for each axis the blur that takes white noise to it.

    The splines of the blurred noise have the covariance ``exp(-|r / length|² / 2)``.
    """
    # In units of the length: the spacings of the lattice and of the noise, and the blur's reach.
    # Together they hold the variance to a few tenths of a percent.
    spacing, noise_spacing, reach = 0.4, 0.7, 2.5
    # The splines blur too, with a variance of a quarter of the squared spacing.
    variance = 0.5 - spacing**2 / 4
    # The odd margin keeps round sizes off the steps of ceil, where round-off would pick the count.
    extent = (high - low) / length + 0.0137
    sizes = np.ceil(extent / spacing) + 2
    if sizes.prod() > MAX_LATTICE_POINTS:
        raise InputError(
            f"length={length} in a domain of size {high - low} needs a lattice of "
            f"{sizes.prod():.3g} points; the limit is {MAX_LATTICE_POINTS}. Check that the length "
            "is in the mesh's units, or use a longer one."
        )
    height = math.sqrt(noise_spacing / (math.sqrt(2 * math.pi) * variance))
    band = np.arange(-math.ceil(reach / noise_spacing), math.ceil(reach / noise_spacing) + 1)
    factors = []
    for size in sizes.astype(int):
        position = np.arange(size)[:, None] * spacing
        sources = np.rint(position / noise_spacing).astype(int) + band
        weights = height * np.exp(-((position - sources * noise_spacing) ** 2) / (2 * variance))
        starts = np.arange(size + 1) * len(band)
        factors.append(sp.csr_array((weights.ravel(), sources.ravel() - band[0], starts)))
    origin = (low + high) / 2 - (sizes - 1) / 2 * spacing * length
    return Lattice(origin, spacing * length, tuple(map(int, sizes))), factors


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


@dataclass(eq=False)
class UniformSampler(Sampler):
    """A few independent numbers, each shared by many dofs.

    Attributes:
        low: Each number's lower bound; ``high`` has the upper ones.
        index: Which number each dof takes, or -1 to take its value in ``fixed``.
        log: Whether the numbers are uniform in their logarithm.
    """

    low: np.ndarray
    high: np.ndarray
    index: np.ndarray
    log: bool = False
    fixed: np.ndarray | None = None

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        low, high, share = self.low, self.high, rng.random((count, len(self.low)))
        numbers = low * (high / low) ** share if self.log else low + (high - low) * share
        values = numbers.take(self.index, axis=1)
        if self.fixed is not None:
            np.copyto(values, self.fixed, where=self.index < 0)
        return torch.from_numpy(values)


@dataclass(eq=False)
class RowSampler(Sampler):
    """Rows of an array, drawn with replacement."""

    rows: np.ndarray

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        return torch.from_numpy(self.rows[rng.integers(len(self.rows), size=count)])

    @cached_property
    def keys(self) -> np.ndarray:
        return row_keys(self.rows)

    @property
    def distinct(self) -> int:
        return len(set(self.keys))

    def split(self) -> tuple["RowSelection", "RowSelection"]:
        """The rows to train on, and those to test on.

        A row's values decide its side, so its copies go with it and the order does not matter.
        """
        count = min(math.ceil(HELD_OUT_SHARE * self.distinct), MOST_HELD_OUT)
        held_out = self.keys < np.unique(self.keys)[count]
        training, test = (RowSelection(self, np.flatnonzero(m)) for m in (~held_out, held_out))
        return training, test


@dataclass(eq=False)
class RowSelection(Sampler):
    """Some of the rows of another sampler."""

    source: RowSampler
    positions: np.ndarray

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        return torch.from_numpy(self.source.rows[rng.choice(self.positions, count)])

    @property
    def keys(self) -> np.ndarray:
        return self.source.keys[self.positions]


def row_keys(rows: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each row's values."""
    # Adding zero turns -0.0 into 0.0.
    digests = (hashlib.blake2b((row + 0.0).tobytes(), digest_size=8).digest() for row in rows)
    return np.frombuffer(b"".join(digests), "<i8")


@dataclass(eq=False)
class FunctionSampler(Sampler):
    """A user's function, whose samples have ``shape``. It is code, so it cannot be saved."""

    name: str
    function: Callable[[int, np.random.Generator], Any]
    shape: tuple[int, ...]

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        what = f"The result of the function that samples '{self.name}'"
        rows = as_rows(self.function(count, rng), self.shape, what)
        if len(rows) != count:
            raise InputError(f"{what} has {len(rows)} rows. Return count={count} of them.")
        return torch.from_numpy(rows)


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
