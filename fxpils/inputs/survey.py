"""What set-up measures on a problem: its scales, and states that it really takes."""

from dataclasses import dataclass

import numpy as np

from fxpils.core.spaces import Fields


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
