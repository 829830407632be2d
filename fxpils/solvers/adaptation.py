"""How the Jacobian varies between samples, and two ways for a preconditioner to follow it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from scipy.cluster.vq import kmeans
from scipy.optimize import nnls
from scipy.spatial.distance import pdist
from torch import Tensor

from fxpils.core import batches
from fxpils.core.cells import interpolation
from fxpils.core.maps import LinearMap, SparseMap, Table
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields, Part, dof_volumes, nodes_of
from fxpils.core.system import System
from fxpils.inputs.scales import ROUNDING, is_logarithmic, levels
from fxpils.inputs.survey import Survey
from fxpils.solvers.spectrum import eigenvalues_on, probes, spread

Linearize = Callable[[Fields], System]

MEASURED_SAMPLES = 4
AVERAGED_STATES = 6

MOST_ANCHORS = 8
MOST_ANCHORED_DOFS = 500_000  # Over all anchors, each of which holds a preconditioner.
PROBED_DOFS = 64
COMPARED = 24


@dataclass(eq=False)
class Variation:
    """The Jacobians at a typical sample and at a few others, each assembled at most once.

    Attributes:
        survey: The problem.
        states: States that it takes.
        inputs: Their inputs.
        names: Those that the Jacobian depends on.
    """

    survey: Survey
    states: Fields
    inputs: Fields
    names: list[str]

    def among(self, rows: Tensor) -> System:
        """The Jacobian that is typical of some samples.

        A state goes only with its own inputs, so where states matter it is the first few's mean.
        """
        if self.survey.reads_state:
            return self._at(rows[:AVERAGED_STATES])
        return self.linearize(batches.median(batches.select(self.inputs, rows)))

    def around(self, anchors: Anchors | None) -> Iterator[System]:
        """For each anchor, that of the samples that are nearest to it."""
        if anchors is None:
            yield self.typical
            return
        distances = anchors.distances(self.inputs)
        for route, column in enumerate(distances.T):
            # A mean over unlike states is stiffer than any of them, so the nearest stands alone.
            members = 1 if self.survey.reads_state else (distances.argmin(1) == route).sum()
            yield self.among(column.argsort()[: max(1, int(members))])

    def _at(self, rows: Any) -> System:
        return self.survey.solver.linearize(
            *(batches.select(f, rows) for f in (self.states, self.inputs))
        )

    def linearize(self, inputs: Fields) -> System:
        """That of any sample of a linear problem."""
        return self.survey.solver.linearize(batches.select(self.states, [0]), inputs)

    @cached_property
    def median(self) -> Fields:
        return batches.median(self.inputs)

    @cached_property
    def typical(self) -> System:
        return self.among(torch.arange(batches.batch_size(self.inputs)))

    @cached_property
    def samples(self) -> Fields:
        return batches.select(self.inputs, slice(MEASURED_SAMPLES))

    @cached_property
    def systems(self) -> list[System]:
        return [self._at([row]) for row in range(batches.batch_size(self.samples))]

    def spread(self, inverse_for: Callable[[Fields], LinearMap]) -> float:
        """The geometric mean over the samples of the preconditioned Jacobian's ``spread``."""
        pairs = zip(self.systems, batches.chunks(self.samples, 1), strict=True)
        spreads = [
            spread(eigenvalues_on(system, inverse_for(sample), suffice=_is_narrow))
            for system, sample in pairs
        ]
        return float(np.exp(np.log(spreads).mean()))


def _is_narrow(estimates: np.ndarray) -> bool:
    """Ten steps find the ends of so narrow a spectrum, and would have shown an outlier."""
    return len(estimates) >= 10 and spread(estimates) < 6


@dataclass(eq=False)
class Anchors:
    """Centres among the inputs that the Jacobian depends on.

    Attributes:
        probes: For each such input, some of its dofs, their offsets and their weights.
        centres: ``(anchors, probed dofs)``.
    """

    probes: dict[str, tuple[Table, Table, Table]]
    logarithmic: list[str]
    centres: Table

    def __len__(self) -> int:
        return len(self.centres.values)

    def coordinates(self, inputs: Fields) -> Tensor:
        columns = []
        for name, (dofs, offset, weight) in self.probes.items():
            x = inputs[name].detach()[:, dofs.like(inputs[name])]
            x = x.log() if name in self.logarithmic else x
            columns.append((x - offset.like(x)) * weight.like(x))
        return torch.cat(columns, dim=1)

    def distances(self, inputs: Fields) -> Tensor:
        coordinates = self.coordinates(inputs)
        return torch.cdist(coordinates, self.centres.like(coordinates))


def find_anchors(variation: Variation) -> Anchors | None:
    """Anchors, if they bring samples measurably closer to their preconditioner's Jacobian.

    They do where a few numbers move the Jacobian (a Reynolds number, a direction, one value a
    material), and not for a random field, whose samples are all about equally far apart.
    """
    survey, inputs = variation.survey, variation.inputs
    signature, names = survey.signature, variation.names if survey.is_linear else list(inputs)
    count = min(MOST_ANCHORS, MOST_ANCHORED_DOFS // signature.size, batches.batch_size(inputs) // 4)
    if not names or count < 2:
        return None
    logarithmic = [name for name in names if is_logarithmic(signature.inputs[name], survey.scales)]
    probed, distances = {}, []
    for name in names:
        dofs = _probed_dofs(signature, name)
        values = inputs[name][:, dofs].numpy()
        values = np.log(values) if name in logarithmic else values
        spread = values.std(axis=0) * np.sqrt(len(dofs))
        spread *= spread > ROUNDING * np.abs(values).max()
        weight = np.divide(1, spread, out=np.zeros(len(dofs)), where=spread > 0)
        probed[name] = (Table(dofs), Table(values.mean(axis=0)), Table(weight))
        distances.append(pdist(values[:COMPARED] * weight, "sqeuclidean"))
    # Each input's weight is its share in the distances between the samples' Jacobians.
    shares = nnls(np.transpose(distances), pdist(_sketches(variation), "sqeuclidean"))[0]
    for (_, _, weights), share in zip(probed.values(), shares, strict=True):
        weights.values *= np.sqrt(share)
    anchors = Anchors(probed, logarithmic, Table(np.zeros(0)))
    coordinates = anchors.coordinates(inputs).numpy()
    centres, distance = kmeans(coordinates, count, iter=4, rng=np.random.default_rng(0))
    anchors.centres = Table(centres)
    return anchors if distance < 0.6 * np.linalg.norm(coordinates, axis=1).mean() else None


def _sketches(variation: Variation) -> np.ndarray:
    """Some samples' Jacobians times one random vector, with each row in its own units."""
    survey, signature = variation.survey, variation.survey.signature
    states = signature.stack(variation.states)[:COMPARED]
    inputs = batches.select(variation.inputs, slice(COMPARED))
    nudge = (
        1e-6
        * probes(1, signature.size)
        * torch.from_numpy(levels(signature, survey.scales, "scale"))
    )
    here, there = (
        survey.discrete.stacked_residual(x, inputs).numpy() for x in (states, states + nudge)
    )
    images = np.nan_to_num(there - here, posinf=0, neginf=0)
    return images / np.abs(images).mean(axis=0).clip(min=1e-300)


def _probed_dofs(signature: Signature, name: str) -> np.ndarray:
    """Dofs drawn by volume. Where a mesh is graded most dofs crowd together, and all agree."""
    volumes, support = dof_volumes(signature.inputs[name].parts), signature.support[name]
    chances = volumes[support] / volumes[support].sum()
    count = min(len(support), PROBED_DOFS)
    return np.random.default_rng(0).choice(support, count, replace=False, p=chances)


@dataclass(eq=False)
class Rescaling:
    """Factors near (diag J / diag J₀)^-½, from a linear model of their logarithm.

    Attributes:
        terms: For each input, its typical values and the map from a deviation to the logarithm.
        logarithmic: The inputs whose logarithm is taken first.
    """

    terms: dict[str, tuple[Table, SparseMap]]
    logarithmic: list[str]

    def deviation(self, name: str, values: Tensor) -> Tensor:
        typical = self.terms[name][0].like(values)
        return (values / typical).log() if name in self.logarithmic else values - typical

    def factors(self, inputs: Fields) -> Tensor:
        logs = [m(self.deviation(n, inputs[n].detach())) for n, (_, m) in self.terms.items()]
        return sum(logs[1:], logs[0]).exp()


def fit_rescaling(variation: Variation) -> Rescaling | None:
    """The rescaling that best fits the samples' diagonals, unless those hardly vary."""
    names, median, samples = variation.names, variation.median, variation.samples
    typical, systems = variation.typical, variation.systems
    signature = typical.signature
    targets = -0.5 * np.log(np.stack([s.stiffness for s in systems]) / typical.stiffness)
    if np.abs(targets[:, typical.free]).max(initial=0) < 0.1:
        return None

    empty = {name: sp.csr_array((signature.size, median[name].shape[1])) for name in names}
    rescaling = Rescaling(
        {name: (Table(median[name].numpy()), SparseMap(empty[name])) for name in names},
        [name for name in names if is_logarithmic(signature.inputs[name], variation.survey.scales)],
    )
    for part in typical.parts:
        maps = [(name, m) for name in names for m in _readers(signature, name, part)]
        rows = part.dofs[typical.free[part.dofs]]
        columns = [
            (m @ rescaling.deviation(n, samples[n]).numpy().T)[rows].ravel() for n, m in maps
        ]
        # Least squares would take an input in small units for rounding.
        units = np.array([np.linalg.norm(column) or 1.0 for column in columns])
        slopes = np.linalg.lstsq(np.stack(columns, axis=1) / units, targets.T[rows].ravel())[0]
        for (name, matrix), slope in zip(maps, slopes / units, strict=True):
            center, total = rescaling.terms[name]
            rescaling.terms[name] = (center, SparseMap(total.matrix + slope * matrix))
    return rescaling


def _readers(signature: Signature, name: str, part: Part) -> list[sp.csr_array]:
    """For each component of an input, the map to its value at the stacked dofs of ``part``."""
    layout, count, blocks = signature.inputs[name], len(nodes_of(part).points), len(part.dofs)
    rows = np.repeat(np.arange(blocks), part.components)
    scatter = sp.csr_array(
        (np.ones(rows.size), (part.dofs.ravel(), rows)), (signature.size, blocks)
    )
    scatter, values, maps = scatter @ part.averaging, layout.view_maps[0].matrix, []
    for source in layout.view.parts:
        to_nodes = sp.csr_array(np.ones((count, 1)))
        if source.nodes:
            to_nodes = interpolation(signature.mesh, source.nodes, nodes_of(part))
        maps += [scatter @ to_nodes @ values[dofs] for dofs in source.dofs.T]
    return maps
