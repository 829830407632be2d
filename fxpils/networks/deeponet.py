"""The deep operator network (Lu et al., 2021)."""

import math

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn

from fxpils.core.lattice import covering, extents, moments
from fxpils.core.maps import SparseMap, Table
from fxpils.core.spaces import Fields, nodes_of
from fxpils.errors import InputError
from fxpils.networks.coding import input_channels
from fxpils.networks.network import Fielded, Network, check_sizes, signature_of
from fxpils.networks.nodal import mlp

SENSORS = {1: 64, 2: 20, 3: 8}


class DeepONet(Network):
    """A branch turns the inputs into coefficients of functions that a trunk computes.

    Args:
        problem: The problem.
        sensors: The number of sensors along each axis of a lattice. Each reads a local average.
        width: The width of both MLPs.
        depth: Their number of hidden layers.
        basis: The number of functions.
        features: The number of random Fourier features that the trunk starts from.
        frequency: The standard deviation of their frequencies, in periods across the domain.
        edge_value: If given, the standardized value that every output takes on the bounding
            box, by a factor sin(πx) sin(πy).

    Attributes:
        box: The lowest corner and the sides of the mesh's bounding box.
    """

    name = "deeponet"

    def __init__(
        self,
        problem: Fielded,
        sensors: int | None = None,
        width: int = 64,
        depth: int = 2,
        basis: int = 64,
        features: int = 32,
        frequency: float = 1.0,
        edge_value: float | None = None,
    ) -> None:
        signature = signature_of(problem).view
        mesh, dimension = signature.mesh, signature.mesh.points.shape[1]
        sensors = SENSORS[dimension] if sensors is None else sensors
        sizes = {"width": width, "depth": depth, "basis": basis, "features": features}
        check_sizes(sensors=sensors, **sizes)
        if sensors < 3:
            raise InputError(f"An axis has {sensors} sensors; give it at least 3.")
        super().__init__(
            signature, sensors=sensors, **sizes, frequency=frequency, edge_value=edge_value
        )
        lattice, readings = covering(mesh, (sensors,) * dimension), []
        for part, components in input_channels(signature):
            averages = moments(mesh, part.nodes, lattice) if part.nodes else None
            readings += [c if averages is None else averages @ c for c in components]
        self._sensors = SparseMap(sp.vstack(readings))
        self.box = Table(np.stack([mesh.points.min(axis=0), extents(mesh)]))
        parts = signature.stacked_parts()
        self._points = [Table(nodes_of(part).points) for part in parts]
        self._components = [part.components for part in parts]
        self.edge_value, hidden = edge_value, [width] * depth
        self.frequencies = nn.Buffer(2 * math.pi * frequency * torch.randn(dimension, features))
        self.branch = mlp([self._sensors.matrix.shape[0], *hidden, sum(self._components) * basis])
        self.trunk = mlp([2 * features, *hidden, basis], nn.Tanh)

    def coefficients(self, inputs: Fields) -> list[Tensor]:
        """For each unknown part, ``(batch, components, basis)``."""
        outputs = self.branch(self._sensors(self.stacked_inputs(inputs)))
        return list(outputs.unflatten(1, (sum(self._components), -1)).split(self._components, 1))

    def functions(self, points: Tensor) -> Tensor:
        """The basis at any points, ``(points, basis)``. An output is ``offset`` plus their sum."""
        low, sides = self.box.like(points)
        unit = (points - low) / sides
        angles = unit @ self.frequencies
        values = self.trunk(torch.cat([angles.sin(), angles.cos()], dim=1))
        if self.edge_value is not None:
            values = values * math.prod((math.pi * unit).sin().split(1, dim=1))
        return values

    @property
    def offset(self) -> float:
        return self.edge_value or 0.0

    def forward(self, inputs: Fields) -> Fields:
        values = [
            torch.einsum("nk,bck->ncb", self.functions(points.like(weights)), weights)
            for points, weights in zip(self._points, self.coefficients(inputs), strict=True)
        ]
        return self.unknowns([part.flatten(0, 1) + self.offset for part in values])
