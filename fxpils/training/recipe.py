"""The one recipe for all problems: the objective, the optimiser and its schedule."""

import math

import torch
from torch import Tensor, nn

from fxpils.core.protocols import Loss
from fxpils.errors import InputError
from fxpils.inputs.survey import Survey
from fxpils.losses.relative import RelativeLoss
from fxpils.networks.network import Network
from fxpils.training.settings import DEFAULT_STEPS, ROLL_OUT_STEPS, Settings
from fxpils.training.soap import Soap

WARM_UP_STEPS = 30
# Without a lattice a step costs what its residual does. So a nonlinear problem takes as many as
# these dofs allow, up to a multiple of the usual. An energy's gradient is several times cheaper.
WITH_ENERGY, WITHOUT_ENERGY = (100_000_000, 12), (45_000_000, 2)
STEPS_A_MINUTE = 5000


def has_no_lattice(model: nn.Module) -> bool:
    return isinstance(model, Network) and model.settings.get("depth") == 0


def default_steps(model: nn.Module, loss: Loss, survey: Survey) -> int:
    usual = ROLL_OUT_STEPS if survey.signature.stepping else DEFAULT_STEPS
    has_energy = isinstance(loss, RelativeLoss) and loss.metric.energy
    if has_no_lattice(model) and not survey.is_linear:
        dofs, factor = WITH_ENERGY if has_energy else WITHOUT_ENERGY
        return min(factor * usual, max(usual, int(round(dofs / survey.signature.size, -3))))
    if isinstance(model, Network) and model.settings.get("modes") and has_energy:
        return usual if has_no_lattice(model) else usual * 4 // 3
    if any(part.element for part in survey.signature.stacked_parts()):
        usual = usual * 3 // 2  # Moments are further from what a network gives than nodal values.
    return (model.steps if isinstance(model, Network) else None) or usual


class Recipe:
    """What a step does with each sample's loss."""

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        if not self.parameters:
            raise InputError("The model has no trainable parameters. Pass one that has.")
        suited = (model if isinstance(model, Network) else Network).rate
        if has_no_lattice(model):  # Its runs are long, and their noise sets the final error.
            steps = settings.steps or STEPS_A_MINUTE * (settings.minutes or 0)
            suited *= math.sqrt(DEFAULT_STEPS / max(steps, DEFAULT_STEPS))
        # Adam does not scale a layer's rate by its width, as Soap does.
        self.peak_rate = settings.rate or (suited if settings.optimizer == "soap" else suited / 5)
        self._settings = settings
        kind = {"soap": Soap, "adam": torch.optim.Adam}[settings.optimizer]
        self.optimizer: Soap | torch.optim.Adam = kind(self.parameters, lr=self.peak_rate)

    def objective(self, losses: Tensor) -> Tensor:
        """Each sample's term, from its loss relative to that of a constant prediction.

        The root keeps samples with large solutions from drowning the others, and the gradient
        from fading as the error falls.
        """
        if self._settings.objective == "mean":
            return losses
        return (losses.clamp(min=0) + 1e-16).sqrt()

    def set_rate(self, step: int, progress: float) -> None:
        cosine, final = self._settings.schedule == "cosine", self._settings.final_rate
        remaining = (1 + math.cos(math.pi * progress)) / 2 if cosine else 1 - progress
        rate = final + (self.peak_rate - final) * remaining
        for group in self.optimizer.param_groups:
            group["lr"] = rate * min(1, (step + 1) / WARM_UP_STEPS)
