"""The settings of a run: the keywords of ``fx.train`` and the flags of every script.

This module imports no torch, so that ``--help`` answers at once.
"""

from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, get_args

from fxpils.errors import InputError

DEFAULT_STEPS = 3000
ROLL_OUT_STEPS = 6000  # A time step has to be more accurate, because its errors add up.


@dataclass(frozen=True)
class Settings:
    """How to train."""

    steps: int | None = None
    """The number of steps: 3000, or more for a time step or a cheap network. Or give minutes."""
    minutes: float | None = None
    """The time to train for, without set-up and testing. With steps, the first to run out."""
    seed: int = 0
    """The seed of the weights and the training samples."""
    out: Path | None = None
    """The folder for the operator, metrics and pictures."""
    overwrite: bool = False
    """Replace an earlier run in that folder."""
    resume: bool = False
    """Go on from that folder's checkpoint, if it has one. Give the other flags as before."""
    checkpoint_seconds: float = 30.0
    """The training time between checkpoints."""
    loss: str = "auto"
    """auto, sobolev, preconditioned (L²), euclidean, weighted, plain, supervised or a baseline."""
    preconditioner: str = "auto"
    """auto, gamg, hypre, gmg, lu, none, or PETSc options: --preconditioner='-pc_type icc'."""
    schur_weight: float | None = None
    """The weight of a saddle point's constraint in the block norm, in place of the loss's own."""
    batch: int = 8
    """The number of samples in a step, over all ranks."""
    training_samples: int | None = None
    """The size of a fixed training set, visited in shuffled epochs, in place of fresh samples."""
    rate: float | None = None
    """The peak learning rate, in place of the network's own."""
    final_rate: float = 0.0
    """The learning rate at the end."""
    schedule: Literal["linear", "cosine"] = "linear"
    """How the learning rate falls."""
    objective: Literal["root", "mean"] = "root"
    """What to minimise: the mean of the roots of the samples' losses, or their plain mean."""
    optimizer: Literal["soap", "adam"] = "soap"
    """The optimiser."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N. auto takes a GPU for each rank if there is one."""
    replay: bool = False
    """Apply multigrid cycles as torch's sparse products, not through PETSc. A GPU always does."""
    test_samples: int | None = None
    """Samples to test against solves: 256, or fewer on a large mesh. 0 skips the test."""
    quiet: bool = False
    """Print only warnings and errors."""

    def __post_init__(self) -> None:
        least = {"steps": 1, "batch": 1, "seed": 0, "test_samples": 0, "training_samples": 1}
        for name, bound in least.items():
            value = getattr(self, name)
            unset = value is None and getattr(Settings, name) is None
            if not (unset or (hasattr(value, "__index__") and value >= bound)):
                raise InputError(f"{name} is {value}; it must be a whole number from {bound} up.")
        for name in ("minutes", "rate", "checkpoint_seconds"):
            value = getattr(self, name)
            if value is not None and not 0 < value < float("inf"):
                raise InputError(f"{name} is {value}; it must be a positive number.")
        if not 0 <= self.final_rate < float("inf"):
            raise InputError(f"final_rate is {self.final_rate}; it must be zero or positive.")
        for name in ("schedule", "objective", "optimizer"):
            value, known = getattr(self, name), get_args(Settings.__annotations__[name])
            if value not in known:
                raise InputError(f"There is no {name} {value!r}. Use one of {list(known)}.")

    def as_data(self) -> dict[str, Any]:
        """The settings as JSON can hold them."""
        return {name: _plain(value) for name, value in vars(self).items()}

    def progress(self, step: int, seconds: float) -> float:
        """The fraction of the budget that is spent."""
        assert self.steps or self.minutes, "fx.train fills in the default budget"
        return max(
            step / self.steps if self.steps else 0.0,
            seconds / (60 * self.minutes) if self.minutes else 0.0,
        )


def _plain(value: Any) -> Any:
    if isinstance(value, bool | str | None):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return str(value) if isinstance(value, Path | dict) else type(value).__name__
