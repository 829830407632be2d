"""A U-Net of gated convolutions, on channels-last values in one to three dimensions."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fxpils.core.lattice import Lattice

_CONVOLUTIONS: dict[int, Any] = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
_TRANSPOSED: dict[int, Any] = {
    1: functional.conv_transpose1d,
    2: functional.conv_transpose2d,
    3: functional.conv_transpose3d,
}


class Details(NamedTuple):
    """The default network's numbers that nobody need choose. Its file records them even so.

    Attributes:
        coarsest: An axis is halved until it has at most this many points.
        gate_bounds: The least and the greatest value of a gate.
        position_gain: Gates learn where they are this much faster than their other weights.
        harmonics: The half-waves across the mesh that tell the decoder where a node is.
        components: The principal components of the input fields that steer the modes.
        digest_width: The width of the network that reads them.
        linear_within: How near zero, against its usual size, a load's logarithm levels off.
        varying_modes: How many modes have coefficients that vary along the lattice.
        factors: How many of the constants multiply all that steers the modes.
    """

    coarsest: int = 5
    gate_bounds: tuple[float, float] = (-20, 4)
    position_gain: float = 2
    harmonics: tuple[int, ...] = (1, 2, 4)
    components: int = 32
    digest_width: int = 64
    linear_within: float = 0.1
    varying_modes: int = 12
    factors: int = 4


def _weight(*shape: int, gain: float = 1.0) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * 0.6 * gain / math.sqrt(math.prod(shape[1:])))


def _convolve(x: Tensor, weight: Tensor, transposed: bool = False, **options: Any) -> Tensor:
    convolution = (_TRANSPOSED if transposed else _CONVOLUTIONS)[x.ndim - 2]
    return convolution(x.movedim(-1, 1), weight.movedim(-1, 1), **options).movedim(1, -1)


class GatedBlock(nn.Module):
    """A stencil on channels weighted by the state, the position and the sample's constants.

    That is the shape of the divergence of a coefficient times a field, and with steady gates
    the block is linear, as many problems are in their sources.
    """

    def __init__(self, lattice: Lattice, width: int, conditioned: bool, details: Details) -> None:
        super().__init__()
        shape, self._periodic = lattice.shape, lattice.periodic
        self._padding = [int(axis not in lattice.periodic) for axis in range(len(shape))]
        self._gain, self._bounds = details.position_gain, details.gate_bounds
        self.stencil = _weight(width, *[3] * len(shape), width, gain=0.3)
        self.gate = _weight(width, *[1] * len(shape), width, gain=0.5)
        self.position = nn.Parameter(torch.full((1, *shape, width), 1 / self._gain))
        if conditioned:
            self.shift, self.strength = _weight(width, width), _weight(width, width)

    def forward(self, x: Tensor, context: Tensor | None) -> Tensor:
        position = self._gain * self.position
        if context is not None:
            position = position + functional.linear(context, self.shift)
        # Gates that grew with the state without bound would let a stack of blocks explode.
        gate = functional.hardtanh(_convolve(x, self.gate) + position, *self._bounds)
        gated = x * functional.silu(gate)
        for axis in self._periodic:
            first, last = (gated.narrow(1 + axis, end, 1) for end in (0, -1))
            gated = torch.cat([last, gated, first], dim=1 + axis)
        change = _convolve(gated, self.stencil, padding=self._padding)
        if context is not None:  # A constant can then choose among derivatives, as a velocity does.
            return torch.addcmul(x, change, 1 + functional.linear(context, self.strength))
        return x + change


class UNet(nn.Module):
    """``depth`` blocks, a correction from a lattice half as fine, and ``depth`` more.

    The finest lattice, where a block costs most, goes without the first ones.
    """

    def __init__(
        self,
        lattice: Lattice,
        width: int,
        depth: int,
        conditioned: bool,
        details: Details,
        finest: bool = True,
    ) -> None:
        super().__init__()

        def blocks(wanted: bool) -> nn.ModuleList:
            count = depth if wanted else 0
            return nn.ModuleList(
                GatedBlock(lattice, width, conditioned, details) for _ in range(count)
            )

        shape = lattice.shape
        self.stride = [2 if size > details.coarsest else 1 for size in shape]
        coarse = tuple(size // step for size, step in zip(shape, self.stride, strict=True))
        coarser = replace(lattice, shape=coarse, spacing=lattice.spacing * self.stride)
        self.coarse = (
            None if coarse == shape else UNet(coarser, width, depth, conditioned, details, False)
        )
        self.before, self.after = blocks(bool(self.coarse) and not finest), blocks(True)
        if self.coarse:
            self.restriction = _weight(width, *self.stride, width)
            self.prolongation = _weight(
                width, *self.stride, width, gain=math.prod(self.stride) ** 0.5
            )

    def forward(self, x: Tensor, context: Tensor | None) -> Tensor:
        for block in self.before:
            x = block(x, context)
        if self.coarse:
            coarse = self.coarse(_convolve(x, self.restriction, stride=self.stride), context)
            x = x + _convolve(coarse, self.prolongation, transposed=True, stride=self.stride)
        for block in self.after:
            x = block(x, context)
        return x
