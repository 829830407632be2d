"""A training step of our FNO and of neuraloperator's, at equal modes, width and depth.

A step is the forward pass on one batch of Poisson sources, a mean squared error, the backward
pass and fused AdamW. neuraloperator gets the batch as images and does not pad; our time includes
the way from the dofs to the grid and back, and padding. It runs twice: with its defaults, as in
the paper, and stripped for speed, with no channel MLPs and narrow lifting and projection.
Stripped, its layers have one pointwise product where ours have two. Nothing is compiled.

The blocks differ, so the check is on what they share: given the same weights, the two spectral
convolutions must agree.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tyro
from neuralop.layers.spectral_convolution import SpectralConv
from neuralop.models import FNO
from torch import Tensor, nn

import fxpils as fx
from benchmarks.measure import print_table, side_by_side
from benchmarks.supervised_peer import FusedAdamW, image_of
from fxpils.networks.fno import FourierLayer, FourierTransform
from fxpils.problems.paper import NETWORKS
from fxpils.problems.poisson import poisson
from fxpils.training.soap import real

SIZES = {"small": {"modes": 16, "width": 16, "depth": 3}, "paper": NETWORKS["fno"]}
BATCHES = {"small": 8, "paper": 32}
STRIPPED = {"use_channel_mlp": False, "lifting_channel_ratio": 1, "projection_channel_ratio": 1}


def stepper(network: nn.Module, predict: Callable[[], Tensor], target: Tensor) -> Callable:
    optimizer = FusedAdamW(network)
    return lambda: optimizer.descend(nn.functional.mse_loss(predict().flatten(1), target), 1e-4)


def step_times(problem: fx.Problem, size: str, repeats: int) -> list[dict[str, Any]]:
    modes, width, depth = (SIZES[size][key] for key in ("modes", "width", "depth"))
    inputs = {"f": problem.sample(BATCHES[size], seed=0)["f"].float()}
    target = inputs["f"].flip(0)
    images = inputs["f"][:, image_of(problem)[None]]
    ours, halved = (fx.FNO(problem, modes, width, depth) for _ in range(2))
    usual, stripped = (FNO((modes, modes), 1, 1, width, depth, **kind) for kind in ({}, STRIPPED))
    in_bfloat16 = torch.autocast("cpu", torch.bfloat16)
    runs = {
        "neuraloperator": (usual, lambda: usual(images)),
        "neuraloperator, stripped": (stripped, lambda: stripped(images)),
        "fxpils": (ours, lambda: ours(inputs)["u"]),
        "fxpils, bfloat16": (halved, in_bfloat16(lambda: halved(inputs)["u"])),
    }
    repeats *= max(BATCHES.values()) // BATCHES[size]
    times = side_by_side({name: stepper(*run, target) for name, run in runs.items()}, repeats)
    return [
        {
            "Size": size,
            "Batch": BATCHES[size],
            "Network": name,
            "Real parameters": sum(real(weights).numel() for weights in network.parameters()),
            "Step (ms)": 1e3 * times[name],
            "Speed-up": times["neuraloperator"] / times[name],
            "Over stripped": times["neuraloperator, stripped"] / times[name],
        }
        for name, (network, _) in runs.items()
    ]


@torch.no_grad()
def difference(nodes: int = 65, modes: int = 16, width: int = 4) -> float:
    """The relative distance between the two spectral convolutions of a periodic field."""
    theirs = SpectralConv(width, width, (modes, modes), bias=False)
    ours = FourierLayer(FourierTransform([np.linspace(0, 1, nodes)] * 2, modes, padding=0), width)
    # They halve the last axis and we the first, so one grid is the other's transpose.
    ours.spectral.copy_(real(theirs.weight.to_tensor()).permute(3, 2, 4, 0, 1).flatten(0, 3))
    period = torch.randn(2, width, nodes - 1, nodes - 1)
    closed = nn.functional.pad(period, (0, 1, 0, 1), mode="circular")
    found = ours.convolve(closed.transpose(1, 3)).transpose(1, 3)[:, :, :-1, :-1]
    return torch.dist(found, theirs(period)).item() / found.norm().item()


def main(nodes: int = 65, sizes: tuple[str, ...] = tuple(SIZES), repeats: int = 15) -> None:
    """Time the training steps.

    Args:
        nodes: The number of nodes along each side of the square.
        sizes: Any of small (width 16, 3 layers) and paper (width 64, 5 layers).
        repeats: The number of timed steps at the paper's size; a smaller batch gets more.
    """
    torch.manual_seed(0)
    problem = poisson(nodes)
    print(f"The spectral convolutions differ by {difference():.1e}.")
    print_table(row for size in sizes for row in step_times(problem, size, repeats))


if __name__ == "__main__":
    tyro.cli(main)
