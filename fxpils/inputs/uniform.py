"""A few independent numbers: one for each component, or for each material."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fxpils.core.samplers import MappedSampler, Sampler
from fxpils.core.spaces import Layout, nodes_of
from fxpils.errors import InputError
from fxpils.inputs.distribution import (
    Distribution,
    FieldDistribution,
    Target,
    as_finite,
    at_nodes,
    checked_bounds,
    interpolated,
    leaves,
    one_each,
)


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
        return self.at(rng.random((count, len(self.low))))

    def extremes(self, count: int, rng: np.random.Generator) -> Tensor:
        corners = rng.integers(2, size=(count, len(self.low)))
        corners[:1], corners[1:2] = 1, 0
        return self.at(corners)

    def at(self, share: np.ndarray) -> Tensor:
        """The values with each number that far along its range, ``(count, numbers)``."""
        low, high = self.low, self.high
        numbers = low * (high / low) ** share if self.log else low + (high - low) * share
        values = numbers.take(self.index, axis=1)
        if self.fixed is not None:
            np.copyto(values, self.fixed, where=self.index < 0)
        return torch.from_numpy(values)


def uniform_source(sampler: Sampler) -> UniformSampler | None:
    """The few numbers that a sampler's values come from, if they are uniform."""
    source = sampler.source if isinstance(sampler, MappedSampler) else sampler
    return source if isinstance(source, UniformSampler) else None


class Uniform(Distribution):
    """An independent number for each component of ``c``, the same everywhere in space."""

    _log = False

    def __init__(self, c: Target, low: ArrayLike, high: ArrayLike) -> None:
        super().__init__(c)
        low, high = self._per_component(low, "low"), self._per_component(high, "high")
        self._bounds = checked_bounds(low, high, self._log)

    def sampler(self, layout: Layout, periodic: tuple[int, ...] = ()) -> Sampler:
        sampler = UniformSampler(*self._bounds, layout.view.component_of_dofs, self._log)
        return interpolated(sampler, layout)


class LogUniform(Uniform):
    """As ``Uniform``, with every decade between the positive bounds equally likely."""

    _log = True


class PerGroup(FieldDistribution):
    """An independent number for each material group, and each component, of a discontinuous ``f``.

    Args:
        f: The function to fill. Cells in no group keep their present value.
        groups: The cell indices of each group, as ``Domain.cells`` returns them.
        low: The lower bound, one or one for each group; ``high`` is the upper.
        log: Whether the numbers are uniform in their logarithm.
    """

    def __init__(
        self,
        f: Target,
        groups: Sequence[ArrayLike],
        low: ArrayLike,
        high: ArrayLike,
        log: bool = False,
    ) -> None:
        super().__init__(f)
        if not all(leaf.discontinuous for leaf in leaves(f.ufl_element())):
            raise InputError('PerGroup needs a discontinuous space, such as ("DG", 0).')
        self._group = _group_of_cells(groups, len(self._cells))
        low = one_each(low, "low", len(groups), "group")
        self._bounds = checked_bounds(low, one_each(high, "high", len(groups), "group"), log)
        self._log = bool(log)

    def sampler(self, layout: Layout, periodic: tuple[int, ...] = ()) -> Sampler:
        group = np.empty(layout.view.size, np.int64)
        for part in layout.view.parts:
            group[part.dofs[nodes_of(part).cells]] = self._group[:, None, None]
        index = np.where(group < 0, -1, group * self._components + layout.view.component_of_dofs)
        low, high = (bound.repeat(self._components) for bound in self._bounds)
        fixed = None
        if (group < 0).any():
            fixed = at_nodes(as_finite(self.target.x.array, "The values outside groups"), layout)
        return interpolated(UniformSampler(low, high, index, self._log, fixed), layout)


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
