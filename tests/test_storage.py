import h5py
import numpy as np
import pytest
import scipy.sparse as sp
import torch
from operators import diffusion, flow, heat, untrained
from torch import nn
from torch.testing import assert_close

import fxpils as fx
from fxpils.files.container import Format

SMALL = Format("test file", version=1)


@pytest.mark.parametrize(("problem", "dtype"), [(diffusion, torch.float32), (flow, torch.float64)])
def test_round_trip_is_exact(tmp_path, problem, dtype):
    operator, inputs = untrained(problem()).to(dtype), problem().sample(3, seed=0, dtype=dtype)
    operator.metrics = {"test_error": {"u/α": 0.1}, "failed": False}
    operator.save(tmp_path)
    state = torch.get_rng_state()
    loaded = fx.load(tmp_path / "operator.h5")
    assert torch.equal(state, torch.get_rng_state())
    assert_close(loaded(inputs), operator(inputs), rtol=0, atol=0)
    assert loaded.metrics == operator.metrics


class Own(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(81, width), nn.BatchNorm1d(width), nn.Linear(width, 81)
        )

    def forward(self, inputs):
        return {"u": self.layers(inputs["old"]) + inputs["power"]}


class Doubled(fx.LatticeNet):
    def forward(self, inputs):
        return {name: 2 * values for name, values in super().forward(inputs).items()}


@pytest.mark.parametrize("make", [Own, lambda width=4: Doubled(heat(), width=width)])
def test_a_users_own_network(tmp_path, make):
    operator, inputs = fx.Operator(make(), heat().signature, heat().scales), heat().sample(2, 0)
    operator.save(tmp_path)
    assert_close(fx.load(tmp_path, model=make())(inputs), operator(inputs))
    with pytest.raises(fx.InputError, match="your own network"):
        fx.load(tmp_path)
    with pytest.raises(fx.InputError, match="another network"):
        fx.load(tmp_path, model=make(5))


def test_a_failed_write_keeps_the_earlier_file(tmp_path):
    SMALL.write(tmp_path / "a.h5", {"x": 1})
    with pytest.raises(fx.InputError, match="cannot hold the object in y"):
        SMALL.write(tmp_path / "a.h5", {"x": np.ones(3), "y": object()})
    assert SMALL.read(tmp_path / "a.h5") == {"x": 1}
    assert [path.name for path in tmp_path.iterdir()] == ["a.h5"]


def test_damage_is_refused_or_harmless(tmp_path):
    path, matrix = tmp_path / "a.h5", sp.eye_array(3, format="csr")
    SMALL.write(path, {"w": torch.arange(40.0), "rest": [("text", 2.5), matrix]})
    original, refused = path.read_bytes(), 0
    for position in range(0, len(original), 11):
        damaged = bytearray(original)
        damaged[position] ^= 1 << position % 8
        path.write_bytes(damaged)
        try:
            content = SMALL.read(path)
        except fx.InputError:
            refused += 1
        else:  # The bit was in padding.
            assert torch.equal(content["w"], torch.arange(40.0))
            assert content["rest"][0] == ("text", 2.5)
            assert (content["rest"][1] != matrix).nnz == 0
    assert refused > 100
    for length in 0, 7, 100, len(original) // 2, len(original) - 1:
        path.write_bytes(original[:length])
        with pytest.raises(fx.InputError, match="damaged"):
            SMALL.read(path)


def test_foreign_newer_and_missing_files(tmp_path):
    path = tmp_path / "operator.h5"
    with pytest.raises(fx.InputError, match="no file"):
        fx.load(tmp_path)
    torch.save({"weights": torch.ones(2)}, path)
    with pytest.raises(fx.InputError, match="is no fxpils operator"):
        fx.load(path)
    h5py.File(path, "w").close()
    with pytest.raises(fx.InputError, match="HDF5 file, but no fxpils operator"):
        fx.load(path)
    Format("fxpils operator", version=99).write(path, {})
    with pytest.raises(fx.InputError, match=r"version 99.*Upgrade"):
        fx.load(path)
