"""The constants that a problem leaves undetermined."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import scipy.sparse as sp
import torch
from scipy.sparse.csgraph import connected_components

from fxpils.core import batches
from fxpils.core.cells import Nodes
from fxpils.core.constraints import Gauge
from fxpils.core.maps import SparseMap
from fxpils.core.neighbours import KDTree
from fxpils.core.problem import DiscreteProblem, Stream
from fxpils.core.protocols import Assembly, Sample, samples
from fxpils.core.signature import Signature
from fxpils.core.spaces import Layout, Part, nodes_of
from fxpils.core.stepping import Step

EXTREME = 1e60
"""No field is this large in any units, nor its reciprocal this small."""
SHIFTS = np.geomspace(EXTREME, 1 / EXTREME, 31)
# What may remain of terms that cancel within each cell, wherever it lies.
CELL_ROUNDING = 1e-13
PROBED_SAMPLES = 32
"""The number of samples in whose mean a term may show that rules out a null space."""


@dataclass
class Probes:
    """Jacobians at many inputs and states, since a term can vanish at any single one.

    Attributes:
        start: Newton's first iterates for some inputs.
    """

    problem: DiscreteProblem
    assembler: Assembly
    start: Step

    @property
    def signature(self) -> Signature:
        return self.problem.signature

    def leave_undetermined(self, name: str, mode: np.ndarray) -> bool:
        """Whether all Jacobians annihilate a constant in the unknown ``name``."""
        fields = {n: torch.zeros(u.size).double() for n, u in self.signature.unknowns.items()}
        mode = self.signature.stack(fields | {name: torch.from_numpy(mode)}).numpy()
        jacobians = itertools.chain(self._jacobians, self._shifted(name, mode))
        # Without any, the first solve reports what is wrong.
        return bool(self._jacobians) and all(self._cancels(j, mode) for j in jacobians)

    @cached_property
    def _samples(self) -> list[tuple[Sample, np.ndarray]]:
        reads = self.assembler.jacobian_reads
        count = 3 if reads.isdisjoint(self.signature.inputs) else PROBED_SAMPLES
        drawn = self.problem.sample(count, Stream.SURVEY.generator())
        inputs = {name: torch.cat([x[:3], x.mean(0, keepdim=True)]) for name, x in drawn.items()}
        inputs = inputs if reads else batches.select(inputs, [0])
        states = self.signature.stack(self.start(inputs)).numpy()
        return list(zip(samples(inputs), states, strict=True))

    @cached_property
    def _noise(self) -> np.ndarray:
        return np.random.default_rng(0).random(self.signature.size)

    @cached_property
    def _jacobians(self) -> list[sp.csr_array]:
        """At the first iterates, and so far from them that any power of the state shows."""
        found = []
        for index, (inputs, state) in enumerate(self._samples):
            self.assembler.set_inputs(inputs)
            size = np.sqrt(EXTREME) * (0, 1, -1)[index % 3]
            found.append(self.assembler.jacobian(state + size * self._noise * self.signature.free))
        return [jacobian for jacobian in found if np.isfinite(jacobian.data).all()]

    def _shifted(self, name: str, mode: np.ndarray) -> Iterator[sp.csr_array]:
        """Along the mode, where a term such as contact may set in at any distance."""
        if name not in self.assembler.jacobian_reads:
            return
        inputs, state = self._samples[0]
        self.assembler.set_inputs(inputs)
        unshifted = self.assembler.jacobian(state)
        for sign in 1, -1:
            for shift in sign * SHIFTS:
                jacobian = self.assembler.jacobian(state + shift * mode * (1 + 1e-6 * self._noise))
                if np.array_equal(jacobian.data, unshifted.data):
                    break  # Nothing sets in up to here.
                if np.isfinite(jacobian.data).all():
                    yield jacobian

    def _cancels(self, jacobian: sp.csr_array, mode: np.ndarray) -> bool:
        """Each row has to cancel to rounding, so that the weakest reaction term still counts."""
        signature, sizes = self.signature, abs(jacobian) @ abs(mode)
        sums = signature.restrict(jacobian @ mode)
        sizes = sizes @ abs(signature.basis.matrix) if signature.basis else sizes * signature.free
        # Errors of the geometry drop out of this sum, and a reaction adds up in it.
        if abs(mode @ sums) > CELL_ROUNDING * (abs(mode) @ sizes):
            return False
        for part in self.signature.stacked_parts():
            if (own := sizes[part.dofs]).any():  # A degenerate state says nothing.
                allowed = self._rounding * (own + np.median(own[own > 0]))
                if (np.abs(sums[part.dofs]) > allowed).any():
                    return False
        return True

    @cached_property
    def _rounding(self) -> float:
        return entry_rounding(self.signature.mesh)


def set_gauges(probes: Probes) -> None:
    """Give each unknown the gauge for the constants that no probe determines."""
    signature = probes.signature
    for name, layout in signature.unknowns.items():
        constraint, vanishes = signature.constraints[name], partial(probes.leave_undetermined, name)
        constraint.gauge = _gauge(layout, constraint.basis, signature.mesh, vanishes)


def remoteness(mesh: Nodes) -> float:
    """The largest ratio of a cell's distance from the origin to its size."""
    corners = mesh.points[mesh.cells]
    return (np.abs(corners).max(axis=(1, 2)) / np.ptp(corners, axis=1).max(axis=1)).max()


def entry_rounding(mesh: Nodes) -> float:
    """The relative error of a matrix entry, which grows for small cells far from the origin."""
    return max(1e-11, 1e-14 * remoteness(mesh))


def _cell_pieces(mesh: Nodes) -> np.ndarray:
    """For each cell, the number of its connected piece, which may reach across a seam."""
    pairs = [np.stack([np.repeat(mesh.cells[:, 0], mesh.cells.shape[1]), mesh.cells.ravel()])]
    for period in np.diag(np.ptp(mesh.points, axis=0))[list(mesh.periodic)]:
        tree, slack = KDTree(mesh.points), 1e-6 * period.max()
        gaps, twins = tree.query(mesh.points + period, distance_upper_bound=slack)
        pairs.append(np.stack([np.arange(len(twins)), twins])[:, gaps < slack])
    edges, size = np.hstack(pairs), len(mesh.points)
    graph = sp.coo_array((np.ones(edges.shape[1]), tuple(edges)), (size, size))
    return connected_components(graph, directed=False)[1][mesh.cells[:, 0]]


def _gauge(
    layout: Layout, basis: sp.csr_array, mesh: Nodes, vanishes: Callable[[np.ndarray], bool]
) -> Gauge | None:
    """The gauge of one unknown, given its constraint's C."""
    modes, means = [], []
    for part in layout.parts:
        for mode in _constants(part, mesh, layout.size):
            if np.allclose(basis @ mode, mode, atol=1e-7 * abs(mode).max()) and vanishes(mode):
                weights = np.zeros(layout.size)
                weights[part.dofs] = part.mass @ mode[part.dofs]
                modes.append(sp.csr_array(mode[None]))
                means.append(sp.csr_array(weights[None] / (weights @ mode)))
    return Gauge(SparseMap(sp.vstack(modes).T), SparseMap(sp.vstack(means))) if modes else None


def _constants(part: Part, mesh: Nodes, size: int) -> Iterator[np.ndarray]:
    """Each component's constant on each piece. One of H(div) or H(curl) is never undetermined."""
    if part.element and part.element.derivative != "gradient":
        return
    nodes = nodes_of(part)
    pieces = _cell_pieces(nodes.submesh or mesh)
    for piece in range(pieces.max() + 1):
        inside = np.zeros((len(nodes.points), 1))
        inside[nodes.cells[pieces == piece]] = 1
        for component in np.eye(part.view.components):
            mode = np.zeros(size)
            units = part.units  # A moment can be far from one in any mesh's units.
            mode[part.dofs] = units * (part.to_dofs(inside * component) / units).round(12)
            yield mode
