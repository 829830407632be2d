"""Coefficients that are read once at set-up, and so must not change afterwards."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import ufl

from fxpils.errors import InputError
from fxpils.fem.spaces import Coefficient, values_of


class Frozen:
    """Remembers the present contents of live arrays, each under a description."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self._arrays = {label: (values, values.copy()) for label, values in arrays.items()}

    def check(self) -> None:
        for label, (now, then) in self._arrays.items():
            if not np.array_equal(now, then, equal_nan=True):
                raise InputError(
                    f"{label} has changed since it was frozen at set-up. Build the problem or "
                    "functional again, or make it an input."
                )


def other_coefficients(
    forms: Sequence[ufl.Form], varying: dict[str, Coefficient]
) -> dict[str, np.ndarray]:
    """Live views of the Functions and Constants in ``forms`` that do not vary."""
    found = dict.fromkeys(c for form in forms for c in (*form.coefficients(), *form.constants()))
    fixed: dict[str, np.ndarray] = {}
    for coefficient in found:
        if not any(coefficient is target for target in varying.values()):
            values = values_of(coefficient)
            for name, target in varying.items():
                if np.may_share_memory(values, values_of(target)):
                    raise InputError(
                        f"The form uses a piece of '{name}' made by .sub() or .split(), which UFL "
                        "takes for another Function. Use ufl.split() on it instead."
                    )
            label = describe(coefficient, values)
            while label in fixed:
                label += "'"
            fixed[label] = values
    return fixed


def describe(coefficient: Any, values: np.ndarray) -> str:
    """A Function or Constant, or its C++ object, by its name and those of its values that count."""
    if hasattr(coefficient, "x"):
        return f"Function '{coefficient.name}' ({values.min():.4g} to {values.max():.4g})"
    return f"Constant ({', '.join(f'{value:.4g}' for value in values)})"
