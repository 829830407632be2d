"""Checkpoints, and the check that one belongs to the run that resumes it.

``operators.formats.CHECKPOINT`` lists a checkpoint's keys.
"""

import warnings
from pathlib import Path
from typing import Any

from fxpils.errors import InputError
from fxpils.files import operators
from fxpils.files.formats import CHECKPOINT
from fxpils.inputs.scales import Scale
from fxpils.operator import Operator
from fxpils.ranks import Ranks
from fxpils.training.fingerprint import Run, changed_facts, changed_probes, setting_facts
from fxpils.training.loop import Trainer
from fxpils.training.settings import Settings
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
EARLIER_SETTINGS = setting_facts(Settings(), INCIDENTAL)
"""How runs went before each setting existed. Override one here if its default does otherwise."""


class Checkpoints:
    """Saves and restores a run. All ranks call each method."""

    def __init__(self, path: Path, run: Run, operator: Operator, ranks: Ranks) -> None:
        """Read the checkpoint at ``path`` if the run resumes; ``operator`` is a new run's."""
        self._path, self._run, self._saved_at = path, run, 0.0
        self._settings, self._facts = setting_facts(run.settings, INCIDENTAL), run.facts()
        self._content = ranks.on_first(lambda: self._read(operator))
        self.operator = _restored(operator, self._content) if self._content else operator
        self._probes = run.probes(self.operator.scales)

    def is_due(self, trainer: Trainer) -> bool:
        return trainer.seconds - self._saved_at >= trainer.settings.checkpoint_seconds

    def save(self, trainer: Trainer) -> None:
        """A failure leaves the last checkpoint in place, and is no reason to stop training."""
        state, self._saved_at = trainer.state(), trainer.seconds
        if trainer.ranks.rank > 0:
            return
        content = {
            "settings": self._settings,
            "facts": self._facts,
            "probes": self._probes,
            **trainer.operator.state(),
            "state": state,
        }
        try:
            CHECKPOINT.write(self._path, content)
        except OSError as error:
            warnings.warn(
                f"Cannot write '{self._path}' ({error.strerror or error}); the last good "
                "checkpoint is kept. Free some space before the run ends.",
                TrainingWarning,
                stacklevel=1,
            )

    def resume(self, trainer: Trainer) -> bool:
        """Whether there was a checkpoint to load."""
        content, self._content = self._content, None
        if content is None:
            return False
        trainer.load(content["state"])
        self._saved_at, metrics = trainer.seconds, content["metrics"]
        if metrics.get("steps") == len(trainer.losses):
            trainer.operator.metrics = metrics
            if metrics.get("failed") and not trainer.history.failure:
                trainer.history.note_test(metrics["warning"], len(trainer.losses))
        return True

    def _read(self, operator: Operator) -> dict[str, Any] | None:
        """The file's content, with the ``metrics`` of the operator that was saved beside it."""
        if not (self._run.settings.resume and self._path.exists()):
            return None
        content = CHECKPOINT.read(self._path)
        old = EARLIER_SETTINGS | content["settings"] | content["facts"]
        changed = changed_facts(old, self._settings | self._facts)
        self._refuse([f"{name} was {before}, not {now}" for name, before, now in changed])
        beside = self._operator_beside()
        content["scales"] = content["scales"] or beside.get("scales") or self._scales_of(operator)
        if content["scales"].keys() != operator.scales.keys():
            self._refuse([f"the parts were {[*content['scales']]}, not {[*operator.scales]}"])
        self._refuse(changed_probes(content["probes"], self._run.probes(content["scales"])))
        return content | {"metrics": beside.get("metrics", {})}

    def _scales_of(self, operator: Operator) -> dict[str, Scale]:
        problem = self._run.problem
        return problem.former_scales() if operator.scales is problem.scales else operator.scales

    def _operator_beside(self) -> dict[str, Any]:
        try:
            return operators.read(self._path.parent)
        except InputError:  # The run was killed before it saved one.
            return {}

    def _refuse(self, changes: list[str]) -> None:
        if changes:
            raise InputError(
                f"'{self._path}' is of a different problem or run: {'; '.join(changes)}. Resume "
                "with the same script and flags, or start anew in another folder."
            )


def _restored(operator: Operator, content: dict[str, Any]) -> Operator:
    """The operator with all, besides its weights, that gives the checkpoint's weights meaning."""
    operator.restore(content)
    return operator


def network_sizes(path: Path) -> dict[str, Any]:
    """The keywords of the network in a checkpoint, if there is one."""
    facts, prefix = CHECKPOINT.read(path)["facts"] if path.exists() else {}, "the network's "
    return {name.removeprefix(prefix): fact for name, fact in facts.items() if prefix in name}
