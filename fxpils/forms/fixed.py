"""What a form holds fixed: the guard against its change, and its description on any mesh."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import ufl
from dolfinx import fem, mesh
from ufl import classes
from ufl.corealg.traversal import unique_post_traversal

from fxpils.core.cells import Nodes
from fxpils.core.neighbours import KDTree
from fxpils.core.signature import Physics
from fxpils.core.spaces import Layout, nodes_of, union
from fxpils.errors import InputError
from fxpils.forms.assembly import Coefficient, values_of
from fxpils.forms.measures import MEASURES, entities_of, mesh_of
from fxpils.forms.sources import PointSource
from fxpils.forms.spaces import layout_of, mesh_nodes


class Frozen:
    """Remembers the present contents of live arrays, each under a description."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self._arrays = {label: (values, values.copy()) for label, values in arrays.items()}

    def check(self) -> None:
        for label, (now, then) in self._arrays.items():
            if not np.array_equal(now, then, equal_nan=True):
                raise InputError(
                    f"{label} has changed since it was frozen at set-up. Build the problem or "
                    "functional again, or make it an input."
                )


def other_coefficients(
    forms: Sequence[ufl.Form], varying: dict[str, Coefficient]
) -> dict[str, np.ndarray]:
    """Live views of the Functions and Constants in ``forms`` that do not vary."""
    found = dict.fromkeys(c for form in forms for c in (*form.coefficients(), *form.constants()))
    fixed: dict[str, np.ndarray] = {}
    for coefficient in found:
        if not any(coefficient is target for target in varying.values()):
            values = values_of(coefficient)
            for name, target in varying.items():
                if np.may_share_memory(values, values_of(target)):
                    raise InputError(
                        f"The form uses a piece of '{name}' made by .sub() or .split(), which UFL "
                        "takes for another Function. Use ufl.split() on it instead."
                    )
            label = describe(coefficient, values)
            while label in fixed:
                label += "'"
            fixed[label] = values
    return fixed


def describe(coefficient: Any, values: np.ndarray) -> str:
    """A Function or Constant, or its C++ object, by its name and those of its values that count."""
    values = values if values.imag.any() else values.real
    if hasattr(coefficient, "x"):
        kind, values = ("modulus ", abs(values)) if np.iscomplexobj(values) else ("", values)
        return f"Function '{coefficient.name}' ({kind}{values.min():.4g} to {values.max():.4g})"
    return f"Constant ({', '.join(f'{value:.4g}' for value in values)})"


def physics_of(
    forms: Sequence[ufl.Form],
    varying: dict[str, Coefficient],
    unknowns: dict[str, Layout],
    geometry: Nodes,
) -> Physics:
    names = {coefficient: name for name, coefficient in varying.items()}
    constants = _fixed((c for form in forms for c in form.constants()), names)
    functions = _fixed((f for form in forms for f in form.coefficients()), names)
    names |= {fixed: str(index) for index, fixed in enumerate(constants + functions)}
    terms, regions = [], {}
    for index, form in enumerate(forms):
        for integral in form.integrals():
            measure = f"{MEASURES[integral.integral_type()]}({integral.subdomain_id()})"
            terms.append(f"{index} {measure} {_digest(integral.integrand(), names)}")
            if integral.subdomain_id() != "everywhere" and measure not in regions:
                regions[measure] = touched_nodes(integral, geometry)
    return Physics(
        {ufl.__version__: _hashed(sorted(terms))},
        [values_of(constant).copy() for constant in constants],
        [_at_midpoints(function) for function in functions],
        regions,
        [p for name, u in unknowns.items() for p in _differentiated(forms, varying[name], u)],
    )


def _differentiated(forms: Sequence[ufl.Form], unknown: fem.Function, layout: Layout) -> list[str]:
    """The parts whose gradients are in the forms. Those of a mixed element are its components."""

    def is_gradient(node: classes.Expr) -> bool:
        return isinstance(node, classes.Grad) and node.ufl_operands[0] == unknown

    sizes = [math.prod(part.shape or ()) for part in layout.parts]
    owners = np.tile(np.repeat(np.arange(len(sizes)), sizes), 2 if layout.is_complex else 1)
    used: set[int] = set()
    integrands = [integral.integrand() for form in forms for integral in form.integrals()]
    for node in (node for integrand in integrands for node in unique_post_traversal(integrand)):
        if any(map(is_gradient, node.ufl_operands)):
            first = node.ufl_operands[1][0] if isinstance(node, classes.Indexed) else None
            is_one = isinstance(first, classes.FixedIndex)
            used.update([owners[int(first)]] if is_one else owners)  # type: ignore[arg-type]
    return [part.name for index, part in enumerate(layout.parts) if index in used]


def _fixed(found: Iterable[Coefficient], varying: dict[Coefficient, str]) -> list[Coefficient]:
    return sorted(set(found) - set(varying), key=lambda coefficient: coefficient.count())


def _digest(integrand: classes.Expr, names: dict[Coefficient, str]) -> str:
    """It leaves out what differs between two builds: meshes, elements, counters and term order."""
    digests: dict[classes.Expr, str] = {}
    for node in unique_post_traversal(integrand):
        words = [digests[operand] for operand in node.ufl_operands]
        if isinstance(node, classes.Sum | classes.Product):
            words.sort()
        elif isinstance(node, classes.RealValue):
            words = [f"{float(node):.6e}"]
        elif isinstance(node, classes.MultiIndex):
            words = [str(i) if isinstance(i, classes.FixedIndex) else ":" for i in node]
        digests[node] = _hashed([names.get(node, type(node).__name__), *words])
    return digests[integrand]


def _hashed(words: list[str]) -> str:
    return hashlib.sha256(" ".join(words).encode()).hexdigest()


def touched_nodes(integral: ufl.Integral, geometry: Nodes) -> np.ndarray:
    domain = mesh_of(integral)
    kind, tdim = integral.integral_type(), domain.topology.dim
    entities = entities_of(domain, kind, integral.subdomain_id(), integral.subdomain_data())
    nodes = domain.geometry.dofmaps[0][entities[:, 0]]
    if kind != "cell":
        element = domain.ufl_domain().ufl_coordinate_element().basix_element
        on_facet = np.array(element.entity_closure_dofs[0 if kind == "vertex" else tdim - 1])
        nodes = np.take_along_axis(nodes, on_facet[entities[:, 1]], axis=1)
    points = domain.geometry.x[:, : domain.geometry.dim]
    if not np.array_equal(points, geometry.points):  # A submesh numbers them anew.
        nodes = KDTree(geometry.points).query(points[nodes])[1]
    return union([nodes.ravel()])


def _at_midpoints(function: fem.Function) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(function, PointSource):  # Its values are those of one mesh.
        return function.points, np.column_stack([function.strengths, function.points])
    space = function.function_space
    domain = space.mesh
    if space.ufl_element().has_custom_quadrature:
        parts = layout_of("", function).parts
        means = [
            function.x.array[part.dofs][nodes_of(part).cells].mean(axis=1)
            for part in parts
            if part.nodes
        ]
        geometry = mesh_nodes(domain)
        return geometry.points[geometry.cells].mean(axis=1), np.hstack(means)
    if space.ufl_element().is_mixed:  # DOLFINx evaluates only one sub-space at a time.
        places, values = zip(*(_at_midpoints(f.collapse()) for f in function.split()), strict=True)
        return places[0], np.hstack(values)
    cells = np.arange(len(domain.geometry.dofmaps[0]), dtype=np.int32)
    points = mesh.compute_midpoints(domain, domain.topology.dim, cells)
    return points[:, : domain.geometry.dim], function.eval(points, cells).reshape(len(cells), -1)
