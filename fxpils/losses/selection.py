"""Losses by name."""

from typing import Any

from fxpils.base import BaseProblem
from fxpils.core.protocols import Loss
from fxpils.errors import InputError
from fxpils.losses.preconditioned import PreconditionedLoss
from fxpils.losses.relative import RelativeLoss
from fxpils.losses.supervised import SupervisedLoss
from fxpils.solvers.metric import Norm

NORMS: dict[str, Norm] = {
    "auto": "auto",
    "sobolev": "sobolev",
    "preconditioned": "mass",
    "euclidean": "euclidean",
    "weighted": "dual",
}


def select_loss(
    problem: BaseProblem,
    loss: Loss | str,
    preconditioner: Any,
    schur_weight: float,
    replay: bool = False,
) -> Loss:
    """The loss of that name. A module with a ``per_sample`` method is passed through."""
    if isinstance(loss, Loss):
        return loss
    if loss == "plain":
        return PreconditionedLoss(problem, "none")
    if loss == "supervised":
        return SupervisedLoss(problem)
    if loss not in NORMS:
        raise InputError(
            f"There is no loss {loss!r}. Use one of {[*NORMS, 'plain', 'supervised']}."
        )
    is_relative = loss == "auto" and preconditioner != "none" and problem.survey().responses.states
    kind = RelativeLoss if is_relative else PreconditionedLoss
    return kind(problem, preconditioner, NORMS[loss], schur_weight, replay)
