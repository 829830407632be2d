"""The Fourier neural operator (Li et al., 2021), directly on a tensor grid."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fxpils.discrete.fields import Fields
from fxpils.discrete.grid import grid_of
from fxpils.discrete.linear import SparseMap, Table
from fxpils.errors import InputError
from fxpils.models.coding import in_unit_box
from fxpils.models.network import Network, signature_of
from fxpils.models.nodal import NodalInputs, check_sizes, finest_part, mlp, nodes_of

MODES = {1: 32, 2: 16, 3: 8}


class FourierTransform:
    """The lowest Fourier coefficients of channels-last values, by one small product an axis.

    The coefficients are integrals by the trapezoidal rule, with zero in the padding, so any
    grid gives nearly the same ones. The values are real: the first axis has no negative modes.

    Attributes:
        shape: The number of modes along each axis.
    """

    def __init__(self, ticks: list[np.ndarray], modes: int, padding: float) -> None:
        self._analysis, self._synthesis = [], []
        for axis, x in enumerate(ticks):
            x = (x - x[0]) / np.ptp(x) / (1 + padding)
            k = np.arange(modes) - modes // 2 if axis else np.arange(modes // 2 + 1)
            resolved = 2 * np.abs(k) * np.diff(x).max() < 1 - 1e-9  # The others would alias.
            angles = 2 * np.pi * np.outer(k, x)
            waves = np.stack([np.cos(angles), -np.sin(angles)]) * resolved[:, None]
            self._analysis.append(Table(waves * np.convolve(np.diff(x), [0.5, 0.5])))
            copies = np.where((k > 0) & (axis == 0), 2.0, 1.0)
            self._synthesis.append(Table(waves.swapaxes(1, 2) * copies))
        self.shape = tuple(table.values.shape[1] for table in self._analysis)

    def forward(self, x: Tensor) -> Tensor:
        """From real ``(batch, *grid, channels)`` to complex ``(batch, *shape, channels)``."""
        first, *others = (table.like(x) for table in self._analysis)
        spectrum = torch.complex(*_along(1, first.flatten(0, 1), x).chunk(2, dim=1))
        for axis, waves in enumerate(others, 2):
            spectrum = _along(axis, torch.complex(*waves), spectrum)
        return spectrum

    def inverse(self, spectrum: Tensor) -> Tensor:
        first, *others = (table.like(spectrum.real) for table in self._synthesis)
        for axis, (real, imaginary) in enumerate(others, 2):
            spectrum = _along(axis, torch.complex(real, -imaginary), spectrum)
        return _along(1, torch.cat([*first], 1), torch.cat([spectrum.real, spectrum.imag], 1))


def _along(axis: int, matrix: Tensor, x: Tensor) -> Tensor:
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    columns = x.reshape(-1, x.shape[axis], math.prod(after))
    product = torch.bmm(matrix.expand(columns.shape[0], -1, -1), columns)
    return product.view(*before, len(matrix), *after)


class FourierLayer(nn.Module):
    """A residual block around a convolution that mixes the channels of each low mode."""

    def __init__(self, transform: FourierTransform, width: int) -> None:
        super().__init__()
        self._transform = transform
        # Real and two-dimensional, so that an optimiser sees a layer of this width.
        rows = 2 * math.prod(transform.shape) * width
        self.spectral = nn.Parameter(torch.randn(rows, width) * 0.3 / math.sqrt(width))
        self.local, self.mix = nn.Linear(width, width), nn.Linear(width, width)

    def convolve(self, x: Tensor) -> Tensor:
        spectrum, width = self._transform.forward(x), x.shape[-1]
        weights = torch.complex(*self.spectral.view(2, -1, width, width))
        mixed = torch.bmm(spectrum.flatten(1, -2).transpose(0, 1).contiguous(), weights)
        return self._transform.inverse(mixed.transpose(0, 1).reshape(spectrum.shape))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mix(functional.gelu(self.convolve(x) + self.local(x)))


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
        problem: Any,
        modes: int | None = None,
        width: int = 16,
        depth: int = 3,
        padding: float = 0.25,
    ) -> None:
        signature = signature_of(problem)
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
            SparseMap(nodes.interpolation(nodes_of(part))[:, grid.nodes.ravel()]) for part in parts
        ]
        self._components = [part.components for part in parts]
        transform = FourierTransform(grid.ticks, modes, padding)
        self.lift = nn.Linear(self._inputs.channels, width, bias=False)
        self.position = mlp([len(grid.ticks), width, width])
        self.layers = nn.Sequential(*(FourierLayer(transform, width) for _ in range(depth)))
        self.project = mlp([width, width, sum(self._components)])

    def forward(self, inputs: Fields) -> Fields:
        x = self.lift(self._inputs(self.stacked_inputs(inputs)))
        x = self.project(self.layers(x + self.position(self._positions.like(x))))
        blocks = x.flatten(1, -2).permute(1, 2, 0).split(self._components, dim=1)
        return self.unknowns(
            [
                to_part(block.flatten(1).T).T.reshape(-1, x.shape[0])
                for to_part, block in zip(self._to_parts, blocks, strict=True)
            ]
        )
