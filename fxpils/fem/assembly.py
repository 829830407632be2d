"""DOLFINx's assembly, as SciPy matrices and NumPy vectors."""

import fcntl

import numpy as np
import scipy.sparse as sp
import ufl
from dolfinx import fem, jit
from dolfinx.fem import petsc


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


def assemble_matrix(form: fem.Form) -> sp.csr_array:
    matrix = petsc.assemble_matrix(form)
    matrix.assemble()
    starts, columns, values = matrix.getValuesCSR()
    shape = matrix.getSize()
    matrix.destroy()
    return sp.csr_array((values, columns, starts), shape)


def assemble_vector(form: fem.Form) -> np.ndarray:
    return fem.assemble_vector(form).array.copy()
