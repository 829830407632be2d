"""The spaces through which hypre's AMS and ADS precondition H(curl) and H(div)."""

import basix
import numpy as np
import scipy.sparse as sp
from dolfinx import fem, la

from fxpils.core.system import Auxiliary
from fxpils.forms.spaces import block_space, evaluation, leaves, part_of


def auxiliary_maps(unknowns: dict[str, fem.Function], part: str) -> Auxiliary:
    """For the part of that name, in the order of its dofs."""
    spaces = (pair for name, u in unknowns.items() for pair in leaves(name, u.function_space))
    space = dict(spaces)[part]
    own, domain, element = block_space(space), space.mesh, space.ufl_element()
    # The potentials have to span the derivative's kernel.
    degree = element.embedded_subdegree + 1
    potentials = fem.functionspace(domain, ("Lagrange", degree))
    if element.map_type == basix.MapType.covariantPiola:
        gradient = _matrix(fem.discrete_gradient(potentials, own))
        return Auxiliary(gradient, _interpolation(potentials, own))
    edges = fem.functionspace(domain, (basix.ElementFamily.N1E, degree))
    gradient = _matrix(fem.discrete_gradient(potentials, edges))
    if domain.topology.dim == 3:
        faces = _matrix(fem.discrete_curl(edges, own)), _interpolation(potentials, own)
        return Auxiliary(gradient, _interpolation(potentials, edges), *faces)
    turned = _interpolation(edges, own, np.array([[0.0, -1.0], [1.0, 0.0]]))
    return Auxiliary(turned @ gradient, _interpolation(potentials, own))


def _interpolation(
    source: fem.FunctionSpace, target: fem.FunctionSpace, turn: np.ndarray | None = None
) -> sp.csr_array:
    """Into ``target``: of vectors with components in ``source``, or of its own, turned."""
    element = part_of("", target).element
    assert element is not None
    cells, local = element.nodes.owners()
    values = evaluation(source, cells, element.nodes.reference[local])
    if turn is None:
        return sp.csr_array(element.to_dofs @ sp.kron(values, np.eye(target.mesh.geometry.dim)))
    return sp.csr_array(element.to_dofs @ sp.kron(sp.eye_array(len(cells)), turn) @ values)


def _matrix(matrix: la.MatrixCSR) -> sp.csr_array:
    return sp.csr_array(matrix.to_scipy(), copy=True)
