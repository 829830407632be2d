"""The inputs of each training step."""

import torch

from fxpils.discrete import batches
from fxpils.discrete.fields import Fields
from fxpils.discrete.problem import DiscreteProblem, Stream
from fxpils.discrete.scales import Scale, Scaling

# A roll-out that strays this many scales from the usual states starts again.
FURTHEST_STATE = 30.0


class Samples:
    """Fresh samples that depend on the seed and the step alone.

    For a time step, each row of the batch follows a roll-out of the operator itself and starts
    a new one at the horizon. The rows are staggered, so that every batch has states of all ages.
    Half of the rows draw their other inputs anew at each step; the rest keep them.

    Attributes:
        carried: The inputs that the last step's predictions lead to, if they feed back.
    """

    def __init__(
        self, problem: DiscreteProblem, scales: dict[str, Scale], batch: int, seed: int
    ) -> None:
        self._problem, self._batch, self._seed = problem, batch, seed
        signature = problem.signature
        self._scalings = {
            name: Scaling(signature.inputs[name], scales) for name in signature.feedback
        }
        self.carried: Fields = {}

    def draw(self, step: int) -> Fields:
        fresh = self._problem.sample(self._batch, Stream.TRAINING.generator(self._seed, 0, step))
        if not self.carried:
            return fresh
        rows, horizon = torch.arange(self._batch), self._problem.horizon
        going = (step + rows * horizon // self._batch) % horizon != 0
        for name, scaling in self._scalings.items():
            going &= scaling.standardize(self.carried[name]).square().mean(1) < FURTHEST_STATE**2
        for name, values in self.carried.items():
            keep = going if name in self._scalings else going & (rows % 2 == 0)
            fresh[name] = torch.where(keep[:, None], values, fresh[name])
        return fresh

    def visit(self, solution: Fields, inputs: Fields) -> None:
        """Take note of the predictions for the batch that was drawn last."""
        signature = self._problem.signature
        if signature.feedback:
            state = signature.gauge(signature.impose(solution, inputs))
            self.carried = batches.on_host(signature.advance(state, inputs))
