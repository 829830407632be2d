"""Elements other than Lagrange's, submeshes and point terms, against DOLFINx's own assembly."""

import basix
import numpy as np
import pytest
import ufl
from basix.ufl import element, enriched_element, mixed_element, quadrature_element, real_element
from dolfinx import fem, mesh
from form_checks import check, check_assembler, make_mesh, setting, tags
from ufl import avg, curl, div, dP, dS, ds, dx, exp, grad, inner, sin

from fxpils import InputError, point_source
from fxpils.forms.assembly import assemble_matrix, assemble_vector


def function_in(domain, element):
    function = fem.Function(fem.functionspace(domain, element))
    function.x.array[:] = np.random.default_rng(3).uniform(0.2, 0.8, function.x.array.size)
    return function


def enriched(cell, degree):
    return enriched_element([element("P", cell, 1), element("Bubble", cell, degree)])


MINI = basix.ufl.blocked_element(enriched("triangle", 3), (2,))
MIXED = mixed_element([element("P", "tetrahedron", 3), element("N1curl", "tetrahedron", 2)])
LEGENDRE = element("DG", "triangle", 2, lagrange_variant=basix.LagrangeVariant.legendre)
ELEMENTS = [
    ("triangle", 1, ("RT", 1), div),
    ("triangle", 2, ("BDM", 2), div),
    ("triangle", 2, ("N2curl", 2), curl),
    ("quadrilateral", 2, ("RTCF", 2), div),
    ("tetrahedron", 2, ("RT", 2), div),
    ("tetrahedron", 1, ("N1curl", 1), curl),
    ("hexahedron", 2, ("NCE", 2), curl),
    ("tetrahedron", 1, MIXED, grad),
    ("triangle", 1, ("Regge", 1), div),
    ("quadrilateral", 1, ("S", 3, (2,)), div),
    ("triangle", 2, MINI, div),
    ("triangle", 1, ("Bubble", 3), grad),
    ("tetrahedron", 2, ("CR", 1), grad),
    ("triangle", 1, LEGENDRE, grad),
]


@pytest.mark.parametrize(("cell", "degree", "element", "derivative"), ELEMENTS)
def test_elements_in_cells_and_on_facets(cell, degree, element, derivative):
    s = setting(cell, element, degree=degree)
    u, v, f = s.u, s.v, function_in(s.mesh, element)
    form = exp(s.k) * inner(derivative(u + f), derivative(v)) * dx(degree=2)
    if element != ("Bubble", 3):  # It vanishes on facets.
        form += inner(u, f) * inner(u, v) * ds(degree=2)
        form += inner(u("+"), u("-") + f("-")) * inner(u("+"), v("-")) * dS(degree=2)
    check(form, {"u": u, "k": s.k})


def test_mixed_darcy_flow():
    s = setting("triangle", ("RT", 2), degree=2)
    p = function_in(s.mesh, ("DG", 1))
    flux = (exp(s.k) * inner(s.u, s.v) - p * div(s.v)) * dx
    mass = (div(s.u) + p**2) * ufl.TestFunction(p.function_space) * dx
    check(flux, {"u": s.u, "p": p, "k": s.k})
    check_assembler([flux, mass], {"u": s.u, "p": p}, {"k": s.k})


def test_the_parts_of_an_integral_keep_the_rule_of_a_macro_element():
    s = setting("triangle", ("P", 1))
    macro = function_in(s.mesh, ("iso", 1))
    check((macro + s.u**2 * macro) * s.v * dx, {"u": s.u, "m": macro})
    v = ufl.TestFunction(macro.function_space)
    check((s.u + sin(macro)) * v * dx + s.u * macro * v * ds, {"u": s.u, "m": macro})


@pytest.mark.parametrize("cell", ["triangle", "tetrahedron"])
def test_the_parts_of_an_integral_keep_the_rule_of_a_quadrature_element(cell):
    s = setting(cell, ("P", 2), degree=2)
    history = function_in(s.mesh, quadrature_element(cell, (2,), degree=2))
    fixed = function_in(s.mesh, quadrature_element(cell, degree=2))
    form = (s.u * exp(s.x[0]) + history[0] + fixed * sin(history[1] * s.u)) * s.v * dx
    check(form + s.u**2 * s.v * ds, {"u": s.u, "h": history})
    tau = ufl.TestFunction(history.function_space)
    update = (inner(history, tau) - s.u.dx(0) ** 2 * tau[1]) * dx
    check_assembler([form, update], {"u": s.u, "h": history}, {})


def test_a_quadrature_element_in_a_mixed_one():
    both = mixed_element([element("P", "triangle", 1), quadrature_element("triangle", degree=3)])
    s = setting("triangle", both)
    check((s.u[0].dx(0) * s.u[1] * s.v[0] + exp(s.u[0]) * s.v[1]) * dx, {"u": s.u})


@pytest.mark.parametrize(("cell", "shape"), [("triangle", ()), ("tetrahedron", (2,))])
def test_real_elements(cell, shape):
    s = setting(cell, real_element(cell, shape), degree=2)
    q, size = ufl.TestFunction(s.k.function_space), inner(s.u, s.u)
    form = sin(s.k) * inner(s.u, s.v) * (dx(degree=2) + ds) + s.k * inner(s.u, avg(s.v)) * dS
    check(form, {"u": s.u, "k": s.k})
    check_assembler([form, (size * s.k + s.k) * q * dx], {"u": s.u, "k": s.k}, {})


def test_a_continuous_function_needs_no_restriction():
    s = setting()
    form = (s.u + s.u**2) * avg(s.v) * dS
    check(form, {"u": s.u})
    check_assembler([form], {"u": s.u}, {})


@pytest.mark.parametrize(("cell", "element"), [("triangle", "P"), ("tetrahedron", "N1curl")])
def test_a_submesh_of_cells(cell, element):
    s = setting(cell, (element, 2), degree=2)
    regions = tags(s.mesh, s.mesh.topology.dim)
    part, to_parent, *_ = mesh.create_submesh(
        s.mesh, regions.dim, regions.indices[regions.values < 3]
    )
    w, f = function_in(part, (element, 2)), function_in(part, ("P", 1))
    z, varying = ufl.TestFunction(w.function_space), {"u": s.u, "w": w}
    inside = ufl.Measure("dx", s.mesh, subdomain_data=regions, metadata={"quadrature_degree": 2})
    outer = inner(w, w) * inner(s.u, s.v) * (inside((1, 2)) + ds(s.mesh, degree=2))
    outer += f * inner(w, s.v) * inside + f * inner(s.u, w) * inner(w, s.v) * dx(part, degree=2)
    own = inner(s.u, w) * inner(w.dx(0), z) * inside(1) + inner(s.u, z) * dx(part, degree=2)
    own += inner(s.u("-"), w("-")) * inner(s.u("+"), z("+")) * dS(s.mesh, degree=2)
    check(outer, varying, [to_parent])
    check(own, varying, [to_parent])
    check_assembler([outer, own], varying, {}, [to_parent])


@pytest.mark.parametrize("cell", ["interval", "triangle", "tetrahedron", "hexahedron"])
def test_a_submesh_of_all_facets(cell):
    s = setting(cell, ("DG", 1), degree=2)
    dim, count = s.mesh.topology.dim - 1, s.mesh.ufl_cell().num_facets
    skeleton, to_parent, *_ = mesh.create_submesh(s.mesh, dim, tags(s.mesh, dim).indices)
    trace = function_in(skeleton, ("DG", min(dim, 1)))
    pairs = np.array(list(np.ndindex(len(s.mesh.geometry.dofmaps[0]), count)), np.int32)
    around = ufl.Measure("ds", s.mesh, subdomain_data=[(1, pairs.ravel())])(1, degree=3)
    z, varying = ufl.TestFunction(trace.function_space), {"u": s.u, "trace": trace}
    form = (trace + s.u * trace**2) * z * around + exp(s.u("-")) * z("+") * dS(s.mesh, degree=3)
    check(form, varying, [to_parent])


def test_a_multiplier_on_a_part_of_the_boundary():
    s = setting("triangle", ("P", 2, (2,)), degree=2)
    s.mesh.topology.create_connectivity(1, 2)
    facets = mesh.exterior_facet_indices(s.mesh.topology)[::2].copy()
    edge, to_parent, *_ = mesh.create_submesh(s.mesh, 1, facets)
    multiplier = function_in(edge, ("P", 2))
    mu, unknowns = ufl.TestFunction(multiplier.function_space), {"u": s.u, "m": multiplier}
    marked = ufl.Measure("ds", s.mesh, subdomain_data=mesh.meshtags(s.mesh, 1, facets, 1))
    force = (multiplier + multiplier**2) * s.v[0] * ds(s.mesh) + inner(s.u, s.v) * dx
    gap, own = (s.u[0] + s.u[1] ** 2) * mu, s.c * multiplier.dx(0) ** 2 * mu * dx(edge)
    check(force, unknowns, [to_parent])
    check(gap * marked(1), unknowns, [to_parent])
    check_assembler([force, gap * ds(s.mesh) + own], unknowns, {"c": s.c}, [to_parent])
    everywhere, there = (assemble_vector(gap * x, [to_parent]) for x in (ds(s.mesh), marked(1)))
    np.testing.assert_array_equal(everywhere, there)
    with pytest.raises(InputError, match="entity_maps="):
        assemble_matrix(ufl.TrialFunction(s.V)[0] * mu * marked(1))


@pytest.mark.parametrize("cell", ["quadrilateral", "tetrahedron"])
def test_vertex_integrals(cell):
    s = setting(cell, ("P", 2), degree=2)
    marked = ufl.Measure("dP", s.mesh, subdomain_data=tags(s.mesh, 0))
    form = (s.k + s.u.dx(0) * exp(s.u * s.x[0])) * s.v * marked(2) + s.u**3 * s.v * marked
    check(form, {"u": s.u, "k": s.k})
    check(s.u**2 * dP, {"u": s.u})


@pytest.mark.parametrize(
    ("cell", "degree", "element"),
    [("triangle", 2, MINI), ("hexahedron", 2, ("Q", 1, (2,))), ("tetrahedron", 1, ("RT", 2))],
)
def test_a_point_source_evaluates_the_test_function(cell, degree, element):
    domain = make_mesh(cell, degree)
    v, tdim = function_in(domain, element), domain.topology.dim
    cells, strengths = np.array([0, 3, 3], np.int32), [2, -1, 0.5]
    places = np.random.default_rng(0).uniform(0.1, 0.3, (3, 1, tdim))
    nodes = domain.geometry.x[domain.geometry.dofmaps[0][cells], :tdim]
    points = np.vstack(list(map(domain.geometry.cmaps[0].push_forward, places, nodes, strict=True)))
    exact = [fem.Expression(v[1], x).eval(domain, cells[[i]]).item() for i, x in enumerate(places)]
    delta = point_source(v.function_space, points, strengths)
    total = fem.assemble_scalar(fem.form(delta * v[1] * dx))
    assert total == pytest.approx(np.dot(strengths, exact), rel=1e-10)


@pytest.mark.parametrize(
    ("element", "points", "strengths", "message"),
    [
        (("P", 1), [0.5, 0.5, 0.5], 1, "finite coordinates"),
        (("P", 1), [0.5, 0.5], [1, 2], "strengths"),
        (("P", 1), [5, 5], 1, "outside the mesh"),
        (("RT", 1), [0.5, 0.5], 1, "polynomials"),
    ],
)
def test_bad_point_sources_are_refused(element, points, strengths, message):
    with pytest.raises(InputError, match=message):
        point_source(fem.functionspace(make_mesh("triangle", 2), element), points, strengths)
