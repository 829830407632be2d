"""A step away from the host: on a GPU if there is one, and always on torch's "meta" device.

These problems come from FEniCSx; ``test_cuda.py`` has the saved ones.
"""

import contextlib
import os

import pytest
import small_problems as small
import tiny
import torch

import fxpils as fx
from fxpils.core import batches
from fxpils.core.maps import SparseMap
from fxpils.training.machine import tuned_for_steps
from fxpils.training.soap import Soap

pytestmark = pytest.mark.filterwarnings("ignore:.*barely beats")
PROBLEMS = {
    "saddle": lambda: small.flow(4, 4),
    "coefficient": lambda: small.scalar(16, 16, k="smooth"),
    "transient": lambda: tiny.diffusion(nonlinear=True, transient=True),
}


@pytest.fixture(params=PROBLEMS)
def problem(request):
    return PROBLEMS[request.param]()


def test_step_copies_no_field_to_the_host(problem, monkeypatch):
    """Meta tensors have no values, so a copy to the host fails, as does a mix of devices."""
    loss = fx.PreconditionedLoss(problem, "gamg", replay=True)
    operator = fx.Operator(tiny.network(problem), problem.signature, problem.scales).to("meta")

    def dense(self, x, transpose):
        return x.new_empty(self.matrix.shape[:: -1 if transpose else 1])

    # That device has neither sparse products nor autocast.
    monkeypatch.setattr(SparseMap, "_like", dense)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    inputs = batches.convert(problem.sample(2, seed=0), "meta")
    loss(operator.unconstrained(inputs), inputs).backward()
    Soap(operator.parameters(), lr=0.01).step()
    assert all(weight.grad.is_meta for weight in operator.parameters())


def test_arrays_join_the_tensors_that_are_on_a_device():
    fields = batches.aligned({"array": torch.ones(1, 2), "tensor": torch.ones(3, 4, device="meta")})
    assert all(values.is_meta for values in fields.values())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("error:.*deterministic")
@pytest.mark.parametrize("network", ["lattice", "gaot"])
def test_a_run_on_a_gpu_repeats_exactly(problem, network):
    options = {"steps": 5, "test_samples": 0, "quiet": True, "device": "cuda"}
    first, second = (fx.train(problem, network, **options).state_dict() for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def kernel_settings():
    backends = torch.backends
    return {
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "only warns": torch.is_deterministic_algorithms_warn_only_enabled(),
        "fills": torch.utils.deterministic.fill_uninitialized_memory,
        "benchmark": backends.cudnn.benchmark,
        "fused attention": backends.cuda.mem_efficient_sdp_enabled(),
        "tf32 products": backends.cuda.matmul.fp32_precision == "tf32",
        "tf32 convolutions": backends.cudnn.conv.fp32_precision == "tf32",
    }


def test_steps_on_a_gpu_are_deterministic_and_the_users_settings_return(monkeypatch):
    """The settings exist in every build of torch, so this needs no GPU."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    users = kernel_settings()
    with tuned_for_steps(torch.device("cpu")):
        assert kernel_settings() == users
    with pytest.raises(ZeroDivisionError), tuned_for_steps(torch.device("cuda")):
        assert [name for name, on in kernel_settings().items() if on] == [
            "deterministic",
            "only warns",
        ]
        raise ZeroDivisionError
    assert kernel_settings() == users
    assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":16:8"
    assert torch.backends.cudnn.allow_tf32  # torch refuses this question if its flags disagree.
