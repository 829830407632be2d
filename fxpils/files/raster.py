"""A curve, a 2D mesh or the surface of a 3D one as pixels, traced once for all its pictures."""

import numpy as np
import scipy.sparse as sp
from scipy import ndimage

from fxpils.core.cells import Nodes
from fxpils.files import subdivision

_TRIANGLE = np.array([[0, 0], [1, 0], [0, 1]])
_MOST_TRIANGLES, _SEGMENTS = 100_000, 2000
_STROKE = 0.011
"""Half the width of a curve, as a fraction of the picture's."""
_ASPECTS = 0.2, 2.0
"""The range of height over width; a thinner domain is stretched."""

# Rows: right, up and towards the viewer, for a view from above the corner (+x, -y).
_CAMERA = np.array([[0.866, 0.5, 0.0], [-0.211, 0.366, 0.906], [0.453, -0.785, 0.423]])
_LIGHT = np.array([-0.3, 0.6, 0.742])

_Patches = list[tuple[np.ndarray, np.ndarray]]


class Raster:
    """Which point of the mesh each pixel shows, with about ``size`` pixels on the longer side.

    With ``whole``, the picture is framed for that mesh, of which ``mesh`` is a submesh.

    Attributes:
        shape: Rows, from the bottom, and columns.
        stretch: How much the vertical is magnified against the horizontal.
        light: Each pixel's brightness, which shades a 3D surface and draws the edges.
    """

    def __init__(self, mesh: Nodes, size: int, whole: Nodes | None = None) -> None:
        origin = (whole or mesh).points.min(0)
        self._patches, simplices = _surface(mesh)
        view = frame = _view(self._at_vertices(mesh, mesh.points - origin))
        if whole:
            frame = _view(_on_patches(_surface(whole)[0], whole, whole.points - origin))
        extent = np.ptp(frame[:, :2], axis=0)
        aspect = np.clip(extent[1] / extent[0], *_ASPECTS)
        self.stretch = float(aspect * extent[0] / extent[1])
        columns, rows = np.rint(size * np.array([1, aspect]) / max(1, aspect)).astype(int)
        # A blank border closes the outline, and holds a curve along the boundary.
        border = 3 + int(_STROKE * size) if whole else 1
        self.shape = rows + 2 * border, columns + 2 * border
        screen = (view[:, :2] - frame[:, :2].min(0)) / extent * [columns, rows] + (border - 0.5)

        triangles, outlines = simplices, screen[simplices]
        if mesh.tdim == 1:
            triangles, outlines = _ribbon(simplices, outlines, _STROKE * size)
        triangle, row, column, weights = _scan(outlines.clip(0, np.flip(self.shape) - 1))
        pixel = row * self.shape[1] + column
        depth = (weights * view[triangles[triangle], 2]).sum(1)
        nearest_first = np.argsort(-depth, kind="stable")
        self._pixels, first = np.unique(pixel[nearest_first], return_index=True)
        seen = nearest_first[first]
        corners = triangles[triangle[seen]]
        self._to_pixels = sp.csr_array(
            (weights[seen].ravel(), corners.ravel(), 3 * np.arange(len(seen) + 1)),
            (len(seen), len(view)),
        )

        light = np.ones(len(seen))
        if mesh.points.shape[1] == 3 and mesh.tdim > 1:
            a, b, c = view[corners.T]
            normal = np.cross(b - a, c - a)
            light = 0.6 + 0.4 * abs(normal @ _LIGHT) / np.linalg.norm(normal, axis=1)
        self.light = self._image(light)
        creases = ndimage.morphological_gradient(np.nan_to_num(self.light), size=3) > 0.08
        self.light[creases] *= 0.5

    def image(self, nodes: Nodes, values: np.ndarray) -> np.ndarray:
        """``(nodes, components)`` values as ``(rows, columns, components)``; NaN off the mesh."""
        return self._image(self._to_pixels @ self._at_vertices(nodes, values))

    def _image(self, values: np.ndarray) -> np.ndarray:
        image = np.full((self.shape[0] * self.shape[1], *values.shape[1:]), np.nan, values.dtype)
        image[self._pixels] = values
        return image.reshape(*self.shape, *values.shape[1:])

    def _at_vertices(self, nodes: Nodes, values: np.ndarray) -> np.ndarray:
        return _on_patches(self._patches, nodes, values)


def _on_patches(patches: _Patches, nodes: Nodes, values: np.ndarray) -> np.ndarray:
    pieces = [subdivision.evaluate(nodes, values, *patch) for patch in patches]
    return np.concatenate([piece.reshape(-1, values.shape[1]) for piece in pieces])


def _view(points: np.ndarray) -> np.ndarray:
    return points @ _CAMERA.T if points.shape[1] == 3 else np.pad(points, [(0, 0), (0, 1)])


def _faces(mesh: Nodes) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each face of the reference cell, as its vertices, and the cells where it is exposed."""
    vertices = mesh.linear.reference
    if vertices.shape[1] == 2:
        return [(vertices, np.arange(len(mesh.cells)))]
    pairs = zip(mesh.on_facets(vertices), mesh.exposed(), strict=True)
    return [(vertices[members], np.flatnonzero(cells)) for members, cells in pairs]


def _surface(mesh: Nodes) -> tuple[_Patches, np.ndarray]:
    """Patches of (reference points, cells), and the triangles or segments between their points."""
    if mesh.tdim == 1:
        cells, points = np.arange(len(mesh.cells)), max(2, _SEGMENTS // len(mesh.cells))
        starts = np.arange(len(cells) * points).reshape(-1, points)[:, :-1].reshape(-1, 1)
        return [(np.linspace(0, 1, points)[:, None], cells)], starts + np.arange(2)
    faces = _faces(mesh)
    count = sum(len(exposed) for _, exposed in faces)
    divisions = int(np.clip(np.sqrt(_MOST_TRIANGLES / count), 1, 32))
    origins, axes = subdivision.subdivide(2, True, divisions)
    corners = origins[:, None] + _TRIANGLE @ axes
    if not mesh.is_simplex:
        corners = np.concatenate([corners, divisions - corners])
    lattice, local = np.unique(corners.reshape(-1, 2), axis=0, return_inverse=True)
    patches = [(v[0] + lattice / divisions @ (v[1:3] - v[0]), exposed) for v, exposed in faces]
    return patches, (len(lattice) * np.arange(count)[:, None] + local.ravel()).reshape(-1, 3)


def _ribbon(segments: np.ndarray, ends: np.ndarray, width: float) -> tuple[np.ndarray, np.ndarray]:
    """Two triangles about each segment: the points whose values they take, and their corners."""
    along = np.exp(1j * np.angle((ends[:, 1] - ends[:, 0]) @ [1, 1j]))
    end, side = np.array([[0, 1, 1], [0, 1, 0]]), np.array([[-1, -1, 1], [-1, 1, 1]])
    shifts = along[:, None, None] * (end - 0.5 + 1j * width * side)  # Overlaps close the bends.
    corners = ends[:, end] + np.stack([shifts.real, shifts.imag], axis=-1)
    return segments[:, end].reshape(-1, 3), corners.reshape(-1, 3, 2)


def _scan(corners: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The pixels in ``(triangles, 3, 2)``: their triangle, row, column and barycentric weights."""
    x, y = corners.T
    area = (x[1] - x[0]) * (y[2] - y[0]) - (x[2] - x[0]) * (y[1] - y[0])
    triangle, row = _integers_between(y.min(0), np.where(abs(area) > 1e-9, y.max(0), -1))
    x, y, area = x[:, triangle], y[:, triangle] - row, area[triangle]
    # Along a row each weight is start + slope * column, and none is negative inside.
    after, before = [1, 2, 0], [2, 0, 1]
    start = (x[after] * y[before] - x[before] * y[after]) / area
    slope = (y[after] - y[before]) / area
    crossing = -(start + 1e-7) / np.where(slope == 0, 1, slope)  # The slack leaves no seams.
    span, column = _integers_between(
        np.where(slope > 0, crossing, x.min(0)).max(0),
        np.where(slope < 0, crossing, x.max(0)).min(0),
    )
    return triangle[span], row[span], column, (start[:, span] + slope[:, span] * column).T


def _integers_between(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For every integer in every interval, the interval's index and the integer."""
    first = np.ceil(low).astype(int)
    counts = np.maximum(np.floor(high).astype(int) - first + 1, 0)
    interval = np.arange(len(low)).repeat(counts)
    return interval, np.arange(len(interval)) + (first + counts - counts.cumsum())[interval]
