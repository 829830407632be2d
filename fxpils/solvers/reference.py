"""The finite-element solver, on batches."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxpils.core import batches
from fxpils.core.protocols import Assembly, samples
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.core.system import Auxiliary, System
from fxpils.errors import SolveError
from fxpils.solvers.newton import Newton
from fxpils.solvers.petsc import exclusive


class ReferenceSolver:
    """Solves one sample after another, by Newton's method.

    Args:
        assembly: The residual and its Jacobian.
        signature: The fields and constraints.
        initial: The values that the unknowns had at set-up, one row of each.
        auxiliary: As ``System`` takes it.
    """

    def __init__(
        self,
        assembly: Assembly,
        signature: Signature,
        initial: Fields,
        auxiliary: Callable[[str], Auxiliary],
    ) -> None:
        self._assembly, self._signature, self._initial = assembly, signature, initial
        self._system = partial(System.restricted, signature=signature, auxiliary=cache(auxiliary))
        self.newton = Newton(assembly, signature, self._system)

    @property
    def reads(self) -> set[str]:
        return self._assembly.jacobian_reads

    @exclusive
    def solve(self, inputs: Fields, guess: Fields | None = None) -> Fields:
        signature = self._signature
        batches.check_finite((guess or self._initial) | inputs)
        start = guess or self._guess(inputs)
        guesses, states = signature.stack(start).numpy(), self._start(inputs, start).numpy()
        for index, (sample, state) in enumerate(zip(samples(inputs), states, strict=True)):
            try:
                state[:] = self.newton.solve(sample, guesses[index], state, guess is None)
            except SolveError as error:
                raise SolveError(
                    f"The finite-element solve of sample {index} failed: {error}. If the problem "
                    "is sound, narrow the inputs' distributions or start from a better guess."
                ) from None
        # Dofs that follow others have gathered rounding errors of their own.
        solution = signature.impose(signature.unstack(torch.from_numpy(states)), inputs)
        return signature.gauge(solution, inputs)

    @exclusive
    def linearize(self, solution: Fields, inputs: Fields) -> System:
        assembly, states = self._assembly, self._start(inputs, solution).numpy()
        total: Any = 0
        for sample, state in zip(samples(inputs), states, strict=True):
            assembly.set_inputs(sample)
            total = total + assembly.jacobian(state) / len(states)
        system = self._system(total)
        if (matrix := assembly.preconditioning_matrix(states.mean(axis=0))) is not None:
            system.surrogate = self._system(matrix)
        return system

    @exclusive
    def uncertainty(self, solution: Fields, inputs: Fields) -> np.ndarray:
        """``Inverse.uncertainty`` of each sample's solution, stacked."""
        states = self._signature.stack(solution).numpy()
        return np.array(list(map(self.newton.uncertainty, samples(inputs), states)))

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
