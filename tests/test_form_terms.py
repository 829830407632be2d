"""The terms that a form is split into, their derivatives, precision and storage."""

import dataclasses

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from dolfinx import fem, mesh
from form_checks import (
    assemble,
    assert_close,
    discretized,
    positional,
    random_fields,
    setting,
)
from sample_forms import (
    conduction,
    darcy,
    functional,
    heat_step,
    interior_penalty,
    math_functions,
    reaction,
    streamline_diffusion,
)
from ufl import ds, dx, exp, grad, inner

from fxpils.core import residual
from fxpils.core.residual import MatrixTerm, ScaledTerm, SparseTerm
from fxpils.forms import terms
from fxpils.forms.assembly import values_of
from fxpils.forms.compiler import discretize


def test_affine_terms_become_matrices():
    s = setting("interval", ("P", 2))
    batched = discretize(heat_step(s), s.varying)
    assert set(map(type, batched.terms)) == {MatrixTerm, ScaledTerm}


def test_polynomials_of_low_order_become_sparse_terms():
    s = setting("triangle", ("DG", 2))
    assert list(map(type, discretize(conduction(s), s.varying).terms)) == [SparseTerm]


def test_smooth_terms_become_sparse_unless_the_mesh_is_large(monkeypatch):
    s = setting()
    assert list(map(type, discretize(darcy(s), s.varying).terms)) == [SparseTerm]
    monkeypatch.setattr(terms, "_MOST_ENTRIES", 100)
    assert list(map(type, discretize(darcy(s), s.varying).terms)) == [residual.QuadratureTerm]


@pytest.mark.parametrize("form", [heat_step, darcy, conduction, streamline_diffusion, functional])
def test_first_and_second_derivatives_in_every_field(form):
    s = setting("triangle", ("P", 2))
    evaluate = positional(discretize(form(s), s.varying), s.varying)
    point = tuple(x.requires_grad_() for x in random_fields(s.varying).values())
    assert torch.autograd.gradcheck(evaluate, point, fast_mode=True)
    assert torch.autograd.gradgradcheck(evaluate, point, fast_mode=True)


@pytest.mark.parametrize("form", [darcy, reaction, conduction, interior_penalty, functional])
@pytest.mark.parametrize("degree", [1, 2])
def test_chunks_and_single_precision_change_nothing(form, degree, monkeypatch):
    s = setting("triangle", ("DG", degree))
    batched, fields = discretize(form(s), s.varying), random_fields(s.varying, batch=35)

    def value_and_gradient(dtype):
        cast = {name: x.to(dtype).requires_grad_() for name, x in fields.items()}
        with torch.autocast("cpu"):  # A network's lower precision must not reach the form.
            value = batched(cast)
        assert value.dtype == dtype
        return value.detach(), *torch.autograd.grad(value.square().sum(), cast["u"])

    expected = value_and_gradient(torch.float64)
    monkeypatch.setattr(residual, "_THREAD_CHUNK", 500)
    monkeypatch.setattr(residual, "_SAMPLES_AT_ONCE", 16)
    monkeypatch.setattr(residual, "_FEW_DOFS", 0)
    monkeypatch.setattr(residual, "_KEPT", 2000)
    for actual, reference in zip(value_and_gradient(torch.float32), expected, strict=True):
        assert_close(actual, reference.numpy(), 1e-5)


@pytest.mark.parametrize("form", [darcy, reaction, conduction, interior_penalty])
def test_a_backward_pass_can_be_repeated_and_leaves_the_fields_alone(form):
    s = setting("triangle", ("DG", 2))
    fields = {name: x.requires_grad_() for name, x in random_fields(s.varying).items()}
    total = discretize(form(s), s.varying)(fields).square().sum()
    first, second = (torch.autograd.grad(total, fields["u"], retain_graph=True)[0] for _ in "12")
    assert torch.equal(first, second)
    assert all(torch.equal(x, fields[name]) for name, x in random_fields(s.varying).items())


def test_a_fractional_power_and_its_derivatives_are_zero_at_zero():
    s = setting()
    u = torch.zeros(1, s.u.x.array.size, dtype=torch.float64, requires_grad=True)
    total = discretize(s.u**2.5 * s.v * dx, {"u": s.u})({"u": u}).sum()
    (plain,) = torch.autograd.grad(total, u, retain_graph=True)
    (first,) = torch.autograd.grad(total, u, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), u)
    assert total == 0 and not (plain.any() or first.any() or second.any())


@pytest.mark.parametrize("budget", [0, 1000])
def test_a_power_of_zero_does_not_depend_on_its_exponent(budget):
    s = setting()
    u, c = torch.zeros(1, s.u.x.array.size).double(), torch.tensor([[1.5]]).double()
    power = discretized(s.u**s.c * s.v * dx(degree=2), {"u": s.u, "c": s.c}, budget)
    total = power({"u": u, "c": c.requires_grad_()}).sum()
    assert torch.autograd.grad(total, c)[0] == 0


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
