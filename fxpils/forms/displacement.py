"""A moving mesh as the compiler and DOLFINx's assembly see it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import ufl
from dolfinx import mesh

from fxpils.core.residual import BatchedForm
from fxpils.errors import InputError
from fxpils.forms.measures import EntityMaps, link


class Displacement:
    """Stands for the displacement of a mesh's geometry nodes, which its submeshes share.

    Attributes:
        motion: It, as a function of the inputs.
        value: ``(nodes, gdim)``: where ``applied`` puts the nodes.
    """

    def __init__(
        self, motion: BatchedForm, domain: mesh.Mesh, others: list[mesh.Mesh], maps: EntityMaps
    ) -> None:
        self.motion = motion
        self.value = np.zeros((len(domain.geometry.x), domain.geometry.dim))
        self._nodes = {domain.ufl_domain(): np.arange(len(self.value))}
        self._meshes = {m.ufl_domain(): m for m in (domain, *others)}
        for key, other in self._meshes.items():
            if key not in self._nodes:
                self._nodes[key] = _parent_nodes(other, domain, maps)

    def nodes(self, domain: mesh.Mesh) -> np.ndarray:
        """For each geometry node of the mesh or a submesh, its row in ``value``."""
        if (nodes := self._nodes.get(domain.ufl_domain())) is None:
            raise InputError(
                "The mesh moves, but this is on another mesh than the problem's form. Write it "
                "with the Functions and measures of the form's own meshes."
            )
        return nodes

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Move the user's meshes for the duration."""
        saved = {other: other.geometry.x.copy() for other in self._meshes.values()}
        try:
            for other in saved:
                other.geometry.x[:, : other.geometry.dim] += self.value[self.nodes(other)]
            yield
        finally:
            for other, points in saved.items():
                other.geometry.x[:] = points


def _parent_nodes(submesh: mesh.Mesh, domain: mesh.Mesh, maps: EntityMaps) -> np.ndarray:
    """Nodes are matched within each cell, since the two sides of a crack coincide."""
    own, dim = submesh.geometry.dofmaps[0], submesh.topology.dim
    entity_map, _ = link(submesh, domain, maps)
    entities = entity_map.sub_topology_to_topology(np.arange(len(own), dtype=np.int32), False)
    domain.topology.create_connectivity(dim, domain.topology.dim)
    theirs = mesh.entities_to_geometry(domain, dim, np.asarray(entities, np.int32))
    gaps = submesh.geometry.x[own][:, :, None] - domain.geometry.x[theirs][:, None]
    nodes = np.empty(len(submesh.geometry.x), np.int64)
    nodes[own] = np.take_along_axis(theirs, np.square(gaps).sum(axis=3).argmin(axis=2), axis=1)
    return nodes


def meshes_of(item: ufl.Form | ufl.core.expr.Expr) -> list[mesh.Mesh]:
    return [mesh.Mesh(domain.ufl_cargo(), domain) for domain in ufl.domain.extract_domains(item)]
