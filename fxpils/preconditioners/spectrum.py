"""Measurements of how well a preconditioner works."""

import numpy as np
import torch
from torch import Tensor

from fxpils.preconditioners.checks import Map, probes


def arnoldi(apply: Map, start: Tensor, steps: int) -> tuple[np.ndarray, Tensor]:
    """Estimates of a map's outermost eigenvalues, and the Krylov basis they come from."""
    basis = start.new_zeros(steps + 1, start.shape[1])
    projected = start.new_zeros(steps + 1, steps)
    basis[0] = start[0] / start.norm()
    for step in range(steps):
        vector, known = apply(basis[step : step + 1])[0], basis[: step + 1]
        size = vector.norm()
        for _ in range(2):
            overlap = known @ vector
            vector = vector - overlap @ known
            projected[: step + 1, step] += overlap
        if not vector.norm() > 1e-7 * size:
            break
        projected[step + 1, step] = vector.norm()
        basis[step + 1] = vector / vector.norm()
    found = step + 1
    return np.linalg.eigvals(projected[:found, :found].nan_to_num().numpy()), basis[:found]


def preconditioned_eigenvalues(
    inverse: Map, matrix: Map, stiffness: np.ndarray, steps: int = 20
) -> tuple[np.ndarray, Tensor]:
    """Those of ``inverse ∘ matrix`` on its range, with rows of any units balanced first."""
    weights = torch.from_numpy(np.sqrt(stiffness))

    def apply(x: Tensor) -> Tensor:
        return weights * inverse(matrix(x / weights))

    eigenvalues, basis = arnoldi(apply, apply(probes(1, len(weights))), steps)
    return eigenvalues, basis / weights


def spread(eigenvalues: np.ndarray) -> float:
    """The ratio of the largest to the smallest, in magnitude."""
    sizes = np.abs(eigenvalues)
    return float(sizes.max() / sizes.min()) if sizes.min() > 0 else np.inf
