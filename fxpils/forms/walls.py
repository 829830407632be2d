"""What lies on the boundary of a moving mesh: data that its nodes carry, and their relations."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
import ufl
from dolfinx import fem, mesh

from fxpils.core.cells import Nodes, interpolation
from fxpils.core.constraints import Constraint
from fxpils.core.problem import Stream
from fxpils.core.samplers import Sampler
from fxpils.core.spaces import Fields, Layout, nodes_of
from fxpils.errors import InputError
from fxpils.forms.conditions import Relation, periodic
from fxpils.forms.constraints import Condition
from fxpils.forms.displacement import Displacement
from fxpils.forms.fixed import touched_nodes
from fxpils.meshes.geometry import entity_nodes

SAMPLES = 8
SLACK = 2e-3  # an angle, or a share of the period


def _draw(samplers: Mapping[str, Sampler], count: int) -> Fields:
    rng = Stream.SURVEY.generator()
    return {name: sampler.draw(count, rng) for name, sampler in samplers.items()}


def dirichlet_marks(
    geometry: Nodes,
    layouts: Mapping[str, Layout],
    constraints: Mapping[str, Constraint],
    samplers: Mapping[str, Sampler],
) -> Iterator[np.ndarray]:
    """At the geometry's nodes, which components are given, and their values for one sample."""
    sample = _draw(samplers, 1)
    for name, constraint in constraints.items():
        given = torch.from_numpy(1.0 * ~constraint.free)[None]
        for dofs in given, constraint.impose(0 * given, sample):
            values = layouts[name].to_values(dofs)[0].numpy()
            for part in layouts[name].view.parts:
                if values[part.dofs].any():
                    to_geometry = interpolation(geometry, nodes_of(part), geometry)
                    yield from (to_geometry @ values[part.dofs]).T


def integral_marks(
    geometry: Nodes, forms: Sequence[ufl.Form], unknowns: Sequence[fem.Function]
) -> Iterator[np.ndarray]:
    """For each integral over facets or vertices, a level on its nodes, uneven if it has data."""
    for integral in (i for form in forms for i in form.integrals() if i.integral_type() != "cell"):
        has_data = set(ufl.Form([integral]).coefficients()) - set(unknowns)
        nodes, marks = touched_nodes(integral, geometry), np.zeros(len(geometry.points))
        marks[nodes] = 1 + nodes if has_data else 1
        yield marks


def check_relations(
    bcs: Sequence[Condition], displacement: Displacement, samplers: Mapping[str, Sampler]
) -> None:
    """Periodic and slip conditions are those of the mesh as read, so they must hold as it moves."""
    for index, bc in enumerate(bcs):
        if not isinstance(bc, Relation):
            continue
        domain, moved = bc.function_space.mesh, displacement.motion(_draw(samplers, SAMPLES))
        moved = moved.unflatten(1, displacement.value.shape)[:, displacement.nodes(domain)]
        if any(_parts_sides(domain, axis, moved.numpy()) for axis in bc.axes):
            raise InputError(
                f"bcs[{index}] is periodic, but the inputs move its two sides differently. Move "
                "both alike, or keep the motion away from them."
            )
        if bc.facets is not None and _turns(domain, bc.facets, moved.numpy()):
            raise InputError(
                f"bcs[{index}] is a slip condition on facets that the inputs turn. Impose it "
                "weakly there, with ufl.FacetNormal in the form."
            )


def _parts_sides(domain: mesh.Mesh, axis: int, moved: np.ndarray) -> bool:
    """Whether one side ceases to be a translate of the other."""
    space = fem.functionspace(domain, ("Lagrange", 1))
    nodes, dofs = np.empty(len(domain.geometry.x), np.int64), space.dofmap.list
    nodes[dofs] = domain.geometry.dofmaps[0][:, : dofs.shape[1]]
    equations = periodic(space, axis).equations
    gaps = [[*equation.values()] @ moved[:, nodes[[*equation]]] for equation in equations]
    return np.ptp(gaps, axis=0).max() > SLACK * np.ptp(domain.geometry.x[:, axis])


def _turns(domain: mesh.Mesh, facets: np.ndarray, moved: np.ndarray) -> bool:
    tdim, points = domain.topology.dim, domain.geometry.x[:, : domain.geometry.dim]
    corners = entity_nodes(domain, tdim - 1, facets)[:, :tdim]
    before, after = (
        x[..., corners[:, 1:], :] - x[..., corners[:, :1], :] for x in (points, points + moved)
    )
    across = after - after @ np.linalg.pinv(before) @ before
    return bool((np.linalg.norm(across, axis=-1) > SLACK * np.linalg.norm(after, axis=-1)).any())
