"""Inputs as users have them, brought into a layout's order."""

import itertools
import math
from collections.abc import Iterator, Mapping
from numbers import Complex as Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxpils.core import batches
from fxpils.core.cells import Nodes
from fxpils.core.neighbours import KDTree
from fxpils.core.signature import Signature
from fxpils.core.spaces import Element, Fields, Layout, Part
from fxpils.errors import InputError

# Relative to the distance to the next node. Coordinates that went through float32 pass.
_TOLERANCE = 1e-2

Given = Mapping[str, Any]
"""Fields as tensors, arrays, Functions, Constants, numbers or formulas."""


def as_fields(given: Given, layouts: dict[str, Layout], wide: bool = False) -> Fields:
    """Finite ``(batch, dofs)`` tensors of one batch size and dtype: float64 if ``wide``."""
    batches.check_names(given, layouts, "input")
    fields = {name: as_field(given[name], layout, name) for name, layout in layouts.items()}
    fields = batches.convert(fields, torch.float64) if wide else fields
    # As in torch, a plain number does not widen the tensors that it comes with.
    arrays = [fields[n] for n, value in given.items() if isinstance(value, Tensor | np.ndarray)]
    for name, value in given.items():
        if arrays and isinstance(value, int | float | complex):
            fields[name] = fields[name].to(arrays[0])
    fields = batches.aligned(batches.checked(fields, layouts, "input"))
    batches.check_finite(fields)
    return fields


def as_pair(solution: Given, inputs: Given, signature: Signature) -> tuple[Fields, Fields]:
    """Both in one dtype and batch size, or an error that names the field at fault."""
    fields: Fields = {}
    roles = {"unknown": (solution, signature.unknowns), "input": (inputs, signature.inputs)}
    for role, (given, layouts) in roles.items():
        batches.check_names(given, layouts, role)
        converted = {
            # A training step has no time for more.
            name: x if _is_field(x, layouts[name]) else as_field(x, layouts[name], name)
            for name, x in given.items()
        }
        fields |= batches.checked(converted, layouts, role)
    fields = batches.aligned(fields)
    return {n: fields[n] for n in signature.unknowns}, {n: fields[n] for n in signature.inputs}


def _is_field(value: Any, layout: Layout) -> bool:
    """Whether it is a batch as the library holds it, with complex numbers as real pairs."""
    return (
        isinstance(value, Tensor) and value.shape[1:] == (layout.size,) and not value.is_complex()
    )


def as_field(value: Any, layout: Layout, name: str) -> Tensor:
    if not layout.is_complex or _is_field(value, layout):
        return _as_dofs(value, layout, name, False)
    values = _as_dofs(value, layout.real, name, True)
    batches.checked({name: values.real}, {name: layout.real}, "field")
    return layout.to_real(values)


def _as_dofs(value: Any, layout: Layout, name: str, is_complex: bool) -> Tensor:
    if isinstance(value, list | tuple) and not all(isinstance(v, Number) for v in value):
        if all(isinstance(v, Number) or getattr(v, "ndim", None) == 0 for v in value):
            # Scalar tensors mean what plain numbers in their place would.
            value = torch.stack([batches.as_tensor(v, name, is_complex) for v in value])
        else:
            samples = [_as_dofs(sample, layout, name, is_complex) for sample in value]
            for sample in samples:
                batches.checked({name: sample.real}, {name: layout}, "input")
            return torch.cat(samples)
    if hasattr(value, "function_space"):
        value = _from_function(value, layout, name)
    elif hasattr(value, "ufl_shape") and hasattr(value, "value"):
        value = np.ravel(value.value)
    elif hasattr(value, "ufl_shape"):
        raise InputError(f"'{name}' is a UFL expression. Interpolate it into a Function first.")
    elif callable(value):
        value = _from_formula(value, layout, name)
    values = batches.as_tensor(value, name, is_complex)
    if values.is_complex():
        return torch.complex(*(_broadcast(part, layout) for part in (values.real, values.imag)))
    return _broadcast(values, layout)


def _broadcast(values: Tensor, layout: Layout) -> Tensor:
    if values.ndim == 1 and layout.size == 1:
        return values[:, None]
    view = layout.view
    if values.ndim == 0:
        return layout.to_dofs(values.expand(1, view.size))
    if values.ndim == 1 and len(values) == sum(part.components for part in view.parts):
        return layout.to_dofs(values[None, view.component_of_dofs])
    return values[None] if values.ndim == 1 else values


def _from_formula(formula: Any, layout: Layout, name: str) -> np.ndarray:
    """As in ``Function.interpolate``: from ``x`` of shape (3, points) to (components, points)."""
    field, first = np.zeros(layout.size, complex), 0
    components = sum(part.components for part in layout.view.parts)
    for part, view in zip(layout.parts, layout.view.parts, strict=True):
        points = _nodes(view, name).points
        x = np.pad(points, ((0, 0), (0, 3 - points.shape[1]))).T
        values = batches.as_tensor(formula(x), name, allow_complex=True).numpy(force=True)
        if values.ndim == 0:
            values = np.full((components, len(points)), values)
        if values.size != components * len(points) or values.shape[-1] != len(points):
            raise InputError(
                f"The function for '{name}' returns shape {values.shape} for x of shape "
                f"{x.shape}; it should return {(components, len(points))}."
            )
        own = values.reshape(components, -1)[first : first + view.components]
        field[part.dofs], first = part.to_dofs(own.T), first + view.components
    return field


def _from_function(function: Any, layout: Layout, name: str) -> np.ndarray:
    """A DOLFINx ``Function``, whose mesh may be numbered differently."""
    pieces, field = list(_leaves(function)), np.zeros(layout.size, complex)
    found = [
        math.prod(piece.ufl_shape) if part.element else piece.function_space.dofmap.bs
        for piece, part in zip(pieces, itertools.cycle(layout.parts))
    ]
    if found != (expected := [part.components for part in layout.view.parts]):
        raise InputError(
            f"The Function for '{name}' has {found} components, not {expected}. Use the space it "
            "had in training."
        )
    for piece, part in zip(pieces, layout.parts, strict=True):
        space = piece.function_space
        if part.element:
            field[part.dofs] = part.to_dofs(_evaluated(piece, part.element, name))
            continue
        if not space.element.interpolation_ident:
            raise InputError(f"The Function for '{name}' has another element. Interpolate it.")
        order = match(part, space.tabulate_dof_coordinates(), name, space.dofmap.list)
        field[part.dofs] = piece.x.array.reshape(-1, part.components)[order]
    return field


def _evaluated(function: Any, element: Element, name: str) -> np.ndarray:
    """A Function's values at the element's nodes, each taken in the cell that owns it."""
    from dolfinx import mesh  # A Function has brought it along.

    domain, own = function.function_space.mesh, element.polynomials
    cells = np.arange(len(domain.geometry.dofmaps[0]), dtype=np.int32)
    theirs = mesh.compute_midpoints(domain, domain.topology.dim, cells)[:, : own.points.shape[1]]
    sizes = np.ptp(domain.geometry.x[domain.geometry.dofmaps[0]], axis=1).max(axis=1)
    distances, nearest = KDTree(theirs).query(own.points[own.cells].mean(axis=1))
    if len(theirs) != len(own.cells) or (distances > sizes[nearest] / 4).any():
        raise InputError(
            f"The Function for '{name}' is on another mesh. Interpolate it to the training mesh, "
            "or move the operator to its mesh with operator.on(problem)."
        )
    points = np.pad(element.nodes.points, ((0, 0), (0, 3 - theirs.shape[1])))
    return function.eval(points, nearest[element.nodes.owners()[0]]).reshape(len(points), -1)


def _leaves(function: Any) -> Iterator[Any]:
    space = function.function_space
    if space.ufl_element().is_mixed:
        for index in range(space.num_sub_spaces):
            yield from _leaves(function.sub(index))
    else:
        yield function.collapse() if len(space.component()) else function


def _nodes(part: Part, name: str) -> Nodes:
    if part.nodes is None:
        raise InputError(f"'{name}' is a Constant, which has no positions. Pass its value.")
    return part.nodes


def match(part: Part, points: np.ndarray, name: str, cells: np.ndarray | None = None) -> np.ndarray:
    """For each of the part's nodes, the index of the one in ``points`` at the same position.

    Nodes that coincide (a discontinuous element, the sides of a slit) are told apart by the
    ``cells`` that they belong to. Without cells they have to be in the stored order.
    """
    nodes = _nodes(part, name)
    if points.ndim != 2 or points.shape[1] > 3 or points.dtype.kind not in "fiu":
        raise InputError(f"The coordinates of '{name}' should be numbers of shape (nodes, 1 to 3).")
    own, given = (np.pad(p, ((0, 0), (0, 3 - p.shape[1]))) for p in (nodes.points, points))
    if given.shape == own.shape and np.isfinite(given).all():
        if cells is not None:
            own, given = _nudged(own, nodes.cells), _nudged(given, cells)
        elif np.array_equal(own, given):
            return np.arange(len(own))
        distances, order = KDTree(given).query(own)
        gaps = KDTree(own).query(own, k=2)[0][:, 1]
        if (gaps <= 16 * np.spacing(np.abs(own).max())).any():  # They differ by rounding at most.
            raise InputError(
                f"Several nodes of '{name}' share a position, so coordinates do not identify "
                "them. Give its values in the stored order, without coordinates."
            )
        if (distances <= _TOLERANCE * gaps).all():
            return order
    raise InputError(
        f"'{name}' is given at {len(given)} nodes that are not the operator's {len(own)}. "
        "Interpolate it to the training mesh and space, or move the operator to its mesh with "
        "operator.on(problem)."
    )


def _nudged(points: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Each point moved a third of the way towards the mean centre of its cells."""
    totals = np.zeros_like(points)
    np.add.at(totals, cells, points[cells].mean(axis=1, keepdims=True))
    counts = np.bincount(cells.ravel(), minlength=len(points)).clip(min=1)
    return (2 * points + totals / counts[:, None]) / 3
