"""Whether a problem locks, and its response modes."""

from functools import partial

import numpy as np
import torch

from fxpils.discrete import batches
from fxpils.discrete.fields import Fields, Part, nodes_of
from fxpils.discrete.problem import BaseProblem
from fxpils.discrete.proportion import LoadSize, find_proportion
from fxpils.discrete.responses import Modes, find_modes
from fxpils.models.coding import in_unit_box
from fxpils.preconditioners.builders import multipliers
from fxpils.preconditioners.checks import probes
from fxpils.preconditioners.metric import solution_norm

SOFT = 30.0  # A wave's energy over the solution's. It is about one for a clamped membrane.


class Decomposition:
    """Finds each part's modes, orthogonal in its energy if it has one and else in H¹."""

    def __init__(self, problem: BaseProblem, inputs: Fields, states: Fields) -> None:
        self._problem, signature = problem, problem.signature
        self._sobolev = solution_norm(signature, problem.scales, states=states).matrix
        # The calmest sample has the Jacobian that is nearest to that of small deformations.
        departures = (signature.stack(states) - problem.rest()).numpy()
        sizes = (departures * (departures @ self._sobolev)).sum(axis=1)
        calmest = [int(np.where(sizes > 0, sizes, np.inf).argmin())]
        self._departure = departures[calmest]
        self._at = batches.select(states, calmest), batches.select(inputs, calmest)

    def is_soft(self) -> bool:
        """Whether some part has far less energy than a wave of its size across the mesh.

        A network's smallest ripples then outweigh the solution, as a coarse element's locking does.
        """
        problem, signature = self._problem, self._problem.signature
        load = problem.discrete.residual(signature.unstack(problem.rest()), self._at[1])
        for part in signature.stacked_parts():
            dofs, points = part.dofs.ravel(), nodes_of(part).points
            size = np.abs(departure := self._departure[0, dofs]).max()
            if not size or part.name not in signature.laplacians:
                continue
            phases = 3 * in_unit_box(signature.mesh, points).sum(axis=1)
            wave = np.cos(phases).repeat(part.components)
            fields = np.stack([departure / size, wave, np.ones_like(wave), probes(1, len(wave))[0]])
            own, waved, level, rough = (fields * self._energy(part, fields)).sum(axis=1)
            norms = fields**2 @ part.mass.diagonal().repeat(part.components)
            # Scaling a large rotation stretches the body, so the load's work is a second measure.
            work = abs(signature.stack(load).numpy()[0, dofs] @ fields[0]) / size or np.inf
            # In a wave equation the energy is small because its terms cancel.
            is_definite = level / rough > -1e-6 * abs(waved / rough)
            if is_definite and SOFT * min(abs(own), work) / norms[0] < abs(waved) / norms[1]:
                return True
        return False

    def modes(self, inputs: Fields, states: Fields) -> dict[str, Modes]:
        problem, signature = self._problem, self._problem.signature
        system, values = problem.linearize(*self._at), signature.stack(states)
        without_energy = multipliers(system) if system.row_factors is not None else system.parts
        if proportion := find_proportion(problem):  # The network sees loads of one size.
            sizes = LoadSize(proportion, signature)(inputs)
            values = (values / sizes)[sizes[:, 0] != 0]
        modes, departures = {}, (values - problem.rest()).numpy()
        for part in system.parts:
            norms = [self._plain] if part in without_energy else [self._energy, self._plain]
            own = departures[:, part.dofs.ravel()]
            modes[part.name] = find_modes(part, own, *(partial(norm, part) for norm in norms))
        return modes

    def _plain(self, part: Part, x: np.ndarray) -> np.ndarray:
        return x @ self._sobolev[part.dofs.ravel()][:, part.dofs.ravel()]

    def _energy(self, part: Part, x: np.ndarray) -> np.ndarray:
        """A part's own block of the Jacobian times each row, Dirichlet dofs included."""
        problem, signature, (state, inputs) = self._problem, self._problem.signature, self._at
        nudge, dofs = 1e-6 * problem.scales[part.name].scale.max(), part.dofs.ravel()
        steps = torch.zeros(len(x) + 1, signature.size, dtype=torch.float64)
        steps[1:, dofs] = torch.from_numpy(nudge * x)
        fields = batches.aligned(inputs | signature.unstack(signature.stack(state) + steps))
        values = signature.stack({name: f(fields) for name, f in problem.discrete.forms.items()})
        return (values[1:] - values[:1]).numpy()[:, dofs] / nudge
