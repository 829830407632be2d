"""The trained operator."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxpils.discrete import batches
from fxpils.discrete.fields import Fields
from fxpils.discrete.scales import Scale, Scaling
from fxpils.discrete.signature import Signature
from fxpils.errors import InputError
from fxpils.models import files
from fxpils.models.matching import as_fields
from fxpils.models.network import Network, signature_of
from fxpils.models.ranges import check_range

DOFS_AT_ONCE = 1_000_000
SAMPLES_AT_ONCE = 32  # On a CPU, more would only overflow the caches.


class Operator(nn.Module):
    """A network with its scales and constraints: inputs to solutions, in physical units.

    Attributes:
        model: The network, which maps standardized fields to standardized fields.
        signature: The inputs, the unknowns and their geometry.
        scales: The offset and scale of each part.
        metrics: How it was trained and how it tested, as in ``metrics.json``.
    """

    def __init__(
        self,
        model: nn.Module,
        signature: Signature,
        scales: dict[str, Scale],
        metrics: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.model, self.signature, self.scales = model, signature, scales
        self.metrics = metrics or {}
        layouts = signature.inputs | signature.unknowns
        self._scalings = {name: Scaling(layout, scales) for name, layout in layouts.items()}
        self.eval()

    def forward(self, inputs: Mapping[str, Any], extrapolate: bool = False) -> Fields:
        """The solution for each sample, as ``(batch, dofs)`` tensors.

        An input is a tensor or an array in the stored order, a DOLFINx ``Function`` or
        ``Constant``, a number, a function of position, or a list of those. A single sample
        serves the whole batch. The result is differentiable in inputs that require it.
        """
        fields = as_fields(inputs, self.signature.inputs)
        check_range(fields, self.signature, self.scales, extrapolate, stacklevel=4)
        return self.predict_in_chunks(fields)

    def predict_in_chunks(self, inputs: Fields) -> Fields:
        """``predict`` on a batch of any size, in bounded memory."""
        count, like = batches.batch_size(inputs), next(iter(inputs.values()))
        size = max(1, DOFS_AT_ONCE // max(self.signature.size, 4096))
        size = 1 << (size.bit_length() - 1)  # A power of two fills vector registers.
        size = min(size, SAMPLES_AT_ONCE) if like.is_cpu else size
        wanted = self.training or any(values.requires_grad for values in inputs.values())
        with torch.set_grad_enabled(wanted and torch.is_grad_enabled()):
            if count > size and torch.is_grad_enabled():
                # The gradient of each slice would be as large as the batch; that of a split is one.
                chunks = zip(*(values.split(size) for values in inputs.values()), strict=True)
                return batches.concatenate(
                    checkpoint(self.predict, dict(zip(inputs, c, strict=True)), use_reentrant=False)
                    for c in chunks
                )
            solution = {
                n: like.new_empty(count, u.size) for n, u in self.signature.unknowns.items()
            }
            for start in range(0, count, size):
                rows = slice(start, start + size)
                for name, values in self.predict(batches.select(inputs, rows)).items():
                    solution[name][rows] = values
            return solution

    def predict(self, inputs: Fields) -> Fields:
        """The bare map on one batch of fields, without conversions or checks."""
        return self.signature.gauge(self.signature.impose(self.unconstrained(inputs), inputs))

    def unconstrained(self, inputs: Fields) -> Fields:
        """The network's output in physical units, in the dtype and on the device of the inputs."""
        like = next(iter(inputs.values()))
        weight = next((p for p in self.model.parameters() if p.is_floating_point()), like)
        standardized = {n: self._scalings[n].standardize(x).to(weight) for n, x in inputs.items()}
        outputs = batches.checked(self.model(standardized), self.signature.unknowns, "model output")
        return {name: self._scalings[name].restore(y.to(like)) for name, y in outputs.items()}

    def offsets(self, inputs: Fields) -> Fields:
        """What a network that outputs zero predicts, before the constraints."""
        like = next(iter(inputs.values()))
        return {
            name: self._scalings[name].restore(like.new_zeros(len(like), layout.size))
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
        """
        per_step = per_step or {}
        if not self.signature.feedback:
            raise InputError("This operator is no time step. Build its problem with feedback=.")
        if steps < 1:
            raise InputError(f"Cannot roll out {steps} steps; ask for at least one.")
        for name, values in per_step.items():
            if name in self.signature.feedback or name in inputs or len(values) != steps:
                raise InputError(
                    f"per_step['{name}'] must hold {steps} values of an input that is neither fed "
                    "back nor in inputs."
                )
        layouts = self.signature.inputs
        current = as_fields({**inputs, **{name: v[0] for name, v in per_step.items()}}, layouts)
        changes = [
            as_fields(current | {name: v[step] for name, v in per_step.items()}, layouts)
            for step in range(steps if per_step else 0)
        ]
        seen = {name: torch.cat([change[name] for change in changes]) for name in per_step}
        check_range(current | seen, self.signature, self.scales, extrapolate, stacklevel=2)
        states: list[Fields] = []
        for step in range(steps):
            current = batches.aligned(current | {name: changes[step][name] for name in per_step})
            states.append(self.predict_in_chunks(current))
            current = self.signature.advance(states[-1], current)
        return {
            name: torch.stack(torch.broadcast_tensors(*(state[name] for state in states)), dim=1)
            for name in states[0]
        }

    def on(self, problem: Any) -> "Operator":
        """A copy with the same weights, scales and verdict, on another problem's mesh."""
        return self.moved(problem)

    def moved(self, problem: Any) -> "Operator":
        """``on`` for any problem with the same fields, to train further there."""
        signature = signature_of(problem)
        if (theirs := _outline(signature)) != (ours := _outline(self.signature)):
            raise InputError(
                f"The operator was trained for {ours}, but this problem has {theirs}. Give the "
                "inputs and unknowns the same names, order and components."
            )
        model = self.model
        if isinstance(model, Network):
            model = files.with_weights(type(model), signature, model.settings, model.state_dict())
        else:
            model = copy.deepcopy(model)
        verdict = {key: self.metrics[key] for key in ("failed", "warning") if key in self.metrics}
        return Operator(model, signature, self.scales, {"origin": self.metrics} | verdict)

    def save(self, path: str | Path) -> None:
        """Write one HDF5 file that ``fx.load`` reads; in a folder, it is ``operator.h5``."""
        files.write(
            path, self.model, signature=self.signature, scales=self.scales, metrics=self.metrics
        )

    def export(self, path: str | Path, dtype: torch.dtype = torch.float32) -> None:
        """Write a ``torch.export`` program, from fields to fields, that runs without fxpils."""
        example = {n: torch.ones(2, i.size, dtype=dtype) for n, i in self.signature.inputs.items()}
        files.export(path, self.model, self.predict, example)


def _outline(signature: Signature) -> str:
    """The parts in their order, which is that of the network's channels."""
    return " to ".join(
        ", ".join(
            f"{p.name} ({p.components} in {p.nodes.points.shape[1] if p.nodes else 0}D)"
            for layout in layouts.values()
            for p in layout.parts
        )
        for layouts in (signature.inputs, signature.unknowns)
    )


def load(path: str | Path, model: nn.Module | None = None) -> Operator:
    """The operator in a run's folder or a file.

    Args:
        path: The folder or file.
        model: For a network of your own, an instance to load the weights into.
    """
    content = files.read(path)
    model = files.restore_network(content, model, path)
    if warning := content["metrics"].get("warning"):
        warnings.warn(f"{path}: {warning}", stacklevel=2)
    return Operator(model, content["signature"], content["scales"], content["metrics"])
