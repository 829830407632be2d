"""Each script, as a user runs it, on a coarse mesh and for a few steps."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"
# The flags, the preconditioner, and a bound on the error where predicting the mean field has 1.
EXAMPLES = {
    "channel": ("--size 0.1 --steps 400", "norm", 0.45),
    "darcy": ("--size 0.12", "GAMG V-cycle rescaled", 0.3),
    "cavity": ("--cells 6 --reynolds 10 100", "LU", 0.3),
    "elasticity": ("--size 0.03 --steps 250", "energy's gradient", 0.1),
    "beam": ("--cells 6 1 1 --steps 1000 --load 4", "energy's gradient", 0.2),
    "heated_cavity": ("--cells 5 --rayleigh 1e3 1e4", "sobolev", 0.2),
    "magnet": ("--size 0.02 --steps 400", "energy's gradient", 0.1),
    "two_phase_darcy": ("--nodes 17", "GAMG", 0.4),
    "mixed_darcy": ("--size 0.12 --steps 400", "sobolev", 0.3),
    "magnet_3d": ("--size 0.04 --steps 400", "energy's gradient", 0.15),
    "unit_cell": ("--cells 10 --steps 300", "energy's gradient", 0.4),
    "scattering": ("--cells 8 --wavelengths 1", "LU", 0.3),
    "convection": ("--cells 12 --peclet 20", "LU factorisation at the nearest", 0.4),
    "helmholtz": ("--cells 8 --wavelengths 1.5", "LU", 0.3),
    "plate": ("--refinement 0.25", "energy's gradient", 0.3),
    "bracket_design": ("--refinement 0.5 --steps 300", "energy's gradient", 0.3),
    "obstacle_design": ("--refinement 0.5", "LU", 0.9),
    "poisson": ("--nodes 17 --modes 3", "GAMG", 0.05),
    "allen_cahn": ("--nodes 17 --steps 300", "GAMG", 0.3),
}


@pytest.mark.filterwarnings("error::fxpils.TrainingWarning")
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_learns(name, tmp_path, monkeypatch):
    own, preconditioner, bound = EXAMPLES[name]
    flags = f"--steps 160 --batch 4 --test-samples 8 --quiet {own}".split()
    monkeypatch.setattr(sys, "argv", [name, *flags, "--out", str(tmp_path)])
    runpy.run_path(str(SCRIPTS / f"{name}.py"), run_name="__main__")
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert preconditioner in metrics["preconditioner"]
    assert metrics["tested_samples"] == 8 and not metrics["failed"]
    for errors in (
        metrics["test_error"],
        metrics["error_over_variation"],
        metrics["gradient_error"],
    ):
        assert max(errors.values()) < bound
    assert (tmp_path / "prediction.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("heat_sink", "--refinement 0.3 --horizon 20"),
        ("burgers", "--cells 16 --horizon 20 --steps 400"),
        ("wave", "--cells 4 --horizon 20 --steps 400"),
        ("plasticity", "--refinement 0.25 --horizon 8"),
        ("shedding", "--refinement 0.3 --horizon 20"),
    ],
)
def test_a_time_dependent_example_follows_its_change(name, flags, tmp_path, monkeypatch):
    flags = f"--steps 100 --test-samples 4 --quiet {flags}".split()
    monkeypatch.setattr(sys, "argv", [name, *flags, "--out", str(tmp_path)])
    runpy.run_path(str(SCRIPTS / f"{name}.py"), run_name="__main__")
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["network"].startswith("Stepper")
    assert max(metrics["over_change"][u]["error"] for u in metrics["test_error"]) < 0.05
    assert (tmp_path / "rollout.png").stat().st_size > 10_000


def test_darcy_has_a_contrast_of_thirty():
    k = runpy.run_path(str(SCRIPTS / "darcy.py"))["darcy"](size=0.05).sample(256, seed=0)["k"]
    assert np.median(np.exp(np.ptp(k.numpy(), axis=1))) > 30
