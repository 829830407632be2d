"""The samples of a stepper: states from its own roll-outs, which on its modes cost little."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from fxpils.core import batches
from fxpils.core.maps import Table
from fxpils.core.problem import Stream
from fxpils.core.spaces import Fields
from fxpils.core.stepping import Listed, Schedule
from fxpils.inputs.reduction import roots
from fxpils.inputs.survey import Survey
from fxpils.operator import Operator
from fxpils.prediction.modal import Decoder, Trace, as_read, encoded, stays_on_modes
from fxpils.ranks import Ranks
from fxpils.training.samples import FURTHEST_STATE, GROWTH, Samples
from fxpils.training.settings import Settings

STATES = 8  # For each sample of a batch.
CHANGED = 1  # Of those, the ones that take the other inputs of another roll-out.
RENEWAL = 50  # The most steps between roll-outs.
FEWEST, MOST_NUMBERS = 16, 40_000_000  # Roll-outs, and all that they hold.
COEFFICIENTS = 1000  # About the most that a step on modes holds.
CONTINUED = 0.25  # The share that starts at a response, and so reaches twice the horizon.
NOISE = 0.05  # The most that a state usually moves aside, of the distance between two others.


class Visits(Samples):
    """Every few steps the operator is rolled out anew, and batches are drawn from those states."""

    def __init__(
        self,
        survey: Survey,
        operator: Operator,
        dtype: torch.dtype,
        settings: Settings,
        ranks: Ranks,
        device: torch.device,
    ) -> None:
        super().__init__(survey.discrete, operator.scales, settings, ranks, device)
        self._operator, self._predictor = operator, operator.predictor()
        self._starts = batches.convert(survey.responses.inputs, device)
        signature, horizon = survey.signature, survey.discrete.horizon
        self._on_modes = stays_on_modes(self._predictor)
        modal = roots(signature) if self._on_modes else {}
        size = COEFFICIENTS + sum(f.size for n, f in signature.inputs.items() if n not in modal)
        # On modes, roll-outs are so cheap that most of their states can go unused.
        wanted = max(FEWEST, RENEWAL * STATES * self._batch // horizon) * (4 if modal else 1)
        self._count = max(4, min(wanted, MOST_NUMBERS // (size * horizon)))
        self._lasts = int(np.clip(self._count * horizon // (STATES * self._batch), 1, RENEWAL))
        self._until, self._dtype = 0, dtype
        changes = np.tile(
            np.arange(STATES) < CHANGED * (not survey.discrete.histories), (self._batch, 1)
        )
        self._changes = Table(changes[self._rows].ravel().astype(int))

    @torch.no_grad()
    def draw(self, step: int, progress: float = 1.0) -> Fields:
        if step >= self._until:
            self._renew(step, progress)
        rng = Stream.BATCHES.generator(self._seed, step)
        places = np.searchsorted(self._chances, rng.random((3, self._batch, STATES)))
        shape = self._batch, STATES
        sizes = NOISE * rng.standard_normal(shape) * rng.random(shape) ** 2
        here, *others = torch.from_numpy(places[:, self._rows].reshape(3, -1)).to(self._device)
        noise = torch.from_numpy(sizes[self._rows].reshape(-1, 1)).to(self._device)

        def at(series: Tensor, places: Tensor) -> Tensor:
            return series[places // self._count, places % self._count]

        # If no history says which inputs change during a roll-out, any may.
        changes = self._changes.like(here) > 0
        swapped, states = others[0].where(changes, here), self._problem.signature.stepping.states
        inputs = {n: at(x, here if n in states else swapped) for n, x in self._trace.given.items()}
        for name, series in self._trace.coefficients.items():
            if name in roots(self._problem.signature):
                # States beside the roll-outs teach it to return to them.
                aside = at(series, others[0]) - at(series, others[1])
                inputs[name] = self._decoder.field(name, at(series, here) + noise.to(aside) * aside)
        return {name: inputs[name] for name in self._problem.signature.inputs}

    def _renew(self, step: int, progress: float) -> None:
        self._made = step, progress, parameters_to_vector(self._operator.model.parameters()).clone()
        self._until, horizon = step + self._lasts, self._problem.horizon
        rng, states = (
            Stream.BATCHES.generator(self._seed, step, 0),
            self._problem.signature.stepping.states,
        )
        steps = int(np.clip(horizon * progress / GROWTH, min(8, horizon), horizon))
        schedule = self._problem.schedule(self._count, rng, training=True)
        first = batches.convert(self._noted(schedule.first), self._device)
        # Short roll-outs reach the late states only from there.
        count = int(self._count * max(CONTINUED, 1 - CONTINUED - steps / horizon))
        rows = rng.integers(batches.batch_size(self._starts), size=count)
        first |= {n: torch.cat([self._starts[n][rows], first[n][count:]]) for n in states}
        each = [schedule.at(index) for index in range(steps)]
        driven = {name: torch.stack([given[name] for given in each]) for name in each[0]}
        first, driven = (batches.convert(f, self._device, self._dtype) for f in (first, driven))
        schedule = Schedule(first, {name: Listed(values) for name, values in driven.items()})
        if self._on_modes:
            self._trace = Trace.of(self._predictor, schedule, steps)
            self._decoder = Decoder(self._predictor, next(iter(first.values())), states)
        else:
            self._trace = Trace(self._on_the_mesh(schedule, steps), {})
        going = self._going().cummin(dim=0).values.cpu().numpy()
        going[0] = True
        # An early error lasts longest.
        chances = (going / np.sqrt(np.arange(steps) + 0.05 * horizon)[:, None]).cumsum()
        self._chances = chances / chances[-1]

    def _on_the_mesh(self, schedule: Schedule, steps: int) -> Fields:
        stepping, first = self._problem.signature.stepping, schedule.first
        history = [x for _, x in stepping.run(self._operator.predict_in_chunks, schedule, steps)]
        return {name: values.expand(steps, -1, -1) for name, values in first.items()} | {
            name: torch.stack([inputs[name] for inputs in history])
            for name in [*stepping.states, *schedule.series]
        }

    def _going(self) -> Tensor:
        """Whether each state is within a multiple of the responses' distance from their mean."""
        going = []
        for name in self._problem.signature.stepping.states:
            known = self._starts[name].to(self._dtype)
            if (series := self._trace.given.get(name)) is None:
                series = as_read(self._predictor, name, self._trace.coefficients[name])
                known = encoded(self._predictor, name, known)
            middle = known.mean(dim=0)
            reach = torch.cat([known, series[0]]).sub(middle).norm(dim=1).max()
            going.append((series - middle).norm(dim=2) <= FURTHEST_STATE * reach)
        return torch.stack(going).all(dim=0)

    def restart(self) -> None:
        self._until = 0

    def state(self) -> Fields:
        """The roll-outs follow from the step and the weights that they were made with."""
        if not self._until:
            return {}
        step, progress, weights = self._made
        return {
            "made": torch.tensor([[step, progress]], dtype=torch.float64),
            "weights": weights[None].cpu(),
        }

    @torch.no_grad()
    def load(self, state: Fields) -> None:
        self._until, weights = 0, list(self._operator.model.parameters())
        if state:
            (step, progress), present = state["made"][0].tolist(), parameters_to_vector(weights)
            _assign(state["weights"][0], weights)
            self._renew(int(step), progress)
            _assign(present, weights)


def _assign(vector: Tensor, weights: list[torch.nn.Parameter]) -> None:
    for weight, piece in zip(weights, vector.split([w.numel() for w in weights]), strict=True):
        weight.copy_(piece.view_as(weight))
