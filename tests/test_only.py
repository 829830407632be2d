"""``only=``, against the outputs of the whole prediction."""

import copy
import functools
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
from operators import HIDDEN, hiding, spaces, square, surveyed, untrained
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from ufl import dot, dx, grad, inner

import fxpils as fx

STRIP = """
SetFactory("OpenCASCADE");
DefineConstant[width = 1];
Rectangle(1) = {0, 0, 0, width, 1};
Physical Surface("strip") = {1};
Physical Curve("top") = {3};
MeshSize{:} = 0.15;
"""


def corner(domain):
    """The measure of the boundary's facets at the origin, which are as many on any mesh."""
    side = 1.01 / (len(domain.geometry.x) ** 0.5 - 1)
    facets = mesh.locate_entities_boundary(domain, 1, lambda x: x[0] + x[1] < side)
    return ufl.Measure("ds", domain, subdomain_data=mesh.meshtags(domain, 1, facets, 1))(1)


@functools.cache
def plate(n=4, field=False):
    """A mesh that a number moves, with Dirichlet data and a load that are proportional inputs."""
    V = fem.functionspace(square(n), ("P", 1))
    u, g, k, v = fem.Function(V, name="u"), fem.Function(V), fem.Function(V), ufl.TestFunction(V)
    bend, load = fem.Constant(V.mesh, 0.0), fem.Constant(V.mesh, 1.0)
    x, normal = ufl.SpatialCoordinate(V.mesh), ufl.FacetNormal(V.mesh)
    left = fem.locate_dofs_geometrical(V, lambda x: np.isclose(x[0], 0))
    inputs = {"bend": fx.Uniform(bend, 0, 0.2), "load": fx.Uniform(load, 1, 2)}
    inputs |= {"g": fx.GaussianField(g, 0.5)} | ({"k": fx.GaussianField(k, 0.5)} if field else {})
    flux = -ufl.exp(k) * grad(u)
    return fx.Problem(
        (dot(flux, grad(v)) + load * v) * dx,
        u,
        [fem.dirichletbc(g, left)],
        inputs,
        outputs={"loss": dot(flux, normal) * corner(V.mesh), "flux": flux, "twice": 2 * load},
        displacement=bend * ufl.as_vector([ufl.sin(2 * x[1]), x[0] ** 2]),
    )


@functools.cache
def channel():
    """A mixed element, with periodic ends, slip walls and a gauge."""
    W = spaces(square())["m"]
    w, f = fem.Function(W, name="w"), fem.Constant(W.mesh, np.ones(2))
    (u, p), (v, q) = ufl.split(w), ufl.TestFunctions(W)
    x, normal = ufl.SpatialCoordinate(W.mesh), ufl.FacetNormal(W.mesh)
    F = (inner(grad(u), grad(v)) - p * ufl.div(v) - q * ufl.div(u) + dot(u - x[1] * f, v)) * dx
    walls = mesh.locate_entities_boundary(W.mesh, 1, lambda x: np.isclose(x[1] * (1 - x[1]), 0))
    bcs = [fx.periodic(W, 0), fx.slip(W.sub(0), walls)]
    outputs = {"shear": u[0].dx(1) * corner(W.mesh), "pressure": p * corner(W.mesh)}
    outputs["drag"] = p * normal[1] * ufl.ds
    return fx.Problem(F, w, bcs, {"f": fx.Uniform(f, 1, 2)}, outputs=outputs)


@functools.cache
def waves():
    """Complex edge elements, with data on the boundary."""
    V = fem.functionspace(square(), ("N1curl", 1))
    u, g = (fem.Function(V, name=name, dtype=np.complex128) for name in "ug")
    v = ufl.TestFunction(V)
    F = (inner(ufl.curl(u), ufl.curl(v)) + (1 + 1j) * inner(u, v)) * dx
    V.mesh.topology.create_connectivity(1, 2)
    wall = fem.locate_dofs_topological(V, 1, mesh.locate_entities(V.mesh, 1, lambda x: x[0] < 0.01))
    outputs = {"curl": ufl.curl(u) * corner(V.mesh)}
    inputs = {"g": fx.GaussianField(g, 0.5)}
    return fx.Problem(F, u, [fem.dirichletbc(g, wall)], inputs, outputs=outputs)


@functools.cache
def cooling():
    """A time step."""
    V = fem.functionspace(square(), ("P", 1))
    u, old, v = fem.Function(V, name="u"), fem.Function(V), ufl.TestFunction(V)
    F = ((u - old) * v + 0.01 * inner(grad(u), grad(v))) * dx
    outputs = {"rate": (u - old) * dx, "edge": u**2 * corner(V.mesh)}
    inputs = {"old": fx.GaussianField(old, 0.5)}
    return fx.Problem(F, u, [], inputs, outputs=outputs, feedback={"old": "u"}, horizon=2)


class Sizes(TorchDispatchMode):
    """The sizes of the tensors that are computed, views apart."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.sizes.append(result.numel())
        return result


def wide(problem, count=2, seed=0):
    return {
        n: x.to(torch.promote_types(x.dtype, torch.float64))
        for n, x in problem.sample(count, seed).items()
    }


def agrees(operator, problem, inputs, names):
    expected = operator.predict(inputs, precise=True)
    expected |= problem.evaluate(expected, inputs)
    found = operator(inputs, only=names)
    assert list(found) == list(names)
    for name in names:
        assert_close(
            found[name], expected[name], rtol=0, atol=1e-11 * expected[name].abs().max().item()
        )


def lattice(problem, depth=1):
    """The default network with all of its parts, and modes that are random."""
    network = fx.LatticeNet(problem.signature, (4, 4), width=8, depth=depth, modes=4)
    for combination in network.combinations:
        combination.shapes.normal_()
    return network


@pytest.mark.parametrize("make", [plate, lambda: plate(field=True), channel, waves, cooling])
def test_any_results_are_those_of_the_whole_prediction(make):
    problem, rng = make(), np.random.default_rng(0)
    operator, known = surveyed(problem, lattice), list(problem.signature.results)
    for seed, names in enumerate([*([name] for name in known), *rng.choice(known, (3, 2))]):
        agrees(operator, problem, wide(problem, [1, 3, 35][seed % 3], seed), dict.fromkeys(names))
    assert list(operator(wide(problem))) == known


@pytest.mark.parametrize("make", [lambda p: fx.FNO(p, width=4), lambda p: lattice(p, depth=0)])
def test_other_networks_give_them_too(make):
    agrees(untrained(plate(), make), plate(), wide(plate()), ["loss"])


def computed(operator, inputs, name):
    operator(inputs, only=name)
    with Sizes() as seen:
        operator(inputs, only=name)
    return seen.sizes


def test_only_the_boundary_data_grows_with_the_mesh():
    coarse = surveyed(plate(), lattice)
    problems = plate(8), plate(32)
    operators = [coarse.on(problem) for problem in problems]
    inputs = {"bend": 0.1, "load": 1.5, "g": 0.1}
    small, large = (sum(computed(operator, inputs, "loss")) for operator in operators)
    assert large - small < 33**2 - 9**2  # Less than one number for each further node.
    agrees(operators[1], problems[1], wide(problems[1]), ["loss"])


def test_a_design_moves_only_the_nodes_that_are_read(tmp_path):
    (tmp_path / "strip.geo").write_text(STRIP)
    domain = fx.read_mesh(tmp_path / "strip.geo")
    V = fem.functionspace(domain.mesh, ("P", 1))
    u, v = fem.Function(V, name="u"), ufl.TestFunction(V)
    inputs = {
        "width": fx.Uniform(domain.parameter("width"), 0.9, 1.1),
        "outline": fx.BoundedField(domain.boundary_motion("top"), 0.5, -0.03, 0.03),
    }
    F = (inner(grad(u), grad(v)) + (u - 1) * v) * dx + u * v * domain.ds("top")
    outputs = {"loss": dot(grad(u), ufl.FacetNormal(domain.mesh)) * domain.ds("top")}
    problem = fx.Problem(F, u, [], inputs, outputs=outputs)
    operator, whole = untrained(problem, lattice), problem.signature.mesh.points.size
    agrees(operator, problem, wide(problem, 3), ["loss"])
    assert whole in computed(operator, wide(problem, 1), None)
    assert not {whole, whole // 2} & set(computed(operator, wide(problem, 1), "loss"))


def test_a_gauge_needs_the_whole_field_only_where_it_counts():
    operator = untrained(channel(), lattice)
    sizes = {n: sum(computed(operator, {"f": 1.5}, n)) for n in channel().signature.outputs}
    assert max(sizes["shear"], sizes["drag"]) < 0.8 * sizes["pressure"]


def test_derivatives_in_the_inputs_and_the_weights():
    problem = plate(field=True)
    operator, inputs = surveyed(problem, lattice), wide(problem, 1)

    def loss(*values, only="loss"):
        return operator(dict(zip(inputs, values, strict=True)), only=only)["loss"]

    point = [x.clone().requires_grad_() for x in inputs.values()]
    assert torch.autograd.gradcheck(loss, point, fast_mode=True)
    leaves = [*point, *operator.parameters()]
    expected = torch.autograd.grad(loss(*point, only=None), leaves)
    assert_close(torch.autograd.grad(loss(*point), leaves), expected)
    for transform in torch.func.jacrev, torch.func.jacfwd:
        for only in "loss", None:
            slope = transform(functools.partial(loss, only=only))(*inputs.values())
            assert_close(slope[0, 0], expected[0])
    many = wide(problem, 3)
    mapped = torch.func.vmap(loss)(*(x[:, None] for x in many.values()))
    assert_close(mapped[:, 0], operator(many)["loss"])


def test_a_plan_follows_the_weights():
    problem = plate()
    operator, inputs = surveyed(problem, lattice), wide(problem)

    def disturbed(operator):
        for tensor in (*operator.parameters(), *operator.buffers()):
            tensor.data *= 1.1
        return operator

    first = operator(inputs, only="loss")["loss"]
    for twin in copy.deepcopy(operator), pickle.loads(pickle.dumps(operator)):
        agrees(disturbed(twin), problem, inputs, ["loss"])
    assert torch.equal(operator(inputs, only="loss")["loss"], first)
    agrees(disturbed(operator.double()), problem, inputs, ["loss"])
    agrees(disturbed(operator), problem, inputs, ["loss"])
    operator.load_state_dict(disturbed(copy.deepcopy(operator)).state_dict(), assign=True)
    agrees(operator, problem, inputs, ["loss"])
    operator.model = fx.LatticeNet(problem, width=4, depth=1)
    agrees(operator, problem, inputs, ["loss"])
    trained = fx.train(problem, model=operator, steps=2, test_samples=0, quiet=True)
    agrees(trained, problem, inputs, ["loss"])


def test_inputs_and_names_are_checked():
    operator, inputs = surveyed(plate(), lattice), wide(plate(), 1)
    with pytest.raises(fx.RangeError, match="'bend' of sample 0"):
        operator(inputs | {"bend": 0.3}, only="loss")
    for only in [], ["lift"], 3, [["loss"]]:
        with pytest.raises(fx.InputError, match=r"one or more of the names \['u', 'loss'"):
            operator(inputs, only=only)
    operator.model.decoders[0].head.bias.data[:] = torch.nan
    with pytest.raises(fx.RangeError, match="'u' for sample 0 is NaN"):
        operator(inputs, only="loss")


def test_the_same_inputs_are_refused():
    problem, refusals = plate(32), 0
    operator, inputs = surveyed(problem, lattice), wide(problem, 1)
    noise = torch.randn(inputs["g"].shape, generator=torch.Generator().manual_seed(0))

    def complaint(g, only):
        try:
            operator(inputs | {"g": g}, only=only)
        except fx.RangeError as error:
            return str(error)

    for g in (inputs["g"] + size * noise for size in (0, 0.1, 1, 10, 100)):
        expected = complaint(g, None)
        assert complaint(g, "loss") == expected
        refusals += bool(expected)
    assert 0 < refusals < 5


def test_a_roll_out_has_the_outputs_of_each_step():
    problem = cooling()
    operator, inputs = untrained(problem, lattice), wide(problem)
    whole = operator.rollout(inputs, 2)
    second = problem.evaluate({"u": whole["u"][:, 1]}, {"old": whole["u"][:, 0]})
    assert_close({name: whole[name][:, 1] for name in second}, second)
    assert_close(operator.rollout(inputs, 2, only=["rate"]), {"rate": whole["rate"]})


@pytest.mark.filterwarnings("error:No complete tensor")
def test_exported_outputs_run_without_fxpils(tmp_path):
    cases = []
    for index, (problem, only) in enumerate([(cooling(), None), (plate(), ["loss"])]):
        operator, path = untrained(problem, lattice), str(tmp_path / f"{index}.pt2")
        operator.export(path, torch.float64, only)
        batches = [wide(problem, count) for count in (1, 37)]
        cases.append((path, [(inputs, operator(inputs, only=only)) for inputs in batches]))
    torch.save(cases, tmp_path / "cases.pt")
    program = """
import torch
for path, pairs in torch.load("cases.pt"):
    predict = torch.export.load(path).module()
    for inputs, expected in pairs:
        torch.testing.assert_close(predict(inputs), expected)
"""
    command = [sys.executable, "-c", hiding("fxpils", *HIDDEN) + program]
    subprocess.run(command, cwd=tmp_path, check=True)
