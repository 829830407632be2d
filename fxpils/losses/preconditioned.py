"""The label-free loss."""

import math
from collections.abc import Callable
from typing import Any, get_args

import torch
from torch import Tensor, nn

from fxpils.base import BaseProblem
from fxpils.core import batches
from fxpils.core.spaces import Fields
from fxpils.errors import InputError
from fxpils.solvers.metric import SCHUR_WEIGHT, Design, Metric, Norm

COMPARED = 32
STALE = 0.1  # A relative change in the Jacobian's action, for a quarter of the samples.


class PreconditionedLoss(nn.Module):
    """The mean over a batch of ½ (Pr)ᵀ B (Pr), where r is the residual.

    Args:
        problem: The problem. A saved one brings its own preconditioner and norm.
        preconditioner: ``"auto"``, ``"gamg"``, ``"gmg"``, ``"hypre"``, ``"lu"``, ``"none"``, PETSc
            options as a dictionary or a string, or a ``LinearMap`` that approximates the inverse
            of the Jacobian on all unknowns side by side.
        norm: ``"sobolev"``, ``"mass"`` and ``"euclidean"`` use the preconditioner as P and measure
            the result in H¹, in L² or by its nodal values. ``"dual"`` uses it as B.
        schur_weight: The weight of a saddle point's constraint in the block norm.
        replay: Whether torch applies multigrid cycles, to the whole batch and on its device.

    Attributes:
        design: The choices that it was built with.
        metric: P and B, with a ``description`` and the measured ``contraction``.
    """

    def __init__(
        self,
        problem: BaseProblem,
        preconditioner: Any = "auto",
        norm: Norm = "auto",
        schur_weight: float = SCHUR_WEIGHT,
        replay: bool = False,
    ) -> None:
        super().__init__()
        if norm not in get_args(Norm):
            raise InputError(f"There is no norm {norm!r}. Use one of {get_args(Norm)}.")
        if not 0 < schur_weight < math.inf:
            raise InputError(f"The Schur weight is {schur_weight}; it must be positive and finite.")
        self.problem, self._replay = problem, replay
        self.design = Design(preconditioner, norm, schur_weight)
        problem.check_unchanged()
        self._survey = problem.survey()
        if preconditioner != "none" and (stored := problem.stored_metric(self.design)):
            self.metric: Metric = stored
            self._typical: tuple[Fields, Fields] = ({}, {})
            self._prepare()
        else:
            self._build(*self._survey.typical())

    @property
    def description(self) -> str:
        contraction = self.metric.contraction
        measured = "" if contraction is None else f"; measured contraction {contraction:.2f}"
        return self.metric.description + measured

    def forward(self, solution: Fields, inputs: Fields) -> Tensor:
        return self.per_sample(solution, inputs).mean()

    def per_sample(self, solution: Fields, inputs: Fields) -> Tensor:
        solution, inputs = self.problem.checked(solution, inputs)
        return self.metric(self._residual(solution, inputs), inputs)

    def _residual(self, solution: Fields, inputs: Fields) -> Tensor:
        return self.problem.signature.stack(self.problem.discrete.residual(solution, inputs))

    @torch.no_grad()
    def is_stale(self, predict: Callable[[Fields], Fields]) -> bool:
        """Whether the Jacobians at some predictions are unlike those that it was built from."""
        signature, (states, inputs) = self.problem.signature, self._built_at
        error = 1e-4 * (signature.stack(states) - self._survey.rest()).roll(1, dims=0)
        then, now = (
            self._residual(signature.unstack(signature.stack(state) + error), inputs)
            - self._residual(state, inputs)
            for state in (states, predict(inputs))
        )
        changes = self.metric(now - then, inputs) / self.metric(then, inputs)
        return bool((changes > STALE**2).double().mean() > 0.25)

    def refresh(self, solution: Fields, inputs: Fields) -> None:
        """Rebuild the preconditioner around these predictions; some dozens are enough."""
        solution, inputs = self.problem.on_host(solution, inputs)
        batches.check_finite(solution | inputs)
        self._build(solution, inputs)

    def _build(self, solution: Fields, inputs: Fields) -> None:
        metric = Metric([], None, "none (plain least squares)")
        if self.design.preconditioner != "none":
            from fxpils.solvers.policy import build_metric  # Loads PETSc.

            metric = build_metric(self.design, self._survey, solution, inputs)
        self.metric = metric.replayed() if self._replay else metric
        self._typical = (batches.median(solution), batches.median(inputs))
        self._built_at = tuple(batches.select(f, slice(COMPARED)) for f in (solution, inputs))
        self._prepare()

    def _prepare(self) -> None:
        """Do what follows from a new metric."""

    def condition_numbers(self) -> dict[str, float]:
        """The condition number of this loss and of plain least squares, at a typical input."""
        system = self.problem.solver.linearize(*self._typical)

        from fxpils.solvers.conditioning import condition_number  # Loads PETSc.

        return {
            "preconditioned": condition_number(system, *self.metric.maps(self._typical[1])),
            "plain": condition_number(system, None, None),
        }
