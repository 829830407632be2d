"""Checkpoints, and the check that one belongs to the run that resumes it."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fxpils.discrete.problem import Stream
from fxpils.discrete.scales import Scaling
from fxpils.errors import InputError
from fxpils.files.formats import CHECKPOINT
from fxpils.saved import SavedProblem
from fxpils.training.loop import Trainer
from fxpils.training.stopping import TrainingWarning

# The settings that may change when a run is resumed.
INCIDENTAL = {
    "out",
    "overwrite",
    "resume",
    "checkpoint_seconds",
    "device",
    "replay",
    "test_samples",
    "quiet",
}


class Checkpoints:
    """Saves and restores a trainer. All ranks call each method."""

    def __init__(self, trainer: Trainer, path: Path) -> None:
        self._trainer, self._path, self._saved_at = trainer, path, 0.0
        self._identity, self._probes = _identity(trainer), _probes(trainer)

    @property
    def due(self) -> bool:
        return self._trainer.seconds - self._saved_at >= self._trainer.settings.checkpoint_seconds

    def save(self) -> None:
        """A failure leaves the last checkpoint in place, and is no reason to stop training."""
        state, self._saved_at = self._trainer.state(), self._trainer.seconds
        if self._trainer.ranks.rank > 0:
            return
        content = {"identity": self._identity, "probes": self._probes, "state": state}
        try:
            CHECKPOINT.write(self._path, content)
        except OSError as error:
            warnings.warn(
                f"Cannot write '{self._path}' ({error.strerror or error}); the last good "
                "checkpoint is kept. Free some space before the run ends.",
                TrainingWarning,
                stacklevel=1,
            )

    def resume(self) -> bool:
        """Whether there was a checkpoint to load."""
        state = self._trainer.ranks.on_first(self._read)
        if state:
            self._trainer.load(state)
            self._saved_at = self._trainer.seconds
        return bool(state)

    def _read(self) -> dict[str, Any] | None:
        if not self._path.exists():
            return None
        content = CHECKPOINT.read(self._path)
        old = content["identity"]
        changes = [
            f"{name} was {old.get(name)}, not {value}"
            for name, value in self._identity.items()
            if old.get(name) != value
        ]
        if not changes and not _agree(content["probes"], self._probes):
            changes = ["the mesh, form, boundary values or distributions differ"]
        if changes:
            raise InputError(
                f"'{self._path}' is of a different problem or run: {'; '.join(changes)}. Resume "
                "with the same script and flags, or start anew in another folder."
            )
        return content["state"]


def _identity(trainer: Trainer) -> dict[str, Any]:
    signature, model = trainer.problem.signature, trainer.operator.model
    layouts = signature.inputs | signature.unknowns
    sizes = [parameter.numel() for parameter in model.parameters()]
    saved = trainer.problem if isinstance(trainer.problem, SavedProblem) else None
    return {k: v for k, v in trainer.settings.as_data().items() if k not in INCIDENTAL} | {
        "the size of each field": {name: layout.size for name, layout in layouts.items()},
        "feedback": signature.feedback,
        "horizon": trainer.problem.discrete.horizon,
        "the saved preconditioner": saved and (saved.metric.description, saved.frozen_at),
        "the network": f"{type(model).__name__} ({sum(sizes)} weights in {len(sizes)} tensors)",
    }


@torch.no_grad()
def _probes(trainer: Trainer) -> np.ndarray:
    """The norm and a random projection of the mesh, some samples and their residuals.

    Unlike a hash, these see into a user's callables and survive another machine's rounding.
    """
    discrete, operator = trainer.problem.discrete, trainer.operator
    signature, rng = discrete.signature, Stream.FINGERPRINT.generator()
    inputs = discrete.sample(4, rng)
    rough = {
        name: Scaling(layout, operator.scales).restore(
            torch.from_numpy(rng.uniform(-0.1, 0.1, (4, layout.size)))
        )
        for name, layout in signature.unknowns.items()
    }
    arrays = [signature.mesh.points, *(values.numpy() for values in inputs.values())]
    for state in (operator.offsets(inputs), rough):
        arrays += [values.numpy() for values in discrete.residual(state, inputs).values()]
    vectors = [np.nan_to_num(array.ravel(), posinf=0, neginf=0) for array in arrays]
    return np.array([(np.linalg.norm(v), v @ rng.standard_normal(len(v))) for v in vectors])


def _agree(old: np.ndarray, new: np.ndarray) -> bool:
    return bool((np.abs(old - new) <= 1e-7 * old[:, :1]).all())
