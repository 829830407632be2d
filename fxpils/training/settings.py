"""The settings of a run: the keywords of ``fx.train`` and the flags of every script.

This module imports no torch, so that ``--help`` answers at once.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fxpils.errors import InputError

DEFAULT_STEPS = 4000


@dataclass(frozen=True)
class Settings:
    """How to train."""

    steps: int | None = None
    """The number of steps: 4000 unless minutes is given. With both, the first to run out."""
    minutes: float | None = None
    """The time to train for, without set-up and testing."""
    seed: int = 0
    """The seed of the weights and the training samples."""
    out: Path | None = None
    """The folder for the operator, metrics and pictures."""
    overwrite: bool = False
    """Replace an earlier run in that folder."""
    loss: str = "auto"
    """auto, preconditioned (L² norm), euclidean, weighted (dual norm) or plain."""
    preconditioner: str = "auto"
    """auto, gamg, hypre, lu, none, or PETSc options as in --preconditioner='-pc_type icc'."""
    schur_weight: float = 8.0
    """The weight of a saddle point's constraint in the block norm."""
    batch: int = 8
    """The number of samples in a step."""
    rate: float | None = None
    """The peak learning rate, in place of the network's own."""
    optimizer: Literal["soap", "adam"] = "soap"
    """The optimiser."""
    test_samples: int = 256
    """The number of unseen samples to test against finite-element solves; 0 skips the test."""
    quiet: bool = False
    """Print nothing."""

    def __post_init__(self) -> None:
        least = {"steps": 1, "batch": 1, "seed": 0, "test_samples": 0}
        for name, bound in least.items():
            value = getattr(self, name)
            if value is not None and not (hasattr(value, "__index__") and value >= bound):
                raise InputError(f"{name} is {value}; it must be a whole number from {bound} up.")
        for name in ("minutes", "rate"):
            value = getattr(self, name)
            if value is not None and not 0 < value < float("inf"):
                raise InputError(f"{name} is {value}; it must be a positive number.")

    def progress(self, step: int, seconds: float) -> float:
        """The fraction of the budget that is spent."""
        steps = self.steps or (float("inf") if self.minutes else DEFAULT_STEPS)
        return max(step / steps, seconds / (60 * self.minutes) if self.minutes else 0.0)
