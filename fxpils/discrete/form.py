"""A linear form or a functional, as a differentiable function of a batch of fields."""

import operator
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from torch import Tensor

from fxpils.discrete.fields import Fields, union
from fxpils.discrete.integral import Integral
from fxpils.discrete.linear import SparseMap, Table, as_columns
from fxpils.discrete.quadrature import QuadratureTerm


@dataclass(eq=False)
class MatrixTerm:
    """A fixed matrix times the field ``name``."""

    name: str
    map: SparseMap

    def __call__(self, fields: Fields) -> Tensor:
        return self.map(fields[self.name])

    @property
    def supports(self) -> dict[str, np.ndarray]:
        return {self.name: self.map.matrix.nonzero()[1]}


@dataclass(eq=False)
class ScaledTerm:
    """A form times one number per sample, such as a function of varying ``Constant``s."""

    factor: Integral
    form: "BatchedForm"

    def __call__(self, fields: Fields) -> Tensor:
        return self.factor(fields) * self.form(fields)

    @property
    def supports(self) -> dict[str, np.ndarray]:
        # The factor depends on Constants and the form on Functions, so no name is in both.
        inner = {
            name: self.form.support(name) for term in self.form.terms for name in term.supports
        }
        return self.factor.supports | inner


@dataclass(eq=False)
class BatchedForm:
    """A fixed vector plus terms that depend on the fields. No boundary conditions are applied."""

    vector: Table
    terms: list[MatrixTerm | ScaledTerm | Integral]

    def __call__(self, fields: Fields) -> Tensor:
        """The assembled vectors, ``(batch, test dofs)``, or ``(batch, 1)`` for a functional."""
        field = next(iter(fields.values()))
        if not self.terms:
            return self.vector.like(field).repeat(len(field), 1)
        # Sparse products want the batch innermost. One copy serves them all.
        columns = fields | {name: as_columns(fields[name]).T for name in self._multiplied}
        terms = (
            term(fields if isinstance(term, QuadratureTerm) else columns) for term in self.terms
        )
        total = reduce(operator.add, terms)
        return total + self.vector.like(field) if self._has_vector else total

    @cached_property
    def _has_vector(self) -> bool:
        return bool(self.vector.values.any())

    @cached_property
    def _multiplied(self) -> set[str]:
        sparse = [term for term in self.terms if not isinstance(term, QuadratureTerm)]
        return {name for term in sparse for name in term.supports}

    def support(self, name: str) -> np.ndarray:
        """The sorted dofs of the field ``name`` that the form can depend on."""
        return union(term.supports[name] for term in self.terms if name in term.supports)
