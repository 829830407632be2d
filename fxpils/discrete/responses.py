"""States that a problem really takes, and the few shapes that they may all consist of."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fxpils.discrete.fields import Fields, Part

MOST_MODES = 32
HELD_OUT = 0.2  # The share of the states that measures what the others' modes miss.

Norm = Callable[[np.ndarray], np.ndarray]
"""A symmetric matrix times each row of a part's values."""


@dataclass(eq=False)
class Modes:
    """The leading shapes of one part, about its level at rest.

    Attributes:
        shapes: ``(modes, the part's dofs)``, for a solution whose root mean square is one.
        mean: Their mean coefficients. A start there is on the responses' own branch.
        size: That root mean square, for a usual sample.
        reach: How far its logarithm strays from the usual one.
        missed: The part of another sample that they miss, in the norm that they are orthogonal in.
        remainder: The same in L².
    """

    shapes: np.ndarray
    mean: np.ndarray
    size: float
    reach: float
    missed: float
    remainder: float


@dataclass(eq=False)
class Responses:
    """Samples with states at or near their solutions. They never enter a loss as labels.

    Attributes:
        inputs: The samples.
        states: Their states.
        solves: How many finite-element solves, or roll-outs, they and the scales took.
        modes: Those of each part, if they miss little of any.
        has_few_numbers: Whether the inputs are known to come down to a few numbers.
    """

    inputs: Fields
    states: Fields
    solves: int
    modes: dict[str, Modes]
    has_few_numbers: bool = False


def find_modes(part: Part, values: np.ndarray, *norms: Norm) -> Modes:
    """A proper orthogonal decomposition of ``(samples, dofs)`` values, each at the same size.

    It takes the first of the ``norms`` that is definite on them, of either sign.
    """

    def mean_squares(x: np.ndarray) -> np.ndarray:
        nodal = x.reshape(len(x), *part.dofs.shape)
        return np.square(nodal).sum(axis=2) @ part.mass.diagonal() / part.mass.diagonal().sum()

    sizes = np.sqrt(mean_squares(values))
    if (present := sizes > 1e-10 * sizes.max()).sum() < 3:
        return Modes(values[:0], np.zeros(0), 1.0, 0.0, 0.0, 0.0)
    values, logs = values[present] / sizes[present, None], np.log(sizes[present])
    for norm in norms:
        gram = values @ norm(values).T
        gram = np.nan_to_num(gram + gram.T) * np.sign(np.trace(gram)) / 2
        if np.linalg.eigvalsh(gram)[0] > -1e-6 * np.diag(gram).min() < 0:
            break
    known = len(values) - max(1, round(HELD_OUT * len(values)))
    weights, _ = _principal(gram[:known, :known])
    left = np.hstack([-gram[known:, :known] @ weights.T @ weights, np.eye(len(values) - known)])
    missed = np.abs(np.diag(left @ gram @ left.T)) / np.diag(gram)[known:].clip(min=1e-300)
    weights, strengths = _principal(gram)
    # Between equal sizes, which would make the weak modes noisy, and true ones, too slow to learn.
    lengths = np.sqrt(strengths * strengths[:1] / len(values))
    return Modes(
        lengths[:, None] * weights @ values,
        weights @ gram.mean(axis=1) / lengths,
        float(np.exp(logs.mean())),
        float(np.abs(logs - logs.mean()).max()),
        float(np.sqrt(missed).mean()),
        float(np.sqrt(mean_squares(left @ values)).mean()),
    )


def _principal(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The combinations of the samples that are the orthonormal modes, and their singular values."""
    squares, vectors = np.linalg.eigh(gram)
    kept = np.flatnonzero(squares > 1e-13 * squares[-1])[::-1][:MOST_MODES]
    # An eigenvector's sign is arbitrary, and would differ between machines.
    vectors = vectors[:, kept] * np.sign(np.cos(np.arange(len(gram))) @ vectors[:, kept])
    return (vectors / np.sqrt(squares[kept])).T, np.sqrt(squares[kept])
