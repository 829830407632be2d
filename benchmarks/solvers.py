"""The fastest DOLFINx and PETSc solves that we could set up for many samples of one problem.

They stop at a loose tolerance, run kernels compiled for this processor, and do all that they can
once, beforehand. fxpils supplies only the forms, the Dirichlet values and that set-up.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from dolfinx import fem
from petsc4py import PETSc

import fxpils as fx
from fxpils.core import batches
from fxpils.core.protocols import Sample, samples
from fxpils.core.spaces import Fields
from fxpils.core.system import System, balanced
from fxpils.forms.assembly import values_of
from fxpils.solvers.methods import LU
from fxpils.solvers.petsc import PetscSolver, petsc_matrix

Solver = Callable[[Fields, float], Fields]
"""The solutions for some inputs, to a tolerance."""

NATIVE = {
    "cffi_extra_compile_args": ["-O3", "-march=native", "-ffast-math"],
    "cffi_libraries": ["m"],
}
ANCHORS = 16
BLOCK = 32
MOST_STEPS = 50
# MUMPS is the fastest on a block of right-hand sides, and PETSc's own factors on a single one.
PACKAGES: dict[str, dict[str, Any]] = {
    "MUMPS in float32": {**LU.options, "pc_precision": "single"},
    "PETSc": {
        "pc_factor_mat_ordering_type": "metisnd",
        "pc_factor_shift_type": "nonzero",
        "pc_factor_shift_amount": 1e-8,
    },
}


class Kernels:
    """A problem's forms, compiled for this processor."""

    def __init__(self, problem: fx.Problem) -> None:
        assembler, self.signature = problem.newton.assembler, problem.signature
        self._arrays = {name: values_of(copy) for name, copy in assembler.copies.items()}
        self._forms = fem.form(assembler.forms, jit_options=NATIVE)
        self._ends = np.cumsum([0, *(u.size for u in self.signature.unknowns.values())])

    def load(self, sample: Sample) -> None:
        for name, values in sample.items():
            self._arrays[name][:] = values

    def residual(self, state: np.ndarray, out: np.ndarray) -> np.ndarray:
        """The residual for the loaded sample, added to ``out``."""
        parts = list(map(slice, self._ends[:-1], self._ends[1:], strict=True))
        self.load({name: state[p] for name, p in zip(self.signature.unknowns, parts, strict=True)})
        for part, form in zip(parts, self._forms, strict=True):
            fem.assemble_vector(out[part], form)
        return out

    def imposed(self, guess: Fields, inputs: Fields) -> np.ndarray:
        """One guess for all samples, stacked, with each one's Dirichlet values."""
        count = batches.batch_size(inputs)
        repeated = {name: values.expand(count, -1) for name, values in guess.items()}
        return self.signature.stack(self.signature.impose(repeated, inputs)).numpy().copy()


def typical(problem: fx.Problem, survey: Fields) -> tuple[Fields, System]:
    """The solution for the median input, and its Jacobian."""
    inputs = batches.median(survey)
    solution = problem.solve(inputs)
    return solution, problem.linearize(solution, inputs)


class Anderson:
    """Anderson's acceleration of x ← x − g(x), which for a linear g is akin to GMRES."""

    def __init__(self, state: np.ndarray) -> None:
        self.state, self._count = state, 0
        self._corrections, self._images = np.empty((2, MOST_STEPS, len(state)))
        self._gram = np.empty((MOST_STEPS, MOST_STEPS))

    def advance(self, correction: np.ndarray) -> float:
        """Move ``state`` in place, and return the relative size of what is left to correct."""
        last, count = self._count, self._count + 1
        self._corrections[last], self._count = correction, count
        np.subtract(self.state, correction, out=self._images[last])
        gram = self._gram[:count, :count]
        gram[last] = gram[:, last] = self._corrections[:count] @ correction
        weights = np.linalg.solve(gram, np.ones(count))
        np.matmul(weights / weights.sum(), self._images[:count], out=self.state)
        return float(abs(weights.sum() * (self.state @ self.state)) ** -0.5)


class Frozen:
    """Assembles only residuals, and corrects them with the factors of a typical Jacobian.

    If the Jacobian reads a number, such as Reynolds's, each of several ranges of it has its own
    factors and first guess. Samples advance together, to share each pass over the factors.
    """

    def __init__(self, problem: fx.Problem, survey: Fields, options: dict[str, Any]) -> None:
        self._kernels = Kernels(problem)
        numbers = [n for n in survey if n in problem.solver.reads and survey[n].shape[1] == 1]
        self._key = numbers[0] if numbers else next(iter(survey))
        levels = np.linspace(0, 1, 1 + (ANCHORS if numbers else 1))[1:-1]
        self._edges = np.quantile(survey[self._key][:, 0].numpy(), levels)
        self._anchors = []
        for anchor in range(len(levels) + 1):
            guess, system = typical(problem, batches.select(survey, self._route(survey) == anchor))
            matrix = balanced(system.regular(pin=True), system.stiffness)
            scale = system.free / np.sqrt(system.stiffness)
            self._anchors.append((guess, scale, PetscSolver(matrix, options).ksp))

    def _route(self, inputs: Fields) -> np.ndarray:
        return np.searchsorted(self._edges, inputs[self._key][:, 0].numpy())

    def __call__(self, inputs: Fields, tolerance: float) -> Fields:
        signature, routes = self._kernels.signature, self._route(inputs)
        states = np.empty((len(routes), signature.size))
        for anchor in np.unique(routes):
            members = np.flatnonzero(routes == anchor)
            for rows in np.array_split(members, -(-len(members) // BLOCK)):
                states[rows] = self._solve(batches.select(inputs, rows), anchor, tolerance)
        return signature.unstack(torch.from_numpy(states))

    def _solve(self, inputs: Fields, anchor: int, tolerance: float) -> np.ndarray:
        guess, scale, ksp = self._anchors[anchor]
        states = self._kernels.imposed(guess, inputs)
        active = [(x, Anderson(state)) for x, state in zip(samples(inputs), states, strict=True)]
        for _ in range(MOST_STEPS):
            residuals, corrections = np.zeros((2, len(active), len(scale)))
            for (sample, iteration), residual in zip(active, residuals, strict=True):
                self._kernels.load(sample)
                self._kernels.residual(iteration.state, residual)
            residuals *= scale
            ksp.matSolve(columns(residuals), columns(corrections))
            corrections *= scale
            pairs = zip(active, corrections, strict=True)
            if not (active := [a for a, step in pairs if a[1].advance(step) > tolerance]):
                break
        return states


def columns(rows: np.ndarray) -> PETSc.Mat:
    return PETSc.Mat().createDense(rows.shape[::-1], array=rows.ravel(), comm=PETSc.COMM_SELF)


class Assembled:
    """For a symmetric scalar problem: each sample's matrix, scaled to a unit diagonal.

    That scaling takes out most of a smooth coefficient's contrast, so that a typical matrix's
    factors precondition conjugate gradients well. Unless ``frozen``, each matrix is factorised
    instead, after one analysis for all.
    """

    def __init__(self, problem: fx.Problem, survey: Fields, frozen: bool) -> None:
        self._kernels = Kernels(problem)
        self._form = fem.form(problem.newton.assembler.derivatives[0][0], jit_options=NATIVE)
        self._assembled = matrix = fem.create_matrix(self._form)
        solution, system = typical(problem, survey)
        self._zero, self._free = {name: 0 * u for name, u in solution.items()}, system.free
        # PETSc works on DOLFINx's own values, which it fills faster than it does PETSc's.
        arrays = (matrix.indptr.astype(PETSc.IntType), matrix.indices.copy(), matrix.data)
        self._matrix = PETSc.Mat().createAIJWithArrays(
            system.jacobian.shape, arrays, comm=PETSc.COMM_SELF
        )
        self._right, self._step = self._matrix.createVecs()
        self._scale, self._ones = self._matrix.createVecs()
        self._ones.set(1.0)
        self._ksp = PETSc.KSP().create(PETSc.COMM_SELF)
        unit = petsc_matrix(balanced(system.regular(pin=True), system.stiffness))
        self._ksp.setOperators(self._matrix, unit if frozen else self._matrix)
        self._ksp.setType("cg" if frozen else "preonly")
        self._ksp.getPC().setType("cholesky")
        self._ksp.getPC().setFactorOrdering("metisnd")
        pair = batches.select(survey, [0, 1])
        loads = [
            self._load(pair, row, s)
            for row, s in enumerate(self._kernels.imposed(self._zero, pair))
        ]
        self._fixed_load = loads[0] if np.array_equal(loads[0], loads[1]) else None

    def _load(self, inputs: Fields, row: int, state: np.ndarray) -> np.ndarray:
        self._kernels.load(samples(batches.select(inputs, [row]))[0])
        return self._kernels.residual(state, np.zeros_like(state))

    def __call__(self, inputs: Fields, tolerance: float) -> Fields:
        self._ksp.setTolerances(rtol=tolerance)
        states = self._kernels.imposed(self._zero, inputs)
        for row, state in enumerate(states):
            self._kernels.load(samples(batches.select(inputs, [row]))[0])
            self._assembled.data[:] = 0
            fem.assemble_matrix(self._assembled, self._form)
            self._matrix.stateIncrease()
            self._matrix.getDiagonal(self._scale)
            scale = self._free / np.sqrt(self._scale.array_r)
            self._scale.array[:] = scale
            self._matrix.diagonalScale(self._scale, self._scale)
            self._matrix.setDiagonal(self._ones)
            load = self._load(inputs, row, state) if self._fixed_load is None else self._fixed_load
            self._right.array[:] = scale * load
            self._ksp.solve(self._right, self._step)
            state -= scale * self._step.array_r
        return self._kernels.signature.unstack(torch.from_numpy(states))


def candidates(problem: fx.Problem) -> Iterator[tuple[str, Solver]]:
    """The solvers that suit ``problem``, by name, set up on samples of their own."""
    survey = problem.sample(16 * ANCHORS, seed=2, dtype=torch.float64)
    _, system = typical(problem, survey)
    definite = (
        problem.solver.reads.isdisjoint(problem.unknowns)
        and len(system.parts) == 1
        and system.row_factors is not None
    )
    if definite and system.parts[0].components == 1:
        yield "CG, frozen Cholesky (PETSc)", Assembled(problem, survey, frozen=True)
        yield "Cholesky (PETSc)", Assembled(problem, survey, frozen=False)
        return
    kind = "Cholesky" if definite else "LU"
    for package, options in PACKAGES.items():
        solver = Frozen(problem, survey, options | {"pc_type": kind.lower()})
        yield f"Anderson, frozen {kind} ({package})", solver
