"""From a raw mesh to a DOLFINx mesh and its groups, refusing what would be misread."""

import warnings
from collections import defaultdict

import numpy as np
from basix import CellType
from dolfinx.mesh import Mesh, create_mesh, entities_to_geometry
from mpi4py import MPI

from fxpils.errors import InputError
from fxpils.meshes.domain import Domain
from fxpils.meshes.geometry import entity_measures
from fxpils.meshes.raw import (
    Block,
    Group,
    RawMesh,
    as_triangles,
    find_rows,
    label_rows,
    lagrange,
    with_centres,
)
from fxpils.meshes.shapes import Source

# Lengths are rounding errors below these fractions of a width, and of the distance from the origin.
OF_WIDTH, OF_POSITION = 1e-10, 1e-14


def build_domain(raw: RawMesh, surface: bool, curve: bool) -> Domain:
    tdim = max((block.dim for block in raw.blocks), default=0)
    if tdim == 0:
        raise InputError(
            "there are no cells. Generate the mesh first, and put its surfaces or volumes "
            "in a physical group."
        )
    blocks, points = _of_one_kind(raw, tdim)
    cell_blocks = [block for block in blocks if block.dim == tdim]
    corners = np.sort(np.concatenate([block.corners for block in cell_blocks]))
    _, distinct = np.unique(label_rows(corners), return_index=True)
    cells = np.concatenate([block.nodes for block in cell_blocks])[np.sort(distinct)]
    used, compact_cells = np.unique(cells, return_inverse=True)
    points = points[used]
    if not np.isfinite(points).all():
        raise InputError("some nodes have coordinates that are not finite. Mesh it again.")

    gdim = _geometric_dimension(points, tdim, raw.model_dim, surface, curve)
    element = lagrange(cell_blocks[0].shape, cell_blocks[0].degree)
    links = 2 if gdim == tdim else None  # shells and networks may branch
    mesh = create_mesh(MPI.COMM_SELF, compact_cells, element, points[:, :gdim], None, links)
    _check_cells(mesh, points)
    raw_node = used[mesh.geometry.input_global_indices]
    groups, stray = _locate_groups(mesh, blocks, raw_node)
    empty = np.empty(0, dtype=np.int32)
    source = None
    if raw.script and raw.entities is not None:
        # The centres that eight-node quadrilaterals were given lie on no entity.
        entities = np.vstack([raw.entities, (3, 0)])[raw_node.clip(max=len(raw.entities))]
        source = Source(raw.script, points[mesh.geometry.input_global_indices], entities)
    return Domain(mesh, {group: groups.get(group, empty) for group in raw.groups}, stray, source)


def _notify(message: str) -> None:
    warnings.warn(message, stacklevel=5)  # at the call of read_mesh


def _rounding_error(points: np.ndarray) -> np.ndarray:
    """The length that coordinates cannot resolve, for each set of `(..., points, 3)`."""
    width = np.ptp(points, axis=-2).max(axis=-1)
    return OF_WIDTH * width + OF_POSITION * np.abs(points).max(axis=(-2, -1))


def _of_one_kind(raw: RawMesh, tdim: int) -> tuple[list[Block], np.ndarray]:
    """The blocks and points once all cells have one shape and degree, as DOLFINx's forms need."""
    blocks, points = list(raw.blocks), raw.points
    for i, block in enumerate(blocks):
        if block.dim == tdim == 2 and block.nodes.shape[1] == 8:
            blocks[i], points = with_centres(block, points)
    if tdim == 2 and {CellType.triangle, CellType.quadrilateral} <= {b.shape for b in blocks}:
        _notify("The mesh mixes cell types, so its quadrilaterals were split into triangles.")
        blocks = [as_triangles(block) for block in blocks]
    kinds = {f"{b.shape.name} of order {b.degree}" for b in blocks if b.dim == tdim}
    if len(kinds) > 1:
        raise InputError(f"the cells are mixed: {', '.join(sorted(kinds))}. Mesh with one kind.")
    return blocks, points


def _geometric_dimension(
    points: np.ndarray, tdim: int, model_dim: int, surface: bool, curve: bool
) -> int:
    """How many coordinates to keep: a last one that never changes is dropped."""
    extent = np.ptp(points, axis=0)
    gdim = int(np.flatnonzero(extent > _rounding_error(points)).max(initial=0)) + 1
    if tdim == 1 and not curve:
        raise InputError(
            "there are only lines. gmsh saves only the boundary when no surface is in a group: "
            "add a Physical Surface and mesh in 2D. For a one-dimensional mesh, pass curve=True."
        )
    if tdim == 2 and surface:
        return 3
    if tdim == 2 and max(gdim, model_dim) == 3:
        raise InputError(
            "the cells form a surface in space. For a solid, add a Physical Volume and mesh in "
            "3D; for a plane problem, draw it in the xy plane; for a surface, pass surface=True."
        )
    return max(gdim, tdim)


def _check_cells(mesh: Mesh, points: np.ndarray) -> None:
    tdim = mesh.topology.dim
    cells = np.arange(mesh.topology.index_map(tdim).size_local, dtype=np.int32)
    corners = mesh.geometry.x[entities_to_geometry(mesh, tdim, cells)[:, : tdim + 1]]
    width = np.ptp(corners, axis=1).max(axis=1)
    flat = entity_measures(mesh, tdim, cells) <= _rounding_error(corners) * width ** (tdim - 1)
    if flat.any():
        raise InputError(
            f"{flat.sum()} cell(s) are flattened to nothing, the first at "
            f"{corners[flat][0, 0].tolist()}. Mend the geometry there and mesh it again."
        )
    on_grid = np.rint(points / _rounding_error(points))
    if repeated := len(points) - 1 - label_rows(on_grid).max():
        _notify(
            f"{repeated} node(s) lie on top of others, so the mesh is cut there. Unless that is "
            "meant, join its parts with BooleanFragments or Coherence."
        )


def _locate_groups(
    mesh: Mesh, blocks: list[Block], raw_node: np.ndarray
) -> tuple[dict[Group, np.ndarray], set[Group]]:
    """Each group's entities, matched by their corners, and the groups that leave the mesh."""
    topology, tdim = mesh.topology, mesh.topology.dim
    parts: dict[Group, list[np.ndarray]] = defaultdict(list)
    for dim in {block.dim for block in blocks if block.groups}:
        topology.create_entities(dim)
        topology.create_connectivity(dim, tdim)
        topology.create_connectivity(tdim, dim)
        entities = np.arange(topology.index_map(dim).size_local, dtype=np.int32)
        count = len(topology.connectivity(dim, 0).links(0)) if dim else 1
        table = np.sort(raw_node[entities_to_geometry(mesh, dim, entities)[:, :count]])
        grouped = [block for block in blocks if block.dim == dim and block.groups]
        # An element of another shape than the mesh's entities matches none of them.
        rows = [
            b.corners if b.corners.shape[1] == count else np.full((1, count), -1) for b in grouped
        ]
        found = find_rows(np.sort(np.concatenate(rows)), table)
        ends = np.cumsum([len(part) for part in rows])
        for block, part in zip(grouped, np.split(found, ends[:-1]), strict=True):
            for group in block.groups:
                parts[group].append(part)

    located = {group: np.unique(np.concatenate(part)) for group, part in parts.items()}
    stray = {group for group, found in located.items() if found[0] < 0}
    if cut := [str(g) for g in sorted(stray) if g.dim == tdim - 1 and located[g][-1] >= 0]:
        raise InputError(
            f"boundary groups reach beyond the cells: {', '.join(cut)}. A "
            f"{['curve', 'surface', 'volume'][tdim - 1]} is probably in no physical group, so "
            "gmsh left it out: add it to one."
        )
    return {group: found[found >= 0].astype(np.int32) for group, found in located.items()}, stray
