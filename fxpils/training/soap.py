"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight matrix's gradient covariance."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

LARGEST_ROTATED_SIDE = 512
LARGEST_STACK = 50_000  # Numbers. Several stacks can be shared among ranks.
RATE_FAN_IN = 9


class Soap:
    """SOAP with the matrices of one shape stacked, which matters when a step takes 20 ms.

    A parameter is a matrix of its first axis against the others. Each stack is one parameter
    group, whose state is kept with its first parameter. All that has one row or column is one
    group too, and gets plain Adam; nor is a very long side of a matrix rotated.

    It has the methods of a torch optimiser that training uses, but not their base class, whose
    first call spends over a second importing the compiler.

    Args:
        parameters: What to optimise.
        lr: The learning rate. A layer with many inputs sums many small changes, so beyond
            ``RATE_FAN_IN`` its rate falls with the root of their number.
        betas: The decay of the gradient's mean, and that of its squares and covariances.
        interval: The number of steps between updates of the eigenbases.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float,
        betas: tuple[float, float] = (0.85, 0.95),
        interval: int = 20,
    ) -> None:
        stacks = defaultdict(list)
        for parameter in parameters:
            rows = len(parameter) if parameter.ndim else 1
            columns = real(parameter).numel() // max(rows, 1)
            stacks[(rows, columns) if min(rows, columns) > 1 else None].append(parameter)
        self.param_groups: list[dict[str, Any]] = []
        self._parameters: list[Tensor] = []
        self._state: dict[int, dict[str, Any]] = {}
        for sides, stack in stacks.items():
            count = max(1, LARGEST_STACK // math.prod(sides)) if sides else len(stack)
            for start in range(0, len(stack), count):
                members = stack[start : start + count]
                group = {"params": members, "sides": sides, "first": len(self._parameters)}
                self.param_groups.append(group | {"lr": lr, "betas": betas, "interval": interval})
                self._parameters += members

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {"state": self._state}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._state = {
            first: {
                key: value.to(real(self._parameters[first])) if torch.is_tensor(value) else value
                for key, value in state.items()
            }
            for first, state in saved["state"].items()
        }

    def step(self) -> None:
        for group in self.param_groups:
            self.step_group(group)

    @torch.no_grad()
    def step_group(self, group: dict[str, Any]) -> None:
        parameters, sides = group["params"], group["sides"]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        flat = torch.cat([real(gradient).reshape(-1) for gradient in gradients])
        matrices = flat.view(-1, *sides) if sides else flat.view(1, 1, -1)
        direction = _direction(matrices, self._state.setdefault(group["first"], {}), group).view(-1)
        weights = [real(parameter) for parameter in parameters]
        pieces = direction.split([weight.numel() for weight in weights])
        steps = [piece.view(weight.shape) for piece, weight in zip(pieces, weights, strict=True)]
        rate = group["lr"] * (min(1, RATE_FAN_IN / sides[1]) ** 0.5 if sides else 1)
        torch._foreach_add_(weights, steps, alpha=-rate)

    @staticmethod
    def cost(group: dict[str, Any]) -> float:
        """A group's work in multiplications, with an allowance for the calls into torch."""
        rotated = sum(side for side in group["sides"] or () if side <= LARGEST_ROTATED_SIDE)
        return 1e6 + sum(parameter.numel() for parameter in group["params"]) * (10 + rotated)


def real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _direction(gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    first, second = group["betas"]
    if not state:
        state.update(step=0, mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
        for side, size in zip(("left", "right"), group["sides"] or (), strict=False):
            if size <= LARGEST_ROTATED_SIDE:
                identity = torch.eye(size).to(gradient).repeat(len(gradient), 1, 1)
                state[side], state[f"{side} covariance"] = identity, torch.zeros_like(identity)
    state["step"] = step = state["step"] + 1

    rotated = _rotate(gradient, state)
    state["mean"].lerp_(rotated, 1 - first)
    state["square"].mul_(second).addcmul_(rotated, rotated, value=1 - second)
    # The floor is relative, so that directions with only rounding in them take no full step.
    floor = 1e-8 * state["square"].mean(dim=(1, 2), keepdim=True) + 1e-30
    correction = (1 - second**step) ** 0.5 / (1 - first**step)
    scaled = (state["square"] + floor).rsqrt_().mul_(state["mean"]).mul_(correction)
    direction = _rotate(scaled, state, back=True)

    for side, g in (("left", gradient), ("right", gradient.mT)):
        if side in state:
            state[f"{side} covariance"].baddbmm_(g, g.mT, beta=second, alpha=1 - second)
    if step % group["interval"] == 0 or step in (1, 4, 10):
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
            image = (covariance / (trace + 1e-30)) @ state[side] + 1e-6 * state[side]
            order = (state[side] * image).sum(dim=1).argsort(dim=1, descending=True)
            ranked = image.gather(2, order[:, None].expand_as(image))
            # Row-major, as a checkpoint restores it, so that a resumed run rounds alike.
            state[side] = torch.linalg.qr(ranked).Q.contiguous()
            square = state["square"]
            state["square"] = square.gather(axis, order.unsqueeze(3 - axis).expand_as(square))
    state["mean"] = _rotate(mean, state)
