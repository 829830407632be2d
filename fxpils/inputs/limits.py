"""The inputs that an operator is good for, in terms of a few numbers for each sample."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxpils.core import batches
from fxpils.core.neighbours import KDTree
from fxpils.core.problem import DiscreteProblem, Stream
from fxpils.core.samplers import RowSampler, Sampler
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields, Part, nodes_of
from fxpils.inputs.fields import GaussianSampler
from fxpils.inputs.proportion import LoadSize
from fxpils.inputs.scales import Scale
from fxpils.inputs.uniform import UniformSampler

PROBES = 256
# A field that varies by less than this, in its scale, is too nearly uniform to count as rough.
FLAT = 0.1

NUMBERS_AT_ONCE = 2**21
FEWEST_DRAWS, MOST_DRAWS = 128, 4096
# A limit lies this many mean excesses beyond the largest value seen, judging by the top few. Even
# an exponential tail then passes it once in 3 million draws, at the fewest draws.
EXCESSES, TOP = 10, 32
# Whatever the samples, a smooth field may lie three spreads from the mean, have a wave and a
# half across the domain, and carry the noise of a measurement or an interpolation.
ORDINARY_DEVIATION, ORDINARY_ROUGHNESS, ORDINARY_NOISE = 3.0, 3 * np.pi, 0.1
FIELD_LEEWAY = 0.1  # Beyond all values seen, of their range's width.
# The leeway of a declared bound: of the range's width, and at most of the bound itself.
LEEWAY, LEEWAY_OF_BOUND = 0.01, 0.05
ROUNDING = 1e-5  # Inputs may have gone through float32.


@dataclass(eq=False)
class Limits:
    """What one part of an input may be. A load is judged after division by its size.

    Attributes:
        low: The least value in each group of dofs; ``high`` has the greatest.
        spread: How much the values within each group may differ.
        deviation: The root mean square of the standardized values.
        roughness: That of their slope across the mesh's bounding box, over their own variation.
        noise: That of their departure from a plane through each node's neighbours, likewise. It is
            one for values in a random order, and tells those from smooth ones on a coarse mesh.
        spacing: The distance, in that box, between those neighbours.
        groups: The group of each dof, ``(nodes, components)``. Without it, its component.
        horizon: For a state, the number of time steps that training rolled out.
        visited: The negated least values of those roll-outs, and then the greatest.
    """

    low: np.ndarray
    high: np.ndarray
    spread: np.ndarray
    deviation: float = np.inf
    roughness: float = np.inf
    noise: float = np.inf
    spacing: float = 0.0
    groups: np.ndarray | None = None
    horizon: int = 0
    visited: np.ndarray | None = None


class Probes(NamedTuple):
    """Nodes that are spread evenly by volume, each with some of its nearest neighbours.

    Attributes:
        nodes: ``(1 + neighbours, probes)``, the probes first.
        stencils: Weights of that shape and of unit length, which vanish on a linear function.
        spacing: The root-mean-square distance to the first neighbour, in the unit box.
    """

    nodes: np.ndarray
    stencils: np.ndarray
    spacing: float


def find_probes(points: np.ndarray, volumes: np.ndarray) -> Probes:
    chosen = np.arange(len(points))
    if len(points) > PROBES:
        totals = volumes.cumsum()
        chosen = np.searchsorted(totals, (np.arange(PROBES) + 0.5) / PROBES * totals[-1])
    tree = KDTree(points, balanced_tree=False, compact_nodes=False)
    distances, near = tree.query(points[chosen], k=min(len(points), 200))
    # A discontinuous element has several nodes in one place, which have no slope between them.
    twins = (distances <= 1e-6 * distances[:, -1:]).sum(axis=1, keepdims=True)
    # The neighbours take turns to come first, so that slopes are taken in all directions.
    rows, count = np.arange(len(chosen))[:, None], 2 * points.shape[1]
    ranks = np.minimum(twins * (1 + (rows + np.arange(count)) % count), near.shape[1] - 1)
    nodes = np.column_stack([chosen, near[rows, ranks]])
    spacing = float(np.sqrt(np.square(distances[rows, ranks[:, :1]]).mean()))
    offsets = (points[nodes] - points[chosen, None]) / (spacing or 1)
    planes = np.pad(offsets, ((0, 0), (0, 0), (1, 0)), constant_values=1)
    stencils = np.eye(count + 1)[0] - (planes @ np.linalg.pinv(planes, 1e-6))[:, 0]
    lengths = np.linalg.norm(stencils, axis=1, keepdims=True)
    return Probes(nodes.T, (stencils / lengths.clip(min=1e-6)).T, spacing)


class Summary:
    """The numbers that ``Limits`` bound, for one part on one mesh.

    Its columns all have upper limits: each group's negated least value, greatest value and
    spread, and then the deviation, the roughness and the noise.

    Attributes:
        count: The number of groups.
        present: The groups that have a dof that the problem reads.
        magnitude: The largest value that the scale was taken from.
        spacing: That of the probes; zero for a ``Constant``.
    """

    def __init__(
        self, signature: Signature, name: str, part: Part, scale: Scale, groups: np.ndarray | None
    ) -> None:
        self.name, self.part, self.scale, self.groups = name, part, scale, groups
        self.magnitude = float(np.abs([scale.low, scale.high]).max())
        read = signature.is_read[name][part.dofs]
        labels = np.indices(read.shape)[1] if groups is None else groups
        self.count, labels, dofs = int(labels.max()) + 1, labels[read], part.dofs[read]
        order = np.lexsort((dofs, labels))
        self.present, self._starts = np.unique(labels[order], return_index=True)
        is_whole = np.array_equal(dofs[order], np.arange(signature.inputs[name].size))
        self._dofs, self.spacing = None if is_whole else dofs[order], 0.0

        components = read.any(axis=0)
        nodes = np.flatnonzero(read[:, components].all(axis=1) & components.any())
        if len(nodes) > 1:
            mesh = signature.mesh.points
            widths = np.ptp(mesh, axis=0)
            points = (nodes_of(part).points[nodes] - mesh.min(axis=0)) / widths.clip(
                min=1e-9 * widths.max()
            )
            probes = find_probes(points, part.mass.diagonal()[nodes])
            self._probed = part.dofs[:, components][nodes[probes.nodes]].transpose(0, 2, 1).copy()
            self._stencils, self.spacing = probes.stencils.astype(np.float32), probes.spacing
            self._offset, self._unit = (x[components, None] for x in (scale.offset, scale.scale))

    def ends(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each present group's least and greatest value, ``(batch, groups)``."""
        values = values if self._dofs is None else values.take(self._dofs, axis=1)
        if values.shape[1] == len(self._starts):
            return values, values
        return (
            np.minimum.reduceat(values, self._starts, axis=1),
            np.maximum.reduceat(values, self._starts, axis=1),
        )

    def __call__(self, values: np.ndarray, sizes: np.ndarray | None = None) -> np.ndarray:
        """The columns for a batch of the input, which ``sizes`` divide if it is a load."""
        low, high = self.ends(values)
        if sizes is not None:
            low, high = low / sizes, high / sizes
            low, high = np.minimum(low, high), np.maximum(low, high)
        texture = self._texture(values, sizes) if self.spacing else np.zeros((len(values), 3))
        return np.concatenate([-low, high, high - low, texture], axis=1, dtype=np.float64)

    def most(self, limits: Limits) -> np.ndarray:
        """The limit of each column, on this mesh."""
        refinement = limits.spacing / self.spacing if limits.spacing and self.spacing else 1.0
        # On a finer mesh a jump's slope grows as the root, and that of unresolved noise linearly.
        power = 1.0 if limits.roughness * limits.spacing > 1.2 else 0.5
        roughness = limits.roughness * max(1, refinement) ** power
        noise = limits.noise / min(1, refinement) ** 2
        ends = np.stack([-limits.low, limits.high, limits.spread])[:, self.present]
        return np.append(ends, [limits.deviation, roughness, noise])

    def _texture(self, values: np.ndarray, sizes: np.ndarray | None) -> np.ndarray:
        probed = values.take(self._probed, axis=1)  # (batch, 1 + neighbours, components, probes)
        if self.scale.logarithmic:
            probed = np.log(np.maximum(probed, np.finfo(probed.dtype).tiny))
        here, around = probed[:, 0], probed[:, 1:]
        around -= here[:, None]
        probed[:, 2] = np.einsum("bncp,np->bcp", around, self._stencils[1:])
        terms = probed[:, :3]  # Values, differences and departures.
        if sizes is not None:
            terms /= sizes[:, :, None, None]
        here -= self._offset.astype(here.dtype)
        terms /= self._unit.astype(here.dtype)
        terms = terms.reshape(len(terms), 3, -1)
        squares, sums = np.vecdot(terms, terms), np.add.reduce(here, axis=2)
        variation = squares[:, 0] - np.vecdot(sums, sums) / here.shape[2]
        squares[:, 1:] /= abs(variation)[:, None] + FLAT**2 * terms.shape[2]
        return np.sqrt(squares / (terms.shape[2], self.spacing**2, 1))


def survey_limits(
    problem: DiscreteProblem,
    scales: dict[str, Scale],
    size: LoadSize | None,
    predict: Callable[[Fields], Fields],
) -> dict[str, Limits]:
    """Each input part's limits. Those of a time step allow for the states that it predicts."""
    signature, loads = problem.signature.view, size.loads if size else []
    summaries = [
        Summary(signature, name, part, scales[part.name], materials(problem, name, part))
        for name, layout in signature.inputs.items()
        for part in layout.parts
    ]

    def summarise(inputs: Fields) -> Fields:
        sizes = size(inputs).numpy() if size and loads[0] in inputs else None
        inputs = problem.signature.viewed(inputs)
        with np.errstate(all="ignore"):
            return {
                s.part.name: torch.from_numpy(
                    s(inputs[s.name].numpy(), sizes if s.name in loads else None)
                )
                for s in summaries
                if s.name in inputs
            }

    drawn: Fields = {}
    for names in [loads] * bool(loads) + [[n] for n in signature.inputs if n not in loads]:
        drawn |= batches.concatenate(map(summarise, _draws(problem, names)))
    visited = _roll_outs(problem, predict, summarise) if signature.stepping else {}
    limits, load_parts = {}, sum(s.name in loads for s in summaries)
    for summary in summaries:
        name, sampler = summary.part.name, problem.samplers[summary.name]
        is_load, is_state = summary.name in loads, summary.name in signature.stepping.states
        timing = problem.histories.get(summary.name)
        is_visited = visited and (is_load or is_state or timing)
        seen = [drawn[name], visited[name]] if is_visited else [drawn[name]]
        start = None if timing is None or is_load else timing.start
        if start is not None:
            values = problem.signature.viewed({summary.name: torch.from_numpy(start)[None]})
            start = values[summary.name][0].numpy()
            seen.append(torch.from_numpy(summary(start[None])))
        most = np.max([_beyond(columns.numpy(), summary) for columns in seen], axis=0)
        found = _as_limits(most, summary)
        if (
            isinstance(sampler, UniformSampler)
            and not is_state
            and (start is None or np.ptp(start) == 0)
        ):
            found = _with_uniform_groups(found, summary, sampler)
        if is_load:
            found = _for_a_lone_load(found, load_parts)
        elif not is_state and (bounds := _declared(sampler, summary.part)):
            ends = np.stack([*bounds, bounds[0] if start is None else start])
            found = _with_bounds(found, summary, ends.min(axis=0), ends.max(axis=0))
        if is_state:
            ends = visited[name].numpy()[:, : 2 * len(summary.present)]
            ends = ends.max(axis=0, where=np.isfinite(ends), initial=-np.inf)
            leeway = FIELD_LEEWAY * np.tile(ends.reshape(2, -1).sum(axis=0), 2)
            found = replace(found, horizon=problem.horizon, visited=ends + leeway)
        limits[name] = found
    return limits


def materials(problem: DiscreteProblem, name: str, part: Part) -> np.ndarray | None:
    """The groups of a field with one random number for each material and component."""
    sampler = problem.samplers[name]
    if not isinstance(sampler, UniformSampler) or name in problem.signature.stepping.states:
        return None
    labels = sampler.index[part.dofs] * part.components + np.arange(part.components)
    kinds, groups = np.unique(labels, return_inverse=True)
    return groups if len(kinds) > part.components else None


def _draws(problem: DiscreteProblem, names: list[str]) -> Iterator[Fields]:
    rng = Stream.SURVEY.generator(0, 0)
    at_once = max(1, NUMBERS_AT_ONCE // sum(problem.signature.inputs[n].size for n in names))
    total = min(max(4 * at_once, FEWEST_DRAWS), MOST_DRAWS)
    for start in range(0, total, at_once):
        yield {n: problem.samplers[n].draw(min(at_once, total - start), rng) for n in names}


@dataclass
class _Redrawn:
    """A series whose odd rows are new at every step."""

    sampler: Sampler
    kept: Tensor
    rng: np.random.Generator

    def at(self, step: int | Tensor) -> Tensor:
        even = torch.arange(len(self.kept))[:, None] % 2 == 0
        return self.kept.where(even, self.sampler.draw(len(self.kept), self.rng))

    def select(self, rows: Any) -> _Redrawn:
        return replace(self, kept=self.kept[rows])


@torch.no_grad()
def _roll_outs(
    problem: DiscreteProblem,
    predict: Callable[[Fields], Fields],
    summarise: Callable[[Fields], Fields],
) -> Fields:
    """Each column's greatest value along each of some roll-outs."""
    signature, rng = problem.signature, Stream.PREDICTIONS.generator(0, 0)
    count = int(np.clip(min(1024 / problem.horizon, NUMBERS_AT_ONCE / signature.size), 16, 256))
    schedule = problem.schedule(count, rng)
    if not problem.histories:  # Nothing says which inputs change, so in half of the rows all do.
        others = [name for name in signature.inputs if name not in signature.stepping.states]
        schedule.series = {n: _Redrawn(problem.samplers[n], schedule.first[n], rng) for n in others}
    greatest = summarise(schedule.first)
    for _, given in signature.stepping.run(predict, schedule, problem.horizon + 1):
        greatest = {name: new.fmax(greatest[name]) for name, new in summarise(given).items()}
    return greatest


def _beyond(seen: np.ndarray, summary: Summary) -> np.ndarray:
    """For each column, a value that further samples do not exceed."""
    # Repeats of a few given rows would make their tail look short.
    seen, count = np.unique(seen[np.isfinite(seen).all(axis=1)], axis=0), len(summary.present)
    if not len(seen):  # The loads were all zero, which passes anyway.
        return np.zeros(seen.shape[1])
    signs = np.repeat([-1, 1], count)
    if logarithmic := summary.scale.logarithmic:
        seen[:, : 2 * count] = signs * np.log(np.abs(seen[:, : 2 * count]))
    ranked = np.sort(seen, axis=0)[-min(TOP, len(seen) // 2) - 1 :]
    most, margin = ranked[-1], EXCESSES * (ranked - ranked[0]).mean(axis=0)
    widths = np.tile(most[:count] + most[count : 2 * count], 2)
    least = FIELD_LEEWAY if summary.spacing else LEEWAY
    margin[: 2 * count] = margin[: 2 * count].clip(least * widths, 2 * widths)
    most = most + margin + ROUNDING * np.abs(most)
    if logarithmic:
        most[: 2 * count] = signs * np.exp(signs * most[: 2 * count])
    return most


def _as_limits(most: np.ndarray, summary: Summary) -> Limits:
    low, high, spread = np.full((3, summary.count), np.inf)
    low[summary.present], high[summary.present], _ = most[:-3].reshape(3, -1)
    # On a coarse mesh that wave's curvature counts as noise, but it must not excuse a random order.
    curvature = min(0.4 * (ORDINARY_ROUGHNESS * summary.spacing) ** 2, 0.7)
    ordinary = [ORDINARY_DEVIATION, ORDINARY_ROUGHNESS, max(curvature, ORDINARY_NOISE)]
    deviation, roughness, noise = np.maximum(most[-3:], ordinary).tolist()
    return Limits(-low, high, spread, deviation, roughness, noise, summary.spacing, summary.groups)


def _with_uniform_groups(limits: Limits, summary: Summary, sampler: UniformSampler) -> Limits:
    """Dofs that always shared one number must still do so."""
    shared = summary.ends(sampler.index[None])[0][0] >= 0
    spread, uniform = limits.spread.copy(), summary.present[shared]
    low, high = limits.low[uniform], limits.high[uniform]
    spread[uniform] = np.maximum(LEEWAY * (high - low), ROUNDING * np.abs(high))
    return replace(limits, spread=spread, deviation=np.inf, roughness=np.inf, noise=np.inf)


def _for_a_lone_load(limits: Limits, parts: int) -> Limits:
    """Where the other loads vanish, one that shared the size with them makes up all of it."""
    factor = np.where((limits.low <= 0) & (limits.high >= 0), np.sqrt(parts), 1)
    return replace(limits, low=factor * limits.low, high=factor * limits.high)


def _declared(sampler: Sampler, part: Part) -> tuple[np.ndarray, np.ndarray] | None:
    """Each dof's least and greatest value, for a distribution that has them."""
    if isinstance(sampler, UniformSampler):
        fixed = 0 if sampler.fixed is None else sampler.fixed
        low, high = (
            np.where(sampler.index < 0, fixed, end[sampler.index])
            for end in (sampler.low, sampler.high)
        )
        return low, high
    if isinstance(sampler, GaussianSampler) and sampler.uniform:
        low, high = sampler.offset, sampler.offset + sampler.scale
        return (np.exp(low), np.exp(high)) if sampler.log else (low, high)
    if isinstance(sampler, RowSampler) and not part.nodes:
        return sampler.rows.min(axis=0), sampler.rows.max(axis=0)
    return None


def _with_bounds(limits: Limits, summary: Summary, low: np.ndarray, high: np.ndarray) -> Limits:
    least, greatest = summary.ends(np.stack([low, high]))
    ends = np.stack([least.min(axis=0), greatest.max(axis=0)])
    leeway = np.minimum(
        LEEWAY * (ends[1] - ends[0]), np.where(ends, LEEWAY_OF_BOUND * np.abs(ends), np.inf)
    )
    bounds = np.stack([limits.low, limits.high])
    bounds[:, summary.present] = ends + [[-1], [1]] * (leeway + ROUNDING * np.abs(ends))
    return replace(limits, low=bounds[0], high=bounds[1], deviation=np.inf)


def limits_from_scales(
    signature: Signature, scales: dict[str, Scale], loads: list[str]
) -> dict[str, Limits]:
    """Wide limits for an operator without a survey. Scales say nothing of roughness."""
    limits = {}
    samples = np.clip(4e6 // signature.input_size, 16, 256)  # Those that the scales came from.
    for name, layout in signature.view.inputs.items():
        for part in layout.parts:
            scale, unbounded = scales[part.name], np.full(part.components, np.inf)
            ends = np.stack([scale.low, scale.high])
            ends = np.log(ends) if scale.logarithmic else ends
            width = ends[1] - ends[0]
            # A uniform number spans √12 spreads, and its samples come close to its bounds.
            is_uniform = (width < 4 * scale.scale) & (part.nodes is None)
            share = (
                1.0
                if name in signature.stepping.states
                else np.where(is_uniform, 14 / samples, 0.6)
            )
            ends = ends + [[-1], [1]] * (share * width + ROUNDING * np.abs(ends))
            low, high = np.exp(ends) if scale.logarithmic else ends
            low, high = (-unbounded, unbounded) if name in loads else (low, high)
            limits[part.name] = Limits(low, high, unbounded)
    return limits


def moved_limits(
    limits: dict[str, Limits], signature: Signature, problem: DiscreteProblem | None
) -> dict[str, Limits]:
    """The limits on another mesh. Materials that cannot be found there share their range."""
    moved = dict(limits)
    for name, layout in signature.view.inputs.items():
        for part in layout.parts:
            if (old := limits[part.name]).groups is None:
                continue
            groups = materials(problem, name, part) if problem else None
            if groups is not None and groups.max() == old.groups.max():
                moved[part.name] = replace(old, groups=groups)
            else:
                low, high = old.low[old.groups].min(axis=0), old.high[old.groups].max(axis=0)
                moved[part.name] = Limits(low, high, np.full_like(low, np.inf))
    return moved
