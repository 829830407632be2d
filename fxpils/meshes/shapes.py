"""The coefficients that change a domain's shape when they are inputs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from dolfinx import default_scalar_type, fem

from fxpils.meshes.geometry import geometry_degree
from fxpils.meshes.script import Script

if TYPE_CHECKING:
    from fxpils.meshes.domain import Domain


@dataclass(eq=False)
class Source:
    """The script that a mesh was made from, and where on its geometry each node lies.

    Attributes:
        points: The nodes with all three of their coordinates.
        entities: The dimension and tag of each node's point, curve, surface or volume.
    """

    script: Script
    points: np.ndarray
    entities: np.ndarray


class Parameter(fem.Constant):
    """The ``variable`` of the script that a mesh was made from."""

    def __init__(self, domain: Domain, source: Source, variable: str) -> None:
        super().__init__(domain.mesh, default_scalar_type(source.script.values[variable]))
        self.domain, self.source, self.variable = domain, source, variable


class BoundaryMotion(fem.Function):
    """How far some facets move along their normals.

    Attributes:
        facets: Those facets.
        cells: The cell of each that its normal points out of.
    """

    def __init__(self, domain: Domain, facets: np.ndarray, cells: np.ndarray) -> None:
        space = fem.functionspace(domain.mesh, ("Lagrange", geometry_degree(domain.mesh)))
        super().__init__(space, name="boundary_motion")
        self.domain, self.facets, self.cells = domain, facets, cells
