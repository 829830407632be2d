"""``outputs=``, against DOLFINx's interpolation and assembly."""

import basix.ufl
import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem
from ufl import ds, dx, grad, inner

import fxpils as fx
from tests.form_checks import setting
from tests.test_moving_mesh import close, randomised, scalar


def evaluated(s, outputs):
    inputs = {"k": fx.LogNormalField(s.k, 0.3), "c": fx.Uniform(s.c, 1, 2)}
    F = (s.k * inner(grad(s.u), grad(s.v)) + s.c * inner(s.u, s.v)) * dx
    problem = fx.Problem(F, s.u, [], inputs, outputs=outputs)
    (u, k), s.c.value = randomised(s.u, s.k), 1.5
    return problem, problem.evaluate({"u": u}, {"k": k, "c": 1.5})


def interpolated(expression, space):
    f = fem.Function(space)
    f.interpolate(fem.Expression(expression, space.element.interpolation_points))
    return f.x.array


@pytest.mark.parametrize(
    ("cell", "degree", "own"), [("triangle", 2, 1), ("quadrilateral", 1, 2), ("tetrahedron", 1, 1)]
)
def test_fields_are_interpolated_and_functionals_assembled(cell, degree, own):
    size = 3 if cell == "tetrahedron" else 2
    s = setting(cell, ("Lagrange", 2, (size,)), degree=degree)
    stress = s.k * ufl.sym(grad(s.u))
    peak, forces = ufl.sqrt(inner(stress, stress)), [x * ds(degree=2) for x in stress * s.n]
    symmetric = basix.ufl.element("DG", cell, 1, shape=(size, size), symmetry=True)
    spaces = {
        "stress": (stress, fem.functionspace(s.mesh, symmetric)),
        "smooth": (s.c * s.u, fem.functionspace(s.mesh, ("Lagrange", 1, (size,)))),
        "flux": (s.f * s.u, fem.functionspace(s.mesh, ("RT", 1))),
    }
    others = {"peak": peak, "force": forces, "work": inner(s.u, s.u) * dx, "twice": 2 * s.c}
    _, results = evaluated(s, spaces | others)
    for name, pair in spaces.items():
        close(results[name], interpolated(*pair))
    close(results["peak"], interpolated(peak, fem.functionspace(s.mesh, ("DG", own))))
    close(results["force"], [scalar(force) for force in forces])
    close(results["work"], scalar(others["work"]))
    assert results["work"].shape == (1, 1) and results["twice"].tolist() == [[3.0]]


def test_a_continuous_space_takes_the_mean_of_the_cells_at_a_node():
    s = setting()
    slopes = interpolated(s.f.dx(0), fem.functionspace(s.mesh, ("DG", 0))) * 1.5
    cells = s.V.dofmap.list
    means = np.bincount(cells.ravel(), slopes.repeat(3)) / np.bincount(cells.ravel())
    close(evaluated(s, {"slope": (s.c * s.f.dx(0), s.V)})[1]["slope"], means)


@pytest.mark.parametrize("measure", [1, dx], ids=["field", "functional"])
@pytest.mark.parametrize("root", [ufl.sqrt, lambda x: x**0.5], ids=["sqrt", "power"])
def test_a_magnitude_of_zero_leaves_the_derivatives_finite(root, measure):
    s = setting()
    size = root(s.u**2 + inner(grad(s.u), grad(s.u)))
    problem, results = evaluated(s, {"size": size * measure})
    if measure is dx:
        close(results["size"], [scalar(size * dx)])
    u = torch.zeros(1, s.u.x.array.size, dtype=torch.float64)
    u[0, 0] = 1
    problem.evaluate({"u": u.requires_grad_()}, {"k": 1, "c": 1})["size"].max().backward()
    assert u.grad.isfinite().all() and u.grad.any()


def test_a_solution_may_come_with_its_outputs_as_a_prediction_does():
    problem, _ = evaluated(s := setting(), {"twice": 2 * s.u})
    inputs = {"k": 1, "c": 1}
    prediction = {"u": 3, "twice": 5}
    close(problem.evaluate(prediction, inputs)["twice"], np.full(36, 6))
    assert problem.residual(prediction, inputs)["u"].any()
    with pytest.raises(fx.InputError, match="'u' is missing"):
        problem.estimate_error({"twice": 5}, inputs)


def test_complex_outputs():
    s = setting()
    u = fem.Function(s.V, dtype=np.complex128)
    F = ((1 + 1j) * inner(u, s.v) - inner(s.c, s.v)) * dx
    outputs = {"field": 2j * u, "level": abs(u), "sums": [u * dx, s.c * dx(s.mesh)]}
    problem = fx.Problem(F, u, [], {"c": fx.Uniform(s.c, 1, 2)}, outputs=outputs)
    results, area = problem.evaluate(problem.solve({"c": 2}), {"c": 2}), scalar(1 * dx(s.mesh))
    close(results["field"], np.full(36, 2 + 2j))
    close(results["sums"], [(1 - 1j) * area, 2 * area])
    assert not results["level"].is_complex()
    close(results["level"], np.full(36, np.sqrt(2)))


def test_a_fixed_coefficient_of_an_output_is_frozen():
    s = setting()
    problem, _ = evaluated(s, {"weighted": s.f * s.u})
    s.f.x.array[:] += 1
    with pytest.raises(fx.InputError, match="has changed"):
        problem.evaluate({"u": 1}, {"k": 1, "c": 1})


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (lambda s: [s.u], "by name"),
        (lambda s: {"k": s.u}, "cannot be named 'k'"),
        (lambda s: {"q": s.u * s.v}, "test or trial function"),
        (lambda s: {"q": s.u * s.v * dx}, "'q' should be an integral without test"),
        (lambda s: {"q": inner(grad(s.u), s.n)}, "only facets have"),
        (lambda s: {"q": s.f**2}, "'q' has none of the problem's unknowns or inputs"),
        (lambda s: {"q": (grad(s.u), s.V)}, "space of its own shape"),
        (lambda s: {"q": lambda u: u}, "Give a UFL expression"),
        (lambda s: {"q": [s.u, s.k]}, "Join expressions with ufl.as_vector"),
        (lambda s: {"q": fem.form(s.u * dx)}, "compiled"),
    ],
)
def test_what_is_no_output_is_refused(outputs, message):
    s = setting()
    with pytest.raises(fx.InputError, match=message):
        evaluated(s, outputs(s))
