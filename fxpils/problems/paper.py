"""The three problems with what their comparison needs: strong forms, presets and reports."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from fxpils.baselines import Equation, Jet
from fxpils.problems import allen_cahn, poisson, stokes


def poisson_residuals(u: Jet, f: Tensor) -> list[Tensor]:
    return [-u.laplacian - f]


def allen_cahn_residuals(u: Jet, u_old: Tensor) -> list[Tensor]:
    rate = (u.value - u_old) / allen_cahn.TIME_STEP
    return [rate - u.laplacian + allen_cahn.EPSILON**2 * (u.value**3 - u_old)]


def stokes_residuals(u: Jet, p: Jet, f: Tensor) -> list[Tensor]:
    divergence = u.gradient.diagonal(dim1=2, dim2=3).sum(dim=2, keepdim=True)
    return [-u.laplacian + p.gradient[:, :, 0] - f, 10 * divergence]  # Its square weighs 100.


NETWORKS = {
    "fno": {"modes": 16, "width": 64, "depth": 5},
    "gaot": {"side": 64, "channels": 64, "width": 256, "depth": 3, "heads": 8, "taper": False},
    "deeponet": {"sensors": 64, "width": 256, "depth": 4, "basis": 128, "features": 64},
}
EPOCHS, SAMPLES = 500, 1024


def _preset(batch: int, **choices: Any) -> dict[str, dict[str, Any]]:
    recipe = {"optimizer": "adam", "schedule": "cosine", "objective": "mean"}
    budget = {"steps": EPOCHS * SAMPLES // batch, "batch": batch, "training_samples": SAMPLES}
    return {"paper": recipe | budget | choices | {"networks": NETWORKS}}


_ON_GRIDS = {"model": "fno", "loss": "euclidean", "preconditioner": "gmg"}


class Benchmark(NamedTuple):
    """A problem, by default at the paper's size, and the keywords of ``fx.main`` for it."""

    make_problem: Callable[..., Any]
    equation: Equation
    presets: dict[str, dict[str, Any]]
    report: Callable[..., dict[str, Any]] | None = None


BENCHMARKS = {
    "poisson": Benchmark(
        poisson.poisson,
        Equation(poisson_residuals, boundary_penalty=0.03),
        _preset(32, **_ON_GRIDS, rate=3e-4, final_rate=3e-5),
        poisson.report,
    ),
    "allen-cahn": Benchmark(
        allen_cahn.allen_cahn,
        Equation(allen_cahn_residuals),
        _preset(16, **_ON_GRIDS, rate=3e-4, final_rate=3e-5),
        allen_cahn.report,
    ),
    "stokes": Benchmark(
        stokes.stokes,
        Equation(stokes_residuals, boundary_penalty=0.1),
        _preset(32, model="gaot", loss="weighted", schur_weight=16.0, rate=1e-3, final_rate=1e-6),
    ),
}


def extras(name: str) -> dict[str, Any]:
    """The keywords of ``fx.main`` for a benchmark, besides its problem."""
    _, equation, presets, report = BENCHMARKS[name]
    return {"equation": equation, "presets": presets, "report": report}
