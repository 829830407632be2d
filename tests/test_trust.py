import importlib
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem
from operators import flow, spaces, square, untrained
from torch.testing import assert_close

import fxpils as fx
from benchmarks import trust
from fxpils.problems.stokes import stokes
from fxpils.solvers import estimates as module

ROOT = Path(__file__).parents[1]
SIZE = 0.12
pytestmark = pytest.mark.filterwarnings("ignore:The input")


def script(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "scripts")
        return getattr(importlib.import_module(name), name)


PROBLEMS = {
    "stokes": lambda: stokes(size=SIZE),
    "darcy": lambda: script("darcy")(size=SIZE),
    "flow": flow.__wrapped__,
}


def nearly(problem, inputs, error):
    """The solution, and a prediction that is off by a smooth field and by noise."""
    exact, wrong = problem.solve(inputs), untrained(problem)(inputs, extrapolate=True)
    noisy = {n: (wrong[n] + x * torch.randn_like(x)) for n, x in exact.items()}
    return exact, {name: x + error * noisy[name] for name, x in exact.items()}


def true_errors(problem, prediction, exact):
    norms = problem.signature.squared_norms
    errors = norms({name: prediction[name] - exact[name] for name in exact})
    return {name: (errors[name] / size).sqrt() for name, size in norms(exact).items()}


def assert_tracks(problem, factor, error):
    inputs = problem.sample(8, seed=0)
    first = next(iter(inputs))
    exact, prediction = nearly(problem, inputs := inputs | {first: factor * inputs[first]}, error)
    truth = true_errors(problem, problem.signature.gauge(prediction), exact)
    estimates = problem.estimate_error(prediction, inputs)
    assert estimates.keys() == truth.keys()
    for name, estimate in estimates.items():
        assert (estimate / truth[name]).log().abs().max() < np.log(1.25), (name, factor, error)
    assert all(e.max() < 1e-7 for e in problem.estimate_error(exact, inputs).values())


@pytest.mark.parametrize("name", PROBLEMS)
def test_estimates_track_the_error_in_and_outside_the_distribution(name):
    problem = PROBLEMS[name]()
    for factor, error in (1, 1e-3), (1, 0.1), (3, 0.5):
        assert_tracks(problem, factor, error)


def test_estimates_find_the_soft_modes_of_an_unusual_contrast():
    problem = PROBLEMS["darcy"]()
    k = 2 * script("darcy")(size=SIZE, length=0.15).sample(64, seed=0)["k"]
    exact, prediction = problem.solve({"k": k}), problem.solve({"k": 0.9 * k})
    truth = true_errors(problem, prediction, exact)
    assert_close(problem.estimate_error(prediction, {"k": k}), truth, rtol=0.05, atol=0)


@pytest.mark.parametrize("name", ["stokes", "darcy"])
def test_estimates_where_a_factorisation_is_too_large(name, monkeypatch):
    monkeypatch.setattr(module, "can_factorise", lambda _: False)
    assert_tracks(PROBLEMS[name](), 1, 0.05)


def test_a_sample_that_does_not_converge_is_solved_or_infinite(monkeypatch):
    monkeypatch.setattr(module, "MOST_STEPS", 1)
    assert_tracks(flow(), 1, 0.1)
    inputs = flow().sample(2, seed=0)
    prediction = nearly(flow(), inputs, 0.1)[1]
    inputs["nu"][1] = 0
    estimates = flow().estimate_error(prediction, inputs)["w[0]"]
    assert estimates[0] < 1 and estimates[1] == torch.inf


def test_an_undetermined_constant_is_no_error():
    problem = PROBLEMS["stokes"]()
    exact = problem.solve(inputs := problem.sample(2, seed=0))
    assert problem.estimate_error(exact | {"p": exact["p"] + 1}, inputs)["p"].max() < 1e-7


def test_polishing_reaches_the_solution_in_fewer_iterations():
    inputs = flow().sample(4, seed=0)
    inputs |= {"f": 4 * inputs["f"], "nu": torch.full((4, 1), 0.02)}
    start = flow().newton.iterations
    exact, prediction = nearly(flow(), inputs, 0.02)
    cold = flow().newton.iterations
    assert_close(flow().solve(inputs, guess=prediction), exact)
    assert flow().newton.iterations - cold < cold - start


@pytest.mark.parametrize("name", ["g", "f", "b", "m"])
def test_sensors_match_dolfinx(name):
    rng, function = np.random.default_rng(0), fem.Function(spaces(square())[name])
    function.x.array[:] = rng.random(len(function.x.array))
    geometry, cells = function.function_space.mesh.geometry, np.array([0, 5, 5, 31], np.int32)
    points = np.einsum(
        "pv,pvx->px", rng.dirichlet([1] * 3, 4), geometry.x[geometry.dofmaps[0][cells]]
    )
    pieces = [part.collapse() for part in function.split()] if name == "m" else [function]
    expected = np.hstack([piece.eval(points, cells) for piece in pieces])
    measured = fx.sensors(function, points[:, :2])(torch.tensor(function.x.array)[None])
    np.testing.assert_allclose(measured[0], expected.ravel())
    with pytest.raises(fx.InputError, match="outside the mesh"):
        fx.sensors(function, [[0.5, 1.1]])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    problem, folder = PROBLEMS["darcy"](), tmp_path_factory.mktemp("darcy")
    torch.manual_seed(0)
    network = fx.LatticeNet(problem, width=12, depth=1)
    fx.train(problem, network, steps=150, test_samples=0, quiet=True).save(folder)
    return folder


def test_monte_carlo_covers_the_mean_of_many_solves(run):
    mean, width = script("monte_carlo")(run, samples=1000, solves=16, size=SIZE)
    problem = PROBLEMS["darcy"]()
    inputs = problem.sample(200, seed=7)
    solved = problem.functional(problem.unknowns["u"] * ufl.dx)(problem.solve(inputs), inputs)
    assert abs(mean - solved.mean()) < width + 2 * solved.std() / 200**0.5
    assert width < 2 * solved.std() / 16**0.5  # Narrower than from the solves alone.


def test_the_inverse_problem_is_confirmed_by_a_solve(run):
    report = script("inverse")(run, steps=20, size=SIZE)
    assert report["Misfit of the result, solved"] < 0.5 * report["Misfit of a uniform field"]
    assert report["Error of the field at the nodes"] < 1


def test_the_benchmark_runs(run, capsys):
    trust.main(stokes=None, darcy=run, cavity=None, samples=2)
    ranges = re.findall(r"([\d.]+) to ([\d.]+)", capsys.readouterr().out)
    assert len(ranges) == 2
    assert all(1 / 1.5 < float(low) <= float(high) < 1.5 for low, high in ranges)
