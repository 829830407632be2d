"""The last resort, for Jacobians that differ too much to share a preconditioner."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fxpils.discrete import batches
from fxpils.discrete.fields import Fields
from fxpils.discrete.linear import LinearMap, TwoWayMap, through_numpy
from fxpils.errors import InputError, SolveError
from fxpils.preconditioners.factorisation import Factorisation
from fxpils.preconditioners.metric import Metric
from fxpils.preconditioners.variation import Linearize


class IndividualMetric(Metric):
    """Each sample's own Jacobian is factorised as P, so a sample costs as much as a solve.

    A sample whose Jacobian is singular has the value NaN and no gradient.
    """

    def __init__(self, linearize: Linearize, error_norm: LinearMap, widened: float) -> None:
        reason = f"a shared preconditioner's spectrum is {widened:.0f} times as wide"
        super().__init__([], error_norm, f"LU factorisation of each sample ({reason})", 0.0)
        self._linearize = linearize

    def maps(self, inputs: Fields) -> tuple[LinearMap | None, LinearMap | None]:
        samples = batches.chunks(inputs, 1)
        return _Inverses([self._factorise(sample) for sample in samples]), self.error_norm

    def _factorise(self, sample: Fields) -> Factorisation | None:
        try:
            return Factorisation(self._linearize(sample))
        except SolveError:
            return None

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
    factorisations: list[Factorisation | None]

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        def solve(rows: np.ndarray) -> np.ndarray:
            pairs = zip(self.factorisations, rows, strict=True)
            singular = np.full(rows.shape[1], 0.0 if transpose else np.nan)
            return np.stack([f.correction(row, transpose) if f else singular for f, row in pairs])

        return through_numpy(solve, x)
