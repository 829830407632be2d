"""Finds input samples that have no solution, before any training."""

from collections.abc import Callable

import numpy as np
import torch

from fxpils.discrete import batches
from fxpils.discrete.fields import Fields
from fxpils.discrete.signature import Signature
from fxpils.errors import InputError
from fxpils.preconditioners.system import System


def screen_samples(
    inputs: Fields, signature: Signature, linearize: Callable[[Fields], System]
) -> None:
    """Refuse inputs whose extremes turn a definite operator indefinite, or the form non-finite."""
    batches.check_finite(inputs)
    median = batches.median(inputs)
    typical = linearize(median)
    if not np.isfinite(typical.jacobian.data).all():
        return  # The solves that follow report it.
    diagonal = typical.jacobian.diagonal()
    signs = np.zeros(len(diagonal))
    for part in typical.parts:
        own = diagonal[part.dofs][typical.free[part.dofs]]
        if (own > 0).all() or (own < 0).all():
            signs[part.dofs] = np.sign(own.sum())
    for name, values in inputs.items():
        read = values[:, signature.support[name]]
        for extreme in (read.min(), read.max()):
            sample = values[(read == extreme).any(dim=1)][:1]
            system = linearize(median | {name: sample})
            if not np.isfinite(system.jacobian.data).all():
                raise _no_solution(name, extreme, "makes the form NaN or infinite")
            # The extreme may sit at one node, too little to show in a matrix entry, so try it
            # everywhere. Convection changes signs harmlessly, but it is not symmetric.
            system = linearize(median | {name: _spread(sample, extreme, signature, name)})
            flipped = system.jacobian.diagonal() * signs < 0
            if flipped.any() and system.row_factors is not None:
                raise _no_solution(name, extreme, "reverses the sign of the operator")


def _spread(
    sample: torch.Tensor, extreme: torch.Tensor, signature: Signature, name: str
) -> torch.Tensor:
    """``sample`` with ``extreme`` all over the component that has it."""
    spread = sample.clone()
    for part in signature.inputs[name].parts:
        for dofs in part.dofs.T:
            if (sample[0, dofs] == extreme).any():
                spread[0, dofs] = extreme
    return spread


def _no_solution(name: str, value: torch.Tensor, effect: str) -> InputError:
    return InputError(
        f"The input '{name}' reaches {value:.4g}, which {effect}, so some samples have no "
        "solution. Keep it in range, with fx.LogNormalField or fx.BoundedField for a coefficient "
        "that must be positive."
    )
