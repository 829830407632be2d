"""Linear maps made of other linear maps."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fxpils.discrete.constraints import Gauge
from fxpils.discrete.linear import LinearMap, Table, TwoWayMap, as_columns


@dataclass(eq=False)
class Diagonal(TwoWayMap):
    entries: Table

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        return x * self.entries.like(x)


@dataclass(eq=False)
class Chain(TwoWayMap):
    """The maps applied in turn, first to last."""

    maps: list[LinearMap]

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        for linear_map in reversed(self.maps) if transpose else self.maps:
            x = linear_map.multiply(x, transpose)
        return x


@dataclass(eq=False)
class BlockDiagonal(TwoWayMap):
    """Each map on its own dofs. Together they cover all dofs once."""

    blocks: list[tuple[Table, LinearMap]]

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        # With the batch innermost, as sparse products leave it, these copies move whole rows.
        columns, (there, back) = as_columns(x), self._permutations
        columns = columns.index_select(0, there.like(x)) if there else columns
        pieces = columns.split([len(dofs.values) for dofs, _ in self.blocks])
        y = torch.cat(
            [
                as_columns(linear_map.multiply(piece.T, transpose))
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
class Gauged(TwoWayMap):
    """An inverse of a singular matrix: it ignores what no solution explains, and has zero mean.

    Attributes:
        amplifies: Whether ``inverse`` may blow up the null space, and float32's rounding with it.
    """

    inverse: LinearMap
    gauge: Gauge
    amplifies: bool = True

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        modes, means = self.gauge.modes, self.gauge.means
        residual = as_columns(x.double() if self.amplifies else x).T
        compatible = means.subtract_from(residual, modes.apply_transpose(residual), transpose=True)
        y = as_columns(self.inverse.multiply(compatible, transpose)).T
        return modes.subtract_from(y, means.apply(y), transpose=False).to(x.dtype)


@dataclass(eq=False)
class Scaled(TwoWayMap):
    """``inner`` with each sample's ``factors`` before and after it."""

    inner: LinearMap
    factors: Tensor

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        return self.factors * self.inner.multiply(self.factors * x, transpose)


@dataclass(eq=False)
class Routed(TwoWayMap):
    """``maps[routes[i]]`` on sample ``i`` of a batch."""

    maps: list[LinearMap]
    routes: Tensor

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        y = x.new_empty(x.shape)
        for route in self.routes.unique().tolist():
            rows = self.routes == route
            y[rows] = self.maps[route].multiply(x[rows], transpose)
        return y
