"""Ranks that are given different runs. The job runs this file as its script."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch

import fxpils as fx
from fxpils.ranks import world

SHORT = {"steps": 2, "test_samples": 0, "quiet": True, "device": "cpu"}


class Layer(torch.nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(49, 49), activation)

    def forward(self, inputs):
        return {"u": self.layers(inputs["f"])}


def job(folder):
    rank, same = world().rank, tiny.diffusion()
    activation = (torch.nn.Tanh, torch.nn.ReLU)[rank]()
    for problem, options, words in [
        (tiny.diffusion(source=1 + rank / 100), {}, "form"),
        (tiny.diffusion(cells=6 - rank), {}, "size of each field"),
        (same, {"out": folder / f"run {rank}"}, "out is"),
        (same, {"out": folder / "run" if rank else None}, "out is None"),
        (same, {"seed": rank}, "seed is 0 on one, 1 on the other.*sweep"),
        (same, {"steps": 2 - 2 * rank}, "whole number"),
        (same, {"model": ("lattice", "absent")[rank]}, "no network 'absent'"),
        (same, {"model": fx.FNO(same, modes=2, width=2, padding=rank)}, "padding"),
        (same, {"model": Layer(activation)}, "layers"),
        (same, {"loss": fx.PreconditionedLoss(same, norm=("mass", "dual")[rank])}, "norm"),
    ]:
        with pytest.raises(fx.InputError, match=words):
            fx.train(problem, **SHORT | {"model": tiny.network(problem)} | options)
    operator = fx.train(same, tiny.network(same), **SHORT | {"quiet": rank > 0})
    (folder / f"rank {rank}").write_text(str(operator.metrics["steps"]))


def test_ranks_with_different_runs_are_all_refused_and_can_go_on(tmp_path):
    command = ["mpirun", "-n", "2", sys.executable, __file__, str(tmp_path)]
    environment = os.environ | {"MPIEXEC_TIMEOUT": "240"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {"rank 0": "2", "rank 1": "2"}


if __name__ == "__main__":
    job(Path(sys.argv[1]))
