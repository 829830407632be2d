"""The batched evaluator against DOLFINx's own assembly."""

import dataclasses
from types import SimpleNamespace
from unittest import mock

import basix.ufl
import numpy as np
import pytest
import scipy.sparse as sp
import torch
import ufl
from dolfinx import fem, mesh
from hypothesis import given, settings
from hypothesis import strategies as st
from mpi4py import MPI
from ufl import avg, div, dot, dS, ds, dx, exp, grad, inner, jump, sin

from fxpils.discrete import quadrature
from fxpils.discrete.form import MatrixTerm, ScaledTerm
from fxpils.discrete.sparse import SparseTerm
from fxpils.errors import InputError
from fxpils.fem.forms import discretization, discretize, fix_quadrature, term
from fxpils.fem.spaces import values_of


def compile_quickly(form):
    return fem.form(form, jit_options={"cffi_extra_compile_args": ["-O0"]})


@pytest.fixture(autouse=True, scope="module")
def quick_compiler():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(discretization, "compile_form", compile_quickly)
        yield


def make_mesh(cell, degree=1, gdim=None):
    """A few distorted cells. Simplices list their vertices in random order."""
    cell_type, comm, rng = mesh.CellType[cell], MPI.COMM_SELF, np.random.default_rng(0)
    tdim = mesh.cell_dim(cell_type)
    if tdim == 1:
        box = mesh.create_unit_interval(comm, 5)
    elif tdim == 2:
        box = mesh.create_unit_square(comm, 3, 2, cell_type)
    else:
        box = mesh.create_unit_cube(comm, 2, 2, 1, cell_type)
    nodes = fem.functionspace(box, ("Lagrange", degree))
    x, cells = nodes.tabulate_dof_coordinates(), nodes.dofmap.list.copy()
    if degree == 1 and cell in ("triangle", "tetrahedron"):
        cells = rng.permuted(cells, axis=1)
    if cell == "hexahedron":
        cells[::2] = cells[::2, [1, 3, 0, 2, 5, 7, 4, 6]]
    x = (x + 0.05 * np.sin(3 * x[:, [1, 2, 0]] + 2 * x[:, :1] * x[:, 1:2]))[:, : gdim or tdim]
    element = basix.ufl.element("Lagrange", cell, degree, shape=(x.shape[1],))
    return mesh.create_mesh(comm, cells, ufl.Mesh(element), x.copy())


def setting(cell="triangle", element=("Lagrange", 1), **mesh_options):
    """An unknown u, a field k, a number c and a vector b that vary, and a fixed field f."""
    domain = make_mesh(cell, **mesh_options)
    V, K = fem.functionspace(domain, element), fem.functionspace(domain, ("Lagrange", 1))
    s = SimpleNamespace(mesh=domain, V=V, u=fem.Function(V), v=ufl.TestFunction(V))
    s.k, s.f, s.c = fem.Function(K), fem.Function(K), fem.Constant(domain, 1.0)
    s.b = fem.Constant(domain, np.ones(domain.geometry.dim))
    s.f.interpolate(lambda x: 1 + x[0] * x[1])
    s.x, s.n = ufl.SpatialCoordinate(domain), ufl.FacetNormal(domain)
    s.varying = {"u": s.u, "k": s.k, "c": s.c, "b": s.b}
    return s


def tags(domain, dim):
    """Every entity tagged 1, 2 or 3."""
    domain.topology.create_entities(dim)
    entities = np.arange(domain.topology.index_map(dim).size_local, dtype=np.int32)
    return mesh.meshtags(domain, dim, entities, entities % 3 + 1)


def random_fields(varying, batch=2, seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: torch.tensor(rng.uniform(0.2, 0.8, (values_of(x).size, batch))).T
        for name, x in varying.items()
    }


def assemble(form, varying, fields):
    compiled, rows = compile_quickly(form), []
    for i in range(len(fields["u"])):
        for name, coefficient in varying.items():
            values_of(coefficient)[:] = fields[name][i].detach()
        rank = compiled.rank
        rows.append(
            fem.assemble_vector(compiled).array if rank else [fem.assemble_scalar(compiled)]
        )
    return np.array(rows)


def assert_close(actual, expected, tolerance=1e-10):
    assert np.isfinite(expected).all() and abs(expected).max() > 0
    np.testing.assert_allclose(actual.detach(), expected, 0, tolerance * abs(expected).max())


def positional(batched, names):
    return lambda *tensors: batched(dict(zip(names, tensors, strict=True)))


def check(form, varying):
    """Compare the values, the Jacobian's action and its transpose with DOLFINx's."""
    fields, steps = random_fields(varying), random_fields(varying, seed=1)
    residual = assemble(form, varying, fields)

    pinned, directions, terms = fix_quadrature(form), {}, []
    for name, x in varying.items():
        if isinstance(x, fem.Function):
            directions[f"d{name}"] = fem.Function(x.function_space)
            terms.append(ufl.derivative(pinned, x, directions[f"d{name}"]))
        else:
            steps[name] *= 0  # UFL cannot differentiate in a Constant; gradcheck covers those.
    values = fields | {f"d{name}": step for name, step in steps.items()}
    expected = assemble(sum(terms), varying | directions, values)
    point, step = tuple(fields.values()), tuple(steps.values())
    seed = torch.tensor(np.random.default_rng(2).uniform(0.5, 1, expected.shape))

    for budget in (0, 1000):  # With no sparse terms, and with all that are possible.
        with mock.patch.object(term, "_ENTRIES_PER_ROW", budget):
            evaluate = positional(discretize(form, varying), varying)
        assert_close(evaluate(*point), residual)
        assert_close(torch.autograd.functional.jvp(evaluate, point, step)[1], expected)
        _, gradients = torch.autograd.functional.vjp(evaluate, point, seed)
        paired = sum((g * d).sum() for g, d in zip(gradients, step, strict=True))
        assert abs(paired - (seed.numpy() * expected).sum()) < 1e-10 * abs(expected).sum()


def darcy(s):
    return (exp(s.k) * inner(grad(s.u), grad(s.v)) - s.f * s.v) * dx


def reaction(s):
    return darcy(s) + s.u**3 * s.v * dx


def conduction(s):
    return (s.k + s.u**2) * inner(grad(s.u), grad(s.v)) * dx(degree=1)


def heat_step(s):
    return ((s.u - s.k) / s.c * s.v + s.f * inner(grad(s.u), grad(s.v)) - s.c**2 * s.v) * dx


def radiation(s):
    return (s.u**4 - s.k**5) * s.v * ds + s.k * dot(grad(s.u), s.n) * s.v * ds


def streamline_diffusion(s):
    h, speed = ufl.CellDiameter(s.mesh), ufl.sqrt(dot(s.b, s.b))
    strong = dot(s.b, grad(s.u)) - s.k * div(grad(s.u)) - s.f
    return strong * (s.v + h / speed * dot(s.b, grad(s.v))) * dx(degree=3)


def interior_penalty(s):
    flux = avg(exp(s.k) * grad(s.u))
    penalty = sin(jump(s.u) + s.x[0]) * jump(s.v) / avg(ufl.CellDiameter(s.mesh))
    return (penalty - dot(flux, jump(s.v, s.n))) * dS(degree=3)


def one_sided(s):
    return exp(s.u * s.k)("+") * s.v("+") * dS(degree=3) + exp(s.u) * s.v * ds(degree=3)


def upwind(s):
    speed = dot(s.b - s.x, s.n)("+")
    return speed * ufl.conditional(speed > 0, s.u("+"), s.u("-")) * jump(s.v) * dS


def elasticity(s):
    strain = ufl.sym(grad(s.u))
    stress = s.k * (2 * strain + ufl.tr(strain) * ufl.Identity(len(s.u)))
    return inner(stress, ufl.sym(grad(s.v))) * dx - dot(s.b, s.v) * ds


def hyperelasticity(s):
    F = ufl.variable(ufl.Identity(len(s.u)) + 0.05 * grad(s.u))
    energy = s.k * (inner(F, F) / 2 - ufl.ln(ufl.det(F))) + ufl.ln(ufl.det(F)) ** 2
    return inner(ufl.diff(energy, F), grad(s.v)) * dx(degree=2)


def minimal_surface(s):
    return ufl.derivative(ufl.sqrt(s.k + inner(grad(s.u), grad(s.u))) * dx(degree=4), s.u, s.v)


def navier_stokes(s):
    (u, p), (v, q) = ufl.split(s.u), ufl.split(s.v)
    return (inner(grad(u), grad(v)) / s.c + dot(grad(u) * u, v) - p * div(v) - q * div(u)) * dx


def tensor_square(s):
    return inner(s.u * s.u + s.k * ufl.outer(s.b, div(s.u)), s.v) * dx


def stress_and_pressure(s):
    (stress, p), (tau, q) = ufl.split(s.u), ufl.split(s.v)
    return (p * inner(stress, tau) + ufl.det(stress) * q + p * q) * dx


def curvature(s):
    return s.k * inner(grad(grad(s.u)), grad(grad(s.v))) * dx(degree=3)


def subdomains(s):
    cells, facets = tags(s.mesh, 2), tags(s.mesh, 1)
    dx, ds, dS = (
        ufl.Measure(name, s.mesh, subdomain_data=data)
        for name, data in [("dx", cells), ("ds", facets), ("dS", facets)]
    )
    form = sin(s.u) * s.v * (dx((1, 3)) + ds(2)) + s.k * s.v * dx(1) + exp(s.u) * s.v * dx
    return form + avg(s.u) ** 2 * avg(s.v) * dS((2, 3))


def listed_entities(s):
    ds = ufl.Measure("ds", s.mesh, subdomain_data=[(4, np.array([0, 1, 2, 0], np.int32))])
    return (s.u * s.k + s.u) * s.v * ds(4)


def cell_sizes(s):
    names = "Circumradius CellVolume FacetArea MinCellEdgeLength MaxCellEdgeLength"
    names += " MinFacetEdgeLength MaxFacetEdgeLength"
    size = sum(i * getattr(ufl, name)(s.mesh) for i, name in enumerate(names.split(), 1))
    return size * s.k * s.u * s.v * ds


def math_functions(s):
    names = "sqrt exp ln cos sin tan cosh sinh tanh acos asin atan erf"
    total = sum(i * getattr(ufl, name)(s.u) for i, name in enumerate(names.split(), 1))
    return (total + ufl.atan2(s.u, s.k) + s.u**s.k + 2**s.u + s.k / s.u**1.5) * s.v * dx(degree=2)


def kinks(s):
    either = ufl.Or(ufl.And(s.u > 0.4, ufl.Not(s.k <= 0.5)), ufl.eq(s.f, 7))
    total = ufl.conditional(either, s.u, 2) + ufl.sign(s.u - 0.5) + abs(s.u - s.k)
    return (total + ufl.max_value(s.u, 0.5) + 3 * ufl.min_value(s.k, s.u)) * s.v * dx(degree=3)


def guarded_root(s):
    root = ufl.conditional(s.u > 0.5, ufl.sqrt(s.u - 0.5), 0)
    return (root + ufl.conditional(s.x[0] > 0.5, s.u, s.k + 1)) * s.v * dx(degree=3)


def special_rules(s):
    custom = {"quadrature_points": np.array([[0.1, 0.2], [0.5, 0.3]]), "quadrature_rule": "custom"}
    custom["quadrature_weights"] = np.array([0.2, 0.3])
    lumped = {"quadrature_rule": "vertex", "quadrature_degree": 1}
    return exp(s.u) * s.v * (dx(metadata=custom) + ds(metadata=lumped)) + s.u**3 * s.v * dx(
        metadata=lumped
    )


def functional(s):
    return (exp(s.k) * inner(grad(s.u), grad(s.u)) + s.c * s.u + s.f) * dx + s.u * s.k * ds


P1 = basix.ufl.element("P", "triangle", 1)
TAYLOR_HOOD = basix.ufl.mixed_element([basix.ufl.element("P", "triangle", 2, shape=(2,)), P1])
SYMMETRIC = basix.ufl.element("P", "triangle", 1, shape=(2, 2), symmetry=True)
FORMS = [
    (darcy, "triangle", ("P", 1), {}),
    (reaction, "quadrilateral", ("Q", 1), {}),
    (reaction, "triangle", ("P", 2), {"gdim": 3}),
    (heat_step, "interval", ("P", 2), {}),
    (radiation, "interval", ("P", 3), {}),
    (radiation, "tetrahedron", ("P", 4), {}),
    (radiation, "quadrilateral", ("Q", 2), {"degree": 2}),
    (streamline_diffusion, "triangle", ("P", 2), {}),
    (interior_penalty, "interval", ("DG", 1), {}),
    (interior_penalty, "triangle", ("DG", 2), {}),
    (interior_penalty, "tetrahedron", ("DG", 3), {}),
    (interior_penalty, "hexahedron", ("DG", 1), {}),
    (one_sided, "tetrahedron", ("P", 2), {}),
    (upwind, "quadrilateral", ("DG", 0), {}),
    (elasticity, "tetrahedron", ("P", 1, (3,)), {}),
    (hyperelasticity, "quadrilateral", ("Q", 1, (2,)), {}),
    (minimal_surface, "triangle", ("P", 2), {"degree": 2}),
    (navier_stokes, "triangle", TAYLOR_HOOD, {}),
    (tensor_square, "triangle", SYMMETRIC, {}),
    (tensor_square, "triangle", ("DG", 1, (2, 2)), {}),
    (stress_and_pressure, "triangle", basix.ufl.mixed_element([SYMMETRIC, P1]), {}),
    (curvature, "triangle", ("P", 3), {"degree": 2}),
    (subdomains, "triangle", ("P", 1), {}),
    (listed_entities, "triangle", ("P", 2), {}),
    (cell_sizes, "tetrahedron", ("P", 1), {}),
    (math_functions, "interval", ("P", 1), {}),
    (kinks, "triangle", ("P", 1), {}),
    (guarded_root, "triangle", ("P", 1), {}),
    (special_rules, "triangle", ("P", 1), {}),
    (functional, "triangle", ("P", 2), {}),
]


@pytest.mark.parametrize(
    ("form", "cell", "element", "options"), FORMS, ids=[f"{x[0].__name__}-{x[1]}" for x in FORMS]
)
def test_matches_dolfinx(form, cell, element, options):
    s = setting(cell, element, **options)
    check(form(s), s.varying)


LEAVES = [
    lambda s: s.u,
    lambda s: s.k,
    lambda s: s.c,
    lambda s: s.f,
    lambda s: s.b[1],
    lambda s: s.x[0],
    lambda s: s.u.dx(1),
    lambda s: dot(s.b, grad(s.k)),
    lambda s: dot(grad(s.f), grad(s.u)),
]
OPERATORS = [
    lambda a, b: a + b,
    lambda a, b: a - 2 * b,
    lambda a, b: a * b,
    lambda a, b: a / (1 + b**2),
    lambda a, b: sin(a) * b,
    lambda a, b: ufl.max_value(a, b + 0.1),
    lambda a, b: ufl.conditional(a < 0.45, b, -a),
    lambda a, b: dot(ufl.as_vector([a, 1]), ufl.as_vector([3, b])),
]


def expressions(depth):
    if depth == 0:
        return st.sampled_from(LEAVES)
    operand = expressions(depth - 1)
    return st.builds(
        lambda operator, a, b: lambda s: operator(a(s), b(s)),
        st.sampled_from(OPERATORS),
        operand,
        operand | st.sampled_from(LEAVES),
    )


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["triangle", "quadrilateral", "tetrahedron"]),
    st.sampled_from([("Lagrange", 1), ("Lagrange", 2), ("DG", 1)]),
    st.sampled_from([dx, ds, dS]),
    expressions(2),
    expressions(2),
)
def test_generated_forms_match_dolfinx(cell, element, measure, source, flux):
    s = setting(cell, element)
    integrand = (s.u + source(s)) * s.v + flux(s) * s.v.dx(0)
    if measure is dS:
        integrand = integrand("+") + s.k * integrand("-")
    check(integrand * measure(degree=3), s.varying)


def test_blocks_of_a_mixed_function_space():
    s = setting("triangle", ("P", 2, (2,)))
    v, q = ufl.TestFunctions(ufl.MixedFunctionSpace(s.V, s.k.function_space))
    form = (dot(grad(s.u) * s.u, v) - s.k * div(v) + (div(s.u) + s.k**2) * q) * dx
    for block in ufl.extract_blocks(fix_quadrature(form)):
        check(block, s.varying)


def test_plain_measures_mix_with_tagged_ones():
    s = setting()
    tagged = ufl.Measure("ds", s.mesh, subdomain_data=tags(s.mesh, 1))
    fields = random_fields(s.varying)
    expected = assemble(s.u**2 * s.v * tagged + s.k * s.v * tagged(2), s.varying, fields)
    form = s.u**2 * s.v * ds + s.k * s.v * tagged(2)
    assert_close(discretize(form, s.varying)(fields), expected)
    assert_close(torch.tensor(assemble(fix_quadrature(form), s.varying, fields)), expected)


def test_affine_terms_become_matrices():
    s = setting("interval", ("P", 2))
    batched = discretize(heat_step(s), s.varying)
    assert set(map(type, batched.terms)) == {MatrixTerm, ScaledTerm}


def test_polynomials_of_low_order_become_sparse_terms():
    s = setting("triangle", ("DG", 2))
    assert list(map(type, discretize(conduction(s), s.varying).terms)) == [SparseTerm]


@pytest.mark.parametrize("form", [heat_step, conduction, streamline_diffusion, functional])
def test_first_and_second_derivatives_in_every_field(form):
    s = setting("triangle", ("P", 2))
    evaluate = positional(discretize(form(s), s.varying), s.varying)
    point = tuple(x.requires_grad_() for x in random_fields(s.varying).values())
    assert torch.autograd.gradcheck(evaluate, point, fast_mode=True)
    assert torch.autograd.gradgradcheck(evaluate, point, fast_mode=True)


@pytest.mark.parametrize("form", [reaction, conduction, interior_penalty, functional])
def test_chunks_and_single_precision_change_nothing(form, monkeypatch):
    s = setting("triangle", ("DG", 2))
    batched, fields = discretize(form(s), s.varying), random_fields(s.varying, batch=35)

    def value_and_gradient(dtype):
        cast = {name: x.to(dtype).requires_grad_() for name, x in fields.items()}
        with torch.autocast("cpu"):  # A network's lower precision must not reach the form.
            value = batched(cast)
        assert value.dtype == dtype
        return value.detach(), *torch.autograd.grad(value.square().sum(), cast["u"])

    expected = value_and_gradient(torch.float64)
    monkeypatch.setattr(quadrature, "_THREAD_CHUNK", 500)
    monkeypatch.setattr(quadrature, "BATCH_CHUNK", 16)
    monkeypatch.setattr(quadrature, "_KEPT", 2000)
    for actual, reference in zip(value_and_gradient(torch.float32), expected, strict=True):
        assert_close(actual, reference.numpy(), 1e-5)


def test_a_small_domain_far_from_the_origin_keeps_its_digits():
    s = setting("quadrilateral", ("Q", 1))
    form, fields = exp(s.k) * inner(grad(s.u), grad(s.v)) * dx, random_fields(s.varying)
    x = s.mesh.geometry.x
    x[:] = np.round(x * 2**10) / 2**20  # So that the move below is exact.
    expected = assemble(form, s.varying, fields)
    x[:, :2] += 2**22
    assert_close(discretize(form, s.varying)(fields), expected)


def test_other_coefficients_are_frozen_and_left_alone():
    s = setting()
    fields = random_fields(s.varying, batch=1)
    form = darcy(s) + s.c * s.u * s.v * dx
    expected = assemble(form, s.varying, fields)
    batched = discretize(form, {"u": s.u})
    for name, coefficient in s.varying.items():
        np.testing.assert_array_equal(values_of(coefficient), fields[name][0])
        values_of(coefficient)[:] = 0
    s.f.x.array[:] = 0
    assert_close(batched({"u": fields["u"]}), expected)


@pytest.mark.parametrize(
    "boundary_term", [lambda s: s.u, lambda s: s.c * s.u, lambda s: s.u * s.k, lambda s: exp(s.u)]
)
def test_boundary_data_is_supported_on_the_boundary(boundary_term):
    s = setting("triangle", ("P", 2))
    batched = discretize(boundary_term(s) * s.v * ds + s.k**2 * s.v * dx, s.varying)
    boundary = fem.locate_dofs_topological(s.V, 1, mesh.exterior_facet_indices(s.mesh.topology))
    np.testing.assert_array_equal(batched.support("u"), np.sort(boundary))
    np.testing.assert_array_equal(batched.support("k"), np.arange(s.k.x.array.size))
    assert batched.support("b").size == 0


def rebuild(data):
    """A copy through the types that can be saved; any other fails."""
    if dataclasses.is_dataclass(data):
        return type(data)(*(rebuild(getattr(data, x.name)) for x in dataclasses.fields(data)))
    if type(data) in (list, tuple):
        return type(data)(map(rebuild, data))
    if type(data) is dict:
        assert all(type(key) is str for key in data)
        return {key: rebuild(value) for key, value in data.items()}
    assert type(data) in (str, int, float, np.ndarray, sp.csr_array)
    return data


def test_a_batched_form_is_plain_data():
    s = setting("interval", ("P", 2))
    form = heat_step(s) + conduction(s) + math_functions(s)
    batched, fields = discretize(form, s.varying), random_fields(s.varying)
    assert len(set(map(type, batched.terms))) == 4
    assert torch.equal(rebuild(batched)(fields), batched(fields))


def function_in(s, element):
    return fem.Function(fem.functionspace(s.mesh, element))


def tagged_dx(s, dim=2):
    return ufl.Measure("dx", s.mesh, subdomain_data=tags(s.mesh, dim))


REFUSALS = {
    "RT": lambda s: s.u * div(function_in(s, ("RT", 1))) * s.u * s.v * dx,
    "N1E": lambda s: s.u * ufl.TestFunction(fem.functionspace(s.mesh, ("N1curl", 1)))[0] * dx,
    "quadrature element": lambda s: (
        function_in(s, basix.ufl.quadrature_element("triangle", degree=2)) * s.v * dx
    ),
    "complex scalars": lambda s: 1j * s.u * s.v * dx,
    "complex coefficients": lambda s: fem.Function(s.V, dtype=np.complex128) * s.v * dx,
    "vertex integral": lambda s: s.u * s.v * ufl.dP,
    "several meshes": lambda s: setting().u * s.v * dx(s.mesh),
    "BesselJ": lambda s: ufl.bessel_J(1, s.u) * s.v * dx,
    "CellAvg": lambda s: ufl.cell_avg(s.u) * s.u * s.v * dx,
    "not linear in its test function": lambda s: s.u * s.v * dx + s.f * ds,
    "prism": lambda s: 1 * dx(mesh.create_unit_cube(MPI.COMM_SELF, 1, 1, 1, mesh.CellType.prism)),
    "trial function": lambda s: ufl.TrialFunction(s.V) * s.v * dx,
    r"ds\(1\), but no exterior facet": lambda s: s.u * s.v * ds(1),
    r"dx\(9\), but no cell": lambda s: s.u * s.v * tagged_dx(s)((1, 9)),
    "different subdomain_data": lambda s: s.u * s.v * tagged_dx(s)(1) + s.v * tagged_dx(s)(2),
    "dimension 1": lambda s: s.u * s.v * tagged_dx(s, 1)(1),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_what_is_unsupported_is_refused_by_name(name):
    s = setting()
    form = REFUSALS[name](s)
    with pytest.raises(InputError, match=name):
        discretize(form, s.varying)
