"""The tensor grid that a set of nodes may form."""

from dataclasses import dataclass

import numpy as np

from fxpils.discrete.fields import Part, nodes_of
from fxpils.errors import InputError


@dataclass(eq=False)
class Grid:
    """Nodes at every combination of some coordinates.

    Attributes:
        ticks: The coordinates along each axis, ascending.
        nodes: The number of the node at each point, in the grid's shape.
    """

    ticks: list[np.ndarray]
    nodes: np.ndarray


def grid_of(part: Part, user: str, remedy: str) -> Grid:
    """The grid of a part's nodes, or an error that tells who needs one and what to do."""
    ticks, places = [], []
    for x in nodes_of(part).points.T:
        distinct = np.unique(x)
        gaps = np.diff(distinct) > 1e-9 * np.ptp(x) + 1e-14 * np.abs(x).max()
        ticks.append(distinct[np.append(True, gaps)])
        places.append(np.digitize(x, ticks[-1]) - 1)
    shape, order = [len(axis) for axis in ticks], np.lexsort(places[::-1])
    repeated = not np.diff(np.array(places)[:, order]).any(axis=0).all()
    if np.prod(shape, dtype=float) != len(order) or repeated or min(shape) < 2:
        raise InputError(
            f"{user} needs a grid along the coordinate axes with one node at each point, but the "
            f"{len(order):,} nodes of '{part.name}' have {' × '.join(map(str, shape))} distinct "
            f"coordinates. {remedy}"
        )
    return Grid(ticks, order.reshape(shape))
