"""A mesh with its physical groups."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches

import numpy as np
import ufl
from dolfinx.mesh import Mesh, exterior_facet_indices

from fxpils.errors import InputError
from fxpils.meshes.geometry import entity_measures, entity_nodes, geometry_degree
from fxpils.meshes.raw import Group, label_rows
from fxpils.meshes.shapes import BoundaryMotion, Parameter, Source
from fxpils.meshes.subdomains import Subdomains

MEASURES = {1: "length", 2: "area", 3: "volume"}


class Domain:
    """A DOLFINx mesh, whole on every rank, whose groups are asked for by name or number.

    Given several groups, each method takes their union.
    """

    def __init__(
        self,
        mesh: Mesh,
        groups: Mapping[Group, np.ndarray],
        stray: Collection[Group] = (),
        source: Source | None = None,
    ) -> None:
        self.mesh = mesh
        self._groups = {g: groups[g] for g in sorted(groups, key=lambda g: (-g.dim, g))}
        self._stray = stray
        self._tdim = tdim = mesh.topology.dim
        for dims in ((tdim - 1, tdim), (tdim, tdim - 1), (tdim, tdim)):
            mesh.topology.create_connectivity(*dims)
        self._exterior = exterior_facet_indices(mesh.topology)
        self._subdomains: dict[str, Subdomains] = {}
        self._source = source
        self._parameters: dict[str, Parameter] = {}
        self._motions: dict[bytes, BoundaryMotion] = {}

    def cells(self, *groups: str | int) -> np.ndarray:
        """Indices of the groups' cells; of every cell if no group is given."""
        return self.entities(self._tdim, *groups)

    def facets(self, *groups: str | int) -> np.ndarray:
        """Indices of the groups' facets; of the whole boundary if no group is given."""
        return self.entities(self._tdim - 1, *groups) if groups else self._exterior.copy()

    def entities(self, dim: int, *groups: str | int) -> np.ndarray:
        """Indices of the groups' entities of any dimension, such as 0 for tagged points."""
        if groups:
            return np.unique(np.concatenate([self._groups[self._find(dim, g)] for g in groups]))
        self.mesh.topology.create_connectivity(dim, self._tdim)
        return np.arange(self.mesh.topology.index_map(dim).size_local, dtype=np.int32)

    def dx(self, *groups: str | int) -> ufl.Measure:
        """The measure over the groups' cells."""
        return self._measure("cell", groups)

    def ds(self, *groups: str | int) -> ufl.Measure:
        """The measure over those of the groups' facets that lie on the boundary."""
        return self._measure("exterior_facet", groups)

    def dS(self, *groups: str | int) -> ufl.Measure:
        """The measure over those of the groups' facets that lie between two cells."""
        return self._measure("interior_facet", groups)

    def parameter(self, name: str) -> Parameter:
        """A ``Constant`` with the value of a parameter of the ``.geo`` file that was meshed.

        As an input, it moves the mesh. Setting its value does not.
        """
        if self._source is None:
            raise InputError(
                "Only a mesh that was read from a .geo file has parameters. Read the script, or "
                "move this mesh with boundary_motion or with the problem's displacement=."
            )
        if name not in self._parameters:
            try:
                self._source.script.look_up([name])
            except InputError as error:
                raise InputError(f"Cannot vary {self._source.script.path.name}: {error}") from None
            self._parameters[name] = Parameter(self, self._source, name)
        return self._parameters[name]

    def boundary_motion(
        self, *groups: str | int, out_of: str | int | None = None
    ) -> BoundaryMotion:
        """A scalar ``Function``. As an input, it moves the groups' facets along their normals.

        Those point out of the mesh as read, so into a hole. The other boundaries and interfaces
        stay: the facets' ends slide along flat ones, and their motion fades towards curved ones.

        Args:
            groups: Groups of facets; by default the whole boundary.
            out_of: For an interface, the group of cells that its normal points out of.
        """
        if self.mesh.geometry.dim != self._tdim or self._tdim == 1:
            raise InputError(
                "Only the boundary of a plane or solid mesh can move along its normal. Use a "
                "parameter, or the problem's displacement=."
            )
        facets = self.facets(*groups)
        sides = self.sides(facets)
        is_inside = np.isin(sides, self.cells(*[] if out_of is None else [out_of]))
        if (is_inside.sum(axis=1) != 1).any():
            raise InputError(
                "Some of these facets lie between two cells, and have no outward normal. Name the "
                "group of cells on one side of them with out_of=."
                if out_of is None
                else f"Not all of these facets lie on the outline of {out_of!r}. Name the group of "
                "cells that is on just one side of each."
            )
        cells = sides[is_inside]
        if (key := facets.tobytes() + cells.tobytes()) not in self._motions:
            self._motions[key] = BoundaryMotion(self, facets, cells)
        return self._motions[key]

    def sides(self, facets: np.ndarray) -> np.ndarray:
        """The two cells of each facet. On the boundary, the second is -1."""
        links = self.mesh.topology.connectivity(self._tdim - 1, self._tdim)
        first, last = links.array[links.offsets[facets]], links.array[links.offsets[facets + 1] - 1]
        return np.column_stack([first, np.where(first == last, -1, last)])

    def labels(self, dim: int) -> np.ndarray:
        """A number for each entity, which is the same for those in the same groups."""
        everything = self.entities(dim)
        members = [np.isin(everything, e) for group, e in self._groups.items() if group.dim == dim]
        return label_rows(np.column_stack([np.zeros(len(everything)), *members]))

    def borders(self) -> np.ndarray:
        """The facets that lie on the boundary, between materials or in a group."""
        sides = self.sides(self.entities(self._tdim - 1))
        is_border = (sides[:, 1] < 0) | np.not_equal(*self.labels(self._tdim)[sides].T)
        grouped = [e for group, e in self._groups.items() if group.dim == self._tdim - 1]
        return np.unique(np.concatenate([np.flatnonzero(is_border), *grouped]))

    def marked_nodes(self) -> np.ndarray:
        """The geometry's nodes in groups of points, and in a solid those in groups of edges."""
        marks = [(g.dim, e) for g, e in self._groups.items() if g.dim < self._tdim - 1 and len(e)]
        nodes = [entity_nodes(self.mesh, dim, entities).ravel() for dim, entities in marks]
        return np.concatenate([np.empty(0, np.int32), *nodes])

    def summary(self) -> str:
        """The cells, the extent and a table of the groups, as plain text."""
        mesh, cells = self.mesh, self.cells()
        x = mesh.geometry.x[:, : mesh.geometry.dim]
        # At map coordinates the leading digits are the same all over the mesh.
        digits = 6 + int(np.log10(max(1, np.abs(x).max() / np.ptp(x, axis=0).max())))
        extent = " × ".join(f"[{a.min():.{digits}g}, {a.max():.{digits}g}]" for a in x.T)
        lines = [
            f"{len(cells):,} {mesh.topology.cell_name()} cells of order {geometry_degree(mesh)}, "
            f"{mesh.topology.index_map(0).size_local:,} vertices, {len(x):,} nodes",
            f"{self._size(self._tdim, cells)} within {extent}",
        ]
        if not self._groups:
            return "\n".join([*lines, "no groups"])
        rows = [("group", "holds", "measure"), *map(self._describe, self._groups)]
        first, second, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
        table = [f"{a:{first}}  {b:{second}}  {c}".rstrip() for a, b, c in rows]
        return "\n".join([*lines, "", *table])

    def __str__(self) -> str:
        return self.summary()

    def _kind(self, dim: int) -> str:
        kinds = {0: "point", 1: "edge", self._tdim - 1: "facet", self._tdim: "cell"}
        return kinds.get(dim, f"{dim}D entity")

    def _size(self, dim: int, entities: np.ndarray) -> str:
        total = entity_measures(self.mesh, dim, entities).sum()
        return f"{MEASURES[dim]} {total:.5g}" if dim else ""

    def _describe(self, group: Group) -> tuple[str, str, str]:
        entities, kind = self._groups[group], self._kind(group.dim)
        if group in self._stray:
            return str(group), f"{kind}s off the mesh", ""
        if not len(entities):
            return str(group), "nothing", ""
        if kind == "facet":
            outside = np.isin(entities, self._exterior)
            where = "boundary" if outside.all() else "boundary and interior"
            kind = f"{where if outside.any() else 'interior'} facet"
        holds = f"{len(entities):,} {kind}{'s' * (len(entities) > 1)}"
        return str(group), holds, self._size(group.dim, entities)

    def _find(self, dim: int, key: str | int) -> Group:
        if isinstance(key, bool) or not isinstance(key, str | int | np.integer):
            raise InputError(f"Give each group as a name or a number of its own, not {key!r}.")
        matches = [g for g in self._groups if g.dim == dim and key in (g.number, g.name or None)]
        if not matches:
            raise InputError(self._no_such_group(dim, key))
        if len(matches) > 1:
            raise InputError(
                f"{key!r} could mean {' or '.join(map(str, matches))}. Use the name or number "
                "that tells them apart."
            )
        (group,) = matches
        if group in self._stray:
            raise InputError(
                f"Group {group} does not lie on the mesh's cells. Embed it in the geometry "
                "(`In Surface`, `In Volume` or BooleanFragments) and mesh again."
            )
        if not len(self._groups[group]):
            raise InputError(f"Group {group} is empty. Check the entities that it was given.")
        return group

    def _no_such_group(self, dim: int, key: str | int) -> str:
        message = f"The mesh has no {self._kind(dim)} group {key!r}."
        if not self._groups:
            return (
                f"{message} It has no groups at all: define physical groups in gmsh, and save in "
                "format 4.1 or without Mesh.SaveAll."
            )
        names = {(g.name or str(g.number)).lower(): g for g in self._groups if g.dim == dim}
        for close in get_close_matches(str(key).lower(), names, n=1):
            message += f" Did you mean {names[close].name or names[close].number!r}?"
        listed = ", ".join(f"{self._kind(group.dim)}s {group}" for group in self._groups)
        return f"{message} Its groups are: {listed}."

    def _measure(self, integral_type: str, keys: tuple[str | int, ...]) -> ufl.Measure:
        dim = self._tdim if integral_type == "cell" else self._tdim - 1
        if integral_type not in self._subdomains:
            groups = {
                g: e for g, e in self._groups.items() if g.dim == dim and g not in self._stray
            }
            self._subdomains[integral_type] = Subdomains(self.mesh, integral_type, groups)
        return self._subdomains[integral_type].measure({self._find(dim, key) for key in keys})
