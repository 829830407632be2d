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
from fxpils.discrete.constraints import Constraint, Gauge
from fxpils.discrete.fields import Fields, Layout, Nodes, Part
from fxpils.discrete.linear import SparseMap, Table
from fxpils.discrete.scales import Scale, Scaling
from fxpils.discrete.signature import Signature
from fxpils.errors import InputError
from fxpils.models.matching import as_fields
from fxpils.models.network import Network, network_class, signature_of
from fxpils.models.ranges import warn_outside_range
from fxpils.storage import Format, replacing

FORMAT = Format(
    "fxpils operator",
    version=1,
    classes=(Signature, Layout, Part, Nodes, Constraint, Gauge, Scale, SparseMap, Table),
)
FILE_NAME = "operator.h5"
DOFS_AT_ONCE = 300_000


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

    def forward(self, inputs: Mapping[str, Any]) -> Fields:
        """The solution for each sample, as ``(batch, dofs)`` tensors.

        An input is a tensor or an array in the stored order, a DOLFINx ``Function`` or
        ``Constant``, a number, a function of position, or a list of those. A single sample
        serves the whole batch. The result is differentiable in inputs that require it.
        """
        return self.predict_in_chunks(self._accept(inputs))

    def _accept(self, inputs: Mapping[str, Any]) -> Fields:
        fields = as_fields(inputs, self.signature.inputs)
        warn_outside_range(fields, self.signature, self.scales)
        return fields

    def predict_in_chunks(self, inputs: Fields) -> Fields:
        """``predict`` on a batch of any size, in bounded memory."""
        count, size = (
            batches.batch_size(inputs),
            max(1, DOFS_AT_ONCE // max(self.signature.size, 4096)),
        )
        wanted = self.training or any(values.requires_grad for values in inputs.values())
        with torch.set_grad_enabled(wanted and torch.is_grad_enabled()):
            if count > size and torch.is_grad_enabled():
                return batches.concatenate(
                    checkpoint(self.predict, chunk, use_reentrant=False)
                    for chunk in batches.chunks(inputs, size)
                )
            like = next(iter(inputs.values()))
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
        states: list[Fields] = []
        current = dict(inputs)
        for step in range(steps):
            if per_step or not step:
                current = self._accept(current | {n: v[step] for n, v in per_step.items()})
            states.append(self.predict_in_chunks(current))
            current = self.signature.advance(states[-1], current)
        return {name: torch.stack([state[name] for state in states], dim=1) for name in states[0]}

    def on(self, problem: Any) -> "Operator":
        """A copy with the same weights and scales, on another problem's mesh."""
        signature = signature_of(problem)
        if (theirs := _outline(signature)) != (ours := _outline(self.signature)):
            raise InputError(
                f"The operator was trained for {ours}, but this problem has {theirs}. Give the "
                "inputs and unknowns the same names and components."
            )
        if isinstance(self.model, Network):
            model: nn.Module = _build(self.model.name, signature, self.model.settings)
            model.to(next(self.model.parameters()).device).load_state_dict(self.model.state_dict())
        else:
            model = copy.deepcopy(self.model)
        return Operator(model, signature, self.scales, {"origin": self.metrics})

    def save(self, path: str | Path) -> None:
        """Write one HDF5 file that ``fx.load`` reads."""
        built_in = isinstance(self.model, Network)
        content = {
            "network": self.model.name if built_in else None,
            "settings": self.model.settings if built_in else {"class": type(self.model).__name__},
            "weights": dict(self.model.state_dict()),
            "signature": self.signature,
            "scales": self.scales,
            "metrics": self.metrics,
        }
        FORMAT.write(path, content)

    def export(self, path: str | Path, dtype: torch.dtype = torch.float32) -> None:
        """Write a ``torch.export`` program, from fields to fields, that runs without fxpils."""
        example = {n: torch.ones(2, i.size, dtype=dtype) for n, i in self.signature.inputs.items()}
        batch = torch.export.Dim("batch", min=1)
        shapes = ({name: {0: batch} for name in example},)
        program = torch.export.export(_Program(self), (example,), dynamic_shapes=shapes)
        with replacing(Path(path)) as temporary, temporary.open("wb") as stream:
            torch.export.save(program, stream)


class _Program(nn.Module):
    def __init__(self, operator: Operator) -> None:
        super().__init__()
        self.operator = operator

    def forward(self, inputs: Fields) -> Fields:
        return self.operator.predict(inputs)


def _outline(signature: Signature) -> dict[str, str]:
    layouts = signature.inputs | signature.unknowns
    return {
        part.name: f"{part.components} in {part.nodes.points.shape[1] if part.nodes else 0}D"
        for layout in layouts.values()
        for part in layout.parts
    }


def _build(name: str, signature: Signature, settings: dict[str, Any]) -> Network:
    with torch.random.fork_rng(devices=[]):  # The weights are replaced; leave the seed alone.
        return network_class(name)(signature, **settings)


def read(path: str | Path) -> dict[str, Any]:
    """The contents of an operator's file, or of the one in a run's folder."""
    return FORMAT.read(Path(path, FILE_NAME) if Path(path).is_dir() else path)


def load(path: str | Path, model: nn.Module | None = None) -> Operator:
    """The operator in a run's folder or a file.

    Args:
        path: The folder or file.
        model: For a network of your own, an instance to load the weights into.
    """
    content = read(path)
    if model is None and content["network"] is None:
        raise InputError(
            f"'{path}' holds the weights of your own network, {content['settings']['class']}. "
            "Pass an instance of it: fx.load(path, model=...)."
        )
    if model is None:
        model = _build(content["network"], content["signature"], content["settings"])
    try:
        model.load_state_dict(content["weights"])
    except RuntimeError as error:
        raise InputError(f"The weights in '{path}' are those of another network: {error}") from None
    if warning := content["metrics"].get("warning"):
        warnings.warn(f"{path}: {warning}", stacklevel=2)
    return Operator(model, content["signature"], content["scales"], content["metrics"])
