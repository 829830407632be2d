"""Which preconditioner a Jacobian gets."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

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
