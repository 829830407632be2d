"""A diagonal scaling that adapts a frozen preconditioner to each sample's coefficients."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from torch import Tensor

from fxpils.discrete.fields import Fields, Part, nodes_of
from fxpils.discrete.linear import SparseMap, Table
from fxpils.discrete.scales import Scale, is_logarithmic
from fxpils.discrete.signature import Signature
from fxpils.preconditioners.variation import Variation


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


def fit_rescaling(variation: Variation, scales: dict[str, Scale]) -> Rescaling | None:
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
        [name for name in names if is_logarithmic(signature.inputs[name], scales)],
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
    layout, count = signature.inputs[name], len(part.dofs)
    nodes = np.repeat(np.arange(count), part.components)
    scatter = sp.csr_array(
        (np.ones(nodes.size), (part.dofs.ravel(), nodes)), (signature.size, count)
    )
    identity = sp.eye_array(layout.size, format="csr")
    maps = []
    for source in layout.parts:
        ones = sp.csr_array(np.ones((count, 1)))
        to_nodes = source.nodes.interpolation(nodes_of(part)) if source.nodes else ones
        maps += [scatter @ to_nodes @ identity[dofs] for dofs in source.dofs.T]
    return maps
