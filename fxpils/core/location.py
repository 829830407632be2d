"""Which cell of a mesh holds a point, and where, in each shape that the mesh takes."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxpils.core.cells import Nodes
from fxpils.core.maps import Table
from fxpils.core.neighbours import KDTree

SLACK = 1e-6
"""How far outside the mesh a point may lie, as a fraction of the mesh's width."""

MARGIN = 0.5
"""How far a node may go beyond the shapes seen at set-up, as a fraction of its travel in those."""

NEWTON_STEPS = 8


class Places(NamedTuple):
    """Where some points are in each sample. All start with the axes ``(batch, points)``.

    Attributes:
        cells: The cell.
        reference: The coordinates in the reference cell, which are differentiable in the shape.
        found: Whether those two hold. If not, they are some place in the mesh.
        lost: Whether the shape is too unlike those of set-up to say where the point is.
    """

    cells: Tensor
    reference: Tensor
    found: Tensor
    lost: Tensor


@dataclass(eq=False)
class Lagrange:
    """``Nodes.basis`` on tensors."""

    nodes: Nodes

    def __post_init__(self) -> None:
        nodes = self.nodes
        exponents = np.array(list(itertools.product(range(nodes.degree + 1), repeat=nodes.tdim)))
        is_kept = (exponents.sum(axis=1) <= nodes.degree) | (not nodes.is_simplex)
        vandermonde = ((2 * nodes.reference[:, None] - 1) ** exponents).prod(axis=2) * is_kept
        self._nodes = Table(nodes.reference)
        self._coefficients = Table(np.linalg.pinv(vandermonde))

    def __call__(self, reference: Tensor) -> Tensor:
        """From ``(..., tdim)`` to ``(..., nodes)``."""
        if not self.nodes.degree:
            distances = (reference[..., None, :] - self._nodes.like(reference)).norm(dim=-1)
            return torch.nn.functional.one_hot(distances.argmin(-1), distances.shape[-1]).double()
        return self._monomials(reference) @ self._coefficients.like(reference)

    def _monomials(self, reference: Tensor) -> Tensor:
        """Products in place of powers, whose derivatives at zero would be NaN."""
        x, degree = 2 * reference - 1, self.nodes.degree
        powers = [torch.ones_like(x), *itertools.accumulate([x] * degree, torch.mul)]
        products = torch.ones_like(x[..., :1])
        for factors in torch.stack(powers, dim=-1).unbind(-2):
            products = (products[..., None] * factors[..., None, :]).flatten(-2)
        return products


@dataclass(eq=False)
class Locator:
    """Finds points that stay where they are, among the few cells that can come their way.

    Attributes:
        mesh: Those cells at rest, with their nodes only.
        dofs: The positions of those nodes in the whole mesh's displacement, ``(nodes, gdim)``.
        bounds: The least and the greatest displacement allowed for, ``(2, nodes, gdim)``.
        points: Coordinates, ``(points, gdim)``.
        candidates: The cells for each point, ``(points, most)``, filled up with -1.
        trials: How many of those Newton's method tries: the ones whose boxes are nearest.
        slack: ``SLACK`` as a length.
        nearest: Whether a point outside takes the nearest place in the mesh.
    """

    mesh: Nodes
    dofs: np.ndarray
    bounds: np.ndarray
    points: np.ndarray
    candidates: np.ndarray
    trials: int
    slack: float
    nearest: bool

    def __post_init__(self) -> None:
        mesh, self._basis = self.mesh, Lagrange(self.mesh)
        self._rest, self._dofs = Table(mesh.points[mesh.cells]), Table(self.dofs[mesh.cells])
        self._bounds = Table(self.bounds[:, mesh.cells])
        self._slopes = Table(mesh.slopes(mesh.reference))
        self._points, self._candidates = Table(self.points), Table(self.candidates)

    def __call__(self, displacement: Tensor) -> Places:
        """The places, in float64, once the whole mesh has moved by ``(batch, nodes × gdim)``."""
        moves = displacement[:, self._dofs.like(displacement)].double()
        corners, points = self._rest.like(moves) + moves, self._points.like(moves)
        candidates = self._candidates.like(moves)
        samples = torch.arange(moves.shape[0], device=moves.device)[:, None]

        gaps, order = self.gaps(corners.detach()).topk(self.trials, largest=False)
        tried = candidates.expand(moves.shape[0], -1, -1).gather(2, order).clamp(min=0)
        distance, trial, face, x = self._search(
            corners.detach()[samples[..., None], tried] - points[:, None, None]
        )
        cells, inside = tried.gather(2, trial[..., None])[..., 0], distance <= self.slack

        # That no cell holds a point, or is nearer, is certain only if no other could have come.
        low, high = self._bounds.like(moves)
        strayed = ((moves < low) | (moves > high)).flatten(2).any(2)[:, candidates]
        lost = (strayed & (candidates >= 0)).any(2)
        if self.trials < self.candidates.shape[1]:
            lost = lost | (gaps[..., -1] <= (distance if self.nearest else self.slack))
        lost = lost & ~inside
        found = ~lost & distance.isfinite() if self.nearest else inside

        # From the root, each further step of Newton's method makes more derivatives exact.
        x = torch.where(found[..., None], x, 1 / (self.mesh.tdim + 1))
        directions = self._faces[1].like(x)[face] * found[..., None, None]
        x = self._newton(corners[samples, cells] - points[:, None], x, directions, 2)
        return Places(cells, x, found, lost)

    def gaps(self, corners: Tensor) -> Tensor:
        """The distance from each point to the box around each of its candidates."""
        candidates, points = self._candidates.like(corners), self._points.like(corners)[:, None]
        low, high = (bound[:, candidates] for bound in _boxes(self.mesh, corners, corners))
        gaps = (points - points.maximum(low).minimum(high)).norm(dim=-1)
        return gaps.masked_fill(candidates < 0, torch.inf)

    def _search(self, corners: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Over all trials and faces, the least distance from the origin, and where that is."""
        centres, directions = (table.like(corners) for table in self._faces)
        corners, mesh = corners[..., None, :, :], self.mesh
        steps = 1 if mesh.is_simplex and mesh.degree == 1 else NEWTON_STEPS
        x = self._newton(corners, centres, directions, steps)
        clipped = x.clamp(0, 1)
        if mesh.is_simplex:
            clipped = clipped / clipped.sum(-1, keepdim=True).clamp(min=1)
        there, within = (self._interpolate(corners, y) for y in (x, clipped))
        # A place on the boundary cannot follow the point, so the cell's inside wins a tie.
        is_face = torch.arange(len(centres), device=x.device) > 0
        distances = within.norm(dim=-1) + 2 * self.slack * is_face.double()
        distances = distances.where((there - within).norm(dim=-1) <= self.slack, torch.inf)
        distance, best = distances.flatten(2).min(dim=2)
        x = x.flatten(2, 3).gather(2, best[..., None, None].expand(-1, -1, 1, mesh.tdim))
        return distance, best // len(centres), best % len(centres), x[:, :, 0]

    def _newton(self, corners: Tensor, x: Tensor, directions: Tensor, steps: int) -> Tensor:
        """Move ``x`` along the ``directions``, ``(..., tdim, tdim)``, to get nearest the origin."""
        slopes, is_used = self._slopes.like(x), directions.ne(0).any(-1)
        at_nodes = torch.einsum("tmn,...ng->...mtg", slopes, corners)
        unused = torch.diag_embed((~is_used).to(x.dtype))
        for _ in range(steps):
            basis = self._basis(x)
            missed = torch.einsum("...n,...ng->...g", basis, corners)
            tangents = directions @ torch.einsum("...n,...ntg->...tg", basis, at_nodes)
            hessian = tangents @ tangents.mT + unused
            if self.nearest:  # Off a curved face, Gauss–Newton alone is slow or overshoots.
                along = torch.einsum("...ntg,...g->...nt", at_nodes, missed)
                bending = torch.einsum("...m,smn,...nt->...st", basis, slopes, along)
                whole = hessian + directions @ bending @ directions.mT
                is_convex = (
                    torch.linalg.cholesky_ex(whole.detach() - hessian.detach() / 20).info == 0
                )
                is_face = is_used.sum(-1) < corners.shape[-1]
                hessian = torch.where((is_convex & is_face)[..., None, None], whole, hessian)
            step = torch.linalg.inv_ex(hessian).inverse @ tangents @ missed[..., None]
            x = (x - (directions.mT @ step)[..., 0]).clamp(-1, 2)
        return x

    def _interpolate(self, corners: Tensor, x: Tensor) -> Tensor:
        return torch.einsum("...n,...ng->...g", self._basis(x), corners)

    @cached_property
    def _faces(self) -> tuple[Table, Table]:
        """The centres and directions of the reference cell, then of its faces of any dimension."""
        vertices, tdim = self.mesh.linear.reference, self.mesh.tdim
        facets = self.mesh.on_facets(vertices)
        centres, directions = [], []
        for count in range(tdim + 1 if self.nearest else 1):
            for chosen in itertools.combinations(range(len(facets)), count):
                if len(face := vertices[facets[list(chosen)].all(axis=0)]):
                    axes = np.linalg.svd(face - face[0])[2]
                    centres.append(face.mean(axis=0))
                    directions.append(axes * (np.arange(tdim) < tdim - count)[:, None])
        return Table(np.array(centres)), Table(np.array(directions))


def _boxes(mesh: Nodes, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Around cells whose nodes, ``(..., nodes, gdim)``, lie between those bounds."""
    # A curved cell can reach beyond its nodes.
    middle = (low + high) / 2
    bulge = (middle.amax(-2) - middle.amin(-2)).amax(-1, keepdim=True) * (mesh.degree > 1) / 4
    return low.amin(-2) - bulge, high.amax(-2) + bulge


def locator_for(
    mesh: Nodes, points: np.ndarray, shapes: np.ndarray, nearest: bool
) -> tuple[Locator, np.ndarray]:
    """One for displacements like ``shapes``, ``(shapes, nodes, gdim)``, and the cells it has."""
    slack = SLACK * float(np.ptp(mesh.points, axis=0).max())
    spare = MARGIN * np.ptp(shapes, axis=0) + slack
    bounds = np.stack([shapes.min(axis=0) - spare, shapes.max(axis=0) + spare])
    reach = np.zeros(len(points))
    if nearest:  # The mesh is never farther than one of its nodes can get.
        node = KDTree(mesh.points + bounds.mean(axis=0)).query(points)[1]
        farthest = abs(mesh.points[node] + bounds[:, node] - points).max(axis=0)
        reach = np.linalg.norm(farthest, axis=1)
    swept = _boxes(mesh, *torch.tensor((mesh.points + bounds)[:, mesh.cells]))
    candidates = _within_reach(points, reach, *(bound.numpy() for bound in swept))

    cells = np.unique(candidates.clip(0))
    candidates = np.where(candidates < 0, -1, np.searchsorted(cells, candidates))
    nodes, numbers = np.unique(mesh.cells[cells], return_inverse=True)
    few = replace(mesh, points=mesh.points[nodes], cells=numbers.reshape(len(cells), -1))
    dofs, most = np.arange(mesh.points.size).reshape(mesh.points.shape)[nodes], candidates.shape[1]
    locator = Locator(few, dofs, bounds[:, nodes], points, candidates, most, slack, nearest)

    crowd = 0
    for moved in few.points + shapes[:, nodes]:
        radius = slack + KDTree(moved).query(points)[0][:, None] * nearest
        gaps = locator.gaps(torch.tensor(moved[few.cells])[None])[0].numpy()
        crowd = max(crowd, int((gaps <= radius).sum(axis=1).max()))
    return replace(locator, trials=min(most, 2 * crowd + 2)), cells


def _within_reach(
    points: np.ndarray, reach: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """The boxes within reach of each point, ``(points, most)``, filled up with -1."""
    centres, radii = (low + high) / 2, np.linalg.norm(high - low, axis=1) / 2
    octaves, pairs = np.frexp(radii)[1], []
    for octave in np.unique(octaves):  # One radius for all would not suit a graded mesh.
        alike = np.flatnonzero(octaves == octave)
        near = KDTree(centres[alike]).query_ball_point(points, reach + radii[alike].max())
        owners = np.repeat(np.arange(len(points)), [len(found) for found in near])
        pairs.append([owners, alike[np.fromiter(itertools.chain.from_iterable(near), np.int64)]])
    point, box = np.hstack(pairs)
    gaps = np.linalg.norm(points[point] - points[point].clip(low[box], high[box]), axis=1)
    kept = np.flatnonzero(gaps <= reach[point])
    kept = kept[np.argsort(point[kept], stable=True)]
    point, box = point[kept], box[kept]
    column = np.arange(len(point)) - np.searchsorted(point, point)
    table = np.full((len(points), column.max(initial=0) + 1), -1)
    table[point, column] = box
    return table


def find(mesh: Nodes, points: np.ndarray, nearest: bool = False) -> tuple[np.ndarray, ...]:
    """In a mesh at rest, each point's cell and reference coordinates, and whether it has any."""
    rest = np.zeros((1, *mesh.points.shape))
    locator, cells = locator_for(mesh, points, rest, nearest)
    places = locator(torch.tensor(rest).flatten(1))
    return cells[places.cells[0].numpy()], places.reference[0].numpy(), places.found[0].numpy()
