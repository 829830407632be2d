"""DOLFINx's assembly, as SciPy matrices and NumPy vectors."""

import fcntl
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import torch
import ufl
from dolfinx import common, cpp, fem, graph, jit, la
from ufl.algorithms import expand_derivatives, extract_type

from fxpils.core.protocols import Sample
from fxpils.forms.displacement import Displacement
from fxpils.forms.measures import (
    EntityMaps,
    by_mesh,
    cells_in,
    entities_of,
    link,
    mesh_of,
    other_meshes,
    restricted,
)
from fxpils.solvers.petsc import exclusive

type Coefficient = fem.Function | fem.Constant
type Variable = Coefficient | Displacement

Blocks = Sequence[Sequence[ufl.Form | None]]


@exclusive
def compile_form(form: ufl.Form, entity_maps: EntityMaps = ()) -> fem.Form:
    """The one place where fxpils calls the form compiler.

    FFCx's own lock is a file that outlives a killed job, and it waits ten seconds at most. So
    each form has a folder in the cache, with a lock that dies with its process.
    """
    for other in other_meshes(form):
        link(other, mesh_of(form), entity_maps)
    folder = jit.get_options()["cache_dir"] / "fxpils" / form.signature()[:32]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for source in folder.glob("*.c"):
            if not source.with_suffix(".c.cached").exists():
                for unfinished in folder.glob(f"{source.stem}.*"):
                    unfinished.unlink()
        return fem.form(
            form, np.float64, jit_options={"cache_dir": folder}, entity_maps=entity_maps
        )


def compile_by_rule(form: ufl.Form, entity_maps: EntityMaps) -> list[fem.Form]:
    """Forms that sum to ``form``, each with one mesh and one rule for a type of integral.

    Within a kernel, FFCx 0.11 reuses what it computed for a one-point rule at the points of
    later rules.
    """
    rules: dict[str, dict[str, int]] = defaultdict(dict)
    groups = defaultdict(list)
    for integral in form.integrals():
        known, metadata = rules[integral.integral_type()], integral.metadata()
        rule = repr([(key, np.asarray(metadata[key]).tolist()) for key in sorted(metadata)])
        groups[known.setdefault(rule, len(known))].append(integral)
    parts = [part for group in groups.values() for part in by_mesh(ufl.Form(group))]
    parts = [_within_submeshes(_with_own_constants(part), entity_maps) for part in parts]
    return [compile_form(part, entity_maps) for part in parts]


def _with_own_constants(form: ufl.Form) -> ufl.Form:
    """FFCx fails on a Constant of a mesh of another dimension, so share its value with a twin."""
    domain, twins = form.ufl_domain(), {}
    for constant in form.constants():
        if constant.ufl_domain() != domain:
            twins[constant] = fem.Constant(domain, constant.value)
            twins[constant]._cpp_object = constant._cpp_object
    return ufl.replace(form, twins) if twins else form


def _within_submeshes(form: ufl.Form, entity_maps: EntityMaps) -> ufl.Form:
    """Make test and trial functions zero outside their submeshes.

    DOLFINx would crash there, or on one side of a facet add to the wrong entries of a matrix.
    """
    domain, arguments = mesh_of(form), form.arguments()
    meshes = [argument.ufl_function_space().mesh for argument in arguments]
    if all(other.ufl_domain() == domain.ufl_domain() for other in meshes):
        return form
    regions: dict[str, list[tuple[int, np.ndarray]]] = defaultdict(list)

    def over(entities: np.ndarray, integral: ufl.Integral) -> ufl.Integral:
        listed = regions[integral.integral_type()]
        listed.append((len(listed), entities.astype(np.int32).ravel()))
        return integral.reconstruct(subdomain_id=len(listed) - 1, subdomain_data=listed)

    integrals = []
    for integral in restricted(form).integrals():
        kind, data = integral.integral_type(), integral.subdomain_data()
        tags = np.atleast_1d(integral.subdomain_id()).tolist()
        entities = np.vstack([entities_of(domain, kind, tag, data) for tag in tags])
        absent = np.stack([cells_in(x, domain, entities, entity_maps) < 0 for x in meshes], axis=1)
        for case in np.unique(absent[~absent.all(axis=2).any(axis=1)], axis=0):
            part = _without(integral, {(arguments[i], "+-"[j]) for i, j in np.argwhere(case)})
            if not isinstance(part.integrand(), ufl.classes.Zero):
                integrals.append(over(entities[(absent == case).all(axis=(1, 2))], part))
    return ufl.Form(integrals or [over(np.empty(0), form.integrals()[0])])


def _without(integral: ufl.Integral, absent: set[tuple[ufl.Argument, str]]) -> ufl.Integral:
    """The integral with zeros for some arguments on one side, and for their derivatives."""
    zeros = {
        x: ufl.zero(x.ufl_shape)
        for x in extract_type(integral, ufl.classes.Restricted)
        if any((argument, x.side()) in absent for argument in extract_type(x, ufl.Argument))
    }
    return integral.reconstruct(integrand=ufl.replace(integral.integrand(), zeros))


class LinearForm:
    """A form with a test function, or a functional, whose vector has one entry."""

    def __init__(self, form: ufl.Form, entity_maps: EntityMaps) -> None:
        self._forms = compile_by_rule(form, entity_maps)

    def add_to(self, values: np.ndarray) -> None:
        for form in self._forms:
            if form.rank:
                fem.assemble_vector(values, form)
            else:
                values += fem.assemble_scalar(form)


class BilinearForm:
    """A form with a matrix that is allocated once, and filled once unless it ``varies``."""

    def __init__(self, form: ufl.Form, entity_maps: EntityMaps, varies: bool = False) -> None:
        self._forms, self._varies = compile_by_rule(_assemblable(form), entity_maps), varies
        first, *others = self._forms
        pattern = fem.create_sparsity_pattern(first)
        for other in others:
            fem.build_sparsity_pattern(pattern, other)
        pattern.finalize()
        self._matrix, self._is_filled = la.matrix_csr(pattern, dtype=np.float64), False
        # Entries go in as whole blocks. Converting their positions once tells their order by rows.
        self._matrix.data[:] = np.arange(self._matrix.data.size)
        self._pattern = sp.csr_array(self._matrix.to_scipy(), copy=True)
        self._pattern.data = self._pattern.data.astype(np.intp)

    def assemble(self) -> sp.csr_array:
        if self._varies or not self._is_filled:
            self._matrix.data[:] = 0
            for form in self._forms:
                fem.assemble_matrix(self._matrix, form)
            self._is_filled = True
        pattern = self._pattern
        arrays = self._matrix.data[pattern.data], pattern.indices.copy(), pattern.indptr.copy()
        return sp.csr_array(arrays, pattern.shape)


def _assemblable(form: ufl.Form) -> ufl.Form:
    """From Python, DOLFINx fills its matrices with small square blocks only."""
    rows, columns = (argument.ufl_function_space().dofmap.bs for argument in form.arguments())
    if rows == columns <= 3:
        return form
    plain = {
        a: ufl.Argument(_unblocked(a.ufl_function_space()), a.number()) for a in form.arguments()
    }
    return ufl.replace(form, plain)


def _unblocked(space: fem.FunctionSpace) -> fem.FunctionSpace:
    """The same space with the same numbering, whose dofmap lists each dof on its own."""
    dofmap, domain = space.dofmap, space.mesh
    cells = graph.adjacencylist(cell_dofs(space))._cpp_object
    indices = common.IndexMap(domain.comm, dofmap.index_map.size_local * dofmap.index_map_bs)
    plain = cpp.fem.DofMap(dofmap.dof_layout, indices, 1, cells, 1)
    inner = cpp.fem.FunctionSpace_float64(domain._cpp_object, space.element._cpp_object, plain)
    return fem.FunctionSpace(domain, space.ufl_element(), inner)


def assemble_matrix(form: ufl.Form, entity_maps: EntityMaps = ()) -> sp.csr_array:
    return BilinearForm(form, entity_maps).assemble()


def assemble_vector(form: ufl.Form, entity_maps: EntityMaps = ()) -> np.ndarray:
    values = np.zeros(vector_size(form))
    LinearForm(form, entity_maps).add_to(values)
    return values


def cell_dofs(space: fem.FunctionSpace) -> np.ndarray:
    """Each cell's positions in ``Function.x.array``, with blocks unrolled."""
    cells, block = space.dofmap.list, space.dofmap.bs
    return (cells[:, :, None] * block + np.arange(block, dtype=cells.dtype)).reshape(len(cells), -1)


def vector_size(form: ufl.Form) -> int:
    """The number of dofs of the test function, or one for a functional."""
    if not form.arguments():
        return 1
    dofmap = form.arguments()[0].ufl_function_space().dofmap
    return dofmap.index_map.size_local * dofmap.index_map_bs


def values_of(coefficient: Variable) -> np.ndarray:
    """A flat, writable view of the coefficient's values."""
    if isinstance(coefficient, fem.Function):
        return coefficient.x.array
    return coefficient.value.reshape(-1)


class Assembler:
    """It works on copies of the unknowns and inputs, so the user's own keep their values.

    With a ``displacement``, it moves the mesh for each assembly, and puts it back.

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
        entity_maps: EntityMaps = (),
        displacement: Displacement | None = None,
    ) -> None:
        self._entity_maps, self._displacement = entity_maps, displacement
        self._moved = displacement.applied if displacement else nullcontext
        self.copies = {
            name: fem.Function(original.function_space, dtype=np.float64)
            if isinstance(original, fem.Function)
            else fem.Constant(original.ufl_domain(), np.array(original.value, np.float64))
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
        moving = self._displacement.motion.supports if self._displacement else ()
        return {name for name, copy in self.copies.items() if copy in read or name in moving}

    def _on_copies(self, form: ufl.Form) -> ufl.Form:
        plain = {a: ufl.Argument(a.ufl_function_space(), a.number()) for a in form.arguments()}
        return ufl.replace(form, self._replacements | plain)

    @cached_property
    def _compiled_forms(self) -> list[LinearForm]:
        return [LinearForm(form, self._entity_maps) for form in self.forms]

    @cached_property
    def _compiled_jacobian(self) -> list[list[BilinearForm | None]]:
        return self._compile(self.derivatives, lambda form: bool(self._reads(form)))

    @cached_property
    def _compiled_preconditioning(self) -> list[list[BilinearForm | None]]:
        # Its coefficients are not frozen, so any may have changed.
        return self._compile(self._preconditioning or [], lambda form: True)

    def _compile(
        self, blocks: Blocks, varies: Callable[[ufl.Form], bool]
    ) -> list[list[BilinearForm | None]]:
        return [
            [None if a is None else BilinearForm(a, self._entity_maps, varies(a)) for a in row]
            for row in blocks
        ]

    def set_inputs(self, inputs: Sample) -> None:
        for name, values in inputs.items():
            values_of(self.copies[name])[:] = values
        if displacement := self._displacement:
            fields = {name: torch.tensor(values_of(c))[None] for name, c in self.copies.items()}
            values_of(displacement)[:] = displacement.motion(fields)[0].numpy()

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
        forms = self._compiled_forms
        with self._moved():
            for values, form in zip(rows, forms, strict=True):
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
        with self._moved():
            rows = [
                [
                    sp.csr_array((height, width)) if block is None else block.assemble()
                    for block, width in zip(row, sizes, strict=True)
                ]
                for row, height in zip(blocks, sizes, strict=True)
            ]
        return rows[0][0] if len(rows) == 1 else sp.block_array(rows, format="csr")


def _derivative(form: ufl.Form, unknown: fem.Function) -> ufl.Form | None:
    trial = ufl.TrialFunction(unknown.function_space)
    block = expand_derivatives(ufl.derivative(restricted(form), unknown, trial))
    return block if isinstance(block, ufl.Form) and not block.empty() else None
