"""The default network, its transfers between mesh and lattice, and the optimiser."""

import numpy as np
import pytest
import torch
from dolfinx import fem
from hypothesis import given, settings
from hypothesis import strategies as st
from small_problems import box, scalar

import fxpils as fx
from fxpils.core.lattice import Lattice, covering, moments
from fxpils.forms.spaces import layout_of, mesh_nodes
from fxpils.networks.coding import extension
from fxpils.training.soap import Soap


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.lists(st.integers(3, 9), min_size=1, max_size=3), st.integers(0, 100))
def test_splines_reproduce_linear_functions(shape, seed):
    rng, dimension = np.random.default_rng(seed), len(shape)
    lattice = Lattice(rng.normal(size=dimension), rng.uniform(0.1, 2, dimension), tuple(shape))
    inside = rng.uniform(0.5, np.array(shape) - 1.5, (20, dimension))
    points = lattice.origin + lattice.spacing * inside
    np.testing.assert_allclose(lattice.spline(points) @ lattice.points(), points, atol=1e-12)


@pytest.mark.parametrize(
    ("cells", "cell"),
    [((3,), None), ((2, 3), "triangle"), ((30, 30), "quadrilateral"), ((2, 2, 2), "tetrahedron")],
)
def test_averages_of_a_linear_field_do_not_depend_on_the_mesh(cells, cell):
    domain = box(*cells, cell=cell)
    part = layout_of("f", fem.Function(fem.functionspace(domain, ("Lagrange", 1)))).parts[0]
    lattice = covering(mesh_nodes(domain), (8,) * len(cells))
    averages = moments(mesh_nodes(domain), part.nodes, lattice)
    points = lattice.points()
    bulk = (np.abs(points - 0.5) < 0.26).all(axis=1)
    ones = averages.sum(axis=1)[bulk]
    np.testing.assert_allclose(ones, ones.mean(), rtol=0.03)
    found = (averages @ part.nodes.points)[bulk] / ones[:, None]
    np.testing.assert_allclose(found, points[bulk], atol=4e-3)


def test_boundary_data_is_read_on_the_boundary_only():
    signature = scalar(8, 8, walls="input").signature
    part, support = signature.inputs["g"].parts[0], signature.support["g"]
    (spread,) = extension(part, support, len(part.dofs))
    assert len(support) == 32 and set(spread.indices) == set(support)
    np.testing.assert_array_equal(spread[support].indices, support)


@pytest.mark.parametrize("batch", [2, 16])
def test_neither_a_gradient_nor_autocast_changes_the_network_much(batch):
    torch.manual_seed(0)
    problem = scalar(8, 8)
    network, inputs = fx.LatticeNet(problem), problem.sample(batch, seed=0)
    exact = network(inputs)["u"]
    for tracked in False, True:
        with torch.autocast("cpu"), torch.set_grad_enabled(tracked):
            rounded = network(inputs)["u"]
        assert 1e-4 < (rounded - exact).norm() / exact.norm() < 0.03
    rounded.sum().backward()
    with torch.no_grad():
        torch.testing.assert_close(network(inputs)["u"], exact)


def test_an_operator_trained_on_a_coarse_mesh_works_on_a_fine_one():
    coarse, fine = scalar(16, 16), scalar(40, 40)
    operator = fx.train(coarse, steps=150, test_samples=8, quiet=True)
    moved, inputs = operator.on(fine), fine.sample(8, seed=1)
    exact = fine.solve(inputs)["u"]
    errors = (moved(inputs)["u"] - exact).norm(dim=1) / exact.norm(dim=1)
    assert operator.metrics["test_error"]["u"] < 0.08 and errors.mean() < 0.12


def test_predictions_follow_every_change_of_the_weights():
    problem = scalar(8, 8)
    network, inputs = fx.LatticeNet(problem), problem.sample(2, seed=0)
    for change in (lambda: None, lambda: [p.data.add_(0.01) for p in network.parameters()]):
        change()
        with torch.no_grad():
            remembered = network(inputs)
        torch.testing.assert_close(remembered, network(inputs))
    with torch.no_grad():
        widened = network.double()({name: x.double() for name, x in inputs.items()})
    torch.testing.assert_close(widened["u"].float(), remembered["u"], atol=1e-4, rtol=1e-4)


def test_a_thin_domain_gets_a_long_lattice():
    shape = fx.LatticeNet(scalar(400, 4, size=(100.0, 1.0))).settings["shape"]
    assert shape[1] == 4 and shape[0] >= 128


def test_a_lattice_that_cannot_be_halved_is_refused():
    with pytest.raises(fx.InputError, match="one size for each axis"):
        fx.LatticeNet(scalar(8, 8), shape=(14, 16))


def test_soap_solves_a_rotated_ill_conditioned_problem_that_adam_does_not():
    generator = torch.Generator().manual_seed(0)
    rotations = torch.linalg.qr(torch.randn(2, 8, 8, generator=generator)).Q
    left, right = rotations * torch.logspace(0, -1, 8) @ rotations.mT
    target = torch.randn(8, 8, generator=generator)

    def error(kind):
        weight = torch.zeros(8, 8, requires_grad=True)
        optimizer = kind([weight], lr=0.1)
        for step in range(300):
            optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 300)
            optimizer.zero_grad()
            (left @ (weight - target) @ right).square().sum().backward()
            optimizer.step()
        return (weight - target).norm().item()

    assert error(Soap) < 0.2 * error(torch.optim.Adam)
