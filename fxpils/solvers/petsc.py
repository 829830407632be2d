"""The bridge: any linear PETSc solver as a map on batches, with its true transpose."""

import functools
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

import numpy as np
import scipy.sparse as sp
from petsc4py import PETSc
from torch import Tensor

from fxpils.core.maps import Chain, LinearMap, SparseMap, Table, TwoWayMap, through_numpy
from fxpils.core.system import Auxiliary
from fxpils.errors import InputError
from fxpils.solvers.cycles import Cycle, Direct, Level
from fxpils.solvers.spectrum import Inspector

P = ParamSpec("P")

_LOCK = threading.RLock()  # PETSc is not thread-safe, not even across objects.

_prefixes = (f"fxpils_{number}_" for number in itertools.count())
# Multigrid sets up a quarter faster with this product, whose option PETSc reads without a prefix.
_UNPREFIXED = {"matptap_via": "rap"}

_PETSC_ERR_MEM = 55
# MUMPS's INFOG(1) when its own estimate of the workspace was too low, and when memory ran out.
_LOW_ESTIMATE, _NO_MEMORY = (-8, -9, -11, -14, -17, -20), (-5, -7, -13, -19)
_WORKSPACE = 14  # MUMPS's control for the percentage that it adds to that estimate.
_MOST_RETRIES = 6

HAS_HYPRE, HAS_CHOLMOD = map(PETSc.Sys.hasExternalPackage, ("hypre", "suitesparse"))

LARGEST_COARSE_LEVEL = 2000  # Its inverse is held as full matrices.


def exclusive[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """``function``, run while no other thread is in an exclusive one."""

    @functools.wraps(function)
    def locked(*args: P.args, **kwargs: P.kwargs) -> T:
        with _LOCK:
            return function(*args, **kwargs)

    return locked


class PetscSolver:
    """A PETSc ``KSP`` for a SciPy matrix. It applies its preconditioner once unless told more.

    Args:
        matrix: The matrix to precondition.
        options: PETSc options without the leading dash, as DOLFINx takes them.
        block_size: The number of components at each node.
        near_nullspace: ``(modes, dofs)``, the low-energy modes that multigrid has to preserve.
        prolongations: For PCMG, the map to each level from the next coarser one, finest first.
        auxiliary: For hypre's AMS and ADS, their maps.

    Attributes:
        ksp: The solver, under an options prefix of its own.
        unused_options: The options that PETSc never read.
    """

    @exclusive
    def __init__(
        self,
        matrix: sp.csr_array,
        options: Mapping[str, Any],
        block_size: int = 1,
        near_nullspace: np.ndarray | None = None,
        prolongations: Sequence[sp.csr_array] | None = None,
        auxiliary: Auxiliary | None = None,
    ) -> None:
        operator = petsc_matrix(matrix, block_size)
        if near_nullspace is not None:
            basis = np.linalg.qr(near_nullspace.T)[0].T.astype(PETSc.ScalarType, order="C")
            vectors = [PETSc.Vec().createWithArray(row, comm=PETSc.COMM_SELF) for row in basis]
            operator.setNearNullSpace(PETSc.NullSpace().create(False, vectors, PETSc.COMM_SELF))
        self._x, self._y = operator.createVecs()
        self.ksp = PETSc.KSP().create(PETSc.COMM_SELF)
        self.ksp.setOptionsPrefix(next(_prefixes))
        self.ksp.setOperators(operator)
        self.ksp.setType("preonly")
        if prolongations is not None:
            pc = self.ksp.getPC()
            pc.setType("mg")
            pc.setMGLevels(len(prolongations) + 1)
            for level, prolongation in enumerate(reversed(prolongations), start=1):
                pc.setMGInterpolation(level, _aij(prolongation))
        if auxiliary:
            _set_auxiliary(self.ksp.getPC(), auxiliary)
        self._set_up(options)
        pc = self.ksp.getPC()
        if pc.getType() in ("gamg", "mg"):
            # PETSc restricts by a product with the transpose, which is slower than with a copy.
            for level in range(1, pc.getMGLevels()):
                pc.setMGRestriction(level, pc.getMGInterpolation(level).transpose(PETSc.Mat()))
        direct = (self.ksp.getType(), pc.getType()) == ("preonly", "lu")
        self._solves_blocks = direct and pc.getFactorSolverType() == "mumps" and not self.failed

    def _set_up(self, options: Mapping[str, Any]) -> None:
        prefix = self.ksp.getOptionsPrefix()
        database = PETSc.Options()
        entries = {name: value for name, value in _UNPREFIXED.items() if name not in database}
        entries |= {prefix + name: value for name, value in options.items()}
        for name, value in entries.items():
            database[name] = value
        try:
            self.ksp.setFromOptions()
            self.ksp.setUp()
            ensure_workspace(self.ksp.getPC())
            # Nested solvers read their options on first use.
            self._x.set(1.0)
            self.ksp.getPC().apply(self._x, self._y)
            self.unused_options = [name for name in options if not database.used(prefix + name)]
        except PETSc.Error as error:
            check_memory(self.ksp.getPC(), error.ierr)
            cause = str(error).splitlines()[-1].removeprefix("[0] ")
            raise InputError(f"PETSc cannot set up {dict(options)}: {cause}") from error
        finally:
            for name in entries:
                del database[name]

    @property
    def failed(self) -> bool:
        """Whether the set-up broke down, as a factorisation does on a zero pivot."""
        return self.ksp.getPC().getFailedReason() != 0

    @exclusive
    def solve(self, rows: np.ndarray, transpose: bool = False) -> np.ndarray:
        """The solver applied to each row. PETSc reads and writes the arrays in place."""
        solve = self.ksp.solveTranspose if transpose else self.ksp.solve
        # A complex build of PETSc gets the same real problem, with imaginary parts of zero.
        rows = np.require(rows, PETSc.ScalarType, ["C", "W"])
        results = np.empty_like(rows)
        if len(rows) > 1 and self._solves_blocks:
            # One pass over the factors serves the batch. Multigrid gains nothing that way.
            blocks = as_block(rows), as_block(results)
            (self.ksp.matSolveTranspose if transpose else self.ksp.matSolve)(*blocks)
            return np.ascontiguousarray(results.real)
        for row, result in zip(rows, results, strict=True):
            self._x.placeArray(row)
            self._y.placeArray(result)
            try:
                solve(self._x, self._y)
            finally:
                self._x.resetArray()
                self._y.resetArray()
        return np.ascontiguousarray(results.real)


class PetscMap(TwoWayMap):
    """A PETSc solver that has been shown to be linear and to have a true transpose.

    Attributes:
        solver: The solver.
        inspector: What has shown that.
        symmetric: Whether it is its own transpose.
    """

    def __init__(self, solver: PetscSolver, inspector: Inspector) -> None:
        self.solver, self.inspector = solver, inspector
        if solver.failed:
            raise InputError(
                "The preconditioner's set-up broke down on a zero pivot. For a saddle point use "
                "preconditioner='auto' or 'lu'."
            )
        inspector.check_linear(self.apply)
        # BoomerAMG's own transpose is wrong by several percent, though its cycle is symmetric.
        self.symmetric = inspector.is_transpose(self.apply, self.apply)
        try:
            if not self.symmetric:
                inspector.check_transpose(self.apply, self.apply_transpose)
        except PETSc.Error as error:
            raise InputError(
                "PETSc has no transpose for this preconditioner, so it cannot be differentiated. "
                "Use 'gamg', 'hypre' or 'lu', or options that make it symmetric."
            ) from error

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        transpose = transpose and not self.symmetric
        return through_numpy(lambda rows: self.solver.solve(rows, transpose), x)


def _set_auxiliary(pc: PETSc.PC, maps: Auxiliary) -> None:
    if not HAS_HYPRE:
        raise InputError(
            "This build of PETSc lacks hypre, and so its cycles for H(curl) and H(div). Use "
            "preconditioner='lu', or a real build, which takes complex forms too."
        )
    pc.setType("hypre")
    pc.setHYPREType("ams" if maps.curl is None else "ads")
    pc.setHYPREDiscreteGradient(_aij(maps.gradient))
    if maps.curl is not None:
        pc.setHYPREDiscreteCurl(_aij(maps.curl))
        # PETSc insists on coordinates, which hypre does not read when it has the maps.
        pc.setCoordinates(np.zeros((maps.gradient.shape[1], 3)))
    to_faces = None if maps.to_faces is None else _aij(maps.to_faces)
    dimension = maps.to_edges.shape[1] // maps.gradient.shape[1]
    pc.setHYPRESetInterpolations(dimension, to_faces, None, _aij(maps.to_edges), None)


def ensure_workspace(pc: PETSc.PC) -> None:
    """Repeat a set-up with more workspace, for as long as MUMPS's delayed pivots overflow it."""
    database, option = PETSc.Options(), f"{pc.getOptionsPrefix()}mat_mumps_icntl_{_WORKSPACE}"
    for _ in range(_MOST_RETRIES):
        if _mumps_status(pc) not in _LOW_ESTIMATE:
            break
        extra = 2 * max(pc.getFactorMatrix().getMumpsIcntl(_WORKSPACE), 50)
        operators = pc.getOperators()
        pc.reset()  # Factors that have failed in this way stay failed.
        pc.setOperators(*operators)
        pc.setFactorSetUpSolverType()
        pc.getFactorMatrix().setMumpsIcntl(_WORKSPACE, extra)
        if option in database:  # It takes precedence.
            database[option] = extra
        pc.setUp()
    check_memory(pc)


def check_memory(pc: PETSc.PC, error_code: int = 0) -> None:
    """Refuse to go on if it was for want of memory that ``pc`` failed or raised that code."""
    if error_code == _PETSC_ERR_MEM or _mumps_status(pc) in (*_LOW_ESTIMATE, *_NO_MEMORY):
        raise InputError(
            f"The solver ran out of memory on {pc.getOperators()[0].getSize()[0]:,} unknowns. Use "
            "a coarser mesh, fewer ranks on each node or a job with more memory."
        )


def _mumps_status(pc: PETSc.PC) -> int:
    is_mumps = pc.getType() in ("lu", "cholesky") and pc.getFactorSolverType() == "mumps"
    return pc.getFactorMatrix().getMumpsInfog(1) if is_mumps else 0


def as_block(rows: np.ndarray) -> PETSc.Mat:
    """A contiguous array's rows as the columns of a matrix that shares its memory."""
    return PETSc.Mat().createDense(rows.shape[::-1], array=rows.ravel(), comm=PETSc.COMM_SELF)


def scipy_matrix(matrix: PETSc.Mat) -> sp.csr_array:
    starts, columns, entries = matrix.getValuesCSR()
    return sp.csr_array((np.ascontiguousarray(entries.real), columns, starts), matrix.getSize())


def petsc_matrix(matrix: sp.csr_array, block_size: int = 1) -> PETSc.Mat:
    matrix = sp.csr_array(matrix)
    matrix.sum_duplicates()
    # PETSc's factorisations and smoothers want every diagonal entry stored, even a zero.
    rows = np.repeat(np.arange(matrix.shape[0], dtype=matrix.indptr.dtype), np.diff(matrix.indptr))
    lacking = np.ones(matrix.shape[0], bool)
    lacking[rows[rows == matrix.indices]] = False
    if lacking.any():
        places = matrix.indptr[:-1][lacking]
        data = np.insert(matrix.data, places, 0)
        columns = np.insert(matrix.indices, places, np.flatnonzero(lacking))
        starts = matrix.indptr + np.append(0, lacking.cumsum())
        matrix = sp.csr_array((data, columns, starts), matrix.shape)
    return _aij(matrix, block_size)


def _aij(matrix: sp.csr_array, block_size: int = 1) -> PETSc.Mat:
    matrix = matrix if matrix.has_sorted_indices else matrix.sorted_indices()
    arrays = (matrix.indptr.astype(PETSc.IntType), matrix.indices.astype(PETSc.IntType))
    return PETSc.Mat().createAIJ(
        matrix.shape, bsize=block_size, csr=(*arrays, matrix.data), comm=PETSc.COMM_SELF
    )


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
    inverse_diagonal = diagonal.array.real.copy()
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
    return x.array.real.copy()


def _matrix(operator: PETSc.Mat) -> sp.csr_array:
    matrix = scipy_matrix(operator)
    matrix.eliminate_zeros()
    return matrix
