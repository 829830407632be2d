"""The command line that training scripts share."""

import json
import signal
import subprocess
import sys

import pytest
import tiny

import fxpils as fx
from fxpils.problems.stokes import stokes

SHORT = ["--steps", "2", "--test-samples", "0"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def failure(make_problem, args, capsys):
    with pytest.raises(SystemExit) as caught:
        fx.main(make_problem, args)
    return caught.value.code, capsys.readouterr().err


def test_unannotated_keywords_become_typed_flags():
    seen = []

    def make_problem(cells, source=1.0, nonlinear=False, label="a", size=None):
        seen.append((cells, source, nonlinear, label, size))
        return tiny.diffusion()

    flags = ["--cells", "4", "--source", "2", "--nonlinear", "--label", "7", "--size", "0.5"]
    fx.main(make_problem, [*flags, *SHORT])
    assert repr(seen) == repr([(4, 2.0, True, "7", 0.5)])


def test_help_lists_own_and_shared_flags(capsys):
    with pytest.raises(SystemExit) as caught:
        fx.main(stokes, ["--help"])
    text = capsys.readouterr().out
    assert caught.value.code == 0
    assert all(flag in text for flag in ("--modes", "sine modes", "--resume", "--device"))


def test_default_folders_are_never_reused_and_the_latest_is_resumed(tmp_path, capsys):
    for seed in "01":
        fx.main(tiny.diffusion, [*SHORT, "--seed", seed])
    first = (tmp_path / "runs/tiny/operator.h5").read_bytes()
    fx.main(tiny.diffusion, [*SHORT, "--seed", "1", "--resume"])
    assert "from step 2" in capsys.readouterr().out
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["tiny", "tiny-2"]
    assert (tmp_path / "runs/tiny/operator.h5").read_bytes() == first


def test_a_folder_named_like_a_network_is_not_taken_for_the_model():
    flags = [*SHORT, "--model", "deeponet", "--out", "deeponet", "--overwrite"]
    first, second = (fx.main(tiny.diffusion, flags).metrics["final_loss"] for _ in range(2))
    further = fx.main(tiny.diffusion, [*flags, "--model", "./deeponet"]).metrics["final_loss"]
    assert first == second != further


def test_failure_on_the_default_budget_is_saved_and_ends_in_an_error(capsys, monkeypatch):
    monkeypatch.setattr("fxpils.training.recipe.DEFAULT_STEPS", 1)
    status, text = failure(tiny.diffusion, ["--test-samples", "4", "--out", "run"], capsys)
    assert status == 1 and "still falling" in text and "saved in 'run'" in text
    with pytest.warns(match="Training failed"):
        assert fx.load("run").metrics["failed"]
    assert failure(tiny.diffusion, ["--test-samples=0", "--out=run", "--resume"], capsys)[0] == 1


def test_failure_on_a_given_budget_is_reported_without_an_error_status(capsys):
    operator = fx.main(tiny.diffusion, ["--steps", "1", "--test-samples", "4"])
    assert operator.metrics["failed"] and "Training failed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("make_problem", "args", "status", "words"),
    [
        (tiny.diffusion, ["--stepz", "3"], 2, "--stepz"),
        (tiny.diffusion, ["--steps", "many"], 2, "--steps"),
        (tiny.diffusion, ["--steps", "0"], 2, "whole number"),
        (tiny.diffusion, ["--model", "huge"], 1, "no network 'huge'"),
        (tiny.diffusion, ["--loss", "best"], 1, "no loss 'best'"),
        (tiny.diffusion, ["--rate", "1e9", "--steps", "30"], 1, "diverged"),
        (stokes, ["--mesh", "absent.msh"], 1, "absent.msh"),
        (lambda steps=1: None, [], 1, "Rename"),
        (lambda: None, [], 1, "Expected an fx.Problem"),
    ],
)
def test_mistakes_end_in_a_message(make_problem, args, status, words, capsys, tmp_path):
    code, text = failure(make_problem, args, capsys)
    assert code == status and words in text and "Traceback" not in text
    assert not list(tmp_path.glob("runs/*"))


def test_sigterm_stops_a_script_and_another_process_finishes_it(tmp_path):
    flags = ["--steps", "30", "--test-samples", "0"]
    command = [sys.executable, tiny.__file__, *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        next(line for line in process.stdout if line.startswith("Training"))
        process.terminate()
        errors = process.communicate()[1]
    assert process.returncode == 128 + signal.SIGTERM and "--resume" in errors
    assert "unfinished" in json.loads((tmp_path / "runs/tiny/metrics.json").read_text())["warning"]
    resumed, whole = (fx.main(tiny.diffusion, flags + more) for more in (["--resume"], []))
    assert resumed.metrics["final_loss"] == whole.metrics["final_loss"]
