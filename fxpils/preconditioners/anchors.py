"""Groups of samples that are alike enough to share a preconditioner."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
import torch
from scipy.cluster.vq import kmeans
from torch import Tensor

from fxpils.discrete import batches
from fxpils.discrete.fields import Fields, dof_volumes
from fxpils.discrete.linear import Table
from fxpils.discrete.scales import Scale, is_logarithmic
from fxpils.discrete.signature import Signature
from fxpils.preconditioners.variation import Variation

MOST_ANCHORS = 8
MOST_ANCHORED_DOFS = 500_000  # Over all anchors, each of which holds a preconditioner.
PROBED_DOFS = 64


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

    def nearest(self, inputs: Fields) -> Tensor:
        coordinates = self.coordinates(inputs)
        return torch.cdist(coordinates, self.centres.like(coordinates)).argmin(dim=1)


def find_anchors(
    variation: Variation, signature: Signature, scales: dict[str, Scale]
) -> Anchors | None:
    """Anchors, if they bring samples measurably closer to their preconditioner's Jacobian.

    They do where a few numbers move the Jacobian (a Reynolds number, a direction, one value a
    material), and not for a random field, whose samples are all about equally far apart.
    """
    inputs, names = variation.inputs, variation.names
    count = min(MOST_ANCHORS, MOST_ANCHORED_DOFS // signature.size, batches.batch_size(inputs) // 8)
    if not names or count < 2:
        return None
    typical = variation.typical
    rows, columns = typical.weights / typical.stiffness, 1 / typical.weights
    probes, logarithmic = {}, []
    for name in names:
        moved = [system.jacobian for system in variation.moved_by(name)]
        changes = (sp.diags_array(rows) @ (j - typical.jacobian) * columns for j in moved)
        effect = np.mean([sp.linalg.norm(change) for change in changes])
        dofs = _probed_dofs(signature, name)
        values = inputs[name][:, dofs].numpy()
        if is_logarithmic(signature.inputs[name], scales):
            logarithmic.append(name)
            values = np.log(values)
        spread = values.std(axis=0) * np.sqrt(len(dofs))
        weight = np.divide(effect, spread, out=np.zeros(len(dofs)), where=spread > 0)
        probes[name] = (Table(dofs), Table(values.mean(axis=0)), Table(weight))
    anchors = Anchors(probes, logarithmic, Table(np.zeros(0)))
    coordinates = anchors.coordinates(inputs).numpy()
    centres, distance = kmeans(coordinates, count, iter=4, rng=np.random.default_rng(0))
    anchors.centres = Table(centres)
    return anchors if distance < 0.6 * np.linalg.norm(coordinates, axis=1).mean() else None


def _probed_dofs(signature: Signature, name: str) -> np.ndarray:
    """Dofs drawn by volume. Where a mesh is graded most dofs crowd together, and all agree."""
    volumes, support = dof_volumes(signature.inputs[name].parts), signature.support[name]
    chances = volumes[support] / volumes[support].sum()
    count = min(len(support), PROBED_DOFS)
    return np.random.default_rng(0).choice(support, count, replace=False, p=chances)
