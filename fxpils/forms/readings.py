"""Sensors, compiled as an output of a problem."""

from collections.abc import Iterator
from dataclasses import replace

import basix
import numpy as np
import scipy.sparse as sp
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from torch import Tensor
from ufl import classes
from ufl.algorithms import extract_elements, extract_type
from ufl.classes import Expr
from ufl.corealg.map_dag import map_expr_dag
from ufl.corealg.multifunction import MultiFunction
from ufl.corealg.traversal import cutoff_unique_post_traversal

from fxpils.core.cells import Nodes
from fxpils.core.location import Locator, locator_for
from fxpils.core.maps import SparseMap, Table
from fxpils.core.outputs import Output
from fxpils.core.problem import Stream
from fxpils.core.residual import BatchedForm, Term, mapped
from fxpils.core.samplers import Sampler
from fxpils.core.sensors import LOCAL_VALUES, SensorTerm, at_rest, require_inside
from fxpils.core.spaces import numbers
from fxpils.errors import InputError
from fxpils.forms.assembly import Variable
from fxpils.forms.compiler import Scope
from fxpils.forms.expressions import at_points, home_of, lowered, scalars, side_of
from fxpils.forms.points import Side, components
from fxpils.forms.sensors import Sensors
from fxpils.forms.spaces import mesh_nodes
from fxpils.forms.terms import pointwise_term
from fxpils.inputs.uniform import UniformSampler

_MODIFIERS = (classes.ReferenceValue, classes.ReferenceGrad)


def compile_sensors(
    name: str, sensors: Sensors, scope: Scope, samplers: dict[str, Sampler]
) -> Output:
    """The inputs' ``samplers`` tell which shapes the mesh takes."""
    entries, is_complex = scalars(sensors.expression, scope)
    domain = home_of(sensors.expression) or scope.domain
    if not scope.displacement or sensors.attached:
        form = _riding(entries, sensors, domain, scope)
    else:
        shapes = _shapes(scope.displacement.motion, samplers)
        zero = Table(np.zeros(len(sensors.points) * len(entries)))
        form = BatchedForm(zero, [_staying(entries, sensors, domain, scope, shapes)])
    shape = (len(sensors.points), *sensors.expression.ufl_shape)
    return Output(numbers(name, shape, is_complex), form)


def _riding(entries: list[Expr], sensors: Sensors, domain: mesh.Mesh, scope: Scope) -> BatchedForm:
    """Each sensor keeps its place in its cell."""
    cells, reference, found = at_rest(mesh_nodes(domain), sensors.points, sensors.outside)
    blank = Table(np.where(found, 0, np.nan).repeat(len(entries)))
    if not found.any():
        return BatchedForm(blank, [])
    cells, reference = cells[found], reference[found, None]
    rows = np.arange(blank.values.size).reshape(len(found), 1, -1)[found]
    rules = [e for e in extract_elements(sensors.expression) if e.has_custom_quadrature]
    if not rules:
        form = at_points(entries, scope, domain, cells, reference, rows, blank.values.size)
        return BatchedForm(blank, form.terms)
    # A quadrature element is evaluated at all of its points, of which the nearest counts.
    own = rules[0].custom_quadrature()[0]
    every = np.arange(rows.size * len(own)).reshape(len(cells), len(own), -1)
    nearest = every[np.arange(len(cells)), np.square(reference - own).sum(axis=2).argmin(axis=1)]
    chosen = np.ones(rows.size), (rows.ravel(), nearest.ravel())
    choice = SparseMap(sp.csr_array(chosen, (blank.values.size, every.size)))
    form = at_points(entries, scope, domain, cells, own, every, every.size)
    return BatchedForm(blank, mapped([(choice, form)]).terms)


def _staying(
    entries: list[Expr], sensors: Sensors, domain: mesh.Mesh, scope: Scope, shapes: Tensor
) -> SensorTerm:
    """Each sample finds the sensors' cells anew."""
    whole = lowered(ufl.as_vector(entries))
    lattice, polynomials = _lattice(whole, domain), _polynomials(whole, scope)
    locator, cells = _locator(sensors, domain, scope, shapes)
    flat = [x[i] if i else x for x in polynomials for i in np.ndindex(x.ufl_shape)]
    vector = ufl.as_vector(flat)
    side = side_of(vector, scope, domain, cells, lattice.reference)

    # The expression sees the values at each sensor as those of a cell of its own.
    row = mesh.create_unit_interval(MPI.COMM_SELF, len(sensors.points))
    local = fem.Function(fem.functionspace(row, ("DG", 0, vector.ufl_shape)), dtype=np.float64)
    order = np.argsort(local.function_space.dofmap.list[:, 0])
    values = iter(classes.ReferenceValue(local))
    stand_ins = {x: _take(values, x.ufl_shape) for x in polynomials}
    centres = Side(row, order, None, np.full((1, 1, 1), 0.5), np.zeros(1, int))
    return SensorTerm(
        locator,
        lattice,
        _listed(vector, scope.varying, side),
        _listed(map_expr_dag(_StandIns(stand_ins), whole), {LOCAL_VALUES: local}, centres),
        may_be_outside=sensors.outside == "nan",
    )


def _shapes(motion: BatchedForm, samplers: dict[str, Sampler]) -> Tensor:
    """Displacements that span the range. In half of them, uniform numbers are at their bounds."""
    count, rng = int(np.clip(4e6 // motion.vector.values.size, 16, 128)), Stream.SURVEY.generator()

    def extreme(sampler: Sampler) -> Tensor:
        if not isinstance(sampler, UniformSampler):
            return sampler.draw(count, rng)
        corners = np.where(rng.random((count, len(sampler.low))) < 0.5, sampler.low, sampler.high)
        return torch.cat([replace(sampler, low=x, high=x).draw(1, rng) for x in corners])

    moving = {name: samplers[name] for name in motion.supports}
    return motion({n: torch.cat([s.draw(count, rng), extreme(s)]) for n, s in moving.items()})


def _locator(
    sensors: Sensors, domain: mesh.Mesh, scope: Scope, shapes: Tensor
) -> tuple[Locator, np.ndarray]:
    assert scope.displacement
    dofs = np.arange(shapes.shape[1]).reshape(-1, domain.geometry.dim)
    dofs, nearest = dofs[scope.displacement.nodes(domain)], sensors.outside == "nearest"
    locator, cells = locator_for(
        mesh_nodes(domain), sensors.points, shapes.numpy()[:, dofs], nearest
    )
    locator = replace(locator, dofs=dofs.ravel()[locator.dofs])
    if sensors.outside == "error":
        require_inside(sensors.points, torch.cat([locator(x).found for x in shapes.split(16)]))
    return locator, cells


def _lattice(expression: Expr, domain: mesh.Mesh) -> Nodes:
    """Nodes in the reference cell that determine the geometry and each of the Functions."""
    degree, cell = domain.ufl_domain().ufl_coordinate_element().degree, domain.basix_cell()
    for function in extract_type(expression, fem.Function):
        for element, *_ in components(function.function_space):
            if element.is_quadrature or element.polyset_type != basix.PolysetType.standard:
                raise InputError(
                    f"'{function.name}' is no polynomial in each cell, so a sensor cannot pass "
                    "through the cells of a moving mesh. Give it attached=True."
                )
            degree = max(degree, element.embedded_superdegree)
    points = basix.create_lattice(cell, degree, basix.LatticeType.equispaced, True)
    return Nodes(points, np.arange(len(points))[None], points, cell.name, degree)


def _polynomials(expression: Expr, scope: Scope) -> list[Expr]:
    """All that varies in a lowered expression, with its derivatives in the reference cell."""
    stops = [issubclass(kind, _MODIFIERS) for kind in Expr._ufl_all_classes_]
    return [
        node
        for node in cutoff_unique_post_traversal(expression, stops)
        if isinstance(node, (*_MODIFIERS, classes.GeometricQuantity))
        or (isinstance(node, fem.Constant) and node in scope.real.twins.values())
    ]


class _StandIns(MultiFunction):
    def __init__(self, stand_ins: dict[Expr, Expr]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    expr = MultiFunction.reuse_if_untouched

    def terminal(self, node: Expr) -> Expr:
        return self._stand_ins.get(node, node)

    reference_value = reference_grad = terminal


def _take(values: Iterator[Expr], shape: tuple[int, ...]) -> Expr:
    if not shape:
        return next(values)
    return ufl.as_tensor([_take(values, shape[1:]) for _ in range(shape[0])])


def _listed(vector: Expr, varying: dict[str, Variable], side: Side) -> Term:
    """A lowered vector at all points of a side, as ``(cells × points × components)``."""
    shape = len(side.cells), side.points.shape[1], len(vector)
    rows = np.arange(np.prod(shape)).reshape(shape).T
    return pointwise_term(vector, varying, side, rows, np.ones(rows.shape), rows.size)
