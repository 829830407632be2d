"""The share of each part in a dual norm, which weighs parts by their energy."""

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components

from fxpils.discrete.fields import nodes_of
from fxpils.discrete.linear import LinearMap, Table
from fxpils.discrete.maps import Chain, Diagonal
from fxpils.discrete.scales import Scale
from fxpils.preconditioners.system import System

# A part with less of its group's energy than this is not learnt.
LEAST_SHARE = 1e-4


class Shares:
    """Energies of parts that are coupled have common units; those of separate groups have none.

    Attributes:
        factors: For each row, what gives each group the same weight.
        neglects_a_part: Whether a part has next to none of its group's energy.
    """

    def __init__(self, system: System, norm: LinearMap, scales: dict[str, Scale]) -> None:
        self.factors, self.neglects_a_part = np.ones(len(system.free)), False
        if len(system.parts) == 1:
            return
        count, groups = connected_components(system.couplings > 0, directed=False)
        energies = _energies(system, norm, scales)
        totals = np.bincount(groups, energies)[groups]
        self.neglects_a_part = bool((energies < LEAST_SHARE * totals).any())
        if count > 1:
            self.factors = np.where(totals > 0, totals, 1)[system.owners] ** -0.5

    def levelled(self, norm: LinearMap) -> LinearMap:
        """``norm`` with the same weight for each group."""
        factors = Diagonal(Table(self.factors))
        return norm if (self.factors == 1).all() else Chain([factors, norm, factors])


def _energies(system: System, norm: LinearMap, scales: dict[str, Scale]) -> np.ndarray:
    """For each part, the norm of the residual that a long wave of the part's scale causes."""
    waves = np.zeros((len(system.parts), len(system.free)))
    for wave, part in zip(waves, system.parts, strict=True):
        points = nodes_of(part).points
        phase = 3 * (points - points.min(axis=0)).sum(axis=1) / np.ptp(points, axis=0).max()
        wave[part.dofs] = np.cos(phase)[:, None] * scales[part.name].scale
    residuals = torch.from_numpy(waves @ system.jacobian.T).contiguous()
    return (residuals * norm.apply(residuals)).sum(dim=1).numpy(force=True)
