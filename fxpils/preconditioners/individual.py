"""The last resort, for Jacobians that differ too much to share a preconditioner."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fxpils.discrete import batches
from fxpils.discrete.fields import Fields
from fxpils.discrete.linear import LinearMap, TwoWayMap, through_numpy
from fxpils.errors import InputError
from fxpils.preconditioners.factorisation import Factorisation
from fxpils.preconditioners.metric import Metric
from fxpils.preconditioners.variation import Linearize


class IndividualMetric(Metric):
    """Each sample's own Jacobian is factorised as P, so a sample costs as much as a solve."""

    def __init__(self, linearize: Linearize, error_norm: LinearMap, widened: float) -> None:
        reason = f"a shared preconditioner's spectrum is {widened:.0f} times as wide"
        super().__init__([], error_norm, f"LU factorisation of each sample ({reason})", 0.0)
        self._linearize = linearize

    def maps(self, inputs: Fields) -> tuple[LinearMap | None, LinearMap | None]:
        samples = batches.chunks(inputs, 1)
        return _Inverses([Factorisation(self._linearize(s)) for s in samples]), self.error_norm

    def replayed(self, portable: bool = False) -> Metric:
        if portable:
            raise InputError(
                "This problem's samples each need a factorisation of their own, which cannot be "
                "saved. Narrow the inputs' distributions, or accept slower learning with "
                "preconditioner='gamg' or 'lu'."
            )
        return self


@dataclass(eq=False)
class _Inverses(TwoWayMap):
    factorisations: list[Factorisation]

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        def solve(rows: np.ndarray) -> np.ndarray:
            pairs = zip(self.factorisations, rows, strict=True)
            return np.stack([inverse.correction(row, transpose) for inverse, row in pairs])

        return through_numpy(solve, x)
