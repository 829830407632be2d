"""Where a mesh's nodes on points, curves and surfaces lie in other designs of its script."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dolfinx.mesh import Mesh

from fxpils.core.cells import Nodes
from fxpils.meshes.extension import Extension
from fxpils.meshes.geometry import entity_nodes, entity_shape, geometry_degree
from fxpils.meshes.raw import lagrange
from fxpils.meshes.shapes import Source

ROUNDING = 1e-7  # of the part's size; gmsh's projections are no more exact

Entity = tuple[int, int]


@dataclass(eq=False)
class _Surface:
    """Its ``nodes``, rim included, which of them are ``inner``, and how those follow the rim."""

    nodes: np.ndarray
    inner: np.ndarray
    extension: Extension


class Tracer:
    """Points move first, and then the nodes of each curve, which keep their places along it.

    A surface's nodes keep their scaled parametric coordinates, as far as its rim does. The rest of
    the rim's motion is extended over it, and the result is projected on the new surface.
    """

    def __init__(
        self, mesh: Mesh, source: Source, variables: Sequence[str], ask: Callable[..., Any]
    ) -> None:
        self._script, self._variables, self._ask = source.script, variables, ask
        self._points, self._gdim = source.points, mesh.geometry.dim
        self.size = float(np.ptp(source.points, axis=0).max())
        self.is_traced = source.entities[:, 0] < self._gdim
        self._own = {
            (dim, tag): np.flatnonzero((source.entities == (dim, tag)).all(axis=1))
            for dim, tag in np.unique(source.entities[self.is_traced], axis=0).tolist()
        }
        self._rims: dict[Entity, list[Entity]] = ask("rims", self._script.settings())
        facets = entity_nodes(mesh, 2) if any(dim == 2 for dim, _ in self._own) else None
        self._surfaces = {e: self._surface(mesh, e, facets) for e in self._own if e[0] == 2}
        self._nodes = self._own | {e: surface.nodes for e, surface in self._surfaces.items()}
        places = {entity: self._points[nodes] for entity, nodes in self._nodes.items()}
        self._reference = ask("locate", self._script.settings(), places)
        self._as_read = self._place({})
        self._known: dict[bytes, np.ndarray] = {}

    def __call__(self, design: np.ndarray) -> np.ndarray:
        """The displacement of those nodes, ``(traced nodes, gdim)``, or a ``GmshFailure``."""
        if (key := design.tobytes()) not in self._known:
            points = self._place(dict(zip(self._variables, design, strict=True)))
            self._known[key] = (points - self._as_read)[self.is_traced, : self._gdim]
        return self._known[key]

    def _closure(self, entity: Entity) -> np.ndarray:
        parts = [self._own[e] for e in (entity, *self._rims.get(entity, ())) if e in self._own]
        return np.unique(np.concatenate(parts))

    def _surface(self, mesh: Mesh, entity: Entity, facets: Any) -> _Surface:
        closure = np.isin(facets, self._closure(entity)).all(axis=1)
        nodes, cells = np.unique(facets[closure], return_inverse=True)
        shape, degree = entity_shape(mesh, 2), geometry_degree(mesh)
        patch = Nodes(
            self._points[nodes], cells, lagrange(shape, degree).points, shape.name, degree
        )
        inner = np.isin(nodes, self._own[entity])
        return _Surface(nodes, inner, Extension(patch, inner[:, None, None] * np.eye(3)))

    def _place(self, changed: dict[str, float]) -> np.ndarray:
        placed = self._ask("place", self._script.settings(changed), self._reference)
        points, astray = self._points.copy(), {}
        for entity, nodes in self._own.items():
            if entity not in self._surfaces:
                points[nodes] = placed[entity]
        for entity, surface in self._surfaces.items():
            nodes, inner, is_plane = surface.nodes, surface.inner, entity not in placed
            guess = self._points[nodes] if is_plane else placed[entity]
            missed = (points[nodes] - guess) * ~inner[:, None]
            moved = guess + surface.extension(missed.reshape(1, -1)).reshape(-1, 3)
            if is_plane:
                centre, axes, _ = _principal_axes(points[nodes[~inner]])
                moved -= np.outer((moved - centre) @ axes[2], axes[2])
            elif np.abs(missed).max() > ROUNDING * self.size:
                astray[entity] = moved[inner]
            points[nodes[inner]] = moved[inner]
        for entity, projected in self._ask("project", astray).items() if astray else ():
            surface = self._surfaces[entity]
            points[surface.nodes[surface.inner]] = projected
        return points

    def free_directions(
        self, shapes: np.ndarray, periodic: tuple[int, ...], marks: np.ndarray
    ) -> np.ndarray:
        """Projectors on those in which nodes may move, whatever sum of ``shapes`` displaces them.

        Nodes slide in planes and lines that keep their direction, unless any of the ``marks``,
        ``(count, nodes)``, varies along them: sliding would distort that.
        """
        gdim, rounding = self._gdim, ROUNDING * self.size
        free = ~self.is_traced[:, None, None] * np.eye(gdim)
        held: set[Entity] = set()
        for entity in sorted(self._own, reverse=True):
            nodes, dim = self._closure(entity), entity[0]
            _, axes, widths = _principal_axes(self._points[nodes, :gdim])
            along, across = axes[:dim], axes[dim:]
            own = marks[:, self._own[entity]]
            relative = shapes[:, nodes] - shapes[:, nodes[:1]]
            if (
                entity not in held
                and np.allclose(own, own[:, :1], rtol=1e-9, atol=0)
                and widths[dim:].max() < rounding
                and np.abs(relative @ across.T).max() < rounding
                and (np.linalg.norm(along[:, list(periodic)], axis=0) > ROUNDING).all()
            ):
                free[self._own[entity]] = along.T @ along
            else:
                held.update(self._rims.get(entity, ()))
        return free


def _principal_axes(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Their centre, their axes as rows from the longest on, and their width along each."""
    centre = points.mean(axis=0)
    axes = np.linalg.eigh((points - centre).T @ (points - centre))[1].T[::-1]
    return centre, axes, np.ptp((points - centre) @ axes.T, axis=0)
