"""Forms that between them use all that the batched evaluator supports. Each takes a ``setting``."""

import numpy as np
import ufl
from form_checks import tags
from ufl import avg, div, dot, dS, ds, dx, exp, grad, inner, jump, sin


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
