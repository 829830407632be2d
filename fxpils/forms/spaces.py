"""DOLFINx function spaces described as plain layouts."""

from collections.abc import Callable, Iterator

import basix
import numpy as np
import scipy.sparse as sp
import ufl
from dolfinx import fem, mesh

from fxpils.core.cells import Nodes, cell_volumes
from fxpils.core.spaces import Element, Layout, Part, numbers
from fxpils.errors import InputError
from fxpils.forms.assembly import Coefficient, assemble_matrix, cell_dofs

NUMBERS_AT_ONCE = 2**23
DERIVATIVES = {
    basix.MapType.contravariantPiola: ("divergence", ufl.div),
    basix.MapType.covariantPiola: ("curl", ufl.curl),
}


def mesh_nodes(domain: mesh.Mesh) -> Nodes:
    """The nodes of the mesh's own geometry."""
    element = domain.ufl_domain().ufl_coordinate_element()
    points = np.array(domain.geometry.x[:, : domain.geometry.dim], np.float64)
    cells, reference = np.array(domain.geometry.dofmaps[0]), np.array(element.basix_element.points)
    return Nodes(points, cells, reference, element.cell_type.name, element.degree)


def layout_of(name: str, coefficient: Coefficient, domain: mesh.Mesh | None = None) -> Layout:
    """``domain`` is the problem's mesh, if the coefficient may be on a submesh of it."""
    if isinstance(coefficient, fem.Constant):
        return numbers(name, coefficient.ufl_shape)
    space = coefficient.function_space
    is_whole = domain is None or space.mesh.ufl_domain() == domain.ufl_domain()
    submesh = None if is_whole else mesh_nodes(space.mesh)
    return Layout([part_of(label, leaf, submesh) for label, leaf in leaves(name, space)])


def leaves(name: str, space: fem.FunctionSpace) -> Iterator[tuple[str, fem.FunctionSpace]]:
    """The sub-spaces that are not mixed, with the names of their parts."""
    if not space.ufl_element().is_mixed:
        yield name, space
        return
    for i in range(space.num_sub_spaces):
        yield from leaves(f"{name}[{i}]", space.sub(i))


def block_space(space: fem.FunctionSpace) -> fem.FunctionSpace:
    """The space of one component of a blocked one, whose dofs number the blocks of its part."""
    element = space.ufl_element()
    return fem.functionspace(space.mesh, (element.sub_elements or [element])[0])


def nodes_of_space(space: fem.FunctionSpace, submesh: Nodes | None = None) -> Nodes:
    """Those of a scalar space whose dofs are values at points."""
    element = space.ufl_element()
    return Nodes(
        np.array(space.tabulate_dof_coordinates()[:, : space.mesh.geometry.dim], np.float64),
        np.array(space.dofmap.list),
        np.array(space.element.interpolation_points, np.float64),
        element.cell_type.name,
        0 if element.is_quadrature else element.embedded_superdegree,
        submesh,
    )


def evaluation(space: fem.FunctionSpace, cells: np.ndarray, reference: np.ndarray) -> sp.csr_array:
    """From the dofs of a ``block_space`` to its values at a point in each of ``cells``."""
    element, dofs = space.ufl_element(), space.dofmap.list[cells]
    if element.is_quadrature:
        values = nodes_of_space(space).basis(reference)[..., None]
    else:
        table = element.basix_element.tabulate(0, np.ascontiguousarray(reference))[0]
        if space.element.needs_dof_transformations:
            space.element.T_apply(table.reshape(-1), _permutations(space)[cells], table.shape[2])
        values = element.basix_element.push_forward(table, *_jacobians(space, cells, reference))
    return _rows(values.swapaxes(1, 2), dofs[:, None], space.dofmap.index_map.size_local)


def part_of(name: str, space: fem.FunctionSpace, submesh: Nodes | None = None) -> Part:
    """That of one of the ``leaves``."""
    blocks = block_space(space)
    cells = blocks.dofmap.list
    by_cell = cell_dofs(space).reshape(*cells.shape, -1)
    dofs = np.empty((cells.max() + 1, by_cell.shape[2]), np.int64)
    dofs[cells] = by_cell
    mass, shape = _gram(blocks, lambda u: u), tuple(space.value_shape)
    if _is_nodal(blocks):
        return Part(name, dofs, nodes_of_space(blocks, submesh), mass, shape)
    element = _global(blocks, submesh) if blocks.ufl_element().is_real else None
    return Part(name, dofs, None, mass, shape, element or _element(name, blocks, submesh))


def _is_nodal(space: fem.FunctionSpace) -> bool:
    """Whether its dofs are values at points, which determine a full space of polynomials."""
    element = space.ufl_element()
    return element.is_quadrature or (
        not element.is_real
        and space.element.interpolation_ident
        and not element.reference_value_shape
        and element.polyset_type == basix.PolysetType.standard
        and element.embedded_subdegree == element.embedded_superdegree
    )


def _gram(space: fem.FunctionSpace, derivative: Callable) -> sp.csr_array:
    trial, test = ufl.TrialFunction(space), ufl.TestFunction(space)
    return assemble_matrix(ufl.inner(derivative(trial), derivative(test)) * ufl.dx)


def _global(space: fem.FunctionSpace, submesh: Nodes | None) -> Element:
    """A network sees one number for the whole mesh as the mean of a field."""
    nodes, cells = (
        nodes_of_space(fem.functionspace(space.mesh, kind), submesh)
        for kind in (("Lagrange", 1), ("DG", 0))
    )
    volumes = _shares(space, nodes)
    to_values, to_cells = (sp.csr_array(np.ones((len(n.points), 1))) for n in (nodes, cells))
    mean, none = sp.csr_array(volumes[None] / volumes.sum()), sp.csr_array((1, 1))
    return Element(nodes, volumes, to_values, mean, cells, to_cells, "gradient", none)


def _element(name: str, space: fem.FunctionSpace, submesh: Nodes | None) -> Element:
    element = space.ufl_element()
    if element.basix_element.interpolation_nderivs:
        raise InputError(
            f"The dofs of '{name}' hold derivatives ({element}), which DOLFINx does not map "
            "between cells. Use another element, with an interior penalty if need be."
        )

    def at(nodes: Nodes) -> sp.csr_array:
        cells, local = nodes.owners()
        return evaluation(space, cells, nodes.reference[local])

    probe = np.cos(np.arange(space.dofmap.index_map.size_local))
    for shared in True, False:  # Cells can share a point only if they agree on what they read.
        nodes = _interpolation_points(space, submesh, shared)
        to_values, to_dofs = at(nodes), _interpolation(space, nodes)
        if np.allclose(to_dofs @ (to_values @ probe), probe, atol=1e-6):
            break
    holding = fem.functionspace(space.mesh, ("DG", element.embedded_superdegree))
    polynomials, volumes = nodes_of_space(holding, submesh), _shares(space, nodes)
    word, derivative = DERIVATIVES.get(element.map_type, ("gradient", ufl.grad))
    seminorm = _gram(space, derivative) if polynomials.degree else sp.csr_array((len(probe),) * 2)
    to_polynomials, mapping = at(polynomials), element.map_type.name
    return Element(
        nodes, volumes, to_values, to_dofs, polynomials, to_polynomials, word, seminorm, mapping
    )


def _interpolation_points(space: fem.FunctionSpace, submesh: Nodes | None, shared: bool) -> Nodes:
    geometry, reference = mesh_nodes(space.mesh), np.array(space.element.interpolation_points)
    points = geometry.basis(reference) @ geometry.points[geometry.cells]
    keys = np.arange(points.shape[0] * points.shape[1])
    if shared:
        keys = geometry.fingerprints(np.rint(2**20 * geometry.linear.basis(reference))).ravel()
    _, first, labels = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(first)  # Neighbours stay near one another in memory.
    cells = np.argsort(order)[labels].reshape(points.shape[:2])
    points = points.reshape(len(keys), -1)[first[order]]
    return Nodes(points, cells, reference, geometry.cell_type, 0, submesh)


def _interpolation(space: fem.FunctionSpace, nodes: Nodes) -> sp.csr_array:
    """Basix's, with each dof taken in the first cell that has it."""
    element, count = space.element.basix_element, len(nodes.reference)
    size = int(np.prod(space.value_shape))
    moments = element.interpolation_matrix.reshape(element.dim, -1, count)
    _, first = np.unique(space.dofmap.list, return_index=True)
    owners, local = np.divmod(first, element.dim)
    pieces = []
    for dofs in np.array_split(
        np.arange(len(first)), 1 + len(first) * moments.size // NUMBERS_AT_ONCE
    ):
        cells, which = np.unique(owners[dofs], return_inverse=True)
        geometry = _jacobians(space, cells.repeat(count), np.tile(nodes.reference, (len(cells), 1)))
        units = np.tile(np.eye(size), (len(cells) * count, 1, 1))
        pulled = element.pull_back(units, *geometry).reshape(len(cells), count, size, -1)
        matrices = np.ascontiguousarray(np.einsum("drq,cqvr->cdqv", moments, pulled))
        if space.element.needs_dof_transformations:
            space.element.Tt_inv_apply(
                matrices.reshape(-1), _permutations(space)[cells], count * size
            )
        columns = nodes.cells[owners[dofs], :, None] * size + np.arange(size)
        rows = matrices[which, local[dofs]].reshape(len(dofs), -1)
        pieces.append(_rows(rows, columns.reshape(rows.shape), len(nodes.points) * size))
    return sp.vstack(pieces, format="csr")


def _jacobians(
    space: fem.FunctionSpace, cells: np.ndarray, reference: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """At a point in each cell, the geometry's Jacobian, its determinant and its inverse."""
    geometry = mesh_nodes(space.mesh)
    corners = geometry.points[geometry.cells[cells]]
    J = np.einsum("tcn,cng->cgt", geometry.slopes(reference), corners - corners[:, :1], order="C")
    metric = J.swapaxes(1, 2) @ J
    volume = np.linalg.det(J) if J.shape[1] == J.shape[2] else np.sqrt(np.linalg.det(metric))
    return J, volume, np.ascontiguousarray(np.linalg.solve(metric, J.swapaxes(1, 2)))


def _permutations(space: fem.FunctionSpace) -> np.ndarray:
    space.mesh.topology.create_entity_permutations()
    return space.mesh.topology.get_cell_permutation_info()


def _shares(space: fem.FunctionSpace, nodes: Nodes) -> np.ndarray:
    """Each cell's volume, shared evenly among its nodes."""
    count = nodes.cells.shape[1]
    return np.bincount(
        nodes.cells.ravel(), cell_volumes(mesh_nodes(space.mesh)).repeat(count) / count
    )


def _rows(values: np.ndarray, columns: np.ndarray, width: int) -> sp.csr_array:
    """The matrix with a row for each run along the last axis, less what is only rounding."""
    columns, values = np.broadcast_to(columns, values.shape), values.reshape(-1, values.shape[-1])
    values = np.where(abs(values) > 1e-13 * abs(values).max(axis=1, keepdims=True), values, 0)
    starts = np.arange(len(values) + 1) * values.shape[1]
    matrix = sp.csr_array((values.ravel(), columns.flatten(), starts), (len(values), width))
    matrix.eliminate_zeros()
    return matrix
