import subprocess
import sys

import h5py
import meshio
import numpy as np
import pytest
from operators import HIDDEN, diffusion, flow, heat, hiding, untrained

import fxpils as fx
from fxpils.cli.commands import run


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def prepare(problem, count=3):
    """Saves an operator and inputs; returns those and the prediction."""
    operator, inputs = untrained(problem), problem.sample(count, seed=0)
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
        ("predict . in.npz out.csv", "Cannot write"),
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


def test_the_range_warning_is_one_plain_line(capsys):
    np.savez("in.npz", **(prepare(diffusion())[0] | {"E": 200}))
    run(["predict", ".", "in.npz", "out.npz"])
    assert capsys.readouterr().err.startswith("Warning: The input 'E' spans 200 to 200")
