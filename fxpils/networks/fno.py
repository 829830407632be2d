"""The Fourier neural operator (Li et al., 2021), directly on a tensor grid."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from fxpils.core.cells import interpolation
from fxpils.core.lattice import grid_of, in_unit_box
from fxpils.core.maps import SparseMap, Table
from fxpils.core.spaces import Fields, nodes_of
from fxpils.errors import InputError
from fxpils.networks.network import Fielded, Network, check_sizes, signature_of
from fxpils.networks.nodal import NodalInputs, Pointwise, finest_part, mlp

MODES = {1: 32, 2: 16, 3: 8}
VALUES_AT_ONCE = 2_200_000  # In a layer's output, so that the next finds it in the CPU's cache.


class FourierTransform:
    """The lowest Fourier coefficients of channels-last values, by one small product an axis.

    The coefficients are integrals by the trapezoidal rule, with zero in the padding, so any
    grid gives nearly the same ones. The values are real: the first axis has no negative modes.

    Complex numbers are pairs of reals, on an axis between those that are transformed and those
    that are not yet. So each product is real, and none needs its operands rearranged.

    Attributes:
        shape: The number of modes along each axis.
    """

    def __init__(self, ticks: list[np.ndarray], modes: int, padding: float) -> None:
        self._analysis, self._synthesis = [], []
        self.shape = (modes // 2 + 1, *[modes] * (len(ticks) - 1))
        for axis, x in enumerate(ticks):
            x = (x - x[0]) / np.ptp(x) / (1 + padding)
            k = np.arange(self.shape[axis]) - (modes // 2 if axis else 0)
            resolved = 2 * np.abs(k) * np.diff(x).max() < 1 - 1e-9  # The others would alias.
            angles = 2 * np.pi * np.outer(k, x)
            cos, sin = np.stack([np.cos(angles), np.sin(angles)]) * resolved[:, None]
            rotations = np.array([[cos, sin], [-sin, cos]] if axis else [[cos], [-sin]])
            waves = rotations.transpose(2, 0, 1, 3)  # Mode, its part, the value's part, node.
            weights = np.convolve(np.diff(x), [0.5, 0.5])
            copies = np.where((k > 0) & (axis == 0), 2.0, 1.0).repeat(2)
            self._analysis.append(Table((waves * weights).reshape(len(copies), -1)))
            self._synthesis.append(Table(waves.reshape(len(copies), -1).T.copy() * copies))
        self._grid = [len(x) for x in ticks]

    def forward(self, x: Tensor) -> Tensor:
        """From ``(batch, *grid, channels)`` to ``(batch, modes, 2, channels)``."""
        channels = x.shape[-1]
        for axis, table in enumerate(self._analysis):
            x = _product(table.like(x), x, math.prod(self._grid[axis + 1 :]) * channels)
        return x.view(-1, math.prod(self.shape), 2, channels)

    def inverse(self, x: Tensor) -> Tensor:
        channels = x.shape[-1]
        for axis, table in reversed(list(enumerate(self._synthesis))):
            x = _product(table.like(x), x, math.prod(self._grid[axis + 1 :]) * channels)
        return x.view(-1, *self._grid, channels)


def _product(matrix: Tensor, x: Tensor, columns: int) -> Tensor:
    """``matrix`` times each of the matrices with that many columns that make up ``x``."""
    stack = x.reshape(-1, matrix.shape[1], columns)
    return torch.bmm(matrix.expand(stack.shape[0], -1, -1), stack)


class FourierLayer(nn.Module):
    """A residual block around a convolution that mixes the channels of each low mode."""

    def __init__(self, transform: FourierTransform, width: int) -> None:
        super().__init__()
        self._transform = transform
        # Real and two-dimensional, so that an optimiser sees a layer of this width.
        rows = math.prod(transform.shape) * 2 * width
        self.spectral = nn.Parameter(torch.randn(rows, width) * 0.3 / math.sqrt(width))
        self.local, self.mix = Pointwise(width, width), Pointwise(width, width)

    def convolve(self, x: Tensor) -> Tensor:
        width = x.shape[-1]
        real, imaginary = self._transform.forward(x).transpose(0, 1).unbind(2)
        # Each mode's weights are a real part above an imaginary one.
        rows = torch.cat([real, -imaginary, imaginary, real], dim=2)
        weights = self.spectral.view(-1, 2 * width, width)
        mixed = torch.bmm(rows.view(len(weights), -1, 2 * width), weights)
        return self._transform.inverse(mixed.view(len(weights), -1, 2, width).transpose(0, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mix(functional.silu(self.convolve(x) + self.local(x)))


class FNO(Network):
    """A Fourier neural operator on the nodes of a tensor grid, in one to three dimensions.

    Args:
        problem: A problem whose finest unknown has its nodes on a grid, uniform or not.
        modes: The number of modes along each axis, of both signs together.
        width: The number of channels.
        depth: The number of Fourier layers.
        padding: How much longer than the domain the period is, as a fraction.
    """

    name = "fno"
    rate = 2e-2

    def __init__(
        self,
        problem: Fielded,
        modes: int | None = None,
        width: int = 16,
        depth: int = 3,
        padding: float = 0.25,
    ) -> None:
        signature = signature_of(problem).view
        finest, parts = finest_part(signature), signature.stacked_parts()
        grid = grid_of(finest, "The FNO", "Use the network 'lattice' or 'gaot' on this mesh.")
        modes = MODES[len(grid.ticks)] if modes is None else modes
        check_sizes(modes=modes, width=width, depth=depth)
        if not 0 <= padding < math.inf:
            raise InputError(f"The padding is {padding}; give a fraction from 0 up.")
        super().__init__(signature, modes=modes, width=width, depth=depth, padding=padding)
        nodes = nodes_of(finest)
        self._inputs = NodalInputs(signature, nodes, grid.nodes)
        self._positions = Table(2 * in_unit_box(signature.mesh, nodes.points)[grid.nodes] - 1)
        self._to_parts = [
            SparseMap(interpolation(signature.mesh, nodes, nodes_of(part))[:, grid.nodes.ravel()])
            for part in parts
        ]
        self._components = [part.components for part in parts]
        transform = FourierTransform(grid.ticks, modes, padding)
        self.lift = nn.Linear(self._inputs.channels, width, bias=False)
        self.position = mlp([len(grid.ticks), width, width])
        self.layers = nn.Sequential(*(FourierLayer(transform, width) for _ in range(depth)))
        self.project = nn.Sequential(
            Pointwise(width, width), nn.SiLU(), nn.Linear(width, sum(self._components))
        )

    def forward(self, inputs: Fields) -> Fields:
        values = self._inputs(self.stacked_inputs(inputs))
        position = self.position(self._positions.like(values))
        count = max(1, VALUES_AT_ONCE // position.numel())
        # An exported program takes any batch size, so it cannot count chunks.
        chunks = values.split(count) if values.is_cpu and not is_compiling() else [values]
        x = torch.cat([self.project(self.layers(self.lift(chunk) + position)) for chunk in chunks])
        blocks = x.to(values).flatten(1, -2).permute(1, 2, 0).split(self._components, dim=1)
        return self.unknowns(
            [
                to_part(block.flatten(1).T).T.reshape(-1, x.shape[0])
                for to_part, block in zip(self._to_parts, blocks, strict=True)
            ]
        )
