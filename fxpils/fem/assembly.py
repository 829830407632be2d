"""DOLFINx's assembly, as SciPy matrices and NumPy vectors."""

import numpy as np
import scipy.sparse as sp
import ufl
from dolfinx import fem


def compile_form(form: ufl.Form) -> fem.Form:
    """The one place where fxpils calls the form compiler."""
    return fem.form(form)


def assemble_matrix(form: fem.Form) -> sp.csr_array:
    return sp.csr_array(fem.assemble_matrix(form).to_scipy().tocsr(), copy=True)


def assemble_vector(form: fem.Form) -> np.ndarray:
    return fem.assemble_vector(form).array.copy()
