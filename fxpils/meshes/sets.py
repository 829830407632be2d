"""From tags and sets of elements, faces and nodes, as most formats keep them, to groups."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import basix
import numpy as np
from basix import CellType
from dolfinx.cpp.io import perm_vtk
from dolfinx.mesh import to_type

from fxpils.errors import InputError
from fxpils.meshes.raw import MAX_ID, Block, Group, RawMesh, label_rows, lagrange

# An element's degree by its shape and number of nodes. Those with 8 and 20 lack their centres.
DEGREES = {
    CellType.point: {1: 1},
    CellType.interval: {2: 1, 3: 2, 4: 3},
    CellType.triangle: {3: 1, 6: 2, 10: 3},
    CellType.quadrilateral: {4: 1, 8: 2, 9: 2, 16: 3},
    CellType.tetrahedron: {4: 1, 10: 2, 20: 3},
    CellType.hexahedron: {8: 1, 20: 2, 27: 2},
}
FACES = {2: CellType.interval, 3: CellType.triangle, 4: CellType.quadrilateral}  # by corners


@dataclass
class Sets:
    """What a file says of its groups. Elements count from zero, through all runs in turn."""

    tags: dict[str, np.ndarray] = field(default_factory=dict)  # a number for each element
    tag_names: dict[tuple[int, int], str] = field(default_factory=dict)  # by dimension and number
    elements: Mapping[str, Sequence[int] | np.ndarray] = field(default_factory=dict)
    faces: dict[str, list[list[int]]] = field(default_factory=dict)  # the corners of each
    nodes: Mapping[str, Sequence[int] | np.ndarray] = field(default_factory=dict)


def unusable(kind: str) -> InputError:
    return InputError(
        f"elements of type {kind} are not supported. Mesh with triangles, quadrilaterals, "
        "tetrahedra or hexahedra of order 1 or 2."
    )


def from_vtk_order(shape: CellType, nodes: np.ndarray) -> Block:
    count = nodes.shape[1]
    if count not in DEGREES[shape]:
        raise unusable(f"{shape.name} with {count} nodes")
    degree = DEGREES[shape][count]
    if count > 1:
        nodes = nodes[:, perm_vtk(to_type(shape.name), lagrange(shape, degree).dim)[:count]]
    return Block(shape, degree, nodes)


def grouped(points: np.ndarray, runs: Sequence[tuple[CellType, np.ndarray]], sets: Sets) -> RawMesh:
    """The mesh of runs of elements, whose nodes are in VTK's order, with a group for each set."""
    points = np.pad(points.astype(float), [(0, 0), (0, 3 - points.shape[1])])
    blocks, positions = _merged(runs)
    if not blocks:
        raise InputError("it has no elements. Export the mesh, not only its nodes or geometry.")
    tdim = max(block.dim for block in blocks)
    _check(blocks, points, tdim)
    for i, block in enumerate(blocks):
        if block.shape == CellType.hexahedron and block.nodes.shape[1] == 20:
            blocks[i], points = _with_27_nodes(block, points)

    by_tag = [
        part
        for block, rows in zip(blocks, positions, strict=True)
        for part in tagged(block, {name: values[rows] for name, values in sets.tags.items()})
    ]
    by_tag = with_tag_names(by_tag, sets.tag_names)
    groups = {group for block in by_tag for group in block.groups}
    by_name = list(_named(blocks, positions, sets, tdim))
    first = 1 + max([0, *(group.number for group in groups if group.number < MAX_ID // 2)])
    numbers = {name: first + i for i, name in enumerate(dict(by_name))}
    members = [replace(b, groups=(Group(b.dim, numbers[name], name),)) for name, b in by_name]
    groups.update(block.groups[0] for block in members)
    return RawMesh(points, blocks + by_tag + members, sorted(groups))


def tags_among(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays that give each element an integer, less gmsh's and VTK's bookkeeping.

    Beside those, floats are data, such as a modulus. Alone they may be tags, as the text files
    of FEniCS do not give a type.
    """
    integers, floats = {}, {}
    for name, values in arrays.items():
        if name.startswith(("gmsh:", "vtk")) and name != "gmsh:physical":
            continue
        if values.dtype.kind in "iu":
            integers[name] = values
        elif values.dtype.kind == "f":
            whole = values == values.clip(-MAX_ID, MAX_ID).round()
            if (whole | (values == 2.0**64)).all():
                floats[name] = values
    return integers or floats


def tagged(block: Block, tags: Mapping[str, np.ndarray]) -> Iterator[Block]:
    """The elements of each tag, in a group that is named after its array for now."""
    for name, values in tags.items():
        order = np.argsort(values, kind="stable")
        numbers, starts = np.unique(values[order], return_index=True)
        for number, rows in zip(numbers.tolist(), np.split(order, starts[1:]), strict=True):
            if number < 2**63:  # legacy FEniCS marks "none" with the largest size_t
                group = Group(block.dim, int(number), name)
                yield replace(block, nodes=block.nodes[rows], groups=(group,))


def with_tag_names(blocks: list[Block], names: Mapping[tuple[int, int], str]) -> list[Block]:
    """Tags go by number or a given name; where two arrays share one, by `array:number`."""
    groups = {group for block in blocks for group in block.groups}
    uses = Counter(group[:2] for group in groups)
    named = {
        g: g._replace(name=f"{g.name}:{g.number}" if uses[g[:2]] > 1 else names.get(g[:2], ""))
        for g in groups
    }
    return [replace(block, groups=tuple(named[g] for g in block.groups)) for block in blocks]


def _merged(runs: Sequence[tuple[CellType, np.ndarray]]) -> tuple[list[Block], list[np.ndarray]]:
    """One block for each kind of element, and where its rows stood among all elements."""
    kinds, start = defaultdict(list), 0
    for shape, nodes in runs:
        if len(nodes):
            kinds[shape, nodes.shape[1]].append((nodes, start + np.arange(len(nodes))))
        start += len(nodes)
    blocks, positions = [], []
    for (shape, _), parts in kinds.items():
        nodes, rows = map(np.concatenate, zip(*parts, strict=True))
        blocks.append(from_vtk_order(shape, nodes.astype(np.int64)))
        positions.append(rows)
    return blocks, positions


def _check(blocks: list[Block], points: np.ndarray, tdim: int) -> None:
    if any(block.nodes.min() < 0 or block.nodes.max() >= len(points) for block in blocks):
        raise InputError("its elements refer to nodes that it lacks. Export it again.")
    used = np.zeros(len(points), dtype=bool)
    for block in (block for block in blocks if block.dim == tdim):
        used[block.nodes] = True
        if (collapsed := (np.diff(np.sort(block.corners)) == 0).any(axis=1)).any():
            raise InputError(
                f"{collapsed.sum()} {block.shape.name} element(s) repeat a corner, the first at "
                f"{points[block.nodes[collapsed][0, 0]].tolist()}. Mesh without collapsed ones."
            )
        for edge in _closures(block, 1) if block.degree == 2 else []:
            start, end, middle = points[block.nodes[:, edge].T]
            offset = np.linalg.norm(2 * middle - start - end, axis=1)
            if (bent := offset > 1.01 * np.linalg.norm(end - start, axis=1)).any():
                raise InputError(
                    f"the node at {middle[bent][0].tolist()} is far from the edge that it should "
                    "halve, so the nodes are not in the format's order. Export the mesh in "
                    "another format, or with order 1."
                )
    if apart := sum((~used[block.corners]).any(axis=1).sum() for block in blocks if block.dim):
        warnings.warn(
            f"{apart} element(s) of a lower dimension, such as shells or beams, reach beyond the "
            "cells and are no part of the mesh.",
            stacklevel=2,
        )


def _closures(block: Block, dim: int) -> list[list[int]]:
    """The columns of the nodes on each of an element's edges or faces, corners first."""
    return lagrange(block.shape, block.degree).entity_closure_dofs[dim]


def _with_27_nodes(block: Block, points: np.ndarray) -> tuple[Block, np.ndarray]:
    """Twenty-node hexahedra as complete ones of the same shape, and the longer point list."""
    faces = block.nodes[:, np.array(_closures(block, 2))[:, :8]].reshape(-1, 8)
    labels = label_rows(np.sort(faces[:, :4]))
    faces = faces[np.unique(labels, return_index=True)[1]]
    on_faces = np.repeat([-1 / 4, 1 / 2], [4, 4]) @ points[faces]
    inside = np.repeat([-1 / 4, 1 / 4], [8, 12]) @ points[block.nodes]
    added = np.column_stack([labels.reshape(-1, 6), len(faces) + np.arange(len(inside))])
    nodes = np.hstack([block.nodes, len(points) + added])
    return replace(block, nodes=nodes), np.concatenate([points, on_faces, inside])


def _named(
    blocks: list[Block], positions: list[np.ndarray], sets: Sets, tdim: int
) -> Iterator[tuple[str, Block]]:
    """The members of every named set. Sets of one name and dimension yield to the most exact."""
    taken = set()
    for name, faces in sets.faces.items():
        for count in {len(face) for face in faces}:
            block = Block(FACES[count], 1, np.array([f for f in faces if len(f) == count]))
            if block.dim == tdim:
                raise InputError(f"the faces of {name!r} are no facets of the cells. Remove them.")
            taken.add((name, block.dim))
            yield name, block
    for name, members in sets.elements.items():
        for block, rows in zip(blocks, positions, strict=True):
            if (chosen := np.isin(rows, members)).any():
                taken.add((name, block.dim))
                yield name, replace(block, nodes=block.nodes[chosen])
    cells = [block for block in blocks if block.dim == tdim]
    for name, block in _spanned(cells, sets.nodes):
        if (name, block.dim) not in taken:
            yield name, block


def _spanned(
    cells: list[Block], node_sets: Mapping[str, Sequence[int] | np.ndarray]
) -> Iterator[tuple[str, Block]]:
    """Each node set's vertices, and the facets or else edges with all their nodes in it.

    A cell near a curved wall may have an inner facet with all corners on the wall. So interior
    facets count only in a set that has none on the boundary.
    """
    tdim = cells[0].dim

    @cache
    def entities(dim: int) -> tuple[CellType, np.ndarray, np.ndarray]:
        """Their shape, their nodes, and whether each lies in one cell only."""
        shape = basix.cell.subentity_types(cells[0].shape)[dim][0]
        width = min(len(_closures(b, dim)[0]) for b in cells)
        parts = [b.nodes[:, columns[:width]] for b in cells for columns in _closures(b, dim)]
        nodes = np.concatenate(parts)
        labels = label_rows(np.sort(Block(shape, 1, nodes).corners))
        _, first, uses = np.unique(labels, return_index=True, return_counts=True)
        # A face's centre may be one that was added here, and so in no set.
        return shape, nodes[first, :8], uses == 1

    if len({block.shape for block in cells}) > 1 and tdim == 3:
        return  # refused later, as a mixed mesh
    for name, members in node_sets.items():
        for dim in range(tdim - 1, 0, -1):
            shape, nodes, outer = entities(dim)
            covered = np.isin(nodes, members).all(axis=1)
            if dim == tdim - 1 and (covered & outer).any():
                covered &= outer
            if covered.any():
                yield name, Block(shape, 1, nodes[covered])
                break
        shape, vertices, _ = entities(0)
        if (covered := np.isin(vertices[:, 0], members)).any():
            yield name, Block(shape, 1, vertices[covered])
