"""One optimiser step for all ranks."""

import copy
from typing import Any

import torch
from torch import Tensor

from fxpils.ranks import Ranks
from fxpils.training.soap import real

State = dict[int, dict[str, Any]]
"""An optimiser's state, by the position of the parameter."""


class SharedOptimizer:
    """Sums the gradients over ranks, each of which updates its own groups and sends the weights.

    An optimiser without ``step_group`` is cheap, and every rank repeats it.
    """

    def __init__(self, optimizer: Any, ranks: Ranks) -> None:
        self.optimizer, self._ranks = optimizer, ranks
        self._divided = ranks.size > 1 and hasattr(optimizer, "step_group")
        groups = optimizer.param_groups
        self._parameters = [p for group in groups for p in group["params"]]
        shares = [list(range(len(groups)))] * ranks.size
        if self._divided:
            shares = _divide([optimizer.cost(group) for group in groups], ranks.size)
        self._groups = [groups[i] for i in shares[ranks.rank]]
        self._owned = [[p for i in share for p in groups[i]["params"]] for share in shares]

    def sum_gradients(self) -> bool:
        """Whether the sum is finite."""
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in self._parameters]
        flat = _flatten(gradients)
        if self._ranks.comm:
            mine = flat.cpu()
            flat = torch.empty_like(mine)
            self._ranks.comm.Allreduce(mine.numpy(), flat.numpy())
            _unflatten(flat, gradients)
        return bool(flat.dot(flat).isfinite())

    @torch.no_grad()
    def step(self) -> None:
        if not self._divided:
            self.optimizer.step()
            return
        for group in self._groups:
            self.optimizer.step_group(group)
        weights = [parameter for share in self._owned for parameter in share]
        counts = [sum(real(p).numel() for p in share) for share in self._owned]
        flat = _flatten(weights).cpu()
        mine = flat.split(counts)[self._ranks.rank].clone()
        self._ranks.comm.Allgatherv(mine.numpy(), (flat.numpy(), counts))
        _unflatten(flat, weights)

    def state(self) -> State:
        """A copy of this rank's part of the state."""
        return copy.deepcopy(self.optimizer.state_dict()["state"])

    def load(self, state: State) -> None:
        """Take this rank's part of a state, which any number of ranks may have made."""
        owned = {id(parameter) for parameter in self._owned[self._ranks.rank]}
        mine = {i: part for i, part in state.items() if id(self._parameters[i]) in owned}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": copy.deepcopy(mine)})

    def merged(self, state: State) -> State:
        """On rank 0, the whole state from each rank's part."""
        parts = self._ranks.gather(on_cpu(state)) if self._divided else [state]
        return {index: entry for part in parts for index, entry in part.items()}


def on_cpu(tree: Any) -> Any:
    """Nested dictionaries with their tensors on the host, so that they can be sent."""
    if isinstance(tree, dict):
        return {key: on_cpu(value) for key, value in tree.items()}
    return tree.cpu() if isinstance(tree, Tensor) else tree


def _divide(costs: list[float], count: int) -> list[list[int]]:
    """The costliest group goes first, each to the rank with the least work so far."""
    shares: list[list[int]] = [[] for _ in range(count)]
    for index in sorted(range(len(costs)), key=lambda i: -costs[i]):
        min(shares, key=lambda share: sum(costs[i] for i in share)).append(index)
    return shares


def _flatten(tensors: list[Tensor]) -> Tensor:
    flat = torch.cat([real(tensor).reshape(-1) for tensor in tensors])
    return flat.to(torch.promote_types(flat.dtype, torch.float32))


def _unflatten(flat: Tensor, tensors: list[Tensor]) -> None:
    targets = [real(tensor) for tensor in tensors]
    pieces = flat.to(targets[0].device).split([target.numel() for target in targets])
    for target, piece in zip(targets, pieces, strict=True):
        target.copy_(piece.view(target.shape))
