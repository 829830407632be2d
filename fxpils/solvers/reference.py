"""The finite-element solver, on batches."""

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from fxpils.core import batches
from fxpils.core.problem import DiscreteProblem
from fxpils.core.protocols import Assembly, samples
from fxpils.core.spaces import Fields
from fxpils.core.stepping import Step
from fxpils.core.system import Auxiliary, System
from fxpils.errors import SolveError
from fxpils.solvers.balance import check_balance, is_off_balance
from fxpils.solvers.batched import Batch
from fxpils.solvers.corrector import Corrector
from fxpils.solvers.extrapolation import Extrapolation
from fxpils.solvers.newton import Newton
from fxpils.solvers.petsc import exclusive

Solved = dict[int, np.ndarray]
"""The stacked solutions of some samples, by their rows."""


class ReferenceSolver:
    """Solves by Newton's method, or to a tolerance first tries the whole batch at once.

    Args:
        assembly: The residual and its Jacobian.
        problem: The same residual for batches, with the fields and constraints.
        initial: The values that the unknowns had at set-up, one row of each.
        auxiliary: As ``System`` takes it.
    """

    def __init__(
        self,
        assembly: Assembly,
        problem: DiscreteProblem,
        initial: Fields,
        auxiliary: Callable[[str], Auxiliary],
    ) -> None:
        self._problem, signature = problem, problem.signature
        self._assembly, self._signature, self._initial = assembly, signature, initial
        self._system = partial(System.restricted, signature=signature, auxiliary=cache(auxiliary))
        self.newton = Newton(assembly, signature, self._system)

    @property
    def reads(self) -> set[str]:
        return self._assembly.jacobian_reads

    @exclusive
    def solve(
        self, inputs: Fields, guess: Fields | None = None, tolerance: float | None = None
    ) -> Fields:
        batches.check_finite((guess or self._initial) | inputs)
        start, solved = guess or self._guess(inputs), {}
        if tolerance is not None:
            # An undetermined constant in the start would count as part of its size.
            batch = Batch(inputs, self._start(inputs, self._signature.gauge(start)).numpy(), None)
            solved = self._correct(self._corrector, batch, tolerance, stable=not guess)
        return self._complete(solved, inputs, start, stable=not guess)

    def stepper(self, tolerance: float | None) -> Step:
        signature, corrector = self._signature, self._new_corrector()
        past = Extrapolation(signature)

        @exclusive
        def step(inputs: Fields) -> Fields:
            if past.states is None:
                batches.check_finite(self._initial | inputs)
                last = ahead = self._guess(inputs)
            else:
                batches.check_finite(inputs)
                last = self._fields(past.states) | signature.stepping.previous(inputs)
                ahead = last if tolerance is None else self._fields(past.guess())
            solved = {}
            if tolerance is not None:
                states = self._start(inputs, ahead).numpy(), signature.stack(last).numpy()
                solved = self._correct(corrector, Batch(inputs, *states), tolerance, stable=True)
            solution = self._complete(solved, inputs, last, stable=True)
            past.add(signature.stack(solution).numpy())
            return solution

        return step

    def _fields(self, states: np.ndarray) -> Fields:
        return self._signature.unstack(torch.from_numpy(states))

    def _new_corrector(self) -> Corrector:
        return Corrector(
            self._problem, lambda *at: self._system(self._mean_jacobian(*at)), self.reads
        )

    @cached_property
    def _corrector(self) -> Corrector:
        return self._new_corrector()

    def _correct(
        self, corrector: Corrector, batch: Batch, tolerance: float, stable: bool
    ) -> Solved:
        rows = corrector(batch, tolerance, stable)
        if corrector.inverse and (shared := corrector.inverse.system).gauge:
            for row in rows[is_off_balance(shared, batch.checked[rows], batch.residuals[rows])]:
                self._assembly.set_inputs(samples(batch.inputs)[row])
                state = batch.states[row]
                own = self._system(self._assembly.jacobian(state)) if self.reads else shared
                own.gauge = shared.gauge
                check_balance(self._assembly, self._signature, own, state)
        return {row: batch.states[row] for row in rows}

    def _complete(self, solved: Solved, inputs: Fields, start: Fields, stable: bool) -> Fields:
        """All solutions, with Newton's method from ``start`` for those that are lacking."""
        signature = self._signature
        guesses, states = signature.stack(start).numpy(), self._start(inputs, start).numpy()
        for index, (sample, state) in enumerate(zip(samples(inputs), states, strict=True)):
            if index in solved:
                state[:] = solved[index]
                continue
            try:
                state[:] = self.newton.solve(sample, guesses[index], state, stable)
            except SolveError as error:
                raise SolveError(
                    f"The finite-element solve of sample {index} failed: {error}. If the problem "
                    "is sound, narrow the inputs' distributions or start from a better guess."
                ) from None
        # Dofs that follow others have gathered rounding errors of their own.
        solution = signature.impose(self._fields(states), inputs)
        return signature.gauge(solution, inputs)

    @exclusive
    def linearize(self, solution: Fields, inputs: Fields) -> System:
        assembly, states = self._assembly, self._start(inputs, solution).numpy()
        total = self._mean_jacobian(states, inputs)
        total.eliminate_zeros()
        system = self._system(total)
        if (matrix := assembly.preconditioning_matrix(states.mean(axis=0))) is not None:
            system.surrogate = self._system(matrix)
        return system

    def _mean_jacobian(self, states: np.ndarray, inputs: Fields) -> sp.csr_array:
        """It keeps the zeros that a sum would drop, so that one analysis serves all."""
        entries: Any = 0
        for sample, state in zip(samples(inputs), states, strict=True):
            self._assembly.set_inputs(sample)
            jacobian = self._assembly.jacobian(state)
            entries = entries + jacobian.data / len(states)
        jacobian.data = entries
        return jacobian

    @exclusive
    def uncertainty(self, solution: Fields, inputs: Fields) -> np.ndarray:
        """``Inverse.uncertainty`` of each sample's solution, stacked."""
        states = self._signature.stack(solution).numpy()
        return np.array(list(map(self.newton.uncertainty, samples(inputs), states, strict=True)))

    def first_iterates(self, inputs: Fields) -> Fields:
        return self._signature.unstack(self._start(inputs, self._guess(inputs)))

    def _guess(self, inputs: Fields) -> Fields:
        """The previous time step, or else the unknowns' initial values."""
        guess = {
            # Zero is the default, and no state for a temperature in kelvin to start from.
            name: values if values.any() else self._signature.baseline(name, inputs)
            for name, values in self._initial.items()
        }
        fields = batches.aligned(inputs | guess | self._signature.stepping.previous(inputs))
        return {name: fields[name] for name in guess}

    def _start(self, inputs: Fields, guess: Fields) -> Tensor:
        """The guess with its constraints, stacked."""
        imposed = self._signature.impose(guess, inputs)
        return self._signature.stack(imposed).clone(memory_format=torch.contiguous_format)
