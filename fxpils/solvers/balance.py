"""Whether sources and boundary fluxes sum to zero, as an undetermined constant requires.

The solvers and the losses spread what they miss evenly over the domain.
"""

import numpy as np
import scipy.sparse as sp

from fxpils.core.protocols import Assembly
from fxpils.core.signature import Signature
from fxpils.core.system import System, magnitudes
from fxpils.errors import InputError
from fxpils.solvers.nullspace import entry_rounding

# Interpolated sources miss a conservation law by a discretisation error. More is a mistake.
LARGEST_IMBALANCE = 1e-3
# Of the boundary's speed, integrated. That is a twentieth of a flow that goes in and out.
LARGEST_NET_FLUX = 0.025
TANGENTIAL = 1e-3  # The largest sine between a wall and a velocity along it.
CORNER_ASPECT = 4  # The largest ratio of the facets at a lid's corner whose leak counts in full.


def check_balance(
    assembler: Assembly, signature: Signature, system: System, state: np.ndarray
) -> None:
    """Compare each mode's net residual at a solution with the terms that should cancel in it."""
    if not system.gauge:
        return
    residual, modes = signature.restrict(assembler.residual(state)), system.gauge.modes.matrix.T
    noise = _noise(system, state)
    allowed = modes @ (LARGEST_IMBALANCE * np.abs(residual - system.jacobian @ state) + noise)
    if ((net := np.abs(modes @ residual)) <= allowed).all():
        return
    normals = sp.csr_array(modes @ assembler.jacobian(state))
    for index in np.flatnonzero(net > allowed):
        limit = allowed[index] + _boundary_allowance(
            signature, normals[[index]].toarray()[0], state
        )
        if net[index] > limit:
            raise InputError(
                "The problem has no solution: a constant is undetermined (enclosed flow or pure "
                "Neumann conditions), but the sources and boundary fluxes do not sum to zero. They "
                f"leave {net[index]:.3g}, and up to {limit:.3g} would be balanced. Remove their "
                "mean, or add a Dirichlet condition or an outlet."
            )


def is_off_balance(system: System, states: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """For each of a batch, whether more than rounding is left for ``check_balance`` to judge."""
    assert system.gauge
    modes = system.gauge.modes.matrix.T
    return (np.abs(modes @ residuals.T) > modes @ _noise(system, states.T)).any(axis=0)


def _noise(system: System, state: np.ndarray) -> np.ndarray:
    return entry_rounding(system.signature.mesh) * (magnitudes(system.jacobian) @ np.abs(state))


def _boundary_allowance(signature: Signature, normals: np.ndarray, state: np.ndarray) -> float:
    """The net flux that Dirichlet data may have, if ``normals`` is each dof's flux at unit value.

    Beside a share of the whole, that is all that leaks where a sliding wall ends: the node there
    also belongs to the next wall, and moves across it.
    """
    prescribed, total = np.concatenate([c.prescribed for c in signature.constraints.values()]), 0.0
    for part in signature.stacked_parts():
        normal, value = normals[part.dofs], (state * prescribed)[part.dofs]
        areas = np.linalg.norm(normal, axis=1) * prescribed[part.dofs].any(axis=1)
        speeds = areas * np.linalg.norm(value, axis=1)
        across = (normal * value).sum(axis=1)
        most = CORNER_ASPECT * np.sqrt((speeds**2 - across**2).clip(min=0))
        is_wall = (areas > 1e-9 * areas.max()) & (abs(across) <= TANGENTIAL * speeds)
        leaks = across.clip(-most, most)[abs(part.mass) @ is_wall > 0]
        total += LARGEST_NET_FLUX * speeds.sum() + abs(leaks.sum())
    return total
