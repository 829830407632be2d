"""An iterative solver for Jacobians that are too large to factorise."""

from contextlib import suppress

import numpy as np
import scipy.sparse.linalg as sla
import torch

from fxpils.core.maps import LinearMap, Scaled
from fxpils.core.system import System
from fxpils.errors import InputError
from fxpils.solvers.factorisation import Factorisation, Inverse, Sizes, can_factorise
from fxpils.solvers.metric import SCHUR_WEIGHT
from fxpils.solvers.policy import choose

REDUCTION = 1e-5  # Newton's method refines the rest.
MARGIN = 1e-2  # The error can exceed the preconditioned residual by the reciprocal of this.
RESTART = 80
RESTARTS_IF_STALE = 1
RESTARTS_IF_FRESH = 10


class Krylov(Inverse):
    """GMRES with the automatic preconditioner, kept from one Jacobian to the next while it works.

    A kept one is rescaled to the new diagonal, which suits smooth coefficients but not jumps. So
    each failure switches that off or on. Where even a fresh one fails, the Jacobian is factorised.
    """

    def __init__(self, system: System) -> None:
        self._preconditioner: LinearMap | None = None
        self._direct: Factorisation | None = None
        self._rescales = True
        self._built_for: np.ndarray
        self._factors: np.ndarray | float
        super().__init__(system)

    def _set_up(self) -> None:
        self._is_fresh = False
        if self._direct:
            self._direct.update(self.system)
        elif not self._preconditioner:
            self._rebuild()
        else:
            change = self._built_for / self.system.stiffness
            self._factors = np.sqrt(change) if self._rescales else 1.0

    def _rebuild(self) -> None:
        self._preconditioner, self._is_fresh = None, True
        self._built_for, self._factors = self.system.stiffness, 1.0
        with suppress(InputError):
            built = choose(self.system, "auto", True, SCHUR_WEIGHT)
            self._preconditioner = built.inverse or built.norm()
        if not (self._preconditioner and self._recovers_a_probe()):
            self._factorise()

    def _factorise(self) -> None:
        self._preconditioner = None
        self._direct = Factorisation(self.system)

    def _recovers_a_probe(self) -> bool:
        """GMRES converges on a singular matrix too, but misses the solution's softest modes."""
        probe = self.approximate((self.system.stiffness / self.weights * self._noise)[None])[0]
        found = self._iterate(self.system.jacobian @ probe, 0.0)
        return found is not None and self.size(found - probe) < 1e-2 * self.size(probe)

    def _precondition(self, residual: np.ndarray) -> np.ndarray:
        assert self._preconditioner
        scaled = Scaled(self._preconditioner, torch.as_tensor(self._factors))
        steps = self.system.admissible(scaled.apply(torch.from_numpy(np.atleast_2d(residual))))
        return steps.numpy().reshape(residual.shape)

    def approximate(self, residuals: np.ndarray) -> np.ndarray:
        if self._direct:
            return self._direct.approximate(residuals)
        return self._precondition(self._project_onto_range(residuals))

    def _tolerances(self, start: np.ndarray, negligible: Sizes) -> np.ndarray:
        """What may remain of each part of the preconditioned residual ``start``."""
        sizes, vector = self.sizes(start), start
        # A part that the others drive shows its size only after a product or more.
        for _ in self.system.parts[1:]:
            vector = self._precondition(self.system.jacobian @ vector)
            if (sizes := np.maximum(sizes, self.sizes(vector))).all():
                break
        tolerances = np.maximum(REDUCTION * sizes, MARGIN * negligible)
        return np.where(tolerances > 0, tolerances, 1.0)  # Such a part stays zero.

    def _iterate(self, residual: np.ndarray, negligible: Sizes) -> np.ndarray | None:
        """Preconditioned from the left, so that what is minimised resembles the error."""
        jacobian, start = self.system.jacobian, self._precondition(residual)
        weights = self.weights / self._tolerances(start, negligible)[self.system.owners]
        operator = sla.LinearOperator(
            jacobian.shape,
            lambda x: weights * self._precondition(jacobian @ (x / weights)),
            dtype=float,
        )
        step, failed = sla.gmres(
            operator,
            weights * start,
            rtol=0,
            atol=1,
            restart=RESTART,
            maxiter=RESTARTS_IF_FRESH if self._is_fresh else RESTARTS_IF_STALE,
        )
        return None if failed else step / weights

    def correction(self, residual: np.ndarray, *, negligible: Sizes = 0.0) -> np.ndarray:
        while not self._direct:
            if (step := self._iterate(self._project_onto_range(residual), negligible)) is not None:
                return step
            self._rescales = not self._rescales
            (self._factorise if self._is_fresh else self._rebuild)()
        return self._direct.correction(residual)


def inverse_of(system: System, last: Inverse | None) -> Inverse:
    """The inverse that suits the system's size. It takes the place of ``last``, and its set-up."""
    if last is None:
        return (Factorisation if can_factorise(system.signature) else Krylov)(system)
    last.update(system)
    return last
