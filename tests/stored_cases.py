"""Small problems whose files hold every kind of stored value.

``python -m tests.stored_cases FOLDER`` writes the fixtures of a new format version.
"""

import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import basix.ufl
import numpy as np
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import div, dot, dx, grad, inner

import fxpils as fx
from tests.mesh_tools import SQUARE, written
from tests.tiny import at_step

RUN = {"steps": 40, "batch": 2, "test_samples": 2, "quiet": True}


def on_edge(x):
    return np.isclose(x[0] * x[1] * (1 - x[0]) * (1 - x[1]), 0)


def stokes():
    """A mixed element with a gauge, the block norm and a multigrid cycle."""
    square = mesh.create_unit_square(MPI.COMM_SELF, 4, 4)
    P2, P1 = (basix.ufl.element("P", "triangle", d, shape=s) for d, s in ((2, (2,)), (1, ())))
    W = fem.functionspace(square, basix.ufl.mixed_element([P2, P1]))
    V = W.sub(0).collapse()[0]
    w, f = fem.Function(W, name="w"), fem.Function(V)
    (u, p), (v, q) = ufl.split(w), ufl.TestFunctions(W)
    F = (inner(grad(u), grad(v)) - p * div(v) - q * div(u) - dot(f, v)) * dx
    walls = fem.locate_dofs_geometrical((W.sub(0), V), on_edge)
    bcs = [fem.dirichletbc(fem.Function(V), walls, W.sub(0))]
    return fx.Problem(F, w, bcs, {"f": fx.SineSeries(f, modes=2)})


def convection():
    """Factorisations at several anchors, given rows as Dirichlet data, and materials."""
    square = mesh.create_unit_square(MPI.COMM_SELF, 4, 4)
    V = fem.functionspace(square, ("P", 1))
    u, g, v = fem.Function(V), fem.Function(V), ufl.TestFunction(V)
    wind, f = fem.Constant(square, 1.0), fem.Function(fem.functionspace(square, ("DG", 0)))
    F = (dot(grad(u), grad(v)) + (wind * u.dx(0) - f) * v) * dx
    rows = np.random.default_rng(0).random((40, 2)) @ V.tabulate_dof_coordinates()[:, :2].T
    inputs = {
        "wind": fx.Uniform(wind, -8, 8),
        "g": fx.Empirical(g, rows),
        "f": fx.PerGroup(f, [np.arange(8), np.arange(8, 20)], 1, 5, log=True),
    }
    return fx.Problem(F, u, [fem.dirichletbc(g, fem.locate_dofs_geometrical(V, on_edge))], inputs)


def reaction():
    """A nonlinear time step, evaluated at quadrature points."""
    square = mesh.create_unit_square(MPI.COMM_SELF, 2, 2, mesh.CellType.quadrilateral)
    V = fem.functionspace(square, ("P", 3))
    u, old, v = fem.Function(V, name="u"), fem.Function(V), ufl.TestFunction(V)
    F = ((u + u**3 / 10 - old) * v + 0.02 * (1 + u**2) * dot(grad(u), grad(v))) * dx(degree=8)
    inputs = {"old": fx.BoundedField(old, 0.5, -1, 1)}
    return fx.Problem(F, u, [], inputs, feedback={"old": "u"}, horizon=3)


def darcy():
    """A cycle that is rescaled for each sample."""
    square = mesh.create_unit_square(MPI.COMM_SELF, 9, 9)
    V = fem.functionspace(square, ("P", 1))
    u, k, v = fem.Function(V), fem.Function(V), ufl.TestFunction(V)
    wall = fem.dirichletbc(0.0, fem.locate_dofs_geometrical(V, on_edge), V)
    F = (k * dot(grad(u), grad(v)) - v) * dx
    return fx.Problem(F, u, [wall], {"k": fx.LogNormalField(k, 0.3)})


def waves():
    """A complex and periodic problem on edge elements."""
    square = mesh.create_unit_square(MPI.COMM_SELF, 3, 3)
    V = fem.functionspace(square, ("N1curl", 1))
    u, f = (fem.Function(V, dtype=np.complex128) for _ in range(2))
    c, v = fem.Constant(square, np.complex128(1)), ufl.TestFunction(V)
    F = (inner(ufl.curl(u), ufl.curl(v)) + inner(c * u - f, v)) * dx
    inputs = {
        "f": fx.GaussianField(f, 2.0),
        "c": fx.Complex(fx.Uniform(c, 20, 22), fx.Uniform(c, 5, 6)),
    }
    return fx.Problem(F, u, [fx.periodic(V, 0)], inputs)


def probed():
    """A moving mesh, with a sensor that stays in place and one that rides."""
    square = mesh.create_unit_square(MPI.COMM_SELF, 3, 3)
    V = fem.functionspace(square, ("P", 1))
    u, v, c = fem.Function(V, name="u"), ufl.TestFunction(V), fem.Constant(square, 0.0)
    x = ufl.SpatialCoordinate(square)
    F = (dot(grad(u), grad(v)) + (u - x[0]) * v) * dx
    outputs = {
        "probe": fx.sensors(u.dx(0), [[0.4, 0.5]]),
        "gauge": fx.sensors(u, [[0.4, 0.5]], attached=True),
    }
    return fx.Problem(F, u, [], {"c": fx.Uniform(c, 0, 0.5)}, outputs=outputs, displacement=c * x)


def designs():
    """A mesh that follows a parameter of its script, and a free-form side."""
    with tempfile.TemporaryDirectory() as folder:
        script = "DefineConstant[width = 1];" + SQUARE.replace("{1, 0, 0,", "{width, 0, 0,")
        script += 'Physical Curve("top") = {3}; Physical Surface(1) = {1};'
        domain = fx.read_mesh(written(Path(folder, "square.geo"), script), size=0.4)
    V = fem.functionspace(domain.mesh, ("P", 1))
    u, v = fem.Function(V), ufl.TestFunction(V)
    inputs = {
        "width": fx.Uniform(domain.parameter("width"), 0.8, 1.3),
        "top": fx.BoundedField(domain.boundary_motion("top"), 0.5, -0.1, 0.1),
    }
    wall = fem.dirichletbc(0.0, fem.locate_dofs_geometrical(V, on_edge), V)
    return fx.Problem((dot(grad(u), grad(v)) - v) * dx, u, [wall], inputs)


def loaded():
    """A time step with two previous states, a clock, a history and inputs drawn together."""
    square = mesh.create_unit_square(MPI.COMM_SELF, 2, 2)
    V = fem.functionspace(square, ("P", 1))
    (u, u1, u2), v = (fem.Function(V, name=n) for n in ("u", "u1", "u2")), ufl.TestFunction(V)
    t, power, k, c = (fem.Constant(square, 0.0) for _ in range(4))
    F = ((c * (3 * u - 4 * u1 + u2) - power - t) * v + k * dot(grad(u), grad(v))) * dx
    rows = np.linspace(1, 2, 10)[:, None]
    inputs = {
        "u1": u1,
        "u2": fx.Same(u2, "u1"),
        "t": t,
        "power": fx.History(fx.Uniform(power, 1, 2), start=0),
        **fx.Joint({"k": k, "c": c}, {"k": rows, "c": 2 * rows}),
    }
    return fx.Problem(F, u, [], inputs, feedback={"u1": "u", "u2": "u1", "t": t + 0.1}, horizon=4)


CASES = {
    "loaded": (loaded, {}),
    "designs": (designs, {}),
    "darcy": (darcy, {}),
    "stokes": (stokes, {}),
    "convection": (convection, {"optimizer": "adam"}),
    "reaction": (reaction, {}),
    "waves": (waves, {}),
    "probed": (probed, {}),
}


def network(problem):
    torch.manual_seed(0)
    return fx.LatticeNet(problem, shape=(4, 4), width=4, depth=1, rank=2)


class Own(torch.nn.Module):
    """A user's network for ``reaction``."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.zeros(49))

    def forward(self, inputs):
        return {"u": self.gain * inputs["old"]}


def stop():
    os.kill(os.getpid(), signal.SIGTERM)


def write_case(name, folder):
    """The problem, a checkpoint from the middle of a run, its operator, and what they give."""
    make, options = CASES[name]
    problem = make()
    folder.mkdir(parents=True)
    problem.save(folder / "problem.h5", test_samples=2)
    with tempfile.TemporaryDirectory() as out:
        try:
            model = at_step(network(problem), 34, stop)
            fx.train(problem, model, out=out, **RUN, **options)
        except KeyboardInterrupt:
            shutil.copy(Path(out, "checkpoint.h5"), folder)
            shutil.copy(Path(out, "operator.h5"), folder / "stopped.h5")
        operator = fx.train(problem, network(problem), out=out, resume=True, **RUN, **options)
    operator.save(folder / "operator.h5")
    operators = ["stopped", "operator"]
    if name == "reaction":
        fx.train(problem, Own(), **RUN).on(make()).save(folder / "own.h5")
        operators.append("own")
    if name == "convection":
        fx.train(problem, fx.LatticeNet(problem, depth=0, modes=3), **RUN).save(folder / "modes.h5")
        operators.append("modes")
    if name == "loaded":
        fx.train(problem, fx.Stepper(problem, width=4, rank=4), **RUN).save(folder / "modes.h5")
        operators.append("modes")
    inputs = problem.sample(3, seed=0)
    arrays = {f"input {key}": values for key, values in inputs.items()}
    for file in operators:
        loaded = fx.load(folder / f"{file}.h5", Own() if file == "own" else None)
        results = loaded(inputs)
        arrays |= {f"{file} {key}": results.pop(key) for key in loaded.signature.outputs}
        (arrays[file],) = results.values()
    saved = fx.load_problem(folder / "problem.h5")
    solution = operator(inputs, only=problem.unknowns)
    arrays["loss"] = fx.PreconditionedLoss(saved).per_sample(solution, inputs)
    (arrays["residual"],) = saved.residual(solution, inputs).values()
    np.savez(folder / "expected.npz", **{key: values.numpy() for key, values in arrays.items()})


if __name__ == "__main__":
    for case in CASES:
        write_case(case, Path(sys.argv[1], case))
