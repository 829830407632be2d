"""The overhead benchmark's label-free steps compute the same loss."""

from benchmarks.overhead import compare
from fxpils.networks.network import network_class
from fxpils.problems.allen_cahn import allen_cahn
from fxpils.training.settings import Settings


def test_the_replay_agrees_with_the_bridge():
    settings = Settings(batch=2, steps=1000)
    assert compare(allen_cahn(9), network_class("lattice"), settings, 1)["Difference"] < 1e-5
