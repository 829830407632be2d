"""The folder of a run and the files in it."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from fxpils.discrete.fields import Fields
from fxpils.errors import InputError
from fxpils.models.files import FILE_NAME
from fxpils.models.operator import Operator
from fxpils.paths import replacing

CHECKPOINT, LOCK, PENDING = "checkpoint.h5", ".lock", "pending"
REPORTS = ("training.png", "prediction.png", "rollout.png", "prediction.xdmf", "prediction.xdmf.h5")
FILES = (FILE_NAME, "metrics.json", *REPORTS, CHECKPOINT)


@contextmanager
def claimed(path: Path, overwrite: bool, resume: bool) -> Iterator["RunFolder"]:
    """The folder, locked until the run or its process ends.

    It is claimed before training, so that no run is lost for want of a place to save it.
    """
    new = not path.exists()
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / LOCK).open("a")
    except OSError as error:
        raise InputError(
            f"Cannot write to '{path}': {error.strerror}. Choose another folder."
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another run is writing to '{path}'. Wait for it, or choose another folder."
            ) from None
        try:
            yield RunFolder(path, overwrite, resume)
        finally:
            with suppress(OSError):  # Only empty folders go.
                (path / PENDING).rmdir()
            if new and list(path.iterdir()) == [path / LOCK]:
                (path / LOCK).unlink()
                with suppress(OSError):
                    path.rmdir()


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
        operator.save(self._target / FILE_NAME)
        # JSON has no NaN or infinity, so they become null.
        metrics = json.loads(json.dumps(operator.metrics), parse_constant=lambda _: None)
        with replacing(self._target / "metrics.json") as temporary:
            temporary.write_text(json.dumps(metrics, indent=2) + "\n")

    def save_curve(self, losses: list[float]) -> None:
        from fxpils.output.pictures import plot_curves  # Matplotlib is slow to import.

        values = np.array(losses)
        taken = np.flatnonzero(np.isfinite(values))
        windows = np.array_split(taken, min(len(taken), 400))
        curve = ([w[-1] + 1 for w in windows], [values[w].mean() for w in windows])
        plot_curves(
            self._target / "training.png", {"loss": curve}, "step", "loss / loss of a constant"
        )

    def save_example(self, operator: Operator, example: tuple[Fields, Fields, Fields]) -> None:
        """The first test sample as a picture, and in XDMF a batch of them or its roll-out."""
        from fxpils.output.pictures import plot_comparison, plot_curves
        from fxpils.output.xdmf import write_xdmf

        signature = operator.signature
        inputs, predictions, references = example
        last = [{n: v[0, -1].numpy() for n, v in f.items()} for f in (predictions, references)]
        plot_comparison(self._target / "prediction.png", signature.mesh, signature.unknowns, *last)

        frames = (0, slice(None)) if signature.feedback else (slice(None), 0)
        shown = slice(1 if signature.feedback else None)
        fields = {n: (signature.inputs[n], v[shown].numpy()) for n, v in inputs.items()}
        for name, layout in signature.unknowns.items():
            prediction, reference = predictions[name][frames], references[name][frames]
            fields[name] = (layout, prediction.numpy())
            fields[f"{name} (reference)"] = (layout, reference.numpy())
            fields[f"{name} (error)"] = (layout, (prediction - reference).numpy())
        write_xdmf(self._target / "prediction.xdmf", signature.mesh, fields)

        if by_step := operator.metrics.get("error_by_step"):
            curves: Any = {name: (range(1, len(e) + 1), e) for name, e in by_step.items()}
            plot_curves(self._target / "rollout.png", curves, "time step", "mean relative error")


def _holds_run(path: Path) -> bool:
    return any((path / name).exists() for name in FILES)
