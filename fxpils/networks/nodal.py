"""Pieces of the networks that work on values at points."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn

from fxpils.core.cells import Nodes, interpolation
from fxpils.core.signature import Signature
from fxpils.core.spaces import Part
from fxpils.networks.coding import input_channels, interleaved


def mlp(sizes: Sequence[int], activation: Callable[[], nn.Module] = nn.GELU) -> nn.Sequential:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


class Pointwise(nn.Linear):
    """A linear layer for values at many points, which a CPU computes as a convolution.

    On AMD's processors, oneDNN's convolutions are twice as fast as MKL's matrix products.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or x.dtype == torch.float64 or torch.compiler.is_compiling():
            return super().forward(x)
        # Each row of points is an image, because torch hands only large batches to oneDNN.
        images = x.reshape(-1, x.shape[-2], 1, x.shape[-1]).permute(0, 3, 1, 2)
        y = nn.functional.conv2d(images, self.weight[:, :, None, None], self.bias)
        return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def finest_part(signature: Signature) -> Part:
    """The unknown part with the most nodes."""
    return max(signature.stacked_parts(), key=lambda part: len(part.dofs))


class NodalInputs:
    """Every input's components at some of the nodes; a constant is the same at each.

    Attributes:
        channels: The number of values at a node.
    """

    def __init__(self, signature: Signature, nodes: Nodes, chosen: np.ndarray) -> None:
        maps = []
        for part, components in input_channels(signature):
            if part.nodes:
                values = interpolation(signature.mesh, part.nodes, nodes)[chosen.ravel()]
            else:
                values = sp.csr_array(np.ones((chosen.size, 1)))
            maps += [values @ component for component in components]
        self.channels, self._shape = len(maps), chosen.shape
        self._map = interleaved(maps, chosen.size)

    def __call__(self, stacked: Tensor) -> Tensor:
        """From the stacked inputs to ``(batch, *chosen.shape, channels)``."""
        assert self._map is not None
        return self._map(stacked).contiguous().view(-1, *self._shape, self.channels)
