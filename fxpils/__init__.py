"""Turn a FEniCSx weak form into a trained neural operator, with no solution data."""

import importlib
from typing import Any

from fxpils.errors import (
    Error,
    InputError,
    RangeError,
    SolveError,
    TrainingError,
    explain_missing_solvers,
)
from fxpils.ranks import end_job_on_error, is_launched

__version__ = "0.2.0"

# A rank that failed while building its problem would leave the others waiting for ever.
if is_launched():
    end_job_on_error()

# Each name loads on first use, so that prediction needs no FEniCSx and --help no torch.
_EXPORTS = {
    "meshes.domain": ["Domain"],
    "meshes.read": ["read_mesh"],
    "problem": ["LinearProblem", "Problem"],
    "inputs.distribution": ["Distribution"],
    "inputs.fields": ["BoundedField", "GaussianField", "LogNormalField", "SineSeries"],
    "inputs.given": ["Complex", "Empirical", "Joint", "Sampled"],
    "inputs.transient": ["History", "Same"],
    "inputs.uniform": ["LogUniform", "PerGroup", "Uniform"],
    "forms.conditions": ["periodic", "slip"],
    "forms.dirichlet": ["dirichletbc"],
    "forms.reactions": ["reaction"],
    "forms.sources": ["point_source"],
    "forms.sensors": ["sensors"],
    "core.maps": ["LinearMap"],
    "losses.preconditioned": ["PreconditionedLoss"],
    "losses.supervised": ["SupervisedLoss"],
    "networks.deeponet": ["DeepONet"],
    "networks.fno": ["FNO"],
    "networks.gaot": ["GAOT"],
    "networks.latticenet": ["LatticeNet"],
    "networks.stepper": ["Stepper"],
    "operator": ["Operator", "load"],
    "inputs.ranges": ["RangeWarning"],
    "files.pictures": ["plot_curves"],
    "files.results": ["plot_fields", "points", "write_fields"],
    "saved": ["load_problem"],
    "training.run": ["train"],
    "training.stopping": ["TrainingWarning"],
    "cli.script": ["main"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = ["Error", "InputError", "RangeError", "SolveError", "TrainingError", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fxpils' has no attribute '{name}'")
    with explain_missing_solvers():
        return getattr(importlib.import_module(f"fxpils.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
