"""Tells the rows of a file that are time steps from those that are samples."""

import warnings
from collections.abc import Sequence

import numpy as np

from fxpils.cli.arrays import Arrays
from fxpils.core.matching import as_field
from fxpils.core.signature import Signature
from fxpils.errors import InputError

Named = Sequence[str] | None
"""The inputs whose rows are time steps, if the command says so."""


def check_named(named: Named, signature: Signature, steps: int | None) -> None:
    free = [name for name in signature.inputs if name not in signature.stepping.states]
    if named and steps is None:
        raise InputError("--per-step is for a roll-out. Give its length with --steps.")
    if foreign := [name for name in named or () if name not in free]:
        raise InputError(f"--per-step names {foreign}, but only {free} can change at each step.")


def by_step(inputs: Arrays, signature: Signature, steps: int | None, named: Named) -> Arrays:
    """The inputs that change during a roll-out, as ``(steps, batch, dofs)``."""
    series, fixed, states = {}, {}, signature.stepping.states
    for name, values in inputs.items() if states else ():
        layout = signature.inputs[name]
        if steps and values.ndim == 2 and layout.real.size == 1 < values.shape[1]:
            values = values[..., None]
        if values.ndim != 3:
            fixed[name] = layout.to_complex(as_field(values, layout, name)).numpy()
        elif name in states:
            size = layout.real.size
            raise InputError(f"'{name}' is the initial state. Shape it (samples, {size}).")
        else:
            series[name] = values
    if named is None:
        named = _told_by_shapes(fixed, series, signature, steps)
    series |= {name: fixed[name][None] for name in named if name in fixed}
    for name, values in series.items() if steps else ():
        if values.shape[1] not in (1, steps):
            raise InputError(
                f"'{name}' has values for {values.shape[1]} steps, but --steps is {steps}. Make "
                "them agree."
            )
        series[name] = np.broadcast_to(values.swapaxes(0, 1), (steps or 1, *values[:, 0].shape))
    return series if steps else {}


def _told_by_shapes(
    fixed: Arrays, series: Arrays, signature: Signature, steps: int | None
) -> list[str]:
    """The inputs whose rows must be steps, as the others have another number of samples."""
    rows = {n: len(x) for n, x in fixed.items() if len(x) > 1 and n not in signature.feedback}
    unclear = [name for name, count in rows.items() if may_be_steps(name, count, signature, steps)]
    samples = {len(x) for name, x in (fixed | series).items() if name not in unclear} - {1}
    for name, count in rows.items():
        # Other inputs may show that there are so many samples, unless there are as many steps.
        if name in unclear and (not samples or count == steps in samples):
            raise ambiguity(name, count, steps, signature.inputs[name].real.size)
        if (
            steps
            and count > steps
            and len(rows) == sum(len(x) > 1 for x in (fixed | series).values())
        ):
            warnings.warn(
                f"The {count} rows of '{name}' are taken for as many roll-outs. If they are time "
                f"steps, pass --steps {count} --per-step {name}.",
                stacklevel=1,
            )
    return [name for name in unclear if rows[name] not in samples]


def may_be_steps(name: str, rows: int, signature: Signature, steps: int | None) -> bool:
    """A series may have a row for the start too, and that of a history any length by mistake."""
    return rows > 1 and (
        name in signature.changing or (bool(steps) and rows - (steps or 0) in (0, 1))
    )


def ambiguity(name: str, rows: int, steps: int | None, size: int | None = None) -> InputError:
    """``size`` is that of an array's rows."""
    length = "" if rows == steps else f"--steps {rows} "
    shapes = f"(1, {rows}, {size}) for one value a step, or ({rows}, 1, {size}) for samples"
    return InputError(
        f"The {rows} rows of '{name}' could be steps or samples. For steps, pass {length}"
        f"--per-step {name}; for samples that each keep their value, --per-step without a name."
        + (f" Or shape it {shapes}." if size and steps else "")
    )
