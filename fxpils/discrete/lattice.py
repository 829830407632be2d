"""A regular grid around a mesh, and smooth interpolation from it to the mesh's nodes."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp


@dataclass(eq=False)
class Lattice:
    """``shape`` equally spaced points on each axis, from ``origin``, flattened in C order."""

    origin: np.ndarray
    spacing: np.ndarray
    shape: tuple[int, ...]

    def points(self) -> np.ndarray:
        """Coordinates, ``(points, dimension)``."""
        return self.origin + self.spacing * np.indices(self.shape).reshape(len(self.shape), -1).T

    def spline(self, points: np.ndarray) -> sp.csr_array:
        """The ``(points, lattice points)`` matrix of quadratic B-splines centred on the lattice.

        Rows sum to one. Each spline reaches 1.5 spacings, so ``points`` should keep half a
        spacing inside the outermost lattice points; beyond, the edge values are repeated.
        """
        count = len(points)
        columns, weights = np.zeros((count, 1), np.int64), np.ones((count, 1))
        for position, size in zip(
            ((points - self.origin) / self.spacing).T, self.shape, strict=True
        ):
            nearest = np.rint(position)
            t = position - nearest
            weight = np.stack([(0.5 - t) ** 2 / 2, 0.75 - t**2, (0.5 + t) ** 2 / 2], axis=1)
            index = np.clip(nearest[:, None].astype(np.int64) + np.arange(-1, 2), 0, size - 1)
            columns = (columns[:, :, None] * size + index[:, None]).reshape(count, -1)
            weights = (weights[:, :, None] * weight[:, None]).reshape(count, -1)
        starts = np.arange(count + 1) * columns.shape[1]
        shape = (count, int(np.prod(self.shape)))
        return sp.csr_array((weights.ravel(), columns.ravel(), starts), shape)
