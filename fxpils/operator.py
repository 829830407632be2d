"""The trained operator."""

import copy
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import nn

from fxpils.base import BaseProblem
from fxpils.core import batches
from fxpils.core.matching import as_field, as_inputs
from fxpils.core.measure import Measure
from fxpils.core.per_step import PerStep, as_schedule
from fxpils.core.problem import DiscreteProblem
from fxpils.core.sameness import differences
from fxpils.core.sensors import Outside
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.errors import InputError, RangeError
from fxpils.files import operators
from fxpils.inputs.folding import FoldCheck
from fxpils.inputs.limits import Limits, limits_from_scales, moved_limits, survey_limits
from fxpils.inputs.proportion import Proportion
from fxpils.inputs.ranges import warn_of_range
from fxpils.inputs.scales import Scale
from fxpils.networks.network import Fielded, Network, signature_of
from fxpils.prediction.predictor import Predictor
from fxpils.prediction.rollouts import RollOut

Names = str | Iterable[str] | None
type Plan = tuple[frozenset[str], frozenset[str]]
"""The arguments of ``Predictor.narrowed``."""
WHOLE: Plan = frozenset(), frozenset()
FLOAT32_SCALES = 1e30  # Beyond it, or its inverse, fields would overflow or lose digits.


class Operator(nn.Module):
    """A network with its scales and constraints: inputs to solutions, in physical units.

    Attributes:
        model: The network, which maps standardized fields to standardized fields.
        signature: The inputs, the unknowns and their geometry.
        scales: The offset and scale of each part.
        metrics: How it was trained and how it tested, as in ``metrics.json``.
        proportion: The inputs that its predictions are proportional to, if there are any.
        limits: What each input part may be.
    """

    def __init__(
        self,
        model: nn.Module,
        signature: Signature,
        scales: dict[str, Scale],
        metrics: dict[str, Any] | None = None,
        proportion: Proportion | None = None,
        limits: dict[str, Limits] | None = None,
    ) -> None:
        super().__init__()
        self.model, self.signature, self.metrics = model, signature, metrics or {}
        self._is_lenient = False
        self.restore({"scales": scales, "proportion": proportion, "limits": limits})
        self.eval()

    def state(self) -> dict[str, Any]:
        """All that predictions depend on besides the network and the signature."""
        return {"scales": self.scales, "proportion": self.proportion, "limits": self.limits}

    def restore(self, state: dict[str, Any]) -> None:
        """Take on a ``state``. Without limits, it gets wide ones from its scales."""
        self.scales: dict[str, Scale] = state["scales"]
        self.proportion: Proportion | None = state.get("proportion")
        scales, loads = self.scales, []
        if self.proportion:
            scales, loads = self.proportion.linear_scales(scales), self.proportion.loads
        self._linear_scales = scales
        self._needs_float64 = not all(
            1 / FLOAT32_SCALES < s.scale.min() <= s.scale.max() < FLOAT32_SCALES
            for s in scales.values()
        )
        self.limits: dict[str, Limits] = state.get("limits") or limits_from_scales(
            self.signature, scales, loads
        )
        self._plans: tuple[list[nn.Module], dict[Plan, Predictor]] = [], {}

    def set_limits(self, problem: DiscreteProblem) -> None:
        """Set the limits to the problem's distributions, once training on them has ended."""
        size = self.predictor().size
        limits = survey_limits(problem, self._linear_scales, size, self.predict_in_chunks)
        self.restore(self.state() | {"limits": limits})

    def predictor(self, names: Iterable[str] = (), unseen: Iterable[str] = ()) -> Predictor:
        """The cheapest for those results, or the whole one. Only a new network outdates it."""
        key, modules = (frozenset(names), frozenset(unseen)), [self.model, *self.model.children()]
        if self._plans[0] != modules:
            folds = FoldCheck(self.signature, in_range=True)
            state = self._linear_scales, self.proportion, self.limits, folds
            self._plans = modules, {WHOLE: Predictor(self.model, self.signature, *state)}
        plans = self._plans[1]
        if key not in plans:
            plans[key] = plans[WHOLE].narrowed(*key)
        return plans[key]

    def _names(self, only: Names) -> list[str]:
        known = list(self.signature.results)
        if only is None:
            return known
        names = [only] if isinstance(only, str) or not isinstance(only, Iterable) else list(only)
        if not names or not all(isinstance(name, str) and name in known for name in names):
            raise InputError(f"only= asks for {names}. Give one or more of the names {known}.")
        return names

    def _as_inputs(self, inputs: Mapping[str, Any]) -> Fields:
        return as_inputs(inputs, self.signature, self._needs_float64)

    def forward(
        self,
        inputs: Mapping[str, Any],
        extrapolate: bool = False,
        only: Names = None,
    ) -> Fields:
        """The unknowns and outputs, as ``(batch, dofs)`` tensors, complex if the problem is.

        An input is a tensor or an array in the stored order, a DOLFINx ``Function`` or
        ``Constant``, a number, a function of position, or a list of those. A single sample
        serves the whole batch. The result is differentiable in inputs that require it.

        Inputs unlike those of training raise a ``RangeError``, or with ``extrapolate`` draw a
        ``RangeWarning``. With ``only``, just those results are computed.
        """
        names = self._names(only)
        predictor = self.predictor(names)
        fields = predictor.picked(whole := self._as_inputs(inputs))
        sizes = predictor.range.sizes(fields)
        if complaint := predictor.complaint(fields, sizes) or predictor.folds.complaint(whole):
            self._object(complaint, extrapolate)
        results = predictor.in_chunks(fields, names, True, sizes, self.training)
        if complaint := predictor.not_finite(results):
            self._object(complaint, extrapolate)
        return batches.to_complex({name: results[name] for name in names}, self.signature.results)

    def _object(self, complaint: str, extrapolate: bool) -> None:
        if not (extrapolate or self._is_lenient):
            raise RangeError(f"{complaint} To predict anyway, pass extrapolate=True.")
        warn_of_range(complaint)

    def lenient(self) -> Operator:
        """A view of the operator that always extrapolates, so that a run's report cannot fail."""
        view = copy.copy(self)
        view._is_lenient = True
        return view

    def predict_in_chunks(self, inputs: Fields, precise: bool = False) -> Fields:
        """``predict`` on a batch of any size, in bounded memory, with complex numbers as pairs."""
        unknowns = self.signature.unknowns
        return self.predictor().in_chunks(inputs, unknowns, precise, None, self.training)

    def predict(self, inputs: Fields, precise: bool = False, only: Names = None) -> Fields:
        """The bare map on one batch of tensors, to the unknowns by default and without checks."""
        names = list(self.signature.unknowns) if only is None else self._names(only)
        layouts, predictor = self.signature.inputs, self.predictor(names)
        inputs = {
            name: as_field(x, layouts[name], name) if layouts[name].is_complex else x
            for name, x in inputs.items()
        }
        results = predictor(predictor.picked(inputs), names, precise)
        return batches.to_complex({name: results[name] for name in names}, self.signature.results)

    def unconstrained(self, inputs: Fields) -> Fields:
        """The network's output in physical units, computed in the dtype of its weights."""
        return self.predictor().unconstrained(inputs)

    def offsets(self, inputs: Fields) -> Fields:
        """Each unknown's offset: a constant prediction, before the constraints."""
        return self.predictor().offsets(inputs)

    def rollout(
        self,
        inputs: Mapping[str, Any],
        steps: int,
        per_step: PerStep = None,
        extrapolate: bool = False,
        only: Names = None,
        keep: slice | Sequence[int] | None = None,
    ) -> Fields:
        """The unknowns and outputs after each time step, as ``(batch, steps, dofs)`` tensors.

        Args:
            inputs: The initial state, and the inputs that stay the same.
            steps: The number of steps.
            per_step: For each input that changes, a sequence of its values, one a step.
            extrapolate: Whether to go on, with a warning, from inputs or states that are unlike
                those of training.
            only: The results to keep, in place of all.
            keep: The steps to keep, as an index into all: ``[-1]`` or ``slice(9, None, 10)``.
        """
        names, signature = self._names(only), self.signature
        if not signature.stepping:
            raise InputError("This operator is no time step. Build its problem with feedback=.")
        given = as_schedule(inputs, steps, per_step, signature, self._needs_float64)
        object_to = partial(self._object, extrapolate=extrapolate)
        results = RollOut(self.predictor, given, steps, names, keep, self.training)(object_to)
        return batches.to_complex(results, signature.results)

    def sensors(
        self, name: str, points: ArrayLike, outside: Outside = "error", attached: bool = False
    ) -> Measure:
        """``fx.sensors`` of one result, as ``measure(prediction, inputs)``. Needs no FEniCSx."""
        return Measure(self.signature, name, points, outside, attached)

    def on(self, problem: BaseProblem, extrapolate: bool = False) -> Operator:
        """A copy with the same weights, scales and verdict, on another mesh of its problem.

        Another domain, form or fixed coefficient raises a ``RangeError``, or with ``extrapolate``
        draws a ``RangeWarning``.
        """
        moved = self.moved(problem)
        ranges = {name: (scale.low, scale.high) for name, scale in self.scales.items()}
        if found := "; ".join(differences(self.signature, moved.signature, ranges)):
            self._object(
                f"The operator was trained on another problem: here {found}. Train it further on "
                "this one with fx.train(problem, model=operator).",
                extrapolate,
            )
        return moved

    def moved(self, problem: Fielded) -> Operator:
        """``on`` for any problem with the same fields, to train further there."""
        signature = signature_of(problem)
        if (theirs := _outline(signature)) != (ours := _outline(self.signature)):
            raise InputError(
                f"The operator was trained for {ours}, but this problem has {theirs}. Give the "
                "inputs and unknowns the same names, order and components."
            )
        model = self.model
        if isinstance(model, Network):
            weights = model.weights_on(self.signature, signature)
            model = operators.with_weights(type(model), signature, model.settings, weights)
        else:
            model = copy.deepcopy(model)
        verdict = {key: self.metrics[key] for key in ("failed", "warning") if key in self.metrics}
        limits = moved_limits(
            self.limits, signature, problem.discrete if isinstance(problem, BaseProblem) else None
        )
        metrics = {"origin": self.metrics} | verdict
        return Operator(model, signature, self.scales, metrics, self.proportion, limits)

    def save(self, path: str | Path) -> None:
        """Write one HDF5 file that ``fx.load`` reads; in a folder, it is ``operator.h5``."""
        operators.write(
            path, self.model, signature=self.signature, metrics=self.metrics, **self.state()
        )

    def export(
        self, path: str | Path, dtype: torch.dtype = torch.float32, only: Names = None
    ) -> None:
        """Write a ``torch.export`` program, from inputs to results, that runs without fxpils."""
        names, layouts = self._names(only), self.signature.inputs
        self.predictor(names)  # A plan is not made while tracing.
        example = {n: torch.ones(2, i.size, dtype=dtype.to_real()) for n, i in layouts.items()}
        predict = partial(self.predict, precise=True, only=names)
        operators.export(path, self.model, predict, batches.to_complex(example, layouts))


def _outline(signature: Signature) -> str:
    """The parts in their order, which is that of the network's channels."""
    return " to ".join(
        ", ".join(
            f"{p.name} ({p.real.components}{' complex' * p.is_complex} in "
            f"{p.nodes.points.shape[1] if p.nodes else 0}D)"
            for layout in layouts.values()
            for p in layout.view.parts
        )
        for layouts in (signature.inputs, signature.unknowns)
    )


def load(path: str | Path, model: nn.Module | None = None) -> Operator:
    """The operator in a run's folder or a file.

    Args:
        path: The folder or file.
        model: For a network of your own, an instance to load the weights into.
    """
    content = operators.read(path)
    model = operators.restore_network(content, model, path)
    if warning := content["metrics"].get("warning"):
        warnings.warn(f"{path}: {warning}", stacklevel=2)
    keys = ("signature", "scales", "metrics", "proportion", "limits")
    return Operator(model, *(content[key] for key in keys))
