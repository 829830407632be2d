"""Quantities that follow from a solution: those that users name, and norms on a moved mesh."""

from dataclasses import dataclass

from fxpils.core.residual import BatchedForm
from fxpils.core.spaces import Layout

DISPLACEMENT = "(mesh displacement)"
"""The field through which forms see a moving mesh: ``gdim`` numbers for each geometry node."""


@dataclass(eq=False)
class Output:
    """A stress, a flux or a force.

    Attributes:
        layout: That of its values. Its one part has no nodes if they are a few numbers.
        form: Those values, from the unknowns, the inputs and the mesh's displacement.
    """

    layout: Layout
    form: BatchedForm


@dataclass(eq=False)
class MovedIntegrals:
    """What takes the place of mass matrices on a moving mesh.

    Attributes:
        squares: For each part of an unknown, its squared L² norm.
        derivatives: That of each unknown part's own derivative, if the form uses it.
        volumes: For each unknown with a gauge, the integrals of its basis functions.
    """

    squares: dict[str, BatchedForm]
    derivatives: dict[str, BatchedForm]
    volumes: dict[str, BatchedForm]
