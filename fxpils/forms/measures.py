"""Where each integral of a form is taken, and with what quadrature rule."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import basix
import numpy as np
import ufl
from dolfinx import fem, mesh
from dolfinx.fem.forms import get_integration_domains
from ufl.algorithms import (
    estimate_total_polynomial_degree,
    expand_derivatives,
    extract_elements,
    extract_type,
)
from ufl.algorithms.apply_algebra_lowering import apply_algebra_lowering
from ufl.algorithms.apply_derivatives import apply_derivatives
from ufl.algorithms.apply_function_pullbacks import apply_function_pullbacks
from ufl.algorithms.apply_integral_scaling import compute_integrand_scaling_factor
from ufl.algorithms.apply_restrictions import apply_restrictions
from ufl.algorithms.domain_analysis import group_form_integrals
from ufl.algorithms.remove_complex_nodes import remove_complex_nodes

from fxpils.errors import InputError

MEASURES = {"cell": "dx", "exterior_facet": "ds", "interior_facet": "dS", "vertex": "dP"}
NO_DERIVATIVE = (
    "The form differentiates a function in a quadrature element, which has values at points "
    "only. Use a discontinuous Lagrange element."
)

type EntityMaps = Sequence[mesh.EntityMap]


def fix_quadrature(form: ufl.Form, keep_complex: bool = False) -> ufl.Form:
    """The same form, with the quadrature rules that FFCx would choose for it written in.

    Its parts and its derivatives then use the same points as the whole. Every integral also gets
    the subdomain data of its type and mesh, as DOLFINx expects. Conjugates and real parts
    are dropped, unless ``keep_complex``.
    """
    if form.empty():
        return form
    return ufl.Form(
        [integral for part in by_mesh(form) for integral in _pinned(part, keep_complex)]
    )


def restricted(form: ufl.Form) -> ufl.Form:
    """Write in the side of each function on dS: a trial function in its place has no default."""
    sides = dict.fromkeys(ufl.domain.extract_domains(form), "+")
    return ufl.Form(
        [
            apply_restrictions(expand_derivatives(integral), default_restrictions=sides)
            if integral.integral_type() == "interior_facet"
            else integral
            for integral in form.integrals()
        ]
    )


def by_mesh(form: ufl.Form) -> list[ufl.Form]:
    """The form's integrals over each mesh."""
    return [ufl.Form(form.integrals_by_domain(domain)) for domain in form.ufl_domains()]


def mesh_of(form: ufl.Form | ufl.Integral) -> mesh.Mesh:
    """The mesh that is integrated over; the first, if there are several."""
    domain = (form.integrals()[0] if isinstance(form, ufl.Form) else form).ufl_domain()
    return mesh.Mesh(domain.ufl_cargo(), domain)


def _pinned(form: ufl.Form, keep_complex: bool) -> list[ufl.Integral]:
    _check_supported(form)
    domain = mesh_of(form)
    data = {kind: _subdomain_data(form, kind) for kind in MEASURES}
    # UFL's complex mode would refuse to compare coefficients, though their values may be real.
    form = apply_algebra_lowering(form)
    grouped = group_form_integrals(
        apply_derivatives(form if keep_complex else remove_complex_nodes(form)),
        form.ufl_domains(),
        do_append_everywhere_integrals=False,
    )
    integrals = []
    for integral in grouped.integrals():
        _check_other_meshes(integral)
        kind, metadata = integral.integral_type(), _metadata(integral, form.arguments())
        for tag in integral.subdomain_id():
            if tag != "otherwise" and not len(entities_of(domain, kind, tag, data[kind])):
                raise InputError(
                    f"The form integrates over {MEASURES[kind]}({tag}), but no "
                    f"{kind.replace('_', ' ')} has the tag {tag}. Check the number, and give the "
                    "measure its tags as subdomain_data."
                )
            integrals.append(
                integral.reconstruct(
                    subdomain_id="everywhere" if tag == "otherwise" else tag,
                    subdomain_data=data[kind],
                    metadata=metadata,
                )
            )
    return integrals


def _metadata(integral: ufl.Integral, arguments: Sequence[ufl.Argument]) -> dict[str, Any]:
    """Where FFCx's rule depends on the elements, which a part may lack, it is given by points."""
    metadata, elements = dict(integral.metadata()), extract_elements(integral)
    if metadata.get("quadrature_degree", -1) < 0:
        degree = estimate_total_polynomial_degree(integral.integrand())
        _, scaling_degree = compute_integrand_scaling_factor(integral)
        metadata["quadrature_degree"] = int(np.max(np.add(degree, scaling_degree)))
    cell, standard = entity_type(integral), basix.PolysetType.standard
    if rules := [e.custom_quadrature() for e in elements if e.has_custom_quadrature]:
        _check_undifferentiated(integral)
        points, weights = rules[0]
        if points.shape[1] != len(basix.topology(cell)) - 1 or not all(
            p.shape == points.shape and np.allclose(p, points) and np.allclose(w, weights)
            for p, w in rules
        ):
            raise InputError(
                "A quadrature element has values at its own points only, but an integral over "
                f"{MEASURES[integral.integral_type()]} needs them elsewhere. Integrate it over its "
                "own cells, and give all quadrature elements in an integral the same rule."
            )
    elif any(element.polyset_type != standard for element in elements):
        polysets = [argument.ufl_element().polyset_type for argument in arguments]
        polyset = reduce(lambda a, b: basix.polyset_superset(cell, a, b), polysets, standard)
        points, weights = quadrature_rule(cell, metadata, polyset)
    else:
        return metadata
    rule = {"quadrature_rule": "custom", "quadrature_points": points, "quadrature_weights": weights}
    return metadata | rule


def quadrature_rule(
    cell: basix.CellType,
    metadata: dict[str, Any],
    polyset: basix.PolysetType = basix.PolysetType.standard,
) -> tuple[np.ndarray, np.ndarray]:
    """The points on a reference cell and their weights."""
    scheme = metadata.get("quadrature_rule", "default")
    if cell == basix.CellType.point:
        return np.empty((1, 0)), np.ones(1)
    if scheme == "custom":
        points, weights = metadata["quadrature_points"], metadata["quadrature_weights"]
        return np.array(points, np.float64), np.array(weights, np.float64)
    if scheme == "vertex":
        vertices = basix.geometry(cell)
        return vertices, np.full(len(vertices), basix.cell.volume(cell) / len(vertices))
    rule = basix.quadrature.string_to_type(scheme)
    return basix.make_quadrature(cell, metadata["quadrature_degree"], rule, polyset)


def entity_type(integral: ufl.Integral) -> basix.CellType:
    """The shape of the entities that are integrated over."""
    cell, kind = mesh_of(integral).basix_cell(), integral.integral_type()
    return basix.cell.subentity_types(cell)[_dimension(integral.ufl_domain(), kind)][0]


def _dimension(domain: ufl.Mesh, kind: str) -> int:
    return 0 if kind == "vertex" else domain.topological_dimension - (kind != "cell")


def entities_of(domain: mesh.Mesh, kind: str, tag: int | str, data: Any) -> np.ndarray:
    """One row per entity: its cell, or a cell and local index for each side of the others."""
    topology, integral_type = domain.topology, fem.IntegralType[kind]
    if tag in ("otherwise", "everywhere"):
        found = [fem.compute_integration_domains(integral_type, topology, _all(domain, kind))]
    else:
        tagged = get_integration_domains(integral_type, data, [tag])
        found = [entities for number, entities in tagged if number == tag]
    columns = {"cell": 1, "interior_facet": 4}.get(kind, 2)
    return np.concatenate([[], *map(np.ravel, found)]).astype(np.int64).reshape(-1, columns)


def _all(domain: mesh.Mesh, kind: str) -> np.ndarray:
    topology, dim = domain.topology, _dimension(domain.ufl_domain(), kind)
    if kind != "cell":
        topology.create_connectivity(dim, topology.dim)
        topology.create_connectivity(topology.dim, dim)
    if kind in ("cell", "vertex"):
        return np.arange(topology.index_map(dim).size_local, dtype=np.int32)
    sides = np.diff(topology.connectivity(dim, topology.dim).offsets)
    return np.flatnonzero(sides == (1 if kind == "exterior_facet" else 2)).astype(np.int32)


def cells_in(
    other: mesh.Mesh, domain: mesh.Mesh, entities: np.ndarray, entity_maps: EntityMaps
) -> np.ndarray:
    """For each side of the entities of ``domain``, the cell of ``other`` that is there, or -1."""
    found, topology = entities[:, ::2], domain.topology
    if other.ufl_domain() == domain.ufl_domain():
        return found
    if other.topology.dim < topology.dim:
        topology.create_connectivity(topology.dim, topology.dim - 1)
        facets = topology.connectivity(topology.dim, topology.dim - 1)
        found = facets.array[facets.offsets[found] + entities[:, 1::2]]
    entity_map, inverse = link(other, domain, entity_maps)
    cells = entity_map.sub_topology_to_topology(found.astype(np.int32).ravel(), inverse)
    return np.reshape(cells, found.shape)


def link(
    other: mesh.Mesh, domain: mesh.Mesh, entity_maps: EntityMaps
) -> tuple[mesh.EntityMap, bool]:
    """The map between two meshes, and whether ``other`` is the submesh."""
    ours, theirs = domain.topology._cpp_object, other.topology._cpp_object
    for entity_map in entity_maps:
        ends = (entity_map.topology._cpp_object, entity_map.sub_topology._cpp_object)
        if ends in ((ours, theirs), (theirs, ours)):
            return entity_map, ends[1] is theirs
    raise InputError(
        "The form involves several meshes, and no entity map relates a function's mesh to the one "
        "it is integrated over. Pass entity_maps=[...] with the map that "
        "dolfinx.mesh.create_submesh returned, and integrate over the parent mesh."
    )


def other_meshes(form: ufl.Form | ufl.Integral) -> list[mesh.Mesh]:
    """The meshes of the functions that are not on the mesh of integration."""
    meshes = [f.ufl_function_space().mesh for f in extract_type(form, ufl.classes.FormArgument)]
    own = mesh_of(form).ufl_domain()
    return list({m.ufl_domain(): m for m in meshes if m.ufl_domain() != own}.values())


def _subdomain_data(form: ufl.Form, kind: str) -> Any:
    given = [integral.subdomain_data() for integral in form.integrals_by_type(kind)]
    distinct = {id(data): data for data in given if data is not None}
    if len(distinct) > 1:
        raise InputError(
            f"The form's {MEASURES[kind]} measures have different subdomain_data. Give them all "
            "the same MeshTags, or the same list of (id, entities)."
        )
    data = next(iter(distinct.values()), None)
    dim = _dimension(form.ufl_domain(), kind)
    if isinstance(data, mesh.MeshTags) and data.dim != dim:
        raise InputError(
            f"The subdomain_data of {MEASURES[kind]} tags entities of dimension {data.dim}. "
            f"Give it tags of dimension {dim}."
        )
    return data


def _check_supported(form: ufl.Form) -> None:
    domain = mesh_of(form)
    if len(domain.topology.entity_types[-1]) > 1:
        raise InputError("The mesh has several types of cell. Use a mesh with one.")
    if domain.geometry.x.dtype != np.float64:
        raise InputError(
            "The mesh has single precision, but fxpils assembles in double. Create it with "
            "dtype=np.float64; the network trains in float32 all the same."
        )
    if domain.basix_cell().name in ("prism", "pyramid"):
        raise InputError(
            f"The mesh has {domain.basix_cell().name} cells, which fxpils does not support. Use "
            "tetrahedra or hexahedra."
        )
    if domain.comm.size > 1:
        raise InputError("The mesh is split among several ranks. Create it on MPI.COMM_SELF.")
    for integral in form.integrals():
        if integral.integral_type() not in MEASURES:
            raise InputError(
                f"The form has a {integral.integral_type()} integral, which fxpils does not "
                "support. Write it with dx, ds, dS and dP."
            )
        if integral.integral_type() == "vertex" and (
            other_meshes(integral) or any(e.discontinuous for e in extract_elements(integral))
        ):
            raise InputError(
                "A vertex integral has a function that is discontinuous or on another mesh, which "
                "DOLFINx does not support. Use continuous elements on the mesh of dP."
            )


def _check_undifferentiated(integral: ufl.Integral) -> None:
    for gradient in extract_type(integral, ufl.classes.Grad):
        (function,) = gradient.ufl_operands
        if isinstance(function, ufl.classes.FormArgument) and function.ufl_element().is_quadrature:
            raise InputError(NO_DERIVATIVE)


def _check_other_meshes(integral: ufl.Integral) -> None:
    kind, tdim = integral.integral_type(), integral.ufl_domain().topological_dimension
    for other in other_meshes(integral):
        if other.topology.dim not in (tdim, _dimension(integral.ufl_domain(), kind)):
            raise InputError(
                f"An integral over {MEASURES[kind]} of a mesh of dimension {tdim} has a function "
                f"on a mesh of dimension {other.topology.dim}, which DOLFINx does not support. "
                "Couple a mesh and a submesh of its facets through the parent's ds or dS."
            )
        if other.topology.dim == tdim:
            continue
        # FFCx would read the parent cell's nodes as those of the facet.
        lowered = apply_derivatives(apply_function_pullbacks(integral.integrand()))
        geometry = extract_type(lowered, ufl.classes.GeometricQuantity)
        if other.ufl_domain() in map(ufl.domain.extract_unique_domain, geometry):
            raise InputError(
                f"An integral over the parent's {MEASURES[kind]} needs the geometry of a submesh "
                "of facets, for a derivative, a coordinate or a Piola map, which DOLFINx gets "
                "wrong. Integrate that term over the submesh's own dx."
            )
