"""The roll-outs that each time-dependent script is judged on, and its measures of error."""

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

import fxpils as fx
from benchmarks import time_solvers
from benchmarks.blocks import WIDTH
from benchmarks.problems import from_script
from benchmarks.time_loops import RollOuts, TimeLoop, spectral_burgers
from fxpils.core.spaces import Fields
from scripts import burgers, heat_sink, shedding

SEED = 1


class Case:
    """By default: random roll-outs, and the relative L² error of ``u``.

    Attributes:
        names: The results that are judged.
        count: The number of roll-outs.
        targets: The error that each measure is to stay below.
        rest: The level that the first unknown departs from.
        solvers: The class of those that the operator is timed against.
        batches: The numbers of roll-outs that are timed: of whole fields, and with ``brief``.
        brief: The options of ``rollout`` that keep only what a user would.
    """

    names: tuple[str, ...] = ("u",)
    count, rest = 16, 0.0
    targets: ClassVar[dict[str, float]] = {}
    solvers: Any = None
    batches = WIDTH, 4 * WIDTH
    brief: ClassVar[dict[str, Any]] = {}

    def __init__(self, script: str, **keywords: Any) -> None:
        self.problem: fx.Problem = from_script(script, **keywords)
        self.loop = TimeLoop.of(script, **keywords)
        self.horizon = self.problem.discrete.horizon

    def draw(self, count: int, horizons: int = 1) -> RollOuts:
        steps = horizons * self.horizon
        inputs, per_step = self.problem.sample_roll_outs(count, steps, SEED, torch.float64)
        return RollOuts(inputs, steps, per_step)

    def judged(self, horizons: int = 1) -> RollOuts:
        return self.draw(self.count, horizons)

    def reference(self, given: RollOuts, cache: Path | None) -> Fields:
        return self.loop(given, self.names, cache)

    def errors(self, ours: Fields, exact: Fields, given: RollOuts) -> dict[str, Tensor]:
        """For each measure, the relative error of each roll-out."""

        def squares(u: Tensor) -> Tensor:
            norms = self.problem.signature.squared_norms({"u": u.flatten(0, 1)})
            return norms["u"].view(u.shape[:2])

        missed, sizes = squares(ours["u"] - exact["u"]), squares(exact["u"])
        return {
            "u over all steps": (missed.sum(1) / sizes.sum(1)).sqrt(),
            "u at the last": (missed[:, -1] / sizes[:, -1]).sqrt(),
        }


class AllenCahn(Case):
    count = 32


class HeatSink(Case):
    """The last roll-out holds full power. An error is the largest over time."""

    names, rest, solvers = ("T",), heat_sink.AMBIENT, time_solvers.HeatSink
    targets: ClassVar = {"peak, of its rise": 0.01, "peak at full power": 0.01}
    brief: ClassVar = {"only": ["junction"]}

    def judged(self, horizons: int = 1) -> RollOuts:
        given = super().judged(horizons)
        given.per_step["power"][:, -1] = heat_sink.FULL_POWER
        return given

    def reference(self, given: RollOuts, cache: Path | None) -> Fields:
        self.loop.newton |= {"snes_lag_jacobian": 30, "snes_lag_jacobian_persists": True}
        return super().reference(given, cache)

    def errors(self, ours: Fields, exact: Fields, given: RollOuts) -> dict[str, Tensor]:
        peaks = exact["T"].amax(2)
        missed, rises = (ours["T"].amax(2) - peaks).abs().amax(1), peaks.amax(1) - self.rest
        heated = given.per_step["power"].amax((0, 2)) > 0
        return {
            "peak, of its rise": (missed / rises)[heated],
            "peak, of the full rise": missed / rises[-1],
            "peak at full power": missed[-1:] / rises[-1],
        }


class Burgers(Case):
    """New draws, and the published measure: ℓ² over 101 times, against a converged solution."""

    count, solvers, batches = 100, time_solvers.Burgers, (1024, 1024)
    targets: ClassVar = {"u at all times": 0.0019}
    brief: ClassVar = {"keep": [-1]}

    @property
    def _x(self) -> np.ndarray:
        return self.loop.space.tabulate_dof_coordinates()[:, 0]

    def draw(self, count: int, horizons: int = 1) -> RollOuts:
        states = torch.from_numpy(burgers.initial_states(self._x, count, SEED))
        return RollOuts({"u_old": states}, horizons * self.horizon, {})

    def reference(self, given: RollOuts, cache: Path | None) -> Fields:
        times, initial = burgers.DT * np.arange(1, given.steps + 1), given.inputs["u_old"].numpy()
        return {"u": torch.from_numpy(spectral_burgers(initial, self._x, times, burgers.VISCOSITY))}

    def errors(self, ours: Fields, exact: Fields, given: RollOuts) -> dict[str, Tensor]:
        whole = torch.cat([given.inputs["u_old"][:, None], exact["u"]], dim=1)
        return {
            "u at all times": (ours["u"] - exact["u"]).norm(dim=(1, 2)) / whole.norm(dim=(1, 2))
        }


def developed_wake(drag: np.ndarray, lift: np.ndarray) -> tuple[float, float, float]:
    """The Strouhal number, mean drag and lift amplitude over the last quarter's whole periods."""
    drag, lift = (x[-len(x) // 4 :] for x in (drag, lift))
    lift = lift - lift.mean()
    rising = np.flatnonzero((lift[:-1] < 0) & (lift[1:] >= 0))
    if len(rising) < 2:
        return 0.0, drag.mean(), np.ptp(lift) / 2
    crossings = rising + lift[rising] / (lift[rising] - lift[rising + 1])
    periods = slice(rising[0], rising[-1])
    strouhal = shedding.DIAMETER / (shedding.DT * np.diff(crossings).mean())
    return strouhal, drag[periods].mean(), np.ptp(lift[periods]) / 2


class Shedding(Case):
    names, solvers = ("drag", "lift"), time_solvers.Shedding
    reynolds = 60.0, 100.0, 127.0, 150.0
    targets: ClassVar = {"Strouhal number": 0.01, "mean drag": 0.02, "lift amplitude": 0.05}
    brief: ClassVar = {"only": ["drag", "lift"]}

    def judged(self, horizons: int = 1) -> RollOuts:
        given = self.draw(len(self.reynolds), horizons)
        numbers = torch.tensor(self.reynolds, dtype=torch.float64)[:, None]
        return replace(given, inputs=given.inputs | {"Re": numbers})

    def reference(self, given: RollOuts, cache: Path | None) -> Fields:
        self.loop.newton |= {"snes_linesearch_type": "none", "snes_lag_jacobian": 4}
        return super().reference(given, cache)

    def errors(self, ours: Fields, exact: Fields, given: RollOuts) -> dict[str, Tensor]:
        found, true = (
            np.array([developed_wake(*run.T) for run in np.dstack([x["drag"], x["lift"]])])
            for x in (ours, exact)
        )
        return dict(zip(self.targets, torch.from_numpy(found / true - 1).abs().T, strict=True))


class Plasticity(Case):
    """DOLFINx's reaction is the reference for both outputs, which a solution makes equal."""

    names = ("force", "reaction")

    def reference(self, given: RollOuts, cache: Path | None) -> Fields:
        self.loop.predictor = {"p": 1e3}  # So hardened, the bar is elastic.
        self.loop.newton["snes_linesearch_type"] = "bisection"  # On the energy, which is convex.
        self.loop.reactions["force"] = self.loop.reactions["reaction"]
        return dict.fromkeys(self.names, self.loop(given, ["force"], cache)["force"])

    def errors(self, ours: Fields, exact: Fields, given: RollOuts) -> dict[str, Tensor]:
        missed = {name: (ours[name] - exact[name]).abs().amax((1, 2)) for name in self.names}
        return {f"{n}, of its largest": x / exact[n].abs().amax((1, 2)) for n, x in missed.items()}


CASES: dict[str, type[Case]] = {
    "heat_sink": HeatSink,
    "burgers": Burgers,
    "shedding": Shedding,
    "wave": Case,
    "plasticity": Plasticity,
    "allen_cahn": AllenCahn,
}
