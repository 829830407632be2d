"""Copies a preconditioner out of PETSc, into plain data."""

import numpy as np
import scipy.sparse as sp
from petsc4py import PETSc

from fxpils.discrete.linear import LinearMap, SparseMap, Table
from fxpils.discrete.maps import Chain
from fxpils.errors import InputError
from fxpils.preconditioners.lock import exclusive
from fxpils.preconditioners.petsc import PetscMap, scipy_matrix
from fxpils.preconditioners.portable import Cycle, Direct, Level

LARGEST_COARSE_LEVEL = 2000  # Its inverse is held as full matrices.


@exclusive
def extract(bridge: PetscMap, portable: bool) -> LinearMap:
    """What ``replay`` makes of a PETSc solver."""
    pc = bridge.solver.ksp.getPC()
    copy: LinearMap | None = None
    if pc.getType() in ("gamg", "mg"):
        copy = _cycle(pc)
    elif portable and pc.getType() in ("lu", "cholesky"):
        copy = Direct(_matrix(pc.getOperators()[1]))
    # Other cycles, smoothers and outer iterations all show in this one comparison.
    if copy and bridge.inspector.agree(bridge.apply, copy.apply):
        return copy
    if portable:
        raise InputError(
            f"PETSc's '{pc.getType()}' preconditioner with these options cannot be saved: only "
            "factorisations and V-cycles with Jacobi, Richardson or Chebyshev smoothing can. Use "
            "preconditioner='auto', 'gamg', 'gmg' or 'lu'."
        )
    return bridge


def _cycle(pc: PETSc.PC) -> Cycle | None:
    coarse = pc.getMGCoarseSolve()
    size = coarse.getOperators()[0].getSize()[0]
    numbers = range(pc.getMGLevels() - 1, 0, -1)
    jacobi = all(pc.getMGSmoother(n).getPC().getType() == "jacobi" for n in numbers)
    if size > LARGEST_COARSE_LEVEL or not jacobi:
        return None
    levels = [_level(pc.getMGSmoother(n), pc.getMGInterpolation(n)) for n in numbers]
    # In this basis a null space's huge inverse stays in one column, and swamps no other.
    basis = np.linalg.svd(_matrix(coarse.getOperators()[0]).toarray())[0].T
    responses = np.stack([_solve(coarse, vector) for vector in basis], axis=1)
    return Cycle(levels, Chain([SparseMap(basis), SparseMap(responses)]))


def _level(smoother: PETSc.KSP, prolongation: PETSc.Mat) -> Level:
    """PETSc keeps its Chebyshev bounds to itself, so the polynomial is fitted to one response."""
    operator = smoother.getOperators()[0]
    matrix, (ones, diagonal) = _matrix(operator), operator.createVecs()
    ones.set(1.0)
    smoother.getPC().apply(ones, diagonal)
    inverse_diagonal = diagonal.array.copy()
    weights = np.abs(inverse_diagonal) ** -0.5
    residual = weights * np.random.default_rng(0).standard_normal(len(weights))
    powers = [inverse_diagonal * residual]
    for _ in range(smoother.getTolerances()[3] - 1):
        powers.append(inverse_diagonal * (matrix @ powers[-1]))
    fit = np.linalg.lstsq(
        (weights * np.stack(powers[::-1])).T, weights * _solve(smoother, residual)
    )
    return Level(
        SparseMap(matrix),
        Table(inverse_diagonal),
        fit[0].tolist(),
        SparseMap(_matrix(prolongation)),
    )


def _solve(ksp: PETSc.KSP, right: np.ndarray) -> np.ndarray:
    x, b = ksp.getOperators()[0].createVecs()
    b.array[:] = right
    x.set(0.0)
    ksp.solve(b, x)
    return x.array.copy()


def _matrix(operator: PETSc.Mat) -> sp.csr_array:
    matrix = scipy_matrix(operator)
    matrix.eliminate_zeros()
    return matrix
