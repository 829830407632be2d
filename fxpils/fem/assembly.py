"""DOLFINx's assembly, as SciPy matrices and NumPy vectors."""

import fcntl

import numpy as np
import scipy.sparse as sp
import ufl
from dolfinx import fem, jit
from dolfinx.fem import petsc

from fxpils.preconditioners.petsc import scipy_matrix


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


class BilinearForm:
    """A form with a matrix that is allocated once, and filled once unless it ``varies``."""

    def __init__(self, form: ufl.Form, varies: bool = False) -> None:
        self._form, self._varies = compile_form(form), varies
        rows, columns = (space.dofmap.index_map_bs for space in self._form.function_spaces)
        # Entries go in faster as whole blocks.
        self._matrix = petsc.create_matrix(self._form, "baij" if rows == columns > 1 else "aij")

    def assemble(self) -> sp.csr_array:
        if self._varies or not self._matrix.isAssembled():
            self._matrix.zeroEntries()
            petsc.assemble_matrix(self._matrix, self._form)
            self._matrix.assemble()
        return scipy_matrix(self._matrix)


def assemble_matrix(form: ufl.Form) -> sp.csr_array:
    return BilinearForm(form).assemble()


def assemble_vector(form: fem.Form) -> np.ndarray:
    return fem.assemble_vector(form).array.copy()
