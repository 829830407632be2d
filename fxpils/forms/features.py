"""Features that tell a network where each node lies relative to the boundary.

They are solutions of screened Poisson problems. So they follow the mesh's connectivity, which
tells the two sides of a slit apart, they carry the singularities of corners, and they converge
as the mesh is refined.
"""

import numpy as np
import scipy.sparse as sp
import ufl
from dolfinx import fem, mesh

from fxpils.core.cells import Nodes, interpolation
from fxpils.core.constraints import Constraint
from fxpils.core.maps import SparseMap, Table
from fxpils.core.spaces import Layout, Part, nodes_of
from fxpils.forms.assembly import assemble_matrix
from fxpils.forms.conditions import eliminate, periodic
from fxpils.forms.spaces import layout_of
from fxpils.solvers.petsc import HAS_HYPRE, PetscSolver

# Screening lengths, as fractions of the side of a cube of the domain's volume.
LENGTHS = (0.01, 0.03, 0.1)


def boundary_features(
    domain: mesh.Mesh,
    geometry: Nodes,
    unknowns: dict[str, Layout],
    constraints: dict[str, Constraint],
) -> dict[str, np.ndarray]:
    """For each part, ``(nodes, features)``: closeness to Dirichlet dofs, and inward directions."""
    parts = {part: name for name, layout in unknowns.items() for part in layout.parts}
    degree = min(
        2, max(1, *((p.element.polynomials if p.element else nodes_of(p)).degree for p in parts))
    )
    space = fem.functionspace(domain, ("Lagrange", degree))
    own = layout_of("features", fem.Function(space, dtype=np.float64)).parts[0]
    nodes = nodes_of(own)
    trial, test = ufl.TrialFunction(space), ufl.TestFunction(space)
    stiffness = assemble_matrix(ufl.inner(ufl.grad(trial), ufl.grad(test)) * ufl.dx)

    wall = np.zeros(len(own.dofs), bool)
    for part, name in parts.items():
        fixed = _held(part, constraints[name])
        if fixed.any() and not nodes_of(part).submesh:
            wall |= _wall(geometry, nodes_of(part), part.averaging.T @ fixed > 0, nodes)

    basis = sp.eye_array(len(wall), format="csr")
    if geometry.periodic:
        followers, links = eliminate(periodic(space, geometry.periodic).equations, 0 * wall)
        basis = Constraint(followers, Table(0.0 * wall), {}, None, SparseMap(links)).basis
        wall = basis @ (wall @ abs(basis) > 0) > 0.5

    columns = []
    points = nodes.points - nodes.points.mean(axis=0)
    side = own.mass.sum() ** (1 / nodes.tdim)
    for length in side * np.array(LENGTHS):
        matrix = own.mass + length**2 * stiffness
        inner = basis @ sp.diags_array(1.0 * ~wall)
        closeness = wall - _solve(matrix, matrix @ wall[:, None], inner, nodes).T
        inward = -length * _solve(matrix, stiffness @ points, basis, nodes).T
        columns += [closeness, inward]
    features = np.concatenate(columns).T
    return {
        part.name: (interpolation(geometry, nodes, nodes_of(part)) @ features).astype(np.float32)
        for part in parts
    }


def _held(part: Part, constraint: Constraint) -> np.ndarray:
    """The blocks with a Dirichlet or a slip condition. A periodic one lets any constant pass."""
    held = constraint.prescribed[part.dofs]
    if constraint.links and part.nodes:
        constant = np.zeros(len(constraint.free))
        constant[part.dofs] = np.exp(np.arange(part.components) / part.components)
        kept = np.isclose(constraint.links.matrix @ constant, constant)
        held = held | ~(constraint.free | kept)[part.dofs]
    return held.any(axis=1)


def _wall(mesh: Nodes, own: Nodes, fixed: np.ndarray, nodes: Nodes) -> np.ndarray:
    """Which ``nodes`` are among the ``fixed`` ones of another element, or on a facet of those."""
    wall = np.zeros(len(nodes.points), bool)
    for theirs, ours in zip(*(mesh.on_facets(n.reference) for n in (own, nodes)), strict=True):
        wall[nodes.cells[theirs.any() & fixed[own.cells[:, theirs]].all(axis=1)][:, ours]] = True
    for i, j in np.argwhere(np.isclose(own.reference[:, None], nodes.reference).all(axis=2)):
        wall[nodes.cells[fixed[own.cells[:, i]], j]] = True
    return wall


def _solve(matrix: sp.sparray, right: np.ndarray, basis: sp.sparray, nodes: Nodes) -> np.ndarray:
    """The solution within the range of ``basis``, whose other columns are zero."""
    unused = matrix.diagonal() * (abs(basis).sum(axis=0) == 0)
    matrix, right = basis.T @ matrix @ basis + sp.diags_array(unused), basis.T @ right
    # In 3D multigrid's set-up costs more than the few iterations that it saves.
    kind = "hypre" if nodes.tdim < 3 and HAS_HYPRE else "icc"
    options = {"ksp_type": "cg", "ksp_rtol": 1e-6, "pc_type": kind}
    # PETSc's test for a zero pivot is absolute. A power of two changes no digit.
    unit = np.exp2(np.log2(matrix.diagonal().mean()).round())
    return basis @ PetscSolver(sp.csr_array(matrix / unit), options).solve(right.T / unit).T
