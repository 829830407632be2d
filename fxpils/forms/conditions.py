"""Periodic and slip conditions, as linear equations among a space's dofs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
import ufl
from dolfinx import fem, mesh
from numpy.typing import ArrayLike

from fxpils.core.location import SLACK
from fxpils.core.spaces import nodes_of
from fxpils.errors import InputError
from fxpils.forms.assembly import assemble_matrix, assemble_vector
from fxpils.forms.sensors import locate
from fxpils.forms.spaces import block_space, evaluation, leaves, mesh_nodes, part_of

CORNER = np.radians(40)  # Facets that meet at a larger angle each hold their own normal component.
# An equation in which no free dof has this share of its weight is settled by earlier ones.
SETTLED = 0.1
ROUNDING = 1e-9

Equation = dict[int, float]
"""The coefficients of dofs whose sum is zero. The first dof is the one to solve it for."""


@dataclass(eq=False)
class Relation:
    """A condition that ties dofs to one another.

    Attributes:
        function_space: The space, or sub-space, of the unknown that it holds for.
        equations: In the dofs of that whole unknown.
        axes: Those along which it makes the problem repeat.
        facets: Those whose normals it is made of.
    """

    function_space: fem.FunctionSpace
    equations: list[Equation]
    axes: tuple[int, ...] = ()
    facets: np.ndarray | None = None


def periodic(V: fem.FunctionSpace, axes: int | Sequence[int] | None = None) -> Relation:
    """The condition that a function in ``V`` is the same on opposite sides of the mesh's box.

    Where the two sides' meshes differ, the upper side interpolates the lower one.

    Args:
        V: The unknown's space, or one of its sub-spaces.
        axes: The coordinates along which it repeats; by default all.
    """
    domain, points = V.mesh, mesh_nodes(V.mesh).points
    chosen = np.atleast_1d(range(points.shape[1]) if axes is None else axes)
    if not len(chosen) or not np.isin(chosen, range(points.shape[1])).all():
        raise InputError(f"axes is {axes}. Choose among {list(range(points.shape[1]))}.")
    equations: list[Equation] = []
    repeated = tuple(sorted(set(map(int, chosen))))
    for axis in repeated:
        period, facets = _opposite_sides(domain, points, axis)
        for _, space in leaves("", V):
            equations += _shifted(space, facets, period)
    if not equations:
        raise InputError(
            "The space has no dofs on the boundary, as with a discontinuous element, so there is "
            "nothing to make periodic. Use a continuous element."
        )
    return Relation(V, equations, repeated)


def _opposite_sides(
    domain: mesh.Mesh, points: np.ndarray, axis: int
) -> tuple[np.ndarray, np.ndarray]:
    """The shift from the lower side to the upper one, and the facets of the latter."""
    sides, slack = [], SLACK * np.ptp(points, axis=0).max()
    for end in points[:, axis].min(), points[:, axis].max():
        on_side = lambda x, end=end: abs(x[axis] - end) <= slack  # noqa: E731
        sides.append(mesh.locate_entities_boundary(domain, domain.topology.dim - 1, on_side))
    period = np.eye(points.shape[1])[axis] * np.ptp(points[:, axis])
    try:
        for facets, shift in zip(sides, (period, -period), strict=True):
            centres = mesh.compute_midpoints(domain, domain.topology.dim - 1, facets)
            if len(facets):
                locate(domain, centres[:, : len(shift)] + shift)
    except InputError as error:
        cause = str(error).partition(". ")[0]
        raise InputError(
            f"The sides of the mesh along axis {axis} are not opposite one another. {cause}. "
            "Give both the same outline, or leave that axis out with axes=."
        ) from None
    if not all(map(len, sides)):
        raise InputError(
            f"The mesh has no flat sides across axis {axis}. Leave that axis out with axes=."
        )
    return period, sides[1]


def _shifted(space: fem.FunctionSpace, facets: np.ndarray, period: np.ndarray) -> list[Equation]:
    """Each dof on the facets is the interpolant of the function one period back."""
    blocks, part = block_space(space), part_of("", space)
    followers = fem.locate_dofs_topological(blocks, space.mesh.topology.dim - 1, facets)
    if not len(followers):
        return []
    points = nodes_of(part).points
    to_dofs = part.element.to_dofs if part.element else sp.eye_array(len(points), format="csr")
    to_dofs, size = to_dofs[followers], to_dofs.shape[1] // len(points)
    nodes = np.unique(to_dofs.indices // size)
    values = evaluation(blocks, *locate(space.mesh, points[nodes] - period))
    leaders = (to_dofs[:, (nodes[:, None] * size + np.arange(size)).ravel()] @ values).tolil()
    # In a layer of one cell, rounding can put a dof among its own leaders.
    return [
        {dofs[follower]: -1.0}
        | {dofs[j]: weight for j, weight in zip(columns, weights, strict=True) if j != follower}
        for follower, columns, weights in zip(followers, leaders.rows, leaders.data, strict=True)
        for dofs in part.dofs.T
    ]


def slip(V: fem.FunctionSpace, facets: ArrayLike) -> Relation:
    """The condition that a vector in ``V`` has no normal component on some boundary facets.

    At a corner, the normal components of all its sides vanish.

    Args:
        V: A space of vectors with values at nodes, or such a sub-space.
        facets: Their indices, as ``Domain.facets`` or ``mesh.locate_entities_boundary`` gives them.
    """
    domain, gdim, listed = V.mesh, V.mesh.geometry.dim, np.unique(np.asarray(facets))
    if (
        V.ufl_element().is_mixed
        or tuple(V.value_shape) != (gdim,)
        or V.element.num_sub_elements != gdim
    ):
        raise InputError(
            f"A slip condition needs a vector with {gdim} components, such as V.sub(0) of a mixed "
            "space. On Raviart–Thomas elements it is a Dirichlet condition: use fem.dirichletbc."
        )
    dim = domain.topology.dim - 1
    domain.topology.create_connectivity(dim, dim + 1)
    if not len(listed) or not np.isin(listed, mesh.exterior_facet_indices(domain.topology)).all():
        raise InputError("A slip condition needs facets of the boundary. Check their group.")
    blocks, listed = block_space(V), listed.astype(np.int32)
    if not len(nodes := fem.locate_dofs_topological(blocks, dim, listed)):
        raise InputError("The space has no dofs on the boundary. Impose the slip weakly instead.")
    ds = ufl.Measure("ds", domain, subdomain_data=mesh.meshtags(domain, dim, listed, 1))(1)
    n = ufl.FacetNormal(domain)
    # Each of a node's facets counts alike, whatever its size.
    area = ufl.classes.FacetJacobianDeterminant(domain) if dim else 1
    vectors = ufl.TestFunction(fem.functionspace(domain, V.ufl_element()))
    fluxes = assemble_vector(ufl.dot(n, vectors) * ds).reshape(-1, gdim)[nodes]
    trial = ufl.TrialFunction(vectors.ufl_function_space())
    products = assemble_matrix(ufl.dot(n, trial) * ufl.dot(n, vectors) / area * ds)
    spans = [products[gdim * nodes + i, gdim * nodes + j] for i, j in np.ndindex(gdim, gdim)]
    strengths, axes = np.linalg.eigh(np.transpose(spans).reshape(-1, gdim, gdim))
    equations = []
    for dofs, flux, strength, axis in zip(
        part_of("", V).dofs[nodes], fluxes, strengths, axes, strict=True
    ):
        normals = axis.T[strength > np.tan(CORNER / 2) ** 2 * strength[-1]]
        # The direction of a node's flux is the normal that lets no mass through.
        if len(normals) == 1 and abs(normals[0] @ flux) > np.cos(CORNER / 2) * np.linalg.norm(flux):
            normals = flux[None] if abs(flux).max() > ROUNDING * abs(fluxes).max() else normals
        equations += [dict(zip(dofs, normal, strict=True)) for normal in normals]
    return Relation(V, equations, facets=listed)


def joined(relations: list[Relation], prescribed: np.ndarray) -> list[Equation]:
    """All their equations. Smooth slip walls that meet, also across a seam, add their fluxes."""
    seams = [e for relation in relations if relation.axes for e in relation.equations]
    slips = [e for relation in relations if not relation.axes for e in relation.equations]
    if not slips:
        return seams
    links = eliminate(seams, prescribed)[1].tocoo()
    is_copy = np.isclose(links.data, 1)
    leaders = dict(zip(links.row[is_copy], links.col[is_copy], strict=True))
    normals: dict[tuple[int, ...], list[np.ndarray]] = defaultdict(list)
    for equation in slips:
        dofs, normal = tuple(leaders.get(i, i) for i in equation), np.array([*equation.values()])
        for other in normals[dofs]:
            cosine = other @ normal / np.linalg.norm(other) / np.linalg.norm(normal)
            if abs(cosine) > np.cos(CORNER):
                other += np.sign(cosine) * normal
                break
        else:
            normals[dofs].append(normal)
    # Periodic ones go first, so that a wall across their seam is held once.
    return seams + [
        {dofs[i]: normal[i] for i in np.argsort(-abs(normal), kind="stable")}
        for dofs, found in normals.items()
        for normal in found
    ]


def eliminate(
    equations: Iterable[Equation], prescribed: np.ndarray
) -> tuple[np.ndarray, sp.csr_array]:
    """The dofs that follow others, and the map to them from those that do not.

    A ``prescribed`` dof never follows, so Dirichlet values hold wherever they meet a relation.
    """
    rules: dict[int, Equation] = {}
    readers: dict[int, set[int]] = defaultdict(set)

    def substituted(equation: Equation) -> Equation:
        total: Equation = defaultdict(float)
        for dof, weight in equation.items():
            for leader, share in rules.get(dof, {dof: 1.0}).items():
                total[leader] += weight * share
        least = ROUNDING * max(map(abs, equation.values()), default=0)
        return {dof: weight for dof, weight in total.items() if abs(weight) > least}

    for given in equations:
        equation = substituted(given)
        free = {dof: abs(weight) for dof, weight in equation.items() if not prescribed[dof]}
        if (largest := max(free.values(), default=0)) < SETTLED * max(map(abs, given.values())):
            continue
        follower = next(dof for dof, size in free.items() if size >= largest / 2)
        pivot = equation.pop(follower)
        rules[follower] = {dof: -weight / pivot for dof, weight in equation.items()}
        for reader in [follower, *readers.pop(follower, ())]:
            rules[reader] = substituted(rules[reader])
            for leader in rules[reader]:
                readers[leader].add(reader)
    entries = np.reshape([(i, j, x) for i, rule in rules.items() for j, x in rule.items()], (-1, 3))
    links = sp.csr_array((entries[:, 2], entries[:, :2].T.astype(int)), (len(prescribed),) * 2)
    return np.array(list(rules), int), links
