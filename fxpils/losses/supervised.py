"""The loss that needs reference solutions, to compare the label-free one with."""

import hashlib

import torch
from torch import Tensor, nn

from fxpils.base import BaseProblem
from fxpils.core import batches
from fxpils.core.spaces import Fields
from fxpils.solvers.metric import half_square, solution_norm

LABEL_BYTES = 500_000_000
ENTRY_BYTES = 1000  # What Python and torch spend on a label besides its values.


class SupervisedLoss(nn.Module):
    """The mean over a batch of half the squared distance from the finite-element solution.

    The distance is that of ``PreconditionedLoss(norm="mass")``. It ignores a prediction's
    Dirichlet values, and any constant that the problem leaves undetermined.

    Args:
        problem: The problem.
        memory: How many bytes of labels to remember, so that a fixed training set is solved once.

    Attributes:
        solves: The number of samples solved so far.
    """

    description = "none (supervised by finite-element solves, in the mass norm)"

    def __init__(self, problem: BaseProblem, memory: int = LABEL_BYTES) -> None:
        super().__init__()
        self.problem, self.solves = problem, 0
        self._norm = solution_norm(problem.signature, problem.scales)
        self._labels: dict[bytes, Tensor] = {}
        self._capacity = memory // (8 * problem.signature.size + ENTRY_BYTES)

    def forward(self, solution: Fields, inputs: Fields) -> Tensor:
        return self.per_sample(solution, inputs).mean()

    def per_sample(self, solution: Fields, inputs: Fields) -> Tensor:
        solution, inputs = self.problem.checked(solution, inputs)
        signature = self.problem.signature
        predicted = signature.stack(signature.gauge(signature.impose(solution, inputs), inputs))
        return half_square(predicted - self.labels(inputs).to(predicted), self._norm)

    def labels(self, inputs: Fields) -> Tensor:
        """The finite-element solutions, with all unknowns side by side."""
        return torch.cat([self._label(x) for x in batches.chunks(batches.on_host(inputs), 1)])

    def _label(self, sample: Fields) -> Tensor:
        key = hashlib.sha256(torch.cat(list(sample.values()), dim=1).numpy().tobytes()).digest()
        if key in self._labels:
            return self._labels[key]
        label = self.problem.signature.stack(self.problem.solver.solve(sample))
        self.solves += 1
        # Nothing is evicted: epochs over a set that is too large would then never hit.
        if len(self._labels) < self._capacity:
            self._labels[key] = label
        return label
