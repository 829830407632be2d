"""Approximate inverses and norms for a Jacobian."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch

from fxpils.discrete.fields import Part
from fxpils.discrete.linear import LinearMap, SparseMap, Table
from fxpils.discrete.maps import BlockDiagonal, Chain, Diagonal, Gauged
from fxpils.errors import InputError
from fxpils.preconditioners.petsc import PetscMap, PetscSolver
from fxpils.preconditioners.spectrum import preconditioned_eigenvalues, spread
from fxpils.preconditioners.system import System, rigid_modes


@dataclass(frozen=True)
class Method:
    """PETSc options under a name, with any that a nonsymmetric matrix needs besides."""

    name: str
    options: Mapping[str, Any]
    nonsymmetric: Mapping[str, Any] = field(default_factory=dict)
    strict: bool = False  # Whether an option that PETSc never reads is an error.

    @property
    def direct(self) -> bool:
        return self.options.get("pc_type") in ("lu", "cholesky")


# GAMG's defaults coarsen too fast for second-order elements.
GAMG = Method(
    "GAMG V-cycle",
    {"pc_type": "gamg", "pc_gamg_threshold": 0.05, "pc_gamg_aggressive_coarsening": 0},
)
HYPRE = Method(
    "BoomerAMG V-cycle",
    {"pc_type": "hypre", "pc_hypre_type": "boomeramg"},
    # Its transpose is exact only with these.
    {"pc_hypre_boomeramg_relax_type_all": "l1scaled-Jacobi", "pc_hypre_boomeramg_no_CF": True},
)
LU = Method("LU factorisation", {"pc_type": "lu", "pc_factor_mat_solver_type": "mumps"})


@dataclass(eq=False)
class Preconditioner:
    """A preconditioner in the two roles that a loss can give it.

    Attributes:
        name: What it is.
        inverse: An approximation of the Jacobian's inverse, if it is one.
        norm: A symmetric positive definite matrix to measure residuals by, if it gives one.
        contraction: The factor by which one application of ``inverse`` shrinks an error.
        spread: The ratio of the preconditioned Jacobian's extreme eigenvalues, in magnitude.
    """

    name: str
    inverse: LinearMap | None
    norm: LinearMap | None
    contraction: float
    spread: float


def _bridge(matrix: sp.csr_array, method: Method, symmetric: bool, part: Part | None) -> PetscMap:
    options = {**method.options, **({} if symmetric else method.nonsymmetric)}
    modes = rigid_modes(part, matrix) if part and not method.direct else None
    block_size = part.components if part and modes is not None else 1
    if not method.direct:
        matrix = matrix.copy()
        matrix.eliminate_zeros()
    solver = PetscSolver(matrix, options, block_size, modes)
    if method.strict and solver.unused_options:
        raise InputError(
            f"PETSc did not use the options {solver.unused_options}. Correct or remove them."
        )
    return PetscMap(solver)


def _blocks(blocks: list[tuple[np.ndarray, LinearMap]]) -> LinearMap:
    if len(blocks) == 1 and (np.diff(blocks[0][0]) == 1).all():
        return blocks[0][1]
    return BlockDiagonal([(Table(dofs), linear_map) for dofs, linear_map in blocks])


def _gauged(linear_map: LinearMap, system: System) -> LinearMap:
    return Gauged(linear_map, system.gauge) if system.gauge else linear_map


def _scaled(linear_map: LinearMap, before: np.ndarray, after: np.ndarray) -> LinearMap:
    steps = [Diagonal(Table(before)), linear_map, Diagonal(Table(after))]
    return Chain([s for s in steps if not (isinstance(s, Diagonal) and all(s.entries.values == 1))])


def approximate_inverse(system: System, method: Method, symmetric: bool) -> Preconditioner:
    """``method`` on the whole Jacobian."""
    factors = system.row_factors if symmetric else None
    rows = np.ones(len(system.free)) if factors is None else factors
    matrix = sp.csr_array(sp.diags_array(rows) @ system.regular(pin=method.direct))
    lone = system.parts[0] if len(system.parts) == 1 else None
    bridge = _bridge(matrix, method, symmetric, lone)
    solver = _gauged(bridge, system)
    inverse = _scaled(solver, rows, np.ones_like(rows))
    preconditioner, basis = measured(method.name, inverse, system)
    if bridge.symmetric and symmetric and (matrix.diagonal() > 0).all():
        # The smoothest modes turn negative first, and repeated solves bring those out.
        smooth = basis[:1]
        for _ in range(4):
            step = solver(smooth[-1:] * torch.from_numpy(matrix.diagonal()))
            smooth = torch.cat([smooth, step / step.norm()])
        trial = np.linalg.qr(torch.cat([basis, smooth]).numpy().T)[0]
        energies = np.linalg.eigvalsh(trial.T @ (matrix @ trial))
        if energies[0] > -1e-13 * energies[-1]:
            preconditioner.norm = _scaled(solver, rows, rows)
    return preconditioner


def measured(name: str, inverse: LinearMap, system: System) -> tuple[Preconditioner, torch.Tensor]:
    """``inverse`` with its measured quality, and the Krylov basis of the measurement."""
    free = torch.from_numpy(system.free)
    eigenvalues, basis = preconditioned_eigenvalues(
        lambda r: inverse(r) * free, SparseMap(system.jacobian), system.stiffness
    )
    contraction = float(np.abs(1 - eigenvalues).max())
    return Preconditioner(name, inverse, None, contraction, spread(eigenvalues)), basis


def multipliers(system: System) -> list[Part]:
    """The parts that make a saddle point: those with no positive diagonal of their own."""
    factors = system.row_factors
    diagonal = system.jacobian.diagonal() * (1 if factors is None else factors)
    if factors is None:
        return [part for part in system.parts if not diagonal[part.dofs].any()]
    return [part for part in system.parts if not (diagonal[part.dofs] > 0).any()]


def block_norm(system: System, method: Method, schur_weight: float) -> Preconditioner:
    """For a symmetric saddle point: ``method`` on each definite part, a diagonal on the rest."""
    factors = system.row_factors
    assert factors is not None
    matrix = sp.csr_array(sp.diags_array(factors) @ system.regular(pin=False))
    jacobian = sp.csr_array(sp.diags_array(factors) @ system.jacobian)
    constraints = multipliers(system)
    dual = np.concatenate([part.dofs.ravel() for part in constraints])
    cycles: list[tuple[np.ndarray, LinearMap]] = []
    contraction = 0.0
    for part in system.parts:
        if part not in constraints:
            dofs = part.dofs.ravel()
            cycle = _bridge(matrix[dofs][:, dofs], method, True, part)
            if not cycle.symmetric:
                raise InputError(
                    "A saddle point's norm needs a symmetric preconditioner for its definite "
                    "block. Use symmetric smoothers, or 'gamg', 'hypre' or 'lu'."
                )
            block = SparseMap(matrix[dofs][:, dofs])
            eigenvalues, _ = preconditioned_eigenvalues(cycle, block, system.stiffness[dofs])
            contraction = max(contraction, float(np.abs(1 - eigenvalues).max()))
            cycles.append((dofs, cycle))

    # The diagonal of C + B diag(A)⁻¹ Bᵀ follows the cell size and a varying viscosity.
    stiffness = system.stiffness * np.abs(factors)
    reciprocal = 1 / stiffness
    reciprocal[dual] = 0
    diagonal = (jacobian.power(2) @ reciprocal + np.abs(jacobian.diagonal()))[dual]
    diagonal = np.where(diagonal > 0, diagonal, stiffness[dual])

    def with_diagonal(entries: np.ndarray) -> LinearMap:
        return _blocks([*cycles, (dual, Diagonal(Table(entries)))])

    coupling, own = SparseMap(jacobian[:, dual]), SparseMap(jacobian[dual][:, dual])
    primal = with_diagonal(np.zeros(len(dual)))
    schur, _ = preconditioned_eigenvalues(
        Diagonal(Table(1 / diagonal)),
        lambda p: coupling(primal(coupling(p)), transpose=True) - own(p),
        diagonal,
        steps=30,
    )
    norm = with_diagonal(schur_weight / np.abs(schur).max() / diagonal)
    return Preconditioner(
        f"block norm ({method.name} and a Schur diagonal)",
        None,
        _scaled(_gauged(norm, system), factors, factors),
        contraction,
        spread(schur),
    )
