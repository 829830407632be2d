"""States of a time step to find modes from, and more of them without a solve."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fxpils.core import batches
from fxpils.core.problem import Stream
from fxpils.core.spaces import Fields
from fxpils.inputs.survey import Survey
from fxpils.solvers.factorisation import Factorisation

MOST_SNAPSHOTS, MOST_NUMBERS = 1200, 20_000_000
SWEEPS, FEWEST_SWEPT, MOST_SWEPT = 2, 8, 64
SWEPT_DOFS = 50_000_000  # Over all swept roll-outs and their steps.


@dataclass(eq=False)
class Snapshots:
    """Solutions with their inputs, and for each the number of its roll-out."""

    states: Fields
    inputs: Fields
    owners: np.ndarray

    def select(self, rows: np.ndarray) -> Snapshots:
        states, inputs = (
            batches.select(f, torch.from_numpy(rows)) for f in (self.states, self.inputs)
        )
        return Snapshots(states, inputs, self.owners[rows])

    def thinned(self, dofs: int, share: float = 1.0) -> Snapshots:
        return self.select(_affordable(len(self.owners), dofs, share))

    def joined(self, other: Snapshots) -> Snapshots:
        return Snapshots(
            batches.concatenate([self.states, other.states]),
            batches.concatenate([self.inputs, other.inputs]),
            np.append(self.owners, other.owners + self.owners.max() + 1),
        )


def _affordable(count: int, dofs: int, share: float = 1.0) -> np.ndarray:
    """Some of as many states, which come step after step. The early ones change most."""
    kept = int(share * np.clip(MOST_NUMBERS // dofs, 200, MOST_SNAPSHOTS))
    keys = np.random.default_rng(0).random(count) * np.sqrt(1 + np.arange(count))
    return np.sort(keys.argsort()[:kept])


def swept_roll_outs(survey: Survey, inverse: Factorisation) -> Snapshots | None:
    """Rough roll-outs, whose steps are a few applications of one factorisation."""
    signature, discrete = survey.signature, survey.discrete
    count = min(MOST_SWEPT, SWEPT_DOFS // (signature.size * discrete.horizon))
    if count < FEWEST_SWEPT:
        return None
    schedule = discrete.schedule(count, Stream.RESPONSES.generator(0, 2), training=True)
    known: list[Tensor] = []

    def sweep(inputs: Fields) -> Fields:
        start = survey.at_rest(inputs) | signature.stepping.previous(inputs)
        state = 2 * known[1] - known[0] if len(known) == 2 else signature.stack(start)
        state = signature.stack(signature.impose(signature.unstack(state), inputs))
        for _ in range(SWEEPS):
            residuals = discrete.stacked_residual(state, inputs).numpy()
            state = state - torch.from_numpy(inverse.approximate(residuals))
        known[:] = [*known[-1:], state]
        return signature.gauge(signature.unstack(state))

    kept = _affordable(count * discrete.horizon, signature.size)
    states, given = [], []
    largest = 10 * (signature.stack(survey.responses.states) - survey.rest()).abs().max()
    with np.errstate(all="ignore"):
        for index, step in enumerate(signature.stepping.run(sweep, schedule, discrete.horizon)):
            if not (known[-1] - survey.rest()).abs().max() < largest:
                return None
            rows = torch.from_numpy(kept[kept // count == index] % count)
            states.append(batches.select(step[0], rows))
            given.append(batches.select(step[1], rows))
    return Snapshots(batches.concatenate(states), batches.concatenate(given), kept % count)
