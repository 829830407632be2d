"""What a run starts from: its operator, and the unit and precision of its loss."""

import dataclasses
import warnings
from typing import Any

import torch
from torch import nn

from fxpils.base import BaseProblem
from fxpils.core import batches
from fxpils.core.problem import Stream
from fxpils.core.protocols import Loss
from fxpils.core.spaces import Fields
from fxpils.errors import InputError, TrainingError
from fxpils.inputs.proportion import Proportion, find_proportion
from fxpils.inputs.scales import Scale, Scaling
from fxpils.losses.projected import ProjectedLoss
from fxpils.losses.relative import RelativeLoss
from fxpils.networks.network import DEFAULT, Network, network_class
from fxpils.networks.stepper import Stepper
from fxpils.operator import Operator
from fxpils.training.settings import Settings


def operator_to_train(
    problem: BaseProblem,
    model: nn.Module | str | None,
    loss: Loss | str | None = None,
    earlier: dict[str, Any] | None = None,
) -> Operator:
    """A new operator around a network, or a copy of one that is to be trained further.

    Whatever the network has chosen by itself gives way to the keywords of an ``earlier`` one.
    """
    if isinstance(model, Operator):
        operator = model.moved(problem)
        if isinstance(operator.model, Network) and not operator.model.follow(problem.survey()):
            warnings.warn(
                "The operator's response modes cannot represent this problem's solutions, so "
                "training starts from a new network.",
                stacklevel=2,
            )
            return operator_to_train(problem, _successor(operator.model, problem), loss, earlier)
        if isinstance(operator.model, Stepper):
            proportion = find_proportion(problem.survey())
            operator.restore({"scales": problem.scales, "proportion": proportion})
            return operator
        scales = {n: _with_range(s, problem.scales[n]) for n, s in operator.scales.items()}
        operator.restore({"scales": scales, "proportion": _kept(model.proportion, problem)})
        return operator
    if model is None or isinstance(model, str):
        model = network_class(model or DEFAULT)(problem)
    if not isinstance(model, nn.Module):
        raise InputError(f"The model is a {type(model).__name__}; pass a name or a torch module.")
    if isinstance(model, Network) and model.signature is not problem.signature.view:
        raise InputError("The network was built for another problem. Build one for this problem.")
    if isinstance(model, Network) and earlier:
        model.adopt(earlier)
    # A loss that evaluates the network itself would not see the loads rescaled.
    is_bare = isinstance(loss, Loss) and model in loss.modules()
    proportion = None if is_bare else find_proportion(problem.survey())
    return Operator(model, problem.signature, problem.scales, proportion=proportion)


def default_network(problem: BaseProblem, settings: Settings) -> str:
    """A stepper brings its own loss and samples, so it gives way to any choice of those."""
    is_open = settings.loss == settings.preconditioner == "auto" and not settings.training_samples
    return Stepper.name if is_open and problem.survey().responses.reduction else DEFAULT


def _successor(model: Network, problem: BaseProblem) -> str:
    has_no_modes = isinstance(model, Stepper) and not problem.survey().responses.reduction
    return DEFAULT if has_no_modes else model.name


def _kept(old: Proportion | None, problem: BaseProblem) -> Proportion | None:
    """The weights are tied to the old loads' size, which holds if they are this problem's too."""
    if old is None or (new := find_proportion(problem.survey())) is None or new.loads != old.loads:
        return None
    return dataclasses.replace(old, odd=old.odd and new.odd)


def _with_range(old: Scale, new: Scale) -> Scale:
    """The weights are tied to the old offset and scale, but the range is that of the new inputs."""
    if old.logarithmic and new.low.min() <= 0:
        raise InputError(
            "The operator reads the logarithm of an input that is no longer positive. Keep it "
            "positive, or train a new operator."
        )
    return dataclasses.replace(old, low=new.low, high=new.high)


def device_of(loss: Loss) -> torch.device:
    """Where a loss needs its arguments. One without tensors of its own takes them anywhere."""
    tensors = [*loss.parameters(), *loss.buffers()]
    return tensors[0].device if tensors else torch.device("cpu")


@torch.no_grad()
def calibrate(problem: BaseProblem, operator: Operator, loss: Loss) -> tuple[float, torch.dtype]:
    """The loss of a constant prediction, and float32 unless its rounding shows in that loss.

    It does for a field that varies little about a large value, and for extreme units.
    """
    inputs = problem.discrete.training_inputs(4, Stream.CALIBRATION.generator())
    inputs = batches.convert(inputs, device_of(loss))
    constant = operator.offsets(inputs)
    exact = loss.per_sample(constant, inputs)
    rounded = loss.per_sample(*(batches.convert(f, torch.float32) for f in (constant, inputs)))
    if not (finite := exact.isfinite()).all():
        # With a finite residual, it is the sample's Jacobian that is singular.
        residual = problem.signature.stack(problem.discrete.residual(constant, inputs))
        if not (finite.any() and residual.isfinite().all()):
            raise TrainingError(
                "The residual is NaN or infinite for a constant solution, which this loss needs "
                "it to be finite for. Use the default loss, or guard each division, root and "
                "logarithm: ufl.ln(ufl.max_value(J, 0.01)), say."
            )
        exact, rounded = exact[finite], rounded[finite]
    unit = float(exact.mean()) or 1.0
    offsets = [abs(s.offset / s.scale).max() for s in operator.scales.values() if not s.logarithmic]
    single = (
        (rounded - exact).abs().max() < 1e-4 * unit and 1e-20 < unit < 1e30 and max(offsets) < 100
    )
    single = single and _fits_float32(problem, operator, inputs)
    unit = (
        1.0 if isinstance(loss, RelativeLoss | ProjectedLoss) else unit
    )  # It is relative already.
    return unit, torch.float32 if single else torch.float64


def _fits_float32(problem: BaseProblem, operator: Operator, inputs: Fields) -> bool:
    """Whether each part and its residual are so near one that their ratios stay in range.

    A constant leaves some equations without a residual, so the state is a rough one.
    """
    signature, rough = problem.signature, {}
    like = next(iter(inputs.values()))
    for name, layout in signature.unknowns.items():
        noise = torch.arange(layout.view.size).to(like).cos().expand(len(like), -1) / 10
        rough[name] = Scaling(layout, operator.scales).restore(noise)
    residual = signature.stack(problem.discrete.residual(rough, inputs)).nan_to_num(0, 0, 0).abs()
    parts = signature.stacked_parts()
    sizes = [float(residual[:, part.dofs].max()) for part in parts]
    sizes += [operator.scales[part.name].scale.max() for part in parts]
    return all(1e-15 < size < 1e15 for size in sizes if size)
