"""Saving a problem from one rank or from all, without communication."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from fxpils.errors import InputError
from fxpils.ranks import world
from fxpils.saved import SavedProblem, load_problem

# Ranks on unlike processors round differently.
AGREEMENT = 1e-6


def save_on_any_rank(write: Callable[[Path, bool], None], path: Path, overwrite: bool) -> None:
    """Call ``write(path, overwrite)``, where another rank may be doing so or may have done so.

    No rank knows which others call, so each does the whole job, and the file is replaced
    atomically. One that finds this very problem there already has nothing to refuse.
    """
    if overwrite or world().size == 1:
        write(path, overwrite)
    elif not path.exists():
        write(path, True)  # A quicker rank's file may appear at any moment.
    elif not _is_written(write, path):
        write(path, False)


def _is_written(write: Callable[[Path, bool], None], path: Path) -> bool:
    try:
        theirs = load_problem(path)
    except InputError:
        return False
    with TemporaryDirectory() as folder:
        write(own := Path(folder, path.name), False)
        ours = load_problem(own)
    return _outline(ours) == _outline(theirs) and torch.allclose(
        _losses(ours), _losses(theirs), rtol=AGREEMENT, atol=0, equal_nan=True
    )


def _outline(saved: SavedProblem) -> tuple[object, ...]:
    stepping = saved.discrete.horizon, saved.signature.feedback
    states = [values.shape for values in saved.responses.states.values()]
    return saved.design, saved.test_samples, list(saved.scales), saved.held_fixed, stepping, states


def _losses(saved: SavedProblem) -> Tensor:
    """Numbers that depend on the form, the distributions, the scales and the preconditioner."""
    inputs = saved.responses.inputs
    states = {name: x.roll(1, dims=0) / 2 for name, x in saved.responses.states.items()}
    return saved.metric(saved.signature.stack(saved.discrete.residual(states, inputs)), inputs)
