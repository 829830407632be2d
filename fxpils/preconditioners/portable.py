"""Multigrid cycles and direct solvers as plain data, which need no PETSc to be applied."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg as sla
from torch import Tensor

from fxpils.discrete.linear import LinearMap, SparseMap, Table, on_host
from fxpils.discrete.maps import Composite


@dataclass(eq=False)
class Level:
    """One level of a cycle. Its smoother is a polynomial in D⁻¹A, times D⁻¹.

    Attributes:
        matrix: A.
        inverse_diagonal: D⁻¹.
        coefficients: The polynomial's, highest power first.
        prolongation: The map from the next coarser level. Its transpose is the restriction.
    """

    matrix: SparseMap
    inverse_diagonal: Table
    coefficients: list[float]
    prolongation: SparseMap

    def smooth(self, residual: Tensor, transpose: bool) -> Tensor:
        """The correction for a residual, by Horner's rule."""
        diagonal = self.inverse_diagonal.like(residual)
        x = residual * (self.coefficients[0] * diagonal)
        for coefficient in self.coefficients[1:]:
            x = self.matrix.add_to(coefficient * residual, x, transpose).mul_(diagonal)
        return x

    def residual(self, right: Tensor, x: Tensor, transpose: bool) -> Tensor:
        return self.matrix.add_to(right.clone(), x, transpose, -1.0)


@dataclass(eq=False)
class Cycle(Composite):
    """A V-cycle on a whole batch. Its transpose is the same cycle with each matrix transposed.

    Attributes:
        levels: All but the coarsest, finest first.
        coarse: The coarsest level's solver.
    """

    levels: list[Level]
    coarse: LinearMap

    def run(self, x: Tensor, transpose: bool) -> Tensor:
        # Sparse products want the batch innermost, and the steps between them keep that order.
        right, descent = x.T.contiguous().T, []
        for level in self.levels:
            x = level.smooth(right, transpose)
            descent.append((level, right, x))
            right = level.prolongation.apply_transpose(level.residual(right, x, transpose))
        correction = self.coarse.apply_transpose(right) if transpose else self.coarse.apply(right)
        for level, right, x in reversed(descent):
            x = level.prolongation.add_to(x, correction, transpose=False)
            correction = x.add_(level.smooth(level.residual(right, x, transpose), transpose))
        return correction


@dataclass(eq=False)
class Direct(Composite):
    """The inverse of a matrix, which SciPy factorises on first use and applies on the host."""

    matrix: sp.csr_array

    @cached_property
    def _factors(self) -> sla.SuperLU:
        return sla.splu(self.matrix.tocsc())

    def run(self, x: Tensor, transpose: bool) -> Tensor:
        def solve(rows: np.ndarray) -> np.ndarray:
            return self._factors.solve(rows.T, "T" if transpose else "N").T

        return on_host(solve, x)
