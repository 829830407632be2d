"""Multigrid cycles and direct solvers as plain data, which need no PETSc to be applied."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg as sla
from torch import Tensor

from fxpils.core.constraints import Gauged
from fxpils.core.maps import (
    BlockDiagonal,
    Chain,
    Diagonal,
    LinearMap,
    SparseMap,
    Table,
    TwoWayMap,
    as_columns,
    through_numpy,
)
from fxpils.errors import InputError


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

    @cached_property
    def _folded(self) -> tuple[SparseMap, SparseMap, SparseMap]:
        """For a diagonal smoother S: 2S - SAS, and the transfers with the smoothing in them."""
        S, A, P = self._leading.matrix, self.matrix.matrix, self.prolongation.matrix
        down, up = P - S @ (A.T @ P), P - S @ (A @ P)
        return SparseMap(2 * S - S @ A @ S), SparseMap(down), SparseMap(up)

    def cycle(self, right: Tensor, coarser: Callable[[Tensor], Tensor], transpose: bool) -> Tensor:
        """Smooth, correct by the ``coarser`` levels, and smooth again."""
        if len(self.coefficients) == 1:  # Three products then do the work of six.
            both, down, up = self._folded
            down, up = (up, down) if transpose else (down, up)
            correction = coarser(down.apply_transpose(right))
            return up.add_to(both.multiply(right, transpose), correction, transpose=False)
        x = self._smooth(right, transpose)
        residual = self.matrix.subtract_from(right, x, transpose)
        correction = coarser(self.prolongation.apply_transpose(residual))
        x = self.prolongation.add_to(x, correction, transpose=False)
        residual = self.matrix.subtract_from(right, x, transpose)
        if self.coefficients[2:]:
            return x.add_(self._smooth(residual, transpose))
        return self._leading.add_to(x, residual, transpose)

    def _smooth(self, residual: Tensor, transpose: bool) -> Tensor:
        """The correction for a residual, by Horner's rule."""
        x = self._leading.multiply(residual, transpose)
        for coefficient in self.coefficients[2:]:
            x = self.matrix.add_to(coefficient * residual, x, transpose)
            x *= self.inverse_diagonal.like(x)
        return x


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
        cycle = partial(self.coarse.multiply, transpose=transpose)
        for level in reversed(self.levels):
            cycle = partial(level.cycle, coarser=cycle, transpose=transpose)
        # Sparse products want the batch innermost, and the steps between them keep that order.
        return cycle(as_columns(x).T)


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


def replay(linear_map: LinearMap, portable: bool = False) -> LinearMap:
    """The same map, with PETSc's multigrid cycles applied to a whole batch by torch.

    Args:
        linear_map: A preconditioner.
        portable: Whether the result has to be plain data, which can be saved. Factorisations
            then pass to SciPy and anything else is refused; otherwise both stay as they are.
    """
    match linear_map:
        case Chain(maps):
            return Chain([replay(step, portable) for step in maps])
        case BlockDiagonal(blocks):
            return BlockDiagonal([(dofs, replay(block, portable)) for dofs, block in blocks])
        case Gauged(inverse, gauge, amplifies):
            return Gauged(replay(inverse, portable), gauge, amplifies)
        case Diagonal() | SparseMap() | Cycle() | Direct():
            return linear_map

    from fxpils.solvers.petsc import (
        PetscMap,  # Loads PETSc.
        extract,
    )

    if isinstance(linear_map, PetscMap):
        return extract(linear_map, portable)
    if portable:
        raise InputError(
            f"The preconditioner {type(linear_map).__name__} is Python code, which cannot be "
            "saved. Use preconditioner='auto', 'gamg', 'gmg' or 'lu'."
        )
    return linear_map
