"""Where each integral of a form is taken, and to what quadrature degree."""

from typing import Any

import numpy as np
import ufl
from dolfinx import fem, mesh
from dolfinx.fem.forms import get_integration_domains
from ufl.algorithms import estimate_total_polynomial_degree, extract_elements
from ufl.algorithms.apply_integral_scaling import compute_integrand_scaling_factor
from ufl.algorithms.compute_form_data import preprocess_form
from ufl.algorithms.domain_analysis import group_form_integrals

from fxpils.errors import InputError

MEASURES = {"cell": "dx", "exterior_facet": "ds", "interior_facet": "dS"}


def fix_quadrature(form: ufl.Form) -> ufl.Form:
    """The same form, with the quadrature degrees that FFCx would choose for it written in.

    Its parts and its derivatives then use the same points as the whole. Every integral also gets
    the subdomain data of its type, as DOLFINx expects.
    """
    if form.empty():
        return form
    _check_supported(form)
    domain = mesh_of(form)
    data = {kind: _subdomain_data(form, kind) for kind in MEASURES}
    grouped = group_form_integrals(
        preprocess_form(form, complex_mode=False),
        form.ufl_domains(),
        do_append_everywhere_integrals=False,
    )
    integrals = []
    for integral in grouped.integrals():
        kind, metadata = integral.integral_type(), dict(integral.metadata())
        if metadata.get("quadrature_degree", -1) < 0:
            degree = estimate_total_polynomial_degree(integral.integrand())
            _, scaling_degree = compute_integrand_scaling_factor(integral)
            metadata["quadrature_degree"] = int(np.max(np.add(degree, scaling_degree)))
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
    return ufl.Form(integrals)


def mesh_of(form: ufl.Form) -> mesh.Mesh:
    domain = form.ufl_domain()
    return mesh.Mesh(domain.ufl_cargo(), domain)


def entities_of(domain: mesh.Mesh, kind: str, tag: int | str, data: Any) -> np.ndarray:
    """One row per entity: its cell, or a cell and local facet for each side of a facet."""
    topology, integral_type = domain.topology, fem.IntegralType[kind]
    if tag == "otherwise":
        found = [fem.compute_integration_domains(integral_type, topology, _all(topology, kind))]
    else:
        tagged = get_integration_domains(integral_type, data, [tag])
        found = [entities for number, entities in tagged if number == tag]
    columns = {"cell": 1, "exterior_facet": 2, "interior_facet": 4}[kind]
    return np.concatenate([[], *map(np.ravel, found)]).astype(np.int64).reshape(-1, columns)


def _all(topology: mesh.Topology, kind: str) -> np.ndarray:
    if kind == "cell":
        return np.arange(topology.index_map(topology.dim).size_local, dtype=np.int32)
    topology.create_connectivity(topology.dim - 1, topology.dim)
    topology.create_connectivity(topology.dim, topology.dim - 1)
    sides = np.diff(topology.connectivity(topology.dim - 1, topology.dim).offsets)
    return np.flatnonzero(sides == (1 if kind == "exterior_facet" else 2)).astype(np.int32)


def _subdomain_data(form: ufl.Form, kind: str) -> Any:
    given = [integral.subdomain_data() for integral in form.integrals_by_type(kind)]
    distinct = {id(data): data for data in given if data is not None}
    if len(distinct) > 1:
        raise InputError(
            f"The form's {MEASURES[kind]} measures have different subdomain_data. Give them all "
            "the same MeshTags, or the same list of (id, entities)."
        )
    data = next(iter(distinct.values()), None)
    dim = form.ufl_domain().topological_dimension - (kind != "cell")
    if isinstance(data, mesh.MeshTags) and data.dim != dim:
        raise InputError(
            f"The subdomain_data of {MEASURES[kind]} tags entities of dimension {data.dim}. "
            f"Give it tags of dimension {dim}."
        )
    return data


def _check_supported(form: ufl.Form) -> None:
    if len(ufl.domain.extract_domains(form)) > 1:
        raise InputError(
            "The form involves several meshes, which fxpils does not support. Define all of its "
            "functions and measures on one mesh."
        )
    domain = mesh_of(form)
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
                "support. Write it with dx, ds and dS."
            )
        if ufl.algorithms.extract_type(integral, ufl.classes.ComplexValue):
            raise InputError(
                "The form has complex scalars, which fxpils does not support. Write the real and "
                "imaginary parts as two real fields."
            )
    if any(element.has_custom_quadrature for element in extract_elements(form)):
        raise InputError(
            "The form uses a quadrature element, which fxpils does not support. Use a "
            "discontinuous Lagrange element."
        )
