"""Linear maps made of other linear maps."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fxpils.discrete.constraints import Gauge
from fxpils.discrete.linear import LinearMap, Table, as_columns


class Composite(LinearMap):
    """A map whose transpose is the same steps with each piece transposed."""

    @abstractmethod
    def run(self, x: Tensor, transpose: bool) -> Tensor: ...

    def apply(self, x: Tensor) -> Tensor:
        return self.run(x, transpose=False)

    def apply_transpose(self, x: Tensor) -> Tensor:
        return self.run(x, transpose=True)


def _apply(linear_map: LinearMap, x: Tensor, transpose: bool) -> Tensor:
    return linear_map.apply_transpose(x) if transpose else linear_map.apply(x)


@dataclass(eq=False)
class Diagonal(Composite):
    entries: Table

    def run(self, x: Tensor, transpose: bool) -> Tensor:
        return x * self.entries.like(x)


@dataclass(eq=False)
class Chain(Composite):
    """The maps applied in turn, first to last."""

    maps: list[LinearMap]

    def run(self, x: Tensor, transpose: bool) -> Tensor:
        for linear_map in reversed(self.maps) if transpose else self.maps:
            x = _apply(linear_map, x, transpose)
        return x


@dataclass(eq=False)
class BlockDiagonal(Composite):
    """Each map on its own dofs. Together they cover all dofs once."""

    blocks: list[tuple[Table, LinearMap]]

    def run(self, x: Tensor, transpose: bool) -> Tensor:
        # With the batch innermost, as sparse products leave it, these copies move whole rows.
        columns, (there, back) = as_columns(x), self._permutations
        columns = columns.index_select(0, there.like(x)) if there else columns
        pieces = columns.split([len(dofs.values) for dofs, _ in self.blocks])
        y = torch.cat(
            [
                as_columns(_apply(linear_map, piece.T, transpose))
                for (_, linear_map), piece in zip(self.blocks, pieces, strict=True)
            ]
        )
        return (y.index_select(0, back.like(x)) if back else y).T

    @cached_property
    def _permutations(self) -> tuple[Table, Table] | tuple[None, None]:
        """To the blocks one after another and back, unless the dofs are in that order."""
        order = np.concatenate([dofs.values for dofs, _ in self.blocks])
        return (Table(order), Table(order.argsort())) if any(np.diff(order) < 0) else (None, None)


@dataclass(eq=False)
class Gauged(Composite):
    """An inverse of a singular matrix: it ignores what no solution explains, and has zero mean.

    Attributes:
        amplifies: Whether ``inverse`` may blow up the null space, and float32's rounding with it.
    """

    inverse: LinearMap
    gauge: Gauge
    amplifies: bool = True

    def run(self, x: Tensor, transpose: bool) -> Tensor:
        modes, means = self.gauge.modes, self.gauge.means
        residual = as_columns(x.double() if self.amplifies else x).T
        compatible = means.subtract_from(residual, modes.apply_transpose(residual), transpose=True)
        y = as_columns(_apply(self.inverse, compatible, transpose)).T
        return modes.subtract_from(y, means.apply(y), transpose=False).to(x.dtype)


@dataclass(eq=False)
class Scaled(Composite):
    """``inner`` with each sample's ``factors`` before and after it."""

    inner: LinearMap
    factors: Tensor

    def run(self, x: Tensor, transpose: bool) -> Tensor:
        return self.factors * _apply(self.inner, self.factors * x, transpose)


@dataclass(eq=False)
class Routed(Composite):
    """``maps[routes[i]]`` on sample ``i`` of a batch."""

    maps: list[LinearMap]
    routes: Tensor

    def run(self, x: Tensor, transpose: bool) -> Tensor:
        y = x.new_empty(x.shape)
        for route in self.routes.unique().tolist():
            rows = self.routes == route
            y[rows] = _apply(self.maps[route], x[rows], transpose)
        return y
