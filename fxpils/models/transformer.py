"""GAOT's processor: a transformer on patches of a lattice."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fxpils.discrete.linear import Table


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
