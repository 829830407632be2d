"""A time step on the coefficients of a few dozen modes, as plain data."""

from dataclasses import dataclass

import numpy as np

from fxpils.core.signature import Signature


@dataclass(eq=False)
class Span:
    """The modes of one field, as standardized values at nodes.

    Attributes:
        origin: The field whose coefficients are zero.
        shapes: ``(modes, values)``. A state has the coefficients of the unknown that it takes.
        duals: Likewise, the least-squares map from a field less the origin to its coefficients.
    """

    origin: np.ndarray
    shapes: np.ndarray
    duals: np.ndarray


@dataclass(eq=False)
class Reduction:
    """What a network on modes starts from, and what its loss needs.

    Below, z holds the coefficients of all inputs side by side, and c those of all unknowns.

    Attributes:
        spans: Those of each input and unknown.
        carried: The inputs at whose origin the unknowns stay at theirs, if there are any.
        is_linear: Whether c is linear in those.
        step: The scheme linearised, from z to c; ``shift`` is added to that.
        centre: The mean of z; ``whitening`` takes departures from it to order one.
        remainder: From numbers of order one to what the linearised scheme misses.
        projection: From the stacked dofs to c.
        tests: From the residual to the error in c: the projection of the preconditioner.
        norm: The matrix that weighs an error in c by its effect on the rest of a roll-out.
        swept: How many roll-outs of preconditioner sweeps the modes needed.
    """

    spans: dict[str, Span]
    carried: list[str]
    is_linear: bool
    step: np.ndarray
    shift: np.ndarray
    centre: np.ndarray
    whitening: np.ndarray
    remainder: np.ndarray
    projection: np.ndarray
    tests: np.ndarray
    norm: np.ndarray
    swept: int


def roots(signature: Signature) -> dict[str, str]:
    """The states that are earlier values of an unknown, each with that unknown."""
    states, found = signature.stepping.states, {}
    for name, source in states.items():
        for _ in states:
            source = states.get(source, source)
        if source in signature.unknowns:
            found[name] = source
    return found


def places(sizes: dict[str, int]) -> dict[str, np.ndarray]:
    """The positions of each field's coefficients among all, given their numbers."""
    ends = np.cumsum([*sizes.values()])
    return {
        n: np.arange(end - size, end) for (n, size), end in zip(sizes.items(), ends, strict=True)
    }


def succession(signature: Signature, modes: dict[str, int]) -> np.ndarray:
    """For the next z, its positions in z and c side by side. Other inputs stay as they are."""
    where = places({name: modes[name] for name in signature.inputs | signature.unknowns})
    sources = {name: signature.stepping.states[name] for name in roots(signature)}
    return np.concatenate([where[sources.get(name, name)] for name in signature.inputs])
