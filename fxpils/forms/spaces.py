"""DOLFINx function spaces described as plain layouts."""

from collections.abc import Iterator

import basix
import numpy as np
import scipy.sparse as sp
import ufl
from dolfinx import fem, mesh

from fxpils.core.cells import Nodes
from fxpils.core.spaces import Layout, Part
from fxpils.errors import InputError
from fxpils.forms.assembly import Coefficient, assemble_matrix


def scalar_element(element: basix.ufl._ElementBase, name: str) -> basix.ufl._ElementBase:
    """The element of each component, which has to be nodal for a network to predict it."""
    scalar = element.sub_elements[0] if element.sub_elements else element
    if scalar.element_family != basix.ElementFamily.P or not (
        scalar.basix_element.interpolation_is_identity
    ):
        raise InputError(
            f"'{name}' uses the element family {scalar.family_name} ({scalar}), which fxpils does "
            "not support. Use Lagrange or discontinuous Lagrange elements with nodal values."
        )
    return scalar


def mesh_nodes(domain: mesh.Mesh) -> Nodes:
    """The nodes of the mesh's own geometry."""
    element = domain.ufl_domain().ufl_coordinate_element()
    points = domain.geometry.x[:, : domain.geometry.dim]
    return _nodes(points, domain.geometry.dofmaps[0], scalar_element(element, "mesh"))


def _nodes(points: np.ndarray, cells: np.ndarray, element: basix.ufl._ElementBase) -> Nodes:
    return Nodes(
        np.array(points, np.float64),
        np.array(cells),
        np.array(element.basix_element.points, np.float64),
        element.cell_type.name,
        element.degree,
    )


def layout_of(name: str, coefficient: Coefficient) -> Layout:
    if isinstance(coefficient, fem.Constant):
        dofs = np.arange(coefficient.value.size)[None]
        return Layout(
            [Part(name, dofs, None, sp.eye_array(1, format="csr"), coefficient.ufl_shape)]
        )
    return Layout(list(_parts(name, coefficient.function_space)))


def _parts(name: str, space: fem.FunctionSpace) -> Iterator[Part]:
    element = space.ufl_element()
    if element.is_mixed:
        for i in range(space.num_sub_spaces):
            yield from _parts(f"{name}[{i}]", space.sub(i))
        return
    scalar = fem.functionspace(space.mesh, scalar_element(element, name))
    points = scalar.tabulate_dof_coordinates()[:, : space.mesh.geometry.dim]
    nodes = _nodes(points, scalar.dofmap.list, scalar.ufl_element())
    cell_dofs = _cell_dofs(space).reshape(*nodes.cells.shape, -1)
    dofs = np.empty((len(points), cell_dofs.shape[2]), np.int64)
    dofs[nodes.cells] = cell_dofs
    mass = ufl.TrialFunction(scalar) * ufl.TestFunction(scalar) * ufl.dx
    yield Part(name, dofs, nodes, assemble_matrix(mass), tuple(space.value_shape))


def _cell_dofs(space: fem.FunctionSpace) -> np.ndarray:
    """Each cell's positions in ``Function.x.array``, with blocks unrolled."""
    cells, block = space.dofmap.list, space.dofmap.bs
    return (cells[:, :, None] * block + np.arange(block)).reshape(len(cells), -1)
