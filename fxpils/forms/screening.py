"""Finds input samples that have no solution, before any training."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import ufl
from dolfinx import fem
from torch import Tensor
from ufl.algorithms import expand_derivatives, extract_type
from ufl.classes import Argument, Expr, Grad, SpatialCoordinate, Zero
from ufl.corealg.map_dag import map_expr_dag
from ufl.corealg.multifunction import MultiFunction
from ufl.corealg.traversal import unique_pre_traversal

from fxpils.core import batches
from fxpils.core.problem import DiscreteProblem
from fxpils.core.spaces import Fields, nodes_of
from fxpils.errors import InputError, SolveError
from fxpils.forms.assembly import Variable
from fxpils.forms.compiler import discretize
from fxpils.forms.measures import EntityMaps
from fxpils.solvers.reference import ReferenceSolver

VALUES_AT_ONCE = 2**21
REMEDY = (
    "Keep the inputs in range, with fx.LogNormalField or fx.BoundedField for a coefficient that "
    "must be positive."
)


@dataclass
class Screen:
    """Looks at many samples through the batched forms, and solves only the suspicious ones.

    Attributes:
        discrete: The problem.
        blocks: Its residual form for each unknown.
        varying: Its unknowns and inputs, and the mesh's displacement.
        solver: Its solutions and first iterates.
        entity_maps: Those of any submeshes.
    """

    discrete: DiscreteProblem
    blocks: dict[str, ufl.Form]
    varying: dict[str, Variable]
    solver: ReferenceSolver
    entity_maps: EntityMaps

    def check(self, inputs: Fields) -> Tensor:
        """Refuse what has no solution, and return the samples' ``loads`` at the first iterates."""
        batches.check_finite(inputs)
        for name in self.blocks:
            self._check_ellipticity(name, inputs)
        summaries = batches.concatenate(map(self._summarise, self._chunks(inputs)))
        if not summaries["finite"].all():
            suspect = batches.select(inputs, ~summaries["finite"])
            try:
                self.solver.solve(batches.select(suspect, [0]))
            except SolveError as error:
                raise InputError(
                    f"The form is NaN or infinite for samples of {_ranges(list(inputs), suspect)}. "
                    f"{REMEDY} If they are, give the unknown initial values where it is defined."
                ) from error
        for imbalance in summaries["imbalances"].T:
            if imbalance.any():  # The solve refuses it unless it is negligible.
                self.solver.solve(batches.select(inputs, [int(imbalance.argmax())]))
        return summaries["loads"]

    def loads(self, inputs: Fields, state: Fields) -> Tensor:
        """The size of the residual in each part's equations at one state, ``(samples, parts)``."""
        chunks = (batches.aligned(chunk | state) for chunk in self._chunks(inputs))
        residuals = (self.discrete.residual(chunk, chunk) for chunk in chunks)
        return torch.cat([self._sizes(residual) for residual in residuals]).nan_to_num(0, 0)

    def _sizes(self, residual: Fields) -> Tensor:
        return torch.stack([r.abs() @ self._members[n].T for n, r in residual.items()]).sum(0)

    @cached_property
    def _members(self) -> Fields:
        """For each unknown, ``(parts of all unknowns, dofs)``: which dofs make up which part."""
        signature = self.discrete.signature
        return signature.unstack(torch.from_numpy(signature.membership.T))

    def _chunks(self, inputs: Fields) -> Iterator[Fields]:
        """A few samples at a time, whose values in all cells stay small."""
        cells = self.discrete.signature.mesh.cells
        return batches.chunks(inputs, min(16, max(1, VALUES_AT_ONCE // cells.size)))

    def _summarise(self, inputs: Fields) -> Fields:
        """Whether each sample's residual is finite, its size, and its net sources by part."""
        signature = self.discrete.signature
        residual = self.discrete.residual(self.solver.first_iterates(inputs), inputs)
        loads = self._sizes(residual)
        imbalances = torch.zeros_like(loads)
        for name, constraint in signature.constraints.items():
            if gauge := constraint.gauge:
                net = gauge.modes(residual[name], transpose=True).abs()
                imbalances += net @ gauge.means(self._members[name]).T
        return {
            "finite": loads.isfinite().all(dim=1),
            "loads": loads.nan_to_num(0, 0),
            "imbalances": imbalances.nan_to_num(0, 0),
        }

    def _check_ellipticity(self, name: str, inputs: Fields) -> None:
        form = principal_part(self.blocks[name], self.varying[name])
        if form is None or not (causes := self._inputs_of(form, inputs)):
            return
        compiled = discretize(form, self.varying, self.entity_maps)

        def leading(state: Fields, given: Fields) -> Tensor:
            return compiled(state | self.discrete.signature.placed(given))

        values = (leading(self.solver.first_iterates(c), c) for c in self._chunks(inputs))
        signs = torch.cat([self._signs(name, rows) for rows in values])
        if not (disputed := _disputed(signs)).any():
            return
        entry = signs[:, disputed.nonzero()[0, 0]]
        pair = batches.select(inputs, [int(entry.argmin()), int(entry.argmax())])
        if any(self.varying[unknown] in form.coefficients() for unknown in self.blocks):
            # The coefficient depends on the state, and a first iterate need not be physical.
            signs = self._signs(name, leading(self.solver.solve(pair), pair))
        if _disputed(signs).any():
            raise InputError(
                f"The coefficient of the highest derivative of '{name}' changes sign with "
                f"{_ranges(causes, inputs)}, so some samples have no solution. {REMEDY}"
            )

    def _inputs_of(self, form: ufl.Form, inputs: Fields) -> list[str]:
        read = {*form.coefficients(), *form.constants()}
        motion = self.discrete.signature.motion
        moving = motion.supports if motion and extract_type(form, SpatialCoordinate) else ()
        return [name for name in inputs if self.varying[name] in read or name in moving]

    def _signs(self, name: str, values: Tensor) -> Tensor:
        """The sign of each leading coefficient, or zero for what is only rounding in its part."""
        signature = self.discrete.signature
        cells = nodes_of(signature.unknowns[name].parts[0]).cells
        by_cell = values.nan_to_num(0, 0, 0).reshape(len(values), len(cells), -1)
        axes = signature.mesh.points.shape[1]
        entries = [axes * math.prod(part.shape or ()) for part in signature.unknowns[name].parts]
        signs = []
        for own in by_cell.split(entries, dim=2):
            rounding = 1e-12 * own.abs().amax(dim=(1, 2), keepdim=True)
            signs.append((own > rounding).to(torch.int8) - (own < -rounding).to(torch.int8))
        return torch.cat(signs, dim=2).flatten(1)


def _disputed(signs: Tensor) -> Tensor:
    """Which columns hold both signs."""
    return (signs.amin(dim=0) < 0) & (signs.amax(dim=0) > 0)


def _ranges(names: list[str], inputs: Fields) -> str:
    return ", ".join(f"'{n}' ({inputs[n].min():.4g} to {inputs[n].max():.4g})" for n in names)


def principal_part(residual: ufl.Form, unknown: fem.Function) -> ufl.Form | None:
    """A linear form that assembles to the leading coefficients in each cell, if there are any.

    There is one for each component and axis. Convection and reaction terms have no share in them.
    """
    trial = ufl.TrialFunction(unknown.function_space)
    jacobian = expand_derivatives(ufl.derivative(residual, unknown, trial))
    integrals = jacobian.integrals_by_type("cell") if isinstance(jacobian, ufl.Form) else ()
    domain, orders = unknown.function_space.mesh, [0, 0]
    integrals = [x for x in integrals if x.ufl_domain() == domain.ufl_domain()]
    for integral in integrals:
        for node in unique_pre_traversal(integral.integrand()):
            operand, order = _differentiated(node)
            if isinstance(operand, Argument):
                orders[operand.number()] = max(orders[operand.number()], order)
    if not (order := min(orders)):
        return None
    entries = [
        (*component, *[axis] * order)
        for component in np.ndindex(unknown.ufl_shape)
        for axis in range(domain.geometry.dim)
    ]
    cells = ufl.TestFunction(fem.functionspace(domain, ("DG", 0, (len(entries),))))
    leading = []
    for integral in integrals:
        integrand = sum(
            map_expr_dag(_UnitDerivative(entry), integral.integrand()) * cells[index]
            for index, entry in enumerate(entries)
        )
        if not isinstance(integrand, Zero):
            leading.append(integral.reconstruct(integrand=integrand))
    return ufl.Form(leading) if leading else None


def _differentiated(node: Expr) -> tuple[Expr, int]:
    """What is under a stack of gradients, and how many there are."""
    order = 0
    while isinstance(node, Grad):
        node, order = node.ufl_operands[0], order + 1
    return node, order


class _UnitDerivative(MultiFunction):
    """Sets one entry of one derivative of the test and trial functions to one, all else to zero."""

    def __init__(self, entry: tuple[int, ...]) -> None:
        super().__init__()
        self._entry = entry

    expr = MultiFunction.reuse_if_untouched

    def grad(self, node: Expr) -> Expr:
        if not isinstance(_differentiated(node)[0], Argument):
            return node
        if len(node.ufl_shape) != len(self._entry):
            return Zero(node.ufl_shape)
        unit = np.zeros(node.ufl_shape)
        unit[self._entry] = 1
        return ufl.as_tensor(unit.tolist())

    argument = grad
