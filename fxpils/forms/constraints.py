"""Dirichlet, periodic and slip conditions as plain constraints."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp
from dolfinx import fem
from ufl.algorithms import extract_type

from fxpils.core.constraints import Constraint
from fxpils.core.maps import SparseMap, Table
from fxpils.core.spaces import union
from fxpils.errors import InputError
from fxpils.forms.assembly import Coefficient, values_of
from fxpils.forms.compiler import Scope
from fxpils.forms.conditions import Relation, eliminate, joined
from fxpils.forms.dirichlet import ExpressionBC, with_expressions
from fxpils.forms.fixed import describe
from fxpils.forms.spaces import leaves

type Condition = fem.DirichletBC | ExpressionBC | Relation


def dofs_of(bc: Condition) -> np.ndarray:
    """Those of the whole unknown that it involves."""
    if isinstance(bc, Relation):
        return np.array([dof for equation in bc.equations for dof in equation], int)
    return bc.dofs if isinstance(bc, ExpressionBC) else bc.dof_indices()[0]


def owners_of(space: Any, unknowns: dict[str, fem.Function]) -> list[str]:
    """The unknowns on a space, or on one that it is a sub-space of."""
    space = getattr(space, "_cpp_object", space)
    return [name for name, u in unknowns.items() if u.function_space._cpp_object.contains(space)]


class Boundary:
    """Conditions sorted by unknown. Of two overlapping Dirichlet ones, the later holds."""

    def __init__(
        self,
        bcs: Sequence[Condition],
        unknowns: dict[str, fem.Function],
        inputs: dict[str, Coefficient],
        candidates: list[list[str]],
    ) -> None:
        """Each condition holds for those of its ``candidates`` that are on its space."""
        self._unknowns, self._inputs = unknowns, inputs
        self._bcs: dict[str, list[fem.DirichletBC | ExpressionBC]] = {n: [] for n in unknowns}
        self._relations: dict[str, list[Relation]] = {name: [] for name in unknowns}
        for index, bc in enumerate(bcs):
            if not isinstance(bc, Condition.__value__):
                raise InputError(
                    f"bcs[{index}] is a {type(bc).__name__}; use fem.dirichletbc, fx.dirichletbc, "
                    "fx.periodic or fx.slip."
                )
            if not len(dofs_of(bc)):
                raise InputError(
                    f"bcs[{index}] constrains no dofs. Check the group or the marker function "
                    "that locates them."
                )
            own = {name: unknowns[name] for name in candidates[index]}
            if not (owners := owners_of(bc.function_space, own)):
                whose = "any unknown" if len(own) == len(unknowns) else f"'{next(iter(own))}'"
                raise InputError(
                    f"bcs[{index}] is not on the function space of {whose}. Make it with the "
                    "unknown's own space, or its V.sub(i)."
                )
            for name in owners:
                if isinstance(bc, Relation):
                    self._relations[name].append(bc)
                else:
                    self._bcs[name].append(bc)
        self.expressions = [bc.expression for bc in bcs if isinstance(bc, ExpressionBC)]
        data = [target._cpp_object for target in inputs.values()]
        self._fixed = {
            index: bc
            for index, bc in enumerate(bcs)
            if isinstance(bc, fem.DirichletBC) and not any(bc.g is d for d in data)
        }

    @property
    def periodic(self) -> tuple[int, ...]:
        """The axes along which every continuous part repeats, and so the whole problem."""
        axes = [
            {a for r in self._relations[name] if _covers(r, space) for a in r.axes}
            for name, u in self._unknowns.items()
            for _, space in leaves(name, u.function_space)
            if any(dofs for entities in space.ufl_element().entity_dofs[:-1] for dofs in entities)
        ]
        return tuple(sorted(set.intersection(*axes))) if axes else ()

    def fixed_values(self) -> dict[str, np.ndarray]:
        """Live views of the Dirichlet data that is not an input."""
        return {
            f"The value of bcs[{index}]": bc.g.x.array if hasattr(bc.g, "x") else bc.g.value
            for index, bc in self._fixed.items()
        }

    def held_fixed(self) -> list[str]:
        """A description of each condition whose data is neither an input nor all zero."""
        labels = []
        imposed = np.zeros_like(max((u.x.array for u in self._unknowns.values()), key=len))
        for index, bc in self._fixed.items():
            bc.set(imposed)
            values = imposed[bc.dof_indices()[0]] if hasattr(bc.g, "x") else np.ravel(bc.g.value)
            if values.any():
                labels.append(f"bcs[{index}] = {describe(bc.g, values)}")
        return labels

    def constraints(self) -> dict[str, Constraint]:
        """Those of the user's own Functions, with placeholders for the values of expressions."""
        saved = {name: values_of(target).copy() for name, target in self._inputs.items()}
        try:
            for target in self._inputs.values():
                values_of(target)[:] = 0
            return {name: self._constraint(name) for name in self._unknowns}
        finally:
            for name, target in self._inputs.items():
                values_of(target)[:] = saved[name]

    def completed(self, unknown: str, constraint: Constraint, scope: Scope) -> Constraint:
        """One of those in real numbers, with the expressions in their places."""
        bcs, own = self._bcs[unknown], []
        for index, bc in enumerate(bcs):
            if isinstance(bc, ExpressionBC):
                dofs = np.setdiff1d(bc.dofs, union(map(dofs_of, bcs[index + 1 :])))
                own += [replace(bc, dofs=dofs)] if len(dofs) else []
        return with_expressions(constraint, own, [*self._unknowns], scope)

    def _constraint(self, unknown: str) -> Constraint:
        dofs = [dofs_of(bc) for bc in self._bcs[unknown]]
        values = self._set(unknown)
        if not np.isfinite(values).all():
            raise InputError(f"The Dirichlet values of '{unknown}' are not finite. Correct them.")
        sources = {}
        for name, target in self._inputs.items():
            # A condition only copies values, so numbering them shows which goes where.
            data = values_of(target)
            data[:] = np.arange(1, data.size + 1)
            numbers = (self._set(unknown) - values).real.astype(np.int64)
            data[:] = 0
            if (rows := np.flatnonzero(numbers)).size:
                entries = (np.ones(len(rows)), (rows, numbers[rows] - 1))
                sources[name] = SparseMap(sp.csr_array(entries, (len(values), data.size)))
        if not (relations := self._relations[unknown]):
            return Constraint(union(dofs), Table(values), sources)
        prescribed = np.isin(np.arange(len(values)), union(dofs))
        followers, links = eliminate(joined(relations, prescribed), prescribed)
        return Constraint(union([*dofs, followers]), Table(values), sources, None, SparseMap(links))

    def _set(self, unknown: str) -> np.ndarray:
        values = np.zeros_like(self._unknowns[unknown].x.array)
        for level, bc in enumerate(self._bcs[unknown]):
            if isinstance(bc, ExpressionBC):
                # A design's nodes slide where data is level, but must not drag a Function.
                is_nodal = bool(extract_type(bc.expression, fem.Function))
                values[bc.dofs] = np.pi + level + is_nodal * bc.dofs
            else:
                bc.set(values)
        return values


def _covers(relation: Relation, space: fem.FunctionSpace) -> bool:
    return relation.function_space._cpp_object.contains(space._cpp_object)
