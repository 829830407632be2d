"""The part of the default network that combines a problem's response modes."""

import numpy as np
import torch
from torch import Tensor, nn

from fxpils.core.maps import SparseMap, Table
from fxpils.core.spaces import Part
from fxpils.inputs.scales import Scale
from fxpils.inputs.survey import Modes
from fxpils.networks.network import sharing
from fxpils.networks.unet import Details

# The weight of all that varies along the lattice, in units of what the modes miss.
DETAIL = 2.0


class Digest(nn.Module):
    """A few numbers that describe a sample, and a small network on them.

    They are its constants and the principal components of its fields' averages.

    Attributes:
        load: Where the solution vanishes with one constant, that constant as an affine function of
            all the standardized ones, in units of its usual size. Elsewhere the function is one.
    """

    axes: Tensor
    centre: Tensor
    load: Tensor

    def __init__(self, averages: int, constants: int, details: Details) -> None:
        super().__init__()
        self._linear_within, width = details.linear_within, details.digest_width
        self.axes = nn.Buffer(torch.zeros(averages, details.components if averages else 0))
        self.centre, self.load = (
            nn.Buffer(torch.zeros(averages)),
            nn.Buffer(torch.eye(1, 1 + constants)[0]),
        )
        self.skip = nn.Linear(self.axes.shape[1] + constants + 1, width)
        layers = [nn.Linear(size, width) for size in (self.skip.in_features, width, width)]
        self.layers = nn.Sequential(*(m for layer in layers for m in (layer, nn.SiLU())))

    def fit(self, averages: Tensor) -> None:
        """Take the principal axes of some samples' averages."""
        self.centre.copy_(averages.mean(dim=0))
        _, strengths, axes = torch.linalg.svd(averages - averages.mean(0), full_matrices=False)
        count = min(self.axes.shape[1], int((strengths > 1e-3 * strengths[0]).sum()))
        # An axis has no sign of its own, and would differ between machines.
        signs = (axes[:count] @ torch.arange(axes.shape[1]).to(axes).cos()).sign()
        lengths = (len(averages) / strengths[:count] / strengths[0]).sqrt()
        self.axes[:, :count] = axes[:count].T * signs * lengths

    def forward(self, averages: Tensor | None, constants: Tensor | None) -> tuple[Tensor, Tensor]:
        """The features, ``(batch, width)``, and each sample's load."""
        numbers = [] if averages is None else [(averages - self.centre) @ self.axes]
        numbers += [] if constants is None else [constants]
        joined = torch.cat(numbers, dim=1)
        load = self.load[0] + joined[:, self.axes.shape[1] :] @ self.load[1:]
        # Through the logarithm, an amplitude can be any other power of the load as well.
        logarithm = (load.square() + self._linear_within**2).log() / 8
        joined = torch.cat([joined, logarithm[:, None].to(joined)], dim=1)
        return self.skip(joined) + self.layers(joined), load


class Combination(nn.Module):
    """One part, as each sample's amplitude times a sum of modes and a small remainder.

    The soft motions of a slender body and its stress concentrations are then exact, which no
    lattice makes them. The coefficients of the leading modes also vary along the lattice.

    Attributes:
        shapes: ``(nodes, components, modes)``. Unlike all other weights, they belong to the mesh.
    """

    shapes: Tensor
    rest: Tensor
    gains: Tensor
    widens_itself = ("shapes",)  # Only at the nodes that are asked for.

    def __init__(self, part: Part, modes: int, features: int, width: int, varying: int) -> None:
        super().__init__()
        self._nodes: Table | None = None
        self.shapes = nn.Buffer(torch.zeros(*part.dofs.shape, modes))
        self.rest, self.gains = nn.Buffer(torch.zeros(part.components, 1)), nn.Buffer(torch.ones(3))
        self.whole = nn.Linear(features, 1 + modes)
        self.varying = nn.Linear(width, min(varying, modes)) if width else None
        with torch.no_grad():
            for layer in filter(None, (self.whole, self.varying)):
                layer.weight *= 0.3
                layer.bias.zero_()

    def fit(self, modes: Modes, scale: Scale) -> None:
        shapes = torch.from_numpy(modes.shapes[: self.shapes.shape[2]])
        self.shapes.flatten(0, 1)[:, : len(shapes)] = shapes.T
        self.whole.bias.data[1 : 1 + len(shapes)] = torch.from_numpy(modes.mean[: len(shapes)])
        self.rest[:, 0] = torch.from_numpy((scale.rest - scale.offset) / scale.scale)
        size, detail = modes.size / scale.scale[0], min(1.0, DETAIL * modes.missed)
        self.gains[:] = torch.tensor([size, modes.reach + 2, detail] if len(shapes) else [1, 2, 1])

    def realign(self, modes: Modes) -> None:
        """Take other modes, turned so that the weights mean as nearly the same as they can."""
        old = self.shapes.flatten(0, 1)
        new = torch.from_numpy(modes.shapes[: old.shape[1]].T).to(old.device)
        if new.shape[1]:
            left, _, right = torch.linalg.svd(new.T @ old.double(), full_matrices=False)
            old.copy_(new @ left @ right)

    def at(self, nodes: np.ndarray) -> Combination:
        return sharing(self, _nodes=Table(nodes) if len(nodes) < len(self.shapes) else None)

    def forward(
        self,
        features: Tensor,
        load: Tensor,
        lattice: tuple[Tensor, SparseMap, Tensor] | None = None,
    ) -> Tensor:
        """``(nodes × components, batch)``, given the channels, their splines and a remainder."""
        (size, reach, detail), numbers = self.gains, self.whole(features).T
        shapes = self.shapes[self._nodes.like(size)] if self._nodes else self.shapes
        shapes = shapes.to(size.dtype)
        values = shapes @ numbers[1:].to(shapes)
        if lattice is not None and self.varying is not None:
            channels, spline, remainder = lattice
            fields = self.varying(channels).mT
            local = spline(fields.flatten(1).T).T.reshape(len(values), *fields.shape[1:])
            varying = torch.bmm(shapes[..., : fields.shape[1]], local)
            values = torch.addcmul(values, detail, varying + remainder.view_as(values))
        # An amplitude without bounds could fall to zero early on, and never recover.
        amplitude = size * load * torch.exp(reach * torch.tanh(numbers[0] / (2 * reach)))
        return torch.addcmul(self.rest, values, amplitude).flatten(0, 1)
