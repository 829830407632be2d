"""Approximate inverses and norms for a Jacobian, from PETSc's methods or a user's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import scipy.sparse as sp
import torch

from fxpils.core.constraints import Gauged
from fxpils.core.maps import BlockDiagonal, Chain, Diagonal, LinearMap, SparseMap, Table
from fxpils.core.spaces import Part
from fxpils.core.system import System, rigid_modes
from fxpils.errors import InputError
from fxpils.solvers import grids
from fxpils.solvers.methods import AUXILIARY, GAMG, GMG, HYPRE, SPARSE_GAMG, Method
from fxpils.solvers.petsc import PetscMap, PetscSolver
from fxpils.solvers.spectrum import (
    Inspector,
    eigenvalues_on,
    is_definite,
    preconditioned_eigenvalues,
    spread,
)

# Entries further from one are scaled: PETSc's test for a zero pivot is absolute, and float32 ends.
ORDINARY_SIZES = 1e-6, 1e15


@dataclass(eq=False)
class Preconditioner:
    """A preconditioner in the two roles that a loss can give it.

    Attributes:
        name: What it is.
        inverse: An approximation of the Jacobian's inverse, if it is one.
        norm: Finds a symmetric positive definite matrix to measure residuals by, if it gives one.
            Showing that it is definite takes time, which most losses need not spend.
        measure: Finds the ``contraction`` and the ``spread``, which a preconditioner that is
            rejected on other grounds does not need.
        rows: The factors that make the Jacobian symmetric, if ``norm`` is its own inverse.
        is_good: Whether it is a cycle that has passed the test of acceptance.
    """

    name: str
    inverse: LinearMap | None
    norm: Callable[[], LinearMap | None]
    measure: Callable[[], tuple[float, float]]
    rows: np.ndarray | None = None
    is_good: bool = False

    @property
    def contraction(self) -> float:
        """The factor by which one application of ``inverse`` shrinks an error."""
        return self.measure()[0]

    @property
    def spread(self) -> float:
        """The ratio of the preconditioned Jacobian's extreme eigenvalues, in magnitude."""
        return self.measure()[1]


def needs_auxiliary(part: Part) -> bool:
    """Whether its derivative has a kernel that is too large for ordinary multigrid."""
    return part.element is not None and part.element.derivative != "gradient"


def _bridge(
    matrix: sp.csr_array,
    stiffness: np.ndarray,
    method: Method,
    symmetric: bool,
    parts: list[Part],
    system: System,
) -> PetscMap:
    """``method`` on ``matrix``, which is the block of the Jacobian that belongs to ``parts``."""
    if method is AUXILIARY and needs_auxiliary(parts[0]) and system.auxiliary:
        maps = system.auxiliary(parts[0].name)
        solver = PetscSolver(matrix, method.options, auxiliary=maps)
        return PetscMap(solver, Inspector(matrix, stiffness))
    method = HYPRE if method is AUXILIARY else method
    if method is GAMG and all(p.nodes and p.nodes.tdim == 3 and p.nodes.degree <= 1 for p in parts):
        method = SPARSE_GAMG  # Or the coarse matrices fill in.
    options = {**method.options, **({} if symmetric else method.nonsymmetric)}
    modes = transfers = None
    if not method.direct:
        matrix = matrix.copy()
        matrix.eliminate_zeros()
    if method.geometric:
        transfers = grids.prolongations(parts, system.free)
        options |= grids.smoother_options(matrix, transfers) if method is GMG else {}
    elif len(parts) == 1 and not method.direct and (len(system.parts) > 1 or _is_ordered(parts[0])):
        modes = rigid_modes(parts[0], matrix)
    block_size = 1 if modes is None else parts[0].components
    solver = PetscSolver(matrix, options, block_size, modes, transfers)
    if method.strict and solver.unused_options:
        raise InputError(
            f"PETSc did not use the options {solver.unused_options}. Correct or remove them."
        )
    return PetscMap(solver, Inspector(matrix, stiffness))


def _is_ordered(part: Part) -> bool:
    return bool((np.diff(part.dofs.ravel()) == 1).all())


def _multigrid_units(system: System, stiffness: np.ndarray) -> np.ndarray:
    """What to balance a matrix with: constant in each part, which keeps its smooth modes."""
    typical = np.array([np.median(stiffness[part.dofs]) for part in system.parts])
    ordinary = ORDINARY_SIZES[0] < typical.min() and typical.max() < ORDINARY_SIZES[1]
    return np.ones_like(stiffness) if ordinary else typical[system.owners]


def _blocks(blocks: Sequence[tuple[np.ndarray, LinearMap]]) -> LinearMap:
    if len(blocks) == 1 and (np.diff(blocks[0][0]) == 1).all():
        return blocks[0][1]
    return BlockDiagonal([(Table(dofs), linear_map) for dofs, linear_map in blocks])


def _gauged(linear_map: LinearMap, system: System, inverted: np.ndarray | slice) -> LinearMap:
    """``linear_map``, which inverts the Jacobian on the dofs ``inverted``, with the constraints."""
    if basis := system.signature.basis:
        linear_map = Chain([SparseMap(basis.matrix.T), linear_map, basis])
    if not system.gauge:
        return linear_map
    return Gauged(linear_map, system.gauge, system.gauge.modes.matrix[inverted].nnz > 0)


def _scaled(linear_map: LinearMap, before: np.ndarray, after: np.ndarray) -> LinearMap:
    steps = [Diagonal(Table(before)), linear_map, Diagonal(Table(after))]
    return Chain([s for s in steps if not (isinstance(s, Diagonal) and all(s.entries.values == 1))])


def approximate_inverse(system: System, method: Method, symmetric: bool) -> Preconditioner:
    """``method`` on the whole Jacobian."""
    factors = system.row_factors if symmetric else None
    rows = np.ones(len(system.free)) if factors is None else factors
    matrix = sp.csr_array(sp.diags_array(rows) @ system.regular(pin=method.direct))
    stiffness = system.stiffness * np.abs(rows)
    # A factorisation pivots badly on rows in unlike units.
    units = stiffness if method.direct else _multigrid_units(system, stiffness)
    levels = np.ones_like(rows) if symmetric else system.weights / np.sqrt(system.stiffness)
    before, after = units**-0.5 * levels, units**-0.5 / levels
    scaled = sp.csr_array(sp.diags_array(before) @ matrix @ sp.diags_array(after))
    blocks: list[tuple[np.ndarray, PetscMap]] = []
    if method is AUXILIARY:  # It takes one space at a time.
        for part in system.parts:
            dofs = part.dofs.ravel()
            arguments = scaled[dofs][:, dofs], (stiffness / units)[dofs], method, symmetric
            blocks.append((dofs, _bridge(*arguments, [part], system)))
    else:
        whole = _bridge(scaled, stiffness / units, method, symmetric, system.parts, system)
        blocks.append((np.arange(len(rows)), whole))
    solver = _gauged(_scaled(_blocks(blocks), before, after), system, slice(None))

    @cache
    def norm() -> LinearMap | None:
        definite = symmetric and all(b.symmetric for _, b in blocks) and is_definite(solver, matrix)
        return _scaled(solver, rows, rows) if definite else None

    inverse = _scaled(solver, rows, np.ones_like(rows))
    return replace(measured(method.name, inverse, norm, system), rows=factors)


def users_inverse(system: System, inverse: LinearMap) -> Preconditioner:
    """A user's own map, checked like any other."""
    name, size = type(inverse).__name__, len(system.free)
    try:
        fits = inverse.apply(torch.ones(2, size, dtype=torch.float64)).shape == (2, size)
    except (RuntimeError, ValueError, IndexError) as error:
        raise InputError(
            f"{name} fails on a float64 tensor of shape (batch, {size}): {error}"
        ) from error
    if not fits:
        raise InputError(f"{name} has to map a tensor of shape (batch, {size}) to another.")
    inspector = Inspector(system.jacobian, system.stiffness)
    inspector.check_linear(inverse.apply)
    inspector.check_transpose(inverse.apply, inverse.apply_transpose)

    @cache
    def norm() -> LinearMap | None:
        symmetric = inspector.is_transpose(inverse.apply, inverse.apply)
        diagonal = sp.diags_array(system.stiffness, format="csr")
        return inverse if symmetric and is_definite(inverse, diagonal) else None

    return measured(name, inverse, norm, system)


def measured(
    name: str, inverse: LinearMap, norm: Callable[[], LinearMap | None], system: System
) -> Preconditioner:
    """``inverse`` with its measured quality."""

    @cache
    def measure() -> tuple[float, float]:
        eigenvalues = eigenvalues_on(system, inverse)
        return float(np.abs(1 - eigenvalues).max()), spread(eigenvalues)

    return Preconditioner(name, inverse, norm, measure)


def multipliers(system: System) -> list[Part]:
    """The parts that make a saddle point: those with no positive diagonal of their own."""
    factors = system.row_factors
    diagonal = system.jacobian.diagonal() * (1 if factors is None else factors)
    own = diagonal != 0 if factors is None else diagonal > 0
    return [p for p in system.parts if system.free[p.dofs].any() and not own[p.dofs].any()]


def _divergences(system: System, stiffness: np.ndarray) -> sp.csr_array | None:
    """What makes each flux's block an H(div) norm, in which its Schur complement is a mass."""
    total = None
    width = np.ptp(system.signature.mesh.points, axis=0).max()
    for part in system.parts:
        if part.element and part.element.derivative == "divergence":
            resistance = np.median(stiffness[part.dofs] / part.mass.diagonal()[:, None])
            block = part.spread(resistance * width**2 * part.element.seminorm, len(stiffness))
            total = block + (0 if total is None else total)
    return None if total is None else System.restricted(total, system.signature).jacobian


def _shift(block: sp.csr_array, part: Part, system: System) -> np.ndarray:
    """A mass term, as a share of the diagonal, for components that only a multiplier holds."""
    if not (part.nodes and part.nodes.tdim) or system.null_modes[part.dofs.ravel()].nnz:
        return np.zeros(part.dofs.size)
    constants = np.tile(np.eye(part.components), (len(part.dofs), 1))
    constants *= system.free[part.dofs].reshape(-1, 1)
    floats = abs(block @ constants).max(axis=0) < 1e-12 * abs(block).max()
    return np.outer((part.mass.diagonal() / part.volume) ** (2 / part.nodes.tdim), floats).ravel()


def block_norm(system: System, method: Method, schur_weight: float) -> Preconditioner:
    """For a symmetric saddle point: ``method`` on each definite part, a diagonal on the rest."""
    factors = system.row_factors
    assert factors is not None
    matrix = sp.csr_array(sp.diags_array(factors) @ system.regular(pin=False))
    jacobian = sp.csr_array(sp.diags_array(factors) @ system.jacobian)
    stiffness = system.stiffness * np.abs(factors)
    constraints = multipliers(system)
    if (added := _divergences(system, stiffness)) is not None:
        matrix, stiffness = sp.csr_array(matrix + added), stiffness + added.diagonal()
    dual = np.concatenate([part.dofs.ravel() for part in constraints])
    cycles: list[tuple[np.ndarray, LinearMap]] = []
    contraction, units = 0.0, _multigrid_units(system, stiffness)
    for part in system.parts:
        if part not in constraints:
            dofs = part.dofs.ravel()
            block, sizes = matrix[dofs][:, dofs] / units[dofs[0]], (stiffness / units)[dofs]
            if (shift := _shift(block, part, system)).any():
                block = sp.csr_array(block + sp.diags_array(shift * sizes))
            cycle = _bridge(block, sizes, method, True, [part], system)
            if not (cycle.symmetric and is_definite(cycle, block)):
                raise InputError(
                    "A saddle point's norm has to be symmetric positive definite, which the "
                    f"{method.name} for '{part.name}' is not. Use symmetric smoothers, or "
                    "preconditioner='lu'."
                )
            eigenvalues = preconditioned_eigenvalues(cycle, SparseMap(block), sizes)
            contraction = max(contraction, float(np.abs(1 - eigenvalues).max()))
            cycles.append((dofs, cycle))

    # The diagonal of C + B diag(A)⁻¹ Bᵀ follows the cell size and a varying viscosity.
    reciprocal = 1 / stiffness
    reciprocal[dual] = 0
    diagonal = (jacobian.power(2) @ reciprocal + np.abs(jacobian.diagonal()))[dual]
    diagonal = np.where(diagonal > 0, diagonal, stiffness[dual])

    def with_diagonal(entries: np.ndarray) -> LinearMap:
        return _blocks([*cycles, (dual, Diagonal(Table(entries)))])

    coupling, own = SparseMap(jacobian[:, dual]), SparseMap(jacobian[dual][:, dual])
    embedding = SparseMap(sp.eye_array(len(stiffness), format="csr")[:, dual])
    primal = _scaled(with_diagonal(np.zeros(len(dual))), units**-0.5, units**-0.5)
    schur = preconditioned_eigenvalues(
        Diagonal(Table(1 / diagonal)),
        lambda p: coupling(primal(coupling(p)), transpose=True) - own(p),
        diagonal,
        lambda p: embedding(system.admissible(embedding(p)), transpose=True),
        steps=30,
    )
    norm = with_diagonal(schur_weight / np.abs(schur).max() / diagonal * units[dual])
    sides = factors * units**-0.5
    return Preconditioner(
        f"block norm ({method.name} and a Schur diagonal)",
        None,
        lambda: _scaled(_gauged(norm, system, np.flatnonzero(reciprocal)), sides, sides),
        lambda: (contraction, spread(schur)),
    )
