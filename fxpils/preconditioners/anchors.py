"""Groups of samples that are alike enough to share a preconditioner."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.cluster.vq import kmeans
from scipy.optimize import nnls
from scipy.spatial.distance import pdist
from torch import Tensor

from fxpils.discrete import batches
from fxpils.discrete.fields import Fields, dof_volumes
from fxpils.discrete.linear import Table
from fxpils.discrete.scales import ROUNDING, is_logarithmic, levels
from fxpils.discrete.signature import Signature
from fxpils.preconditioners.checks import probes as noise
from fxpils.preconditioners.variation import Variation

MOST_ANCHORS = 8
MOST_ANCHORED_DOFS = 500_000  # Over all anchors, each of which holds a preconditioner.
PROBED_DOFS = 64
COMPARED = 24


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
    problem, inputs = variation.problem, variation.inputs
    signature, names = problem.signature, variation.names if problem.is_linear else list(inputs)
    count = min(MOST_ANCHORS, MOST_ANCHORED_DOFS // signature.size, batches.batch_size(inputs) // 4)
    if not names or count < 2:
        return None
    logarithmic = [name for name in names if is_logarithmic(signature.inputs[name], problem.scales)]
    probes, distances = {}, []
    for name in names:
        dofs = _probed_dofs(signature, name)
        values = inputs[name][:, dofs].numpy()
        values = np.log(values) if name in logarithmic else values
        spread = values.std(axis=0) * np.sqrt(len(dofs))
        spread *= spread > ROUNDING * np.abs(values).max()
        weight = np.divide(1, spread, out=np.zeros(len(dofs)), where=spread > 0)
        probes[name] = (Table(dofs), Table(values.mean(axis=0)), Table(weight))
        distances.append(pdist(values[:COMPARED] * weight, "sqeuclidean"))
    # Each input's weight is its share in the distances between the samples' Jacobians.
    shares = nnls(np.transpose(distances), pdist(_sketches(variation), "sqeuclidean"))[0]
    for (_, _, weights), share in zip(probes.values(), shares, strict=True):
        weights.values *= np.sqrt(share)
    anchors = Anchors(probes, logarithmic, Table(np.zeros(0)))
    coordinates = anchors.coordinates(inputs).numpy()
    centres, distance = kmeans(coordinates, count, iter=4, rng=np.random.default_rng(0))
    anchors.centres = Table(centres)
    return anchors if distance < 0.6 * np.linalg.norm(coordinates, axis=1).mean() else None


def _sketches(variation: Variation) -> np.ndarray:
    """Some samples' Jacobians times one random vector, with each row in its own units."""
    problem, signature = variation.problem, variation.problem.signature
    states, inputs = (
        batches.select(f, slice(COMPARED)) for f in (variation.states, variation.inputs)
    )
    nudge = (
        1e-6
        * noise(1, signature.size)
        * torch.from_numpy(levels(signature, problem.scales, "scale"))
    )
    here, there = (
        signature.stack(problem.discrete.residual(state, inputs)).numpy()
        for state in (states, signature.unstack(signature.stack(states) + nudge))
    )
    images = np.nan_to_num(there - here, posinf=0, neginf=0)
    return images / np.abs(images).mean(axis=0).clip(min=1e-300)


def _probed_dofs(signature: Signature, name: str) -> np.ndarray:
    """Dofs drawn by volume. Where a mesh is graded most dofs crowd together, and all agree."""
    volumes, support = dof_volumes(signature.inputs[name].parts), signature.support[name]
    chances = volumes[support] / volumes[support].sum()
    count = min(len(support), PROBED_DOFS)
    return np.random.default_rng(0).choice(support, count, replace=False, p=chances)
