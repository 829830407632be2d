import subprocess
import sys
from functools import cache
from pathlib import Path

import h5py
import meshio
import numpy as np
import pytest
import ufl
from dolfinx import fem
from operators import HIDDEN, diffusion, flow, heat, hiding, square, surveyed, untrained

import fxpils as fx
from fxpils.cli.commands import run


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@cache
def screened():
    """A problem with a single input."""
    V = fem.functionspace(square(8), ("P", 1))
    u, f, v = fem.Function(V, name="u"), fem.Function(V), ufl.TestFunction(V)
    F = (ufl.inner(ufl.grad(u), ufl.grad(v)) + (u + u**3 - f) * v) * ufl.dx
    return fx.Problem(F, u, inputs={"f": fx.GaussianField(f, 0.5)})


def prepare(problem, count=3, make=untrained):
    """Saves an operator and inputs; returns those and the prediction."""
    operator, inputs = make(problem), problem.sample(count, seed=0)
    operator.save("operator.h5")
    np.savez("in.npz", **inputs)
    return {name: values.numpy() for name, values in inputs.items()}, operator(inputs)


def frames(path):
    with meshio.xdmf.TimeSeriesReader(path) as reader:
        points, cells = reader.read_points_cells()
        return points, cells[0], [reader.read_data(i)[:2] for i in range(reader.num_steps)]


def test_prediction_needs_no_fenicsx():
    _, expected = prepare(diffusion())
    program = """
import fxpils as fx
from fxpils.cli.commands import run
print(fx.load(".").signature.size)
for words in "predict . in.npz out.npz", "predict . in.npz out.xdmf", "inspect .", "train stokes":
    run(words.split())
"""
    command = [sys.executable, "-c", hiding(*HIDDEN) + program]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stderr.startswith("Error: This needs FEniCSx") and "conda-forge" in result.stderr
    assert result.stdout.startswith("81\n") and "Range of E" in result.stdout
    np.testing.assert_allclose(np.load("out.npz")["u"], expected["u"], atol=1e-5)


def test_coordinates_put_values_in_order():
    inputs, expected = prepare(diffusion())
    with h5py.File("in.h5", "w") as file:
        file.update({name: inputs[name] for name in ("f", "E", "c")})
        for name in "gbm":
            for part in diffusion().signature.inputs[name].parts:
                order = np.random.default_rng(0).permutation(len(part.dofs))
                file[part.name] = inputs[name][:, part.dofs[order]].astype(">f4")
                file[f"{part.name}_points"] = part.nodes.points[order].astype(np.float32)
    run(["predict", ".", "in.h5", "out.h5"])
    with h5py.File("out.h5") as file:
        np.testing.assert_allclose(file["u"], expected["u"], atol=1e-5)
        points = diffusion().unknowns["u"].function_space.tabulate_dof_coordinates()
        np.testing.assert_allclose(file["u_points"], points[:, :2])


def test_xdmf_of_a_second_order_mixed_field():
    _, expected = prepare(flow())
    run(["predict", ".", "in.npz", "out.xdmf"])
    points, cells, steps = frames("out.xdmf")
    assert cells.type == "triangle6" and len(steps) == 3
    values = fx.sensors(flow().unknowns["w"], points[:, :2])(expected["w"]).reshape(3, -1, 3)
    for (_, data), exact in zip(steps, values, strict=True):
        written = np.hstack([data["w[0]"][:, :2], data["w[1]"].reshape(-1, 1)])
        np.testing.assert_allclose(written, exact, atol=1e-5)


def test_a_rollout_is_a_time_series():
    inputs, _ = prepare(heat(), 1)
    power = np.array([0.1, -0.05, 0.0, 0.02])
    np.savez("in.npz", old=inputs["old"], power=power[None, :, None])
    run(["predict", ".", "in.npz", "out.xdmf", "--steps", "4"])
    points, _, steps = frames("out.xdmf")
    expected = fx.load(".").rollout({"old": inputs["old"]}, 4, {"power": power})["u"][0]
    assert [time for time, _ in steps] == [1, 2, 3, 4]
    np.testing.assert_allclose(
        [data["u"].ravel() for _, data in steps],
        fx.sensors(heat().unknowns["u"], points[:, :2])(expected),
        atol=1e-5,
    )


def refusal(words, capsys):
    with pytest.raises(SystemExit, match=r"^1$"):
        run(words.split())
    return capsys.readouterr().err


POWER = np.array([0.1, -0.05, 0.0, 0.02])


@pytest.mark.parametrize(
    ("states", "shape", "is_series"),
    [
        (1, (1, 4), True),
        (3, (4,), True),
        (3, (4, 1), True),
        (4, (1, 4, 1), True),
        (1, (4, 1, 1), False),
    ],
)
def test_a_series_is_told_from_samples(states, shape, is_series):
    old = prepare(heat(), states)[0]["old"]
    np.savez("in.npz", old=old, power=POWER.reshape(shape))
    run(["predict", ".", "in.npz", "out.npz", "--steps", "4"])
    if is_series:
        expected = fx.load(".").rollout({"old": old}, 4, {"power": POWER})
    else:
        expected = fx.load(".").rollout({"old": old, "power": POWER}, 4)
    np.testing.assert_allclose(np.load("out.npz")["u"], expected["u"], atol=1e-6)


def test_an_unclear_or_misfitting_series_is_refused(capsys):
    old = prepare(heat(), 1)[0]["old"]
    for arrays, steps, message in [
        ({"power": POWER}, 4, "shape it (1, 4, 1) for one value a step, or (4, 1, 1)"),
        ({"power": POWER[:, None]}, 4, "could be steps or samples"),
        ({"power": POWER, "old": old.repeat(4, 0)}, 4, "could be steps or samples"),
        ({"power": POWER}, 3, "pass --steps 4 --per-step power"),
        ({"power": POWER[None]}, 5, "values for 4 steps, but --steps is 5"),
        ({"old": old[None]}, 4, "'old' is the initial state"),
        ({}, 0, "at least one"),
    ]:
        np.savez("in.npz", **({"old": old, "power": 0.0} | arrays))
        assert message in refusal(f"predict . in.npz out.npz --steps {steps}", capsys)
    assert not Path("out.npz").exists()


def test_names_in_capitals_and_a_lone_array():
    inputs, expected = prepare(screened())
    np.save("f.npy", inputs["f"].astype(np.float32))
    Path("f.npy").rename("F.NPY")
    for name in "O.NPZ", "O.XDMF", "O.H5":
        run(["predict", ".", "F.NPY", name])
    written = {path.name for path in Path().glob("*O.*")}
    assert written == {"O.NPZ", "O.XDMF", "O.XDMF.h5", "O.H5"}
    with h5py.File("O.H5") as file:
        for u in np.load("O.NPZ")["u"], file["u"]:
            assert u.dtype == np.float32
            np.testing.assert_allclose(u, expected["u"], atol=1e-5)
    assert len(frames("O.XDMF")[2]) == 3


def test_the_parts_of_a_mixed_input_keep_their_precision():
    inputs = {name: values.astype(np.float32) for name, values in prepare(diffusion())[0].items()}
    mixed = inputs.pop("m")
    parts = {p.name: mixed[:, p.dofs] for p in diffusion().signature.inputs["m"].parts}
    np.savez("in.npz", **inputs, **parts)
    run(["predict", ".", "in.npz", "out.npz"])
    assert np.load("out.npz")["u"].dtype == np.float32


def test_values_in_another_order_are_refused_until_they_have_coordinates(capsys):
    inputs, expected = prepare(screened(), make=surveyed)
    points = screened().unknowns["u"].function_space.tabulate_dof_coordinates()
    order = np.random.default_rng(0).permutation(len(points))
    np.savez("in.npz", f=inputs["f"][:, order])
    message = refusal("predict . in.npz out.npz", capsys)
    assert "'f_points'" in message and "--extrapolate" in message
    np.savez("in.npz", f=inputs["f"][:, order], f_points=points[order])
    run(["predict", ".", "in.npz", "out.npz"])
    np.testing.assert_allclose(np.load("out.npz")["u"], expected["u"], atol=1e-6)


def test_files_of_other_kinds_are_refused_with_a_remedy(capsys):
    prepare(heat())
    np.save("one.npy", np.zeros(81))
    Path("table.xlsx").write_text("old,power\n0,0\n")
    Path("short.npz").write_bytes(Path("in.npz").read_bytes()[:200])
    for name, cause in [
        ("one.npy", "several inputs"),
        ("table.xlsx", "only .csv, .npz, .npy and .h5"),
        ("short.npz", "cut short"),
    ]:
        message = refusal(f"predict . {name} out.npz", capsys)
        assert cause in message and "['old', 'power'] with numpy.savez" in message


def test_a_full_disk_is_an_error_that_spoils_nothing():
    """A limit on the size of files stands in for the disk, and is reached at many stages."""
    prepare(screened(), 40)
    names = ["out.xdmf", "out.h5", "out.npz"]
    for name in names:
        run(["predict", ".", "in.npz", name])
    before = {path: path.read_bytes() for path in Path().iterdir()}
    program = f"""
import os, resource
from fxpils.cli.commands import run
for name in {names}:
    size = os.path.getsize(name + ".h5" * name.endswith("xdmf"))
    for limit in 2000, size // 2, size - 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        for target in name, "new/folder/" + name:
            try:
                run(["predict", ".", "in.npz", target, "--overwrite"])
            except SystemExit as stop:
                print(stop.code)
"""
    result = subprocess.run([sys.executable, "-B", "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout.split()) == (0, ["1"] * 18), result.stderr
    assert [line[:19] for line in result.stderr.splitlines()] == ["Error: Cannot write"] * 18
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_refusals(capsys):
    inputs, _ = prepare(diffusion())
    nodes = diffusion().signature.inputs["f"].parts[0].nodes.points
    for change, message in [
        ({"extra": 1.0}, "also holds ['extra']"),
        ({"f": inputs["f"].T}, "'f' has shape"),
        ({"f": 1j * inputs["f"]}, "'f' holds complex"),
        ({"f": np.array([{}])}, "Cannot read"),
        ({"f_points": nodes[::-1]}, "share a position"),
        ({"g_points": nodes}, "not the operator's 81"),
        ({name: values[:0] for name, values in inputs.items()}, "no samples"),
    ]:
        np.savez("bad.npz", **(inputs | change))
        assert message in refusal("predict . bad.npz out.npz", capsys)
    with h5py.File("huge.h5", "w") as file:
        file.create_dataset("f", (10**12, 96), "f4", chunks=(1, 96))
    for words, message in [
        ("predict . huge.h5 out.npz", "GB of memory"),
        ("predict . in.npz bad.npz", "--overwrite"),
        ("predict . in.npz in.npz --overwrite", "read by this command"),
        ("predict . in.npz operator.h5 --overwrite", "read by this command"),
        ("predict . in.npz out.txt", "Cannot write"),
        ("predict . in.npz out.npz --steps 2", "no time step"),
        ("predict . operator.h5 out.npz", "Cannot read"),
        ("inspect nowhere", "no file or folder"),
        ("train nothing.py", "no Python file"),
    ]:
        assert message in refusal(words, capsys)


def test_a_users_file_is_trained_and_then_trained_further(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "empty.py").touch()
    (tmp_path / "mine.py").write_text(
        "from operators import diffusion\ndef make_problem(n: int = 4): return diffusion(n)"
    )
    short = "--steps 2 --test-samples 0"
    run(f"train mine.py {short}".split())
    run(f"train mine.py {short} --n 8 --model runs/mine --out fine".split())
    assert [fx.load(path).signature.size for path in ("runs/mine", "fine")] == [81, 289]
    assert "make_problem()" in refusal("train empty.py", capsys)


@pytest.mark.parametrize(
    ("problem", "name", "options"), [(diffusion, "E", ""), (heat, "power", "--steps 2")]
)
def test_extrapolation_is_refused_unless_asked_for(capsys, problem, name, options):
    np.savez("in.npz", **(prepare(problem())[0] | {name: 200}))
    words = f"predict . in.npz out.npz {options}"
    message = refusal(words, capsys)
    assert f"'{name}'" in message and "--extrapolate" in message and "_points" not in message
    assert not Path("out.npz").exists()
    run([*words.split(), "--extrapolate"])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"Warning: The input '{name}'") and "reaches 200" in line
    assert Path("out.npz").exists()
