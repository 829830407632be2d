"""Which preconditioner and norm a problem gets: candidates, and one test of acceptance."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components

from fxpils.core.maps import Chain, Diagonal, LinearMap, Table
from fxpils.core.spaces import Fields
from fxpils.core.system import System
from fxpils.errors import InputError
from fxpils.inputs.scales import Scale
from fxpils.inputs.survey import Survey
from fxpils.solvers.adaptation import Rescaling, Variation, find_anchors, fit_rescaling
from fxpils.solvers.factorisation import IndividualMetric, can_factorise
from fxpils.solvers.methods import (
    AUXILIARY,
    GAMG,
    HYPRE,
    LIGHT_GAMG,
    LU,
    SPARSE_GAMG,
    Method,
    select_method,
)
from fxpils.solvers.metric import Design, Energy, Metric, solution_norm
from fxpils.solvers.preconditioners import (
    Preconditioner,
    approximate_inverse,
    block_norm,
    measured,
    multipliers,
    needs_auxiliary,
    users_inverse,
)
from fxpils.solvers.spectrum import amplification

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


def build_metric(
    design: Design, survey: Survey, states: Fields, inputs: Fields, use_form: bool = True
) -> Metric:
    """P and B for some states and their inputs.

    Without ``use_form``, they come from the Jacobian even if the problem has a form P.
    """
    adaptable = not isinstance(design.preconditioner, LinearMap)
    names = [name for name in inputs if adaptable and name in survey.solver.reads]
    variation = Variation(survey, states, inputs, names)
    anchors = find_anchors(variation) if adaptable else None
    first = variation.systems[0] if survey.solver.reads else variation.typical
    symmetric, built = first.row_factors is not None, []
    for system in variation.around(anchors):
        system.surrogate = system.surrogate if use_form else None
        built.append(choose(system, design.preconditioner, symmetric, design.schur_weight))
    inverses = [b.inverse for b in built if b.inverse]

    @cache
    def spread(rescaling: Rescaling | None) -> float:
        trial = Metric(inverses, None, "", anchors=anchors, rescaling=rescaling)
        return variation.spread(lambda sample: cast(LinearMap, trial.maps(sample)[1]))

    rescaling = fit_rescaling(variation) if names and inverses and not anchors else None
    if rescaling and spread(None) <= LEAST_GAIN * spread(rescaling):
        rescaling = None
    name = " or ".join(dict.fromkeys(b.name for b in built))
    name += f" at the nearest of {len(anchors)} typical inputs" if anchors else ""
    name += " rescaled for each sample" if rescaling else ""
    metric = _in_norm(design, survey, built, name, first)
    metric.anchors, metric.rescaling = anchors, rescaling
    # An energy's gradient is exact however poor the preconditioner is.
    automatic = design.preconditioner == design.norm == "auto" and metric.error_norm
    if automatic and names and survey.is_linear and can_factorise(survey.signature):
        widened = spread(rescaling) / built[0].spread
        if widened > WORST_WIDENING:
            return IndividualMetric(variation.linearize, automatic, widened)
    return metric


def _in_norm(
    design: Design, survey: Survey, built: list[Preconditioner], name: str, system: System
) -> Metric:
    """The preconditioners as B in the dual norm, or as P in any other."""
    contraction, norm = max(b.contraction for b in built), design.norm
    inverses = [b.inverse for b in built if b.inverse]
    if norm in ("auto", "dual") and all(b.norm() for b in built):
        norms = [cast(LinearMap, b.norm()) for b in built]
        shares = Shares(system, norms[0], survey.scales)
        # The dual norm needs one application, not two.
        if norm == "dual" or not (shares.neglects_a_part and len(inverses) == len(built)):
            maps = list(map(shares.levelled, norms))
            metric = Metric(maps, None, f"{name}, in the dual norm", contraction)
            if norm == "auto" and all(b.rows is not None for b in built):
                rows = cast(np.ndarray, built[0].rows) * shares.factors**2
                cycles = design.preconditioner != "auto" or all(b.is_good for b in built)
                diagonal = None if cycles else Table(np.abs(rows) / system.stiffness)
                metric.energy = Energy(Table(rows), diagonal)
            return metric
    if norm == "dual" or len(inverses) < len(built):
        reason = "is not symmetric positive definite" if norm == "dual" else "is no inverse"
        raise InputError(
            f"The {name} {reason} here, so it cannot serve in the {norm} norm. Use the "
            "automatic loss; a saddle point has an inverse with the preconditioner 'lu'."
        )
    norm = "sobolev" if norm == "auto" else norm
    states = survey.responses.states if norm == "sobolev" else None
    weights = solution_norm(survey.signature, survey.scales, norm != "euclidean", states)
    return Metric(inverses, weights, f"{name}, in the {norm} norm", contraction)


def choose(system: System, choice: Choice, symmetric: bool, schur_weight: float) -> Preconditioner:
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
        return _from_surrogate(system, choose(system.surrogate, choice, True, schur_weight))
    symmetric = symmetric and system.row_factors is not None
    if choice != "auto":
        method = select_method(choice)
        method = (
            AUXILIARY if method is HYPRE and any(map(needs_auxiliary, system.parts)) else method
        )
        return _build(system, method, symmetric, schur_weight)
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
    if any(map(needs_auxiliary, system.parts)):
        if not can_factorise(signature):
            yield AUXILIARY, ANY
        return
    uncoupled = multipliers(system) or all(part.components == 1 for part in system.parts)
    if symmetric and uncoupled and signature.mesh.tdim < 3:
        # Roll-outs learn more slowly with less smoothing, so they try fewer coarse unknowns.
        yield SPARSE_GAMG if signature.stepping else LIGHT_GAMG, CHEAP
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
        return replace(built, name=name, inverse=None, rows=None)  # P's energy is not the form's.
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
        wave[part.dofs] = system.signature.wave(part) * scales[part.name].scale[0]
    residuals = torch.from_numpy(waves @ system.jacobian.T).contiguous()
    return (residuals * norm.apply(residuals)).sum(dim=1).numpy(force=True)
