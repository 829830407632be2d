"""A mesh as plain arrays: what each file format is read into, before DOLFINx sees it."""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import basix
import numpy as np
from basix import CellType

from fxpils.errors import InputError
from fxpils.meshes.script import Script

MAX_ID = np.iinfo(np.int32).max  # of a subdomain in DOLFINx


class Group(NamedTuple):
    """A physical group. Groups of different dimensions may share a number or a name."""

    dim: int
    number: int
    name: str = ""

    def __str__(self) -> str:
        return f"{self.name!r} ({self.number})" if self.name else str(self.number)


@dataclass(frozen=True)
class Block:
    """Elements of one kind that lie in the same groups: a row of nodes each, in Basix's order."""

    shape: CellType
    degree: int
    nodes: np.ndarray
    groups: tuple[Group, ...] = ()

    @property
    def dim(self) -> int:
        return dimension(self.shape)

    @property
    def corners(self) -> np.ndarray:
        return self.nodes[:, : len(basix.topology(self.shape)[0])]


@dataclass(frozen=True)
class RawMesh:
    points: np.ndarray
    blocks: list[Block]
    groups: list[Group]
    model_dim: int = 0  # of the geometry that was meshed, where the source records it
    entities: np.ndarray | None = None  # of a script: the dimension and tag of each point's own
    script: Script | None = None


def dimension(shape: CellType) -> int:
    return len(basix.topology(shape)) - 1


@cache
def lagrange(shape: CellType, degree: int) -> basix.finite_element.FiniteElement:
    """The element that maps a reference cell to a cell of the mesh."""
    variant = basix.LagrangeVariant.equispaced
    return basix.create_element(basix.ElementFamily.P, shape, degree, variant)


def unsupported(kind: str) -> InputError:
    return InputError(
        f"cells of type {kind} are not supported. Mesh with triangles, quadrilaterals, "
        "tetrahedra or hexahedra, and with Mesh.SecondOrderIncomplete = 0 if they are curved."
    )


def label_rows(rows: np.ndarray) -> np.ndarray:
    """Numbers from zero up that are equal exactly where the rows are."""
    order = np.lexsort(rows.T)
    labels = np.zeros(len(rows), dtype=np.int64)
    labels[order[1:]] = np.cumsum((rows[order[1:]] != rows[order[:-1]]).any(axis=1))
    return labels


def find_rows(rows: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Each row's position in the table, or -1."""
    labels = label_rows(np.concatenate([table, rows]))
    position = np.full(len(labels), -1)
    position[labels[: len(table)]] = np.arange(len(table))
    return position[labels[len(table) :]]


def find_nodes(wanted: np.ndarray, reference: np.ndarray, degree: int) -> np.ndarray:
    """Which of a reference cell's evenly spaced nodes lies at each wanted point, or -1."""
    return find_rows(np.rint(wanted * degree), np.rint(reference * degree))


def with_centres(block: Block, points: np.ndarray) -> tuple[Block, np.ndarray]:
    """Eight-node quadrilaterals as nine-node ones of the same shape, and the longer point list."""
    nodes = block.nodes[:, :8]
    centres = points[nodes[:, 4:]].sum(axis=1) / 2 - points[nodes[:, :4]].sum(axis=1) / 4
    nodes = np.column_stack([nodes, len(points) + np.arange(len(nodes))])
    return replace(block, nodes=nodes), np.concatenate([points, centres])


def as_triangles(block: Block) -> Block:
    """Each quadrilateral as two triangles on the same nodes; other blocks as they are."""
    if block.shape != CellType.quadrilateral:
        return block
    square = lagrange(block.shape, block.degree).points
    lower = lagrange(CellType.triangle, block.degree).points
    halves = [block.nodes[:, find_nodes(half, square, block.degree)] for half in (lower, 1 - lower)]
    return replace(block, shape=CellType.triangle, nodes=np.concatenate(halves))
