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
    "fem.meshes": ["Domain", "read_mesh"],
    "fem.problem": ["LinearProblem", "Problem"],
    "fem.distributions.base": ["Distribution"],
    "fem.distributions.fields": ["BoundedField", "GaussianField", "LogNormalField", "SineSeries"],
    "fem.distributions.given": ["Empirical", "Sampled"],
    "fem.distributions.uniform": ["LogUniform", "PerGroup", "Uniform"],
    "fem.sensors": ["sensors"],
    "discrete.linear": ["LinearMap"],
    "losses.preconditioned": ["PreconditionedLoss"],
    "losses.supervised": ["SupervisedLoss"],
    "models.deeponet": ["DeepONet"],
    "models.fno": ["FNO"],
    "models.gaot": ["GAOT"],
    "models.latticenet": ["LatticeNet"],
    "models.operator": ["Operator", "load"],
    "models.ranges": ["RangeWarning"],
    "output.pictures": ["plot_curves"],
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
