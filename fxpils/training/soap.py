"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight matrix's gradient covariance."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

LARGEST_ROTATED_SIDE = 512


class Soap(torch.optim.Optimizer):
    """SOAP with the parameters of one shape stacked, which matters when a step takes 20 ms.

    Each stack is one parameter group, and its state is kept with the group's first parameter.
    Vectors, and the sides of a matrix that are too long, are not rotated, which is plain Adam.

    Args:
        parameters: What to optimise.
        lr: The learning rate.
        betas: The decay of the gradient's mean, and that of its squares and covariances.
        interval: The number of steps between updates of the eigenbases.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.97),
        interval: int = 20,
    ) -> None:
        stacks = defaultdict(list)
        for parameter in parameters:
            stacks[_real(parameter).shape].append(parameter)
        groups = [{"params": stack} for stack in stacks.values()]
        super().__init__(groups, {"lr": lr, "betas": betas, "interval": interval})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            self.step_group(group)

    @torch.no_grad()
    def step_group(self, group: dict[str, Any]) -> None:
        weights = [_real(p) for p in group["params"]]
        gradients = torch.stack(
            [_real(torch.zeros_like(p) if p.grad is None else p.grad) for p in group["params"]]
        )
        matrices = gradients.reshape(
            len(weights), weights[0].shape[0] if weights[0].ndim else 1, -1
        )
        direction = _direction(matrices, self.state[group["params"][0]], group)
        # A layer with many inputs sums many small changes, so each has to be smaller.
        rows, columns = matrices.shape[1:]
        rate = group["lr"] * (min(1, 3 / columns**0.5) if rows > 1 and columns > 1 else 1)
        torch._foreach_add_(weights, direction.view(gradients.shape).unbind(), alpha=-rate)


def _real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _direction(gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    first, second = group["betas"]
    if not state:
        state.update(step=0, mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
        for side, size in zip(("left", "right"), gradient.shape[1:], strict=True):
            if min(gradient.shape[1:]) > 1 and size <= LARGEST_ROTATED_SIDE:
                identity = torch.eye(size).to(gradient).repeat(len(gradient), 1, 1)
                state[side], state[f"{side} covariance"] = identity, torch.zeros_like(identity)
    state["step"] = step = state["step"] + 1

    rotated = _rotate(gradient, state)
    state["mean"].lerp_(rotated, 1 - first)
    state["square"].mul_(second).addcmul_(rotated, rotated, value=1 - second)
    correction = (1 - second**step) ** 0.5 / (1 - first**step)
    direction = _rotate(
        state["mean"] / state["square"].sqrt().add_(1e-12).div_(correction), state, back=True
    )

    for side, g in (("left", gradient), ("right", gradient.mT)):
        if side in state:
            state[f"{side} covariance"].baddbmm_(g, g.mT, beta=second, alpha=1 - second)
    if step % group["interval"] == 0 or step in (1, 4, 10, 20):
        _update_bases(state)
    return direction


def _rotate(x: Tensor, state: dict[str, Any], back: bool = False) -> Tensor:
    if "left" in state:
        x = torch.bmm(state["left"] if back else state["left"].mT, x)
    if "right" in state:
        x = torch.bmm(x, state["right"].mT if back else state["right"])
    return x


def _update_bases(state: dict[str, Any]) -> None:
    """One step of orthogonal iteration on each covariance; the moments follow the bases."""
    mean = _rotate(state["mean"], state, back=True)
    for side, axis in (("left", 1), ("right", 2)):
        if side in state:
            covariance = state[f"{side} covariance"]
            trace = covariance.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None]
            image = (covariance / (trace + 1e-30)) @ state[side] + 1e-9 * state[side]
            order = (state[side] * image).sum(dim=1).argsort(dim=1, descending=True)
            state[side] = torch.linalg.qr(
                image.take_along_dim(order[:, None], dim=2)
            ).Q.contiguous()
            state["square"] = state["square"].take_along_dim(order.unsqueeze(3 - axis), dim=axis)
    state["mean"] = _rotate(mean, state)
