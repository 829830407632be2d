"""Files that a release wrote must keep opening. Never rewrite them; a new format gets a folder."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import fxpils as fx

STORED = Path(__file__).parent / "stored" / "v1"
NETWORKS = {
    "lattice": {"shape": (4, 6), "width": 4, "depth": 1, "rank": 2},
    "fno": {"modes": 2, "width": 2, "depth": 1},
    "gaot": {"side": 2, "channels": 2, "width": 4, "depth": 2, "heads": 1},
    "deeponet": {"sensors": 3, "width": 4, "depth": 1, "basis": 2, "features": 2},
}
RUN = {"steps": 6, "batch": 2, "test_samples": 2, "quiet": True}


def make_problem():
    square = mesh.create_unit_square(MPI.COMM_SELF, 4, 4)
    V = fem.functionspace(square, ("Lagrange", 1))
    u, k, v, c = fem.Function(V), fem.Function(V), ufl.TestFunction(V), fem.Constant(square, 1.0)
    F = (ufl.exp(k) * ufl.dot(ufl.grad(u), ufl.grad(v)) - c * v) * ufl.dx
    left = fem.dirichletbc(1.0, fem.locate_dofs_geometrical(V, lambda x: x[0] < 1e-9), V)
    return fx.Problem(F, u, [left], {"k": fx.GaussianField(k, 0.5), "c": fx.LogUniform(c, 1, 10)})


def expected():
    with np.load(STORED / "expected.npz") as file:
        arrays = {name: torch.from_numpy(values) for name, values in file.items()}
    return {name: arrays[name] for name in "kc"}, arrays


@pytest.mark.filterwarnings("ignore:.*barely beats")
@pytest.mark.parametrize("network", NETWORKS)
def test_an_operator_predicts_what_it_did(network):
    inputs, arrays = expected()
    torch.testing.assert_close(fx.load(STORED / f"{network}.h5")(inputs)["u"], arrays[network])


def test_a_problem_has_the_loss_that_it_had():
    inputs, arrays = expected()
    loss = fx.PreconditionedLoss(fx.load_problem(STORED / "problem.h5"))
    losses = loss.per_sample({"u": arrays["lattice"]}, inputs)
    torch.testing.assert_close(losses, arrays["loss"], rtol=1e-4, atol=0)


@pytest.mark.filterwarnings("ignore:.*barely beats")
def test_a_checkpoint_resumes(tmp_path):
    shutil.copy(STORED / "checkpoint.h5", tmp_path)
    problem, (inputs, arrays) = fx.load_problem(STORED / "problem.h5"), expected()
    model = fx.LatticeNet(problem, **NETWORKS["lattice"])
    operator = fx.train(problem, model, out=tmp_path, resume=True, **RUN)
    torch.testing.assert_close(operator(inputs)["u"], arrays["lattice"])
