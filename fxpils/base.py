"""What a problem offers its users, be it made from a form or read from a file."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from numbers import Integral, Real
from typing import cast

import torch

from fxpils import memory
from fxpils.core import batches
from fxpils.core.histories import MOST_VALUES
from fxpils.core.matching import Given, as_pair
from fxpils.core.per_step import PerStep, as_schedule
from fxpils.core.problem import (
    TEST_BATCH,
    WORKSPACE,
    DiscreteProblem,
    References,
    Stream,
    batches_of_test,
)
from fxpils.core.protocols import Solver
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.core.stepping import STEP_TOLERANCE, Listed, Schedule, check_roll_out
from fxpils.core.system import System
from fxpils.errors import InputError, SolveError
from fxpils.inputs.folding import FoldCheck
from fxpils.inputs.scales import Scale
from fxpils.inputs.survey import Survey
from fxpils.solvers.metric import SCHUR_WEIGHT, Design, Metric

MOST_TEST_SAMPLES = 256
# Over all samples, of up to that many time steps. Solving for them takes a few minutes.
TESTED_DOFS, SHORT_HORIZON = 8_000_000, 10
# Over all steps of longer roll-outs, each of which tells more than a single sample does.
TESTED_STEPS, TESTED_DOFS_OF_STEPS = 2_560, 20_000_000
LARGEST_TEST = 1_000_000


class BaseProblem(ABC):
    """Converts what users pass, and hands it on.

    Attributes:
        discrete: The problem as plain data.
        signature: Its fields, their geometry and the constraints.
        solver: Its solves and Jacobians.
        held_fixed: A description of each Function and Constant in the form that is no input.
    """

    discrete: DiscreteProblem
    signature: Signature
    solver: Solver
    held_fixed: list[str]

    @abstractmethod
    def survey(self) -> Survey:
        """Its scales and responses. The first call takes a few solves."""

    @property
    def scales(self) -> dict[str, Scale]:
        """An offset and a scale for each part."""
        return self.survey().scales

    def former_scales(self) -> dict[str, Scale]:
        """Those that a checkpoint of version 1 was trained with, which it does not hold."""
        return self.scales

    def solve(
        self, inputs: Given, guess: Given | None = None, tolerance: float | None = None
    ) -> Fields:
        """The finite-element solution of each sample, in float64, from ``guess`` if given.

        With a ``tolerance``, the samples are solved together, each to that relative L² error.
        """
        _check_tolerance(tolerance)
        unguessed = dict.fromkeys(self.signature.unknowns, 0.0)
        start, inputs = self.on_host(unguessed if guess is None else guess, inputs)
        self._folds.require_none(inputs)
        solution = self.solver.solve(inputs, None if guess is None else start, tolerance)
        return batches.to_complex(solution, self.signature.unknowns)

    @cached_property
    def _folds(self) -> FoldCheck:
        return FoldCheck(self.signature)

    def linearize(self, solution: Given, inputs: Given) -> System:
        """The Jacobian, averaged over a batch."""
        return self.solver.linearize(*self.on_host(solution, inputs))

    def trajectory(
        self, inputs: Given, steps: int, per_step: PerStep = None, tolerance: float | None = None
    ) -> list[Fields]:
        """The finite-element solution and its outputs after each of ``steps`` time steps.

        The arguments are those of ``Operator.rollout``. With a ``tolerance``, the samples are
        solved together, and each step errs by at most that fraction of its change.
        """
        _check_tolerance(tolerance)
        signature = self.signature
        taken = self._steps(self._schedule(inputs, steps, per_step), steps, tolerance)
        results = (solution | signature.evaluate(solution, given) for solution, given in taken)
        return [batches.to_complex(fields, signature.results) for fields in results]

    def _schedule(self, inputs: Given, steps: int, per_step: PerStep) -> Schedule:
        """The arguments of a roll-out as the solvers take them."""
        self._check_steps(steps)
        self.check_unchanged()
        given = as_schedule(inputs, steps, per_step, self.signature, wide=True)
        listed = batches.on_host({n: cast(Listed, s).values for n, s in given.series.items()})
        return Schedule(batches.on_host(given.first), {n: Listed(x) for n, x in listed.items()})

    def _check_steps(self, steps: int) -> None:
        most = math.inf if self.signature.stepping else 1
        if not isinstance(steps, Integral) or not 1 <= steps <= most:
            raise InputError(
                f"Cannot take {steps} time steps. Ask for at least one, and for more only from a "
                "problem with feedback=."
            )
        check_roll_out(steps, "The trajectory")

    def _steps(
        self, schedule: Schedule, steps: int, tolerance: float | None = None
    ) -> Iterator[tuple[Fields, Fields]]:
        """The solution and the inputs of each."""
        dofs = sum(layout.size for layout in self.signature.results.values())
        if steps > 1:
            size = 8 * (steps - 1) * batches.batch_size(schedule.first) * dofs
            memory.require(size, f"A trajectory of {steps:,} steps", "Take fewer steps.")
        solve = self.solver.stepper(tolerance)

        def step(inputs: Fields) -> Fields:
            self._folds.require_none(inputs)
            return solve(inputs)

        return self.signature.stepping.run(step, schedule, steps)

    def references(self, index: int, count: int) -> References:
        """The first ``count`` samples of one batch of the test stream, solved."""
        self.check_unchanged()
        schedule, horizon = self.discrete.test_schedule(index, count), self.discrete.horizon
        tolerance = STEP_TOLERANCE if horizon > 1 else None
        if horizon > 1:
            with suppress(SolveError, InputError):  # Else each alone, to find which have failed.
                states = [state for state, _ in self._steps(schedule, horizon, tolerance)]
                return References(schedule.first, states, {}, schedule.series)
        solved, failures = {}, {}
        for position in range(count):
            try:
                steps = self._steps(schedule.select([position]), horizon, tolerance)
                solved[position] = [state for state, _ in steps]
            except (SolveError, InputError) as error:
                name = f"of test sample {index * TEST_BATCH + position}"
                failures[position] = str(error).replace("of sample 0", name)
        states = [batches.concatenate(step) for step in zip(*solved.values(), strict=True)]
        kept = schedule.select(list(solved))
        return References(kept.first, states, failures, kept.series)

    def test_size(self, wanted: int | None) -> int:
        """The number of test samples. A large mesh, where each is a dear solve, has fewer."""
        if wanted and wanted > LARGEST_TEST:
            raise InputError(
                f"test_samples is {wanted:,}, each a finite-element solve; the limit is "
                f"{LARGEST_TEST:,}. A few hundred are enough to measure the error."
            )
        size, horizon = self.signature.size, self.discrete.horizon
        most = TESTED_DOFS / size
        if horizon > SHORT_HORIZON:
            most = min(TESTED_STEPS, TESTED_DOFS_OF_STEPS / size) / horizon
        affordable = int(most) // TEST_BATCH * TEST_BATCH
        return min(MOST_TEST_SAMPLES, max(TEST_BATCH, affordable)) if wanted is None else wanted

    def schur_weight(self, wanted: float | None) -> float:
        """The weight of a saddle point's constraint in the block norm."""
        return SCHUR_WEIGHT if wanted is None else wanted

    def stored_metric(self, design: Design) -> Metric | None:
        """The loss's P and B for those choices, if the problem brings them along."""
        return None

    def check_unchanged(self) -> None:  # noqa: B027
        """Refuse to go on if ``discrete`` no longer matches what it was made from."""

    def sample(self, n: int, seed: int | None = None, dtype: torch.dtype | None = None) -> Fields:
        """``n`` random inputs, in the precision of ``dtype``, or else of torch's default."""
        self._check_draw(n, self.signature.input_size)
        return self._for_users(self.discrete.sample(n, Stream.USER.generator(seed)), dtype)

    def sample_roll_outs(
        self,
        n: int,
        steps: int | None = None,
        seed: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> tuple[Fields, Fields]:
        """The ``inputs`` and ``per_step`` of ``n`` random roll-outs, by default of the horizon.

        Each history is ``(steps, n, dofs)``. Past the horizon it runs backwards, and so on.
        """
        steps, layouts = self.discrete.horizon if steps is None else steps, self.signature.inputs
        self._check_steps(steps)
        changing = sum(layouts[name].size for name in self.discrete.histories)
        self._check_draw(n, self.signature.input_size + (steps + MOST_VALUES) * changing)
        schedule = self.discrete.schedule(n, Stream.USER.generator(seed))
        inputs = {name: x for name, x in schedule.first.items() if name not in schedule.series}
        per_step = {
            name: torch.stack([series.at(step) for step in range(steps)])
            for name, series in schedule.series.items()
        }
        return self._for_users(inputs, dtype), self._for_users(per_step, dtype)

    def _check_draw(self, n: int, numbers_each: int) -> None:
        self.check_unchanged()
        if n < 1:
            raise InputError(f"Cannot draw {n} samples; ask for at least one.")
        if (numbers := n * numbers_each) > WORKSPACE:
            memory.require(12 * numbers, f"Drawing {n:,} samples", "Draw fewer at a time.")

    def _for_users(self, inputs: Fields, dtype: torch.dtype | None) -> Fields:
        dtype = (dtype or torch.get_default_dtype()).to_real()
        inputs = {name: values.to(dtype).contiguous() for name, values in inputs.items()}
        return batches.to_complex(inputs, self.signature.inputs)

    def test_batches(self, n: int) -> Iterator[Fields]:
        """The inputs of the first ``n`` samples that a run is tested on, in float64."""
        drawn = (self.discrete.test_inputs(index, size) for index, size in batches_of_test(n))
        return (batches.to_complex(inputs, self.signature.inputs) for inputs in drawn)

    def residual(self, solution: Given, inputs: Given) -> Fields:
        """The differentiable residual. Dirichlet values are imposed first; their rows are zero."""
        residual = self.discrete.residual(*self.checked(solution, inputs))
        return batches.to_complex(residual, self.signature.unknowns)

    def reactions(self, solution: Given, inputs: Given) -> Fields:
        """The forces or fluxes with which the conditions hold each dof, differentiably.

        That is the residual in the Dirichlet rows, after their values are imposed, and zero in
        those that no condition touches. ``fx.reaction`` makes its sum an output.
        """
        solution, inputs = self.checked(solution, inputs)
        signature, inputs = self.signature, self.signature.placed(inputs)
        fields = inputs | signature.impose(solution, inputs)
        reactions = {
            name: signature.constraints[name].reactions(form(fields))
            for name, form in self.discrete.forms.items()
        }
        return batches.to_complex(reactions, signature.unknowns)

    def evaluate(self, solution: Given, inputs: Given) -> Fields:
        """The ``outputs`` of any solution, differentiably."""
        outputs = self.signature.evaluate(*self.checked(solution, inputs))
        return batches.to_complex(outputs, self.signature.results)

    def checked(self, solution: Given, inputs: Given) -> tuple[Fields, Fields]:
        """Both as fields, from anything that an operator takes."""
        self.check_unchanged()
        return as_pair(solution, inputs, self.signature)

    def on_host(self, solution: Given, inputs: Given) -> tuple[Fields, Fields]:
        """The same as the solvers take them."""
        solution, inputs = self.checked(solution, inputs)
        return batches.on_host(solution), batches.on_host(inputs)


def _check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 < tolerance < 1):
        raise InputError(
            f"The tolerance is {tolerance!r}. Give a relative error between 0 and 1, such as "
            "1e-4, or leave it out for the most accurate solve."
        )
