import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from dolfinx import fem
from operators import HIDDEN, diffusion, flow, heat, hiding, spaces, square, untrained
from torch.testing import assert_close

import fxpils as fx
from fxpils import memory
from fxpils.prediction import predictor

FORMULAS = {
    "g": lambda x: np.sin(3 * x[0]) - x[1],
    "f": lambda x: x[0] * x[1] - x[1] ** 2,
    "b": lambda x: np.stack([x[1], -(x[0] ** 2)]),
    "m": lambda x: np.stack([x[0], x[0] * x[1], -x[1]]),
}
CONSTANTS = {"E": 2e11, "c": [0.3, -0.2]}


@pytest.fixture(scope="module")
def operator():
    return untrained(diffusion())


def functions(domain, jump=False):
    result = {name: fem.Function(space) for name, space in spaces(domain).items()}
    for name in "gfb":
        result[name].interpolate(FORMULAS[name])
    result["m"].sub(0).interpolate(lambda x: FORMULAS["m"](x)[:2])
    result["m"].sub(1).interpolate(lambda x: FORMULAS["m"](x)[2])
    if jump:
        V = result["f"].function_space
        centres = V.tabulate_dof_coordinates()[V.dofmap.list].mean(axis=1)
        result["f"].x.array[V.dofmap.list] += np.sin(40 * centres[:, :1] + 9 * centres[:, 1:2])
    return result


def arrays(given):
    return {name: function.x.array for name, function in given.items()}


def test_every_kind_of_input_means_the_same(operator):
    given = functions(square())
    expected = operator(arrays(given) | CONSTANTS)
    constants = {name: fem.Constant(square(), np.array(v)) for name, v in CONSTANTS.items()}
    tensors = {name: torch.tensor(values)[None] for name, values in arrays(given).items()}
    scalars = {"c": [torch.tensor(0.3), -0.2], "E": np.int64(2e11)}
    for inputs in given | constants, FORMULAS | CONSTANTS, tensors | CONSTANTS, given | scalars:
        assert_close(operator(inputs), expected, atol=1e-5, rtol=0)

    batch = {"g": [given["g"], FORMULAS["g"], tensors["g"], given["g"].x.array]}
    assert_close(
        operator(given | CONSTANTS | batch)["u"].float(), expected["u"].float().repeat(4, 1)
    )
    uniform = operator(given | CONSTANTS | {"f": 0.5, "b": (1, 0.5)})
    explicit = {"f": np.full(96, 0.5), "b": np.tile([1, 0.5], 25)}
    assert_close(uniform, operator(given | CONSTANTS | explicit))
    assert operator(given | CONSTANTS | {"E": [1e11, 2e11, 3e11]})["u"].shape == (3, 81)


def test_functions_on_a_differently_numbered_mesh(operator):
    own, other = functions(square(), jump=True), functions(square(shuffled=True), jump=True)
    assert not any(np.allclose(own[name].x.array, other[name].x.array) for name in own)
    assert_close(operator(other | CONSTANTS), operator(arrays(own) | CONSTANTS), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"F": 1.0}, "no input 'F'"),
        ({"f": np.zeros((2, 7))}, r"'f' has shape \(2, 7\)"),
        ({"f": [np.zeros(96), np.zeros(95)]}, "'f' has shape"),
        ({"f": [torch.zeros(96), torch.zeros(95)]}, "'f' has shape"),
        ({"f": np.zeros((2, 96)), "E": [2e11] * 3}, "batch size"),
        ({"E": [2e11, np.nan]}, "'E' is NaN or infinite in sample 1"),
        ({"E": "2e11"}, "'E' holds"),
        ({"E": None}, "'E' holds"),
        ({"E": 1j}, "'E' holds"),
        ({"E": FORMULAS["g"]}, "'E' is a Constant"),
        ({"b": FORMULAS["g"]}, "function for 'b' returns shape"),
        ({"b": functions(square())["g"]}, "Function for 'b'"),
        ({"g": 2 * functions(square())["g"]}, "'g' is a UFL expression"),
    ],
)
def test_refusals_name_the_input(operator, change, message):
    with pytest.raises(fx.InputError, match=message):
        operator(FORMULAS | CONSTANTS | change)


def test_chunks_keep_values_and_gradients_but_no_activations(monkeypatch):
    operator = untrained(diffusion(), lambda p: fx.LatticeNet(p, width=8, depth=1, modes=0))
    inputs = diffusion().sample(7, seed=0)
    inputs["f"].requires_grad_()

    def run():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            u = operator(inputs)["u"]
        return u, torch.autograd.grad(u.square().sum(), inputs["f"])[0], kept

    whole = run()
    monkeypatch.setattr(predictor, "DOFS_AT_ONCE", 2 * 4096)
    sizes = []
    with operator.model.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0]["f"]))):
        chunked = run()
        with torch.no_grad():
            assert_close(operator(inputs)["u"], whole[0])
    assert_close(chunked[:2], whole[:2])
    assert max(sizes) == 2
    assert sum(x.numel() for x in chunked[2]) <= sum(x.numel() for x in inputs.values())
    assert operator({name: values[:0] for name, values in inputs.items()})["u"].shape == (0, 81)


def test_gradient_matches_differences():
    operator, inputs = untrained(diffusion()).double(), FORMULAS | CONSTANTS
    c = torch.tensor([[0.3, -0.2]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda c: operator(inputs | {"c": c})["u"].sum(), c)


def test_a_verdict_moves_with_the_weights():
    failed = untrained(heat())
    failed.metrics = {"failed": True, "warning": "Training failed.", "steps": 1}
    moved = failed.on(heat()).on(heat()).metrics
    assert moved["failed"] and moved["warning"] == "Training failed." and "steps" not in moved


@pytest.mark.parametrize("change", [{"E": 200}, {"E": 2e14}, {"f": 1e3}, {"c": [1e-9, 1e-9]}])
def test_wrong_units_draw_a_warning(operator, change):
    with pytest.warns(fx.RangeWarning, match=f"'{next(iter(change))}'") as caught:
        operator(FORMULAS | CONSTANTS | change, extrapolate=True)
    assert caught[0].filename == __file__


def test_usual_inputs_draw_no_warning(operator):
    stepper = untrained(heat())
    with warnings.catch_warnings(record=True, action="always") as caught:
        operator(diffusion().sample(500, seed=0))
        operator(FORMULAS | CONSTANTS | {"f": 0, "c": np.sin([np.pi, 0])})
        untrained(flow())(flow().sample(500, seed=0))
        stepper.rollout(heat().sample(500, seed=0), 2)
        stepper.rollout({"old": 1e-8}, 3, per_step={"power": [0.1, 1e-4, 1e-8]})
    assert not caught


def test_rollout_feeds_back():
    operator, inputs = untrained(heat()), heat().sample(2, seed=0)
    powers = [0.05, torch.tensor([-0.05, 0.02]), 0.0]
    states, state = operator.rollout({"old": inputs["old"]}, 3, {"power": powers}), inputs["old"]
    for step, power in enumerate(powers):
        state = operator({"old": state, "power": power})["u"]
        assert_close(states["u"][:, step], state)
    with pytest.raises(fx.RangeError, match="'power'"):
        operator.rollout({"old": 0}, 2, {"power": [0.1, 100]})
    with pytest.raises(fx.InputError, match=r"1,000,000,000,000 steps .* GB"):
        operator.rollout(inputs, 10**12)
    with pytest.raises(fx.InputError, match="3 values"):
        operator.rollout({"old": 0}, 3, {"power": [0.1]})


def test_on_another_mesh(operator):
    def at_points(operator, problem):
        points = np.random.default_rng(0).random((30, 2))
        return fx.sensors(problem.unknowns["u"], points)(operator(FORMULAS | CONSTANTS)["u"])

    problems = diffusion(), diffusion(4, True), diffusion(16), diffusion(32)
    coarse, shuffled, fine, finest = (at_points(operator.on(p), p) for p in problems)
    assert_close(coarse, at_points(operator, diffusion()))
    assert (shuffled - coarse).norm() < 0.01 * coarse.norm()
    assert (fine - finest).norm() < 0.5 * (coarse - finest).norm()
    with pytest.raises(fx.InputError, match="trained for"):
        operator.on(heat())


def test_training_continues_on_a_finer_mesh():
    options = {"quiet": True, "test_samples": 0}
    network = fx.LatticeNet(diffusion(), width=8, depth=1)
    coarse = fx.train(diffusion(), network, steps=60, **options)
    weights = {name: values.clone() for name, values in coarse.state_dict().items()}
    fine = fx.train(diffusion(8), coarse, steps=3, rate=1e-4, **options)
    assert_close(coarse.state_dict(), weights, rtol=0, atol=0)
    inputs = diffusion(8).sample(16, seed=0)
    exact = diffusion(8).solve(inputs)["u"]
    error = (fine(inputs)["u"] - exact).norm()
    assert error < 0.7 * (untrained(diffusion(8))(inputs)["u"] - exact).norm()


def test_training_on_a_new_distribution_moves_the_range():
    operator, stronger = untrained(heat()), heat(strongest=10.0)
    tuned = fx.train(stronger, operator, steps=2, quiet=True, test_samples=0)
    with warnings.catch_warnings(action="error"):
        tuned({"old": 0, "power": 8})
    with pytest.raises(fx.RangeError, match="'power'"):
        operator({"old": 0, "power": 8})


def test_exported_programs_run_without_fxpils(tmp_path):
    cases = []
    for index, problem in enumerate([diffusion(), flow()]):
        operator, path = untrained(problem), str(tmp_path / f"{index}.pt2")
        operator.export(path)
        batches = [problem.sample(count, seed=0) for count in (1, 2, 37)]
        cases.append((path, [(inputs, operator(inputs)) for inputs in batches]))
    torch.save(cases, tmp_path / "cases.pt")
    program = """
import torch
for path, pairs in torch.load("cases.pt"):
    predict = torch.export.load(path).module()
    for inputs, expected in pairs:
        torch.testing.assert_close(predict(inputs), expected)
        print("agrees")
"""
    command = [sys.executable, "-c", hiding("fxpils", *HIDDEN) + program]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).count("agrees") == 6


def test_a_problem_too_large_for_memory_is_refused(monkeypatch):
    assert memory.available_bytes() > 1e8
    monkeypatch.setattr(memory, "available_bytes", lambda: 1000)
    with pytest.raises(fx.InputError, match=r"49 unknowns needs about .* GB .* coarser mesh"):
        diffusion(3)
