"""Where an energy has several stationary points, the minimum that a slow loading reaches."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import torch

from fxpils.core.maps import through_numpy
from fxpils.core.system import System
from fxpils.solvers.factorisation import Factorisation, Inverse
from fxpils.solvers.spectrum import arnoldi, probes

# A buckling mode is among the softest, which a few steps with the inverse bring out.
KRYLOV_STEPS = 4
MOST_DESCENTS, HALVINGS, TRUSTED = 80, 20, 0.25
SETTLED = 5  # Steps in a row at which the energy is convex.


def instability(inverse: Inverse, rows: np.ndarray) -> float:
    """How far an eigenvalue is below zero, relative to the diagonal; zero if none is found.

    ``rows`` make the Jacobian symmetric. Ritz values lie within the spectrum, so one that is
    negative proves the point.
    """
    weights = np.sqrt(inverse.system.stiffness * np.abs(rows))

    def apply(x: torch.Tensor) -> torch.Tensor:
        return through_numpy(lambda y: weights * inverse.correction(weights * y[0] / rows)[None], x)

    values = arnoldi(apply, apply(probes(1, len(rows))), KRYLOV_STEPS).real
    return float(-1 / values.min()) if values.min() < -1e-6 * values.max() else 0.0


def descend(
    state: np.ndarray,
    rows: np.ndarray,
    residual: Callable[[np.ndarray], np.ndarray],
    linearize: Callable[[np.ndarray], System],
) -> np.ndarray:
    """A state in the nearest valley of the energy, by Newton steps on a Jacobian made definite.

    A shift of twice the negative eigenvalue doubles the buckling mode at each step, on the side
    that the imperfection favours.
    """
    shift, calm = 0.0, 0
    for _ in range(MOST_DESCENTS):
        system, shift, calm = linearize(state), shift / 2, calm + 1
        diagonal = sp.diags_array(np.sign(rows) * system.stiffness * system.free)
        while True:
            shifted = System(sp.csr_array(system.jacobian + shift * diagonal), system.signature)
            if not (lack := instability(inverse := Factorisation(shifted), rows)):
                break
            shift, calm = 2 * (shift + lack), 0
        step = inverse.correction(force := residual(state))
        for _ in range(HALVINGS):  # A step beyond the linear model might cross a ridge.
            surprise = residual(state - step) - force + system.jacobian @ step
            if inverse.size(inverse.correction(surprise)) <= TRUSTED * inverse.size(step):
                break
            step, calm = step / 2, calm * (inverse.size(step) < TRUSTED * inverse.size(state))
        state = state - step
        if calm == SETTLED:
            break
    return state
