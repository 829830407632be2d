"""Function spaces as plain data, and the values at nodes through which a network sees them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from fxpils.core.cells import Nodes
from fxpils.core.maps import SparseMap

Fields = dict[str, Tensor]
"""Name to a ``(batch, dofs)`` tensor, in physical units and DOLFINx's order."""


@dataclass(eq=False)
class Element:
    """What the dofs of a space mean, if they are not values at nodes.

    The matrices are those of one component of a blocked space. Values come node after node.

    Attributes:
        nodes: Basix's interpolation points.
        volumes: The volume that each stands for.
        to_values: Evaluation there.
        to_dofs: Basix's interpolation, which undoes that.
        polynomials: The nodes of a discontinuous Lagrange space that holds the element.
        to_polynomials: Evaluation there.
        derivative: Its own: ``gradient``, ``divergence`` or ``curl``.
        seminorm: The matrix of that derivative's squared L² norm.
        mapping: Basix's name for the map of values from the reference cell.
    """

    nodes: Nodes
    volumes: np.ndarray
    to_values: sp.csr_array
    to_dofs: sp.csr_array
    polynomials: Nodes
    to_polynomials: sp.csr_array
    derivative: str
    seminorm: sp.csr_array
    mapping: str = "identity"


@dataclass(eq=False)
class Part:
    """A scalar, vector or tensor quantity: a whole field, or one sub-space of a mixed one.

    Attributes:
        name: The field's name, with ``[i]`` appended for a sub-space.
        dofs: Its positions in the field, ``(blocks, components)``. A ``Constant`` is one block.
        nodes: Where the blocks lie, if they are values at nodes.
        mass: The L² inner product between blocks; ``[[1]]`` for a ``Constant``.
        shape: That of its values in UFL, if known. A symmetric tensor has fewer components.
        element: What the blocks are otherwise.
        is_complex: Whether the components are real and imaginary parts in turn. ``shape`` is
            then that of the complex values.
    """

    name: str
    dofs: np.ndarray
    nodes: Nodes | None
    mass: sp.csr_array
    shape: tuple[int, ...] | None = None
    element: Element | None = None
    is_complex: bool = False

    @property
    def components(self) -> int:
        return self.dofs.shape[1]

    @property
    def real(self) -> Part:
        """The part with one number for each complex one, in DOLFINx's order."""
        if not self.is_complex:
            return self
        return replace(self, dofs=self.dofs[:, ::2] // 2, is_complex=False)

    @property
    def view(self) -> Part:
        """The part as values at nodes, which ``to_values`` numbers."""
        if not (element := self.element):
            return self
        dofs = np.arange(element.to_values.shape[0] * self.components)
        mass = sp.diags_array(element.volumes, format="csr")
        dofs = dofs.reshape(len(element.volumes), -1)
        return replace(self, dofs=dofs, nodes=element.nodes, mass=mass, element=None)

    @property
    def volume(self) -> float:
        return float((self.element.volumes if self.element else self.mass).sum())

    @property
    def units(self) -> np.ndarray:
        """How large each block is in a field whose values are about one, ``(blocks, 1)``."""
        if not self.element:
            return np.ones((len(self.dofs), 1))
        return abs(self.element.to_dofs).sum(axis=1)[:, None]

    @property
    def averaging(self) -> sp.csr_array:
        """The mean, over the nodes that each block is interpolated from, of a value at those."""
        if not self.element:
            return sp.eye_array(len(self.dofs), format="csr")
        weights, nodes = abs(self.element.to_dofs) / self.units, len(self.element.volumes)
        entries = np.ones((weights.shape[1] // nodes, 1))
        return sp.csr_array(weights @ sp.kron(sp.eye_array(nodes), entries))

    def to_values(self, dofs: np.ndarray) -> np.ndarray:
        """From ``(..., blocks, components)`` to the view's ``(..., nodes, components)``."""
        if not self.element:
            return dofs
        values = _on_blocks(self.element.to_values, dofs)
        return values.reshape(*dofs.shape[:-2], len(self.element.volumes), -1)

    def to_polynomials(self, dofs: np.ndarray) -> np.ndarray:
        """The same at the nodes of ``element.polynomials``, where it has an element."""
        if not self.element:
            return dofs
        values = _on_blocks(self.element.to_polynomials, dofs)
        return values.reshape(*dofs.shape[:-2], len(self.element.polynomials.points), -1)

    def to_dofs(self, values: np.ndarray) -> np.ndarray:
        """The inverse of ``to_values``, for values that broadcast to the view's."""
        shape = (*values.shape[:-2], *self.view.dofs.shape)
        values = np.broadcast_to(values, shape)
        if not self.element:
            return values
        return _on_blocks(self.element.to_dofs, values.reshape(*shape[:-2], -1, self.components))

    def reading(self, support: np.ndarray) -> Part:
        """The part whose view depends on those dofs alone, as a normal flux does on a wall's."""
        read = np.isin(self.dofs, support).any(axis=1)
        if not (element := self.element) or read.all():
            return self
        count, to_dofs = len(element.volumes), element.to_dofs[read]
        size = to_dofs.shape[1] // count
        columns = [to_dofs[:, i::size] for i in range(size)]
        spans = np.transpose([[(a * b).sum(axis=0) for a in columns] for b in columns])
        # A node that would show other dofs keeps only the directions that these are taken along.
        shows_others = (abs(element.to_values) @ ~read).reshape(count, size).any(axis=1)
        kept = np.tile(np.eye(size), (count, 1, 1))
        kept[shows_others] = spans[shows_others] @ np.linalg.pinv(spans[shows_others], 1e-10)
        projection = sp.bsr_array((kept, np.arange(count), np.arange(count + 1)))
        to_values = sp.csr_array(projection @ element.to_values @ sp.diags_array(1.0 * read))
        return replace(self, element=replace(element, to_values=to_values))

    def blocked(self, matrix: sp.sparray) -> sp.csr_array:
        """A matrix on blocks, acting on each of their components."""
        return sp.csr_array(sp.kron(matrix, sp.eye_array(self.components), format="csr"))

    def spread(self, matrix: sp.sparray, size: int) -> sp.csr_array:
        """A matrix between blocks, as one between the dofs of a field of ``size``."""
        blocks, dofs = sp.kron(matrix, sp.eye_array(self.components), "coo"), self.dofs.ravel()
        return sp.csr_array((blocks.data, (dofs[blocks.row], dofs[blocks.col])), (size, size))


def _on_blocks(matrix: sp.csr_array, x: np.ndarray) -> np.ndarray:
    columns = np.moveaxis(x, -2, 0)
    product = matrix @ columns.reshape(len(columns), -1)
    return np.moveaxis(product.reshape(-1, *columns.shape[1:]), 0, -2)


@dataclass(eq=False)
class Layout:
    """The parts of one field. A complex one has its dof ``k`` at ``2k`` and ``2k + 1``."""

    parts: list[Part]

    @property
    def size(self) -> int:
        return sum(part.dofs.size for part in self.parts)

    @property
    def is_complex(self) -> bool:
        return self.parts[0].is_complex

    @cached_property
    def real(self) -> Layout:
        """The layout of the field's real part, and so of the complex values that users see."""
        return Layout([part.real for part in self.parts]) if self.is_complex else self

    def complexified(self) -> Layout:
        """The complex layout whose ``real`` this is."""
        pairs = (np.stack([2 * p.dofs, 2 * p.dofs + 1], axis=-1) for p in self.parts)
        return Layout(
            [
                replace(part, dofs=dofs.reshape(len(dofs), -1), is_complex=True)
                for part, dofs in zip(self.parts, pairs, strict=True)
            ]
        )

    def reading(self, support: np.ndarray) -> Layout:
        return Layout([part.reading(support) for part in self.parts])

    def periodic(self, mesh: Nodes) -> tuple[int, ...]:
        """The axes along which the problem repeats, and that the field's own mesh spans."""
        nodes = self.view.parts[0].nodes
        own, whole = (np.ptp(m.points, axis=0) for m in ((nodes and nodes.submesh) or mesh, mesh))
        return tuple(axis for axis in mesh.periodic if own[axis] > (1 - 1e-6) * whole[axis])

    def to_complex(self, values: Tensor) -> Tensor:
        """From ``(..., size)`` to what users see: complex numbers, if the field is complex."""
        return torch.complex(values[..., ::2], values[..., 1::2]) if self.is_complex else values

    def to_real(self, values: Tensor) -> Tensor:
        """The inverse of ``to_complex``, which also takes values without an imaginary part."""
        if not self.is_complex:
            return values
        imaginary = values.imag if values.is_complex() else torch.zeros_like(values)
        return torch.stack([values.real, imaginary], dim=-1).flatten(-2)

    @cached_property
    def view(self) -> Layout:
        """The field as values at nodes: itself, or else its parts' views one after another."""
        if not any(part.element for part in self.parts):
            return self
        parts, start = [], 0
        for view in (part.view for part in self.parts):
            parts.append(
                replace(view, dofs=start + np.arange(view.dofs.size).reshape(view.dofs.shape))
            )
            start += view.dofs.size
        return Layout(parts)

    @cached_property
    def view_maps(self) -> tuple[SparseMap, SparseMap]:
        """From the dofs to the values of ``view``, and back."""
        there, back = [], []
        for part in self.parts:
            same, element = sp.eye_array(len(part.dofs)), part.element
            there.append(part.blocked(element.to_values if element else same))
            back.append(part.blocked(element.to_dofs if element else same))
        order = np.argsort(np.concatenate([part.dofs.ravel() for part in self.parts]))
        there, back = sp.block_diag(there, "csr")[:, order], sp.block_diag(back, "csr")[order]
        return SparseMap(there), SparseMap(back)

    def to_values(self, dofs: Tensor) -> Tensor:
        return dofs if self.view is self else self.view_maps[0](dofs)

    def to_dofs(self, values: Tensor) -> Tensor:
        return values if self.view is self else self.view_maps[1](values)

    @property
    def component_of_dofs(self) -> np.ndarray:
        """Counted through all parts."""
        component, first = np.empty(self.size, np.int64), 0
        for part in self.parts:
            component[part.dofs] = first + np.arange(part.components)
            first += part.components
        return component

    @cached_property
    def _masses(self) -> dict[str, SparseMap]:
        return {part.name: SparseMap(part.spread(part.mass, self.size)) for part in self.parts}

    def squared_norms(self, values: Tensor) -> Fields:
        """Each part's squared L² norm, ``(batch,)``, from the field's values."""
        return {name: (values * mass(values)).sum(1) for name, mass in self._masses.items()}


def numbers(name: str, shape: tuple[int, ...], is_complex: bool = False) -> Layout:
    """The layout of a ``Constant``, or of any other few numbers."""
    dofs = np.arange(np.prod(shape, dtype=int))[None]
    layout = Layout([Part(name, dofs, None, sp.eye_array(1, format="csr"), shape)])
    return layout.complexified() if is_complex else layout


def union(dofs: Iterable[np.ndarray]) -> np.ndarray:
    """All those dofs, sorted. On a large mesh, counting is many times as fast as ``np.unique``."""
    return np.flatnonzero(np.bincount(np.concatenate([np.empty(0, np.int64), *dofs])))


def nodes_of(part: Part) -> Nodes:
    """Those of the view of a part that is known to be no ``Constant``."""
    nodes = part.element.nodes if part.element else part.nodes
    assert nodes is not None
    return nodes


def dof_volumes(parts: list[Part]) -> np.ndarray:
    """The volume that each dof stands for, over the dofs that these parts make up."""
    volumes = np.zeros(sum(part.dofs.size for part in parts))
    for part in parts:
        volumes[part.dofs] = part.mass.diagonal()[:, None] * part.units**2
    return volumes
