"""Whatever fails after training, the operator is kept."""

import errno
import tempfile

import pytest
import tiny
import torch

import fxpils as fx
from fxpils.files import pictures, xdmf
from fxpils.training.folder import PENDING, REPORTS

pytestmark = pytest.mark.filterwarnings("ignore:.*(barely beats|unfinished|failed)")


@pytest.fixture(scope="module")
def problem():
    return tiny.diffusion()


def train(problem, out, **options):
    options = {"steps": 2, "test_samples": 2, "quiet": True} | options
    return fx.train(problem, tiny.network(problem), out=out, **options)


def fill_disk(*args, **options):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("module", "writer", "lost"),
    [
        (pictures, "plot_curves", {"training.png"}),
        (pictures, "plot_comparison", {"prediction.png"}),
        (xdmf, "write_xdmf", {"prediction.xdmf", "prediction.xdmf.h5"}),
    ],
)
def test_a_failed_report_costs_only_itself(problem, tmp_path, monkeypatch, module, writer, lost):
    train(problem, tmp_path)
    files = {path.name for path in tmp_path.iterdir()}
    monkeypatch.setattr(module, writer, fill_disk)
    with pytest.warns(UserWarning, match=f"saved, but not '{min(lost)}'.*No space"):
        operator = train(problem, tmp_path, steps=3, overwrite=True)
    assert {path.name for path in tmp_path.iterdir()} == files - lost
    torch.testing.assert_close(fx.load(tmp_path).state_dict(), operator.state_dict())


def test_an_operator_that_does_not_fit_goes_to_another_disk(problem, tmp_path, monkeypatch):
    def save(operator, path, write=fx.Operator.save):
        (fill_disk if path.parent.name == "full" else write)(operator, path)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(fx.Operator, "save", save)
    with pytest.raises(OSError, match="No space") as caught:
        train(problem, tmp_path / "full")
    (copy,) = tmp_path.glob("*.h5")
    assert str(copy) in str(caught.value)
    torch.testing.assert_close(fx.load(copy).state_dict(), train(problem, None).state_dict())


def test_an_abandoned_replacement_lends_no_pictures_to_the_next(problem, tmp_path):
    train(problem, tmp_path)
    (tmp_path / PENDING).mkdir()
    for name in REPORTS:
        (tmp_path / PENDING / name).write_text("of another run")
    train(problem, tmp_path, overwrite=True, test_samples=0)
    assert [name for name in REPORTS if (tmp_path / name).exists()] == ["training.png"]
