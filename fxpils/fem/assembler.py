"""The residual and Jacobian of one sample, assembled by DOLFINx."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import ufl
from dolfinx import fem
from ufl.algorithms import expand_derivatives

from fxpils.discrete.fields import Fields
from fxpils.fem.assembly import assemble_matrix, assemble_vector, compile_form
from fxpils.fem.spaces import Coefficient, values_of

Blocks = Sequence[Sequence[ufl.Form | None]]
Sample = dict[str, np.ndarray]


def sample_at(fields: Fields, index: int) -> Sample:
    return {name: values[index].numpy() for name, values in fields.items()}


class Assembler:
    """It works on copies of the unknowns and inputs, so the user's own keep their values.

    Attributes:
        jacobian_reads: The names of the unknowns and inputs that the Jacobian depends on.
        is_linear: Whether none of them is an unknown.
    """

    def __init__(
        self,
        forms: Sequence[ufl.Form],
        unknowns: dict[str, fem.Function],
        inputs: dict[str, Coefficient],
        preconditioning: Blocks | None,
    ) -> None:
        domain = next(iter(unknowns.values())).function_space.mesh
        self._copies = {
            name: fem.Function(original.function_space)
            if isinstance(original, fem.Function)
            else fem.Constant(domain, original.value.copy())
            for name, original in (unknowns | inputs).items()
        }
        self._unknowns = [self._copies[name] for name in unknowns]
        self._replacements = {c: self._copies[name] for name, c in (unknowns | inputs).items()}
        self._forms = [self._on_copies(form) for form in forms]
        self._jacobian = [
            [_derivative(form, unknown) for unknown in self._unknowns] for form in self._forms
        ]
        self._preconditioning = preconditioning and [
            [None if form is None else self._on_copies(form) for form in row]
            for row in preconditioning
        ]
        blocks = [form for row in self._jacobian for form in row if form is not None]
        read = {c for form in blocks for c in (*form.coefficients(), *form.constants())}
        self.jacobian_reads = {name for name, copy in self._copies.items() if copy in read}
        self.is_linear = self.jacobian_reads.isdisjoint(unknowns)

    def _on_copies(self, form: ufl.Form) -> ufl.Form:
        plain = {a: ufl.Argument(a.ufl_function_space(), a.number()) for a in form.arguments()}
        return ufl.replace(form, self._replacements | plain)

    @cached_property
    def _compiled_forms(self) -> list[fem.Form]:
        return [compile_form(form) for form in self._forms]

    @cached_property
    def _compiled_jacobian(self) -> list[list[fem.Form | None]]:
        return _compile(self._jacobian)

    def set_inputs(self, inputs: Sample) -> None:
        for name, values in inputs.items():
            values_of(self._copies[name])[:] = values

    def _set_state(self, state: np.ndarray) -> None:
        start = 0
        for unknown in self._unknowns:
            values = values_of(unknown)
            values[:] = state[start : start + values.size]
            start += values.size

    def residual(self, state: np.ndarray) -> np.ndarray:
        """The stacked residual, with no boundary conditions."""
        self._set_state(state)
        return np.concatenate([assemble_vector(form) for form in self._compiled_forms])

    def jacobian(self, state: np.ndarray) -> sp.csr_array:
        self._set_state(state)
        return self._matrix(self._compiled_jacobian)

    def preconditioning_matrix(self, state: np.ndarray) -> sp.csr_array | None:
        self._set_state(state)
        return self._matrix(_compile(self._preconditioning)) if self._preconditioning else None

    def _matrix(self, blocks: list[list[fem.Form | None]]) -> sp.csr_array:
        sizes = [values_of(unknown).size for unknown in self._unknowns]
        rows = [
            [
                sp.csr_array((height, width)) if form is None else assemble_matrix(form)
                for form, width in zip(row, sizes, strict=True)
            ]
            for row, height in zip(blocks, sizes, strict=True)
        ]
        return rows[0][0] if len(rows) == 1 else sp.block_array(rows, format="csr")


def _derivative(form: ufl.Form, unknown: fem.Function) -> ufl.Form | None:
    trial = ufl.TrialFunction(unknown.function_space)
    block = expand_derivatives(ufl.derivative(form, unknown, trial))
    return block if isinstance(block, ufl.Form) and not block.empty() else None


def _compile(blocks: Blocks) -> list[list[fem.Form | None]]:
    return [[None if form is None else compile_form(form) for form in row] for row in blocks]
