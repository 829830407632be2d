"""The operator that a run starts from."""

import dataclasses
import warnings
from typing import Any

from torch import nn

from fxpils.discrete.problem import BaseProblem
from fxpils.discrete.proportion import Proportion, find_proportion
from fxpils.discrete.scales import Scale
from fxpils.errors import InputError
from fxpils.models.network import DEFAULT, Network, network_class
from fxpils.models.operator import Operator


def operator_to_train(
    problem: BaseProblem,
    model: nn.Module | str | None,
    loss: Any = None,
    earlier: dict[str, Any] | None = None,
) -> Operator:
    """A new operator around a network, or a copy of one that is to be trained further.

    Whatever the network has chosen by itself gives way to the keywords of an ``earlier`` one.
    """
    if isinstance(model, Operator):
        operator = model.moved(problem)
        if isinstance(operator.model, Network) and not operator.model.follow(problem):
            warnings.warn(
                "The operator's response modes cannot represent this problem's solutions, so "
                "training starts from a new network.",
                stacklevel=2,
            )
            return operator_to_train(problem, operator.model.name, loss, earlier)
        scales = {n: _with_range(s, problem.scales[n]) for n, s in operator.scales.items()}
        operator.restore({"scales": scales, "proportion": _kept(model.proportion, problem)})
        return operator
    if model is None or isinstance(model, str):
        model = network_class(model or DEFAULT)(problem)
    if not isinstance(model, nn.Module):
        raise InputError(f"The model is a {type(model).__name__}; pass a name or a torch module.")
    if isinstance(model, Network) and model.signature is not problem.signature:
        raise InputError("The network was built for another problem. Build one for this problem.")
    if isinstance(model, Network) and earlier:
        model.adopt(earlier)
    # A loss that evaluates the network itself would not see the loads rescaled.
    is_bare = isinstance(loss, nn.Module) and model in loss.modules()
    proportion = None if is_bare else find_proportion(problem)
    return Operator(model, problem.signature, problem.scales, proportion=proportion)


def _kept(old: Proportion | None, problem: BaseProblem) -> Proportion | None:
    """The weights are tied to the old loads' size, which holds if they are this problem's too."""
    if old is None or (new := find_proportion(problem)) is None or new.loads != old.loads:
        return None
    return dataclasses.replace(old, odd=old.odd and new.odd)


def _with_range(old: Scale, new: Scale) -> Scale:
    """The weights are tied to the old offset and scale, but the range is that of the new inputs."""
    if old.logarithmic and new.low.min() <= 0:
        raise InputError(
            "The operator reads the logarithm of an input that is no longer positive. Keep it "
            "positive, or train a new operator."
        )
    return dataclasses.replace(old, low=new.low, high=new.high)
