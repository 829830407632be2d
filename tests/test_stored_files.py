"""Files that a release wrote must keep opening. Never rewrite them; a new format gets a folder."""

import copy
import inspect
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import fxpils as fx
from fxpils.files import version1
from fxpils.files.formats import OPERATOR, PROBLEM
from fxpils.networks.unet import Details
from tests import stored_cases
from tests.stored_cases import CASES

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


def case_arrays(folder):
    with np.load(folder / "expected.npz") as file:
        arrays = {name: torch.from_numpy(values) for name, values in file.items()}
    return {k.removeprefix("input "): v for k, v in arrays.items() if "input " in k}, arrays


FOLDERS = [path.parent for path in sorted(STORED.parent.glob("v*/*/problem.h5"))]
each_case = pytest.mark.parametrize("folder", FOLDERS, ids=lambda f: f"{f.parent.name}-{f.name}")


@pytest.mark.filterwarnings("ignore:.*(barely beats|unfinished)")
@each_case
def test_the_operators_of_a_case_predict_what_they_did(folder):
    inputs, arrays = case_arrays(folder)
    for name in {"stopped", "operator", "own", "modes"} & set(arrays):
        operator = fx.load(folder / f"{name}.h5", stored_cases.Own() if name == "own" else None)
        outputs = [arrays[f"{name} {key}"] for key in operator.signature.outputs]
        torch.testing.assert_close([*operator(inputs).values()], [arrays[name], *outputs])


@each_case
def test_a_saved_case_has_its_samples_residual_and_loss(folder):
    (inputs, arrays), problem = case_arrays(folder), fx.load_problem(folder / "problem.h5")
    solution = dict.fromkeys(problem.signature.unknowns, arrays["operator"])
    torch.testing.assert_close(problem.sample(3, seed=0), inputs)
    torch.testing.assert_close(*problem.residual(solution, inputs).values(), arrays["residual"])
    losses = fx.PreconditionedLoss(problem).per_sample(solution, inputs)
    torch.testing.assert_close(losses, arrays["loss"], rtol=1e-4, atol=0)


@pytest.mark.filterwarnings("ignore:.*barely beats")
@each_case
def test_a_saved_case_trains(folder):
    problem = fx.load_problem(folder / "problem.h5")
    operator = fx.train(problem, steps=200, batch=4, quiet=True)
    assert max(operator.metrics["test_error"].values()) < 0.3


@pytest.mark.filterwarnings("ignore:.*(barely beats|unfinished)")
@each_case
def test_a_stopped_case_resumes_from_its_weights_and_step(folder, tmp_path):
    shutil.copy(folder / "checkpoint.h5", tmp_path)
    make, options = CASES[folder.name]
    problem, stopped, seen = make(), fx.load(folder / "stopped.h5"), []

    def note(model, _):
        if model.training and torch.is_grad_enabled():
            seen.append(copy.deepcopy(model.state_dict()))

    model = stored_cases.network(problem)
    model.register_forward_pre_hook(note)
    fx.train(problem, model, out=tmp_path, resume=True, **stored_cases.RUN, **options)
    assert 0 < len(seen) == stored_cases.RUN["steps"] - stopped.metrics["steps"] < 10
    torch.testing.assert_close(seen[0], stopped.model.state_dict())


def kinds_in(paths, key):
    texts = [h5py.File(path)["structure"][()].decode() for path in paths]
    return {kind for text in texts for kind in re.findall(f'], "{key}": "([^"]+)"', text)}


def test_the_fixtures_hold_every_class_of_version_1():
    found = kinds_in(STORED.glob("**/*.h5"), "class")
    assert found == {*version1.KINDS, "SavedProblem", "Design"} and len(found) == 34


def test_the_fixtures_hold_every_record_of_the_present_version():
    found = kinds_in((STORED.parent / f"v{PROBLEM.version}").glob("*/*.h5"), "kind")
    assert found == {record.kind for record in OPERATOR.records + PROBLEM.records}


@pytest.mark.parametrize(
    "record", dict.fromkeys(OPERATOR.records + PROBLEM.records), ids=lambda r: r.kind
)
def test_a_record_holds_all_of_its_object(record):
    assert set(record.attributes.values()) == set(inspect.signature(record.make).parameters)


@pytest.mark.filterwarnings("ignore:.*barely beats")
def test_a_file_names_no_class(tmp_path):
    fx.load(STORED / "stokes" / "operator.h5").save(tmp_path / "operator.h5")
    stored_cases.stokes().save(tmp_path / "problem.h5", test_samples=1)
    text = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert b'"v-cycle"' in text and b'"class"' not in text
    assert not [r.kind for r in PROBLEM.records if f'"{r.make.__name__}"'.encode() in text]


@pytest.mark.filterwarnings("ignore:.*barely beats")
def test_a_network_follows_its_file_and_not_the_present_defaults(monkeypatch):
    monkeypatch.setattr(Details.__new__, "__defaults__", (3, (0, 1), 7, (1, 3, 5), *Details()[4:]))
    inputs, arrays = expected()
    operator = fx.load(STORED / "lattice.h5").on(make_problem())
    torch.testing.assert_close(operator(inputs)["u"], arrays["lattice"])
