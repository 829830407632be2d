"""Keeps float32 whole on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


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
