"""DOLFINx's assembly, as SciPy matrices and NumPy vectors."""

import fcntl
from collections import defaultdict

import numpy as np
import scipy.sparse as sp
import ufl
from dolfinx import cpp, fem, jit
from dolfinx.fem import petsc

from fxpils.preconditioners.lock import exclusive
from fxpils.preconditioners.petsc import scipy_matrix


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
