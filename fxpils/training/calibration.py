"""What a run adapts to its problem: the loss's unit and precision."""

from typing import Any

import torch

from fxpils.discrete import batches
from fxpils.discrete.fields import Fields
from fxpils.discrete.problem import BaseProblem, Stream
from fxpils.discrete.scales import Scaling
from fxpils.errors import TrainingError
from fxpils.losses.relative import RelativeLoss
from fxpils.models.operator import Operator


def device_of(loss: torch.nn.Module) -> torch.device:
    """Where a loss needs its arguments. One without tensors of its own takes them anywhere."""
    tensors = [*loss.parameters(), *loss.buffers()]
    return tensors[0].device if tensors else torch.device("cpu")


@torch.no_grad()
def calibrate(problem: BaseProblem, operator: Operator, loss: Any) -> tuple[float, torch.dtype]:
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
    unit = 1.0 if isinstance(loss, RelativeLoss) else unit  # It is relative already.
    return unit, torch.float32 if single else torch.float64


def _fits_float32(problem: BaseProblem, operator: Operator, inputs: Fields) -> bool:
    """Whether each part and its residual are so near one that their ratios stay in range.

    A constant leaves some equations without a residual, so the state is a rough one.
    """
    signature, rough = problem.signature, {}
    for name, constant in operator.offsets(inputs).items():
        noise = torch.arange(constant.shape[1]).to(constant).cos().expand_as(constant) / 10
        rough[name] = Scaling(signature.unknowns[name], operator.scales).restore(noise)
    residual = signature.stack(problem.discrete.residual(rough, inputs)).nan_to_num(0, 0, 0).abs()
    parts = signature.stacked_parts()
    sizes = [float(residual[:, part.dofs].max()) for part in parts]
    sizes += [operator.scales[part.name].scale.max() for part in parts]
    return all(1e-15 < size < 1e15 for size in sizes if size)
