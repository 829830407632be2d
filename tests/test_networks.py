"""The FNO, GAOT and DeepONet."""

from functools import cache

import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
from hypothesis import given, settings
from hypothesis import strategies as st
from mpi4py import MPI

import fxpils as fx
from fxpils import FNO, GAOT
from fxpils.networks.fno import FourierLayer, FourierTransform
from fxpils.networks.gaot import Neighbours, NeighbourSum, PatchTransformer
from fxpils.networks.network import network_class
from fxpils.networks.nodal import Pointwise
from fxpils.problems.paper import NETWORKS
from fxpils.problems.poisson import poisson
from fxpils.problems.stokes import stokes

pytestmark = pytest.mark.filterwarnings("ignore:Training failed")
NAMES = ["fno", "gaot", "deeponet"]


@cache
def square(nodes):
    return poisson(nodes, modes=2)


@cache
def box(dimension):
    """Two unknowns of different degrees, driven by a field and a constant."""
    create = [mesh.create_unit_interval, mesh.create_unit_square, mesh.create_unit_cube]
    domain = create[dimension - 1](MPI.COMM_SELF, *(4, 3, 2)[:dimension])
    V = fem.functionspace(domain, ("Lagrange", 2, (2,)))
    Q = fem.functionspace(domain, ("Lagrange", 1))
    u, p, f = fem.Function(V, name="u"), fem.Function(Q, name="p"), fem.Function(Q)
    c, v, q = fem.Constant(domain, 1.0), ufl.TestFunction(V), ufl.TestFunction(Q)
    F = [(ufl.dot(u, v) - f * v[0] - c * v[1]) * ufl.dx, (p - f) * q * ufl.dx]
    return fx.Problem(F, [u, p], inputs={"f": fx.SineSeries(f, 1), "c": fx.Uniform(c, 1, 2)})


@settings(derandomize=True, deadline=None, max_examples=12)
@given(st.lists(st.sampled_from([9, 13, 17]), min_size=1, max_size=3), st.integers(1, 8))
def test_the_fourier_layer_agrees_with_the_fft(shape, modes):
    torch.manual_seed(0)
    transform = FourierTransform([np.linspace(2, 5, n) for n in shape], modes, padding=0.25)
    layer, x = FourierLayer(transform, 3).double(), torch.randn(2, *shape, 3).double()

    halved, axes = x.clone(), [*range(2, len(shape) + 1), 1]  # rfftn halves its last axis.
    for axis in axes:
        halved.movedim(axis, 0)[[0, -1]] /= 2
    period = [(shape[axis - 1] - 1) * 5 // 4 for axis in axes]
    spectrum = torch.fft.rfftn(halved, period, axes)
    signed = [np.arange(modes) - modes // 2] * (len(shape) - 1)
    low = (slice(None), *map(torch.tensor, np.ix_(np.arange(modes // 2 + 1), *signed)))
    weights = torch.complex(*layer.spectral.view(*transform.shape, 2, 3, 3).unbind(-3))
    kept = torch.zeros_like(spectrum)
    kept[low] = torch.einsum("b...i,...io->b...o", spectrum[low], weights)
    expected = torch.fft.irfftn(kept, period, axes)[:, *map(slice, shape)]
    torch.testing.assert_close(layer.convolve(x), expected)


def test_the_fourier_layer_converges_on_graded_grids():
    def at_the_end(nodes):
        torch.manual_seed(0)
        ticks = np.linspace(0, 1, nodes) ** 1.3
        layer = FourierLayer(FourierTransform([ticks], 8, 0.25), 1).double()
        return layer.convolve(torch.tensor(np.exp(ticks))[None, :, None])[0, -1].item()

    coarse, fine, limit = map(at_the_end, (65, 129, 4097))
    assert (coarse - limit) / (fine - limit) == pytest.approx(4, rel=0.1)


def test_the_fno_puts_each_value_at_its_node():
    """Without its layers it is a pointwise function, so equal inputs give equal outputs."""
    problem = box(2)
    network = FNO(problem)
    network.layers = torch.nn.Identity()
    network.position = torch.nn.Linear(2, 16)
    network.project = torch.nn.Linear(16, 3)
    with torch.no_grad():
        network.lift.weight.copy_(torch.eye(16, 2))
        network.position.weight.copy_(torch.eye(16, 2).roll(2, 0))
        network.project.weight.copy_(torch.eye(16)[[2, 3, 0]])
        network.position.bias.zero_(), network.project.bias.zero_()
    inputs = problem.sample(2, seed=0)
    outputs, points = (
        network(inputs),
        problem.unknowns["u"].function_space.tabulate_dof_coordinates(),
    )
    torch.testing.assert_close(outputs["p"], inputs["f"])
    torch.testing.assert_close(outputs["u"][1], torch.tensor(2 * points[:, :2] - 1).float().ravel())


@pytest.mark.parametrize("points", [(7,), (9, 5), (4, 3, 2)])
def test_a_pointwise_layer_is_a_linear_one_to_second_derivatives(points):
    torch.manual_seed(0)
    layer, x = Pointwise(3, 5), torch.randn(2, *points, 3, requires_grad=True)

    def derivatives(y):
        leaves = [x, layer.weight, layer.bias]
        first = torch.autograd.grad(y.sin().mean(), leaves, create_graph=True)
        return y, first, torch.autograd.grad(sum(d.square().sum() for d in first), leaves)

    torch.testing.assert_close(derivatives(layer(x)), derivatives(x @ layer.weight.T + layer.bias))


def test_the_fno_under_autocast_is_near_that_in_double_precision():
    torch.manual_seed(0)
    network, f = FNO(square(13)), torch.randn(2, 13**2)

    def output_and_gradient(f):
        with torch.autocast("cpu", torch.bfloat16):  # It leaves float64 alone.
            u = network.to(f)({"f": f})["u"]
        gradients = torch.autograd.grad(u.square().sum(), [*network.parameters()])
        return u, torch.cat([gradient.ravel() for gradient in gradients])

    for low, high in zip(output_and_gradient(f), output_and_gradient(f.double()), strict=True):
        assert low.dtype == torch.float32
        assert 1e-4 < (low - high).norm() / high.norm() < 0.03


def test_the_fno_gives_the_same_in_chunks(monkeypatch):
    torch.manual_seed(0)
    network, inputs = FNO(square(13)), {"f": torch.randn(5, 13**2)}
    whole = network(inputs)
    monkeypatch.setattr("fxpils.networks.fno.VALUES_AT_ONCE", 2 * 13**2 * 16)
    torch.testing.assert_close(network(inputs), whole)


def test_an_exported_fno_predicts_the_same(tmp_path):
    problem = square(13)
    operator = fx.Operator(FNO(problem, depth=1), problem.signature, problem.scales)
    operator.export(tmp_path / "fno.pt2")
    program = torch.export.load(tmp_path / "fno.pt2").module()
    for count in (1, 5):
        inputs = {"f": problem.sample(count, seed=0)["f"].float()}
        torch.testing.assert_close(program(inputs), operator(inputs))


def test_neighbourhood_statistics():
    sources = np.array([[1.0, 0], [-1, 0], [0, 2], [9, 9]])
    found = Neighbours(sources, np.array([[0.0, 0], [-9, -9]]), radius=4).statistics.values
    near = sources[:3] / 4
    distances, covariance = np.linalg.norm(near, axis=1), np.cov(near.T, bias=True)
    expected = [
        2,
        distances.mean(),
        distances.var(),
        *near.mean(0),
        *np.linalg.eigvalsh(covariance),
    ]
    np.testing.assert_allclose(found, [expected, np.zeros(7)], atol=1e-12)


def test_the_neighbour_sum_agrees_with_dense_attention():
    torch.manual_seed(0)
    sources, targets, x = (torch.rand(*shape).double() for shape in [(30, 2), (5, 2), (30, 2, 4)])
    layer = NeighbourSum(sources.numpy(), targets.numpy(), [0.5], 4, taper=False).double()
    offsets = (sources - targets[:, None]) / 0.5
    scores = torch.cosine_similarity(layer.query(targets)[:, None], layer.key(sources), dim=2)
    attention = scores.masked_fill(offsets.norm(dim=2) > 1, -np.inf).softmax(dim=1)
    kernel = layer.kernel(torch.cat([targets[:, None].expand_as(offsets), offsets], dim=2))
    expected = layer.mix(torch.einsum("ts,tsc,sbc->tbc", attention, kernel, x))
    torch.testing.assert_close(layer(x) - layer(0 * x), expected)


def test_a_patch_is_a_block_of_neighbours():
    order = PatchTransformer((4, 4), channels=1, width=4, depth=1, heads=1, patch=2).order
    assert order[:8].tolist() == [0, 1, 4, 5, 2, 3, 6, 7]


@pytest.mark.parametrize(
    ("name", "dimension"), [(n, d) for n in NAMES for d in (1, 2, 3) if (n, d) != ("gaot", 1)]
)
def test_every_weight_is_used_and_samples_stay_apart(name, dimension):
    torch.manual_seed(0)
    problem = box(dimension)
    network, inputs = network_class(name)(problem), problem.sample(3, seed=0)
    outputs = network(inputs)
    alone = network({key: values[1:2] for key, values in inputs.items()})
    for key, layout in problem.signature.unknowns.items():
        assert outputs[key].shape == (3, layout.size)
        torch.testing.assert_close(alone[key], outputs[key][1:2])
    sum(values.square().sum() for values in outputs.values()).backward()
    assert all(weights.grad.any() for weights in network.parameters())


@pytest.mark.parametrize(
    ("name", "sizes"), [("fno", {"modes": 6}), ("gaot", {"side": 8}), ("deeponet", {"sensors": 8})]
)
def test_a_network_learns_loads_and_moves_to_a_finer_mesh(name, sizes, tmp_path):
    torch.manual_seed(0)
    problem, finer = square(13), square(25)
    network = network_class(name)(problem, **sizes)
    operator = fx.train(problem, network, steps=120, test_samples=8, quiet=True)
    assert operator.metrics["test_error"]["u"] < 0.25

    operator.save(tmp_path / "operator.h5")
    loaded, inputs = fx.load(tmp_path), problem.sample(2, seed=0)
    torch.testing.assert_close(loaded(inputs), operator(inputs), rtol=0, atol=0)
    inputs = finer.sample(8, seed=0)
    assert finer.estimate_error(loaded.on(finer)(inputs), inputs)["u"].mean() < 0.25


def test_the_papers_fno_has_three_million_complex_weights():
    network = FNO(square(13), **NETWORKS["fno"])
    assert sum(layer.spectral.numel() for layer in network.layers) == 2 * 5 * 64**2 * 16 * 9


def test_refusals():
    with pytest.raises(fx.InputError, match=r"needs a grid.*'lattice' or 'gaot'"):
        FNO(stokes(size=0.25))
    with pytest.raises(fx.InputError, match="2D and 3D"):
        GAOT(box(1))
    with pytest.raises(fx.InputError, match="even side"):
        GAOT(square(13), side=7)
    for name in NAMES:
        with pytest.raises(fx.InputError, match="width is 0"):
            network_class(name)(square(13), width=0)
