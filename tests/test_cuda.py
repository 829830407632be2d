"""CUDA against the CPU, on every stored case.

These need no FEniCSx: ``pytest --noconftest tests/test_cuda.py``.
"""

import itertools
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import fxpils as fx
from fxpils.core import batches
from fxpils.networks.network import NETWORKS

GPU = torch.device("cuda", 0)
STORED = Path(__file__).parent / "stored"
CASES = [path.parent for path in sorted(STORED.glob("v*/*/problem.h5"))]
RUN = {"batch": 4, "quiet": True}

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore::fxpils.training.stopping.TrainingWarning"),
    pytest.mark.filterwarnings("ignore:.*(barely beats|unfinished)"),
    pytest.mark.filterwarnings("error:.*deterministic"),
]


@pytest.fixture(params=CASES, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
def case(request):
    return request.param


@pytest.fixture
def problem(case):
    return fx.load_problem(case / "problem.h5")


@pytest.fixture
def inputs(problem):
    return problem.sample(3, seed=0, dtype=torch.float64)


def network(problem):
    torch.manual_seed(0)
    return fx.LatticeNet(problem, width=8, depth=1, rank=2)


def assert_agree(found, expected, tolerance=1e-9):
    """Each tensor against its own largest value."""
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        allowed = tolerance * float(values.detach().abs().max())
        torch.testing.assert_close(found[name].cpu(), values, rtol=0, atol=allowed)


def assert_same_on_both(call, case, inputs, tolerance=1e-9):
    """``call(operator, inputs)`` gives the CPU's tensors, and leaves them on the GPU."""
    found = call(fx.load(case).to(GPU), batches.convert(inputs, GPU))
    assert {values.device for values in found.values()} == {GPU}
    assert_agree(found, call(fx.load(case), inputs), tolerance)


def with_gradients(call):
    """The call's results, and the gradient of each one's squared norm in each input."""

    def differentiated(operator, inputs):
        inputs = {name: x.clone().requires_grad_() for name, x in inputs.items()}
        results = call(operator, inputs)
        return results | {
            (name, source): gradient
            for name, y in results.items()
            for source, gradient in torch.autograd.grad(
                y.abs().square().sum(), inputs, retain_graph=True, materialize_grads=True
            ).items()
        }

    return differentiated


@pytest.mark.parametrize("loss", ["auto", "plain"])
def test_training_agrees_with_the_cpu(problem, loss):
    """Adam and float64 weights, since SOAP magnifies rounding."""
    options = RUN | {"steps": 5, "optimizer": "adam", "loss": loss}
    cpu, gpu = (
        fx.train(problem, network(problem).double(), device=str(device), **options).metrics
        for device in ("cpu", GPU)
    )
    assert gpu["recipe"].endswith(GPU.type)
    for key in ("final_loss", "test_error"):
        assert gpu[key] == pytest.approx(cpu[key], rel=1e-3)


def test_the_default_run_takes_the_gpu_learns_and_is_saved_for_the_cpu(problem, inputs, tmp_path):
    operator = fx.train(problem, steps=200, out=tmp_path, **RUN)
    assert {weight.device for weight in operator.parameters()} == {GPU}
    assert max(operator.metrics["test_error"].values()) < 0.3
    assert_agree(operator(inputs), fx.load(tmp_path)(inputs))


@pytest.mark.parametrize("name", NETWORKS)
def test_a_run_repeats_exactly(problem, inputs, name, tmp_path):
    if name == "stepper" and not problem.survey().responses.reduction:
        pytest.skip("no time step on modes")
    options = RUN | {"steps": 5, "test_samples": 0, "device": str(GPU)}
    first, second = (fx.train(problem, name, **options) for _ in range(2))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    first.save(tmp_path / "operator.h5")
    assert_agree(first(batches.convert(inputs, GPU)), fx.load(tmp_path)(inputs))


def stopped_and_resumed(problem, folder, first, second):
    model, steps = network(problem), itertools.count(1)

    def stop(module, _):
        if module.training and torch.is_grad_enabled() and next(steps) == 6:
            os.kill(os.getpid(), signal.SIGTERM)

    model.register_forward_pre_hook(stop)
    options = RUN | {"steps": 12, "out": folder}
    with pytest.raises(KeyboardInterrupt):
        fx.train(problem, model, device=str(first), **options)
    assert fx.load(folder).metrics["steps"] == 6
    return fx.train(problem, network(problem), device=str(second), resume=True, **options)


def test_a_stopped_run_resumes_exactly(problem, tmp_path):
    whole = fx.train(problem, network(problem), steps=12, device=str(GPU), **RUN)
    resumed = stopped_and_resumed(problem, tmp_path, GPU, GPU)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_run_resumes_on_the_other_device(problem, tmp_path):
    there = stopped_and_resumed(problem, tmp_path / "there", "cpu", GPU).metrics
    back = stopped_and_resumed(problem, tmp_path / "back", GPU, "cpu").metrics
    assert there["final_loss"] == pytest.approx(back["final_loss"], rel=0.05)


def test_an_operator_on_the_gpu_trains_further_on_either_device(problem):
    start = fx.train(problem, steps=5, device=str(GPU), **RUN)
    cpu, gpu = (fx.train(problem, start, steps=1, device=str(d), **RUN) for d in ("cpu", GPU))
    assert gpu.metrics["final_loss"] == pytest.approx(cpu.metrics["final_loss"], rel=1e-3)


def test_results_and_their_gradients_agree(case, inputs):
    assert_same_on_both(with_gradients(lambda operator, x: operator(x)), case, inputs)


def test_a_large_batch_agrees_in_single_precision(case, problem):
    """TF32 would leave errors of 1e-3."""
    inputs = problem.sample(300, seed=0, dtype=torch.float32)
    assert_same_on_both(lambda operator, x: operator(x), case, inputs, 1e-4)


def test_forward_derivatives_agree(case, inputs):
    assert_same_on_both(lambda operator, x: torch.func.jvp(operator, (x,), (x,))[1], case, inputs)


def test_each_result_agrees_when_asked_for_alone(case, inputs):
    def one_by_one(operator, x):
        return {name: operator(x, only=name)[name] for name in operator.signature.results}

    assert_same_on_both(with_gradients(one_by_one), case, inputs)


def test_a_roll_out_agrees(case, problem, inputs):
    if not problem.signature.stepping:
        pytest.skip("no time step")
    assert_same_on_both(with_gradients(lambda operator, x: operator.rollout(x, 3)), case, inputs)


def test_a_stepper_trains_and_rolls_out_as_on_the_cpu(problem, inputs, tmp_path):
    if not problem.survey().responses.reduction:
        pytest.skip("no time step on modes")
    options = RUN | {"steps": 5, "optimizer": "adam"}
    cpu, gpu = (fx.train(problem, device=str(device), **options) for device in ("cpu", GPU))
    assert gpu.metrics["final_loss"] == pytest.approx(cpu.metrics["final_loss"], rel=1e-2, abs=1e-3)
    gpu.save(tmp_path)
    roll_out = with_gradients(lambda operator, x: operator.rollout(x, 3, keep=[0, 2]))
    assert_same_on_both(roll_out, tmp_path, inputs)


@pytest.mark.parametrize("attached", [False, True])
def test_sensors_agree(case, problem, inputs, attached):
    points = problem.signature.mesh.points
    low, high = points.min(axis=0), points.max(axis=0)
    places = [low + fraction * (high - low) for fraction in (0.23, 0.61, 2.0)]

    def read(operator, x):
        name = next(iter(operator.signature.unknowns))
        return {name: operator.sensors(name, places, "nearest", attached)(operator(x), x)}

    assert_same_on_both(with_gradients(read), case, inputs)


def test_a_problems_residual_reactions_outputs_and_loss_agree(case, problem, inputs):
    def judge(operator, x):
        solution = operator(x, only=operator.signature.unknowns)
        found = {"loss": fx.PreconditionedLoss(problem).per_sample(solution, x)}
        for call in problem.residual, problem.reactions, problem.evaluate:
            found |= {(call.__name__, name): y for name, y in call(solution, x).items()}
        return found

    assert_same_on_both(with_gradients(judge), case, inputs)


def test_results_are_where_the_inputs_are(case, inputs):
    expected, (first, *others) = fx.load(case)(inputs), inputs
    arrays = {name: inputs[name].numpy() for name in others}
    for home, device in itertools.product(["cpu", GPU], repeat=2):
        found = fx.load(case).to(home)(arrays | {first: inputs[first].to(device)})
        assert {values.device for values in found.values()} == {torch.device(device)}
        assert_agree(found, expected)


def test_unlike_inputs_are_refused_in_the_same_words(case, inputs):
    torch.manual_seed(0)
    noise, messages = {name: 1e6 * torch.randn_like(x) for name, x in inputs.items()}, set()
    for device in "cpu", GPU:
        with pytest.raises(fx.RangeError) as caught:
            fx.load(case).to(device)(batches.convert(noise, device))
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_results_on_the_gpu_are_written_as_from_the_cpu(case, inputs, tmp_path):
    operator, written = fx.load(case), []
    for device in "cpu", GPU:
        given = (batches.convert(fields, device) for fields in (operator(inputs), inputs))
        fx.write_fields(tmp_path / f"{len(written)}.npz", operator, *given)
        written.append(dict(np.load(tmp_path / f"{len(written)}.npz")))
    torch.testing.assert_close(*written)


def test_an_operator_on_the_gpu_is_exported_for_the_cpu(case, inputs, tmp_path):
    operator = fx.load(case).to(GPU)
    expected = operator(inputs)
    operator.export(tmp_path / "operator.pt2", torch.float64)
    assert_agree(torch.export.load(tmp_path / "operator.pt2").module()(inputs), expected)
    assert {weight.device for weight in operator.parameters()} == {GPU}
