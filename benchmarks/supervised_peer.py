"""The peer of ``benchmarks.supervised``: neuraloperator's FNO, trained on solutions.

Its time includes its data, from a banded Cholesky solver that factorises Poisson's matrix
once and is checked against ``problem.solve``. It has normalised data, exact boundary values, the
relative L² loss, fused AdamW and a linear decay.

Its settings won among 43 runs of 6 to 30 seconds on one thread, scored on validation samples.
None came near 1 %, so a run of many minutes may prefer others.

| Setting | Tried | Poisson | Darcy |
|---|---|---|---|
| Modes | 8 to 20 | 16 | 16 |
| Width | 12 to 32 | 16 | 16 |
| Depth | 2 to 4 | 2 | 2 |
| Padding on each side | 0 to 0.5 | 0.125 | 0.125 |
| Channel MLP | with, without | without | with |
| Lifting and projection ratio | 1, 2 | 1 | 2 |
| Coordinates | 0 to 1, ±2, ±4 | ±4 | ±2 |
| Solutions normalised | at each node, overall | at each node | overall |
| Factor on the input | 0.3 to 8 | 1 | 1 |
| Factor on the initial spectral weights | 0.1, 1 | 0.1 | 0.1 |
| Rate | 0.005 to 0.06 | 0.01 | 0.01 |
| Factor on the spectral weights' rate | 1 to 10 | 1 | 1 |
| Adam's second beta | 0.95, 0.99 | 0.99 | 0.95 |
| Batch | 2 to 8 | 4 | 4 |
| Samples for each second of budget | 40 to 200 | 100 | 40 |
"""

import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import ufl
from dolfinx import fem
from neuralop.models import FNO
from scipy.linalg import cho_solve_banded, cholesky_banded
from torch import Tensor

import fxpils as fx
from fxpils.core.lattice import grid_of
from fxpils.core.spaces import Fields
from fxpils.training.machine import tuned_for_steps
from fxpils.training.soap import real

Predictor = Callable[[Fields], Fields]
BATCH, RATE, WARM_UP_STEPS = 4, 1e-2, 30


class Peer(NamedTuple):
    """What differs between the two problems in neuraloperator's best settings."""

    channel_mlp: bool
    channel_ratio: int  # Of the lifting and the projection.
    reach: float  # The coordinates that it reads run from -reach to reach.
    scaled_over: tuple[int, ...]  # The axes along which solutions share a mean and a deviation.
    beta: float  # Adam's second.
    samples_per_second: int


class FusedAdamW(torch.optim.AdamW):
    """The fused kernel takes no complex numbers, so it gets real views of the weights."""

    def __init__(self, network: torch.nn.Module, **options: Any) -> None:
        self._weights = list(network.parameters())
        super().__init__([real(w.detach()) for w in self._weights], fused=True, **options)

    def descend(self, loss: Tensor, rate: float) -> None:
        (group,) = self.param_groups
        gradients = torch.autograd.grad(loss, self._weights)
        for view, gradient in zip(group["params"], gradients, strict=True):
            view.grad = real(gradient).contiguous()
        group["lr"] = rate
        self.step()


def image_of(problem: fx.Problem) -> np.ndarray:
    """The dof at each point of the grid."""
    return grid_of(problem.signature.stacked_parts()[0], "The benchmark", "").nodes


def solve_banded(problem: fx.Problem, inputs: Fields) -> Tensor:
    """Solutions by LAPACK's banded Cholesky method: Poisson's source f, or Darcy's field k."""
    V, inner = problem.unknowns["u"].function_space, image_of(problem)[1:-1, 1:-1]
    u, v, k = ufl.TrialFunction(V), ufl.TestFunction(V), fem.Function(V)
    a = ufl.exp(k) * ufl.dot(ufl.grad(u), ufl.grad(v)) * ufl.dx
    form = fem.form(a, jit_options={"cffi_extra_compile_args": ["-O3", "-march=native"]})
    matrix, free = fem.assemble_matrix(form), inner.ravel()
    mass = fem.assemble_matrix(fem.form(u * v * ufl.dx)).to_scipy()[free]

    numbered = matrix.to_scipy().copy()
    numbered.data[:] = np.arange(1, numbered.nnz + 1)
    entries = numbered[free][:, free].tocoo()
    lower = entries.row >= entries.col
    sources = entries.data[lower].astype(int) - 1
    places = (entries.row - entries.col)[lower], entries.col[lower]

    def solve(field: np.ndarray, loads: np.ndarray) -> np.ndarray:
        k.x.array[:], matrix.data[:] = field, 0
        band = np.zeros((len(inner) + 2, len(free)), order="F")
        band[places] = fem.assemble_matrix(matrix, form).data[sources]
        factor = cholesky_banded(band, overwrite_ab=True, lower=True, check_finite=False)
        return cho_solve_banded((factor, True), loads, check_finite=False)

    (values,) = (field.numpy() for field in inputs.values())
    solutions = np.zeros(values.shape)
    if "f" in inputs:
        solutions[:, free] = solve(np.zeros(values.shape[1]), mass @ values.T).T
    else:
        load = mass @ np.ones(values.shape[1])
        solutions[:, free] = [solve(field, load) for field in values]
    return torch.from_numpy(solutions)


def peer_network(peer: Peer) -> torch.nn.Module:
    network = FNO(
        n_modes=(16, 16),
        in_channels=3,
        out_channels=1,
        hidden_channels=16,
        n_layers=2,
        positional_embedding=None,
        domain_padding=0.125,
        use_channel_mlp=peer.channel_mlp,
        lifting_channel_ratio=peer.channel_ratio,
        projection_channel_ratio=peer.channel_ratio,
    )
    for weights in network.fno_blocks.convs.parameters():
        weights.detach().mul_(0.1)
    return network


def train_peer(problem: fx.Problem, peer: Peer, budget: float) -> tuple[Predictor, int]:
    """Make the data and train on it, in that many seconds together. Also counts the steps."""
    end = time.perf_counter() + budget
    torch.manual_seed(0)
    # The last row and column are zero, and without them the FFT has a convenient length.
    image = torch.from_numpy(image_of(problem)[None, :-1, :-1])
    inputs = problem.sample(max(BATCH, round(peer.samples_per_second * budget)), seed=0)
    ((name, values),) = inputs.items()
    x, y = values[:, image].float(), solve_banded(problem, inputs)[:, image].float()
    x_std, x_mean = torch.std_mean(x)
    y_std, y_mean = (m * y.any(dim=0) for m in torch.std_mean(y, peer.scaled_over))  # Exact walls.
    ticks = torch.linspace(-peer.reach, peer.reach, image.shape[1])
    positions = torch.stack(torch.meshgrid(ticks, ticks, indexing="ij"))
    network = peer_network(peer)

    def forward(x: Tensor) -> Tensor:
        channels = torch.cat([(x - x_mean) / x_std, positions.expand(len(x), -1, -1, -1)], dim=1)
        return y_mean + y_std * network(channels)

    def predict(inputs: Fields) -> Fields:
        u = torch.zeros_like(inputs[name])
        u[:, image] = forward(inputs[name][:, image].float()).to(u)
        return {"u": u}

    optimizer = FusedAdamW(network, betas=(0.9, peer.beta), weight_decay=1e-4)
    epochs = (torch.randperm(len(x)).split(BATCH) for _ in itertools.count())
    batches, start, steps = itertools.chain.from_iterable(epochs), time.perf_counter(), 0
    with tuned_for_steps():
        while (left := end - time.perf_counter()) > 0:
            rows, steps = next(batches), steps + 1
            misses = (forward(x[rows]) - y[rows]).flatten(1).norm(dim=1)
            loss = (misses / y[rows].flatten(1).norm(dim=1)).mean()
            optimizer.descend(loss, RATE * min(1, steps / WARM_UP_STEPS) * left / (end - start))
    return predict, steps
