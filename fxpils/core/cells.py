"""Nodes on a mesh's cells, and the map from the reference cell: its integrals and its inverse."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp
from numpy.polynomial import legendre
from scipy.special import roots_sh_jacobi

from fxpils.core.neighbours import KDTree

POINTS_AT_ONCE = 500_000
CANDIDATE_CELLS = 12


@dataclass(eq=False)
class Nodes:
    """The nodes of a scalar space, continuous or not, or of a mesh's geometry.

    Attributes:
        points: Coordinates, ``(nodes, gdim)``.
        cells: The nodes of each cell in Basix's order, ``(cells, nodes per cell)``.
        reference: Where those nodes lie in the reference cell, ``(nodes per cell, tdim)``.
        cell_type: ``interval``, ``triangle``, ``quadrilateral``, ``tetrahedron`` or ``hexahedron``.
        degree: The element's degree. At degree zero, a point takes the value of the nearest node.
        submesh: The geometry that ``cells`` belong to, if it is not the problem's own mesh.
        periodic: For a geometry, the axes along which the problem repeats.
    """

    points: np.ndarray
    cells: np.ndarray
    reference: np.ndarray
    cell_type: str
    degree: int
    submesh: Nodes | None = None
    periodic: tuple[int, ...] = ()

    @property
    def tdim(self) -> int:
        return self.reference.shape[1]

    @property
    def is_simplex(self) -> bool:
        return self.cell_type in ("interval", "triangle", "tetrahedron")

    @property
    def linear(self) -> Nodes:
        """A geometry's vertices, which come first among the nodes of a cell."""
        count = self.tdim + 1 if self.is_simplex else 2**self.tdim
        return replace(
            self, cells=self.cells[:, :count], reference=self.reference[:count], degree=1
        )

    def fingerprints(self, weights: np.ndarray) -> np.ndarray:
        """For integer combinations of each cell's nodes, a number that cells sharing one agree on.

        Unlike coordinates, these need no tolerance and keep the two sides of a crack apart.
        """
        labels = np.random.default_rng(0).integers(2**64, size=len(self.points), dtype=np.uint64)
        return labels[self.cells[:, : weights.shape[1]]] @ weights.T.astype(np.uint64)

    def exposed(self) -> np.ndarray:
        """Which facets of a geometry's cells have no neighbour, ``(facets, cells)``."""
        keys = self.fingerprints(self.on_facets(self.linear.reference))
        _, number, count = np.unique(keys.ravel(), return_inverse=True, return_counts=True)
        return (count[number] == 1).reshape(keys.shape).T

    def basis(self, reference: np.ndarray) -> np.ndarray:
        """The element's basis functions at points of the reference cell, ``(points, nodes)``."""
        if self.degree:
            return self._derivative(reference, None)
        distances = np.square(reference[:, None] - self.reference).sum(axis=2)
        return np.eye(len(self.reference))[distances.argmin(axis=1)]

    def slopes(self, reference: np.ndarray) -> np.ndarray:
        """Their derivatives along each of that cell's axes, ``(tdim, points, nodes)``."""
        return np.stack([self._derivative(reference, axis) for axis in range(self.tdim)])

    def _derivative(self, reference: np.ndarray, axis: int | None) -> np.ndarray:
        powers = np.indices((self.degree + 1,) * self.tdim).reshape(self.tdim, -1).T
        if self.is_simplex:
            powers = powers[powers.sum(axis=1) <= self.degree]

        def polynomials(points: np.ndarray, axis: int | None) -> np.ndarray:
            values = legendre.legvander(2 * points - 1, self.degree)
            if axis is not None:
                derivative = legendre.legder(np.eye(self.degree + 1), scl=2)
                values[:, axis] = values[:, axis, : len(derivative)] @ derivative
            return values[:, np.arange(self.tdim), powers].prod(axis=2)

        return np.linalg.solve(
            polynomials(self.reference, None).T, polynomials(reference, axis).T
        ).T

    def on_facets(self, reference: np.ndarray) -> np.ndarray:
        """Which of some points lie on each facet of the reference cell, ``(facets, points)``."""
        others = 1 - (reference.sum(axis=1, keepdims=True) if self.is_simplex else reference)
        return np.isclose(np.hstack([reference, others]), 0).T

    def owners(self) -> tuple[np.ndarray, np.ndarray]:
        """The first cell of each node, and its number in there."""
        return np.divmod(np.unique(self.cells, return_index=True)[1], self.cells.shape[1])

    def matrix(self, cells: np.ndarray, weights: np.ndarray) -> sp.csr_array:
        """The one whose rows hold ``(rows, nodes per cell)`` weights on the nodes of ``cells``."""
        starts = np.arange(len(cells) + 1) * weights.shape[1]
        entries = weights.ravel(), self.cells[cells].ravel(), starts
        return sp.csr_array(entries, (len(cells), len(self.points)))


def same_geometry(a: Nodes, b: Nodes) -> bool:
    """Points do not tell: a submesh, such as that of all facets, may have every one of them."""
    return a is b or (np.array_equal(a.cells, b.cells) and np.array_equal(a.points, b.points))


def interpolation(mesh: Nodes, nodes: Nodes, target: Nodes) -> sp.csr_array:
    """The matrix from values at ``nodes`` to those at other nodes, of the mesh or a submesh."""
    if not same_geometry(nodes.submesh or mesh, target.submesh or mesh):
        return transfer(mesh, nodes, target)
    cells, local = target.owners()
    matrix = nodes.matrix(cells, nodes.basis(target.reference).round(12)[local])
    matrix.eliminate_zeros()
    return matrix


def gauss_rule(mesh: Nodes, order: int) -> tuple[np.ndarray, np.ndarray]:
    """A product rule on the reference cell, collapsed onto it if that is a simplex."""
    points, weights = np.zeros((1, 0)), np.ones(1)
    for axis in range(mesh.tdim):
        x, w = roots_sh_jacobi(order, 1 + axis * mesh.is_simplex, 1)
        shrunk = points * (1 - x[:, None, None] * mesh.is_simplex)
        new = np.broadcast_to(x[:, None, None], (order, len(points), 1))
        points = np.concatenate([shrunk, new], axis=2).reshape(-1, axis + 1)
        weights = np.outer(w, weights).ravel()
    return points, weights


def metrics(
    mesh: Nodes, cells: np.ndarray, reference: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some of the cells at a time, with the metric tensor at each of the ``reference`` points."""
    slopes = mesh.slopes(reference)
    for some in np.array_split(cells, 1 + len(cells) * len(reference) // POINTS_AT_ONCE):
        corners = mesh.points[mesh.cells[some]]
        tangents = np.einsum("tqn,cng->cqtg", slopes, corners - corners[:, :1], optimize=True)
        yield some, tangents @ tangents.swapaxes(2, 3)


def cell_volumes(mesh: Nodes) -> np.ndarray:
    reference, weights = gauss_rule(mesh, mesh.degree + (not mesh.is_simplex))
    pieces = metrics(mesh, np.arange(len(mesh.cells)), reference)
    return np.concatenate([np.sqrt(np.linalg.det(metric)) @ weights for _, metric in pieces])


def laplacian(mesh: Nodes, nodes: Nodes) -> sp.csr_array:
    """The matrix of ∫ ∇u·∇v, cell by cell."""
    mesh = nodes.submesh or mesh
    reference, weights = gauss_rule(mesh, nodes.degree + (not mesh.is_simplex))
    slopes = nodes.slopes(reference)
    products = np.einsum("q,sqi,tqj->qstij", weights, slopes, slopes)
    is_affine = mesh.is_simplex and mesh.degree == 1
    if is_affine:
        reference, products = reference[:1], products.sum(axis=0, keepdims=True)
    count, size = nodes.cells.shape[1], len(nodes.points)
    total = sp.csr_array((size, size))
    for cells, metric in metrics(mesh, np.arange(len(mesh.cells)), reference):
        factors = np.linalg.inv(metric) * np.sqrt(np.linalg.det(metric))[..., None, None]
        local = factors.reshape(len(cells), -1) @ products.reshape(-1, count**2)
        rows, columns = nodes.cells[cells].repeat(count, axis=1), np.tile(nodes.cells[cells], count)
        total += sp.csr_array((local.ravel(), (rows.ravel(), columns.ravel())), (size, size))
    return total


def transfer(mesh: Nodes, nodes: Nodes, target: Nodes) -> sp.csr_array:
    """The matrix from values at ``nodes`` to those at the nodes of another mesh of the domain.

    A node outside the mesh, as on a curved boundary, takes the polynomial of the nearest cell.
    """
    mesh = nodes.submesh or mesh
    if not mesh.tdim:
        nearest = KDTree(mesh.points[mesh.cells[:, 0]]).query(target.points)[1]
        return nodes.matrix(nearest, np.ones((len(nearest), 1)))
    # A step towards one of its own cells puts a node on its own side of a slit.
    centres = np.empty_like(target.points)
    centres[target.cells] = target.points[target.cells].mean(axis=1, keepdims=True)
    inside = target.points + 1e-3 * (centres - target.points)
    count = min(CANDIDATE_CELLS, len(mesh.cells))
    tree = KDTree(mesh.points[mesh.cells].mean(axis=1))
    cells, best = np.zeros(len(inside), np.int64), np.full(len(inside), np.inf)
    for candidates in tree.query(inside, range(1, count + 1))[1].T:
        lost = np.flatnonzero(best > 1e-9)
        x = pull_back(mesh, candidates[lost], inside[lost])
        beyond = x.sum(axis=1) if mesh.is_simplex else x.max(axis=1)
        distance = np.maximum(-x.min(axis=1), beyond - 1)
        nearer = distance < best[lost]
        cells[lost[nearer]], best[lost[nearer]] = candidates[lost[nearer]], distance[nearer]
    return nodes.matrix(cells, nodes.basis(pull_back(mesh, cells, target.points)))


def pull_back(mesh: Nodes, cells: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Each point's reference coordinates in its cell, by Gauss–Newton steps."""
    corners = mesh.points[mesh.cells[cells]] - points[:, None]
    x = np.tile(mesh.reference.mean(axis=0), (len(cells), 1))
    for _ in range(1 if mesh.is_simplex and mesh.degree == 1 else 5):
        tangents = np.einsum("tcn,cng->ctg", mesh.slopes(x), corners)
        missed = np.einsum("cn,cng,ctg->ct", mesh.basis(x), corners, tangents, optimize=True)
        step = np.linalg.solve(tangents @ tangents.swapaxes(1, 2), missed[..., None])
        x = np.clip(x - step[..., 0], -1, 2)
    return x
