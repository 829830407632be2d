"""As little of a signature as some of its results depend on."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from fxpils.core.constraints import Constraint
from fxpils.core.maps import Table
from fxpils.core.outputs import DISPLACEMENT
from fxpils.core.residual import BatchedForm, MappedTerm, MatrixTerm, ScaledTerm, Term
from fxpils.core.restriction import Masks, mask_of, on_columns, on_rows, renumbered, submatrix
from fxpils.core.signature import Signature
from fxpils.core.spaces import union
from fxpils.core.subsets import Subset, subset

ROUNDING = 1e-13


class Excerpt(NamedTuple):
    """A signature whose inputs and unknowns are ``subsets`` of another's.

    Only the results that it was made for mean anything, and they are whole.
    """

    signature: Signature
    subsets: dict[str, Subset]


def excerpt(
    signature: Signature, names: Collection[str], unseen: Collection[str] = ()
) -> Excerpt | None:
    """The one for those unknowns and outputs, unless they need all of the solution.

    No network will read the ``unseen`` inputs, so they keep only what the outputs read.
    """
    if all(name in names for name in signature.unknowns):
        return None
    outputs = {name: output for name, output in signature.outputs.items() if name in names}
    forms, subsets = [output.form for output in outputs.values()], {}
    for name, layout in signature.unknowns.items():
        constraint = signature.constraints[name]
        if constraint.gauge and (
            name in names or any(_feels(f, name, constraint.gauge.modes.matrix) for f in forms)
        ):
            return None
        dofs = np.arange(layout.size) if name in names else _read(forms, name)
        followed = constraint.links.matrix[dofs].indices if constraint.links else dofs
        subsets[name] = subset(layout, union([dofs, followed]))
    if all(kept.dofs.all() for kept in subsets.values()):
        return None
    given = [signature.motion, *(c.expression for c in signature.constraints.values())]
    whole = {name for form in filter(None, given) for name in form.supports}
    whole |= {name for c in signature.constraints.values() for name in c.sources}
    for name, layout in signature.inputs.items():
        seen = [signature.support[name]] if name in whole or name not in unseen else []
        subsets[name] = subset(layout, union([*seen, _read(forms, name)]))

    data = {
        name: on_rows(c.expression, subsets[name].dofs)
        for name, c in signature.constraints.items()
        if c.expression
    }
    forms += data.values()
    masks, motion = {name: kept.dofs for name, kept in subsets.items()}, None
    if signature.motion and any(DISPLACEMENT in form.supports for form in forms):
        moved = mask_of(np.append(_read(forms, DISPLACEMENT), 0), signature.mesh.points.size)
        motion = on_columns(on_rows(signature.motion, moved), masks)
        masks[DISPLACEMENT] = moved
    small = Signature(
        signature.mesh,
        {name: subsets[name].layout for name in signature.inputs},
        {name: subsets[name].layout for name in signature.unknowns},
        {n: renumbered(dofs[masks[n][dofs]], masks[n]) for n, dofs in signature.support.items()},
        {n: _on_dofs(c, masks[n], masks, data.get(n)) for n, c in signature.constraints.items()},
        features={},
        feedback=signature.feedback,
        outputs={name: replace(o, form=on_columns(o.form, masks)) for name, o in outputs.items()},
        motion=motion,
    )
    return Excerpt(small, subsets)


def _read(forms: list[BatchedForm], name: str) -> np.ndarray:
    return union(form.support(name) for form in forms)


def _on_dofs(
    constraint: Constraint, dofs: np.ndarray, inputs: Masks, expression: BatchedForm | None
) -> Constraint:
    """It has no gauge, which would need the whole field. ``expression`` has those rows already."""
    return Constraint(
        np.flatnonzero(~constraint.free[dofs]),
        Table(constraint.values.values[dofs]),
        {name: submatrix(m, dofs, inputs[name]) for name, m in constraint.sources.items()},
        links=constraint.links and submatrix(constraint.links, dofs, dofs),
        expression=expression and on_columns(expression, inputs),
    )


def _feels(form: BatchedForm, name: str, modes: sp.csr_array) -> bool:
    """Whether a gauge's constants may change a form. A closed body's drag is free of them."""

    def feels(term: Term) -> bool:
        match term:
            case MatrixTerm() if term.name == name:
                matrix = term.map.matrix
                return bool((abs(matrix @ modes) > ROUNDING * (abs(matrix) @ abs(modes))).sum())
            case ScaledTerm() | MappedTerm():
                return _feels(term.form, name, modes)
        return name in term.supports and bool(modes[term.supports[name]].nnz)

    return any(map(feels, form.terms))
