import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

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
