"""The geometry-aware operator transformer (Wen et al., arXiv:2505.18781), for any mesh."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fxpils import memory
from fxpils.core.lattice import Lattice, in_unit_box
from fxpils.core.maps import Table
from fxpils.core.neighbours import KDTree
from fxpils.core.spaces import Fields, Part, nodes_of
from fxpils.errors import InputError
from fxpils.networks.network import Fielded, Network, check_sizes, signature_of
from fxpils.networks.nodal import NodalInputs, finest_part, mlp

PAIR_BYTES = 1000

SIDES = {2: 16, 3: 8}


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


class Block(nn.Module):
    """Attention, then a gated feed-forward layer, each after an RMS norm."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self._heads = heads
        self.attend = nn.Sequential(nn.RMSNorm(width, 1e-6), nn.Linear(width, 3 * width, False))
        self.expand = nn.Sequential(nn.RMSNorm(width, 1e-6), nn.Linear(width, 8 * width, False))
        self.merge, self.contract = nn.Linear(width, width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        projections = self.attend(x).unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*projections.unbind())
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        gate, value = self.expand(x).chunk(2, dim=2)
        return x + self.contract(functional.silu(gate) * value)


class PatchTransformer(nn.Module):
    """Blocks on tokens of ``patch`` points a side; each late one also reads an early one.

    Attributes:
        order: The lattice's points patch after patch, in which order values come and go.
    """

    def __init__(
        self, shape: tuple[int, ...], channels: int, width: int, depth: int, heads: int, patch: int
    ) -> None:
        super().__init__()
        token, place = np.divmod(np.indices(shape).reshape(len(shape), -1), patch)
        self.order = np.lexsort([*place[::-1], *token[::-1]])
        points = patch ** len(shape)
        frequencies = np.geomspace(2, 2 / max(shape), math.ceil(width / (2 * len(shape))))
        angles = np.kron(frequencies, token.T[self.order[::points]])
        self._positions = Table(np.hstack([np.sin(angles), np.cos(angles)])[:, :width])
        self.embed = nn.Linear(points * channels, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.skips = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(depth // 2))
        self.unembed = nn.Linear(width, points * channels)

    def forward(self, values: Tensor) -> Tensor:
        """On ``(points, batch, channels)``."""
        positions, by_sample = self._positions.like(values), values.transpose(0, 1)
        x = self.embed(by_sample.unflatten(1, (len(positions), -1)).flatten(2)) + positions
        early: list[Tensor] = []
        first_late = len(self.blocks) - len(self.skips)
        for index, block in enumerate(self.blocks):
            if index >= first_late:
                x = self.skips[index - first_late](torch.cat([x, early.pop()], dim=2))
            x = block(x)
            if index < len(self.skips):
                early.append(x)
        return self.unembed(x).reshape(by_sample.shape).transpose(0, 1).contiguous()


class GAOT(Network):
    """Sums over neighbours lead to a latent grid and back; a transformer works in between.

    Args:
        problem: A problem in two or three dimensions.
        side: The latent grid's points along each axis, a multiple of ``patch``.
        channels: The number of values at a latent point.
        width: The transformer's width.
        depth: Its number of layers.
        heads: Its number of attention heads, which divides the width.
        radii: The neighbourhoods' radii, in spacings of the coarser of mesh and grid.
        taper: Whether a neighbour's weight falls to zero at the radius. That keeps the output
            of a coarse latent grid continuous; the published network has no taper.
        patch: The latent points along each side of the transformer's tokens.
    """

    name = "gaot"
    rate = 3e-2

    def __init__(
        self,
        problem: Fielded,
        side: int | None = None,
        channels: int = 16,
        width: int = 48,
        depth: int = 3,
        heads: int = 4,
        radii: Sequence[float] = (2.1,),
        taper: bool = True,
        patch: int = 2,
    ) -> None:
        signature = signature_of(problem).view
        dimension, radii = signature.mesh.points.shape[1], tuple(map(float, radii))
        if dimension not in SIDES:
            raise InputError(
                "GAOT is for 2D and 3D. On a line, use the network 'lattice' or 'fno'."
            )
        side = SIDES[dimension] if side is None else side
        sizes = {
            "side": side,
            "channels": channels,
            "width": width,
            "depth": depth,
            "heads": heads,
            "patch": patch,
        }
        check_sizes(**sizes)
        if side % patch or width % heads or not min(radii, default=0) >= 1:
            raise InputError(
                f"GAOT got side={side}, width={width}, heads={heads} and radii={radii}. Give an "
                "even side of whole patches, a width that the heads divide, and radii from 1 up."
            )
        super().__init__(signature, **sizes, radii=radii, taper=taper)
        shape, spacing = (side,) * dimension, 2 / (side - 1)
        self.processor = PatchTransformer(shape, channels, width, depth, heads, patch)
        lattice = Lattice(-np.ones(dimension), np.full(dimension, spacing), shape)
        latent = lattice.points()[self.processor.order]

        def points(part: Part) -> np.ndarray:
            return 2 * in_unit_box(signature.mesh, nodes_of(part).points) - 1

        finest, parts = finest_part(signature), signature.stacked_parts()
        reach = [radius * max(spacing, _spacing(points(finest))) for radius in radii]
        self._inputs = NodalInputs(signature, nodes_of(finest), np.arange(len(finest.dofs)))
        self.lift = nn.Linear(self._inputs.channels, channels)
        self.encoder = NeighbourSum(points(finest), latent, reach, channels, taper)
        self.decoders = nn.ModuleList(
            nn.Sequential(
                NeighbourSum(latent, points(part), reach, channels, taper),
                mlp([channels, channels, part.components]),
            )
            for part in parts
        )

    def forward(self, inputs: Fields) -> Fields:
        values = self._inputs(self.stacked_inputs(inputs)).transpose(0, 1).contiguous()
        latent = self.processor(self.encoder(self.lift(values)))
        return self.unknowns([decoder(latent).mT.flatten(0, 1) for decoder in self.decoders])


def _spacing(points: np.ndarray) -> float:
    """The usual distance from a node to the next."""
    return float(np.median(KDTree(points).query(points, k=2)[0][:, 1]))
