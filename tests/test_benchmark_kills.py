import subprocess
import sys
from pathlib import Path


def test_killed_runs_resume_to_the_uninterrupted_result(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    command = [sys.executable, "-m", "benchmarks.kills", "--kills", "2", "--steps", "40"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith("| 2 |\n")
