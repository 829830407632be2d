"""The batched evaluator against DOLFINx's own assembly."""

import basix.ufl
import pytest
import sample_forms as forms
import torch
import ufl
from form_checks import (
    assemble,
    assert_close,
    check,
    discretized,
    positional,
    random_fields,
    setting,
    tags,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from ufl import div, dot, dS, ds, dx, grad, sin

from fxpils.forms.compiler import discretize
from fxpils.forms.measures import fix_quadrature

P1 = basix.ufl.element("P", "triangle", 1)
TAYLOR_HOOD = basix.ufl.mixed_element([basix.ufl.element("P", "triangle", 2, shape=(2,)), P1])
SYMMETRIC = basix.ufl.element("P", "triangle", 1, shape=(2, 2), symmetry=True)
FORMS = [
    (forms.darcy, "triangle", ("P", 1), {}),
    (forms.reaction, "quadrilateral", ("Q", 1), {}),
    (forms.reaction, "triangle", ("P", 2), {"gdim": 3}),
    (forms.heat_step, "interval", ("P", 2), {}),
    (forms.radiation, "interval", ("P", 3), {}),
    (forms.radiation, "tetrahedron", ("P", 4), {}),
    (forms.radiation, "quadrilateral", ("Q", 2), {"degree": 2}),
    (forms.streamline_diffusion, "triangle", ("P", 2), {}),
    (forms.interior_penalty, "interval", ("DG", 1), {}),
    (forms.interior_penalty, "triangle", ("DG", 2), {}),
    (forms.interior_penalty, "tetrahedron", ("DG", 3), {}),
    (forms.interior_penalty, "hexahedron", ("DG", 1), {}),
    (forms.one_sided, "tetrahedron", ("P", 2), {}),
    (forms.upwind, "quadrilateral", ("DG", 0), {}),
    (forms.elasticity, "tetrahedron", ("P", 1, (3,)), {}),
    (forms.hyperelasticity, "quadrilateral", ("Q", 1, (2,)), {}),
    (forms.minimal_surface, "triangle", ("P", 2), {"degree": 2}),
    (forms.navier_stokes, "triangle", TAYLOR_HOOD, {}),
    (forms.tensor_square, "triangle", SYMMETRIC, {}),
    (forms.tensor_square, "triangle", ("DG", 1, (2, 2)), {}),
    (forms.stress_and_pressure, "triangle", basix.ufl.mixed_element([SYMMETRIC, P1]), {}),
    (forms.curvature, "triangle", ("P", 3), {"degree": 2}),
    (forms.subdomains, "triangle", ("P", 1), {}),
    (forms.listed_entities, "triangle", ("P", 2), {}),
    (forms.cell_sizes, "tetrahedron", ("P", 1), {}),
    (forms.math_functions, "interval", ("P", 1), {}),
    (forms.kinks, "triangle", ("P", 1), {}),
    (forms.guarded_root, "triangle", ("P", 1), {}),
    (forms.special_rules, "triangle", ("P", 1), {}),
    (forms.functional, "triangle", ("P", 2), {}),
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


SMOOTH = [*OPERATORS[:4], lambda a, b: ufl.exp(a / 9) * b, lambda a, b: (1 + a**2) ** 0.3 + b]


def expressions(depth, operators=OPERATORS):
    if depth == 0:
        return st.sampled_from(LEAVES)
    operand = expressions(depth - 1, operators)
    return st.builds(
        lambda operator, a, b: lambda s: operator(a(s), b(s)),
        st.sampled_from(operators),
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


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["triangle", "quadrilateral"]),
    st.sampled_from([("Lagrange", 1), ("Lagrange", 2), ("DG", 0)]),
    st.sampled_from([dx, ds]),
    expressions(1, SMOOTH),
    expressions(2, SMOOTH),
)
def test_sparse_terms_have_the_derivatives_of_quadrature_terms(cell, element, measure, a, b):
    s = setting(cell, element)
    square = (s.u + s.k).dx(0) ** 2  # The same at all points of a linear element.
    form = square * ((s.k + a(s)) * s.v + b(s) * s.v.dx(1)) * measure(degree=3)
    point, results = tuple(random_fields(s.varying).values()), []
    for budget in (0, 1000):
        evaluate = positional(discretized(form, s.varying, budget), s.varying)
        value, gradients = torch.autograd.functional.vjp(evaluate, point, point[0])
        results.append(torch.cat([value, *gradients], dim=1))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-10 * results[0].abs().max())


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
