"""Runs that are stopped, killed, short of disk space or in each other's way."""

import resource
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
import test_stored_files as stored
import tiny
import torch
import ufl
from dolfinx import fem, jit

import fxpils as fx
from fxpils.files.formats import CHECKPOINT
from fxpils.forms.assembly import compile_form

pytestmark = pytest.mark.filterwarnings("ignore:.*barely beats")


@pytest.fixture(scope="module")
def problem():
    return tiny.diffusion()


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    monkeypatch.setattr("fxpils.training.folder.RunFolder.save_curve", lambda *_: None)


def train(problem, out, model=None, **options):
    options = {"steps": 6, "test_samples": 0, "quiet": True, "device": "cpu"} | options
    return fx.train(problem, model or tiny.network(problem), out=out, **options)


def stop(problem, out, step, model=None, number=signal.SIGTERM, **options):
    model = tiny.at_step(model or tiny.network(problem), step, lambda: signal.raise_signal(number))
    with pytest.raises(KeyboardInterrupt, match="unfinished") as caught:
        train(problem, out, model, **options)
    return caught.value.operator


def assert_identical(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signal_saves_a_marked_operator_and_the_run_resumes(problem, tmp_path, number):
    handler = signal.getsignal(number)
    stopped = stop(problem, tmp_path, 3, number=number, training_samples=10)
    assert signal.getsignal(number) == handler
    with pytest.warns(UserWarning, match="unfinished.*50%"):
        assert_identical(fx.load(tmp_path), stopped)
    train(problem, tmp_path, resume=True, training_samples=10)
    assert "warning" not in fx.load(tmp_path).metrics
    assert_identical(fx.load(tmp_path), train(problem, None, training_samples=10))


def test_resume_in_the_middle_of_a_recovery_with_dropout(problem, tmp_path):
    def network(spoiled_at):
        model = tiny.network(problem)
        model.encoder.lift_fields = torch.nn.Sequential(
            torch.nn.Dropout(), model.encoder.lift_fields
        )
        return tiny.at_step(
            model, spoiled_at, lambda: model.combinations[0].whole.bias.data.add_(1e5)
        )

    whole = train(problem, None, network(53), steps=60)
    stop(problem, tmp_path, 54, network(53), steps=60)
    resumed = train(problem, tmp_path, network(None), steps=60, resume=True)
    assert whole.metrics["recoveries"] == resumed.metrics["recoveries"] == 1
    assert_identical(whole, resumed)


def test_timed_run_uses_only_its_remaining_time(problem, tmp_path):
    stop(problem, tmp_path, 1, steps=None, minutes=10)
    content = CHECKPOINT.read(tmp_path / "checkpoint.h5")
    content["state"]["seconds"] = 600 - 1e-6
    CHECKPOINT.write(tmp_path / "checkpoint.h5", content)
    assert train(problem, tmp_path, steps=None, minutes=10, resume=True).metrics["steps"] == 2


def test_different_problem_or_settings_are_refused(problem, tmp_path):
    stop(problem, tmp_path, 2)
    before = contents(tmp_path)
    for other, options, words in [
        (tiny.diffusion(source=1.001), {}, "form"),
        (tiny.diffusion(cells=5), {}, "size of each field"),
        (problem, {"seed": 1}, "seed was 0, not 1"),
    ]:
        with pytest.raises(fx.InputError, match=f"different problem.*{words}"):
            train(other, tmp_path, resume=True, **options)
    assert contents(tmp_path) == before


class Squares(torch.nn.Module):
    def __init__(self, problem, power):
        super().__init__()
        self.per_sample = lambda *fields: (problem.residual(*fields)["u"].abs() ** power).sum(dim=1)


GAOT = {"side": 2, "channels": 2, "width": 4, "depth": 2, "heads": 1}


@pytest.mark.parametrize(
    ("option", "make", "values", "words"),
    [
        ("model", lambda p, x: fx.FNO(p, modes=2, width=2, padding=x), (0, 2), "padding was 0"),
        ("model", lambda p, x: fx.GAOT(p, **GAOT, radii=x), ((1.0,), (1.5,)), "radii was"),
        ("loss", lambda p, x: fx.PreconditionedLoss(p, norm=x), ("mass", "dual"), "norm was mass"),
        ("loss", Squares, (2, 4), "loss has other values"),
    ],
)
def test_another_network_or_loss_is_refused(problem, tmp_path, option, make, values, words):
    first, second = values
    stop(problem, tmp_path, 2, **{option: make(problem, first)})
    with pytest.raises(fx.InputError, match=words):
        train(problem, tmp_path, resume=True, **{option: make(problem, second)})
    train(problem, tmp_path, resume=True, **{option: make(problem, first)})
    assert not any(name in (tmp_path / "checkpoint.h5").read_bytes() for name in CLASS_NAMES)


CLASS_NAMES = (b"LatticeNet", b"PreconditionedLoss", b"Squares", b"Scale")


def test_a_setting_that_a_checkpoint_lacks_had_its_default(problem, tmp_path):
    stop(problem, tmp_path, 2)
    content = CHECKPOINT.read(tmp_path / "checkpoint.h5")
    del content["settings"]["schedule"]
    CHECKPOINT.write(tmp_path / "checkpoint.h5", content)
    with pytest.raises(fx.InputError, match="schedule was linear, not cosine"):
        train(problem, tmp_path, resume=True, schedule="cosine")
    assert_identical(train(problem, tmp_path, resume=True), train(problem, None))


def test_weights_resume_with_the_scales_that_they_were_trained_with(tmp_path, monkeypatch):
    problem = tiny.diffusion()
    inputs = problem.sample(2, seed=0)
    expected = train(problem, tmp_path)(inputs)
    (tmp_path / "operator.h5").unlink()
    other = {
        n: replace(s, scale=3 * s.scale, offset=s.offset + 1) for n, s in problem.scales.items()
    }
    monkeypatch.setattr(fx.Problem, "scales", other)
    torch.testing.assert_close(train(problem, tmp_path, resume=True)(inputs), expected)


def test_a_version_1_run_takes_its_scales_and_verdict_from_its_operator(tmp_path, monkeypatch):
    shutil.copy(stored.STORED / "checkpoint.h5", tmp_path)
    shutil.copy(stored.STORED / "lattice.h5", tmp_path / "operator.h5")
    problem, (inputs, arrays) = fx.load_problem(stored.STORED / "problem.h5"), stored.expected()
    other = {name: replace(s, scale=3 * s.scale) for name, s in problem.scales.items()}
    monkeypatch.setattr(type(problem), "scales", other)
    model = fx.LatticeNet(problem, **stored.NETWORKS["lattice"])
    operator = train(problem, tmp_path, model, resume=True, batch=2)
    torch.testing.assert_close(operator(inputs)["u"], arrays["lattice"])
    assert operator.metrics["failed"]


def test_damaged_checkpoint_is_refused(problem, tmp_path):
    (tmp_path / "checkpoint.h5").write_bytes(b"nonsense")
    with pytest.raises(fx.InputError, match="damaged"):
        train(problem, tmp_path, resume=True)


def test_earlier_run_stays_whole_until_it_is_replaced(problem, tmp_path):
    train(problem, tmp_path)
    (tmp_path / "prediction.png").write_text("of the earlier run")
    (tmp_path / "notes.txt").write_text("the user's")
    before = contents(tmp_path)
    with pytest.raises(fx.InputError, match="earlier run"):
        train(problem, tmp_path, seed=1)
    stop(problem, tmp_path, 2, seed=1, overwrite=True)
    assert contents(tmp_path) == before
    train(problem, tmp_path, seed=1, resume=True)
    assert_identical(fx.load(tmp_path), train(problem, None, seed=1))
    names = {path.name for path in tmp_path.glob("[!.]*")}
    assert names == {"operator.h5", "checkpoint.h5", "metrics.json", "notes.txt"}


def test_two_runs_cannot_share_a_folder(problem, tmp_path):
    def second():
        with pytest.raises(fx.InputError, match="Another run is writing") as caught:
            train(problem, tmp_path, overwrite=True)
        refusals.append(caught)

    refusals = []
    train(problem, tmp_path, tiny.at_step(tiny.network(problem), 2, second))
    assert len(refusals) == 1


def test_full_disk_keeps_the_last_good_checkpoint(problem, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    full = (20_000, limits[1])
    model = tiny.network(problem)
    tiny.at_step(model, 3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, full))
    try:
        with pytest.warns(UserWarning, match="checkpoint is kept"), pytest.raises(OSError):
            train(problem, tmp_path, model, steps=4, checkpoint_seconds=1e-9)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(CHECKPOINT.read(tmp_path / "checkpoint.h5")["state"]["losses"]) == 2
    assert_identical(train(problem, tmp_path, steps=4, resume=True), train(problem, None, steps=4))


def test_form_compiles_after_a_job_was_killed_while_compiling_it(problem, tmp_path, monkeypatch):
    options = jit.get_options
    monkeypatch.setattr(jit, "get_options", lambda o=None: options(o or {"cache_dir": tmp_path}))
    area = 1 * ufl.dx(problem.unknowns["u"].function_space.mesh)

    def killed(*args, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("cffi.FFI.compile", killed)
        compile_form(area)
    assert list(tmp_path.rglob("*.c")) and not list(tmp_path.rglob("*.cached"))
    assert fem.assemble_scalar(compile_form(area)) == pytest.approx(1)


def test_resuming_a_finished_run_keeps_its_figures_until_there_are_new_ones(
    problem, tmp_path, monkeypatch
):
    finished = train(problem, tmp_path, test_samples=2).metrics
    monkeypatch.setattr("fxpils.training.run.measure_errors", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(problem, tmp_path, test_samples=2, resume=True)
    assert fx.load(tmp_path).metrics["test_error"] == finished["test_error"]


def test_a_report_sees_the_new_run_and_may_return_arrays_or_nothing(problem, tmp_path):
    def report(problem, operator, folder):
        assert not (folder / "pending").exists()
        return {"seen": torch.tensor(fx.load(folder).metrics["steps"]), "x": [np.float32(0.5)]}

    train(problem, tmp_path, report=lambda *_: None)
    train(problem, tmp_path, steps=3, overwrite=True, report=report)
    metrics = fx.load(tmp_path).metrics
    assert (metrics["seen"], metrics["x"]) == (3, [0.5])


def test_a_module_around_neuraloperators_resumes_and_loads(problem, tmp_path):
    models = pytest.importorskip("neuralop.models")

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.fno = models.FNO((2, 2), 1, 1, hidden_channels=2, n_layers=1)

        def forward(self, inputs):
            return {"u": self.fno(inputs["f"].reshape(-1, 1, 7, 7)).flatten(1)}

    stop(problem, tmp_path, 3, Wrapper())
    operator, inputs = train(problem, tmp_path, Wrapper(), resume=True), problem.sample(2, seed=0)
    torch.testing.assert_close(fx.load(tmp_path, Wrapper())(inputs), operator(inputs))
