"""The folder of a run and the files in it."""

import json
import tempfile
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch

from fxpils.errors import InputError
from fxpils.files.operators import FILE_NAME
from fxpils.files.results import Results
from fxpils.operator import Operator
from fxpils.paths import replacing
from fxpils.training.evaluation import Example

CHECKPOINT, LOCK, PENDING = "checkpoint.h5", ".lock", "pending"
REPORTS = ("training.png", "prediction.png", "rollout.png", "prediction.xdmf", "prediction.xdmf.h5")
FILES = (FILE_NAME, "metrics.json", *REPORTS, CHECKPOINT)


@contextmanager
def claimed(path: Path, overwrite: bool, resume: bool) -> Iterator[RunFolder]:
    """The folder, locked until the run or its process ends.

    It is claimed before training, so that no run is lost for want of a place to save it.
    """
    new, lock = not path.exists(), filelock.FileLock(path / LOCK)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(
            f"Another run is writing to '{path}'. Wait for it, or choose another folder. If there "
            f"is none, delete '{path / LOCK}'."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write to '{path}': {error.strerror}. Choose another folder."
        ) from None
    try:
        yield RunFolder(path, overwrite, resume)
    finally:
        with suppress(OSError):  # Only empty folders go.
            (path / PENDING).rmdir()
        with suppress(OSError):  # Windows deletes no open file.
            if new and list(path.iterdir()) == [path / LOCK]:
                (path / LOCK).unlink()
        lock.release()
        if new:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def _dispensable(*paths: Path) -> Iterator[None]:
    """A report that cannot be written costs only itself, and leaves no earlier one in its place."""
    try:
        yield
    except Exception as error:
        for path in paths:
            with suppress(OSError):
                path.unlink()
        warnings.warn(f"The operator is saved, but not '{paths[0].name}': {error}", stacklevel=1)


class RunFolder:
    """Where a run writes. One that replaces another uses a subfolder until it is complete."""

    def __init__(self, path: Path, overwrite: bool, resume: bool) -> None:
        self.path, pending = path, path / PENDING
        if resume and pending.is_dir():
            self._target = pending
        elif (resume and (path / CHECKPOINT).exists()) or not _holds_run(path):
            self._target = path
        elif overwrite:
            self._target = pending
            pending.mkdir(exist_ok=True)
            for name in REPORTS:  # Those of a run that never took its place.
                (pending / name).unlink(missing_ok=True)
        else:
            resumable = "go on with it with --resume, " * (path / CHECKPOINT).exists()
            raise InputError(
                f"'{path}' holds an earlier run. Choose another folder, {resumable}or replace it "
                "with --overwrite (overwrite=True)."
            )
        for name in FILES:  # What a killed run was in the middle of writing.
            for leftover in self._target.glob(f".[0-9]*.{name}"):
                leftover.unlink()
        self.checkpoint = self._target / CHECKPOINT

    def publish(self) -> None:
        """Replace the earlier run. The checkpoint moves last, so that this too can be resumed."""
        if self._target != self.path:
            for name in FILES:
                if (self._target / name).exists():
                    (self._target / name).replace(self.path / name)
                else:
                    (self.path / name).unlink(missing_ok=True)
            with suppress(OSError):  # An empty one would be resumed from step 0.
                self._target.rmdir()
            self._target = self.path

    def save_operator(self, operator: Operator) -> None:
        try:
            operator.save(self._target / FILE_NAME)
        except OSError as error:
            if copy := _rescue(operator):
                raise OSError(
                    f"Cannot write to '{self._target}' ({error.strerror or error}). The operator "
                    f"is in '{copy}' instead; copy it to a lasting place."
                ) from error
            raise
        # JSON has no NaN or infinity, so they become null.
        metrics = json.loads(json.dumps(operator.metrics), parse_constant=lambda _: None)
        with replacing(self._target / "metrics.json") as temporary:
            temporary.write_text(json.dumps(metrics, indent=2) + "\n")

    def save_curve(self, losses: list[float]) -> None:
        with _dispensable(picture := self._target / "training.png"):
            from fxpils.files.pictures import plot_curves  # Matplotlib is slow to import.

            values = np.array(losses)
            taken = np.flatnonzero(np.isfinite(values))
            windows = np.array_split(taken, min(len(taken), 400))
            curve = ([w[-1] + 1 for w in windows], [values[w].mean() for w in windows])
            plot_curves(picture, {"loss": curve}, "step", "loss / loss of a constant")

    def save_example(self, operator: Operator, example: Example) -> None:
        """The first test sample as a picture, and in XDMF a batch of them or its roll-out."""
        signature = operator.signature
        schedule, predictions, references = example
        steps = range(next(iter(references.values())).shape[1])
        per_step: Any = {
            n: torch.stack([s.at(i) for i in steps]) for n, s in schedule.series.items()
        }
        inputs = {name: x for name, x in schedule.first.items() if name not in per_step}
        # The meshes are the references'.
        solved = Results.of(signature, references, inputs, per_step)
        with _dispensable(picture := self._target / "prediction.png"):
            replace(solved, fields=predictions).plot(picture, 0, references)

        layouts, fields = dict(signature.inputs), {n: x[:, None] for n, x in inputs.items()}
        fields |= {name: values.transpose(0, 1) for name, values in per_step.items()}
        for name, layout in signature.results.items():
            prediction, reference = predictions[name], references[name]
            labels = name, f"{name} (reference)", f"{name} (error)"
            layouts |= dict.fromkeys(labels, layout)
            fields |= zip(labels, (prediction, reference, prediction - reference), strict=True)
        with _dispensable(xdmf := self._target / "prediction.xdmf", xdmf.with_suffix(".xdmf.h5")):
            Results(signature, layouts, fields, solved.inputs, bool(signature.stepping)).write(xdmf)

        if len(steps) > 1:
            curves: Any = {
                f"{name}{label}": (np.add(steps, 1), found[key])
                for name, found in operator.metrics.get("over_change", {}).items()
                for key, label in (("by_step", ""), ("worst_by_step", ", worst roll-out"))
            }
            with _dispensable(picture := self._target / "rollout.png"):
                from fxpils.files.pictures import plot_curves

                plot_curves(picture, curves, "time step", "error / change since the start")


def _rescue(operator: Operator) -> Path | None:
    """A copy among the temporary files, which are often on another disk."""
    try:
        copy = Path(tempfile.gettempdir()) / f"fxpils-{uuid.uuid4().hex}.h5"
        operator.save(copy)
    except OSError:
        return None
    return copy


def _holds_run(path: Path) -> bool:
    return any((path / name).exists() for name in FILES)
