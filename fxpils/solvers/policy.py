"""Which preconditioner and norm a problem gets: candidates, and one test of acceptance."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components

from fxpils.core.maps import Chain, Diagonal, LinearMap, Table
from fxpils.core.signature import Signature
from fxpils.core.spaces import nodes_of
from fxpils.errors import InputError
from fxpils.inputs.scales import Scale
from fxpils.memory import LARGEST_FACTORISATION
from fxpils.solvers.adaptation import Anchors, Variation
from fxpils.solvers.preconditioners import (
    GAMG,
    LIGHT_GAMG,
    LU,
    SPARSE_GAMG,
    Method,
    Preconditioner,
    approximate_inverse,
    block_norm,
    measured,
    multipliers,
    select_method,
    users_inverse,
)
from fxpils.solvers.spectrum import amplification
from fxpils.solvers.system import System

Choice = str | Mapping[str, Any] | LinearMap

# A rescaling has to narrow the samples' spectra by this factor. It does for smooth coefficients;
# across a jump it does harm, more so on finer meshes.
LEAST_GAIN = 1.3
# The factor by which samples may typically widen the spectrum that a preconditioner was made for.
WORST_WIDENING = 30.0

# A part with less of its group's energy than this is not learnt.
LEAST_SHARE = 1e-4


class Limits(NamedTuple):
    """The test of acceptance. A cycle amplifies errors in L² where a slender body bends."""

    contraction: float
    spread: float = 200.0
    amplification: float = 5.0

    def accept(self, cycle: Preconditioner, system: System) -> bool:
        tame = not cycle.inverse or amplification(system, cycle.inverse) < self.amplification
        return tame and cycle.contraction < self.contraction and cycle.spread < self.spread


# A problem learns as fast with a cheaper cycle that contracts well. Where no factorisation is
# affordable, any cycle that contracts will do.
CHEAP, GOOD, ANY = Limits(0.65), Limits(0.9), Limits(1.0, math.inf, math.inf)


def can_factorise(signature: Signature) -> bool:
    return signature.size <= LARGEST_FACTORISATION[signature.mesh.tdim]


def build(system: System, choice: Choice, symmetric: bool, schur_weight: float) -> Preconditioner:
    """The preconditioner that ``choice`` names, or the best one for ``"auto"``.

    Args:
        system: The Jacobian.
        choice: ``"auto"``, a key of ``METHODS``, PETSc options or an approximate inverse.
        symmetric: Whether the Jacobian is symmetric for all inputs, not only for this one.
        schur_weight: The weight of a saddle point's constraint in the block norm.
    """
    if isinstance(choice, LinearMap):
        own = users_inverse(system, choice)
        return replace(own, inverse=None) if _is_only_a_norm(own, system) else own
    if system.surrogate:
        return _from_surrogate(system, build(system.surrogate, choice, True, schur_weight))
    symmetric = symmetric and system.row_factors is not None
    if choice != "auto":
        return _build(system, select_method(choice), symmetric, schur_weight)
    cycles: dict[str, Preconditioner | None] = {}
    for method, limits in _candidates(system, symmetric):
        if method.name not in cycles:
            cycles[method.name] = _attempt(system, method, symmetric, schur_weight)
        if (cycle := cycles[method.name]) and limits.accept(cycle, system):
            return replace(cycle, is_good=limits is not ANY)
    return _build(system, LU, symmetric, schur_weight)


def _candidates(system: System, symmetric: bool) -> Iterator[tuple[Method, Limits]]:
    """The cycles to try before a factorisation, cheapest first."""
    signature = system.signature
    uncoupled = multipliers(system) or all(part.components == 1 for part in system.parts)
    if symmetric and uncoupled and signature.mesh.tdim < 3:
        # Roll-outs learn more slowly with less smoothing, so they try fewer coarse unknowns.
        yield SPARSE_GAMG if signature.feedback else LIGHT_GAMG, CHEAP
    if symmetric:
        yield GAMG, GOOD
    if not can_factorise(signature):
        yield GAMG, ANY


def _attempt(
    system: System, method: Method, symmetric: bool, schur_weight: float
) -> Preconditioner | None:
    with suppress(InputError):  # Multigrid breaks down on an indefinite matrix.
        return _build(system, method, symmetric, schur_weight)
    return None


def _from_surrogate(system: System, built: Preconditioner) -> Preconditioner:
    name = f"{built.name} of the form P"
    if built.inverse is None or _is_only_a_norm(built, system):
        return replace(built, name=name, inverse=None)
    return measured(name, built.inverse, built.norm, system)


def _is_only_a_norm(built: Preconditioner, system: System) -> bool:
    """No definite matrix inverts a saddle point."""
    return bool(multipliers(system) and built.norm())


def _build(system: System, method: Method, symmetric: bool, schur_weight: float) -> Preconditioner:
    splits_itself = method.direct or method.options.get("pc_type") == "fieldsplit"
    if splits_itself or not multipliers(system):
        return approximate_inverse(system, method, symmetric)
    if symmetric:
        return block_norm(system, method, schur_weight)
    raise InputError(
        f"The Jacobian is a nonsymmetric saddle point, for which a {method.name} gives neither "
        "an inverse nor a norm. Use preconditioner='lu', or give the problem a symmetric "
        "preconditioning form P."
    )


def _typical_systems(variation: Variation, anchors: Anchors | None) -> Iterator[System]:
    """For each anchor, the Jacobian of the samples that are nearest to it."""
    if anchors is None:
        yield variation.typical
        return
    distances = anchors.distances(variation.inputs)
    for route, column in enumerate(distances.T):
        # A mean over unlike states is stiffer than any of them, so the nearest stands alone.
        members = (
            1 if variation.problem.jacobian_reads_state else (distances.argmin(1) == route).sum()
        )
        yield variation.among(column.argsort()[: max(1, int(members))])


class Shares:
    """Energies of parts that are coupled have common units; those of separate groups have none.

    Attributes:
        factors: For each row, what gives each group the same weight.
        neglects_a_part: Whether a part has next to none of its group's energy.
    """

    def __init__(self, system: System, norm: LinearMap, scales: dict[str, Scale]) -> None:
        self.factors, self.neglects_a_part = np.ones(len(system.free)), False
        if len(system.parts) == 1:
            return
        count, groups = connected_components(system.couplings > 0, directed=False)
        energies = _energies(system, norm, scales)
        totals = np.bincount(groups, energies)[groups]
        self.neglects_a_part = bool((energies < LEAST_SHARE * totals).any())
        if count > 1:
            self.factors = np.where(totals > 0, totals, 1)[system.owners] ** -0.5

    def levelled(self, norm: LinearMap) -> LinearMap:
        """``norm`` with the same weight for each group."""
        factors = Diagonal(Table(self.factors))
        return norm if (self.factors == 1).all() else Chain([factors, norm, factors])


def _energies(system: System, norm: LinearMap, scales: dict[str, Scale]) -> np.ndarray:
    """For each part, the norm of the residual that a long wave of the part's scale causes."""
    waves = np.zeros((len(system.parts), len(system.free)))
    for wave, part in zip(waves, system.parts, strict=True):
        points = nodes_of(part).points
        phase = 3 * (points - points.min(axis=0)).sum(axis=1) / np.ptp(points, axis=0).max()
        wave[part.dofs] = np.cos(phase)[:, None] * scales[part.name].scale
    residuals = torch.from_numpy(waves @ system.jacobian.T).contiguous()
    return (residuals * norm.apply(residuals)).sum(dim=1).numpy(force=True)
