"""Roll-outs that stay on a stepper's modes, and come to the mesh only for what is kept."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from fxpils.core import batches
from fxpils.core.outputs import DISPLACEMENT
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.core.stepping import Listed, Schedule
from fxpils.inputs.reduction import roots
from fxpils.networks.precision import widened, without_tf32
from fxpils.networks.stepper import Stepper
from fxpils.prediction.predictor import Predictor

NUMBERS_AT_ONCE = 2**20


def stays_on_modes(predictor: Predictor) -> bool:
    """Whether it is a stepper's, and each state is an earlier unknown or a clock."""
    signature = predictor.signature
    known = {*roots(signature), *signature.stepping.clocks}
    return type(predictor.model) is Stepper and known.issuperset(signature.stepping.states)


@dataclass(eq=False)
class Trace:
    """A batch of roll-outs, as ``(steps, batch, numbers)`` tensors.

    Attributes:
        given: Each input that is no earlier unknown, in physical units.
        coefficients: Those of each input and unknown.
        starts: The other inputs of the first step, ``(batch, dofs)``, with what their modes miss.
    """

    given: Fields
    coefficients: Fields
    starts: Fields = field(default_factory=dict)

    @classmethod
    def of(cls, predictor: Predictor, schedule: Schedule, steps: int) -> Trace:
        signature, first = predictor.signature, schedule.first
        driven = _driven(signature, schedule, steps)
        network = _network(predictor, next(iter(first.values())))
        with without_tf32(network.dynamics.step.device):
            starts = {name: encoded(predictor, name, values) for name, values in first.items()}
            series = {
                name: encoded(predictor, name, values.flatten(0, 1)).unflatten(0, values.shape[:2])
                for name, values in driven.items()
            }
            coefficients = network.run(starts, series, steps)
        held = {n: x.expand(steps, -1, -1) for n, x in first.items() if n not in roots(signature)}
        return cls(held | driven, coefficients, {n: first[n] for n in roots(signature)})


def _driven(signature: Signature, schedule: Schedule, steps: int) -> Fields:
    """The inputs that change with no regard to the solution."""
    stepping = signature.stepping
    listed = {n: s.values for n, s in schedule.series.items() if isinstance(s, Listed)}
    if not stepping.clocks and len(listed) == len(schedule.series):
        return {name: values[:steps] for name, values in listed.items()}
    unchanged = {root: schedule.first[name] for name, root in roots(signature).items()}
    history = [inputs for _, inputs in stepping.run(lambda _: unchanged, schedule, steps)]
    names = [*stepping.clocks, *schedule.series]
    return {name: torch.stack([inputs[name] for inputs in history]) for name in names}


def encoded(predictor: Predictor, name: str, values: Tensor) -> Tensor:
    basis = _network(predictor, values).basis(name)
    return _departure(predictor, name, values, basis.origin) @ basis.duals.T


def _departure(predictor: Predictor, name: str, values: Tensor, origin: Tensor) -> Tensor:
    """An input less its origin. A load's is zero, and an offset would round a small one away."""
    scaling = predictor.scalings[name]
    if predictor.proportion and name in predictor.proportion.loads:
        return scaling.shrink(values).to(origin)
    return scaling.standardize(values).to(origin) - origin


def as_read(predictor: Predictor, name: str, coefficients: Tensor) -> Tensor:
    """A state's coefficients, without those of the part that the problem does not read."""
    basis = _network(predictor, coefficients).basis(name)
    return coefficients @ (basis.shapes @ basis.duals.T)


def missed(predictor: Predictor, trace: Trace, name: str) -> Tensor:
    """How much the modes miss of a given input, ``(steps, batch)``."""
    values, read = trace.given[name], predictor.signature.view.support[name]
    basis = _network(predictor, values).basis(name)
    left = _departure(predictor, name, values.flatten(0, 1), basis.origin)
    left = left.unflatten(0, values.shape[:2]) - trace.coefficients[name] @ basis.shapes
    return left[..., read].abs().sum(dim=2)


class Decoder:
    """From a trace to fields in physical units, on a predictor's mesh or excerpt.

    Constraints and gauges that depend on no input are part of the modes.
    """

    def __init__(self, predictor: Predictor, like: Tensor, names: Collection[str]) -> None:
        self._predictor, self._names, self._maps = predictor, names, {}
        signature, network = predictor.signature, _network(predictor, like)
        self._varying = [
            name
            for name, c in signature.constraints.items()
            if c.sources or c.expression or (c.gauge and signature.moved_integrals)
        ]
        for name in filter(names.__contains__, [*signature.unknowns, *roots(signature)]):
            basis, scaling = network.basis(name), predictor.scalings[name]
            origin, shapes = (basis.on_kept(x).to(like) for x in (basis.origin, basis.shapes))
            origin, shapes = scaling.restore(origin[None]), scaling.stretch(shapes)
            if predictor.proportion:  # It is zero but for rounding, which would swamp small loads.
                origin = torch.zeros_like(origin)
            if (constraint := signature.constraints.get(name)) and name not in self._varying:
                origin, shapes = constraint.impose(origin, {}), constraint.admissible(shapes)
                if constraint.gauge:
                    origin, shapes = map(constraint.gauge.remove, (origin, shapes))
            self._maps[name] = torch.cat([shapes, origin])

    def field(self, name: str, coefficients: Tensor) -> Tensor:
        matrix = self._maps[name]
        with without_tf32(matrix.device):
            return torch.nn.functional.pad(coefficients.to(matrix), (0, 1), value=1) @ matrix

    def fields(self, trace: Trace, steps: Tensor, rows: Tensor) -> Fields:
        """Those of some pairs of a step and a roll-out."""
        given = {n: x[steps, rows] for n, x in trace.given.items() if n in self._names}
        fields = {n: self.field(n, trace.coefficients[n][steps, rows]) for n in self._maps}
        # An output may read a part of a state that the form does not, and that no mode holds.
        first = (steps == 0).nonzero()[:, 0]
        starts = {n: x[rows[first]] for n, x in trace.starts.items() if n in fields}
        for name, values in self._predictor.picked(starts).items():
            fields[name][first] = values
        return self._predictor.picked(given) | fields

    def results(self, trace: Trace, names: list[str], kept: Tensor) -> Fields:
        """Unknowns and outputs at those steps, ``(batch, steps, dofs)``."""
        signature = self._predictor.signature
        results = {
            name: self.field(name, trace.coefficients[name][kept].transpose(0, 1))
            for name in names
            if name in signature.unknowns and name not in self._varying
        }
        if rest := [name for name in names if name not in results]:
            count = next(iter(trace.coefficients.values())).shape[1]
            rows, steps = torch.cartesian_prod(torch.arange(count).to(kept), kept).T
            size = max(16, NUMBERS_AT_ONCE // sum(x.shape[1] for x in self._maps.values()))
            pairs = zip(steps.split(size), rows.split(size), strict=True)
            found = batches.concatenate(self._finished(self.fields(trace, *p), rest) for p in pairs)
            results |= {name: x.unflatten(0, (count, len(kept))) for name, x in found.items()}
        return results

    def _finished(self, fields: Fields, names: list[str]) -> Fields:
        signature = self._predictor.signature
        fields = signature.placed(fields)
        if self._varying:
            fields |= signature.gauge(signature.impose(fields, fields), fields)
        fields |= signature.evaluate(fields, fields, [n for n in names if n in signature.outputs])
        return {name: fields[name] for name in names}


def needed_for(signature: Signature, names: list[str]) -> set[str]:
    """The inputs and unknowns that those results are computed from."""
    forms = [output.form for name, output in signature.outputs.items() if name in names]
    forms += filter(
        None, [signature.motion, *(c.expression for c in signature.constraints.values())]
    )
    sources = [name for c in signature.constraints.values() for name in c.sources]
    return {*signature.unknowns, *sources, *(n for f in forms for n in f.supports)} - {DISPLACEMENT}


def _network(predictor: Predictor, like: Tensor) -> Stepper:
    network = predictor.model
    assert isinstance(network, Stepper)
    is_narrower = network.dynamics.step.itemsize < like.itemsize
    return cast(Stepper, widened(network)) if is_narrower else network
