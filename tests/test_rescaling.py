"""Other units for each field, each equation and the mesh, and another origin, change nothing."""

from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import basix.ufl
import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
from form_checks import make_mesh
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from mpi4py import MPI
from ufl import div, dot, grad, inner

import fxpils as fx
from fxpils.forms.spaces import mesh_nodes
from fxpils.solvers import factorisation

pytestmark = pytest.mark.filterwarnings("ignore:.*barely beats")
SENSORS = np.random.default_rng(0).random((20, 2))


@dataclass(frozen=True)
class Units:
    """The decimal logarithms of the factors, and the mesh's offset in its widths."""

    fields: tuple[float, float] = (0, 0)
    equations: tuple[float, float] = (0, 0)
    source: float = 0
    length: float = 0
    offset: float = 0


def written_in(units, elements, mixed=False):
    """The pieces of a problem on the unit square; ``a``, ``b``, ``f`` and ``h`` undo the units."""
    grid = mesh.create_unit_square(MPI.COMM_SELF, 4, 4)
    elements = [basix.ufl.element("P", "triangle", degree, shape=s) for degree, s in elements]
    if mixed:
        W = fem.functionspace(grid, basix.ufl.mixed_element(elements))
        unknowns, spaces = [fem.Function(W, name="w")], [W.sub(0), W.sub(1)]
        fields, tests = ufl.split(unknowns[0]), ufl.TestFunctions(W)
    else:
        spaces = [fem.functionspace(grid, element) for element in elements]
        unknowns = fields = [fem.Function(V, name=n) for V, n in zip(spaces, "ab", strict=True)]
        tests = [ufl.TestFunction(V) for V in spaces]
    walls = mesh.locate_entities_boundary(grid, 1, lambda x: x[0] > -1)
    left = mesh.locate_entities_boundary(grid, 1, lambda x: x[0] < 1e-9)
    width = 10.0**units.length
    grid.geometry.x[:, :2] = width * (grid.geometry.x[:, :2] + units.offset)

    def factor(exponent):
        return fem.Constant(grid, 10.0**exponent)

    def held(index, value, everywhere=False):
        V, data = (
            spaces[index],
            fem.Function(spaces[index].collapse()[0] if mixed else spaces[index]),
        )
        data.x.array[:] = value * 10.0 ** units.fields[index]
        pair = (V, data.function_space) if mixed else V
        dofs = fem.locate_dofs_topological(pair, 1, walls if everywhere else left)
        return fem.dirichletbc(data, dofs, V if mixed else None)

    source = fem.Function(fem.functionspace(grid, ("Lagrange", 1)))
    a, b = (field / factor(e) for field, e in zip(fields, units.fields, strict=True))
    v, w = (test * factor(e) for test, e in zip(tests, units.equations, strict=True))
    s = SimpleNamespace(a=a, b=b, v=v, w=w, f=source / factor(units.source), held=held)
    s.h, s.dx = factor(units.length), ufl.dx(degree=4)
    s.unknowns, s.spaces, s.factor = unknowns, spaces, factor
    s.inputs = {"f": fx.SineSeries(source, 2, amplitude=10.0**units.source)}
    s.diffusion = lambda u, v: s.h**2 * inner(grad(u), grad(v))
    return s


def reacting(units):
    """Nonlinear scalars in a mixed element, coupled both ways."""
    s = written_in(units, [(1, ()), (1, ())], mixed=True)
    F = (1 + s.a**2) * s.diffusion(s.a, s.v) - (10 * s.f + s.a * s.b) * s.v
    F += s.diffusion(s.b, s.w) + ufl.exp(s.a) * s.b * s.w
    return fx.Problem(F * s.dx, s.unknowns, [s.held(0, 0), s.held(1, 1)], s.inputs)


def separate(units):
    s = written_in(units, [(1, ()), (1, ())])
    F = [s.diffusion(s.a, s.v) - s.f * s.v, s.diffusion(s.b, s.w) + (s.b - s.f) * s.w]
    return fx.Problem([f * s.dx for f in F], s.unknowns, [s.held(0, 0)], s.inputs)


def enclosed(units, still=False):
    """A saddle point with a gauge. Under a uniform force, the fluid is ``still``."""
    s = written_in(units, [(2, (2,)), (1, ())])
    momentum = s.diffusion(s.a, s.v) - s.h * s.b * div(s.v) - s.f * s.v[1]
    F = [momentum * s.dx, -s.h * s.w * div(s.a) * s.dx]
    if still:
        size = 10.0**units.source
        s.inputs = {"f": fx.Uniform(s.inputs["f"].target, size, 2 * size)}
    return fx.Problem(F, s.unknowns, [s.held(0, 0, everywhere=True)], s.inputs)


def stepping(units):
    """A time step of a closed body, whose state drives a second field but not the reverse."""
    s = written_in(units, [(1, ()), (1, ())])
    old = fem.Function(s.spaces[0])
    F = [
        (s.a - old / s.factor(units.fields[0])) * s.v + 0.05 * s.diffusion(s.a, s.v),
        s.diffusion(s.b, s.w) - s.h * dot(grad(s.a), ufl.as_vector([1, 2])) * s.w,
    ]
    size = 10.0 ** units.fields[0]
    inputs = {"f": fx.SineSeries(old, 2, amplitude=size, mean=size)}
    return fx.Problem(
        [f * s.dx for f in F], s.unknowns, [s.held(1, 0)], inputs, feedback={"f": "a"}, horizon=2
    )


def observed(make, units):
    """What a user sees of a problem, taken back to the plain units."""
    problem = make(units)
    signature, inputs = problem.signature, problem.sample(2, seed=0, dtype=torch.float64)
    parts, factors = signature.stacked_parts(), torch.ones(signature.size, dtype=torch.float64)
    for part, exponent in zip(parts, units.fields, strict=True):
        factors[part.dofs] = 10.0**exponent
    stacked = signature.stack(problem.solve(inputs))
    wrong = signature.unstack(stacked * (1 + 0.02 * torch.arange(signature.size).cos()))
    name, function = next(iter(problem.unknowns.items()))
    sensors = fx.sensors(function, 10.0**units.length * (SENSORS + units.offset))
    return problem, {
        "solution": [(stacked / factors)[:, part.dofs] for part in parts],
        "scales": [problem.scales[p.name].scale / factors[p.dofs[0]].numpy() for p in parts],
        "gauges": [c.gauge is not None for c in signature.constraints.values()],
        "sensors": [sensors(signature.unstack(stacked / factors)[name])],
        "estimates": list(problem.estimate_error(wrong, inputs).values()),
    }


def trained(problem):
    return fx.train(problem, "lattice", steps=40, test_samples=8, quiet=True).metrics["test_error"]


@cache
def plain(make):
    problem, seen = observed(make, Units())
    return seen, trained(problem)


def assert_same(seen, expected):
    for key, values in expected.items():
        for ours, theirs in zip(seen[key], values, strict=True):
            size, tolerance = np.abs(np.asarray(theirs)).max(), 0.02 if key == "estimates" else 1e-7
            np.testing.assert_allclose(ours, theirs, 0, tolerance * size, err_msg=key)


exponents = st.integers(-20, 20)
pairs = st.tuples(exponents, exponents)
any_units = st.builds(Units, pairs, pairs, exponents, st.integers(-6, 6), st.sampled_from([1e5, 0]))
PHASES = Phase.explicit, Phase.generate  # Shrinking would take minutes.
EXTREMES = Units((20, -20), (20, -20), 20, 6, 1e5), Units((20, -20), (-20, 20), -20, -6, 1e5)


@pytest.mark.parametrize("make", [reacting, separate, enclosed, stepping])
@settings(max_examples=8, derandomize=True, database=None, deadline=None, phases=PHASES)
@given(any_units)
@example(EXTREMES[0])
@example(EXTREMES[1])
def test_solves_gauges_sensors_and_estimates_follow(make, units):
    assert_same(observed(make, units)[1], plain(make)[0])


@pytest.mark.parametrize("make", [reacting, separate, enclosed, stepping])
@settings(max_examples=3, derandomize=True, database=None, deadline=None, phases=PHASES)
@given(any_units)
@example(EXTREMES[0])
@example(EXTREMES[1])
def test_reported_errors_follow(make, units):
    assert trained(make(units)) == pytest.approx(plain(make)[1], rel=0.05)


@pytest.mark.parametrize("units", EXTREMES)
def test_a_linear_step_on_modes_is_exact_in_any_units(units):
    metrics = fx.train(stepping(units), "stepper", steps=40, test_samples=8, quiet=True).metrics
    assert max(metrics["test_error"].values()) < 1e-5


@pytest.mark.parametrize("make", [reacting, separate, enclosed, stepping])
@pytest.mark.parametrize("units", EXTREMES)
def test_iterative_solves_follow(make, units, monkeypatch):
    expected = plain(make)[0]["solution"]
    monkeypatch.setattr(factorisation, "LARGEST_FACTORISATION", {2: 0})
    assert_same(observed(make, units)[1], {"solution": expected})


@pytest.mark.parametrize("units", [Units(), *EXTREMES])
def test_a_fluid_at_rest_has_no_velocity_and_a_scale_from_its_forces(units):
    def still(units):
        return enclosed(units, still=True)

    problem, seen = observed(still, units)
    assert not seen["solution"][0].any()
    height = problem.signature.unknowns["b"].parts[0].nodes.points[:, 1] / 10.0**units.length
    weight = problem.sample(2, 0, torch.float64)["f"][:, :1].numpy() / 10.0**units.source
    np.testing.assert_allclose(
        seen["solution"][1][..., 0], weight * (height - units.offset - 0.5), atol=1e-9
    )
    assert_same(seen, {"scales": observed(still, Units())[1]["scales"]})
    assert seen["estimates"][0].max() == 0


@pytest.mark.parametrize("cell, degree", [("tetrahedron", 2), ("hexahedron", 1)])
def test_features_and_sensors_of_a_distorted_solid_follow(cell, degree):
    def seen(width, offset):
        grid = make_mesh(cell, degree)
        nodes = mesh_nodes(grid)
        place = nodes.basis(np.array([[0.1, 0.2, 0.6]]))[0]
        points = width * (place @ nodes.points[nodes.cells] + offset)
        grid.geometry.x[:] = width * (grid.geometry.x + offset)
        V = fem.functionspace(grid, ("Lagrange", degree))
        u, v, c = fem.Function(V), ufl.TestFunction(V), fem.Constant(grid, 1.0)
        wall = fem.dirichletbc(0.0, V.dofmap.list[0, :3], V)
        problem = fx.Problem((u - c) * v * ufl.dx, u, [wall], {"c": fx.Uniform(c, 1, 2)})
        values = np.cos(np.arange(u.x.array.size))
        measured = fx.sensors(u, points)(torch.tensor(values)[None])[0]
        np.testing.assert_allclose(measured, values[V.dofmap.list] @ place, atol=1e-6)
        return problem.signature.features["u"]

    np.testing.assert_allclose(seen(1e-6, 1e5), seen(1, 0), atol=1e-4)
