"""Each script, as a user runs it, on a coarse mesh and for a few steps."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"
EXAMPLES = {
    "channel": ("--size 0.1", "norm"),
    "darcy": ("--size 0.12", "GAMG V-cycle rescaled"),
    "cavity": ("--cells 6 --reynolds 10 100", "LU"),
    "elasticity": ("--size 0.03", "LU"),
    "convection": ("--cells 12 --peclet 20", "LU factorisation at the nearest"),
    "helmholtz": ("--cells 8 --wavelengths 1.5", "LU"),
    "poisson": ("--nodes 17 --modes 3", "GAMG"),
    "allen_cahn": ("--nodes 17", "GAMG"),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_learns(name, tmp_path, monkeypatch):
    size, preconditioner = EXAMPLES[name]
    flags = f"{size} --steps 80 --batch 4 --test-samples 4 --quiet".split()
    monkeypatch.setattr(sys, "argv", [name, *flags, "--out", str(tmp_path)])
    runpy.run_path(str(SCRIPTS / f"{name}.py"), run_name="__main__")
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert preconditioner in metrics["preconditioner"]
    assert metrics["final_loss"] < 0.5 and metrics["tested_samples"] == 4
    assert (tmp_path / "prediction.png").stat().st_size > 10_000


def test_darcy_has_a_contrast_of_thirty():
    k = runpy.run_path(str(SCRIPTS / "darcy.py"))["darcy"](size=0.05).sample(256, seed=0)["k"]
    assert np.median(np.exp(np.ptp(k.numpy(), axis=1))) > 30
