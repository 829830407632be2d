"""DOLFINx's assembly, as SciPy matrices and NumPy vectors."""

import numpy as np
import scipy.sparse as sp
import ufl
from dolfinx import fem
from dolfinx.fem import petsc


def compile_form(form: ufl.Form) -> fem.Form:
    """The one place where fxpils calls the form compiler."""
    return fem.form(form)


def assemble_matrix(form: fem.Form) -> sp.csr_array:
    matrix = petsc.assemble_matrix(form)
    matrix.assemble()
    starts, columns, values = matrix.getValuesCSR()
    shape = matrix.getSize()
    matrix.destroy()
    return sp.csr_array((values, columns, starts), shape)


def assemble_vector(form: fem.Form) -> np.ndarray:
    return fem.assemble_vector(form).array.copy()
