"""Values at points, which on a moving mesh stay where they are while the cells pass by."""

import warnings
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fxpils.core import batches
from fxpils.core.cells import Nodes
from fxpils.core.location import Lagrange, Locator, Places, find
from fxpils.core.outputs import DISPLACEMENT
from fxpils.core.residual import Term
from fxpils.core.spaces import Fields, union
from fxpils.errors import InputError

Outside = Literal["error", "nearest", "nan"]

LOCAL_VALUES = "(values at the sensors)"
CHOICES = "pass outside='nearest' for the value at the nearest point of the mesh, or outside='nan'"


def checked_points(points: ArrayLike, gdim: int, outside: Outside) -> np.ndarray:
    if outside not in get_args(Outside):
        raise InputError(f"There is no choice outside={outside!r}. Use one of {get_args(Outside)}.")
    try:
        given = np.array(points, np.float64)
    except TypeError, ValueError:
        given = np.empty(0)
    if given.shape[1:] != (gdim,) or not given.size or not np.isfinite(given).all():
        raise InputError(f"The sensors should be finite coordinates, (points, {gdim}).")
    return given


def at_rest(mesh: Nodes, points: np.ndarray, outside: Outside) -> tuple[np.ndarray, ...]:
    """Each sensor's cell and reference coordinates in the unmoved mesh, and whether it has any."""
    cells, reference, found = find(mesh, points, outside == "nearest")
    if outside != "nan" and not found.all():
        raise InputError(
            f"The point {points[~found][0]} is outside the mesh. Move it inside, or {CHOICES}."
        )
    return cells, reference, found


def require_inside(points: np.ndarray, found: Tensor) -> None:
    """Refuse a sensor that is not ``found``, ``(shapes, points)``, in all shapes."""
    if not found.all():
        raise InputError(
            f"The point {_first_missing(points, found)} is outside the mesh in some of its "
            f"shapes. Move it inside, make it ride with the mesh by attached=True, or {CHOICES}."
        )


def _first_missing(points: np.ndarray, found: Tensor) -> np.ndarray:
    return points[~found.all(dim=0).numpy(force=True)][0]


def sampled(values: Tensor, basis: Lagrange, places: Places) -> Tensor:
    """From ``(batch, cells, nodes, components)`` to ``(batch, points, components)``."""
    samples = torch.arange(values.shape[0], device=values.device)[:, None]
    local, weights = values[samples, places.cells], basis(places.reference).to(values.dtype)
    first = local[:, :, 0]  # Taken apart, a constant stays exact.
    result = first + (weights[..., None] * (local - first[:, :, None])).sum(dim=2)
    # What follows from a missing value must not reach the gradients of the others.
    return result.where(places.found[..., None], result.detach())


@dataclass(eq=False)
class SensorTerm:
    """An expression at fixed points of a moving mesh.

    The fields, the geometry and their derivatives are polynomials in the reference cell. So they
    can be interpolated to wherever a point is, and the expression of those values is exact.

    Attributes:
        locator: Finds the points.
        lattice: The nodes, in the reference cell, that determine those polynomials.
        polynomials: Their values there, on the locator's cells: ``(cells × nodes × polynomials)``.
        expression: From ``LOCAL_VALUES``, ``(points × polynomials)``, to ``(points × components)``.
        may_be_outside: Whether NaN for a point outside the mesh needs no warning.
    """

    locator: Locator
    lattice: Nodes
    polynomials: Term
    expression: Term
    may_be_outside: bool

    def __post_init__(self) -> None:
        self._basis = Lagrange(self.lattice)

    @property
    def supports(self) -> dict[str, np.ndarray]:
        read, moved = self.polynomials.supports, self.locator.dofs.ravel()
        return read | {DISPLACEMENT: union([moved, read.get(DISPLACEMENT, moved)])}

    def __call__(self, fields: Fields) -> Tensor:
        places = self.locator(fields[DISPLACEMENT])
        if not torch.compiler.is_compiling():
            batches.inspect(self._warn, {"lost": places.lost, "found": places.found})
        shape = len(self.locator.mesh.cells), len(self.lattice.reference), -1
        local = sampled(self.polynomials(fields).unflatten(1, shape), self._basis, places)
        values = self.expression({LOCAL_VALUES: local.flatten(1)})
        values = values.unflatten(1, (len(self.locator.points), -1))
        return values.where(places.found[..., None], torch.nan).flatten(1)

    def _warn(self, flags: Fields) -> None:
        if flags["lost"].any():
            warnings.warn(
                "The mesh has moved so far beyond its range of shapes that a sensor cannot be "
                "found, and reads NaN. Widen the range, or use operator.sensors.",
                stacklevel=2,
            )
        elif not (self.may_be_outside or flags["found"].all()):
            point = _first_missing(self.locator.points, flags["found"])
            warnings.warn(
                f"The point {point} is outside this shape of the mesh, so its sensor reads NaN. "
                f"Move it inside, or {CHOICES}.",
                stacklevel=2,
            )
