"""DOLFINx's Dirichlet conditions as plain constraints."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp
from dolfinx import fem

from fxpils.core.constraints import Constraint
from fxpils.core.maps import SparseMap, Table
from fxpils.core.spaces import union
from fxpils.errors import InputError
from fxpils.forms.assembly import Coefficient, values_of
from fxpils.forms.fixed import describe

Condition = fem.DirichletBC


class Boundary:
    """Dirichlet conditions sorted by unknown. Where two overlap, the later one holds."""

    def __init__(
        self,
        bcs: Sequence[fem.DirichletBC],
        unknowns: dict[str, fem.Function],
        inputs: dict[str, Coefficient],
    ) -> None:
        self.periodic: tuple[int, ...] = ()
        self._unknowns, self._inputs = unknowns, inputs
        self._bcs: dict[str, list[fem.DirichletBC]] = {name: [] for name in unknowns}
        for index, bc in enumerate(bcs):
            if not isinstance(bc, fem.DirichletBC):
                raise InputError(f"bcs[{index}] is a {type(bc).__name__}; use fem.dirichletbc.")
            if not len(bc.dof_indices()[0]):
                raise InputError(
                    f"bcs[{index}] constrains no dofs. Check the group or the marker function "
                    "that locates them."
                )
            owners = [name for name, u in unknowns.items() if _holds(u.function_space, bc)]
            if not owners:
                raise InputError(
                    f"bcs[{index}] is not on the function space of any unknown. Pass the "
                    "unknown's own space, or its V.sub(i), to fem.dirichletbc."
                )
            for name in owners:
                self._bcs[name].append(bc)
        data = [target._cpp_object for target in inputs.values()]
        self._fixed = {i: bc for i, bc in enumerate(bcs) if not any(bc.g is d for d in data)}

    def fixed_values(self) -> dict[str, np.ndarray]:
        """Live views of the Dirichlet data that is not an input."""
        return {
            f"The value of bcs[{index}]": bc.g.x.array if hasattr(bc.g, "x") else bc.g.value
            for index, bc in self._fixed.items()
        }

    def held_fixed(self) -> list[str]:
        """A description of each condition whose data is neither an input nor all zero."""
        labels = []
        imposed = np.zeros(max(u.x.array.size for u in self._unknowns.values()))
        for index, bc in self._fixed.items():
            bc.set(imposed)
            values = imposed[bc.dof_indices()[0]] if hasattr(bc.g, "x") else np.ravel(bc.g.value)
            if values.any():
                labels.append(f"bcs[{index}] = {describe(bc.g, values)}")
        return labels

    def constraints(self) -> dict[str, Constraint]:
        saved = {name: values_of(target).copy() for name, target in self._inputs.items()}
        try:
            for target in self._inputs.values():
                values_of(target)[:] = 0
            return {name: self._constraint(name) for name in self._unknowns}
        finally:
            for name, target in self._inputs.items():
                values_of(target)[:] = saved[name]

    def _constraint(self, unknown: str) -> Constraint:
        dofs = [bc.dof_indices()[0] for bc in self._bcs[unknown]]
        values = self._set(unknown)
        if not np.isfinite(values).all():
            raise InputError(f"The Dirichlet values of '{unknown}' are not finite. Correct them.")
        sources = {}
        for name, target in self._inputs.items():
            # A condition only copies values, so numbering them shows which goes where.
            data = values_of(target)
            data[:] = np.arange(1, data.size + 1)
            numbers = (self._set(unknown) - values).astype(np.int64)
            data[:] = 0
            if (rows := np.flatnonzero(numbers)).size:
                entries = (np.ones(len(rows)), (rows, numbers[rows] - 1))
                sources[name] = SparseMap(sp.csr_array(entries, (len(values), data.size)))
        fixed = union(dofs)
        return Constraint(fixed, Table(values), sources)

    def _set(self, unknown: str) -> np.ndarray:
        values = np.zeros_like(self._unknowns[unknown].x.array)
        for bc in self._bcs[unknown]:
            bc.set(values)
        return values


def _holds(space: fem.FunctionSpace, bc: fem.DirichletBC) -> bool:
    return space._cpp_object.contains(bc.function_space)
