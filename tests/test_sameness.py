"""``operator.on`` takes another mesh of the same problem, and nothing else."""

import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from operators import untrained

import fxpils as fx


def heated(n=8, cell="triangle", degree=1, side=1.0, origin=0.0, **changes):
    data = {
        "k": 1.0,
        "literal": 2.0,
        "wall": 1.0,
        "held": 1.0,
        "heater": 0.5,
        "bump": 1.0,
    } | changes
    corners = origin + np.array([(0, 0), (side, side)])
    square = mesh.create_rectangle(MPI.COMM_SELF, corners, (n, n), mesh.CellType[cell])

    def unit(function):
        return lambda x: function((x - origin) / side)

    V = fem.functionspace(square, ("P", degree))
    u, f, g, c, v = *(fem.Function(V) for _ in range(4)), ufl.TestFunction(V)
    g.interpolate(unit(lambda x: data["wall"] + np.sin(3 * x[1])))
    c.interpolate(unit(lambda x: data["bump"] * (2 + np.sin(4 * x[0]) * x[1])))
    top = unit(lambda x: (x[1] > 0.999) & (x[0] < data["heater"] + 1e-3))
    tags = mesh.meshtags(square, 1, mesh.locate_entities_boundary(square, 1, top), 7)
    k = fem.Constant(square, data["k"])
    F = (k * ufl.dot(ufl.grad(u), ufl.grad(v)) + (c * u - data["literal"] * f) * v) * ufl.dx
    F -= v * ufl.ds(7, subdomain_data=tags)
    left = unit(lambda x: (x[0] < 1e-3) & (x[1] < data["held"] + 1e-3))
    bcs = [fem.dirichletbc(g, fem.locate_dofs_geometrical(V, left))]
    return fx.Problem(F, u, bcs, {"f": fx.GaussianField(f, 0.3 * side)})


@pytest.fixture(scope="module")
def operator(tmp_path_factory):
    untrained(heated()).save(path := tmp_path_factory.mktemp("run"))
    return fx.load(path)


@pytest.mark.parametrize(
    "other", [{"n": 4}, {"n": 26}, {"n": 6, "degree": 2}, {"n": 10, "cell": "quadrilateral"}]
)
def test_another_mesh_is_accepted(operator, other):
    assert operator.on(heated(**other))({"f": 0.5})["u"].isfinite().all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"side": 1.1}, "domain"),
        ({"origin": 0.2}, "domain"),
        ({"k": 1.01}, r"Constant is \[1.01\], not \[1.0\]"),
        ({"literal": 2.1}, "a number in it"),
        ({"bump": 1.1}, "Function has other values"),
        ({"wall": 1.3}, "Dirichlet"),
        ({"held": 0.5}, "Dirichlet"),
        ({"heater": 1.0}, r"ds\(7\) covers another region"),
    ],
)
def test_another_problem_is_refused(operator, change, cause):
    with pytest.raises(fx.InputError, match=f"{cause}.*fx.train"):
        operator.on(heated(n=12, **change))


def test_neither_size_nor_position_matters():
    far = {"side": 1e-6, "origin": 0.1}
    operator = untrained(heated(**far))
    assert operator.on(heated(n=12, **far)).signature.size == 13**2
    with pytest.raises(fx.InputError, match="domain"):
        operator.on(heated(n=12, side=1.1e-6, origin=0.1))


def test_a_curved_boundary_may_be_resolved_but_not_moved(tmp_path):
    def around(radius, size):
        text = f"""SetFactory("OpenCASCADE"); Rectangle(1) = {{0, 0, 0, 1, 1}};
            Disk(2) = {{0.5, 0.5, 0, {radius}}};
            BooleanDifference{{Surface{{1}}; Delete;}}{{Surface{{2}}; Delete;}}\n"""
        (path := tmp_path / "hole.geo").write_text(text)
        V = fem.functionspace(fx.read_mesh(path, size=size).mesh, ("P", 1))
        u, f, v = fem.Function(V), fem.Function(V), ufl.TestFunction(V)
        F = (ufl.dot(ufl.grad(u), ufl.grad(v)) + (u - f) * v) * ufl.dx
        return fx.Problem(F, u, [], {"f": fx.GaussianField(f, 0.3)})

    operator = untrained(around(0.2, 0.2))
    assert operator.on(around(0.2, 0.03)).signature.size > 10 * operator.signature.size
    with pytest.raises(fx.InputError, match="domain"):
        operator.on(around(0.22, 0.03))


@pytest.mark.filterwarnings("ignore::fxpils.TrainingWarning")
def test_another_problem_can_be_trained_on_or_extrapolated_to(operator):
    problem = heated(k=3.0)
    with pytest.warns(fx.RangeWarning, match="Constant"):
        moved = operator.on(problem, extrapolate=True)
    torch.testing.assert_close(moved({"f": 0.5}), operator({"f": 0.5}))
    trained = fx.train(problem, operator, steps=100, test_samples=8, quiet=True)
    assert trained.metrics["test_error"]["u"] < 0.03
