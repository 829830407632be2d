"""Meshes as users bring them: gmsh files, scripts and models, and XDMF."""

from fxpils.fem.meshes.domain import Domain
from fxpils.fem.meshes.read import read_mesh

__all__ = ["Domain", "read_mesh"]
