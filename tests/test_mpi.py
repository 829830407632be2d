"""Real ``mpirun`` jobs, each of which runs this file as its script."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from dolfinx import mesh
from mpi4py import MPI

import fxpils as fx
from fxpils.cli.failures import reported
from fxpils.files.formats import CHECKPOINT
from fxpils.ranks import world

pytestmark = pytest.mark.filterwarnings("ignore:.*(barely beats|unfinished)")
OPTIONS = {"steps": 6, "batch": 5, "test_samples": 11, "quiet": True, "device": "cpu"}


def train(problem, out, model=None, **options):
    model = model or tiny.network(problem).double()
    return fx.train(problem, model, out=out, **OPTIONS | options)


def job(folder):
    """Several runs in one job, since starting it takes longer than they do."""
    ranks, problem = world(), tiny.diffusion(nonlinear=True, transient=True)
    train(problem, folder / f"on {ranks.size}", quiet=False)
    if ranks.size == 3:
        train(problem, folder / "resumed on 3", resume=True)
        return
    with pytest.raises(fx.InputError, match="COMM_SELF"):
        tiny.on_mesh(mesh.create_unit_square(ranks.comm, 4, 4))
    with pytest.raises(fx.InputError, match="ranks idle"):
        train(problem, None, batch=1)
    with pytest.raises(fx.InputError, match="earlier run"):
        train(problem, folder / "on 1")
    train(problem, folder / "adam", optimizer="adam", test_samples=0)
    model = tiny.network(problem).double()
    if ranks.rank == 1:
        tiny.at_step(model, 3, lambda: signal.raise_signal(signal.SIGTERM))
    with contextlib.suppress(KeyboardInterrupt):
        train(problem, folder / "stopped", model)
    # Unseeded weights, which differ between the ranks until they are shared.
    model = fx.LatticeNet(problem, shape=(4, 4), width=8, depth=1)
    timed = train(problem, None, model, steps=None, minutes=0.003, test_samples=0)
    weights = sum(weight.sum().item() for weight in timed.parameters())
    (folder / f"rank {ranks.rank}").write_text(f"{timed.metrics['steps']} {weights}")


def failing_job(folder):
    problem = tiny.diffusion()
    model = tiny.network(problem)
    if world().rank == 1:
        tiny.at_step(model, 2, lambda: 1 / 0)
    train(problem, folder, model, steps=10**6)


def job_that_fails_in_set_up(folder):
    """Rank 1 fails before anything has asked for the ranks, while rank 0 waits for it."""
    if MPI.COMM_WORLD.rank == 1:
        tiny.on_mesh(mesh.create_unit_square(MPI.COMM_SELF, 2, 2), source="no number")
    MPI.COMM_WORLD.barrier()


def command_that_fails_on_one_rank(folder):
    with reported():
        if MPI.COMM_WORLD.rank == 1:
            raise fx.InputError("No such thing.")
        MPI.COMM_WORLD.barrier()


def distributed_job(folder):
    train(tiny.on_mesh(mesh.create_unit_square(MPI.COMM_WORLD, 4, 4)), folder / "run")


def mpirun(count, name, folder):
    command = ["mpirun", "-n", str(count), sys.executable, __file__, name, str(folder)]
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
    environment["MPIEXEC_TIMEOUT"] = "240"
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def problem():
    return tiny.diffusion(nonlinear=True, transient=True)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, problem):
    folder = tmp_path_factory.mktemp("mpi")
    train(problem, folder / "on 1")
    for count in (2, 3):
        result = mpirun(count, "job", folder)
        assert result.returncode == 0, result.stderr
        (folder / f"output {count}").write_text(result.stdout)
        if count == 2:
            shutil.copytree(folder / "stopped", folder / "resumed on 3")
    return folder


def assert_same_run(folder, expected):
    states = [CHECKPOINT.read(run / "checkpoint.h5")["state"] for run in (folder, expected)]
    for key in ("losses", "weights", "roll-outs"):
        torch.testing.assert_close(states[0][key], states[1][key], rtol=1e-5, atol=1e-6)
    ours, theirs = (json.loads((run / "metrics.json").read_text()) for run in (folder, expected))
    for key in ("test_error", "worst_error", "error_over_variation"):
        assert ours.get(key) == pytest.approx(theirs.get(key), rel=1e-5)


@pytest.mark.parametrize("name", ["on 2", "on 3", "resumed on 3"])
def test_ranks_match_one_process_on_a_batch_that_does_not_divide(runs, name):
    assert_same_run(runs / name, runs / "on 1")


def test_adam_matches_too(runs, problem, tmp_path):
    train(problem, tmp_path, optimizer="adam", test_samples=0)
    assert_same_run(runs / "adam", tmp_path)


def test_signal_to_one_rank_stops_all_and_one_process_resumes(runs, problem):
    assert fx.load(runs / "stopped").metrics["steps"] == 3
    train(problem, runs / "stopped", resume=True)
    assert_same_run(runs / "stopped", runs / "on 1")


def test_time_budget_leaves_all_ranks_with_one_operator(runs):
    assert (runs / "rank 0").read_text() == (runs / "rank 1").read_text()


def test_one_rank_prints_and_cores_are_shared(runs):
    text = (runs / "output 2").read_text()
    assert text.count("Saved to") == text.count("Unknowns") == 1
    threads = int(text.split("2 rank(s) of ")[1].split()[0])
    assert threads <= max(1, os.cpu_count() // 2)


def test_failing_rank_ends_the_job_with_its_error(tmp_path):
    result = mpirun(2, "failing_job", tmp_path)
    assert result.returncode == 1
    assert "Rank 1 failed" in result.stderr and "ZeroDivisionError" in result.stderr


def test_failure_before_training_ends_the_job_too(tmp_path):
    result = mpirun(2, "job_that_fails_in_set_up", tmp_path)
    assert result.returncode == 1
    assert "Rank 1 failed" in result.stderr and "no number" in result.stderr


def test_distributed_mesh_ends_the_job_with_the_remedy(tmp_path):
    result = mpirun(2, "distributed_job", tmp_path)
    assert result.returncode == 1
    assert "COMM_SELF" in result.stderr.split("InputError: ")[1]
    assert not list(tmp_path.iterdir())


def test_launcher_that_starts_only_rank_zeros_is_detected(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.raises(fx.InputError, match=r"4 processes.*rank 0 of 1.*pmix for Open MPI"):
        world.__wrapped__()


def test_a_command_that_needs_no_ranks_works_in_a_step_of_several_tasks(runs, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    command = [sys.executable, "-m", "fxpils", "inspect", runs / "on 1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Unknowns" in result.stdout


def test_a_command_that_fails_on_one_rank_ends_the_job(tmp_path):
    result = mpirun(2, "command_that_fails_on_one_rank", tmp_path)
    assert result.returncode == 1
    assert "Rank 1 failed" in result.stderr and "Error: No such thing." in result.stderr


@pytest.mark.parametrize(
    ("version", "interface"),
    [("HYDRA build details:", "pmi2"), ("mpirun (Open MPI) 5.0.8", "pmix")],
)
def test_the_slurm_script_speaks_the_language_of_the_mpi(tmp_path, version, interface):
    for name, body in ("mpirun", f"echo '{version}'"), ("srun", 'echo "$@"'):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    command = [shutil.which("bash"), Path(__file__).parents[1] / "scripts/slurm.sh", "--seed", "1"]
    environment = {"PATH": str(tmp_path), "SLURM_CPUS_PER_TASK": "3"}
    words = subprocess.check_output(command, env=environment, text=True).split()
    assert words[:2] == [f"--mpi={interface}", "--cpus-per-task=3"]
    assert words[-3:] == ["--resume", "--seed", "1"]


def test_mpi_stays_unloaded_without_a_launcher():
    code = "import sys, fxpils.ranks as r; r.world(); sys.exit('mpi4py' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
