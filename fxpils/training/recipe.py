"""The one recipe for all problems: the objective, the optimiser and its schedule."""

import math

import torch
from torch import Tensor, nn

from fxpils.errors import InputError
from fxpils.models.network import Network
from fxpils.training.settings import Settings
from fxpils.training.soap import Soap

WARM_UP_STEPS = 30


class Recipe:
    """What a step does with each sample's loss."""

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        if not self.parameters:
            raise InputError("The model has no trainable parameters. Pass one that has.")
        suited = (model if isinstance(model, Network) else Network).rate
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
