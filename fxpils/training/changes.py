"""The errors of roll-outs against time, relative to how far each result moves from its start."""

from typing import Any

import torch
from torch import Tensor

from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields

# A roll-out that changes by less than this share of the usual change is judged against that.
LEAST_CHANGE = 0.1
CONSERVED = 1e-6  # An output that changes by less, of its size, is judged against its size.


def squares(signature: Signature, predicted: Fields, exact: Fields, start: Fields) -> Fields:
    """For each part, the squared norms of one step's error, change and size, ``(samples, 3)``."""
    found: Fields = {}
    for name, layout in (signature.unknowns | signature.reported).items():
        fields = predicted[name] - exact[name], exact[name] - start[name], exact[name]
        # A sensor outside the mesh has no reference.
        norms = [layout.squared_norms(x.masked_fill(exact[name].isnan(), 0)) for x in fields]
        found |= {part: torch.stack([n[part] for n in norms], dim=1) for part in norms[0]}
    return found


def change_metrics(signature: Signature, measured: Fields) -> dict[str, dict[str, Any]]:
    """From those of each step, ``(samples, steps, 3)``. A part that never changes is left out."""
    unknowns, metrics = [part.name for part in signature.stacked_parts()], {}
    for name, figures in measured.items():
        errors, changes, sizes = figures[..., 0], *figures[..., 1:].nanmean(dim=1).T
        is_conserved = changes.sum() <= CONSERVED**2 * sizes.sum()
        if name not in unknowns:  # Its first value may be a spike, as after an impulsive start.
            changes = sizes if is_conserved else changes.minimum(sizes)
        elif changes.sum() <= 1e-20 * sizes.sum():
            continue
        if usual := changes.mean():
            metrics[name] = _figures(errors / changes.clamp(min=LEAST_CHANGE**2 * usual)[:, None])
    return metrics


def _figures(squared: Tensor) -> dict[str, Any]:
    overall, by_step = squared.mean(dim=1).sqrt(), squared.sqrt()
    worst = int(overall.argmax())
    return {
        "error": overall.mean().item(),
        "worst_error": overall[worst].item(),
        "by_step": by_step.mean(dim=0).tolist(),
        "worst_by_step": by_step[worst].tolist(),
    }
