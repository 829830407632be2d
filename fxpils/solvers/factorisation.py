"""A direct solver that notices a singular matrix, and analyses a sparsity pattern only once."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from petsc4py import PETSc
from torch import Tensor

from fxpils.core import batches
from fxpils.core.maps import LinearMap, TwoWayMap, through_numpy
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.core.system import System, magnitudes
from fxpils.errors import InputError, SolveError
from fxpils.memory import LARGEST_FACTORISATION
from fxpils.solvers.adaptation import Linearize
from fxpils.solvers.methods import LU
from fxpils.solvers.metric import Metric
from fxpils.solvers.petsc import (
    HAS_CHOLMOD,
    as_block,
    check_memory,
    ensure_workspace,
    exclusive,
    petsc_matrix,
)

# How far a solve may miss a known solution. Cholesky does not pivot and reads only one triangle,
# so in any doubt it gives way to LU, which has the last word on singularity.
LARGEST_MISS = {"cholesky": 1e-7, "lu": 1e-3}
# On a larger plane mesh CHOLMOD spends more on its ordering than MUMPS does on the whole job.
LARGEST_FOR_CHOLMOD = 300_000
MINIMUM_FILL = (7, 2)  # MUMPS's control for the ordering, and its value.

Sizes = np.ndarray | float
"""A size for each part."""


def can_factorise(signature: Signature) -> bool:
    return signature.size <= LARGEST_FACTORISATION[signature.mesh.tdim]


class Inverse(ABC):
    """Solves with a Jacobian, on the residuals that a solution can explain."""

    def __init__(self, system: System) -> None:
        self.gauge = system.gauge
        self._noise = np.random.default_rng(0).standard_normal(len(system.free))
        self.update(system)

    def update(self, system: System) -> None:
        """Move on to another Jacobian with the same sparsity pattern."""
        if not np.isfinite(system.jacobian.data).all():
            raise SolveError("the Jacobian is NaN or infinite")
        self.system, self.weights = system, system.weights
        system.gauge = self.gauge  # Spares building it again.
        self._set_up()

    def size(self, vector: np.ndarray) -> float:
        """A norm of a correction that does not depend on the units of its parts."""
        return float(np.linalg.norm(self.weights * vector))

    def sizes(self, vector: np.ndarray) -> np.ndarray:
        """That norm of each part."""
        return self.system.norms(self.weights * vector)

    def uncertainty(self, state: np.ndarray) -> np.ndarray:
        """How the solution moves if each term of the equations at ``state`` errs by its own size.

        Times the machine's precision, this is the solution's rounding error.
        """
        terms = (magnitudes(self.system.jacobian) @ np.abs(state).T).T
        return self.approximate(np.atleast_2d(self._noise * terms)).reshape(state.shape)

    @abstractmethod
    def approximate(self, residuals: np.ndarray) -> np.ndarray:
        """The corrections for a batch, by one pass over the factors or one multigrid cycle."""

    @abstractmethod
    def _set_up(self) -> None: ...

    @abstractmethod
    def correction(self, residual: np.ndarray, *, negligible: Sizes = 0.0) -> np.ndarray:
        """The error that causes ``residual``; an inaccuracy of ``negligible`` sizes is allowed."""

    def _project_onto_range(self, residual: np.ndarray) -> np.ndarray:
        restrict = self.system.signature.restrict
        residual = restrict(residual)
        if self.gauge:
            residual -= restrict(residual @ self.gauge.modes.matrix @ self.gauge.means.matrix)
        return residual


class Factorisation(Inverse):
    """The exact inverse: Cholesky's factors of a definite Jacobian, and LU factors of any other."""

    @exclusive
    def __init__(self, system: System) -> None:
        self._matrix = petsc_matrix(system.jacobian)
        self._x, self._y = self._matrix.createVecs()
        self._factors: PETSc.PC | None = None
        super().__init__(system)

    def _set_up(self) -> None:
        regular = self.system.regular(pin=True)
        self._matrix.zeroEntries()
        self._matrix.setValuesCSR(
            regular.indptr.astype(PETSc.IntType, copy=False),
            regular.indices.astype(PETSc.IntType, copy=False),
            regular.data,
        )
        self._matrix.assemble()
        # Rows and columns of order one, whatever their units and the equation's sign.
        sign = np.sign(np.sign(regular.diagonal()).sum()) or 1.0
        self._rows = sign * self.weights / self.system.stiffness
        self._x.array[:], self._y.array[:] = self._rows, 1 / self.weights
        self._matrix.diagonalScale(self._x, self._y)
        probe = self._noise / self.weights
        image = regular @ probe
        for factors in self._candidates():
            self._factors = factors
            try:
                factors.setUp()
                ensure_workspace(factors)
                if not factors.getFailedReason():
                    missed = self.size(self._solve(image) - probe) / self.size(probe)
                    if missed < LARGEST_MISS[factors.getType()]:
                        return
            except PETSc.Error as error:  # CHOLMOD raises on a matrix that is not definite.
                check_memory(factors, error.ierr)
            factors.destroy()
        self._factors = None
        raise SolveError(
            "the problem is singular. Check that the boundary conditions hold every rigid "
            "motion, that each unknown has an equation everywhere, and that the initial "
            "values of a nonlinear problem's unknown give an invertible Jacobian"
        )

    def _candidates(self) -> Iterator[PETSc.PC]:
        """The last factorisation, whose analysis serves again, and then new ones."""
        if self._factors:
            if self._factors.getType() == "lu" or self._has_symmetric_couplings():
                yield self._factors
        elif (
            self._matrix.getDiagonal().min()[1] > 0
            and self._matrix.isSymmetric(1e-12)
            and self._has_symmetric_couplings()
        ):
            signature = self.system.signature
            is_large = signature.mesh.tdim < 3 and signature.size > LARGEST_FOR_CHOLMOD
            if is_large or not HAS_CHOLMOD:
                yield self._new("cholesky", "mumps", MINIMUM_FILL)
            else:
                yield self._new("cholesky", "cholmod")
        yield self._new("lu", "mumps", (14, LU.options["mat_mumps_icntl_14"]))

    def _has_symmetric_couplings(self) -> bool:
        """A coupling can be too weak to show in the probe, and yet be all that drives a part."""
        system = self.system
        return not system.couplings.any() or system.is_symmetric(self._rows * self.weights)

    def _new(self, kind: str, package: str, control: tuple[int, int] | None = None) -> PETSc.PC:
        factors = PETSc.PC().create(PETSc.COMM_SELF)
        factors.setOptionsPrefix("fxpils_reference_")
        factors.setOperators(self._matrix)
        factors.setType(kind)
        factors.setFactorSolverType(package)
        if control:
            factors.setFactorSetUpSolverType()
            factors.getFactorMatrix().setMumpsIcntl(*control)
        return factors

    @exclusive
    def _solve(self, residual: np.ndarray, transpose: bool = False) -> np.ndarray:
        assert self._factors
        before, after = self._rows, 1 / self.weights
        if transpose:
            before, after = after, before
        self._x.array[:] = before * residual
        transpose = transpose and self._factors.getType() == "lu"
        (self._factors.applyTranspose if transpose else self._factors.apply)(self._x, self._y)
        return self._y.array_r.real * after

    def correction(
        self, residual: np.ndarray, transpose: bool = False, *, negligible: Sizes = 0.0
    ) -> np.ndarray:
        step = self._solve(self._project_onto_range(residual), transpose)
        return self.system.admissible(torch.from_numpy(step)[None])[0].numpy()

    @exclusive
    def approximate(self, residuals: np.ndarray) -> np.ndarray:
        assert self._factors
        right = np.require(self._rows * self._project_onto_range(residuals), PETSc.ScalarType, "C")
        steps = np.empty_like(right)
        self._factors.matApply(as_block(right), as_block(steps))
        return self.system.admissible(torch.from_numpy(steps.real / self.weights)).numpy()


class IndividualMetric(Metric):
    """Each sample's own Jacobian is factorised as P, so a sample costs as much as a solve.

    A sample whose Jacobian is singular has the value NaN and no gradient.
    """

    def __init__(self, linearize: Linearize, error_norm: LinearMap, widened: float) -> None:
        reason = f"a shared preconditioner's spectrum is {widened:.0f} times as wide"
        super().__init__([], error_norm, f"LU factorisation of each sample ({reason})", 0.0)
        self._linearize = linearize

    def maps(self, inputs: Fields) -> tuple[LinearMap | None, LinearMap | None]:
        samples = batches.chunks(inputs, 1)
        return _Inverses([self._factorise(sample) for sample in samples]), self.error_norm

    def _factorise(self, sample: Fields) -> Factorisation | None:
        try:
            return Factorisation(self._linearize(sample))
        except SolveError:
            return None

    def replayed(self, portable: bool = False) -> Metric:
        if portable:
            raise InputError(
                "This problem's samples each need a factorisation of their own, which cannot be "
                "saved. Narrow the inputs' distributions, or accept slower learning with "
                "preconditioner='gamg' or 'lu'."
            )
        return self


@dataclass(eq=False)
class _Inverses(TwoWayMap):
    factorisations: list[Factorisation | None]

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        def solve(rows: np.ndarray) -> np.ndarray:
            pairs = zip(self.factorisations, rows, strict=True)
            singular = np.full(rows.shape[1], 0.0 if transpose else np.nan)
            return np.stack([f.correction(row, transpose) if f else singular for f, row in pairs])

        return through_numpy(solve, x)
