"""PI-DeepONet's loss (Wang et al., 2021): the strong residual with exact derivatives."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxpils.base import BaseProblem
from fxpils.baselines.derivatives import basis_derivatives
from fxpils.baselines.equation import Equation, Jet, input_dofs
from fxpils.core.maps import Table
from fxpils.core.spaces import Fields, nodes_of
from fxpils.inputs.scales import Scaling
from fxpils.networks.deeponet import DeepONet


class CollocationLoss(nn.Module):
    """The mean square of the strong residual at interior nodes, plus the boundary penalty.

    The residual is in units of the first input's scale, and the boundary values in those of
    their unknown.

    Args:
        problem: The problem.
        network: The network in training, which this loss differentiates itself.
        equation: The strong form.
        points: The number of nodes to draw at each step, in place of all.
    """

    def __init__(
        self, problem: BaseProblem, network: DeepONet, equation: Equation, points: int | None = None
    ) -> None:
        super().__init__()
        self.network, self._equation, self._count = network, equation, points
        where = f"{points:,} random" if points else "all interior"
        self.description = f"none (PI-DeepONet: the strong form at {where} nodes)"
        signature, self._scales = problem.signature, problem.scales
        self._signature, self._name = signature, next(iter(signature.unknowns))
        first = signature.stacked_parts()[0]
        wall = ~signature.constraints[self._name].free[first.dofs[:, 0]]
        self._interior = Table(nodes_of(first).points[~wall])
        self._wall_dofs = Table(first.dofs[wall])
        self._inputs = input_dofs(signature, np.flatnonzero(~wall))
        self._scalings = {
            n: Scaling(layout, self._scales) for n, layout in signature.inputs.items()
        }

    def per_sample(self, solution: Fields, inputs: Fields) -> Tensor:
        like = self.network.frequencies
        points = self._interior.like(like)
        chosen: Any = slice(None)
        if self._count and torch.is_grad_enabled():  # A measurement takes every node.
            chosen = torch.randperm(len(points), device=like.device)[: self._count]
        given = {n: inputs[n][:, d.like(like)[chosen]].to(like) for n, d in self._inputs.items()}
        unit = float(np.square(self._scales[next(iter(given))].scale).sum())
        losses = self._equation.mean_square(**self.jets(inputs, points[chosen]), **given) / unit

        values = solution[self._name]
        if penalty := self._equation.boundary_penalty:
            missed = values - self._signature.impose(solution, inputs)[self._name]
            squares = missed[:, self._wall_dofs.like(values)].square().mean(dim=(1, 2))
            losses = losses + penalty * squares / float(self._scales[self._name].scale[0]) ** 2
        return losses.to(values)

    def jets(self, inputs: Fields, points: Tensor) -> dict[str, Jet]:
        """Each unknown and its derivatives at any points, in physical units."""
        values, gradients, seminorms = basis_derivatives(self.network, points)
        standardized = {n: s.standardize(inputs[n]).to(points) for n, s in self._scalings.items()}
        coefficients, jets = self.network.coefficients(standardized), {}
        for name, weights in zip(self._signature.unknowns, coefficients, strict=True):
            scale = self._scales[name]
            weights = weights * points.new_tensor(scale.scale)[:, None]
            offset = points.new_tensor(scale.offset + scale.scale * self.network.offset)
            jets[name] = Jet(
                torch.einsum("bck,nk->bnc", weights, values) + offset,
                torch.einsum("bck,dnk->bncd", weights, gradients),
                torch.einsum("bck,nk->bnc", weights, seminorms),
            )
        return jets
