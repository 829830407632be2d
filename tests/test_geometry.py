"""Meshes that resolve what a lattice cannot."""

import fxpils as fx
from benchmarks import geometry


def test_a_random_field_on_a_graded_mesh_is_not_taken_for_a_few_numbers():
    metric = fx.PreconditionedLoss(geometry.diffusion("graded")[0]).metric
    assert metric.anchors is None and metric.rescaling is not None


def test_the_network_tells_two_nearly_touching_bodies_apart():
    problem, V = geometry.diffusion("bodies")
    inputs, near = problem.sample(8, seed=1), geometry.norms("bodies", V)["Near u, %"]
    operator = fx.train(problem, steps=200, test_samples=0, quiet=True)
    predicted, exact = (run(inputs)["u"].double().numpy() for run in (operator, problem.solve))
    # Without its boundary features, the network stays above 50 % even after 600 steps.
    assert geometry.percent(near, predicted, exact) < 30
