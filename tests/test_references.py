"""Reference solves against DOLFINx's own: any quadrature, any thread, any kind of argument."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem
from test_problem import newton_by_dolfinx
from torch.testing import assert_close
from ufl import avg, dot, dS, ds, dx, grad

import fxpils as fx

ONE_POINT = {"quadrature_points": np.array([[0.2, 0.3]]), "quadrature_weights": np.array([0.5])}
RULES = {
    "reduced": (dx(degree=1), dx(degree=4)),
    "vertex": (dx(degree=0), dx(scheme="vertex", degree=1)),
    "custom": (dx(metadata={"quadrature_rule": "custom", **ONE_POINT}), dx(degree=2)),
    "boundary": (ds(degree=1), ds(degree=3)),
    "interior": (dS(degree=1), dS(degree=3)),
}


def by_dolfinx(terms):
    """The sum of the terms, each of which is compiled alone."""
    forms = [fem.form(term) for term in terms]
    assemble = [
        fem.assemble_scalar,
        lambda form: fem.assemble_vector(form).array.copy(),
        lambda form: fem.assemble_matrix(form).to_dense(),
    ][forms[0].rank]
    return sum(map(assemble, forms))


@pytest.mark.parametrize("rules", RULES)
def test_a_one_point_rule_beside_another(square, rules):
    s, (first, second) = square(3), RULES[rules]
    side, w = avg if rules == "interior" else ufl.as_ufl, ufl.TrialFunction(s.V)
    s.f.interpolate(lambda x: 1 + 3 * x[0] * x[1])

    def mixed(integrand):
        return [side(integrand) * first, 2 * side(integrand) * second]

    a = [dot(grad(w), grad(s.v)) * dx(degree=2), *mixed(s.f * w * s.v), *mixed(s.k * w * s.v)]
    L, P, M = mixed(s.f * s.v), mixed(s.k * w * s.v), [*mixed(s.f * s.u), *mixed(s.f)]
    varying = {"k": fx.LogNormalField(s.k, 0.3)}
    problem = fx.LinearProblem(sum(a), sum(L), s.u, inputs=varying, P=sum(P))
    inputs = problem.sample(1, seed=0, dtype=torch.float64)
    solution = problem.solve(inputs)
    s.k.x.array[:], s.u.x.array[:] = inputs["k"][0], solution["u"][0]
    matrix, load, system = by_dolfinx(a), by_dolfinx(L), problem.linearize(solution, inputs)
    np.testing.assert_allclose(solution["u"][0], np.linalg.solve(matrix, load), rtol=1e-10)
    np.testing.assert_allclose(system.jacobian.toarray(), matrix, atol=1e-12)
    np.testing.assert_allclose(system.surrogate.jacobian.toarray(), by_dolfinx(P), atol=1e-12)
    residual = problem.residual({"u": s.k}, inputs)["u"][0]
    np.testing.assert_allclose(residual, matrix @ s.k.x.array - load, atol=1e-12)
    assert problem.functional(sum(M))(solution, inputs).item() == pytest.approx(by_dolfinx(M))


def heat(s):
    F = (s.c * (1 + s.u**2) * s.laplace + (s.u - s.f) * s.v) * dx
    inputs = {"f": fx.GaussianField(s.f, 0.3), "c": fx.Uniform(s.c, 1, 2)}
    return F, fx.Problem(F, s.u, [s.wall], inputs, feedback={"f": "u"}, horizon=2)


def test_threads_get_what_one_thread_gets(square):
    def work(problem, loss, seed):
        inputs = problem.sample(2, seed, torch.float64)
        state = {"u": inputs["f"].clone().requires_grad_()}
        return (
            problem.scales["u"].scale,
            problem.trajectory(inputs, 2),
            problem.estimate_error(state, inputs),
            problem.linearize(state, inputs).jacobian.toarray(),
            torch.autograd.grad(loss(state, inputs), state["u"]),
        )

    alone, shared = heat(square())[1], heat(square())[1]
    loss = fx.PreconditionedLoss(alone, "gamg")
    expected = [work(alone, loss, seed) for seed in range(12)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert_close(list(pool.map(lambda seed: work(shared, loss, seed), range(12))), expected)
    finally:
        sys.setswitchinterval(interval)


def test_every_call_takes_what_an_operator_takes(square):
    s = square()
    F, problem = heat(s)
    s.f.interpolate(lambda x: x[0] + x[1] ** 2)
    s.k.interpolate(lambda x: x[1])
    s.c.value = 1.5
    energy = problem.functional(s.c * s.u**2 * dx)

    def results(state, inputs):
        return (
            problem.solve(inputs, state),
            problem.trajectory(inputs, 2),
            problem.residual(state, inputs),
            problem.estimate_error(state, inputs),
            problem.linearize(state, inputs).jacobian.toarray(),
            energy(state, inputs),
        )

    expected = results({"u": s.k.x.array[None]}, {"f": s.f.x.array[None], "c": [[1.5]]})
    assert_close(results({"u": s.k}, {"f": s.f, "c": s.c}), expected)
    formulas = {"u": lambda x: x[1]}, {"f": lambda x: x[0] + x[1] ** 2, "c": 1.5}
    assert_close(results(*formulas), expected)
    assert np.allclose(expected[0]["u"][0], newton_by_dolfinx(F, s.u, [s.wall]))


def test_fixed_dirichlet_data_is_listed(square):
    s = square()
    g = fem.Function(s.V, name="g")
    g.interpolate(lambda x: 3 * x[1] + 7 * x[0])
    bcs = [
        s.wall,
        fem.dirichletbc(g, s.left),
        fem.dirichletbc(293.0, s.right, s.V),
        fem.dirichletbc(s.c, s.right[:1], s.V),
    ]
    problem = fx.Problem(s.laplace * dx, s.u, bcs, {"c": fx.Uniform(s.c, 1, 2)})
    assert problem.held_fixed == ["bcs[1] = Function 'g' (0 to 3)", "bcs[2] = Constant (293)"]
