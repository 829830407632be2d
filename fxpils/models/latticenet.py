"""The default network, for any mesh."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from fxpils.discrete.fields import Fields
from fxpils.discrete.signature import Signature
from fxpils.errors import InputError
from fxpils.models.coding import Decoder, Encoder, covering, extents
from fxpils.models.network import Network, signature_of
from fxpils.models.nodal import check_sizes
from fxpils.models.unet import Details, UNet

LATTICE_POINTS = {1: 64, 2: 576, 3: 640}
_SIDES = np.array(sorted(m << k for m in (3, 4, 5) for k in range(10))[1:])


class LatticeNet(Network):
    """Inputs are averaged onto a lattice, a U-Net works there, and splines lead back to the mesh.

    Args:
        problem: The problem.
        shape: The lattice's points along each axis, each 3, 4 or 5 times a power of two. By
            default they follow the proportions of the mesh's bounding box.
        width: The number of channels.
        depth: The number of blocks in a row.
        rank: The number of products that make up an unknown at a node.
        details: The fields of ``Details``, as a file gives them.
    """

    name = "lattice"
    rate = 2e-2

    def __init__(
        self,
        problem: Any,
        shape: Sequence[int] | None = None,
        width: int = 32,
        depth: int = 2,
        rank: int = 8,
        details: Mapping[str, Any] | None = None,
    ) -> None:
        signature = signature_of(problem)
        shape = tuple(
            int(size) for size in (_proportional_shape(signature) if shape is None else shape)
        )
        if len(shape) != signature.mesh.points.shape[1] or not np.isin(shape, _SIDES).all():
            raise InputError(
                f"The lattice's shape is {shape}. Give one size for each axis of the mesh, from "
                f"{', '.join(map(str, _SIDES[:12]))}, ..."
            )
        check_sizes(width=width, depth=depth, rank=rank)
        fixed = Details(**(details or {}))
        super().__init__(
            signature, shape=shape, width=width, depth=depth, rank=rank, details=fixed._asdict()
        )
        lattice = covering(signature.mesh, shape)
        self.encoder = Encoder(signature, lattice, width)
        self.context = None
        if count := self.encoder.constants:
            layers = (nn.Linear(count, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
            self.context = nn.Sequential(*layers)
        self.unet = UNet(shape, width, depth, self.context is not None, fixed)
        self.decoders = nn.ModuleList(
            Decoder(signature, part, lattice, width, rank, fixed.harmonics)
            for part in signature.stacked_parts()
        )

    def forward(self, inputs: Fields) -> Fields:
        stacked = self.stacked_inputs(inputs)
        channels, constants = self.encoder(stacked)
        channels = self.unet(channels, self.context(constants) if self.context else None)
        channels = channels.flatten(1, -2).transpose(0, 1).contiguous()
        return self.unknowns([decoder(channels, stacked) for decoder in self.decoders])


def _proportional_shape(signature: Signature) -> np.ndarray:
    """``LATTICE_POINTS``, or fewer on a coarse mesh, as evenly spaced as a thin axis allows."""
    sides = extents(signature.mesh)
    nodes = max(len(part.dofs) for part in signature.stacked_parts())
    sizes, remaining = np.zeros(len(sides), int), min(LATTICE_POINTS[len(sides)], nodes / 2)
    for done, axis in enumerate(order := np.argsort(sides)):
        spacing = (sides[order[done:]].prod() / remaining) ** (1 / (len(sides) - done))
        sizes[axis] = _SIDES[np.abs(np.log(_SIDES * spacing / sides[axis])).argmin()]
        remaining /= sizes[axis]
    return sizes
