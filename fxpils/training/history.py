"""What happened to a run's weights before its present steps."""

import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fxpils.core.problem import DiscreteProblem
from fxpils.core.samplers import RowSampler
from fxpils.inputs.given import FunctionSampler


@dataclass
class History:
    """Travels with the weights, through checkpoints and into a run that trains them further.

    Attributes:
        failure: The verdict of the last test, if it failed.
        failed_at: The number of this run's steps at that test.
        held_out: For each input whose values a user gave, a checksum of the rows that all
            training so far has left out; None if it may have seen any.
    """

    failure: str | None = None
    failed_at: int = 0
    held_out: dict[str, int | None] = field(default_factory=dict)

    @classmethod
    def of(cls, metrics: dict[str, Any], problem: DiscreteProblem) -> History:
        """That of an operator with those metrics, which is to be trained on ``problem``."""
        while "origin" in metrics and "steps" not in metrics:
            metrics = metrics["origin"]
        failure = metrics.get("failure") or metrics.get("warning", "Training failed.")
        history = cls(failure if metrics.get("failed") else None)
        history.follow(metrics.get("held_out") if "steps" in metrics else {}, problem)
        return history

    def follow(self, earlier: dict[str, int | None] | None, problem: DiscreteProblem) -> None:
        """Go on from an earlier ``held_out``, which is None if it was not recorded."""
        if earlier is None:
            earlier = dict.fromkeys(_sampled_by(problem, RowSampler, FunctionSampler))
        self.held_out = earlier | dict.fromkeys(_sampled_by(problem, RowSampler))
        for name, (_, test) in problem.splits.items():
            checksum = zlib.crc32(np.unique(test.keys).tobytes())
            self.held_out[name] = checksum if earlier.get(name, checksum) == checksum else None

    def doubtful(self, problem: DiscreteProblem) -> list[str]:
        """The inputs whose test values earlier training may have seen."""
        given = _sampled_by(problem, RowSampler, FunctionSampler)
        return [name for name in given if self.held_out.get(name, 0) is None]

    def held_out_after(self, problem: DiscreteProblem) -> dict[str, int | None]:
        """``held_out`` for later runs, which will not know what a function has drawn."""
        return self.held_out | dict.fromkeys(_sampled_by(problem, FunctionSampler))

    def note_test(self, failure: str | None, step: int) -> None:
        """A pass takes a failure back only if the weights have been trained since."""
        if failure or step > self.failed_at:
            self.failure, self.failed_at = failure, step


def _sampled_by(problem: DiscreteProblem, *kinds: type) -> list[str]:
    return [name for name, sampler in problem.samplers.items() if isinstance(sampler, kinds)]
