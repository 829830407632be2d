"""Reference cells: their subdivision, and Lagrange fields evaluated at points within them."""

import itertools
import math
import re

import numpy as np

from fxpils.discrete.fields import Layout, Nodes, Part


def named_parts(name: str, layout: Layout) -> list[tuple[str, Part]]:
    """A layout's parts under ``name``, so that one layout can serve several fields."""
    if len(layout.parts) == 1:
        return [(name, layout.parts[0])]
    return [(name + re.findall(r"(?:\[\d+\])*$", part.name)[0], part) for part in layout.parts]


def entries(part: Part) -> np.ndarray:
    """Which of a part's components each entry of its values is, in the shape of those values."""
    shape = part.shape
    if shape is None:  # Files of version 1 do not say.
        gdim = part.nodes.points.shape[1] if part.nodes else 2
        squares = {9: (3, 3), gdim**2: (gdim, gdim)}
        shape = squares.get(part.components, (part.components,))
    if math.prod(shape) == part.components:
        return np.arange(part.components).reshape(shape)
    # Of a symmetric tensor, Basix stores the lower triangle row by row.
    columns, rows = np.sort(np.indices(shape), axis=0)
    return rows * (rows + 1) // 2 + columns


def evaluate(
    nodes: Nodes, values: np.ndarray, points: np.ndarray, cells: np.ndarray | slice = slice(None)
) -> np.ndarray:
    """``(nodes, components)`` values at reference points, as ``(cells, points, components)``."""
    return np.tensordot(values[nodes.cells[cells]], nodes.basis(points), (1, 1)).swapaxes(1, 2)


def subdivide(dimension: int, simplex: bool, divisions: int) -> tuple[np.ndarray, np.ndarray]:
    """Small copies of a reference cell that fill it: the point x of one is ``origin + x @ axes``.

    Returns:
        The origins, ``(copies, dimension)``, and axes, ``(copies, dimension, dimension)``, as
        integers in units of ``1 / divisions``. No copy is mirrored.
    """
    identity = np.eye(dimension, dtype=int)
    origins = np.indices((divisions,) * dimension).reshape(dimension, -1).T
    if not simplex:
        return origins, np.broadcast_to(identity, (len(origins), dimension, dimension))
    # Each order of the axes cuts a simplex from a cube. Those in x ≥ y ≥ z fill one large simplex,
    # which differences of coordinates shear into the reference cell.
    paths = np.array(
        [identity[list(p)].cumsum(0) for p in itertools.permutations(range(dimension))]
    )
    shear = identity - np.eye(dimension, k=-1, dtype=int)
    axes = np.tile(paths @ shear, (len(origins), 1, 1))
    origins = (origins @ shear).repeat(len(paths), axis=0)
    inside = (origins >= 0).all(1) & (origins[:, None] + axes >= 0).all((1, 2))
    origins, axes = origins[inside], axes[inside]
    mirrored = np.linalg.det(axes) < 0
    axes[mirrored, :2] = axes[mirrored, 1::-1]
    return origins, axes


def vertices(mesh: Nodes) -> np.ndarray:
    """The vertices of the reference cell, which come first among a geometry's nodes."""
    dimension = mesh.tdim
    return mesh.reference[: dimension + 1 if mesh.is_simplex else 2**dimension]


def fingerprints(mesh: Nodes, weights: np.ndarray) -> np.ndarray:
    """For integer combinations of each cell's vertices, a number that cells sharing one agree on.

    Unlike coordinates, these need no tolerance and keep the two sides of a crack apart.
    """
    labels = np.random.default_rng(0).integers(2**64, size=len(mesh.points), dtype=np.uint64)
    return labels[mesh.cells[:, : weights.shape[1]]] @ weights.T.astype(np.uint64)
