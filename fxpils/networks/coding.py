"""From a mesh's fields to channels on a lattice, and back. No parameter belongs to a node."""

import copy
import math
from collections.abc import Iterator, Sequence

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn

from fxpils.core.cells import interpolation
from fxpils.core.lattice import Lattice, doubled, in_unit_box, moments
from fxpils.core.maps import SparseMap, Table
from fxpils.core.neighbours import KDTree
from fxpils.core.restriction import submatrix
from fxpils.core.signature import Signature
from fxpils.core.spaces import Part, nodes_of
from fxpils.networks.network import sharing


def input_channels(signature: Signature) -> Iterator[tuple[Part, list[sp.csr_array]]]:
    """Each input part, with the maps from the stacked inputs to its components' nodal values."""
    start, size = 0, signature.input_size
    for name, layout in signature.inputs.items():
        for part in layout.parts:
            shifted = Part(part.name, part.dofs + start, part.nodes, part.mass)
            yield part, extension(shifted, signature.support[name] + start, size)
        start += layout.size


def interleaved(maps: list[sp.csr_array], groups: int) -> SparseMap | None:
    """The maps as one, whose rows are ``groups`` runs with a share of each map's rows in turn."""
    if not maps:
        return None
    stacked = sp.vstack(maps, format="csr")
    order = np.arange(stacked.shape[0]).reshape(len(maps), groups, -1).swapaxes(0, 1)
    return SparseMap(stacked[order.ravel()])


class Readings:
    """Each input field's averages on a lattice twice as fine, and the constants.

    Attributes:
        averages: The number of the former.
        constants: The number of values in the inputs that are ``Constant``s.
    """

    def __init__(self, signature: Signature, lattice: Lattice) -> None:
        shape, dimension = lattice.shape, len(lattice.shape)
        fine = doubled(lattice)
        # The fine points around each point of the lattice come next to each other.
        order = np.arange(math.prod(fine.shape)).reshape([n for size in shape for n in (size, 2)])
        order = order.transpose(*range(0, 2 * dimension, 2), *range(1, 2 * dimension, 2)).ravel()
        fields, constants = [], []
        for part, components in input_channels(signature):
            if part.nodes:
                averages = moments(signature.mesh, part.nodes, fine)[order]
                fields += [averages @ component for component in components]
            else:
                constants += components
        self.averages, self.constants = len(fields) * math.prod(fine.shape), len(constants)
        self._maps = [interleaved(fields, math.prod(shape)), interleaved(constants, 1)]

    def __call__(self, stacked: Tensor) -> list[Tensor | None]:
        """Both as ``(batch, values)``, or None where there are none."""
        return [read(stacked).contiguous() if read else None for read in self._maps]

    def on_columns(self, columns: np.ndarray) -> Readings:
        """The same from only those of the stacked inputs' values."""
        small = copy.copy(self)
        small._maps = [read and submatrix(read, columns=columns) for read in self._maps]
        return small


class Encoder(nn.Module):
    """From the readings to ``(batch, *shape, width)`` channels."""

    def __init__(self, readings: Readings, shape: tuple[int, ...], width: int) -> None:
        super().__init__()
        self._shape, fields, constants = (
            shape,
            readings.averages // math.prod(shape),
            readings.constants,
        )
        self.position = nn.Parameter(torch.zeros(1, *shape, width))
        self.lift_fields = nn.Linear(fields, width, False) if fields else None
        self.lift_constants = nn.Linear(constants, width, False) if constants else None

    def forward(self, averages: Tensor | None, constants: Tensor | None) -> Tensor:
        channels: Tensor = self.position
        if averages is not None and self.lift_fields:
            channels = channels + self.lift_fields(averages.unflatten(1, (*self._shape, -1)))
        if constants is not None and self.lift_constants:
            channels = channels + self.lift_constants(constants)
        return channels


class Geometry(nn.Module):
    """A small network from each node's features to its factors and offsets.

    They depend on no input, so predictions reuse them for as long as the weights stay the same.
    """

    def __init__(self, features: np.ndarray, rank: int, components: int) -> None:
        super().__init__()
        self._features, self._sizes = Table(features), [rank, components]
        self._remembered: tuple[Tensor, Tensor] | None = None
        width = 2 * rank
        last = nn.Linear(width, rank + components)
        with torch.no_grad():
            last.weight *= 0.3
            last.bias[:rank] = 1
        self.layers = nn.Sequential(
            nn.Linear(features.shape[1], width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), last
        )

    def forward(self, like: Tensor) -> tuple[Tensor, ...]:
        if not _is_predicting():
            return self.layers(self._features.like(like)).split(self._sizes, dim=1)
        weights = nn.utils.parameters_to_vector(self.parameters())
        if self._remembered is None or not _identical(weights, self._remembered[0]):
            with torch.autocast(weights.device.type, enabled=False):  # Later calls may be without.
                self._remembered = weights, self.layers(self._features.like(weights))
        return self._remembered[1].split(self._sizes, dim=1)

    def at(self, nodes: np.ndarray) -> Geometry:
        return sharing(self, _features=Table(self._features.values[nodes]), _remembered=None)


def _is_predicting() -> bool:
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling())


def _reusing(x: Tensor) -> Tensor | None:
    """An ``out`` argument that overwrites ``x``, unless a backward pass may need it."""
    return x if _is_predicting() else None


def _identical(x: Tensor, y: Tensor) -> bool:
    return (x.dtype, x.device) == (y.dtype, y.device) and torch.equal(x, y)


class Decoder(nn.Module):
    """One part's nodal values: smooth functions on the lattice, times functions of the geometry.

    The second factors resolve what the lattice cannot: walls, corners, slits and thin gaps.
    They are shared by the batch, so they cost little. The inputs at the node itself and a
    saturating term add detail that moves from sample to sample, such as a front.
    """

    def __init__(
        self,
        signature: Signature,
        part: Part,
        lattice: Lattice,
        width: int,
        rank: int,
        harmonics: Sequence[int],
    ) -> None:
        super().__init__()
        points = nodes_of(part).points
        unit = in_unit_box(signature.mesh, points)
        unit[:, list(lattice.periodic)] *= 2  # Whole waves.
        angles = np.pi * np.kron(unit, harmonics).astype(np.float32)
        features = np.hstack([2 * signature.features[part.name], np.sin(angles), np.cos(angles)])
        self.spline = SparseMap(lattice.spline(points))
        local = [
            interpolation(signature.mesh, source.nodes, nodes_of(part)) @ component
            for source, components in input_channels(signature)
            for component in components
            if source.nodes
        ]
        self._local = interleaved(local, 1)
        self.head = nn.Linear(width, rank)
        self.local = nn.Parameter(0.15 * torch.randn(len(local), rank)) if local else None
        self.geometry = Geometry(features, rank, part.components)
        self.linear = nn.Linear(rank, part.components, bias=False)
        self.saturating = nn.Linear(rank, part.components, bias=False)

    def at(self, nodes: np.ndarray, columns: np.ndarray) -> Decoder:
        """A view for those nodes, from only those of the stacked inputs' values."""
        if local := self._local:
            rows = np.arange(local.matrix.shape[0]).reshape(-1, self.spline.matrix.shape[0])
            local = submatrix(local, rows[:, nodes].ravel(), columns)
        spline = submatrix(self.spline, nodes)
        return sharing(self, spline=spline, _local=local, geometry=self.geometry.at(nodes))

    def forward(self, channels: Tensor, stacked: Tensor) -> Tensor:
        """``(nodes × components, batch)``, from ``(points, batch, width)`` and the inputs."""
        points, batch = channels.shape[:2]
        factors, offset = self.geometry(channels)
        nodes, rank = factors.shape
        terms = self.spline(self.head(channels).view(points, -1).T).T.view(-1, rank)
        if self._local and self.local is not None:
            inputs = self._local(stacked).T.view(len(self.local), -1)
            terms = torch.addmm(terms, inputs.T, self.local, out=_reusing(terms))
        # tanh(3t) is written as 2 sigmoid(6t) - 1, which is ten times as fast on some processors.
        terms = terms.view(nodes, batch, rank)
        terms = torch.mul(terms, 6 * factors[:, None], out=_reusing(terms)).view(-1, rank).T
        linear, saturating = self.linear.weight @ terms, self.saturating.weight
        bounded = torch.sigmoid(terms, out=_reusing(terms))
        values = torch.addmm(linear, saturating, bounded, beta=1 / 6, alpha=2)
        # With a transposed copy in place of this, torch.export would fix the batch size.
        values = torch.cat(values.view(-1, nodes, batch).unbind(), dim=1)
        return values.view(-1, batch) + (offset - saturating.sum(dim=1)).reshape(-1, 1)


def extension(part: Part, support: np.ndarray, size: int) -> list[sp.csr_array]:
    """For each component, the map from a field of ``size`` dofs to the values at its nodes.

    Only ``support`` is read: other nodes copy the nearest one that is. Boundary data then means
    the same whatever is stored inside the domain.
    """
    maps = []
    for dofs in part.dofs.T:
        read = np.isin(dofs, support)
        if read.any():
            if part.nodes and not read.all():
                points = part.nodes.points
                dofs = np.where(read, dofs, dofs[read][KDTree(points[read]).query(points)[1]])
            rows = np.arange(len(dofs))
            maps.append(sp.csr_array((np.ones(len(dofs)), (rows, dofs)), (len(dofs), size)))
    return maps
