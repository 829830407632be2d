"""The inputs that an operator is good for, in terms of a few numbers for each sample."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from fxpils.discrete.fields import Part, nodes_of
from fxpils.discrete.scales import Scale
from fxpils.discrete.signature import Signature

PROBES = 256
# A field that varies by less than this, in its scale, is too nearly uniform to count as rough.
FLAT = 0.1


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
