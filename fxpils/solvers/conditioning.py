"""The condition number of a loss."""

import numpy as np
import scipy.sparse.linalg as sla
import torch
from torch import Tensor

from fxpils.core.maps import LinearMap, SparseMap
from fxpils.core.system import System
from fxpils.errors import SolveError
from fxpils.solvers.factorisation import Factorisation
from fxpils.solvers.spectrum import Map, arnoldi, probes

MOST_STEPS = 20_000


def condition_number(system: System, inverse: LinearMap | None, norm: LinearMap | None) -> float:
    """That of the loss's Hessian JᵀPᵀBPJ in the free nodal values, without the null space."""
    jacobian, free = SparseMap(system.jacobian), torch.from_numpy(system.free)

    modes = SparseMap(system.null_modes)

    def project(x: Tensor) -> Tensor:
        if system.gauge:
            x = x - modes(modes(x, transpose=True) / torch.from_numpy(modes.matrix.sum(axis=0)))
        return x * free

    def weigh(r: Tensor) -> Tensor:
        r = inverse(r) if inverse else r
        r = norm(r) if norm else r
        return project(inverse(r, transpose=True) if inverse else r)

    def extremes(apply: Map, steps: int) -> np.ndarray:
        rank = int(free.sum()) - modes.matrix.shape[1]
        return np.abs(arnoldi(apply, probes(1, len(free)), min(steps, rank), project))

    def hessian(x: Tensor) -> Tensor:
        return project(jacobian(weigh(jacobian(x)), transpose=True))

    sizes = extremes(hessian, 200 if inverse else 60)
    if inverse and sizes.max() < 300 * sizes.min():
        return float(sizes.max() / sizes.min())

    # The low end of a wide spectrum is only found from the Hessian's inverse.
    if inverse:
        return float(sizes.max() * extremes(lambda x: _solve(hessian, x), 12).max())
    exact = Factorisation(system)

    def solve(x: Tensor) -> Tensor:
        right = project(torch.from_numpy(exact.correction(x[0].numpy(), transpose=True))[None])
        residual = _solve(lambda r: weigh(project(r)), right, system.stiffness if norm else None)
        return torch.from_numpy(exact.correction(project(residual)[0].numpy()))[None]

    return float(sizes.max() * extremes(solve, 12).max())


def _solve(apply: Map, right: Tensor, scaling: np.ndarray | None = None) -> Tensor:
    """Conjugate gradients for one row, with ``scaling`` as a diagonal preconditioner."""
    units = torch.from_numpy(np.ones(right.shape[1]) if scaling is None else np.sqrt(scaling))
    operator = sla.LinearOperator(
        (len(units), len(units)),
        lambda x: (units * apply(units * torch.tensor(x)[None]))[0].numpy(),
        dtype=float,
    )
    solution, unfinished = sla.cg(
        operator, (units * right)[0].numpy(), rtol=1e-4, maxiter=MOST_STEPS
    )
    if unfinished:
        raise SolveError(
            f"The loss is too ill-conditioned to measure in {MOST_STEPS:,} steps of conjugate "
            "gradients. Use a stronger preconditioner, or measure on a coarser mesh."
        )
    return units * torch.from_numpy(solution)[None]
