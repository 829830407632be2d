"""DOLFINx's assembly, as SciPy matrices and NumPy vectors."""

import fcntl
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeAlias

import numpy as np
import scipy.sparse as sp
import ufl
from dolfinx import cpp, fem, jit
from dolfinx.fem import petsc
from ufl.algorithms import expand_derivatives

from fxpils.core.spaces import Fields
from fxpils.solvers.petsc import exclusive, scipy_matrix

Coefficient: TypeAlias = fem.Function | fem.Constant

Blocks = Sequence[Sequence[ufl.Form | None]]
Sample = dict[str, np.ndarray]


@exclusive
def compile_form(form: ufl.Form) -> fem.Form:
    """The one place where fxpils calls the form compiler.

    FFCx's own lock is a file that outlives a killed job, and it waits ten seconds at most. So
    each form has a folder in the cache, with a lock that dies with its process.
    """
    folder = jit.get_options()["cache_dir"] / "fxpils" / form.signature()[:32]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for source in folder.glob("*.c"):
            if not source.with_suffix(".c.cached").exists():
                for unfinished in folder.glob(f"{source.stem}.*"):
                    unfinished.unlink()
        return fem.form(form, jit_options={"cache_dir": folder})


def compile_by_rule(form: ufl.Form) -> list[fem.Form]:
    """Forms that sum to ``form``, each with one quadrature rule for a type of integral.

    Within a kernel, FFCx 0.11 reuses what it computed for a one-point rule at the points of
    later rules.
    """
    rules: dict[str, dict[str, int]] = defaultdict(dict)
    groups = defaultdict(list)
    for integral in form.integrals():
        known, metadata = rules[integral.integral_type()], integral.metadata()
        rule = repr([(key, np.asarray(metadata[key]).tolist()) for key in sorted(metadata)])
        groups[known.setdefault(rule, len(known))].append(integral)
    return [compile_form(ufl.Form(group)) for group in groups.values()]


class LinearForm:
    """A form with a test function, or a functional, whose vector has one entry."""

    def __init__(self, form: ufl.Form) -> None:
        self._forms = compile_by_rule(form)

    def add_to(self, values: np.ndarray) -> None:
        for form in self._forms:
            if form.rank:
                fem.assemble_vector(values, form)
            else:
                values += fem.assemble_scalar(form)


class BilinearForm:
    """A form with a matrix that is allocated once, and filled once unless it ``varies``."""

    def __init__(self, form: ufl.Form, varies: bool = False) -> None:
        self._forms, self._varies = compile_by_rule(form), varies
        first, *others = self._forms
        pattern = fem.create_sparsity_pattern(first)
        for other in others:
            fem.build_sparsity_pattern(pattern, other)
        pattern.finalize()
        rows, columns = (space.dofmap.index_map_bs for space in first.function_spaces)
        # Entries go in faster as whole blocks.
        kind = "baij" if rows == columns > 1 else "aij"
        self._matrix = cpp.la.petsc.create_matrix(first.mesh.comm, pattern, kind)

    def assemble(self) -> sp.csr_array:
        if self._varies or not self._matrix.isAssembled():
            self._matrix.zeroEntries()
            for form in self._forms:
                petsc.assemble_matrix(self._matrix, form)
            self._matrix.assemble()
        return scipy_matrix(self._matrix)


@exclusive
def assemble_matrix(form: ufl.Form) -> sp.csr_array:
    return BilinearForm(form).assemble()


def assemble_vector(form: ufl.Form) -> np.ndarray:
    values = np.zeros(vector_size(form))
    LinearForm(form).add_to(values)
    return values


def vector_size(form: ufl.Form) -> int:
    """The number of dofs of the test function, or one for a functional."""
    if not form.arguments():
        return 1
    dofmap = form.arguments()[0].ufl_function_space().dofmap
    return dofmap.index_map.size_local * dofmap.index_map_bs


def values_of(coefficient: Coefficient) -> np.ndarray:
    """A flat, writable view of the coefficient's values."""
    is_function = isinstance(coefficient, fem.Function)
    return coefficient.x.array if is_function else coefficient.value.reshape(-1)


def sample_at(fields: Fields, index: int) -> Sample:
    return {name: values[index].numpy() for name, values in fields.items()}


class Assembler:
    """It works on copies of the unknowns and inputs, so the user's own keep their values.

    Attributes:
        copies: Those copies, by name.
        forms: The residual's blocks, written in them.
        derivatives: The Jacobian's blocks, row by row.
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
        self.copies = {
            name: fem.Function(original.function_space)
            if isinstance(original, fem.Function)
            else fem.Constant(domain, original.value.copy())
            for name, original in (unknowns | inputs).items()
        }
        self._unknowns = [self.copies[name] for name in unknowns]
        self._replacements = {c: self.copies[name] for name, c in (unknowns | inputs).items()}
        self.forms = [self._on_copies(form) for form in forms]
        self.derivatives = [
            [_derivative(form, unknown) for unknown in self._unknowns] for form in self.forms
        ]
        self._preconditioning = preconditioning and [
            [None if form is None else self._on_copies(form) for form in row]
            for row in preconditioning
        ]
        blocks = [form for row in self.derivatives for form in row if form is not None]
        self.jacobian_reads = {name for form in blocks for name in self._reads(form)}
        self.is_linear = self.jacobian_reads.isdisjoint(unknowns)

    def _reads(self, form: ufl.Form) -> set[str]:
        read = {*form.coefficients(), *form.constants()}
        return {name for name, copy in self.copies.items() if copy in read}

    def _on_copies(self, form: ufl.Form) -> ufl.Form:
        plain = {a: ufl.Argument(a.ufl_function_space(), a.number()) for a in form.arguments()}
        return ufl.replace(form, self._replacements | plain)

    @cached_property
    def _compiled_forms(self) -> list[LinearForm]:
        return [LinearForm(form) for form in self.forms]

    @cached_property
    def _compiled_jacobian(self) -> list[list[BilinearForm | None]]:
        return _compile(self.derivatives, lambda form: bool(self._reads(form)))

    @cached_property
    def _compiled_preconditioning(self) -> list[list[BilinearForm | None]]:
        # Its coefficients are not frozen, so any may have changed.
        return _compile(self._preconditioning or [], lambda form: True)

    def set_inputs(self, inputs: Sample) -> None:
        for name, values in inputs.items():
            values_of(self.copies[name])[:] = values

    def _set_state(self, state: np.ndarray) -> None:
        start = 0
        for unknown in self._unknowns:
            values = values_of(unknown)
            values[:] = state[start : start + values.size]
            start += values.size

    def residual(self, state: np.ndarray) -> np.ndarray:
        """The stacked residual, with no boundary conditions."""
        self._set_state(state)
        rows = [np.zeros(values_of(unknown).size) for unknown in self._unknowns]
        for values, form in zip(rows, self._compiled_forms, strict=True):
            form.add_to(values)
        return np.concatenate(rows)

    def jacobian_arguments(self, state: np.ndarray) -> list[np.ndarray]:
        """Copies of the values that determine the Jacobian."""
        self._set_state(state)
        return [values_of(self.copies[name]).copy() for name in sorted(self.jacobian_reads)]

    def jacobian(self, state: np.ndarray) -> sp.csr_array:
        self._set_state(state)
        return self._matrix(self._compiled_jacobian)

    def preconditioning_matrix(self, state: np.ndarray) -> sp.csr_array | None:
        self._set_state(state)
        return self._matrix(self._compiled_preconditioning) if self._preconditioning else None

    def _matrix(self, blocks: list[list[BilinearForm | None]]) -> sp.csr_array:
        sizes = [values_of(unknown).size for unknown in self._unknowns]
        rows = [
            [
                sp.csr_array((height, width)) if block is None else block.assemble()
                for block, width in zip(row, sizes, strict=True)
            ]
            for row, height in zip(blocks, sizes, strict=True)
        ]
        return rows[0][0] if len(rows) == 1 else sp.block_array(rows, format="csr")


def _compile(blocks: Blocks, varies: Callable[[ufl.Form], bool]) -> list[list[BilinearForm | None]]:
    return [[None if a is None else BilinearForm(a, varies(a)) for a in row] for row in blocks]


def _derivative(form: ufl.Form, unknown: fem.Function) -> ufl.Form | None:
    trial = ufl.TrialFunction(unknown.function_space)
    block = expand_derivatives(ufl.derivative(form, unknown, trial))
    return block if isinstance(block, ufl.Form) and not block.empty() else None
