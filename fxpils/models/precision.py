"""A network's predictions in float64, whatever its weights are stored in."""

from typing import Any

import torch
from torch import Tensor, nn

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


def widened(module: nn.Module) -> nn.Module:
    """A shallow copy with float64 weights, through which gradients reach the originals.

    ``torch.func.functional_call`` would swap them in the module itself, under other threads.
    """
    twin = object.__new__(type(module))
    state = vars(twin)
    state.update(_widened_values(vars(module)))
    state["_parameters"] = _widened_values(module._parameters)
    state["_buffers"] = _widened_values(module._buffers)
    state["_modules"] = {
        name: None if child is None else widened(child) for name, child in module._modules.items()
    }
    return twin


def _widened_values(values: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value.to(_WIDER.get(value.dtype, value.dtype)) if isinstance(value, Tensor) else value
        for name, value in values.items()
    }
