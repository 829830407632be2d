"""Measurements of how well a preconditioner works."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from fxpils.discrete.linear import LinearMap, SparseMap
from fxpils.preconditioners.checks import Map, probes
from fxpils.preconditioners.system import System

Test = Callable[[np.ndarray], bool]


def _unchanged(x: Tensor) -> Tensor:
    return x


def arnoldi(
    apply: Map, start: Tensor, steps: int, project: Map = _unchanged, suffice: Test | None = None
) -> np.ndarray:
    """Estimates of a map's outermost eigenvalues, after ``steps`` or as soon as they ``suffice``.

    ``project`` removes a null space at every step, or rounding would grow into an eigenvalue zero.
    """

    def estimates(count: int) -> np.ndarray:
        return np.linalg.eigvals(projected[:count, :count].nan_to_num().numpy())

    start = project(start)
    basis = start.new_zeros(steps + 1, start.shape[1])
    projected = start.new_zeros(steps + 1, steps)
    basis[0] = start[0] / start.norm()
    for step in range(steps):
        vector, known = project(apply(basis[step : step + 1]))[0], basis[: step + 1]
        size = vector.norm()
        for _ in range(2):
            overlap = known @ vector
            vector = project((vector - overlap @ known)[None])[0]
            projected[: step + 1, step] += overlap
        if not vector.norm() > 1e-7 * size or (suffice and suffice(estimates(step + 1))):
            break
        projected[step + 1, step] = vector.norm()
        basis[step + 1] = vector / vector.norm()
    return estimates(step + 1)


def preconditioned_eigenvalues(
    inverse: Map,
    matrix: Map,
    stiffness: np.ndarray,
    project: Map = _unchanged,
    steps: int = 20,
    suffice: Test | None = None,
) -> np.ndarray:
    """Those of ``inverse ∘ matrix`` on the range of ``project``, with units balanced first."""
    weights = torch.from_numpy(np.sqrt(stiffness))

    def apply(x: Tensor) -> Tensor:
        return weights * inverse(matrix(x / weights))

    start = apply(probes(1, len(weights)))
    return arnoldi(apply, start, steps, lambda x: weights * project(x / weights), suffice)


def eigenvalues_on(system: System, inverse: Map, suffice: Test | None = None) -> np.ndarray:
    """Those of the Jacobian, preconditioned by ``inverse``."""
    jacobian = SparseMap(system.jacobian)
    return preconditioned_eigenvalues(
        inverse, jacobian, system.weights**2, system.admissible, suffice=suffice
    )


def is_definite(inverse: Map, matrix: sp.csr_array) -> bool:
    """Whether a symmetric matrix and its symmetric approximate inverse are both positive.

    Each is tried against the diagonal too, because the product of two negatives is positive.
    """
    diagonal, product = torch.from_numpy(matrix.diagonal()), SparseMap(matrix)
    if (diagonal <= 0).any():
        return False
    start = probes(1, len(diagonal)) * diagonal.sqrt()
    return (
        _stays_positive(inverse, product, start)
        and _stays_positive(inverse, lambda x: x * diagonal, start)
        and _stays_positive(lambda r: r / diagonal, product, start)
    )


def _stays_positive(inverse: Map, matrix: Map, residual: Tensor, steps: int = 40) -> bool:
    """Whether conjugate gradients meet no direction in which either map is negative."""
    direction = inverse(residual)
    first = size = (residual * direction).sum()
    for _ in range(steps):
        image = matrix(direction)
        curvature = (direction * image).sum()
        if not (size > 0 and curvature > 0):
            return False
        residual = residual - size / curvature * image
        step = inverse(residual)
        size, previous = (residual * step).sum(), size
        if size.abs() < 1e-14 * first:
            break
        direction = step + size / previous * direction
    return True


def spread(eigenvalues: np.ndarray) -> float:
    """The ratio of the largest to the smallest, in magnitude."""
    sizes = np.abs(eigenvalues)
    return float(sizes.max() / sizes.min()) if sizes.min() > 0 else np.inf


def amplification(system: System, inverse: LinearMap) -> float:
    """The largest factor by which one application of ``inverse`` multiplies an error, in L²."""
    units = np.array([np.median(system.weights[p.dofs]) for p in system.parts])[system.owners]
    jacobian, mass = SparseMap(system.jacobian), torch.from_numpy(system.volumes * units**2)
    error = system.admissible(probes(1, len(mass)) / torch.from_numpy(units))
    for _ in range(5):
        error = error / (mass * error**2).sum().sqrt().clamp(min=1e-150)
        left = system.admissible(error - inverse(jacobian(error)))
        back = mass * left - jacobian(inverse(mass * left, transpose=True), transpose=True)
        error = system.admissible(back / mass)
    return float((mass * left**2).sum().sqrt())
