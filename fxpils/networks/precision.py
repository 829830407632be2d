"""The precision that a network computes in."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


def widened(module: nn.Module) -> nn.Module:
    """A shallow copy with float64 weights, through which gradients reach the originals.

    ``torch.func.functional_call`` would swap them in the module itself, under other threads.
    The buffers that a module names in ``widens_itself`` are left to it.
    """
    twin = object.__new__(type(module))
    state = vars(twin)
    state.update(_widened_values(vars(module)))
    state["_parameters"] = _widened_values(module._parameters)
    state["_buffers"] = _widened_values(module._buffers, getattr(type(module), "widens_itself", ()))
    state["_modules"] = {
        name: None if child is None else widened(child) for name, child in module._modules.items()
    }
    return twin


def _widened_values(values: dict[str, Any], left: tuple[str, ...] = ()) -> dict[str, Any]:
    return values | {
        name: value.to(_WIDER.get(value.dtype, value.dtype))
        for name, value in values.items()
        if isinstance(value, Tensor) and name not in left
    }


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """Forbid TF32, cuDNN's default for convolutions, which keeps 10 of a number's 23 bits."""
    lossy: list[Any] = []
    if device.type == "cuda" and not torch.compiler.is_compiling():
        backends: Any = torch.backends
        operations = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
        lossy = [operation for operation in operations if operation.fp32_precision == "tf32"]
    for operation in lossy:
        operation.fp32_precision = "ieee"
    try:
        yield
    finally:
        for operation in lossy:
            operation.fp32_precision = "tf32"
