"""Which preconditioner a Jacobian gets."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fxpils.discrete.linear import LinearMap
from fxpils.discrete.signature import Signature
from fxpils.errors import InputError
from fxpils.memory import LARGEST_FACTORISATION
from fxpils.preconditioners.builders import (
    Preconditioner,
    approximate_inverse,
    block_norm,
    measured,
    multipliers,
    users_inverse,
)
from fxpils.preconditioners.methods import GAMG, LIGHT_GAMG, LU, SPARSE_GAMG, Method, select_method
from fxpils.preconditioners.spectrum import amplification
from fxpils.preconditioners.system import System

Choice = str | Mapping[str, Any] | LinearMap

# A cycle that contracts less, or a Schur diagonal that leaves a wider spread, gives way to a
# factorisation if that is affordable. So does a cycle that has to work in L² but amplifies
# errors there, as it does in a slender body.
WORST_CONTRACTION = 0.9
WORST_SPREAD = 200.0
WORST_AMPLIFICATION = 5.0
# A problem learns as fast with a cheaper cycle that contracts this well.
CHEAP_CONTRACTION = 0.65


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
    if symmetric and (cheap := _cheap_cycle(system, schur_weight)):
        return cheap
    affordable = can_factorise(system.signature)
    if symmetric or not affordable:
        try:
            cycle = _build(system, GAMG, symmetric, schur_weight)
        except InputError:
            pass  # Multigrid breaks down on an indefinite matrix.
        else:
            if _is_good(cycle, system) or (not affordable and cycle.contraction < 1):
                return cycle
    return _build(system, LU, symmetric, schur_weight)


def _is_good(cycle: Preconditioner, system: System) -> bool:
    tame = not (cycle.inverse and cycle.locks) or (
        amplification(system, cycle.inverse) < WORST_AMPLIFICATION
    )
    return tame and cycle.contraction < WORST_CONTRACTION and cycle.spread < WORST_SPREAD


def _cheap_cycle(system: System, schur_weight: float) -> Preconditioner | None:
    """A cycle with less smoothing, if it is good enough.

    Roll-outs learn more slowly with that, so they try fewer coarse unknowns instead.
    """
    signature = system.signature
    uncoupled = multipliers(system) or all(part.components == 1 for part in system.parts)
    if uncoupled and signature.mesh.tdim < 3:
        method = SPARSE_GAMG if signature.feedback else LIGHT_GAMG
        with suppress(InputError):
            cycle = _build(system, method, True, schur_weight)
            good = cycle.contraction < CHEAP_CONTRACTION and cycle.spread < WORST_SPREAD
            return cycle if good and not cycle.locks else None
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
