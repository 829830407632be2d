"""A mesh's motion from that of some facets along their normals."""

from dataclasses import dataclass

import basix
import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu

from fxpils.core.cells import Nodes, laplacian
from fxpils.core.designs import LowRankTerm
from fxpils.core.maps import SparseMap, Table
from fxpils.core.neighbours import KDTree
from fxpils.core.residual import BatchedForm, MappedTerm, MatrixTerm, Term
from fxpils.errors import InputError
from fxpils.meshes.extension import Extension
from fxpils.meshes.geometry import entity_nodes, entity_shape
from fxpils.meshes.raw import lagrange
from fxpils.meshes.shapes import BoundaryMotion

CORNER = np.radians(40)  # Facets that meet at a larger angle each move along their own normal.
FLAT = 1e-6  # an angle that is rounding error
LONGEST = 4.0  # how much further than its facets a corner may move
FADING = 0.25  # the share of a group's width over which its motion fades towards a held end
MOST_MODES, MISSED = 128, 1e-3  # The modes miss that share of the samples' size.


@dataclass(eq=False)
class _Facets:
    """Their ``nodes``, ``(facets, count)``, and their unit ``normals`` at each of those."""

    nodes: np.ndarray
    normals: np.ndarray

    def __getitem__(self, which: np.ndarray) -> _Facets:
        return _Facets(self.nodes[which], self.normals[which])

    def spans(self, count: int) -> np.ndarray:
        """The mean of n nᵀ over the facets at each of a mesh's nodes."""
        return self.mean(self.normals[..., None] * self.normals[..., None, :], count)

    def mean(self, values: np.ndarray, count: int) -> np.ndarray:
        total = np.zeros((count, *values.shape[2:]))
        np.add.at(total, self.nodes, values)
        return (total.T / np.bincount(self.nodes.ravel(), minlength=count).clip(1)).T


def boundary_terms(name: str, motion: BoundaryMotion, mesh: Nodes, draws: np.ndarray) -> list[Term]:
    """The field moves its facets exactly, and the leading modes of its ``draws`` move the rest."""
    domain, gdim = motion.domain, mesh.points.shape[1]
    moving = _facets(motion, mesh, motion.facets, motion.cells)
    others = np.setdiff1d(domain.borders(), motion.facets)
    staying = _facets(motion, mesh, others, domain.sides(others)[:, 0])
    free = _free_directions(mesh, moving, staying, domain.labels(gdim - 1)[others])
    nodes = np.unique(moving.nodes)
    directions = _directions(motion, mesh, moving, free)[nodes]
    if not directions.any():
        raise InputError(
            f"'{name}' cannot move its boundary, as all of its nodes lie on others that stay. "
            "Refine the mesh there."
        )
    free[nodes] = free[domain.marked_nodes()] = 0
    extension = Extension(mesh, free)

    rows, starts = nodes[:, None] * gdim + np.arange(gdim), gdim * np.arange(len(nodes) + 1)
    pushes = sp.csr_array(
        (directions.ravel(), rows.ravel(), starts), (len(nodes), mesh.points.size)
    )
    dofs, to_nodes = _dofs(motion, mesh, nodes)
    pushes = to_nodes.T @ pushes
    values = draws[:, dofs]
    extension.adapt(values[:32] @ pushes, linear=True)
    modes = _modes(values)
    picking = sp.eye_array(draws.shape[1], format="csr")[dofs]
    inside = LowRankTerm(name, *map(Table, (dofs, modes.T, extension.solve(modes @ pushes))))
    zero = Table(np.zeros(extension.spread.shape[1]))
    return [
        MatrixTerm(name, SparseMap(extension.direct @ pushes.T @ picking)),
        MappedTerm(SparseMap(extension.spread), BatchedForm(zero, [inside])),
    ]


def _facets(motion: BoundaryMotion, mesh: Nodes, facets: np.ndarray, cells: np.ndarray) -> _Facets:
    """With the normals that point out of those cells."""
    shape, tdim = motion.domain.mesh.basix_cell(), mesh.tdim
    of_cells = motion.domain.mesh.topology.connectivity(tdim, tdim - 1).array
    local = (of_cells.reshape(len(mesh.cells), -1)[cells] == facets[:, None]).argmax(axis=1)
    on_facets = np.array(lagrange(shape, mesh.degree).entity_closure_dofs[tdim - 1])[local]
    slopes, corners = mesh.slopes(mesh.reference)[:, on_facets], mesh.points[mesh.cells[cells]]
    tangents = np.einsum("tfkn,fng->fktg", slopes, corners - corners[:, :1])
    outward = basix.cell.facet_outward_normals(shape)[local]
    normals = np.linalg.solve(tangents, outward[:, None, :, None])[..., 0]
    # A curved cell that is folded at a node has its normal there the wrong way round.
    signs = np.sign(np.linalg.det(tangents))
    normals *= (signs * np.sign(signs.sum(axis=1, keepdims=True) + 0.5))[..., None]
    nodes = np.take_along_axis(mesh.cells[cells], on_facets, axis=1)
    return _Facets(nodes, normals / np.linalg.norm(normals, axis=2, keepdims=True))


def _free_directions(
    mesh: Nodes, moving: _Facets, staying: _Facets, labels: np.ndarray
) -> np.ndarray:
    """Nodes slide in the flat walls that the moving facets end on, and stay on all others."""
    count, gdim = mesh.points.shape
    angles = np.linalg.eigvalsh(staying.spans(count)).clip(0) ** 0.5
    is_curved = ((angles > FLAT) & (angles < np.sin(CORNER / 4))).any(axis=1)
    seeds = np.isin(staying.nodes, moving.nodes).any(axis=1) & ~is_curved[staying.nodes].any(axis=1)
    slides, rounding = np.zeros(len(labels), bool), FLAT * np.ptp(mesh.points, axis=0).max()
    for seed in np.flatnonzero(seeds):
        normal, origin = staying.normals[seed, 0], mesh.points[staying.nodes[seed, 0]]
        if not slides[seed] and (np.abs(normal[list(mesh.periodic)]) < 1 - FLAT).all():
            in_plane = np.abs((mesh.points[staying.nodes] - origin) @ normal).max(axis=1) < rounding
            slides |= in_plane & in_plane[seed] & (labels == labels[seed])
    spans, axes = np.linalg.eigh(staying[slides].spans(count))
    free = (axes * (spans < FLAT)[:, None]) @ axes.mT
    free[staying.nodes[~slides]] = 0
    # Where two groups meet in one plane, the line between them stays too.
    pairs = np.unique(staying.nodes[slides] * (labels.max(initial=0) + 1) + labels[slides, None])
    groups = np.bincount(pairs // (labels.max(initial=0) + 1), minlength=count)
    free[groups > gdim - np.einsum("nii->n", free).round()] = 0
    return free


def _directions(
    motion: BoundaryMotion, mesh: Nodes, moving: _Facets, free: np.ndarray
) -> np.ndarray:
    """The displacement of each node that moves its facets by one along their normals."""
    count = len(mesh.points)
    spans, normals = moving.spans(count), moving.mean(moving.normals, count)
    lengths = np.linalg.norm(normals, axis=1, keepdims=True)
    is_moving = np.isin(np.arange(count), moving.nodes)
    is_smooth = is_moving & (lengths[:, 0] > np.cos(CORNER / 2))
    normals[is_smooth] /= lengths[is_smooth]
    spans[is_smooth] = normals[is_smooth, :, None] * normals[is_smooth, None]
    weights, axes = np.linalg.eigh(free @ spans @ free)
    inverses = np.divide(1, weights, np.zeros_like(weights), where=weights > LONGEST**-2)
    directions = np.einsum("nij,nj,nkj,nk->ni", axes, inverses, axes, normals)

    # A corner also moves along its facets. Flat ones share that out, so that it overtakes no node.
    is_inner = is_smooth & (np.einsum("nii->n", free) > free.shape[1] - 0.5)
    is_held = is_moving & (np.vecdot(directions, normals) < 0.1 * np.vecdot(normals, normals))
    if len(
        flat := np.flatnonzero(is_inner & (lengths[:, 0] > 1 - FLAT**2) & _is_level(mesh, moving))
    ):
        shape = entity_shape(motion.domain.mesh, mesh.tdim - 1)
        cells = entity_nodes(motion.domain.mesh, mesh.tdim - 1, motion.facets)
        patch = Nodes(
            mesh.points, cells, lagrange(shape, mesh.degree).points, shape.name, mesh.degree
        )
        rows = laplacian(patch, patch)[flat]
        known = np.where(is_held[:, None], normals, directions)
        shift = -splu(rows[:, flat].tocsc()).solve(rows @ known)
        directions[flat] += shift - normals[flat] * np.vecdot(shift, normals[flat])[:, None]

    if is_held.any():  # The motion fades towards such nodes, or it would end in a step.
        distances = KDTree(mesh.points[is_held]).query(mesh.points[is_moving])[0]
        width = np.linalg.norm(np.ptp(mesh.points[is_moving], axis=0))
        share = (distances / (min(FADING * width, distances.max()) or 1)).clip(max=1)
        directions[is_moving] *= (share**2 * (3 - 2 * share))[:, None]
    return directions


def _is_level(mesh: Nodes, facets: _Facets) -> np.ndarray:
    """Which nodes lie on no curved facet."""
    is_curved = np.ptp(facets.normals, axis=1).max(axis=1) > FLAT
    return ~np.isin(np.arange(len(mesh.points)), facets.nodes[is_curved])


def _dofs(
    motion: BoundaryMotion, mesh: Nodes, nodes: np.ndarray
) -> tuple[np.ndarray, sp.csr_array]:
    """The field's dofs on its facets, and the matrix from them to its values at those nodes."""
    space = motion.function_space
    cells, local = (array[nodes] for array in mesh.owners())
    weights = space.element.basix_element.tabulate(0, mesh.reference)[0, :, :, 0].round(12)[local]
    rows, columns = np.nonzero(weights)
    dofs, positions = np.unique(space.dofmap.list[cells[rows], columns], return_inverse=True)
    return dofs.astype(np.int64), sp.csr_array((weights[rows, columns], (rows, positions)))


def _modes(values: np.ndarray) -> np.ndarray:
    """Orthonormal rows that span a uniform motion and nearly all of the samples."""
    if values.shape[1] <= MOST_MODES // 2:
        return np.eye(values.shape[1])
    uniform = np.full(values.shape[1], np.linalg.norm(values) / values.shape[1] ** 0.5 or 1)
    _, sizes, modes = np.linalg.svd(np.vstack([values, uniform]), full_matrices=False)
    missed = np.sqrt(np.cumsum(sizes[::-1] ** 2))[::-1]
    return modes[missed > MISSED * missed[0]][:MOST_MODES]
