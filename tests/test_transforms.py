"""Operators, sensors and functionals under copying, ``torch.func`` and in float64."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem
from operators import diffusion, flow, square, surveyed
from scipy.optimize import minimize
from torch import nn
from torch.testing import assert_close

import fxpils as fx

NETWORKS = {
    "lattice": lambda problem: fx.LatticeNet(problem, width=4, depth=1),
    "fno": lambda problem: fx.FNO(problem, modes=2, width=4, depth=1),
    "gaot": lambda problem: fx.GAOT(problem, side=2, channels=2, width=4, depth=2, heads=1),
    "deeponet": lambda problem: fx.DeepONet(problem, sensors=3, width=4, depth=1, basis=2),
}


def assert_transforms_agree(function, x, forward=True):
    """Against plain autograd, for a function of one sample."""
    jacobian = torch.autograd.functional.jacobian(function, x[0])
    assert jacobian.abs().max() > 0
    assert_close(torch.func.jacrev(function)(x[0]), jacobian)
    if forward:
        assert_close(torch.func.jacfwd(function)(x[0]), jacobian)
    gradients = torch.func.vmap(torch.func.grad(lambda row: function(row).sum()))(x)
    assert_close(gradients[0], jacobian.sum(dim=0))
    with torch.no_grad():
        assert_close(torch.func.vmap(function)(x), torch.stack([function(row) for row in x]))


@pytest.mark.parametrize("network", NETWORKS)
def test_an_operator_is_copied_pickled_and_transformed(network):
    problem = diffusion()
    operator, inputs = surveyed(problem, NETWORKS[network]), problem.sample(1, 0, torch.float64)
    c = torch.tensor([[0.3, -0.2], [0.1, 0.5]], dtype=torch.float64)
    forward = network != "gaot"  # torch's attention has no forward derivative.
    assert_transforms_agree(lambda c: operator(inputs | {"c": c})["u"][0], c, forward)
    for clone in copy.deepcopy(operator), pickle.loads(pickle.dumps(operator)):
        assert_close(clone(inputs), operator(inputs), rtol=0, atol=0)


def test_inputs_are_checked_under_a_transform():
    operator, inputs = surveyed(diffusion()), diffusion().sample(1, seed=0)
    mapped = torch.func.vmap(torch.func.grad(lambda E: operator(inputs | {"E": E})["u"].sum()))
    with pytest.raises(fx.RangeError, match="'E' of sample 1"):
        mapped(torch.tensor([2e11, 200]))
    with pytest.raises(fx.InputError, match="'E' is NaN"):
        mapped(torch.tensor([2e11, torch.nan]))


@pytest.mark.parametrize("degree", [2, 8])
def test_sensors_and_functionals_are_transformed(degree):
    problem = flow()
    w, inputs = problem.unknowns["w"], problem.sample(1, 0, torch.float64)
    measure = fx.sensors(w, [[0.3, 0.4]])
    total = problem.functional(ufl.sin(w[0]) * ufl.grad(w)[1, 0] ** 2 * ufl.dx(degree=degree))
    rng = np.random.default_rng(0)
    basis, x = (torch.tensor(rng.normal(size=s)) for s in [(3, problem.signature.size), (2, 3)])
    assert_transforms_agree(lambda a: measure(a[None] @ basis)[0], x)
    assert_transforms_agree(lambda a: total({"w": a[None] @ basis}, inputs), x)


@pytest.mark.parametrize("network", NETWORKS)
def test_float64_inputs_are_computed_in_float64(network):
    operator = surveyed(diffusion(), NETWORKS[network])
    inputs = diffusion().sample(3, 0, torch.float64)
    exact = copy.deepcopy(operator).double()(inputs)
    assert_close(operator(inputs), exact, rtol=1e-11, atol=1e-11)
    assert {weight.dtype for weight in operator.parameters()} == {torch.float32}


def test_scipy_finds_an_input_by_differences():
    operator, inputs = surveyed(diffusion()), diffusion().sample(1, 0, torch.float64)

    def predict(c):
        return operator(inputs | {"c": c})["u"].numpy()

    target = predict(np.array([0.4, -0.3]))
    first = np.square(predict(np.zeros(2)) - target).sum()
    found = minimize(
        lambda c: np.square(predict(c) - target).sum() / first, [0, 0], bounds=[(-1, 1)] * 2
    )
    assert found.x == pytest.approx([0.4, -0.3], abs=1e-3)


def test_threads_predict_in_different_precisions():
    operator = surveyed(diffusion())
    cases = [diffusion().sample(2, 0, dtype) for dtype in (torch.float32, torch.float64)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(operator, 20 * cases)), 20 * [*map(operator, cases)])


def test_a_network_that_insists_on_float32_takes_float64_inputs():
    class Narrow(nn.Linear):
        def forward(self, inputs):
            return {"u": super().forward(inputs["g"].float())}

    operator = surveyed(diffusion(), lambda _: Narrow(81, 81))
    wide, narrow = (diffusion().sample(2, 0, dtype) for dtype in (torch.float64, torch.float32))
    assert_close(operator(wide)["u"].float(), operator(narrow)["u"])


@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_a_solution_beyond_float32_comes_in_float64(unit):
    def predicted(unit):
        V = fem.functionspace(square(), ("P", 1))
        u, f, v = fem.Function(V, name="u"), fem.Function(V), ufl.TestFunction(V)
        F = (fem.Constant(V.mesh, 1 / unit) * u - f) * v * ufl.dx
        problem = fx.Problem(F, u, inputs={"f": fx.GaussianField(f, 0.3, std=unit)})
        return surveyed(problem)(problem.sample(2, seed=0))["u"].double() / unit**2

    assert_close(predicted(unit), predicted(1.0), rtol=1e-4, atol=1e-5)
