"""Saved problems, which train in a process where the solvers cannot be imported."""

import dataclasses
import itertools
import json
import subprocess
import sys

import pytest
import small_problems as small
import tiny
import torch

import fxpils as fx
from fxpils.cli.commands import run
from fxpils.files.formats import CHECKPOINT, PROBLEM
from fxpils.inputs.given import FunctionSampler
from fxpils.losses.selection import select_loss

pytestmark = pytest.mark.filterwarnings("ignore:.*barely beats")
PROBLEMS = {
    "saddle": lambda: small.flow(4, 4),
    "coefficient": lambda: small.scalar(16, 16, k="smooth"),
    "materials": lambda: small.scalar(8, 8, k="groups"),
    "nonlinear": lambda: tiny.diffusion(nonlinear=True),
    "transient": lambda: tiny.diffusion(nonlinear=True, transient=True),
}
OPTIONS = {"steps": 3, "quiet": True, "device": "cpu"}
WITHOUT_SOLVERS = """
import sys
for name in "dolfinx ufl basix ffcx petsc4py mpi4py gmsh".split():
    sys.modules[name] = None
import fxpils as fx
from fxpils.cli.commands import run
for name in sys.argv[1:]:
    problem = fx.load_problem(f"{name}.h5")
    model = fx.load(f"{name} start.h5")
    fx.train(problem, model, steps=3, quiet=True, device="cpu", out=name)
run(["inspect", "transient.h5"])
run(["train", "nonlinear.h5", "--steps", "2", "--test-samples", "0", "--quiet"])
"""


def untrained(problem):
    return fx.Operator(tiny.network(problem).double(), problem.signature, problem.scales)


@pytest.fixture(scope="module")
def problems():
    return {name: make() for name, make in PROBLEMS.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, problems):
    folder = tmp_path_factory.mktemp("saved")
    for name, problem in problems.items():
        problem.save(folder / f"{name}.h5", "gamg" if name == "coefficient" else "auto", "auto", 9)
        untrained(problem).save(folder / f"{name} start.h5")
    return folder


@pytest.fixture(scope="module")
def output(folder):
    command = [sys.executable, "-c", WITHOUT_SOLVERS, *PROBLEMS]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("name", PROBLEMS)
def test_training_without_solvers_matches_the_live_problem(problems, folder, output, name):
    problem, choice = problems[name], "gamg" if name == "coefficient" else "auto"
    loss = select_loss(problem, "auto", choice, 8.0, replay=True)
    losses, per_sample = [], loss.per_sample

    def recording(solution, inputs):
        losses.append(per_sample(solution, inputs))
        return losses[-1]

    loss.per_sample = recording
    live = fx.train(problem, untrained(problem), loss=loss, test_samples=9, **OPTIONS).metrics
    saved = json.loads((folder / name / "metrics.json").read_text())
    assert saved["tested_samples"] == saved["configuration"]["test_samples"] == 9
    assert "dolfinx" not in saved["versions"]
    for key in ("final_loss", "test_error", "worst_error"):
        assert saved[key] == pytest.approx(live[key], rel=1e-3)
    # A run records its losses relative to that of a constant.
    ours = CHECKPOINT.read(folder / name / "checkpoint.h5")["state"]["losses"]
    theirs = [values.mean().item() for values in losses[-3:]]
    assert ours / ours[0] == pytest.approx([value / theirs[0] for value in theirs], rel=1e-3)


def test_commands_without_solvers(folder, output):
    assert "9 samples of 3 step(s)" in output and "cannot refresh" in output
    assert "Preconditioner" in output and "feeds back" in output
    assert fx.load(folder / "runs" / "nonlinear").metrics["steps"] == 2


@pytest.mark.parametrize(
    "options, message",
    [
        ({"preconditioner": "lu"}, "saved with preconditioner='auto'"),
        ({"loss": "euclidean"}, "norm='euclidean'"),
        ({"loss": "supervised"}, "cannot make finite-element solves"),
        ({"schur_weight": 2.0}, "schur_weight=8.0"),
        ({"test_samples": 10}, "9 test samples, not 10"),
    ],
)
def test_options_that_the_file_cannot_honour_are_refused(folder, options, message):
    problem = fx.load_problem(folder / "saddle.h5")
    with pytest.raises(fx.InputError, match=message):
        fx.train(problem, tiny.network(problem), **OPTIONS | options)


def test_the_default_schur_weight_is_refused_too_if_the_file_has_another(problems, tmp_path):
    problems["saddle"].save(tmp_path / "p.h5", test_samples=0, schur_weight=2.0)
    problem = fx.load_problem(tmp_path / "p.h5")
    metrics = fx.train(problem, tiny.network(problem), **OPTIONS).metrics
    assert metrics["configuration"]["schur_weight"] == 2
    with pytest.raises(fx.InputError, match=r"saved with schur_weight=2\.0"):
        fx.train(problem, tiny.network(problem), schur_weight=8.0, **OPTIONS)


def test_nonlinear_run_goes_past_the_refresh_with_fewer_test_samples(folder):
    problem = fx.load_problem(folder / "nonlinear.h5")
    operator = fx.train(problem, tiny.network(problem), **OPTIONS | {"steps": 32}, test_samples=3)
    assert (operator.metrics["steps"], operator.metrics["tested_samples"]) == (32, 3)


def test_around_linearises_at_the_predictions(problems, folder, tmp_path):
    problem = problems["nonlinear"]
    scales = problem.scales | {
        "u": dataclasses.replace(problem.scales["u"], offset=problem.scales["u"].offset + 10)
    }
    operator = fx.Operator(tiny.network(problem), problem.signature, scales)
    problem.save(tmp_path / "p.h5", test_samples=0, around=operator)
    sample = small.draw(problem)
    paths = (tmp_path / "p.h5", folder / "nonlinear.h5")
    stiff, soft = (fx.PreconditionedLoss(fx.load_problem(path))(*sample) for path in paths)
    assert stiff < soft / 10  # The reaction's derivative is 1 + 3u², so about 300 in place of 1.
    torch.testing.assert_close(soft, fx.PreconditionedLoss(problem)(*sample))


def test_what_cannot_be_saved_is_refused_before_the_test_solves(problems, tmp_path, monkeypatch):
    problem, path = problems["coefficient"], tmp_path / "p.h5"
    monkeypatch.setattr(problem, "references", None)
    with pytest.raises(fx.InputError, match="hypre"):
        problem.save(path, preconditioner="hypre")
    with pytest.raises(fx.InputError, match="'supervised' cannot be saved"):
        problem.save(path, loss="supervised")
    with pytest.raises(fx.InputError, match="whole number"):
        problem.save(path, test_samples=-1)
    monkeypatch.setitem(problem.discrete.samplers, "k", FunctionSampler("k", print, (1,)))
    with pytest.raises(fx.InputError, match="'k' is Python code"):
        problem.save(path)
    assert not list(tmp_path.iterdir())


def test_a_failed_solve_costs_a_saved_problem_only_its_sample(problems, tmp_path, monkeypatch):
    problem = problems["nonlinear"]
    assert problem.survey().responses  # Its solves are not to be counted.
    whole, solve, calls = problem.references(0, 4), problem.newton.solve, itertools.count()

    def flaky(*arguments):
        if next(calls) == 1:
            raise fx.SolveError("it diverged")
        return solve(*arguments)

    monkeypatch.setattr(problem.newton, "solve", flaky)
    with pytest.warns(UserWarning, match="test sample 1 failed"):
        problem.save(tmp_path / "p.h5", test_samples=4)
    saved = fx.load_problem(tmp_path / "p.h5")
    for count, rows in (1, [0]), (2, [0]), (4, [0, 2, 3]):
        found = saved.references(0, count)
        assert len(found.failures) == count - len(rows)
        torch.testing.assert_close(found.inputs, {n: x[rows] for n, x in whole.inputs.items()})
        torch.testing.assert_close(found.states[0]["u"], whole.states[0]["u"][rows])


def test_a_file_is_replaced_only_when_asked(problems, tmp_path):
    (path := tmp_path / "p.h5").write_text("precious")
    with pytest.raises(fx.InputError, match="overwrite=True"):
        problems["nonlinear"].save(path)
    assert path.read_text() == "precious"
    problems["nonlinear"].save(path, test_samples=1, overwrite=True)
    assert fx.load_problem(path).test_samples == 1


def test_a_program_can_name_only_the_listed_operations(folder, tmp_path):
    problem, content = (
        fx.load_problem(folder / "nonlinear.h5"),
        PROBLEM.read(folder / "nonlinear.h5"),
    )
    for term in content["problem"].forms["u"].terms:
        if hasattr(term, "program"):
            term.program.operations[:] = ["zeros_like"] * len(term.program.operations)
    PROBLEM.write(tmp_path / "p.h5", content)
    with pytest.raises((KeyError, fx.InputError), match="zeros_like"):
        fx.load_problem(tmp_path / "p.h5").residual(*small.draw(problem))


def test_neither_a_path_nor_an_operator_is_a_problem(folder, capsys):
    with pytest.raises(fx.InputError, match=r"Expected an fx\.Problem"):
        fx.train(str(folder / "saddle.h5"))
    with pytest.raises(SystemExit):
        run(["train", str(folder / "saddle start.h5")])
    assert "no fxpils problem" in capsys.readouterr().err
