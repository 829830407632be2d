"""Linear maps made of other linear maps."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fxpils.discrete.constraints import Gauge
from fxpils.discrete.linear import LinearMap, Table


class Composite(LinearMap):
    """A map whose transpose is the same steps with each piece transposed."""

    def run(self, x: Tensor, transpose: bool) -> Tensor:
        raise NotImplementedError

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
        y = torch.empty_like(x)
        for table, linear_map in self.blocks:
            dofs = table.like(x)
            y.index_copy_(1, dofs, _apply(linear_map, x.index_select(1, dofs), transpose))
        return y


@dataclass(eq=False)
class Gauged(Composite):
    """An inverse of a singular matrix: it ignores what no solution explains, and has zero mean."""

    inverse: LinearMap
    gauge: Gauge

    def run(self, x: Tensor, transpose: bool) -> Tensor:
        # A nearly singular inverse would amplify the rounding of float32.
        residual, modes, means = x.double(), self.gauge.modes, self.gauge.means
        compatible = residual - means.apply_transpose(modes.apply_transpose(residual))
        return self.gauge.remove(_apply(self.inverse, compatible, transpose)).to(x.dtype)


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
