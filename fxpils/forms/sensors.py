"""The values of a field, or of an expression, at points of the domain."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
import ufl
from dolfinx import fem, mesh
from numpy.typing import ArrayLike
from torch import Tensor

from fxpils.core.location import find
from fxpils.core.maps import SparseMap, Table
from fxpils.core.sensors import Outside, at_rest, checked_points
from fxpils.errors import InputError
from fxpils.forms.spaces import block_space, evaluation, layout_of, leaves, mesh_nodes


@dataclass(eq=False)
class Sensors:
    """An expression at points, to give to a problem as one of its ``outputs``."""

    expression: ufl.core.expr.Expr
    points: np.ndarray
    outside: Outside
    attached: bool

    def __call__(self, *_: Any) -> Tensor:
        raise InputError(
            "Sensors of an expression are no map of one field. Give them to the problem, as in "
            "outputs={'gauges': fx.sensors(...)}; the operator and problem.evaluate return them."
        )


@dataclass(eq=False)
class SensorMap(SparseMap):
    """A real matrix, which also takes complex tensors.

    Attributes:
        missing: Which of its rows are NaN.
        sensors: The same as an output. A copy has none, since DOLFINx's objects cannot be copied.
    """

    missing: Table
    sensors: Sensors | None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"sensors": None}

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        if x.is_complex():
            x = x.resolve_conj()
            return torch.complex(self.multiply(x.real, transpose), self.multiply(x.imag, transpose))
        y = super().multiply(x, transpose)
        return y if transpose else y.masked_fill(self.missing.like(y).bool(), torch.nan)


def sensors(
    function: Any, points: ArrayLike, outside: Outside = "error", attached: bool = False
) -> SensorMap | Sensors:
    """The values of a Function or a UFL expression at ``points``, as an entry of ``outputs``.

    They are ``(batch, points × components)``, point after point. A quadrature element gives its
    value at the nearest of the cell's points.

    For a Function the result is also a differentiable ``LinearMap`` of its ``(batch, dofs)``.
    Called as such it knows no inputs, so on a moving mesh its sensors ride with the material.

    Args:
        function: An unknown, an input, or an expression of those.
        points: Coordinates, ``(points, gdim)``.
        outside: What a point outside the mesh gives: an ``"error"`` at set-up, the value at the
            ``"nearest"`` point of the mesh, or ``"nan"``.
        attached: Whether the points ride with a moving mesh, as strain gauges do. They are then
            given on the unmoved mesh. Otherwise they stay where they are in space.
    """
    is_expression = isinstance(function, ufl.core.expr.Expr)
    if not (domains := ufl.domain.extract_domains(function) if is_expression else ()):
        raise InputError(
            f"Sensors cannot read this {type(function).__name__}. Give a Function, or a UFL "
            "expression of the unknowns and inputs."
        )
    given = checked_points(points, domains[0].geometric_dimension, outside)
    if not all(domain.topological_dimension for domain in domains):
        raise InputError(f"'{function}' lives on points. Read its dofs, which are its values.")
    output = Sensors(function, given, outside, attached)
    return _map_of(function, output) if isinstance(function, fem.Function) else output


def _map_of(function: fem.Function, output: Sensors) -> SensorMap:
    nodes, count = mesh_nodes(function.function_space.mesh), len(output.points)
    cells, reference, found = at_rest(nodes, output.points, output.outside)
    layout, rows = layout_of(function.name, function), []
    for part, (_, space) in zip(layout.parts, leaves("", function.function_space), strict=True):
        if space.ufl_element().is_real:
            weights = sp.csr_array(np.ones((count, 1)))
        else:
            weights = evaluation(block_space(space), cells, reference)
        rows.append(part.blocked(weights) @ sp.eye_array(layout.size).tocsr()[part.dofs.ravel()])
    owners = np.concatenate([np.arange(count).repeat(r.shape[0] // count) for r in rows])
    order = np.argsort(owners, kind="stable")
    present = found[owners[order]]
    matrix = sp.diags_array(1.0 * present) @ sp.vstack(rows, format="csr")[order]
    matrix.eliminate_zeros()  # Or NaN would pass through the transpose.
    return SensorMap(matrix, Table(~present), output)


def locate(domain: mesh.Mesh, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cell of each point, and its reference coordinates there.

    DOLFINx's own test for a collision has an absolute tolerance, so it does not serve.
    """
    cells, reference, found = find(mesh_nodes(domain), points)
    if not found.all():
        raise InputError(f"The point {points[~found][0]} is outside the mesh. Move it inside.")
    return cells, reference
