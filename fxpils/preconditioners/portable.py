"""Multigrid cycles and direct solvers as plain data, which need no PETSc to be applied."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg as sla
from torch import Tensor

from fxpils.discrete.linear import LinearMap, SparseMap, Table, TwoWayMap, as_columns, through_numpy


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

    @cached_property
    def _leading(self) -> SparseMap:
        """The first two steps of Horner's rule as one matrix, which is as sparse as A."""
        diagonal = sp.diags_array(self.inverse_diagonal.values)
        leading = self.coefficients[0] * diagonal
        for coefficient in self.coefficients[1:2]:
            leading = diagonal @ self.matrix.matrix @ leading + coefficient * diagonal
        return SparseMap(leading)

    def smooth(self, residual: Tensor, transpose: bool) -> Tensor:
        """The correction for a residual, by Horner's rule."""
        x = self._leading.multiply(residual, transpose)
        for coefficient in self.coefficients[2:]:
            x = self.matrix.add_to(coefficient * residual, x, transpose)
            x *= self.inverse_diagonal.like(x)
        return x

    def improve(self, x: Tensor, right: Tensor, transpose: bool) -> Tensor:
        """Add the correction for its own residual to ``x``."""
        residual = self.matrix.subtract_from(right, x, transpose)
        if self.coefficients[2:]:
            return x.add_(self.smooth(residual, transpose))
        return self._leading.add_to(x, residual, transpose)


@dataclass(eq=False)
class Cycle(TwoWayMap):
    """A V-cycle on a whole batch. Its transpose is the same cycle with each matrix transposed.

    Attributes:
        levels: All but the coarsest, finest first.
        coarse: The coarsest level's solver.
    """

    levels: list[Level]
    coarse: LinearMap

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        # Sparse products want the batch innermost, and the steps between them keep that order.
        right, descent = as_columns(x).T, []
        for level in self.levels:
            x = level.smooth(right, transpose)
            descent.append((level, right, x))
            residual = level.matrix.subtract_from(right, x, transpose)
            right = level.prolongation.apply_transpose(residual)
        correction = self.coarse.multiply(right, transpose)
        for level, right, x in reversed(descent):
            x = level.prolongation.add_to(x, correction, transpose=False)
            correction = level.improve(x, right, transpose)
        return correction


@dataclass(eq=False)
class Direct(TwoWayMap):
    """The inverse of a matrix, which SciPy factorises on first use and applies on the host."""

    matrix: sp.csr_array

    @cached_property
    def _factors(self) -> sla.SuperLU:
        return sla.splu(self.matrix.tocsc())

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        def solve(rows: np.ndarray) -> np.ndarray:
            return self._factors.solve(rows.T, "T" if transpose else "N").T

        return through_numpy(solve, x)
