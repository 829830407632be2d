"""The baselines by name."""

from collections.abc import Mapping
from typing import Any

import torch

from fxpils.base import BaseProblem
from fxpils.baselines.energy import EnergyLoss
from fxpils.baselines.equation import Equation
from fxpils.baselines.last_layer import LastLayer
from fxpils.baselines.pi_deeponet import CollocationLoss
from fxpils.baselines.pino import DifferenceLoss
from fxpils.errors import InputError
from fxpils.networks.deeponet import DeepONet
from fxpils.networks.network import DEFAULT, network_class
from fxpils.operator import Operator

# Each baseline, and the network that it takes unless told otherwise.
LOSSES = {
    "pino": "fno",
    "pi-deeponet": "deeponet",
    "pi-deeponet-random": "deeponet",
    "energy": DEFAULT,
    "last-layer": DEFAULT,
}
RANDOM_POINTS = 1024


def select(
    loss: str,
    problem: BaseProblem,
    model: Any = None,
    *,
    equation: Equation | None = None,
    networks: Mapping[str, Mapping[str, Any]] | None = None,
    preconditioner: Any = "auto",
    seed: int = 0,
) -> tuple[Any, Any]:
    """The ``model`` and ``loss`` to give ``fx.train``. The name of a core loss passes through.

    Args:
        loss: One of ``LOSSES``, or any that ``fx.train`` knows.
        problem: The problem.
        model: As ``fx.train`` takes it.
        equation: The problem's strong form, for PINO and PI-DeepONet.
        networks: For a network's name, the keywords to build it with.
        preconditioner: The last layer.
        seed: The seed of a new network's weights.
    """
    collocates = loss.startswith("pi-deeponet") and loss in LOSSES
    if (collocates or loss == "pino") and equation is None:
        raise InputError(
            f"The loss '{loss}' needs the equation's strong form, which only the built-in problems "
            "have. Pass one as equation=, or use the preconditioned loss."
        )
    if model is None and loss not in LOSSES and DEFAULT not in (networks or {}):
        return None, loss  # fx.train chooses.
    model = LOSSES.get(loss, DEFAULT) if model is None else model
    if isinstance(model, str):
        keywords = dict((networks or {}).get(model, {}))
        if collocates and model == "deeponet" and equation and not equation.boundary_penalty:
            scale = problem.scales[next(iter(problem.signature.unknowns))]
            keywords["edge_value"] = float(-scale.offset[0] / scale.scale[0])
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model = network_class(model)(problem, **keywords)

    if collocates and equation:
        if not isinstance(model, DeepONet):
            raise InputError(
                f"The loss '{loss}' differentiates a DeepONet's trunk, and this model has none. "
                "Use the network 'deeponet'."
            )
        points = RANDOM_POINTS if loss.endswith("random") else None
        return model, CollocationLoss(problem, model, equation, points)
    if loss == "pino" and equation:
        return model, DifferenceLoss(problem, equation)
    if loss == "energy":
        return model, EnergyLoss(problem)
    if loss == "last-layer":
        if isinstance(model, Operator):
            raise InputError("A last layer changes what a network learns. Start from a new one.")
        return LastLayer(problem, model, preconditioner), "plain"
    return model, loss
