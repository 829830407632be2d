"""Forms that give only some of their rows, or read fields that hold only some of their dofs.

A subset is a mask. What it keeps is numbered from zero, in the old order.
"""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from fxpils.core.designs import LowRankTerm, PolynomialTerm
from fxpils.core.maps import SparseMap, Table
from fxpils.core.outputs import DISPLACEMENT
from fxpils.core.program import PointMap, Program
from fxpils.core.residual import (
    BatchedForm,
    Integral,
    MappedTerm,
    MatrixTerm,
    QuadratureTerm,
    ScaledTerm,
    SparseTerm,
    Term,
)
from fxpils.core.sensors import SensorTerm
from fxpils.core.spaces import Fields, union

Masks = dict[str, np.ndarray]


@dataclass(eq=False)
class AdaptedTerm:
    """Any term, with maps that pad its fields with zeros and pick among its rows."""

    term: Term
    supports: dict[str, np.ndarray]
    padding: dict[str, SparseMap]
    picking: SparseMap | None = None

    def __call__(self, fields: Fields) -> Tensor:
        values = self.term(fields | {name: pad(fields[name]) for name, pad in self.padding.items()})
        return self.picking(values) if self.picking else values


def on_rows(form: BatchedForm, rows: np.ndarray) -> BatchedForm:
    """The form with those rows alone, whose supports are only what they depend on."""
    if rows.all():
        return form
    terms = (_term_on_rows(term, rows) for term in form.terms)
    return BatchedForm(Table(form.vector.values[rows]), [term for term in terms if term])


def on_columns(form: BatchedForm, columns: Masks) -> BatchedForm:
    """The form for fields that hold those dofs alone, which must include its supports."""
    columns = {name: mask for name, mask in columns.items() if not mask.all()}
    return BatchedForm(form.vector, [_term_on_columns(term, columns) for term in form.terms])


def combined(weights: sp.csr_array, form: BatchedForm) -> BatchedForm:
    """A few weighted sums of the form's rows, at the cost of those rows alone."""
    rows = mask_of(weights.nonzero()[1], weights.shape[1])
    return _multiplied(sp.csr_array(weights[:, rows]), on_rows(form, rows))


def _multiplied(matrix: sp.csr_array, form: BatchedForm) -> BatchedForm:
    def product(matrix: sp.csr_array, term: Term) -> Term:
        match term:
            case MatrixTerm():
                return MatrixTerm(term.name, SparseMap(matrix @ term.map.matrix))
            case ScaledTerm():
                return ScaledTerm(term.factor, _multiplied(matrix, term.form))
            case AdaptedTerm(picking=SparseMap() as picking) if not term.padding:
                return product(matrix @ picking.matrix, term.term)
        return MappedTerm(SparseMap(matrix), BatchedForm(Table(np.zeros(matrix.shape[1])), [term]))

    return BatchedForm(Table(matrix @ form.vector.values), [product(matrix, t) for t in form.terms])


def mask_of(dofs: np.ndarray, size: int) -> np.ndarray:
    return np.bincount(dofs, minlength=size) > 0


def renumbered(dofs: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Their positions among those that are kept. One that is not gets a neighbour's."""
    return (mask.cumsum() - 1).clip(0)[dofs]


def submatrix(
    linear_map: SparseMap, rows: Any = slice(None), columns: Any = slice(None)
) -> SparseMap:
    return SparseMap(linear_map.matrix[rows][:, columns])


def _term_on_rows(term: Term, rows: np.ndarray) -> Term | None:
    """None if it adds nothing there."""
    match term:
        case MatrixTerm():
            return MatrixTerm(term.name, submatrix(term.map, rows))
        case ScaledTerm():
            return ScaledTerm(term.factor, on_rows(term.form, rows))
        case MappedTerm():
            read = mask_of(term.map.matrix[rows].indices, term.map.matrix.shape[1])
            kept = submatrix(term.map, rows, read)
            return MappedTerm(kept, on_rows(term.form, read)) if read.any() else None
        case PolynomialTerm() | LowRankTerm():
            return replace(term, shapes=Table(term.shapes.values.compress(rows, axis=1)))
        case QuadratureTerm():
            return _quadrature_on_rows(term, rows)
        case SparseTerm():
            return _sparse_on_rows(term, rows)
    return AdaptedTerm(term, term.supports, {}, SparseMap(_selection(rows)))


def _term_on_columns(term: Term, columns: Masks) -> Term:
    own = {name: columns[name] for name in term.supports if name in columns}
    if not own:
        return term
    supports = term.supports | {n: renumbered(term.supports[n], mask) for n, mask in own.items()}
    match term:
        case MatrixTerm():
            return MatrixTerm(term.name, submatrix(term.map, columns=own[term.name]))
        case ScaledTerm():
            return ScaledTerm(
                cast(Integral, _term_on_columns(term.factor, own)), on_columns(term.form, own)
            )
        case MappedTerm():
            return MappedTerm(term.map, on_columns(term.form, own))
        case LowRankTerm():
            return replace(term, dofs=Table(supports[term.name]))
        case QuadratureTerm():
            masks = {term.names.index(name): mask for name, mask in own.items()}
            return replace(_with_dofs(term, masks), supports=supports)
        case SparseTerm():
            masks = {term.names.index(name): mask for name, mask in own.items()}
            maps = [
                PointMap(submatrix(m.map, columns=masks[i]), m.entities) if i in masks else m
                for m, i in zip(term.maps, _sources(term), strict=True)
            ]
            return replace(term, maps=maps, supports=supports)
        case SensorTerm():
            locator = term.locator
            if DISPLACEMENT in own:
                locator = replace(locator, dofs=renumbered(locator.dofs, own[DISPLACEMENT]))
            polynomials = _term_on_columns(term.polynomials, own)
            return replace(term, locator=locator, polynomials=polynomials)
        case AdaptedTerm() if not term.padding:
            return replace(term, term=_term_on_columns(term.term, own), supports=supports)
    return AdaptedTerm(term, supports, {n: SparseMap(_selection(m).T) for n, m in own.items()})


def _selection(mask: np.ndarray) -> sp.csr_array:
    return sp.eye_array(len(mask), format="csr")[mask]


def _on_entities(program: Program, entities: np.ndarray) -> Program:
    constants = [
        Table(table.values.compress(entities, axis=2)) if table.values.shape[2] > 1 else table
        for table in program.constants
    ]
    return replace(program, constants=constants)


def _dof_registers(term: QuadratureTerm, position: int) -> set[int]:
    """The constants that hold dofs of one input, to gather from or to add to."""
    steps = zip(term.program.operations, term.program.operands, strict=True)
    gathered = {x[1] for operation, x in steps if operation == "gather" and x[0] == position}
    return gathered | set(term.derivatives[position][::2])


def _dofs(term: QuadratureTerm, position: int) -> list[np.ndarray]:
    program = term.program
    return [program.constants[i - program.inputs].values for i in _dof_registers(term, position)]


def _quadrature_on_rows(term: QuadratureTerm, rows: np.ndarray) -> AdaptedTerm | None:
    test, entities = len(term.names), np.zeros(term.entities, bool)
    for dofs in _dofs(term, test):
        entities |= rows[dofs].any(axis=(0, 1))
    if not entities.any():
        return None
    term = replace(term, program=_on_entities(term.program, entities), entities=int(entities.sum()))
    *read, touched = (union(x.ravel() for x in _dofs(term, i)) for i in range(test + 1))
    supports = {n: np.intersect1d(term.supports[n], read[i]) for i, n in enumerate(term.names)}
    tested = _with_dofs(term, {test: mask_of(touched, term.size)})
    picking = SparseMap(_selection(rows)[:, touched])
    return AdaptedTerm(replace(tested, supports=supports, size=len(touched)), supports, {}, picking)


def _with_dofs(term: QuadratureTerm, masks: dict[int, np.ndarray]) -> QuadratureTerm:
    """The term with the dofs of some inputs renumbered. Any outside a support has zero weight.

    Inputs in one space share their tables of dofs, so each gets new ones.
    """
    program, constants = term.program, list(term.program.constants)
    first = program.inputs + len(constants)
    new: dict[tuple[int | None, int], int] = {}
    for position, mask in masks.items():
        for register in _dof_registers(term, position):
            new[position, register] = program.inputs + len(constants)
            constants.append(Table(renumbered(constants[register - program.inputs].values, mask)))

    def moved(registers: tuple[int, ...], position: int | None) -> tuple[int, ...]:
        return tuple(new.get((position, i), i + len(new) * (i >= first)) for i in registers)

    operands = [
        moved(x, x[0] if operation == "gather" else None)
        for operation, x in zip(program.operations, program.operands, strict=True)
    ]
    return replace(
        term,
        program=replace(program, constants=constants, operands=operands),
        derivatives=[moved(registers, i) for i, registers in enumerate(term.derivatives)],
    )


def _sources(term: SparseTerm) -> list[int]:
    """For each of its maps, the position of the input that it evaluates."""
    steps = zip(term.program.operations, term.program.operands, strict=True)
    evaluated, test = {x[0]: x[1] for name, x in steps if name == "evaluate"}, len(term.names)
    return [evaluated.get(test + 1 + i, test) for i in range(len(term.maps))]


def _sparse_on_rows(term: SparseTerm, rows: np.ndarray) -> SparseTerm | None:
    sources, test = _sources(term), len(term.names)
    entities = np.zeros(term.maps[0].entities, bool)
    for m, source in zip(term.maps, sources, strict=True):
        if source == test:
            entities |= (abs(m.map.matrix) @ rows).reshape(-1, m.entities).any(axis=0)
    if not entities.any():
        return None
    maps = []
    supports: dict[str, np.ndarray] = {}
    for m, source in zip(term.maps, sources, strict=True):
        kept = submatrix(m.map, np.tile(entities, m.rows), rows if source == test else slice(None))
        maps.append(PointMap(kept, int(entities.sum())))
        if source != test:
            name, read = term.names[source], kept.matrix.nonzero()[1]
            supports[name] = union([supports.get(name, read), read])
    program = _on_entities(term.program, entities)
    return replace(term, program=program, supports=supports, size=int(rows.sum()), maps=maps)
