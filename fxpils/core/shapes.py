"""The interpolant of a function of position on each shape that a mesh takes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fxpils.core import batches
from fxpils.core.cells import Nodes, interpolation
from fxpils.core.functions import Reader
from fxpils.core.maps import SparseMap, is_transformed
from fxpils.core.neighbours import KDTree
from fxpils.core.spaces import Part, nodes_of
from fxpils.errors import InputError

STEP = 1e-6  # Of a finite difference, in the mesh's width.
_UNMAPPED = (
    "On a moving mesh, the Function for '{}' cannot be interpolated between these elements. Give "
    "one in the form's own space, or its dofs."
)

Sampling = Callable[[Nodes, Nodes | None], Reader]
"""From nodes and the geometry that they are on, to the values of a function there."""


@dataclass(eq=False)
class Shapes:
    """A mesh, at rest or in the shape of each sample.

    Attributes:
        mesh: Its geometry as read, if that is known.
        motion: Gives the displacement, ``(batch, nodes × gdim)``. Most calls never need it.
    """

    mesh: Nodes | None = None
    motion: Callable[[], Tensor] | None = None

    @cached_property
    def _displacement(self) -> Tensor:
        assert self.motion
        return self.motion().double()

    def of_sample(self, index: int, count: int, name: str) -> Shapes:
        """The shape for one of ``count`` samples that are given one by one."""

        def motion() -> Tensor:
            if len(rows := self._displacement) not in (1, count):
                raise InputError(
                    f"'{name}' has {count} samples, but the mesh has {len(rows)} shapes. Give "
                    "each input as many rows."
                )
            return rows[index % len(rows), None]

        return Shapes(self.mesh, motion) if self.motion and count > 1 else self

    def interpolate(self, sampling: Sampling, part: Part, name: str) -> Tensor:
        """The part's ``(batch, blocks × components)`` dofs, for a function that stays in place."""
        nodes = nodes_of(part)
        if not self.motion:
            at_rest = sampling(nodes, nodes.submesh or self.mesh)(nodes.points)
            return torch.tensor(part.to_dofs(at_rest)).reshape(1, -1)
        geometry, moves = self._moves(nodes)
        values = _at_moved_nodes(sampling, nodes, geometry, moves, name)
        return _to_dofs(_remapped(values, mapping_of(part), nodes, geometry, moves, name), part)

    def carry(self, sampling: Sampling, mapping: str, part: Part, name: str) -> Tensor:
        """The same for one that moves with the mesh, in an element with that ``mapping``."""
        if mapping == mapping_of(part):
            return Shapes(self.mesh).interpolate(sampling, part, name)
        nodes = nodes_of(part)
        geometry, moves = self._moves(nodes)
        if mapping != "identity" and geometry.tdim < geometry.points.shape[1]:
            raise InputError(_UNMAPPED.format(name))
        values = torch.tensor(sampling(nodes, geometry)(nodes.points), device=moves.device)[None]
        values = _remapped(values, mapping, nodes, geometry, moves, name, to_rest=False)
        return _to_dofs(_remapped(values, mapping_of(part), nodes, geometry, moves, name), part)

    def _moves(self, nodes: Nodes) -> tuple[Nodes, Tensor]:
        """The geometry that the nodes are on, and its ``(batch, nodes, gdim)`` displacement."""
        assert self.mesh
        moves = self._displacement.unflatten(1, self.mesh.points.shape)
        if not nodes.submesh:
            return self.mesh, moves
        return nodes.submesh, moves[:, KDTree(self.mesh.points).query(nodes.submesh.points)[1]]


def mapping_of(part: Part) -> str:
    """Basix's name for how the part's values change with the shape of a cell."""
    return part.element.mapping if part.element else "identity"


def _at_moved_nodes(
    sampling: Sampling, nodes: Nodes, geometry: Nodes, moves: Tensor, name: str
) -> Tensor:
    """``(batch, nodes, components)``, with its first derivative in the shape."""
    to_nodes = interpolation(geometry, geometry, replace(nodes, submesh=None))
    plain = batches.inspect(lambda f: f[name].numpy(force=True), {name: moves.flatten(1)})
    if len(plain) != len(moves):
        raise InputError(
            f"Under vmap, '{name}' cannot be read on each shape of the mesh. Pass its dofs."
        )
    follows = moves.requires_grad or is_transformed(moves)
    step = STEP * np.ptp(geometry.points, axis=0).max()
    values, slopes = [], []
    for move in plain.reshape(moves.shape):
        x = nodes.points + to_nodes @ move
        read = sampling(replace(nodes, points=x), replace(geometry, points=geometry.points + move))
        values.append(read(x))
        if follows:
            slopes.append([read(x + h) - read(x - h) for h in step * np.eye(x.shape[1])])
    result = torch.tensor(np.array(values), device=moves.device)
    if not follows:
        return result
    gradients = torch.tensor(np.nan_to_num(slopes) / (2 * step), device=moves.device)
    shifts = SparseMap(to_nodes)((moves - moves.detach()).mT.flatten(0, 1))
    return result + (gradients * shifts.reshape(*gradients.shape[:3], 1)).sum(dim=1)


def _remapped(
    values: Tensor,
    mapping: str,
    nodes: Nodes,
    geometry: Nodes,
    moves: Tensor,
    name: str,
    to_rest: bool = True,
) -> Tensor:
    """From vectors on the moved mesh to those with the same dofs on the mesh at rest, or back."""
    if mapping == "identity":
        return values
    if mapping not in ("covariantPiola", "contravariantPiola"):
        raise InputError(_UNMAPPED.format(name))
    cells, local = nodes.owners()
    slopes, corners = (
        moves.new_tensor(geometry.slopes(nodes.reference)[:, local]),
        geometry.cells[cells],
    )
    rest = moves.new_tensor(geometry.points[corners] - geometry.points[corners[:, :1]])[None]
    jacobians = [
        torch.einsum("tcn,bcng->bcgt", slopes, x) for x in (rest + moves[:, corners], rest)
    ]
    old, new = jacobians if to_rest else jacobians[::-1]
    if mapping == "covariantPiola":
        matrices = new @ (new.mT @ new).inverse() @ old.mT
    else:
        stretch = ((old.mT @ old).det() / (new.mT @ new).det()).sqrt()
        matrices = stretch[..., None, None] * new @ (old.mT @ old).inverse() @ old.mT
    return (matrices * values[..., None, :]).sum(dim=-1)


def _to_dofs(values: Tensor, part: Part) -> Tensor:
    if not part.element:
        return values.flatten(1)
    if values.is_complex():
        return torch.complex(_to_dofs(values.real, part), _to_dofs(values.imag, part))
    return SparseMap(part.blocked(part.element.to_dofs))(values.flatten(1))
