"""The methods that the studies compare."""

from typing import Any, NamedTuple

from torch import Tensor

import fxpils as fx
from fxpils import LinearMap
from fxpils.core.maps import TwoWayMap


class Method(NamedTuple):
    """A network and a loss.

    Attributes:
        loss: "preconditioned", for the paper's choice on each problem, or a name for ``--loss``.
        network: The network's name.
        samples: The size of the training set, or ``None`` for fresh samples.
        blend: If given, P is this share of the exact inverse, and the rest is the identity.
        schur_weight: The weight of the pressure.
    """

    loss: str
    network: str
    samples: int | None
    blend: float | None = None
    schur_weight: float = 16.0


class Blend(TwoWayMap):
    """(1 − t) I + t A⁻¹."""

    def __init__(self, problem: Any, share: float) -> None:
        exact = fx.PreconditionedLoss(problem, "lu", "euclidean")
        self._inverse: LinearMap = exact.metric.preconditioners[0]
        self._share = share

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        return x.lerp(self._inverse(x, transpose), self._share)


def preconditioned_loss(problem: Any, method: Method) -> Any:
    """The paper's: a geometric V-cycle as P on a grid, and for Stokes the block norm."""
    if len(problem.unknowns) > 1:
        return fx.PreconditionedLoss(problem, "gamg", "dual", method.schur_weight)
    preconditioner = "gmg" if method.blend is None else Blend(problem, method.blend)
    return fx.PreconditionedLoss(problem, preconditioner, "euclidean")
