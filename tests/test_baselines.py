"""PINO, PI-DeepONet, the energy loss and the last-layer preconditioner."""

from functools import cache

import numpy as np
import pytest
import torch
import ufl
from torch.func import jacrev, vmap

import fxpils as fx
from fxpils import DeepONet, Operator, baselines
from fxpils.problems.paper import BENCHMARKS

pytestmark = pytest.mark.filterwarnings("ignore:Training failed")


@cache
def built(name, nodes=9):
    size = {"size": 0.25} if name == "stokes" else {"nodes": nodes}
    return BENCHMARKS[name].make_problem(modes=2, **size)


def select(loss, name, model=None):
    return baselines.select(loss, built(name), model, equation=BENCHMARKS[name].equation)


def points_of(problem):
    return torch.tensor(problem.unknowns["u"].function_space.tabulate_dof_coordinates()[:, :2])


def test_pino_is_second_order():
    def residual(nodes):
        problem = built("poisson", nodes)
        u = (np.pi * points_of(problem)).sin().prod(dim=1)[None]
        loss = baselines.DifferenceLoss(problem, BENCHMARKS["poisson"].equation)
        return loss.per_sample({"u": u}, {"f": 2 * np.pi**2 * u}).sqrt().item()

    assert residual(17) / residual(33) == pytest.approx(4, rel=0.05)


def test_the_strong_form_of_allen_cahn_nearly_vanishes_at_its_discrete_solution():
    problem = built("allen-cahn", 33)
    loss = baselines.DifferenceLoss(problem, BENCHMARKS["allen-cahn"].equation)
    inputs = problem.sample(1, seed=0, dtype=torch.float64)
    unchanged = loss.per_sample({"u": inputs["u_old"]}, inputs)
    assert loss.per_sample(problem.solve(inputs), inputs) < 5e-3 * unchanged


def test_the_strong_form_of_stokes():
    """u = (y², x) and p = 3x + y."""
    u = baselines.Jet(None, torch.tensor([[[[0.0, 2], [1, 0]]]]), torch.tensor([[[2.0, 0]]]))
    p = baselines.Jet(None, torch.tensor([[[[3.0, 1]]]]), None)
    equation, f = BENCHMARKS["stokes"].equation, torch.tensor([[[1.0, 1]]])
    assert equation.mean_square(u=u, p=p, f=f) == 0
    assert equation.mean_square(u=u._replace(gradient=u.gradient + 1), p=p, f=f) == 100 * 2**2


@pytest.mark.parametrize("edge_value", [None, 0.3])
def test_the_trunks_derivatives_agree_with_autograd(edge_value):
    torch.manual_seed(0)
    network = DeepONet(built("poisson"), basis=3, edge_value=edge_value).double()
    network.box.values[:] = [[-1, 0.5], [2, 3]]
    points = torch.rand(4, 2).double()

    def at(point):
        return network.functions(point[None])[0]

    values, gradients, seminorms = baselines.derivatives.basis_derivatives(network, points)
    torch.testing.assert_close(values, network.functions(points))
    torch.testing.assert_close(gradients.permute(1, 2, 0), vmap(jacrev(at))(points))
    torch.testing.assert_close(seminorms, vmap(jacrev(jacrev(at)))(points).diagonal(0, 2, 3).sum(2))


@pytest.mark.parametrize("name", ["allen-cahn", "stokes"])
def test_collocation_sees_what_the_operator_predicts(name):
    problem, (network, loss) = built(name), select("pi-deeponet", name)
    inputs = problem.sample(2, seed=0)
    predicted = Operator(network, problem.signature, problem.scales).unconstrained(inputs)["u"]
    values = loss.jets(inputs, points_of(problem).float())["u"].value.flatten(1)
    torch.testing.assert_close(values / predicted.std(), predicted / predicted.std())
    if name == "allen-cahn":
        assert predicted[:, problem.signature.constraints["u"].fixed].abs().max() < 1e-6


def test_random_collocation_is_unbiased():
    problem, (network, everywhere) = built("poisson"), select("pi-deeponet", "poisson")
    random = baselines.CollocationLoss(problem, network, BENCHMARKS["poisson"].equation, points=20)
    inputs = problem.sample(1, seed=0)
    solution = Operator(network, problem.signature, problem.scales).unconstrained(inputs)
    torch.manual_seed(0)
    draws = torch.cat([random.per_sample(solution, inputs).detach() for _ in range(100)])
    assert draws.std() > 0.05 * draws.mean()
    assert draws.mean() == pytest.approx(everywhere.per_sample(solution, inputs).item(), rel=0.1)


def test_the_energy_loss_descends_a_well_conditioned_energy():
    problem = built("poisson", 17)
    loss, inputs = baselines.EnergyLoss(problem), problem.sample(1, seed=0, dtype=torch.float64)
    exact = problem.solve(inputs)["u"]
    free = problem.signature.constraints["u"].free
    u = (exact + torch.eye(len(free))[free]).requires_grad_()
    loss.per_sample({"u": u}, inputs).sum().backward()
    curvature = u.grad[:, free]
    torch.testing.assert_close(curvature, curvature.T)
    eigenvalues = torch.linalg.eigvalsh(curvature)
    assert 0.6 < eigenvalues.min() < eigenvalues.max() < 1.4
    assert loss.per_sample({"u": exact}, inputs) < 1e-20


def test_a_last_layer_turns_the_load_into_the_solution():
    problem = built("poisson")
    inputs = problem.sample(2, seed=0, dtype=torch.float64)
    exact = problem.solve(inputs)["u"]
    load = -problem.residual({"u": 0 * exact}, inputs)["u"]
    layer = baselines.LastLayer(problem, lambda _: {"u": load}, "lu")
    operator = Operator(layer, problem.signature, problem.scales)
    assert torch.cosine_similarity(operator(inputs)["u"], exact).min() > 1 - 1e-10
    with pytest.raises(fx.InputError, match="belongs to one mesh"):
        operator.on(built("poisson", 17))


@pytest.mark.parametrize("loss", ["pino", "pi-deeponet", "energy", "last-layer"])
def test_a_baseline_learns_poisson(loss):
    problem, sizes = built("poisson", 17), {"fno": {"modes": 6}, "deeponet": {"sensors": 8}}
    network = "deeponet" if "deeponet" in loss else "fno"
    equation = BENCHMARKS["poisson"].equation
    model, loss = baselines.select(loss, problem, network, equation=equation, networks=sizes)
    operator = fx.train(problem, model, loss=loss, steps=150, test_samples=8, quiet=True)
    assert operator.metrics["test_error"]["u"] < 0.35


@pytest.mark.parametrize(
    ("loss", "name", "model", "reason"),
    [
        ("pino", "stokes", "gaot", "PINO needs a grid"),
        ("pi-deeponet", "poisson", "fno", "DeepONet's trunk"),
        ("energy", "allen-cahn", None, "linear problem"),
        ("energy", "stokes", None, "one unknown"),
        ("last-layer", "allen-cahn", None, "linear problem"),
    ],
)
def test_a_combination_that_cannot_work_says_why(loss, name, model, reason):
    with pytest.raises(fx.InputError, match=reason):
        select(loss, name, model)


def test_a_strong_form_and_an_energy_are_not_assumed(square):
    s = square()
    F = (s.laplace - (30 * s.u + s.f) * s.v) * ufl.dx
    helmholtz = fx.Problem(F, s.u, [s.wall], {"f": fx.SineSeries(s.f, 2)})
    with pytest.raises(fx.InputError, match="strong form"):
        baselines.select("pino", helmholtz)
    with pytest.raises(fx.InputError, match="not symmetric positive definite"):
        baselines.select("energy", helmholtz)
    with pytest.raises(fx.InputError, match="whole boundary"):
        baselines.select("pino", helmholtz, equation=BENCHMARKS["poisson"].equation)
