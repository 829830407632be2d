"""GAOT's encoder and decoder: a learned sum over the neighbours of each target point."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor, nn
from torch.nn import functional

from fxpils import memory
from fxpils.discrete.linear import Table
from fxpils.models.nodal import mlp

PAIR_BYTES = 1000


class Neighbours:
    """The pairs of a target and a source within a radius.

    Attributes:
        sources: The source of each pair.
        targets: Its target.
        positions: The coordinates of the target, and the offset of the source in radii.
        window: A weight that falls smoothly to zero at the radius.
        statistics: For each target, its neighbours' count against the usual one, the mean and
            variance of their distance, their centroid's offset and their covariance's
            eigenvalues. Lengths are in radii.
    """

    def __init__(self, sources: np.ndarray, targets: np.ndarray, radius: float) -> None:
        near, far = KDTree(targets), KDTree(sources)
        needed = PAIR_BYTES * near.count_neighbors(far, radius)
        memory.require(needed, "GAOT's neighbourhoods", "Use smaller radii or a coarser mesh.")
        pairs = np.sort(near.sparse_distance_matrix(far, radius, output_type="ndarray"))
        target, source, distance = pairs["i"], pairs["j"], pairs["v"] / radius
        counts = np.bincount(target, minlength=len(targets))

        def mean(values: np.ndarray) -> np.ndarray:
            sums = np.zeros((len(targets), *values.shape[1:]))
            np.add.at(sums, target, values)
            return (sums.T / np.maximum(counts, 1)).T

        offsets = (sources[source] - targets[target]) / radius
        centred = offsets - mean(offsets)[target]
        columns = [
            counts / max(counts.mean(), 1),
            mean(distance),
            mean(distance**2) - mean(distance) ** 2,
            mean(offsets),
            np.linalg.eigvalsh(mean(centred[:, :, None] * centred[:, None])),
        ]
        self.statistics = Table(np.column_stack(columns))
        self.window = Table((1 - distance**2) ** 2 + 1e-9)
        self.sources, self.targets = Table(source), Table(target)
        # The offset says as much as the source does, on a scale that an MLP resolves.
        self.positions = Table(np.hstack([targets[target], offsets]))


class NeighbourSum(nn.Module):
    """A kernel integral with attention weights, averaged over radii, plus the local geometry."""

    def __init__(
        self,
        sources: np.ndarray,
        targets: np.ndarray,
        radii: Sequence[float],
        channels: int,
        taper: bool,
    ) -> None:
        super().__init__()
        dimension, self._taper = sources.shape[1], taper
        self._sources, self._targets = Table(sources), Table(targets)
        self._neighbourhoods = [Neighbours(sources, targets, radius) for radius in radii]
        self.kernel = mlp([2 * dimension, channels, channels, channels])
        nn.init.ones_(self.kernel[-1].get_parameter("bias"))  # It starts as a local average.
        self.query, self.key = nn.Linear(dimension, 8), nn.Linear(dimension, 8)
        self.geometry = mlp([len(radii) * (3 + 2 * dimension), channels, channels])
        self.mix = nn.Linear(channels, channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """From ``(sources, batch, channels)`` to ``(targets, batch, channels)``."""
        queries = functional.normalize(self.query(self._targets.like(x)))
        keys = functional.normalize(self.key(self._sources.like(x)))
        total = x.new_zeros(len(queries), *x.shape[1:])
        for pairs in self._neighbourhoods:
            source, target = pairs.sources.like(x), pairs.targets.like(x)
            scores = (queries.index_select(0, target) * keys.index_select(0, source)).sum(1).exp()
            if self._taper:
                scores = scores * pairs.window.like(x)
            sums = x.new_zeros(len(queries)).index_add(0, target, scores)
            attention = scores / sums.index_select(0, target) / len(self._neighbourhoods)
            weights = self.kernel(pairs.positions.like(x)) * attention[:, None]
            total = total.index_add(0, target, x.index_select(0, source) * weights[:, None])
        statistics = torch.hstack([pairs.statistics.like(x) for pairs in self._neighbourhoods])
        return self.mix(total) + self.geometry(statistics)[:, None]
