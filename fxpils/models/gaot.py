"""The geometry-aware operator transformer (Wen et al., arXiv:2505.18781), for any mesh."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from torch import nn

from fxpils.discrete.fields import Fields, Part, nodes_of
from fxpils.discrete.lattice import Lattice
from fxpils.errors import InputError
from fxpils.models.coding import in_unit_box
from fxpils.models.neighbours import NeighbourSum
from fxpils.models.network import Network, signature_of
from fxpils.models.nodal import NodalInputs, check_sizes, finest_part, mlp
from fxpils.models.transformer import PatchTransformer

SIDES = {2: 16, 3: 8}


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
        problem: Any,
        side: int | None = None,
        channels: int = 16,
        width: int = 48,
        depth: int = 3,
        heads: int = 4,
        radii: Sequence[float] = (2.1,),
        taper: bool = True,
        patch: int = 2,
    ) -> None:
        signature = signature_of(problem)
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
