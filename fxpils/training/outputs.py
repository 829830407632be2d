"""The errors of an operator's outputs, against those of finite-element solves."""

from typing import Any

import numpy as np
import torch

from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.files.placement import peaks, placements
from fxpils.files.subdivision import is_uniform

Measured = dict[str, np.ndarray]
"""For each part of an output, the prediction's and the reference's figures in each sample.

Those of numbers are their values, ``(samples, steps, 2, numbers)``. Those of a field are
``(samples, steps, 2, 2)``: the squared norms of the error and the reference, and the two peaks.
"""


def measure(signature: Signature, predicted: Fields, exact: Fields, inputs: Fields) -> Measured:
    """Those of one step, without that axis."""
    found, places = {}, placements(signature, inputs) if signature.outputs else []
    for name, output in signature.outputs.items():
        pairs = torch.stack([predicted[name], exact[name]], dim=1).numpy()
        for part in output.layout.parts:
            figures: Any = pairs[..., part.dofs[0]]
            if not is_uniform(part):
                figures = [
                    (
                        place.squared_norms(part, np.stack([pair[0] - pair[1], pair[1]])),
                        peaks(np.stack([place.values(part, field) for field in pair])),
                    )
                    for place, pair in zip(places, pairs, strict=True)
                ]
            found[part.name] = np.asarray(figures)
    return found


def output_metrics(signature: Signature, measured: list[Measured]) -> dict[str, dict[str, float]]:
    """Each output's mean and worst relative error, over all steps of a roll-out together."""
    metrics = {}
    for part in (part for layout in signature.reported.values() for part in layout.parts):
        figures = np.concatenate([batch[part.name] for batch in measured])
        if is_uniform(part):
            metrics[part.name] = _of_numbers(figures[:, :, 0], figures[:, :, 1])
            continue
        errors, sizes = np.sqrt(figures[:, :, 0].sum(axis=1)).T
        peak, exact = figures[:, :, 1].max(axis=1).T
        metrics[part.name] = _relative(errors, sizes) | _relative(abs(peak - exact), exact, "peak_")
    return {name: errors for name, errors in metrics.items() if errors}


def _of_numbers(predicted: np.ndarray, exact: np.ndarray) -> dict[str, float]:
    """Numbers that change sign between samples, as a lift does, are judged by their usual size.

    Those without a reference, such as a sensor's outside the mesh, are left out.
    """
    known = ~np.isnan(exact)
    if not (counted := known.any(axis=(1, 2))).any():
        return {}
    errors, sizes = (
        np.sqrt(np.square(np.where(known, x, 0)[counted]).sum(2).mean(1))
        for x in (predicted - exact, exact)
    )
    if ((np.fmin.reduce(exact) > 0) | (np.fmax.reduce(exact) < 0)).any():
        return _relative(errors, sizes)
    usual = float(np.sqrt(np.square(sizes).mean()))
    return _relative(errors, np.full_like(sizes, usual)) | {"relative_to": usual or 1.0}


def _relative(errors: np.ndarray, sizes: np.ndarray, prefix: str = "") -> dict[str, float]:
    """Where a reference is zero, the mean size stands in."""
    usual = sizes.mean() or 1.0
    ratios = errors / np.where(sizes > 1e-14 * usual, sizes, usual)
    return {f"{prefix}error": float(ratios.mean()), f"worst_{prefix}error": float(ratios.max())}
