"""Other label-free methods, to compare with. The core never imports them."""

from fxpils.baselines.energy import EnergyLoss
from fxpils.baselines.equation import Equation, Jet
from fxpils.baselines.last_layer import LastLayer
from fxpils.baselines.pi_deeponet import CollocationLoss
from fxpils.baselines.pino import DifferenceLoss
from fxpils.baselines.selection import LOSSES, select

__all__ = [
    "LOSSES",
    "CollocationLoss",
    "DifferenceLoss",
    "EnergyLoss",
    "Equation",
    "Jet",
    "LastLayer",
    "select",
]
