"""A warning for inputs unlike any that an operator was trained on."""

import warnings

import numpy as np

from fxpils.discrete.fields import Fields
from fxpils.discrete.scales import Scale
from fxpils.discrete.signature import Signature
from fxpils.errors import RangeError

# How far an input may leave the range, in units of its width. The range of a time step's state
# is known from a few trajectories only.
MARGIN = 0.25
STATE_MARGIN = 1.0


class RangeWarning(UserWarning):
    """An input lies far outside the training range, perhaps because of its units."""


def check_range(
    inputs: Fields,
    signature: Signature,
    scales: dict[str, Scale],
    extrapolate: bool,
    stacklevel: int,
) -> None:
    for name, layout in signature.inputs.items():
        values = inputs[name].numpy(force=True)
        if not len(values):
            return
        least, most = values.min(axis=0), values.max(axis=0)
        for part in layout.parts:
            scale, read = scales[part.name], signature.is_read[name][part.dofs]
            low = least[part.dofs].min(axis=0, where=read, initial=np.inf)
            high = most[part.dofs].max(axis=0, where=read, initial=-np.inf)
            if read.any() and _is_outside(low, high, scale, name in signature.feedback):
                message = (
                    f"The input '{part.name}' spans {low.min():.3g} to {high.max():.3g}, far from "
                    f"the {scale.low.min():.3g} to {scale.high.max():.3g} seen in training, so "
                    "the prediction is unreliable. Check its units."
                )
                if not extrapolate:
                    raise RangeError(f"{message} To predict anyway, pass extrapolate=True.")
                warnings.warn(message, RangeWarning, stacklevel=stacklevel + 1)


def _is_outside(low: np.ndarray, high: np.ndarray, scale: Scale, is_state: bool) -> bool:
    if scale.logarithmic:
        factor = (scale.high / scale.low) ** MARGIN
        return bool((low < scale.low / factor).any() or (high > scale.high * factor).any())
    trained = max(np.abs(scale.low).max(), np.abs(scale.high).max())
    margin = (STATE_MARGIN if is_state else MARGIN) * (scale.high - scale.low) + 1e-6 * trained
    # Units that are too large put a value near zero, which a range around zero contains. But a
    # state may decay, and what is smaller still is a rounded zero.
    tiny = not is_state and 1e-14 * trained < max(-low.min(), high.max()) < 1e-5 * trained
    return bool(tiny or (low < scale.low - margin).any() or (high > scale.high + margin).any())
