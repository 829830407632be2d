"""Whether two meshes carry the same problem, as far as the coarser one can tell."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from fxpils.core.cells import Nodes, transfer
from fxpils.core.lattice import in_unit_box
from fxpils.core.neighbours import KDTree
from fxpils.core.outputs import DISPLACEMENT
from fxpils.core.residual import Integral
from fxpils.core.signature import Physics, Signature
from fxpils.core.spaces import Fields, nodes_of

# In the sizes of a facet. A sixth of a circle strays 0.13 from its chord.
BOUNDARY_GAP = 0.2
REGION_GAP = 0.75
ROUNDING = 1e-6
MOTION_GAP = 2e-3  # Of the displacement. Gradients change by about that share.
PROBES = 4

Ranges = Mapping[str, tuple[np.ndarray, np.ndarray]]
"""For each part of an input, the least and the greatest value of each component."""


def differences(old: Signature, new: Signature, ranges: Ranges) -> Iterator[str]:
    """Each way in which the problems differ, in words. Their fields must have the same parts."""
    if not _is_same_domain(old.mesh, new.mesh):
        yield "the domain has another shape, size or position"
        return
    if old.feedback != new.feedback:
        yield f"the feedback is {new.feedback}, not {old.feedback}"
    if old.mesh.periodic != new.mesh.periodic:
        yield f"the periodic axes are {new.mesh.periodic}, not {old.mesh.periodic}"
    probes = [_probes(signature, old.mesh, ranges) for signature in (old, new)]
    if not _is_same_motion(old, new, probes):
        yield (
            "the mesh moves in another way (the inside follows parameters and free-form boundaries "
            "differently on each mesh, and for each range)"
        )
    for name in old.unknowns:
        if not _is_same_dirichlet(name, old, new, probes):
            yield f"'{name}' has other Dirichlet conditions"
    if old.physics and new.physics:  # Files of version 1 have none.
        yield from _other_physics(old.physics, new.physics, old.mesh.tdim)
        for tag in old.physics.regions.keys() & new.physics.regions.keys():
            places = [
                s.mesh.points[p.regions[tag]] for s, p in ((old, old.physics), (new, new.physics))
            ]
            if not _is_same_region(places, old.mesh, new.mesh):
                yield f"{tag} covers another region"


def _other_physics(old: Physics, new: Physics, dimension: int) -> Iterator[str]:
    if any(new.form.get(version, digest) != digest for version, digest in old.form.items()):
        yield "the form, or a number in it, is another"
        return
    for was, now in zip(old.constants, new.constants, strict=False):
        if was.shape != now.shape or not np.allclose(now, was, rtol=ROUNDING, atol=0):
            yield f"a fixed Constant is {now.tolist()}, not {was.tolist()}"
    for pair in zip(old.functions, new.functions, strict=False):
        if not _is_same_field(dimension, *pair):
            yield "a fixed Function has other values"


def _is_same_domain(old: Nodes, new: Nodes) -> bool:
    if (old.tdim, old.points.shape[1]) != (new.tdim, new.points.shape[1]):
        return False
    rounding = ROUNDING * np.ptp(old.points, axis=0).max()
    boxes = [np.stack([m.points.min(axis=0), m.points.max(axis=0)]) for m in (old, new)]
    largest = max(_sizes(m.points[m.cells]).max() for m in (old, new))
    if np.abs(boxes[0] - boxes[1]).max() > BOUNDARY_GAP * largest:
        return False
    rims = _boundary(old), _boundary(new)
    if not all(map(len, rims)):  # A closed surface.
        return not any(map(len, rims))
    for ours, theirs in rims, rims[::-1]:
        # A facet's first point is a vertex, which lies on the true boundary.
        gaps, nearest = KDTree(theirs.reshape(-1, theirs.shape[2])).query(ours[:, 0])
        if (gaps > BOUNDARY_GAP * _sizes(theirs)[nearest // theirs.shape[1]] + rounding).any():
            return False
    return True


def _boundary(mesh: Nodes) -> np.ndarray:
    """Points that cover each boundary facet, ``(facets, points, gdim)``."""
    grid = np.indices((9,) * mesh.tdim).reshape(mesh.tdim, -1).T / 8
    grid = grid[grid.sum(axis=1) <= 1] if mesh.is_simplex else grid

    pairs = zip(mesh.on_facets(grid), mesh.exposed(), strict=True)
    return np.concatenate([mesh.basis(grid[on]) @ mesh.points[mesh.cells[c]] for on, c in pairs])


def _sizes(points: np.ndarray) -> np.ndarray:
    """The diagonal of the box around each group of points."""
    return np.linalg.norm(np.ptp(points, axis=1), axis=1)


def _probes(signature: Signature, box: Nodes, ranges: Ranges) -> Fields:
    """Smooth inputs within those ranges, which are the same on any mesh."""
    rng, inputs = np.random.default_rng(0), {}
    for name, layout in signature.inputs.items():
        dofs = np.empty((PROBES, layout.size))
        for part in layout.parts:
            (low, high), nodes = ranges[part.name], part.view.nodes
            phases = rng.uniform(0, 2 * np.pi, (PROBES, 1, len(low)))
            if nodes:
                phases = phases + 3 * in_unit_box(box, nodes.points).sum(axis=1, keepdims=True)
            dofs[:, part.dofs] = part.to_dofs(low + (high - low) * (1 + np.cos(phases)) / 2)
        inputs[name] = torch.from_numpy(dofs)
    return signature.placed(inputs)


def _is_same_motion(old: Signature, new: Signature, probes: list[Fields]) -> bool:
    """A network has learnt each node's value where the old motion took that node."""
    if not (old.motion and new.motion):
        return old.motion is new.motion
    if all(isinstance(term, Integral) for term in (*old.motion.terms, *new.motion.terms)):
        return True  # A user's expression is compared with the form.
    moved = [(s.mesh, x[DISPLACEMENT].numpy()) for s, x in zip((old, new), probes, strict=True)]
    (coarser, ours), (finer, theirs) = sorted(moved, key=lambda pair: len(pair[0].points))
    to_coarser = transfer(finer, finer, coarser)
    gaps = ours - [(to_coarser @ x.reshape(finer.points.shape)).ravel() for x in theirs]
    return bool(np.linalg.norm(gaps) <= MOTION_GAP * np.linalg.norm(ours))


def _is_same_dirichlet(name: str, old: Signature, new: Signature, probes: list[Fields]) -> bool:
    if old.constraints[name].sources.keys() != new.constraints[name].sources.keys():
        return False
    data = (_dirichlet(name, *pair) for pair in zip((old, new), probes, strict=True))
    return all(
        _is_same_region([ours[0], theirs[0]], old.mesh, new.mesh)
        and _is_same_field(old.mesh.tdim - 1, ours, theirs)
        for ours, theirs in zip(*data, strict=True)
    )


def _dirichlet(
    name: str, signature: Signature, probes: Fields
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each component, its fixed nodes, with their values and whether each input adds to it."""
    constraint = signature.constraints[name]
    given = [np.diff(source.matrix.indptr) for _, source in sorted(constraint.sources.items())]
    varying = constraint.expression(probes)[0].numpy() if constraint.expression else 0
    data = np.column_stack([constraint.values.values + varying, *given])
    for part in signature.unknowns[name].parts:
        linked = ~constraint.free[part.dofs].all(axis=1) & bool(constraint.links)
        sliding = linked * constraint.free[part.dofs].sum(axis=1)
        for dofs in part.dofs.T:
            # Which component of a slip condition follows the others depends on the mesh.
            fixed = constraint.prescribed[dofs] | linked
            points, values = nodes_of(part).points, data[dofs]
            if part.element:  # A dof's sign and size come from its cell, and a constant's alike.
                entries = np.eye(part.view.components // part.components)
                constants = part.element.to_dofs @ np.tile(entries, (len(points), 1)) / part.units
                squares = np.square(constants).sum(axis=1, keepdims=True)
                fixed &= squares[:, 0] > ROUNDING  # Higher moments vanish as the mesh is refined.
                weights = constants @ np.exp(-np.arange(len(entries)))[:, None] / part.units
                projected = values[:, :1] * weights / squares.clip(min=ROUNDING)
                points, values = part.averaging @ points, np.hstack([projected, values[:, 1:]])
            yield points[fixed], np.column_stack([values, sliding])[fixed]


def _is_same_region(places: list[np.ndarray], *meshes: Nodes) -> bool:
    """Whether each point of either set is within a cell of the other set."""
    if not all(map(len, places)):
        return not any(map(len, places))
    for ours, theirs, mesh in zip(places[::-1], places, meshes, strict=True):
        gaps, nearest = KDTree(theirs).query(ours)
        corners = mesh.points[mesh.cells]
        around = np.zeros(len(mesh.points))
        np.maximum.at(around, mesh.cells, _sizes(corners)[:, None])
        if (gaps > REGION_GAP * around[KDTree(mesh.points).query(theirs)[1]][nearest]).any():
            return False
    return True


def _is_same_field(dimension: int, *fields: tuple[np.ndarray, np.ndarray]) -> bool:
    """Whether two sets of points and values agree, to within how much they vary locally."""
    (points, values), (finer, theirs) = sorted(fields, key=lambda field: len(field[0]))
    if values.shape[1] != theirs.shape[1]:
        return False
    if not len(points):
        return True
    nearest = range(1, min(len(points), 2**dimension + 1) + 1)
    own, other = (
        v[KDTree(x).query(points, nearest)[1]] for x, v in ((points, values), (finer, theirs))
    )
    allowed = np.ptp(own, axis=1) / 2 + np.ptp(other, axis=1) + np.ptp(values, axis=0) / 100
    return bool((np.abs(values - other[:, 0]) <= allowed + ROUNDING * np.abs(values).max(0)).all())
