"""A field on some of its nodes, as a layout of its own."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from fxpils.core.cells import Nodes
from fxpils.core.restriction import mask_of, renumbered
from fxpils.core.spaces import Layout, Part, union


@dataclass(eq=False)
class Subset:
    """Some blocks of each part of a field. Its nodes belong to no cells.

    Attributes:
        layout: That of the smaller field.
        dofs: Which of the whole field's dofs it keeps, as a mask. Their order stays.
        nodes: For each part, the nodes of the whole view that its own view has.
        values: For each value of its view, the position in the whole view.
    """

    layout: Layout
    dofs: np.ndarray
    nodes: dict[str, np.ndarray]
    values: np.ndarray


def subset(layout: Layout, wanted: np.ndarray) -> Subset:
    """The blocks that hold the ``wanted`` dofs, and at least one of each part."""
    mask = mask_of(wanted, layout.size)
    blocks = [np.flatnonzero(mask[part.dofs].any(axis=1)) for part in layout.parts]
    pairs = [
        (p, b if len(b) else np.zeros(1, int)) for p, b in zip(layout.parts, blocks, strict=True)
    ]
    kept = mask_of(np.concatenate([part.dofs[b].ravel() for part, b in pairs]), layout.size)
    parts, nodes = zip(*(_on_blocks(part, b, kept) for part, b in pairs), strict=True)
    small = Layout(list(parts))
    values = np.empty(small.view.size, int)
    for own, whole, chosen in zip(small.view.parts, layout.view.parts, nodes, strict=True):
        values[own.dofs] = whole.dofs[chosen]
    return Subset(small, kept, {p.name: n for p, n in zip(parts, nodes, strict=True)}, values)


def _on_blocks(part: Part, blocks: np.ndarray, kept: np.ndarray) -> tuple[Part, np.ndarray]:
    """The smaller part, and the nodes that its dofs are interpolated from."""
    dofs, mass = renumbered(part.dofs[blocks], kept), sp.csr_array(part.mass[blocks][:, blocks])
    small = replace(part, dofs=dofs, mass=mass, nodes=part.nodes and _at(part.nodes, blocks))
    if not (element := part.element):
        return small, blocks
    size = element.to_dofs.shape[1] // len(element.volumes)
    nodes = union([element.to_dofs[blocks].indices // size])
    entries = (size * nodes[:, None] + np.arange(size)).ravel()
    element = replace(
        element,
        nodes=_at(element.nodes, nodes),
        volumes=element.volumes[nodes],
        to_values=element.to_values[entries][:, blocks],
        to_dofs=element.to_dofs[blocks][:, entries],
    )
    return replace(small, element=element), nodes


def _at(nodes: Nodes, chosen: np.ndarray) -> Nodes:
    return replace(nodes, points=nodes.points[chosen], cells=nodes.cells[:0])
