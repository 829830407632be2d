"""The condition number of a loss."""

import numpy as np
import scipy.sparse.linalg as sla
import torch
from torch import Tensor

from fxpils.discrete.linear import LinearMap, SparseMap
from fxpils.preconditioners.checks import Map, probes
from fxpils.preconditioners.factorisation import Factorisation
from fxpils.preconditioners.spectrum import arnoldi
from fxpils.preconditioners.system import System


def condition_number(system: System, inverse: LinearMap | None, norm: LinearMap | None) -> float:
    """That of the loss's Hessian JᵀPᵀBPJ in the free nodal values, without the null space."""
    jacobian, free = SparseMap(system.jacobian), torch.from_numpy(system.free)

    def project(x: Tensor) -> Tensor:
        if system.gauge:
            modes = system.gauge.modes
            x = x - modes(modes(x, transpose=True) / torch.from_numpy(modes.matrix.sum(axis=0)))
        return x * free

    def weigh(r: Tensor) -> Tensor:
        r = inverse(r) if inverse else r
        r = norm(r) if norm else r
        return project(inverse(r, transpose=True) if inverse else r)

    def extremes(apply: Map, steps: int) -> np.ndarray:
        start = project(probes(1, len(free)))
        rank = int(free.sum()) - (system.gauge.modes.matrix.shape[1] if system.gauge else 0)
        return np.abs(arnoldi(lambda x: project(apply(x)), start, min(steps, rank))[0])

    sizes = extremes(lambda x: jacobian(weigh(jacobian(x)), transpose=True), 200 if inverse else 60)
    if sizes.max() < 300 * sizes.min() and inverse:
        return float(sizes.max() / sizes.min())

    # The low end of a wide spectrum is only found from the Hessian's inverse.
    exact = Factorisation(system)
    weight = sla.LinearOperator(
        jacobian.matrix.shape,
        lambda r: weigh(project(torch.tensor(r)[None]))[0].numpy(),
        dtype=float,
    )

    def solve(x: Tensor) -> Tensor:
        right = project(torch.from_numpy(exact.correction(x[0].numpy(), transpose=True))[None])
        residual = sla.cg(weight, right[0].numpy(), rtol=1e-6)[0]
        return torch.from_numpy(exact.correction(residual))[None]

    return float(sizes.max() * extremes(solve, 12).max())
