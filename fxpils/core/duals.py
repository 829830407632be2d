"""Least-squares coefficients of a field in a few shapes."""

import numpy as np
import scipy.sparse as sp

from fxpils.core.spaces import Layout


def duals_of(shapes: np.ndarray, norm: sp.csr_array) -> np.ndarray:
    """The rows whose products with a field are its coefficients in those of ``shapes``."""
    weighted = shapes @ norm
    gram = weighted @ shapes.T
    units = np.sqrt(np.diag(gram))
    units = np.where(units > 0, units, 1)[:, None]
    return (
        np.linalg.pinv(gram / units / units.T, 1e-13, hermitian=True) @ (weighted / units) / units
    )


def mean_square(view: Layout, read: np.ndarray | None = None) -> sp.csr_array:
    """The matrix of the sum of each part's mean square, on the values that are ``read``."""
    total = sum(part.spread(part.mass / part.mass.sum(), view.size) for part in view.parts)
    if read is None or read.all():
        return sp.csr_array(total)
    # Not lumped, or a projection would lose the mean of a field of a higher degree.
    kept = sp.diags_array(1.0 * read)
    total = sp.csr_array(kept @ total @ kept)
    return total / (total.sum() or 1)
