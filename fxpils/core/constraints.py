"""Affine constraints u = Cû + g and gauges, imposed exactly on a batch."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from fxpils.core.maps import LinearMap, SparseMap, Table, TwoWayMap, as_columns
from fxpils.core.residual import BatchedForm
from fxpils.core.spaces import Fields, union


@dataclass(eq=False)
class Gauge:
    """The constants that a problem leaves undetermined, each on one connected piece of the mesh.

    Attributes:
        modes: ``(dofs, constants)``, one on the piece and zero elsewhere.
        means: ``(constants, dofs)``, the mean of a field over the piece.
    """

    modes: SparseMap
    means: SparseMap

    def remove(self, values: Tensor) -> Tensor:
        return values - self.modes(self.means(values))


@dataclass(eq=False)
class Constraint:
    """u = Cû + g for one unknown, where C ignores the ``fixed`` dofs of û.

    Attributes:
        fixed: The dofs that have Dirichlet values or follow others.
        values: The Dirichlet values that no input gives, zero on all other dofs.
        sources: For each input that is Dirichlet data, the map from it to the unknown's dofs.
        gauge: The null space, if there is one.
        links: The map to those ``fixed`` dofs that follow others, as periodic and slip ones do.
        expression: The Dirichlet values that are other functions of the inputs, or of the mesh's
            displacement; zero on all other dofs.
    """

    fixed: np.ndarray
    values: Table
    sources: dict[str, SparseMap]
    gauge: Gauge | None = None
    links: SparseMap | None = None
    expression: BatchedForm | None = None

    @cached_property
    def supports(self) -> dict[str, np.ndarray]:
        """For each field that g depends on, the dofs that it reads."""
        read = self.expression.supports if self.expression else {}
        for name, source in self.sources.items():
            read[name] = union([source.matrix.indices, read.get(name, source.matrix.indices)])
        return read

    @cached_property
    def free(self) -> np.ndarray:
        """Which dofs are not fixed."""
        mask = np.ones(len(self.values.values), bool)
        mask[self.fixed] = False
        return mask

    @cached_property
    def prescribed(self) -> np.ndarray:
        """Which dofs depend on no other."""
        return ~self.free & (np.diff(self.links.matrix.indptr) == 0 if self.links else True)

    @property
    def basis(self) -> sp.csr_array:
        """C, which is a projection."""
        free = sp.diags_array(1.0 * self.free, format="csr")
        return free + self.links.matrix @ free if self.links else free

    @cached_property
    def _given(self) -> tuple[Table, Table]:
        dofs = np.flatnonzero(~self.free)
        return Table(dofs), Table(self.values.values[dofs])

    def restrict(self, residual: Tensor) -> Tensor:
        """Cᵀr."""
        if self.links:
            residual = residual + self.links(residual, transpose=True)
        return residual.index_fill(1, self._given[0].like(residual), 0)

    def reactions(self, residual: Tensor) -> Tensor:
        """r - Cᵀr: the forces with which the constraint holds the unknown."""
        return residual - self.restrict(residual)

    def admissible(self, changes: Tensor) -> Tensor:
        """Cû."""
        changes = changes.index_fill(1, self._given[0].like(changes), 0)
        return changes + self.links(changes) if self.links else changes

    def impose(self, values: Tensor, inputs: Fields) -> Tensor:
        """Cû + g."""
        if not len(self.fixed):
            return values
        dofs, given = (table.like(values) for table in self._given)
        values = values.index_fill(1, dofs, 0).index_add_(
            1, dofs, given.expand(values.shape[0], -1)
        )
        for name, source in self.sources.items():
            values = values + source(inputs[name])
        if self.expression:
            values = values + self.expression(inputs)
        return values + self.links(values) if self.links else values


@dataclass(eq=False)
class Gauged(TwoWayMap):
    """An inverse of a singular matrix: it ignores what no solution explains, and has zero mean.

    Attributes:
        amplifies: Whether ``inverse`` may blow up the null space, and float32's rounding with it.
    """

    inverse: LinearMap
    gauge: Gauge
    amplifies: bool = True

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        modes, means = self.gauge.modes, self.gauge.means
        residual = as_columns(x.double() if self.amplifies else x).T
        compatible = means.subtract_from(residual, modes.apply_transpose(residual), transpose=True)
        y = as_columns(self.inverse.multiply(compatible, transpose)).T
        return modes.subtract_from(y, means.apply(y), transpose=False).to(x.dtype)
