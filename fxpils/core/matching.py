"""Inputs as users have them, brought into a layout's order."""

import math
from collections.abc import Mapping
from numbers import Complex as Number
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fxpils.core import batches
from fxpils.core.cells import Nodes
from fxpils.core.functions import TOLERANCE, Reader, Source, pieces_of
from fxpils.core.neighbours import KDTree
from fxpils.core.shapes import Shapes, mapping_of
from fxpils.core.spaces import Fields, Layout, Part
from fxpils.errors import InputError

if TYPE_CHECKING:
    from fxpils.core.signature import Signature

# How far the moved mesh may be from a new mesh of its design, in the mesh's width.
DESIGN_GAP = 2e-3

Given = Mapping[str, Any]
"""Fields as tensors, arrays, Functions, Constants, numbers or formulas."""


def as_inputs(given: Given, signature: Signature, wide: bool = False) -> Fields:
    """Finite ``(batch, dofs)`` tensors of one batch size and dtype: float64 if ``wide``."""
    fields = _inputs(given, signature)[0]
    fields = batches.convert(fields, torch.float64) if wide else fields
    # As in torch, a plain number does not widen the tensors that it comes with.
    arrays = [fields[n] for n, value in given.items() if isinstance(value, Tensor | np.ndarray)]
    for name, value in given.items():
        if arrays and isinstance(value, int | float | complex):
            fields[name] = fields[name].to(arrays[0])
    fields = batches.aligned(fields)
    batches.check_finite(fields)
    return fields


def as_pair(solution: Given, inputs: Given, signature: Signature) -> tuple[Fields, Fields]:
    """Both in one dtype and batch size, or an error that names the field at fault.

    A prediction's outputs are left out.
    """
    if signature.outputs and isinstance(solution, Mapping):
        solution = {name: x for name, x in solution.items() if name not in signature.outputs}
    batches.check_names(solution, signature.unknowns, "unknown")
    fields, shapes = _inputs(inputs, signature)
    fields = batches.aligned(_converted(solution, signature.unknowns, "unknown", shapes) | fields)
    return {n: fields[n] for n in signature.unknowns}, {n: fields[n] for n in signature.inputs}


def shapes_of(inputs: Given | None, signature: Signature) -> Shapes:
    """Those that results are read on. Without inputs, the mesh is at rest."""
    if inputs is None or not (motion := signature.motion):
        return Shapes(signature.mesh)
    return Shapes(signature.mesh, lambda: motion(as_inputs(inputs, signature, wide=True)))


def _inputs(given: Given, signature: Signature) -> tuple[Fields, Shapes]:
    """Those that move the mesh are read on it at rest, and the others on the shapes they make."""
    layouts, shapes = signature.inputs, Shapes(signature.mesh)
    batches.check_names(given, layouts, "input")
    if not (motion := signature.motion):
        return _converted(given, layouts, "input", shapes), shapes
    moving = {name: layouts[name] for name in motion.supports}
    movers = _converted(given, moving, "input", shapes)

    def displacement() -> Tensor:
        batches.check_finite(movers)
        return motion(batches.aligned(batches.convert(movers, torch.float64)))

    shapes = Shapes(signature.mesh, displacement)
    return _converted({**given, **movers}, layouts, "input", shapes), shapes


def _converted(given: Given, layouts: dict[str, Layout], role: str, shapes: Shapes) -> Fields:
    fields = {name: as_field(given[name], layout, name, shapes) for name, layout in layouts.items()}
    return batches.checked(fields, layouts, role)


def _is_field(value: Any, layout: Layout) -> bool:
    """Whether it is a batch as the library holds it, with complex numbers as real pairs."""
    return (
        isinstance(value, Tensor) and value.shape[1:] == (layout.size,) and not value.is_complex()
    )


def as_field(value: Any, layout: Layout, name: str, shapes: Shapes | None = None) -> Tensor:
    if _is_field(value, layout):
        return batches.as_tensor(value, name)  # A training step has no time for more.
    values = _as_dofs(value, layout.real, name, layout.is_complex, shapes or Shapes())
    if layout.is_complex:
        batches.checked({name: values.real}, {name: layout.real}, "field")
    return layout.to_real(values)


def _as_dofs(value: Any, layout: Layout, name: str, is_complex: bool, shapes: Shapes) -> Tensor:
    if isinstance(value, list | tuple) and not all(isinstance(v, Number) for v in value):
        if all(isinstance(v, Number) or getattr(v, "ndim", None) == 0 for v in value):
            # Scalar tensors mean what plain numbers in their place would.
            value = torch.stack([batches.as_tensor(v, name, is_complex) for v in value])
        else:
            samples = [
                _as_dofs(sample, layout, name, is_complex, shapes.of_sample(i, len(value), name))
                for i, sample in enumerate(value)
            ]
            for sample in samples:
                batches.checked({name: sample.real}, {name: layout}, "input")
            return torch.cat(samples)
    if hasattr(value, "function_space"):
        return _from_function(value, layout, name, is_complex, shapes)
    if hasattr(value, "ufl_shape") and hasattr(value, "value"):
        value = np.ravel(value.value)
    elif hasattr(value, "ufl_shape"):
        raise InputError(f"'{name}' is a UFL expression. Interpolate it into a Function first.")
    elif callable(value):
        return _from_formula(value, layout, name, is_complex, shapes)
    values = batches.as_tensor(value, name, is_complex)
    if values.is_complex():
        return torch.complex(
            *(_broadcast(x, layout, name, shapes) for x in (values.real, values.imag))
        )
    return _broadcast(values, layout, name, shapes)


def _broadcast(values: Tensor, layout: Layout, name: str, shapes: Shapes) -> Tensor:
    if values.ndim == 1 and layout.size == 1:
        return values[:, None]
    view = layout.view
    components = sum(part.components for part in view.parts)
    if values.shape not in ((), (components,)):
        return values[None] if values.ndim == 1 else values
    values = values.expand(components)
    if shapes.motion and any(mapping_of(p) != "identity" for p in layout.parts):
        # The fluxes of a uniform field change with the facets.
        units = [
            _from_formula(
                lambda x, e=e: np.outer(e, np.ones(x.shape[1])), layout, name, False, shapes
            )
            for e in np.eye(components)
        ]
        return torch.stack(units, dim=2).to(values) @ values
    uniform = values.expand(view.size) if components == 1 else values[view.component_of_dofs]
    return layout.to_dofs(uniform[None])


def _from_formula(
    formula: Any, layout: Layout, name: str, is_complex: bool, shapes: Shapes
) -> Tensor:
    """As in ``Function.interpolate``: from ``x`` of shape (3, points) to (components, points)."""
    starts = np.cumsum([0, *(part.components for part in layout.view.parts)]).tolist()

    def interpolant(index: int, part: Part) -> Tensor:
        def read(points: np.ndarray) -> np.ndarray:
            x, shape = (
                np.pad(points, ((0, 0), (0, 3 - points.shape[1]))).T,
                (starts[-1], len(points)),
            )
            values = _as_array(formula(x), name, is_complex)
            values = values if values.ndim else np.full(shape, values)
            if values.size != math.prod(shape) or values.shape[-1] != len(points):
                raise InputError(
                    f"The function for '{name}' returns shape {values.shape} for x of shape "
                    f"{x.shape}; it should return {shape}."
                )
            return values.reshape(shape)[starts[index] : starts[index + 1]].T

        _nodes(part.view, name)
        return shapes.interpolate(lambda *_: read, part, name)

    return _assembled([interpolant(*pair) for pair in enumerate(layout.parts)], layout)


def _from_function(
    function: Any, layout: Layout, name: str, is_complex: bool, shapes: Shapes
) -> Tensor:
    """A DOLFINx ``Function``. One on the problem's own mesh, however numbered, moves with it."""
    pieces, views = list(pieces_of(function)), layout.view.parts
    found = [math.prod(piece.ufl_shape) for piece in pieces]
    if len(found) != len(views) or any(
        count not in (view.components, math.prod(view.shape or (view.components,)))
        for count, view in zip(found, views, strict=True)
    ):
        raise InputError(
            f"The Function for '{name}' has {found} components, not "
            f"{[view.components for view in views]}. Give it the shape that it has in the form."
        )

    def interpolant(piece: Any, part: Part) -> Tensor:
        nodes, space = _nodes(part.view, name), piece.function_space
        source = Source(piece, name, nodes.points.shape[1])
        meshes = [mesh for mesh in (shapes.mesh, nodes.submesh) if mesh]
        moves = bool(shapes.motion) and not source.lies_on(meshes)
        slack = DESIGN_GAP * np.ptp(meshes[0].points, axis=0).max() if moves else 0.0
        if (
            part.nodes
            and not moves
            and space.element.interpolation_ident
            and space.dofmap.bs == part.components
        ):
            order = _order(nodes, space.tabulate_dof_coordinates(), name, space.dofmap.list)
            if order is not None:
                dofs = _as_array(piece.x.array, name, is_complex).reshape(-1, part.components)
                return torch.from_numpy(dofs[order].reshape(1, -1))

        def sampling(nodes: Nodes, geometry: Nodes | None) -> Reader:
            read = source.at(nodes, geometry, slack)
            return lambda x: _components(_as_array(read(x), name, is_complex), part, name)

        if moves or not shapes.motion:
            return shapes.interpolate(sampling, part, name)
        return shapes.carry(sampling, source.mapping, part, name)

    return _assembled(list(map(interpolant, pieces, layout.parts, strict=True)), layout)


def _components(values: np.ndarray, part: Part, name: str) -> np.ndarray:
    """Those that the part keeps of ``(nodes, entries)``: of a symmetric tensor, one triangle."""
    if values.shape[1] == part.view.components:
        return values
    tensors = values.reshape(len(values), *(part.shape or ()))
    if abs(tensors - tensors.mT).max() > 1e-6 * abs(tensors).max():
        raise InputError(f"The Function for '{name}' is not symmetric. Give its symmetric part.")
    return tensors[:, *np.tril_indices(tensors.shape[1])]


def _as_array(values: Any, name: str, is_complex: bool) -> np.ndarray:
    tensor = batches.as_tensor(values, name, is_complex)
    array = batches.inspect(lambda f: f[name].numpy(force=True), {name: tensor})
    return array.astype(np.result_type(array, np.float64))


def _assembled(parts: list[Tensor], layout: Layout) -> Tensor:
    """The field from its parts' dofs."""
    rows = max(map(len, parts))
    order = np.argsort(np.concatenate([part.dofs.ravel() for part in layout.parts]))
    return torch.cat([dofs.expand(rows, -1) for dofs in parts], dim=1)[:, order]


def _nodes(part: Part, name: str) -> Nodes:
    if part.nodes is None:
        raise InputError(f"'{name}' is a Constant, which has no positions. Pass its value.")
    return part.nodes


def match(part: Part, points: np.ndarray, name: str) -> np.ndarray:
    """For each of the part's nodes, the index of the one in ``points`` at the same position.

    Nodes that coincide (a discontinuous element, the sides of a slit) must be in the stored order.
    """
    nodes = _nodes(part, name)
    if points.ndim != 2 or points.shape[1] > 3 or points.dtype.kind not in "fiu":
        raise InputError(f"The coordinates of '{name}' should be numbers of shape (nodes, 1 to 3).")
    if (order := _order(nodes, points, name)) is None:
        raise InputError(
            f"'{name}' is given at {len(points)} nodes that are not the operator's "
            f"{len(nodes.points)}. Interpolate it to the training mesh and space, or move the "
            "operator to its mesh with operator.on(problem)."
        )
    return order


def _order(
    nodes: Nodes, points: np.ndarray, name: str, cells: np.ndarray | None = None
) -> np.ndarray | None:
    """``match``, or none for other points. Those that coincide differ in their ``cells``."""
    own, given = (np.pad(p, ((0, 0), (0, 3 - p.shape[1]))) for p in (nodes.points, points))
    if given.shape != own.shape or not np.isfinite(given).all():
        return None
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
    return order if (distances <= TOLERANCE * np.nan_to_num(gaps, posinf=0)).all() else None


def _nudged(points: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Each point moved a third of the way towards the mean centre of its cells."""
    totals = np.zeros_like(points)
    np.add.at(totals, cells, points[cells].mean(axis=1, keepdims=True))
    counts = np.bincount(cells.ravel(), minlength=len(points)).clip(min=1)
    return (2 * points + totals / counts[:, None]) / 3
