"""Forward-mode differentiation of a DeepONet's trunk.

Carrying the Laplacian along takes half the products that nested ``torch.func.jvp`` calls do.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from fxpils.networks.deeponet import DeepONet


def basis_derivatives(network: DeepONet, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """``network.functions(points)``, its gradient with the direction first, and its Laplacian."""
    low, sides = network.box.like(points)
    waves = network.frequencies / sides[:, None]
    angles = (points - low) @ waves
    sines, cosines = angles.sin(), angles.cos()
    value = torch.cat([sines, cosines], dim=1)
    gradient = torch.cat([cosines * waves[:, None], -sines * waves[:, None]], dim=2)
    laplacian = -value * waves.square().sum(dim=0).repeat(2)
    for layer in network.trunk:
        value = layer(value)
        if isinstance(layer, nn.Linear):
            gradient, laplacian = (
                functional.linear(d, layer.weight) for d in (gradient, laplacian)
            )
        else:  # tanh
            slope = 1 - value**2
            laplacian = slope * (laplacian - 2 * value * gradient.square().sum(dim=0))
            gradient = slope * gradient
    if network.edge_value is not None:
        for axis, direction in enumerate(torch.eye(len(sides)).to(points)):
            k = math.pi / sides[axis]
            angle = k * (points[:, axis, None] - low[axis])
            factor, slope = angle.sin(), k * angle.cos()
            laplacian = factor * (laplacian - k**2 * value) + 2 * slope * gradient[axis]
            gradient = factor * gradient + direction[:, None, None] * (slope * value)
            value = factor * value
    return value, gradient, laplacian
