"""What a problem offers its users, be it made from a form or read from a file."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property

import torch

from fxpils import memory
from fxpils.core import batches
from fxpils.core.matching import Given, as_pair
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
from fxpils.core.stepping import check_roll_out
from fxpils.core.system import System
from fxpils.errors import InputError, SolveError
from fxpils.inputs.folding import FoldCheck
from fxpils.inputs.scales import Scale
from fxpils.inputs.survey import Survey
from fxpils.solvers.metric import SCHUR_WEIGHT, Design, Metric

MOST_TEST_SAMPLES = 256
# Over all samples, of up to that many time steps. Solving for them takes a few minutes.
TESTED_DOFS, TESTED_STEPS = 8_000_000, 10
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

    def solve(self, inputs: Given, guess: Given | None = None) -> Fields:
        """The finite-element solution of each sample, in float64, from ``guess`` if given."""
        unguessed = dict.fromkeys(self.signature.unknowns, 0.0)
        start, inputs = self.on_host(unguessed if guess is None else guess, inputs)
        solution = self._solve(inputs, None if guess is None else start)
        return batches.to_complex(solution, self.signature.unknowns)

    def _solve(self, inputs: Fields, guess: Fields | None = None) -> Fields:
        self._folds.require_none(inputs)
        return self.solver.solve(inputs, guess)

    @cached_property
    def _folds(self) -> FoldCheck:
        return FoldCheck(self.signature)

    def linearize(self, solution: Given, inputs: Given) -> System:
        """The Jacobian, averaged over a batch."""
        return self.solver.linearize(*self.on_host(solution, inputs))

    def trajectory(self, inputs: Given, steps: int) -> list[Fields]:
        """The finite-element solution after each of ``steps`` time steps."""
        return [batches.to_complex(u, self.signature.unknowns) for u in self._states(inputs, steps)]

    def _states(self, inputs: Given, steps: int) -> list[Fields]:
        if steps < 1 or (steps > 1 and not self.signature.stepping):
            raise InputError(
                f"Cannot take {steps} time steps. Ask for at least one, and for more only from a "
                "problem with feedback=."
            )
        check_roll_out(steps, "The trajectory")
        inputs = self.on_host(dict.fromkeys(self.signature.unknowns, 0.0), inputs)[1]
        size = 8 * (steps - 1) * batches.batch_size(inputs) * self.signature.size
        if steps > 1:
            memory.require(size, f"A trajectory of {steps:,} steps", "Take fewer steps.")
        return [state for state, _ in self.signature.stepping.run(self._solve, inputs, steps)]

    def references(self, index: int, count: int) -> References:
        """The first ``count`` samples of one batch of the test stream, solved."""
        inputs = self.discrete.test_inputs(index, count)
        solved, failures = {}, {}
        for position, sample in enumerate(batches.chunks(inputs, 1)):
            try:
                solved[position] = self._states(sample, self.discrete.horizon)
            except (SolveError, InputError) as error:
                name = f"of test sample {index * TEST_BATCH + position}"
                failures[position] = str(error).replace("of sample 0", name)
        states = [batches.concatenate(step) for step in zip(*solved.values(), strict=True)]
        return References(batches.select(inputs, list(solved)), states, failures)

    def test_size(self, wanted: int | None) -> int:
        """The number of test samples. A large mesh, where each is a dear solve, has fewer."""
        if wanted and wanted > LARGEST_TEST:
            raise InputError(
                f"test_samples is {wanted:,}, each a finite-element solve; the limit is "
                f"{LARGEST_TEST:,}. A few hundred are enough to measure the error."
            )
        each = self.signature.size * max(1, self.discrete.horizon / TESTED_STEPS)
        affordable = int(TESTED_DOFS / each) // TEST_BATCH * TEST_BATCH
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
        self.check_unchanged()
        if n < 1:
            raise InputError(f"Cannot draw {n} samples; ask for at least one.")
        if (numbers := n * self.signature.input_size) > WORKSPACE:
            memory.require(12 * numbers, f"Drawing {n:,} samples", "Draw fewer at a time.")
        inputs = self.discrete.sample(n, Stream.USER.generator(seed))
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
