"""Default runs over shapes, judged by plain DOLFINx solves on a new, finer mesh of each design.

Errors are relative, in %, as "mean / worst". The total is the operator's against the new mesh. It
splits at the solution on the operator's own moved mesh: the operator's error against that, and
that one's against the new mesh. A gradient is a vector over the shape's parameters, each in units
of its range, or over three directions of an outline; its reference is central differences.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, get_args

import numpy as np
import torch
import tyro

import fxpils as fx
from benchmarks import remeshed
from benchmarks.measure import in_new_process, print_table
from benchmarks.problems import from_script
from fxpils.core import batches
from fxpils.core.matching import as_inputs
from fxpils.core.spaces import Fields

Name = Literal["plate", "bracket_design", "obstacle_design"]
Row = dict[str, Any]
# Steps, as shares of a range. New meshes differ by chance, so their difference needs a longer one.
MOVED_STEP, REMESHED_STEP = 0.002, 0.05
CYLINDER_DRAG = 5.58
"""At Re = 20, the middle of Schäfer and Turek's (1996) bounds."""


def concentration_factor(ratio: np.ndarray) -> np.ndarray:
    """Peak over net stress in a strip whose central hole takes that share of its width."""
    return 3 - 3.140 * ratio + 3.667 * ratio**2 - 1.527 * ratio**3


def percentages(ours: np.ndarray, exact: np.ndarray) -> str:
    """The mean and the worst relative error of the rows."""
    errors = 100 * np.linalg.norm(ours - exact, axis=1) / np.linalg.norm(exact, axis=1)
    return f"{errors.mean():.2f} / {errors.max():.2f}"


@dataclass
class Judge:
    """Three ways to a design's quantities: the operator, its moved mesh, and a new mesh."""

    name: Name
    problem: fx.Problem
    operator: fx.Operator
    refinement: float

    @property
    def quantities(self) -> list[str]:
        return ["drag"] if self.name == "obstacle_design" else ["stress", "work"]

    def _peaks(self, results: Fields) -> torch.Tensor:
        return torch.stack([results[name].amax(dim=1) for name in self.quantities], dim=1)

    def predicted(self, designs: Fields) -> torch.Tensor:
        return self._peaks(self.operator(designs, only=self.quantities))

    def moved(self, designs: Fields) -> np.ndarray:
        return self._peaks(self.problem.evaluate(self.problem.solve(designs), designs)).numpy()

    def remeshed(self, designs: Fields) -> np.ndarray:
        solve = getattr(remeshed, self.name)
        rows = range(batches.batch_size(designs))
        each = [solve(self.problem, batches.select(designs, [i]), self.refinement) for i in rows]
        return np.array([[results[name] for name in self.quantities] for results in each])

    def random(self, count: int) -> Fields:
        tests = batches.concatenate(self.problem.test_batches(count))
        return {name: values.double() for name, values in tests.items()}

    def corners(self) -> Fields:
        """Those of the ranges. A bracket's take random loads, and an outline's are circles."""
        script = remeshed.script(self.name)
        ranges = script.get("RANGES") or {"outline": script["OUTLINE"], "Re": script["REYNOLDS"]}
        corners = torch.tensor([*itertools.product(*ranges.values())], dtype=torch.float64)
        designs = self.random(len(corners))
        for name, column in zip(ranges, corners.T, strict=True):
            designs[name][:] = column[:, None]
        return designs

    def directions(self) -> list[tuple[str, Any]]:
        """The inputs that change the shape, each with a change as large as its range."""
        script = remeshed.script(self.name)
        if "RANGES" in script:
            return [(name, np.ptp(ends)) for name, ends in script["RANGES"].items()]
        x, y = (fx.points(self.problem, "outline")[0] - torch.tensor(remeshed.CENTRE)).T
        waves = [torch.cos(k * torch.atan2(y, x)) for k in range(3)]
        return [("outline", np.ptp(script["OUTLINE"]) * wave) for wave in waves]

    def inner(self, count: int) -> Fields:
        """Random designs, drawn in so that a step in any direction stays within the ranges."""
        designs, corners = self.random(count), self.corners()
        for name in dict(self.directions()):
            designs[name] = designs[name].lerp(corners[name].mean(dim=0), 2.5 * REMESHED_STEP)
        return designs

    def gradients(self, designs: Fields) -> np.ndarray:
        """The operator's, as ``(designs, directions, quantities)``."""
        leaves = {name: values.clone().requires_grad_() for name, values in designs.items()}
        names, changes = zip(*self.directions(), strict=True)
        columns = []
        for total in self.predicted(leaves).sum(dim=0):
            slopes = torch.autograd.grad(total, [leaves[n] for n in names], retain_graph=True)
            columns.append([(s * c).sum(dim=1) for s, c in zip(slopes, changes, strict=True)])
        return np.transpose(columns)

    def differences(self, solve: Callable, designs: Fields, step: float) -> np.ndarray:
        slopes = []
        for name, change in self.directions():
            up, down = (solve(designs | {name: designs[name] + h * change}) for h in (step, -step))
            slopes.append((up - down) / (2 * step))
        return np.stack(slopes, axis=1)

    def _rows(self, label: str, *three: np.ndarray) -> Iterator[Row]:
        for index, quantity in enumerate(self.quantities):
            ours, moved, new = (x[..., index].reshape(len(x), -1) for x in three)
            yield {
                "Problem": self.name,
                "Quantity": quantity.replace("stress", "peak stress"),
                "Judged": f"{label} {len(ours)}",
                "Total": percentages(ours, new),
                "Operator": percentages(ours, moved),
                "Meshes": percentages(moved, new),
            }

    def values(self, label: str, designs: Fields) -> Iterator[Row]:
        ours = self.predicted(designs).numpy(force=True)
        return self._rows(label, ours, self.moved(designs), self.remeshed(designs))

    def slopes(self, count: int) -> Iterator[Row]:
        designs = self.inner(count)
        moved = self.differences(self.moved, designs, MOVED_STEP)
        new = self.differences(self.remeshed, designs, REMESHED_STEP)
        return self._rows("gradients:", self.gradients(designs), moved, new)

    def published(self) -> Iterator[Row]:
        cases: list[tuple[str, dict[str, float], float, float]] = []
        if self.name == "plate":
            script = remeshed.script(self.name)
            for radius in np.linspace(*script["RANGES"]["radius"], 4):
                design, ratio = {"radius": radius, "along": 0, "across": 0}, 2 * radius / 0.1
                net, factor = script["TENSION"] / (1 - ratio), concentration_factor(ratio)
                cases.append((f"Concentration factor, d/w = {ratio:.1f}", design, net, factor))
        if self.name == "obstacle_design":
            cases.append(("A cylinder's drag, Re = 20", {"outline": 0, "Re": 20}, 1, CYLINDER_DRAG))
        for label, design, unit, published in cases:
            designs = as_inputs(design, self.problem.signature, wide=True)
            ours, new = (f(designs)[0, 0].item() / unit for f in (self.predicted, self.remeshed))
            yield {
                "Quantity": label,
                "Operator": f"{ours:.3f}",
                "New mesh": f"{new:.3f}",
                "Published": f"{published:.3f}",
                "Difference (%)": f"{100 * (ours / published - 1):+.2f}",
            }


def train(name: Name, folder: Path) -> Row:
    """Its time counts everything from meshing to the last step."""
    start, spent = time.perf_counter(), time.process_time()
    problem = from_script(name)
    operator = fx.train(problem, test_samples=0, quiet=True)
    seconds, spent = time.perf_counter() - start, time.process_time() - spent
    operator.save(folder)
    return {
        "Problem": name,
        "Unknowns": problem.signature.size,
        "Solves": problem.survey().responses.solves,
        "Steps": operator.metrics["steps"],
        "Seconds": round(seconds),
        "CPU seconds": round(spent),
    }


def main(
    names: tuple[Name, ...] = get_args(Name),
    /,
    runs: Path | None = None,
    samples: int = 16,
    gradients: int = 4,
    refinement: float = 2.0,
) -> None:
    """Train and judge the scripts whose shapes vary.

    Args:
        names: The scripts.
        runs: A folder with a trained run under each script's name, to judge in place of training.
        samples: The number of random designs.
        gradients: The number of designs at which gradients are judged.
        refinement: The factor by which a new mesh's cells are smaller than the operator's.
    """
    with TemporaryDirectory() as scratch:
        folder = runs or Path(scratch)
        if runs is None:
            print_table(in_new_process(train, name, folder / name) for name in names)
        judges = [Judge(n, from_script(n), fx.load(folder / n), refinement) for n in names]

    def rows() -> Iterator[Row]:
        for judge in judges:
            yield from judge.values("random designs:", judge.random(samples))
            yield from judge.values("corners:", judge.corners())
            yield from judge.slopes(gradients)

    print_table(rows())
    print_table(row for judge in judges for row in judge.published())


if __name__ == "__main__":
    tyro.cli(main)
