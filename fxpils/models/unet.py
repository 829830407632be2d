"""A U-Net of gated convolutions, on channels-last values in one to three dimensions."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

COARSEST = 5
"""An axis is halved until it has at most this many points."""
LARGEST_GATE = 4

_CONVOLUTIONS: dict[int, Any] = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
_TRANSPOSED: dict[int, Any] = {
    1: functional.conv_transpose1d,
    2: functional.conv_transpose2d,
    3: functional.conv_transpose3d,
}


def _weight(*shape: int, gain: float = 1.0) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * 0.6 * gain / math.sqrt(math.prod(shape[1:])))


def _convolve(x: Tensor, weight: Tensor, transposed: bool = False, **options: Any) -> Tensor:
    convolution = (_TRANSPOSED if transposed else _CONVOLUTIONS)[x.ndim - 2]
    return convolution(x.movedim(-1, 1), weight.movedim(-1, 1), **options).movedim(1, -1)


class GatedBlock(nn.Module):
    """A stencil whose strength depends on the state, the position and the sample's constants.

    That is the shape of a variable coefficient times a derivative, and with steady gates the
    block is linear, as many problems are in their sources.
    """

    def __init__(self, shape: tuple[int, ...], width: int, conditioned: bool) -> None:
        super().__init__()
        self.stencil = _weight(width, *[3] * len(shape), width)
        self.gate = _weight(width, width, gain=0.5)
        self.position = nn.Parameter(torch.ones(1, *shape, width))
        self.condition = _weight(width, width) if conditioned else None
        self.mix = _weight(width, width, gain=0.3)

    def forward(self, x: Tensor, context: Tensor | None) -> Tensor:
        gate = functional.linear(x, self.gate) + self.position
        if self.condition is not None and context is not None:
            gate = gate + functional.linear(context, self.condition)
        # Gates that grew with the state without bound would let a stack of blocks explode.
        gate = functional.silu(functional.hardtanh(gate, -20, LARGEST_GATE))
        return x + functional.linear(_convolve(x, self.stencil, padding=1) * gate, self.mix)


class UNet(nn.Module):
    """``depth`` blocks, a correction from a lattice half as fine, and ``depth`` more."""

    def __init__(self, shape: tuple[int, ...], width: int, depth: int, conditioned: bool) -> None:
        super().__init__()
        self.stride = [2 if size > COARSEST else 1 for size in shape]
        coarse = tuple(size // step for size, step in zip(shape, self.stride, strict=True))
        self.coarse = UNet(coarse, width, depth, conditioned) if coarse != shape else None
        self.before = nn.ModuleList(GatedBlock(shape, width, conditioned) for _ in range(depth))
        self.after = nn.ModuleList()
        if self.coarse:
            self.restriction = _weight(width, *self.stride, width)
            self.prolongation = _weight(
                width, *self.stride, width, gain=math.prod(self.stride) ** 0.5
            )
            self.after.extend(GatedBlock(shape, width, conditioned) for _ in range(depth))

    def forward(self, x: Tensor, context: Tensor | None) -> Tensor:
        for block in self.before:
            x = block(x, context)
        if self.coarse:
            coarse = self.coarse(_convolve(x, self.restriction, stride=self.stride), context)
            x = x + _convolve(coarse, self.prolongation, transposed=True, stride=self.stride)
        for block in self.after:
            x = block(x, context)
        return x
