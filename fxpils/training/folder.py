"""The folder of a run and the files in it."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from fxpils.errors import InputError
from fxpils.models.operator import FILE_NAME, Operator
from fxpils.storage import replacing
from fxpils.training.evaluation import Evaluation

FILES = (
    FILE_NAME,
    "metrics.json",
    "training.png",
    "prediction.png",
    "rollout.png",
    "prediction.xdmf",
    "prediction.xdmf.h5",
)


class RunFolder:
    """It is checked before training, so that no run is lost for want of a place to save it."""

    def __init__(self, path: str | Path, overwrite: bool) -> None:
        self.path = Path(path)
        if not overwrite and any((self.path / name).exists() for name in FILES):
            raise InputError(
                f"'{path}' holds an earlier run. Choose another folder, or replace it with "
                "--overwrite (overwrite=True)."
            )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise InputError(
                f"Cannot write to '{path}': {error.strerror}. Choose another folder."
            ) from None

    def save_operator(self, operator: Operator) -> None:
        """Write the operator and its metrics, and drop what described an earlier one."""
        operator.save(self.path / FILE_NAME)
        with replacing(self.path / "metrics.json") as temporary:
            temporary.write_text(json.dumps(operator.metrics, indent=2) + "\n")
        for name in FILES[2:]:
            (self.path / name).unlink(missing_ok=True)

    def save_curve(self, losses: list[float]) -> None:
        from fxpils.output.pictures import plot_curves  # Matplotlib is slow to import.

        windows = np.array_split(np.arange(len(losses)), min(len(losses), 400))
        values = np.array(losses)
        curve = ([w[-1] + 1 for w in windows], [values[w].mean() for w in windows])
        plot_curves(
            self.path / "training.png", {"loss": curve}, "step", "loss / loss of a constant"
        )

    def save_example(self, operator: Operator, evaluation: Evaluation) -> None:
        """The first test sample as a picture, and in XDMF a batch of them or its roll-out."""
        from fxpils.output.pictures import plot_comparison, plot_curves
        from fxpils.output.xdmf import write_xdmf

        signature = operator.signature
        inputs, predictions, references = evaluation.example
        last = [{n: v[0, -1].numpy() for n, v in f.items()} for f in (predictions, references)]
        plot_comparison(self.path / "prediction.png", signature.mesh, signature.unknowns, *last)

        frames = (0, slice(None)) if signature.feedback else (slice(None), 0)
        shown = slice(1 if signature.feedback else None)
        fields = {n: (signature.inputs[n], v[shown].numpy()) for n, v in inputs.items()}
        for name, layout in signature.unknowns.items():
            prediction, reference = predictions[name][frames], references[name][frames]
            fields[name] = (layout, prediction.numpy())
            fields[f"{name} (reference)"] = (layout, reference.numpy())
            fields[f"{name} (error)"] = (layout, (prediction - reference).numpy())
        write_xdmf(self.path / "prediction.xdmf", signature.mesh, fields)

        if by_step := operator.metrics.get("error_by_step"):
            curves: Any = {name: (range(1, len(e) + 1), e) for name, e in by_step.items()}
            plot_curves(self.path / "rollout.png", curves, "time step", "mean relative error")
