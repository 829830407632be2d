"""Refusing inputs that would ruin a moving mesh, with the ranges that would not."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fxpils.core.cells import Nodes
from fxpils.core.folds import FLAT, Folds
from fxpils.core.problem import Stream
from fxpils.core.samplers import MappedSampler, RowSampler, Sampler
from fxpils.core.spaces import Fields
from fxpils.errors import InputError
from fxpils.inputs.uniform import UniformSampler, uniform_source

MOST_CORNERS = 256
DRAWS_OF_NUMBERS, DRAWS_OF_FIELDS = 16, 256
OVERLAP_TESTS = 32  # of the samples that move the mesh furthest
MARGIN = 0.9  # the share of the way to a failure that a suggested range goes
MOST_NARROWINGS = 30


@dataclass
class Flaw:
    """What is wrong at a point of a box, and a test of whether it is at another."""

    point: np.ndarray
    cause: str
    fails: Callable[[np.ndarray], bool]


Box = np.ndarray
"""Lower and upper bounds, ``(2, numbers)``."""


def corners(box: Box) -> np.ndarray:
    """All of them, or a random choice among too many."""
    sides = [np.unique(bounds) for bounds in box.T]
    if math.prod(map(len, sides)) <= MOST_CORNERS:
        return np.array(list(itertools.product(*sides)))
    upper = Stream.SURVEY.generator().random((MOST_CORNERS - 2, len(sides))) < 0.5
    return np.vstack([box, np.where(upper, box[1], box[0])])


def bounds(sampler: Sampler) -> Box:
    """The range of each dof of a few: exact where it is known, and else that of many draws."""
    if isinstance(sampler, UniformSampler):
        return np.stack([sampler.low, sampler.high])[:, sampler.index]
    is_array = isinstance(sampler, RowSampler)
    rows = sampler.rows if is_array else sampler.draw(4096, Stream.SURVEY.generator()).numpy()  # type: ignore[attr-defined]
    return np.stack([rows.min(axis=0), rows.max(axis=0)])


def narrowed(
    box: Box, flaw: Flaw, anchor: np.ndarray, find: Callable[[Box], Flaw | None]
) -> Box | None:
    """A box in which ``find`` finds no flaw, from drawing sides in towards a sound point."""
    box = box.copy()
    for _ in range(MOST_NARROWINGS):
        if flaw.fails(anchor):
            return None
        point = flaw.point
        for i in np.flatnonzero(point != anchor):  # Numbers that are not to blame keep their range.
            without = np.where(np.arange(len(point)) == i, anchor, point)
            point = without if flaw.fails(without) else point
        sound, bad = 0.0, 1.0
        for _ in range(24):
            share = (sound + bad) / 2
            fails = flaw.fails(anchor + share * (point - anchor))
            sound, bad = (sound, share) if fails else (share, bad)
            if sound > 0.97 * bad:
                break
        for i in np.flatnonzero(point != anchor):
            side = int(point[i] > anchor[i])
            box[side, i] = _rounded(anchor[i], MARGIN * sound * (point[i] - anchor[i]))
            if box[0, i] >= box[1, i]:  # The whole range lay beyond the limit.
                box[1 - side, i] = anchor[i]
        if (found := find(box)) is None:
            return box
        flaw = found
    return None


def _rounded(start: float, step: float) -> float:
    """Their sum, with only the digits that matter."""
    return round(start + step, 1 - math.floor(math.log10(abs(step)))) if step else start


def damage(mesh: Nodes, folds: Folds, displacements: Tensor) -> tuple[int, str] | None:
    """The sample that harms the mesh most, if any does, and what it does where."""
    kept, cells = folds.kept(displacements).min(dim=1)

    def near(cell: int) -> str:
        return ", ".join(f"{x:.4g}" for x in mesh.points[mesh.cells[cell]].mean(axis=0))

    if kept[worst := int(kept.argmin())] < FLAT:
        harm = "fold" if kept[worst] <= 0 else "are all but flattened"
        return worst, f"cells {harm} near ({near(int(cells[worst]))})"
    for sample in displacements.abs().amax(dim=1).argsort(descending=True)[:OVERLAP_TESTS].tolist():
        if len(crossing := folds.overlaps(displacements[sample].numpy())):
            return sample, f"boundaries cross near ({near(crossing[0])})"
    return None


def ranges_text(labels: list[str], box: Box, given: Box) -> list[str]:
    """Those of a box's ranges that differ from the given ones."""
    changed = np.flatnonzero((box != given).any(axis=0))
    return [f"{labels[i]} from {box[0, i]:.12g} to {box[1, i]:.12g}" for i in changed]


def point_text(labels: list[str], point: np.ndarray) -> list[str]:
    return [f"{label} = {x:.6g}" for label, x in zip(labels, point, strict=True)]


class _Numbers:
    """An input that is a few independent numbers, each a coordinate of the box."""

    def __init__(self, name: str, sampler: Sampler, source: UniformSampler) -> None:
        self._sampler, self._source = sampler, source
        self.box = np.stack([source.low, source.high])
        count = len(source.low)
        self.labels = [f"{name}[{i}]" for i in range(count)] if count > 1 else [name]
        self.anchors = [self.box.mean(axis=0), np.clip(0, *self.box), np.zeros(count), *self.box]

    def values(self, points: np.ndarray, draws: np.ndarray) -> Tensor:
        index, fixed = self._source.index, self._source.fixed
        rows = points[:, index] if fixed is None else np.where(index < 0, fixed, points[:, index])
        values = torch.from_numpy(rows)
        return self._sampler.map(values) if isinstance(self._sampler, MappedSampler) else values

    def describe(self, point: np.ndarray) -> list[str]:
        return point_text(self.labels, point)

    def advise(self, box: Box) -> list[str]:
        return ranges_text(self.labels, box, self.box)


class _Draws:
    """Any other input. Its one coordinate is a factor on how far its draws lie from their mean."""

    def __init__(self, name: str, sampler: Sampler, rng: np.random.Generator) -> None:
        self._name, self._draws = name, sampler.draw(DRAWS_OF_FIELDS, rng)
        self._mean = self._draws.mean(dim=0)
        self.box, self.anchors = np.array([[0.0], [1.0]]), [np.zeros(1)] * 5

    def values(self, points: np.ndarray, draws: np.ndarray) -> Tensor:
        return self._mean + torch.from_numpy(points) * (self._draws[draws] - self._mean)

    def describe(self, point: np.ndarray) -> list[str]:
        return [f"a sample of {self._name}"]

    def advise(self, box: Box) -> list[str]:
        factor = box[1, 0]
        return [f"{self._name} with {factor:g} times its spread about the mean"] * int(factor < 1)


@torch.no_grad()
def check_shapes(
    mesh: Nodes, move: Callable[[Fields], Tensor], samplers: Mapping[str, Sampler]
) -> None:
    """Refuse distributions under which ``move`` folds or flattens cells, or crosses boundaries.

    ``samplers`` are those of the inputs that it reads, and it is given no others.
    """
    folds, rng = Folds(mesh), Stream.SURVEY.generator()
    inputs: dict[str, _Numbers | _Draws] = {}
    for name, sampler in samplers.items():
        source = uniform_source(sampler)
        inputs[name] = _Numbers(name, sampler, source) if source else _Draws(name, sampler, rng)
    if not inputs:
        return
    parts = list(inputs.values())
    given = np.hstack([part.box for part in parts])
    is_factor = np.concatenate([[isinstance(p, _Draws)] * p.box.shape[1] for p in parts])
    shares = rng.random((DRAWS_OF_NUMBERS, len(is_factor)))

    def split(array: np.ndarray) -> list[np.ndarray]:
        return np.split(array, np.cumsum([part.box.shape[1] for part in parts])[:-1], axis=-1)

    def test(points: np.ndarray, draws: np.ndarray) -> tuple[int, str] | None:
        pieces = zip(inputs.items(), split(points), strict=True)
        return damage(mesh, folds, move({n: part.values(x, draws) for (n, part), x in pieces}))

    def find(box: Box) -> Flaw | None:
        low, high = np.where(is_factor, box[1], box[0]), box[1]
        points = np.vstack([corners(np.stack([low, high])), low + shares * (high - low)])
        draws = np.arange(DRAWS_OF_FIELDS if is_factor.any() else len(points))
        points = points[draws % len(points)]
        if (found := test(points, draws)) is None:
            return None
        row, cause = found
        return Flaw(points[row], cause, lambda point: bool(test(point[None], draws[[row]])))

    if (flaw := find(given)) is None:
        return
    where = [text for p, x in zip(parts, split(flaw.point), strict=True) for text in p.describe(x)]
    message = f"The inputs move the mesh too far: at {', '.join(where)}, {flaw.cause}."
    for anchor in zip(*(part.anchors for part in parts), strict=True):
        if (box := narrowed(given, flaw, np.concatenate(anchor), find)) is not None:
            advice = [text for p, x in zip(parts, split(box), strict=True) for text in p.advise(x)]
            raise InputError(f"{message} What would work is {' and '.join(advice)}.")
    raise InputError(
        f"{message} So does their mean. Check that it is in the mesh's units, or mesh a shape "
        "nearer to it."
    )
