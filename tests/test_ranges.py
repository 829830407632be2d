"""A prediction is right or refused."""

import functools
import warnings

import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from operators import diffusion, flow, heat, square, surveyed

import fxpils as fx
from fxpils.prediction.predictor import Predictor


def conduction(distribution, n=16, element=("P", 1)):
    """The input ``k`` is a coefficient, so nothing is proportional to it."""
    V = fem.functionspace(square(n), ("P", 1))
    u, v = fem.Function(V, name="u"), ufl.TestFunction(V)
    k = fem.Function(fem.functionspace(V.mesh, element)) if element else fem.Constant(V.mesh, 1.0)
    F = ((1 + k**2) * ufl.dot(ufl.grad(u), ufl.grad(v)) - v) * ufl.dx
    left = fem.locate_dofs_geometrical(V, lambda x: np.isclose(x[0], 0))
    return fx.Problem(F, u, [fem.dirichletbc(0.0, left, V)], {"k": distribution(k)})


@functools.cache
def gaussian(n=16, length=0.3):
    return conduction(lambda k: fx.GaussianField(k, length), n)


def layers(n):
    def per_layer(k):
        domain = k.function_space.mesh
        cells = np.arange(domain.topology.index_map(2).size_local, dtype=np.int32)
        upper = mesh.compute_midpoints(domain, 2, cells)[:, 1] > 0.5
        return fx.PerGroup(k, [cells[~upper], cells[upper]], [1, 10], [2, 20])

    return conduction(per_layer, n, ("DG", 0))


def refuses(operator, inputs):
    try:
        operator(inputs)
    except fx.RangeError:
        return True
    return False


@pytest.mark.parametrize(
    ("distribution", "inside", "outside"),
    [
        (lambda k: fx.Uniform(k, 10, 100), [10, 100], [9, 102, 1, -5]),
        (lambda k: fx.Uniform(k, 1, 1000), [1, 1000], [0.9, -5]),
        (lambda k: fx.Uniform(k, 0, 1), [0, -1e-8, 1e-8, 1], [-0.02, 1.02]),
        (lambda k: fx.LogUniform(k, 1e-3, 1e3), [1e-3, 1e3], [9e-4, 0, 1100]),
        (lambda k: fx.Empirical(k, np.arange(10, 101, 10)), [10, 55, 100], [1, 110]),
        (lambda k: fx.Sampled(k, lambda n, rng: rng.normal(size=n)), [-5, 5], [-10, 10]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_number_is_held_to_its_range(distribution, inside, outside):
    operator = surveyed(conduction(distribution, 4, None))
    operator({"k": inside})
    for value in outside:
        with pytest.raises(fx.RangeError, match=r"'k' of sample 1 reaches.*extrapolate=True"):
            operator({"k": [inside[0], value]})
    with pytest.warns(fx.RangeWarning, match="'k' of sample 0"):
        assert operator({"k": outside[0]}, extrapolate=True)["u"].isfinite().all()


def test_fields_unlike_those_of_training_are_refused():
    operator, k = surveyed(gaussian()), gaussian().sample(20, seed=0)["k"]
    points = gaussian().signature.inputs["k"].parts[0].nodes.points
    unusual = {
        "larger": 10 * k,
        "shifted": k + 6,
        "rougher": gaussian(length=0.05).sample(20, seed=0)["k"],
        "shuffled": k[:, np.random.default_rng(0).permutation(k.shape[1])],
        "in rows": k[:, np.lexsort(points.round(6).T)],
        "with a spike": k.index_fill(1, torch.tensor(100), 12),
    }
    passed = {
        name: sum(not refuses(operator, {"k": x}) for x in xs) for name, xs in unusual.items()
    }
    assert passed == dict.fromkeys(unusual, 0)


def test_a_sample_deep_in_a_batch_is_named():
    inputs = gaussian().sample(3000, seed=0)
    inputs["k"][2500] *= 100
    with pytest.raises(fx.RangeError, match="'k' of sample 2500 "):
        surveyed(gaussian())(inputs)


SMOOTH = [
    0,
    2,
    lambda x: x[0] - x[1],
    lambda x: 2 * np.sin(2 * np.pi * x[0]) * np.sin(2 * np.pi * x[1]),
    lambda x: 2 * np.exp(-((x[0] - 0.3) ** 2 + (x[1] - 0.6) ** 2) / 0.05),
]


@pytest.mark.parametrize("length", [0.05, 0.3, 3])
def test_smooth_fields_of_ordinary_size_pass(length):
    assert not refuses(surveyed(gaussian(length=length)), {"k": SMOOTH})


@pytest.mark.parametrize(
    "make",
    [
        gaussian,
        lambda: conduction(lambda k: fx.LogNormalField(k, 0.5, sigma=0.5), 4),
        lambda: conduction(lambda k: fx.BoundedField(k, 0.3, low=1, high=3), 4, ("DG", 1)),
        lambda: layers(4),
        diffusion,
        flow,
        heat,
    ],
)
def test_samples_of_the_training_distribution_pass(make, monkeypatch):
    problem = make()
    operator = surveyed(problem)
    zeros = dict.fromkeys(problem.signature.unknowns, torch.zeros(1, 1))
    monkeypatch.setattr(Predictor, "in_chunks", lambda *_: zeros)  # It takes most of the time.
    for seed in range(4):
        assert not refuses(operator, problem.sample(5000, seed))


def test_each_material_has_its_own_range_on_any_mesh(tmp_path):
    surveyed(layers(4)).save(tmp_path)
    for operator in fx.load(tmp_path), fx.load(tmp_path).on(layers(8)):
        assert not refuses(operator, {"k": lambda x: np.where(x[1] > 0.5, 20, 1)})
        assert refuses(operator, {"k": lambda x: np.where(x[1] > 0.5, 1, 20)})
        assert refuses(operator, {"k": lambda x: np.where(x[1] > 0.5, 20, 1 + x[0])})


@pytest.mark.parametrize("n", [8, 48])
def test_limits_hold_on_another_mesh(n):
    operator, inputs = surveyed(gaussian()).on(gaussian(n)), gaussian(n).sample(200, seed=0)
    assert not refuses(operator, inputs)
    assert refuses(operator, {"k": 10 * inputs["k"]})
    assert n < 16 or refuses(operator, gaussian(n, 0.03).sample(1, seed=0))


def test_a_field_in_units_that_are_too_large_is_right_but_draws_a_warning():
    with pytest.warns(fx.RangeWarning, match="'k' is at most") as caught:
        surveyed(gaussian())({"k": 1e-9 * gaussian().sample(1, seed=0)["k"]})
    assert caught[0].filename == __file__


@pytest.mark.parametrize("cooling", [0, 1e-3], ids=["proportional", "nonlinear"])
def test_a_roll_out_stops_where_it_leaves_what_training_covered(cooling):
    V = fem.functionspace(mesh.create_unit_interval(MPI.COMM_SELF, 12), ("P", 1))
    u, old, v = fem.Function(V, name="u"), fem.Function(V), ufl.TestFunction(V)
    power = fem.Constant(V.mesh, 0.0)
    F = ((u - old - power + cooling * u**3) * v + 0.05 * u.dx(0) * v.dx(0)) * ufl.dx
    inputs = {"old": fx.GaussianField(old, 0.5, std=0.2), "power": fx.Uniform(power, 0, 0.2)}
    problem = fx.Problem(F, u, inputs=inputs, feedback={"old": "u"}, horizon=5)
    operator = fx.train(problem, steps=200, test_samples=8, quiet=True)
    assert (operator.proportion is None) == bool(cooling)
    operator.rollout(problem.sample(200, seed=0), 5)

    start = {"old": 0.0, "power": 0.18}
    with pytest.raises(fx.RangeError, match=r"'old' of sample 0 at step \d+") as error:
        operator.rollout(start, 100)
    steps = int(str(error.value).split("at step ")[1].split()[0]) - 1
    exact = problem.trajectory({"old": torch.zeros(1, 13), "power": torch.tensor([[0.18]])}, steps)
    last = operator.rollout(start, steps)["u"][:, -1]
    assert steps > 5 and (last - exact[-1]["u"]).norm() < 0.2 * exact[-1]["u"].norm()
    operator.rollout({"old": 0.0}, 15, {"power": 10 * [0.0] + 5 * [0.18]})
    with pytest.warns(fx.RangeWarning, match=f"at step {steps + 1}"):
        assert operator.rollout(start, 30, extrapolate=True)["u"].shape == (1, 30, 13)


def test_a_prediction_that_is_not_finite_is_never_silent():
    operator = surveyed(heat())
    with torch.no_grad():
        next(operator.model.parameters()).fill_(torch.nan)
    inputs = heat().sample(1, seed=0)
    for predict in operator, functools.partial(operator.rollout, steps=2):
        with pytest.raises(fx.RangeError, match=r"'u' for sample 0.* NaN"):
            predict(inputs)
        with warnings.catch_warnings(record=True, action="always") as caught:
            predict(inputs, extrapolate=True)
        assert "NaN" in str(caught[0].message)


def test_a_report_may_extrapolate(tmp_path):
    def report(problem, operator, folder):
        return {"far": operator({"k": 100})["u"].shape[1]}

    with pytest.warns(fx.RangeWarning):
        options = {"steps": 1, "test_samples": 0, "quiet": True, "out": tmp_path}
        operator = fx.train(gaussian(4), report=report, **options)
    assert operator.metrics["far"] == 25 and refuses(operator, {"k": 100})
