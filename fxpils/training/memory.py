"""The memory that training will need, measured on one and two samples."""

from typing import Any

import torch
from torch import Tensor

from fxpils import memory
from fxpils.discrete.problem import BaseProblem, Stream
from fxpils.models.operator import Operator

# Gradients and temporaries about double what the backward pass keeps.
OVERHEAD = 2


def check_training_memory(problem: BaseProblem, operator: Operator, loss: Any, batch: int) -> None:
    one, two = (_kept_bytes(problem, operator, loss, count) for count in (1, 2))
    inputs = 8 * problem.signature.input_size
    each = OVERHEAD * (max(two - one, 0) + inputs + 8 * problem.signature.size)
    fitting = (memory.available_bytes() - OVERHEAD * one) // each + 1
    remedy = f"Use a batch of at most {fitting}, " if fitting > 0 else "Use "
    memory.require(
        OVERHEAD * one + each * (batch - 1),
        f"Training on batches of {batch}",
        remedy + "a smaller network or a coarser mesh.",
    )


def _kept_bytes(problem: BaseProblem, operator: Operator, loss: Any, count: int) -> int:
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    inputs = {
        n: x.float() for n, x in problem.discrete.sample(count, Stream.SURVEY.generator()).items()
    }
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss.per_sample(operator.unconstrained(inputs), inputs)
    return sum(kept.values())
