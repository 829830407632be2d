"""Measurements on a preconditioner: how well it works, and that its transpose is true."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from fxpils.core.maps import LinearMap, SparseMap
from fxpils.core.system import System
from fxpils.errors import InputError

Map = Callable[[Tensor], Tensor]

# Loose enough for a map in single precision; the faults that occur are a percent or more.
TOLERANCE = 1e-5

Test = Callable[[np.ndarray], bool]


def probes(count: int, size: int) -> Tensor:
    """The same random rows on every call."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(count, size, generator=generator, dtype=torch.float64)


class Inspector:
    """Tries approximate inverses of ``matrix`` on random residuals, in balanced units.

    The response to white noise consists of the smoothest modes, so on a fine mesh it hides a
    faulty smoother. Each test therefore runs on the residuals of white errors too.
    """

    def __init__(self, matrix: sp.csr_array, stiffness: np.ndarray) -> None:
        self._noise = probes(4, len(stiffness))
        # Each source of residuals is a matrix times a diagonal, which spares a copy of the matrix.
        self._sources = (
            (sp.eye_array(len(stiffness)), stiffness**0.5),
            (matrix, stiffness**-0.5),
        )

    def _responses(self, apply: Map, x: Tensor) -> list[Tensor]:
        """SᵀPS x for each source S. Its transpose is SᵀPᵀS."""
        responses = []
        for matrix, diagonal in self._sources:
            residuals = torch.from_numpy((x.numpy() * diagonal) @ matrix.T).contiguous()
            responses.append(
                torch.from_numpy(apply(residuals).numpy(force=True) @ matrix * diagonal)
            )
        return responses

    def agree(self, first: Map, second: Map) -> bool:
        x = self._noise[:1]
        pairs = zip(self._responses(first, x), self._responses(second, x), strict=True)
        return all((a - b).norm() <= TOLERANCE * a.norm() for a, b in pairs)

    def check_linear(self, apply: Map) -> None:
        x, y = self._noise[:2]
        # The tiny multiple exposes an absolute tolerance, which would zero small residuals.
        tiny = 2.0**-70
        for response in self._responses(apply, torch.stack([x, y, x - 2 * y, tiny * x])):
            px, py, combined, small = response
            if not (px.isfinite().all() and px.any()):
                raise InputError(
                    "The preconditioner returns zero, NaN or infinite values. Use "
                    "preconditioner='auto' or 'lu'."
                )
            defect = max((combined - px + 2 * py).norm(), (small / tiny - px).norm()) / px.norm()
            if not defect <= TOLERANCE:
                raise InputError(
                    f"The preconditioner is not linear (off by {defect:.1e}), so its gradients "
                    "would be wrong. Remove Krylov methods and tolerances from it: use "
                    "ksp_type=preonly, and Chebyshev or Richardson smoothers with a fixed number "
                    "of steps."
                )

    def is_transpose(self, apply: Map, transpose: Map) -> bool:
        """Whether ⟨Px, y⟩ = ⟨x, Pᵀy⟩. For white y such a product is about as large as ‖Px‖."""
        x = self._noise
        forward = self._responses(apply, x)
        backward = forward if transpose == apply else self._responses(transpose, x)
        return all(
            (px @ x.T - x @ tx.T).norm() <= TOLERANCE * px.norm()
            for px, tx in zip(forward, backward, strict=True)
        )

    def check_transpose(self, apply: Map, transpose: Map) -> None:
        if not self.is_transpose(apply, transpose):
            raise InputError(
                "The preconditioner's transpose fails the identity <Px, y> = <x, P'y>, so its "
                "gradients would be wrong. Use a symmetric or Jacobi smoother, or 'gamg' or 'lu'."
            )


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
    jacobian, mass = SparseMap(system.jacobian), torch.from_numpy(system.masses * units**2)
    error = system.admissible(probes(1, len(mass)) / torch.from_numpy(units))
    for _ in range(5):
        error = error / (mass * error**2).sum().sqrt().clamp(min=1e-150)
        left = system.admissible(error - inverse(jacobian(error)))
        back = mass * left - jacobian(inverse(mass * left, transpose=True), transpose=True)
        error = system.admissible(back / mass)
    return float((mass * left**2).sum().sqrt())
