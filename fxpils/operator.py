"""The trained operator."""

import copy
import itertools
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fxpils import memory
from fxpils.base import BaseProblem
from fxpils.core import batches
from fxpils.core.maps import is_transformed
from fxpils.core.matching import as_field, as_inputs
from fxpils.core.problem import DiscreteProblem
from fxpils.core.sameness import differences
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.errors import InputError, RangeError
from fxpils.files import operators
from fxpils.inputs.limits import Limits, limits_from_scales, moved_limits, survey_limits
from fxpils.inputs.proportion import LoadSize, Proportion
from fxpils.inputs.ranges import Drift, RangeCheck, RangeWarning
from fxpils.inputs.scales import Scale, Scaling
from fxpils.networks.network import Fielded, Network, signature_of
from fxpils.networks.precision import widened, without_tf32

DOFS_AT_ONCE = 1_000_000
SAMPLES_AT_ONCE = 32  # On a CPU, more would only overflow the caches.
SMALL_BYTES = 2**27  # Asking for the free memory would cost more than such a roll-out risks.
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
        signature, scales, self._size = self.signature, self.scales, None
        if self.proportion:
            scales = self.proportion.linear_scales(scales)
            self._size = LoadSize(self.proportion, signature)
        layouts, loads = (
            signature.inputs | signature.unknowns,
            self._size.loads if self._size else [],
        )
        self._scalings = {name: Scaling(layout, scales) for name, layout in layouts.items()}
        self._linear_scales = scales
        self._needs_float64 = not all(
            1 / FLOAT32_SCALES < s.scale.min() <= s.scale.max() < FLOAT32_SCALES
            for s in scales.values()
        )
        self.limits: dict[str, Limits] = state.get("limits") or limits_from_scales(
            signature, scales, loads
        )
        vars(self).pop("_range", None)

    def set_limits(self, problem: DiscreteProblem) -> None:
        """Set the limits to the problem's distributions, once training on them has ended."""
        limits = survey_limits(problem, self._linear_scales, self._size, self.predict_in_chunks)
        self.restore(self.state() | {"limits": limits})

    @cached_property
    def _range(self) -> RangeCheck:
        return RangeCheck(self.signature, self._linear_scales, self.limits, self._size)

    def forward(
        self,
        inputs: Mapping[str, Any],
        extrapolate: bool = False,
        only: Sequence[str] | None = None,
    ) -> Fields:
        """The solution for each sample, as ``(batch, dofs)`` tensors, complex if the problem is.

        An input is a tensor or an array in the stored order, a DOLFINx ``Function`` or
        ``Constant``, a number, a function of position, or a list of those. A single sample
        serves the whole batch. The result is differentiable in inputs that require it.

        Inputs unlike those of training raise a ``RangeError``, or with ``extrapolate`` draw a
        ``RangeWarning``.
        """
        fields = as_inputs(inputs, self.signature, self._needs_float64)
        sizes = self._range.sizes(fields)
        if complaint := self._range.complaint(fields, sizes):
            self._object(complaint, extrapolate, stacklevel=4)
        solution = self.predict_in_chunks(fields, precise=True, sizes=sizes)
        if complaint := _not_finite(solution):
            self._object(complaint, extrapolate, stacklevel=4)
        names = list(self.signature.results if only is None else only)
        results = solution | self.signature.evaluate(
            solution, fields, [n for n in names if n not in solution]
        )
        return batches.to_complex({name: results[name] for name in names}, self.signature.results)

    def _object(self, complaint: str, extrapolate: bool, stacklevel: int) -> None:
        if not (extrapolate or self._is_lenient):
            raise RangeError(f"{complaint} To predict anyway, pass extrapolate=True.")
        warnings.warn(complaint, RangeWarning, stacklevel=stacklevel + 1)

    def lenient(self) -> "Operator":
        """A view of the operator that always extrapolates, so that a run's report cannot fail."""
        view = copy.copy(self)
        view._is_lenient = True
        return view

    def predict_in_chunks(
        self, inputs: Fields, precise: bool = False, sizes: Tensor | None = None
    ) -> Fields:
        """``predict`` on a batch of any size, in bounded memory, with complex numbers as pairs."""
        count, like = batches.batch_size(inputs), next(iter(inputs.values()))
        size = max(1, DOFS_AT_ONCE // max(self.signature.size, 4096))
        size = 1 << (size.bit_length() - 1)  # A power of two fills vector registers.
        size = min(size, SAMPLES_AT_ONCE) if like.is_cpu else size
        predict = partial(self._predict, precise=precise)
        if any(map(is_transformed, inputs.values())):
            with torch.enable_grad():  # Without it, networks overwrite their intermediate values.
                return batches.concatenate(map(predict, batches.chunks(inputs, size)))
        wanted = self.training or any(values.requires_grad for values in inputs.values())
        with torch.set_grad_enabled(wanted and torch.is_grad_enabled()):
            if count > size and torch.is_grad_enabled():
                # The gradient of each slice would be as large as the batch; that of a split is one.
                chunks = zip(*(values.split(size) for values in inputs.values()), strict=True)
                return batches.concatenate(
                    checkpoint(predict, dict(zip(inputs, c, strict=True)), use_reentrant=False)
                    for c in chunks
                )
            if 0 < count <= size:
                return {name: u.contiguous() for name, u in predict(inputs, sizes=sizes).items()}
            solution = {
                n: like.new_empty(count, u.size) for n, u in self.signature.unknowns.items()
            }
            for start in range(0, count, size):
                rows = slice(start, start + size)
                known = None if sizes is None else sizes[rows]
                for name, values in predict(batches.select(inputs, rows), sizes=known).items():
                    solution[name][rows] = values
            return solution

    def predict(self, inputs: Fields, precise: bool = False) -> Fields:
        """The bare map on one batch of ``(batch, dofs)`` tensors, without checks."""
        layouts = self.signature.inputs
        inputs = {
            name: as_field(x, layouts[name], name) if layouts[name].is_complex else x
            for name, x in inputs.items()
        }
        return batches.to_complex(self._predict(inputs, precise), self.signature.unknowns)

    def _predict(self, inputs: Fields, precise: bool, sizes: Tensor | None = None) -> Fields:
        solution = self.unconstrained(inputs, precise, sizes)
        return self.signature.gauge(self.signature.impose(solution, inputs), inputs)

    def unconstrained(
        self, inputs: Fields, precise: bool = False, sizes: Tensor | None = None
    ) -> Fields:
        """The network's output in physical units, in the dtype and on the device of the inputs.

        The network computes in the dtype of its weights, or if ``precise`` in that of the inputs
        where that is wider. It sees loads of the usual size, and the result is scaled back by
        their ``sizes``, which a caller that has them need not have computed again.
        """
        if self._size is None:
            return self._through_network(inputs, precise)
        loads, size = self._size.loads, self._size(inputs) if sizes is None else sizes
        vanish = size == 0
        if followed := any(inputs[n].requires_grad or is_transformed(inputs[n]) for n in loads):
            # The size has no derivative at zero, but a linear map has the same one everywhere.
            # So it is taken at a usual load, whose solution is subtracted again.
            usual = self._size.usual(inputs)
            inputs = {
                name: torch.where(vanish, x + usual[name] if name in usual else x.detach(), x)
                for name, x in inputs.items()
            }
            divisor = size = self._size(inputs)
        else:
            divisor = size.masked_fill(vanish, 1)
        solution = self._through_network(inputs | {n: inputs[n] / divisor for n in loads}, precise)
        solution = {name: size * values for name, values in solution.items()}
        if followed:
            return {name: u - vanish * u.detach() for name, u in solution.items()}
        return solution

    def _through_network(self, inputs: Fields, precise: bool) -> Fields:
        like = next(iter(inputs.values()))
        weight = next((p for p in self.model.parameters() if p.is_floating_point()), like)
        standardized = {n: self._scalings[n].standardize(x) for n, x in inputs.items()}
        outputs = None
        with without_tf32(weight.device):
            if precise and like.itemsize > weight.itemsize:
                # A network of the user's may insist on float32 somewhere inside.
                with suppress(*() if isinstance(self.model, Network) else (RuntimeError,)):
                    outputs = widened(self.model)(batches.convert(standardized, weight.device))
            if outputs is None:
                outputs = self.model(batches.convert(standardized, weight))
        outputs = batches.checked(outputs, self.signature.view.unknowns, "model output")
        return {name: self._scalings[name].restore(y.to(like)) for name, y in outputs.items()}

    def offsets(self, inputs: Fields) -> Fields:
        """Each unknown's offset: a constant prediction, before the constraints."""
        like = next(iter(inputs.values()))
        return {
            name: self._scalings[name].restore(like.new_zeros(len(like), layout.view.size))
            for name, layout in self.signature.unknowns.items()
        }

    def rollout(
        self,
        inputs: Mapping[str, Any],
        steps: int,
        per_step: Mapping[str, Sequence[Any]] | None = None,
        extrapolate: bool = False,
    ) -> Fields:
        """The solution after each time step, as ``(batch, steps, dofs)`` tensors.

        Args:
            inputs: The initial state, and the inputs that stay the same.
            steps: The number of steps.
            per_step: For each input that changes, a sequence of its values, one a step.
            extrapolate: Whether to go on, with a warning, from inputs or states that are unlike
                those of training.
        """
        per_step = per_step or {}
        if not (stepping := self.signature.stepping):
            raise InputError("This operator is no time step. Build its problem with feedback=.")
        if not isinstance(steps, Integral) or steps < 1:
            raise InputError(f"Cannot roll out {steps} steps; ask for a whole number from 1 up.")
        for name, values in per_step.items():
            if name in stepping.states or name in inputs or len(values) != steps:
                raise InputError(
                    f"per_step['{name}'] must hold {steps} values of an input that is neither fed "
                    "back nor in inputs."
                )
        convert = partial(as_inputs, signature=self.signature, wide=self._needs_float64)
        current = convert({**inputs, **{name: v[0] for name, v in per_step.items()}})
        like = next(iter(current.values()))
        size = 2 * int(steps) * len(like) * self.signature.size * like.itemsize
        if like.is_cpu and size > SMALL_BYTES:
            memory.require(size, f"A roll-out of {steps:,} steps", "Take fewer steps or samples.")
        changes = [
            convert(current | {name: v[step] for name, v in per_step.items()})
            for step in range(steps if per_step else 0)
        ]
        drift, counter, objected = Drift(self._range, current), itertools.count(), set()

        def object_once(kind: str, complaint: str | None) -> None:
            if complaint and kind not in objected:
                self._object(complaint, extrapolate, stacklevel=5)
                objected.add(kind)

        def checked_step(inputs: Fields) -> Fields:
            step, sizes = next(counter), self._range.sizes(inputs)
            when = f" at step {step + 1}"
            if "input" not in objected:
                complaint = self._range.complaint(inputs, sizes, when)
                object_once("input", complaint or drift.complaint(inputs, sizes, step))
            solution = self.predict_in_chunks(inputs, precise=True, sizes=sizes)
            object_once("result", _not_finite(solution, when))
            return solution

        def drive(step: int, inputs: Fields) -> Fields:
            return batches.aligned(inputs | {name: changes[step][name] for name in per_step})

        states = [state for state, _ in stepping.run(checked_step, current, steps, drive)]
        stacked = {
            name: torch.stack(torch.broadcast_tensors(*(state[name] for state in states)), dim=1)
            for name in states[0]
        }
        return batches.to_complex(stacked, self.signature.unknowns)

    def on(self, problem: BaseProblem, extrapolate: bool = False) -> "Operator":
        """A copy with the same weights, scales and verdict, on another mesh of its problem.

        Another domain, form or fixed coefficient raises a ``RangeError``, or with ``extrapolate``
        draws a ``RangeWarning``.
        """
        moved = self.moved(problem)
        if found := "; ".join(differences(self.signature, moved.signature)):
            self._object(
                f"The operator was trained on another problem: here {found}. Train it further on "
                "this one with fx.train(problem, model=operator).",
                extrapolate,
                stacklevel=2,
            )
        return moved

    def moved(self, problem: Fielded) -> "Operator":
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

    def export(self, path: str | Path, dtype: torch.dtype = torch.float32) -> None:
        """Write a ``torch.export`` program, from fields to fields, that runs without fxpils."""
        example = {
            n: torch.ones(2, i.size, dtype=dtype.to_real())
            for n, i in self.signature.inputs.items()
        }
        example = batches.to_complex(example, self.signature.inputs)
        operators.export(path, self.model, partial(self.predict, precise=True), example)


def _not_finite(solution: Fields, when: str = "") -> str | None:
    if found := batches.first_not_finite(solution):
        return (
            f"The prediction of '{found[0]}' for sample {found[1]}{when} is NaN or infinite. Check "
            "the inputs' units, and pass float64 values if they are extreme."
        )
    return None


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
