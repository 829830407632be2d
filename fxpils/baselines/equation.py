"""The strong form of a problem, which a weak form does not give away."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxpils.core.maps import Table
from fxpils.core.signature import Signature
from fxpils.core.spaces import nodes_of
from fxpils.errors import InputError


class Jet(NamedTuple):
    """An unknown at some points, ``(batch, points, components)``; the gradient adds an axis."""

    value: Tensor
    gradient: Tensor
    laplacian: Tensor


@dataclass(frozen=True)
class Equation:
    """A strong form, with Dirichlet values for its first unknown on the whole boundary.

    Attributes:
        residuals: Takes by name a ``Jet`` for each unknown and the values of each input, and
            returns the weighted residuals, each ``(batch, points, components)``.
        boundary_penalty: PI-DeepONet's weight for the boundary values. Without it, they are
            built into the network, which takes a box and the value zero.
    """

    residuals: Callable[..., list[Tensor]]
    boundary_penalty: float | None = None

    def mean_square(self, **fields: Jet | Tensor) -> Tensor:
        return torch.cat(self.residuals(**fields), dim=2).square().sum(dim=2).mean(dim=1)


def input_dofs(signature: Signature, nodes: np.ndarray) -> dict[str, Table]:
    """Each input's dofs at these nodes of the first unknown, ``(nodes, components)``."""
    first = signature.stacked_parts()[0]
    if any(len(layout.parts) > 1 for layout in (signature.inputs | signature.unknowns).values()):
        raise InputError("A strong form cannot read a mixed space. Use one Function a quantity.")
    if signature.view is not signature:
        raise InputError("A strong form needs values at nodes. Use Lagrange elements.")
    dofs = {}
    for name, layout in signature.inputs.items():
        (part,) = layout.parts
        if part.nodes and not np.array_equal(part.nodes.points, nodes_of(first).points):
            raise InputError(
                f"The strong form is evaluated at the nodes of '{first.name}', but '{name}' has "
                "others. Put both in spaces of the same degree."
            )
        dofs[name] = Table(part.dofs[nodes if part.nodes else np.zeros_like(nodes)])
    return dofs
