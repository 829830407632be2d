import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import tiny

import fxpils as fx

ROOT = Path(__file__).parents[1]


def test_the_wheel_ships_every_module_the_geometry_and_the_command(tmp_path):
    for folder in "fxpils", "meshes":
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True, ignore=ignored)
    for file in "pyproject.toml", "README.md":
        shutil.copy(ROOT / file, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)

    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        modules = {p.relative_to(tmp_path).as_posix() for p in tmp_path.glob("fxpils/**/*.py")}
        assert modules <= set(wheel.namelist())
        geometry = (ROOT / "meshes" / "obstacle.geo").read_bytes()
        assert wheel.read("fxpils/problems/obstacle.geo") == geometry
        commands = next(name for name in wheel.namelist() if name.endswith("entry_points.txt"))
        assert b"fxpils = fxpils.cli.commands:run" in wheel.read(commands)


def test_pip_and_conda_agree_on_the_oldest_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    conda = (ROOT / "environment.yml").read_text().replace("pytorch", "torch").replace("-base", "")
    assert set(project["dependencies"]) <= set(conda.split())


@pytest.mark.filterwarnings("ignore:.*(barely beats|failed)")
def test_a_saved_problem_trains_without_the_modules_that_windows_lacks(tmp_path):
    tiny.diffusion().save(tmp_path / "problem.h5", test_samples=4)
    hidden = ["fcntl", "termios", "mpi4py", "petsc4py", "dolfinx"]
    code = f"""
import sys
sys.modules.update(dict.fromkeys({hidden}))
import fxpils as fx
fx.train(fx.load_problem(sys.argv[1]), steps=2, out=sys.argv[2])
"""
    command = [sys.executable, "-c", code, tmp_path / "problem.h5", tmp_path / "run"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert fx.load(tmp_path / "run").metrics["steps"] == 2
    assert (tmp_path / "run" / "prediction.png").exists()
