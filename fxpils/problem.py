"""A UFL form and what varies in it, as a problem to train on."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import ufl
from dolfinx import fem
from torch import Tensor

from fxpils.core import batches
from fxpils.core.matching import as_field
from fxpils.core.problem import SCHUR_WEIGHT, BaseProblem, DiscreteProblem, Stream
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields, Layout
from fxpils.errors import InputError, SolveError
from fxpils.forms import arguments
from fxpils.forms.assembly import Assembler, Sample, sample_at
from fxpils.forms.compiler import batched_functional, discretize
from fxpils.forms.constraints import Boundary
from fxpils.forms.features import boundary_features
from fxpils.forms.fixed import Frozen, other_coefficients, physics_of
from fxpils.forms.screening import Screen
from fxpils.forms.spaces import layout_of, mesh_nodes
from fxpils.inputs.distribution import Distribution
from fxpils.inputs.scales import Scale, input_scales, is_flat, unknown_scales
from fxpils.inputs.survey import Responses
from fxpils.operator import Operator
from fxpils.saved import save_on_any_rank, save_problem
from fxpils.solvers.estimates import ErrorEstimator
from fxpils.solvers.newton import Newton, restricted
from fxpils.solvers.nullspace import Probes, set_gauges
from fxpils.solvers.petsc import exclusive
from fxpils.solvers.responses import find_responses
from fxpils.solvers.system import System

SCALE_SOLVES = 4
"""The number of samples whose solutions give the unknowns their scales."""
MOST_SCALE_SOLVES = 32
UNREPRESENTATIVE = 1e-3
"""Those samples are not enough if their loads all stay under this fraction of the usual."""
PROBED_SAMPLES = 32
"""The number of samples in whose mean a term may show that rules out a null space."""

Given = Mapping[str, Any]
"""Fields as tensors, arrays, Functions, Constants, numbers or formulas."""


def _converted(given: Given, layouts: dict[str, Layout], role: str) -> Fields:
    batches.check_names(given, layouts, role)
    return {
        name: value
        if isinstance(value, Tensor) and value.ndim == 2  # A training step has no time for more.
        else as_field(value, layouts[name], name)
        for name, value in given.items()
    }


class Problem(BaseProblem):
    """The family of problems ``F(u; v) = 0`` that an operator is to solve.

    Args:
        F: The residual form, or a list of them for a block system.
        u: The unknown, or a list of them. Its present values start Newton's method.
        bcs: Dirichlet conditions. Their values may be inputs.
        inputs: What varies: by name, a distribution for each Function or Constant.
        feedback: For a time step, the unknown that becomes each input of the next step.
        horizon: The number of time steps that training and testing roll out.
        P: A bilinear form to build the preconditioner from, in place of the Jacobian.

    Attributes:
        unknowns: The unknown Functions by name.
        newton: The reference solver, which counts its ``iterations``.
    """

    @exclusive
    def __init__(
        self,
        F: ufl.Form | Sequence[ufl.Form],
        u: fem.Function | Sequence[fem.Function],
        bcs: Sequence[fem.DirichletBC] = (),
        inputs: Mapping[str, Distribution] | None = None,
        *,
        feedback: Mapping[str, str] | None = None,
        horizon: int = 10,
        P: Any = None,
    ) -> None:
        unknowns = arguments.named_unknowns(u)
        targets = arguments.input_targets(inputs, unknowns)
        feedback, bcs = dict(feedback or {}), arguments.as_list(bcs or [])
        arguments.check_feedback(feedback, unknowns, targets)
        if not hasattr(horizon, "__index__") or horizon < 1:
            raise InputError(f"The horizon is {horizon}; give a whole number, at least one step.")
        arguments.check_memory(unknowns)
        self.unknowns, self._varying = unknowns, unknowns | targets
        layouts = {name: layout_of(name, c) for name, c in self._varying.items()}
        blocks = arguments.residual_blocks(F, unknowns)
        forms = {name: discretize(form, self._varying) for name, form in blocks.items()}
        boundary = Boundary(bcs, unknowns, targets)
        constraints = boundary.constraints()
        support = {name: arguments.input_support(name, forms, constraints) for name in targets}

        domain = next(iter(unknowns.values())).function_space.mesh
        outputs = {name: layouts[name] for name in unknowns}
        self.signature = Signature(
            mesh_nodes(domain),
            {name: layouts[name] for name in targets},
            outputs,
            support,
            constraints,
            boundary_features(domain, outputs, constraints),
            feedback,
            physics_of(list(blocks.values()), self._varying, outputs),
        )
        samplers = {name: d.sampler(layouts[name]) for name, d in (inputs or {}).items()}
        self.discrete = DiscreteProblem(self.signature, forms, samplers, horizon if feedback else 1)

        coefficients = other_coefficients(list(blocks.values()), self._varying)
        self.held_fixed = [*coefficients, *boundary.held_fixed()]
        self._frozen = Frozen(
            coefficients | boundary.fixed_values() | {"The mesh": domain.geometry.x}
        )
        self._initial = {name: torch.tensor(f.x.array)[None] for name, f in unknowns.items()}
        preconditioning = None if P is None else arguments.block_rows(P)
        self._assembler = Assembler(list(blocks.values()), unknowns, targets, preconditioning)
        self.newton = Newton(self._assembler, self.signature)
        self._screen = Screen(
            self.discrete, blocks, self._varying, self._first_iterates, self.solve
        )
        set_gauges(self.signature, Probes(self._assembler, self.signature, self._probed_samples))

    def _probed_samples(self) -> list[tuple[Sample, np.ndarray]]:
        varies = not self.jacobian_reads.isdisjoint(self.signature.inputs)
        drawn = self.discrete.sample(PROBED_SAMPLES if varies else 3, Stream.SURVEY.generator())
        inputs = {name: torch.cat([x[:3], x.mean(0, keepdim=True)]) for name, x in drawn.items()}
        inputs = inputs if self.jacobian_reads else batches.select(inputs, [0])
        states = self._start(inputs).numpy()
        return [(sample_at(inputs, index), state) for index, state in enumerate(states)]

    @property
    def jacobian_reads(self) -> set[str]:
        """The names of the inputs and unknowns that the Jacobian depends on."""
        return self._assembler.jacobian_reads

    def check_unchanged(self) -> None:
        """Refuse to go on if a coefficient that was frozen at set-up has another value now."""
        self._frozen.check()

    def checked(self, solution: Given, inputs: Given) -> tuple[Fields, Fields]:
        """Both as fields, from anything that an operator takes."""
        return super().checked(
            _converted(solution, self.signature.unknowns, "unknown"),
            _converted(inputs, self.signature.inputs, "input"),
        )

    @exclusive
    def solve(self, inputs: Given, guess: Given | None = None) -> Fields:
        """The finite-element solution of each sample, in float64, from ``guess`` if given."""
        start, inputs = self._on_host(self._initial if guess is None else guess, inputs)
        batches.check_finite(start | inputs)
        start = self._guess(inputs) if guess is None else start
        guesses, states = self.signature.stack(start).numpy(), self._start(inputs, start).numpy()
        for index, state in enumerate(states):
            try:
                state[:] = self.newton.solve(
                    sample_at(inputs, index), guesses[index], state, guess is None
                )
            except SolveError as error:
                raise SolveError(
                    f"The finite-element solve of sample {index} failed: {error}. If the problem "
                    "is sound, narrow the inputs' distributions or start from a better guess."
                ) from None
        return self.signature.gauge(self.signature.unstack(torch.from_numpy(states)))

    @exclusive
    def estimate_error(self, solution: Given, inputs: Given, norm: str = "L2") -> Fields:
        """For each part, each sample's relative L² distance from the finite-element solution.

        It comes from the residual r, by Krylov steps on Je = r, or from a solve if those fail.
        With ``norm="gradient"`` it is that of the gradient, for the parts whose derivatives the
        form uses.
        """
        if norm not in ("L2", "gradient"):
            raise InputError(f"There is no norm {norm!r}. Use 'L2' or 'gradient'.")
        if norm == "gradient" and not self.signature.laplacians:
            raise InputError("The form uses no derivative of an unknown. Use norm='L2'.")
        solution, inputs = self._on_host(solution, inputs)
        batches.check_finite(solution | inputs)
        return self._estimator(solution, inputs, gradient=norm == "gradient")

    @cached_property
    def _estimator(self) -> ErrorEstimator:
        return ErrorEstimator(self)

    def functional(self, form: ufl.Form) -> Callable[[Given, Given], Tensor]:
        """A UFL functional as a differentiable ``f(solution, inputs)`` with one value a sample."""
        batched = batched_functional(form, self._varying)

        def evaluate(solution: Given, inputs: Given) -> Tensor:
            solution, inputs = self.checked(solution, inputs)
            return batched(solution | inputs)

        return evaluate

    def _on_host(self, solution: Given, inputs: Given) -> tuple[Fields, Fields]:
        solution, inputs = self.checked(solution, inputs)
        return batches.on_host(solution), batches.on_host(inputs)

    def _guess(self, inputs: Fields) -> Fields:
        """The previous time step, or else the unknowns' initial values."""
        guess = {
            # Zero is the default, and no state for a temperature in kelvin to start from.
            name: values if values.any() else self.signature.baseline(name, inputs)
            for name, values in self._initial.items()
        }
        guess |= {unknown: inputs[name] for name, unknown in self.signature.feedback.items()}
        fields = batches.aligned(inputs | guess)
        return {name: fields[name] for name in guess}

    def _start(self, inputs: Fields, guess: Fields | None = None) -> Tensor:
        """Newton's first iterates, stacked: the guess with its Dirichlet values."""
        imposed = self.signature.impose(guess or self._guess(inputs), inputs)
        return self.signature.stack(imposed).clone(memory_format=torch.contiguous_format)

    def _first_iterates(self, inputs: Fields) -> Fields:
        return self.signature.unstack(self._start(inputs))

    @exclusive
    def save(
        self,
        path: str | Path,
        preconditioner: Any = "auto",
        loss: str = "auto",
        test_samples: int | None = None,
        *,
        schur_weight: float = SCHUR_WEIGHT,
        around: Operator | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write one HDF5 file that trains without FEniCSx; ``fx.load_problem`` reads it.

        It holds the preconditioner and the solved test set, for which the options are those of
        ``fx.train``. A Jacobian that depends on the state is linearised for good: at the
        predictions of the operator ``around``, or else at states that it takes.
        Under ``mpirun`` any one rank may make the call, or all; each returns with the file whole.
        """
        options = preconditioner, loss, self.test_size(test_samples), schur_weight, around
        save_on_any_rank(
            lambda to, replace: save_problem(self, to, *options, replace), Path(path), overwrite
        )

    @exclusive
    def linearize(self, solution: Given, inputs: Given) -> System:
        """The Jacobian, averaged over a batch."""
        solution, inputs = self._on_host(solution, inputs)
        states = self._start(inputs, solution).numpy()
        total: Any = 0
        for index, state in enumerate(states):
            self._assembler.set_inputs(sample_at(inputs, index))
            total = total + self._assembler.jacobian(state) / len(states)
        system = restricted(total, self.signature)
        if (matrix := self._assembler.preconditioning_matrix(states.mean(axis=0))) is not None:
            system.surrogate = restricted(matrix, self.signature)
        return system

    @property
    @exclusive
    def scales(self) -> dict[str, Scale]:
        """An offset and a scale for each part; the unknowns' come from a few solves."""
        return self._survey[0]

    @property
    @exclusive
    def responses(self) -> Responses:
        return self._responses

    @property
    def solves(self) -> int:
        if "_responses" in vars(self):
            return self._responses.solves
        return batches.batch_size(self._survey[1]) // self.discrete.horizon

    @cached_property
    def _responses(self) -> Responses:
        return find_responses(self, *self._survey[1:])

    @cached_property
    def _survey(self) -> tuple[dict[str, Scale], Fields, Fields]:
        """The scales, and the samples that were solved for them, with their solutions."""
        inputs = self.discrete.survey(Stream.SURVEY.generator())
        loads, parts = self._screen.check(inputs), self.signature.stacked_parts()
        few, solutions = self._rolled_out(inputs, list(range(SCALE_SOLVES)))
        if any(is_flat(part, self.signature.stack(solutions).numpy()) for part in parts):
            # A load that is seldom on may hide behind a steady one, which a solution balances.
            loads = self._screen.loads(inputs, batches.select(solutions, [0]))
        if overlooked := _overlooked(loads):
            more = self._rolled_out(inputs, overlooked)
            few, solutions = map(batches.concatenate, zip((few, solutions), more, strict=True))
        stacked = self.signature.stack(solutions).numpy()

        @cache
        def uncertainty() -> np.ndarray:
            some = enumerate(stacked[:SCALE_SOLVES])
            return np.array([self.newton.uncertainty(sample_at(few, i), x) for i, x in some])

        first = batches.select(inputs, [*range(SCALE_SOLVES), *overlooked])
        for name, unknown in self.signature.feedback.items():
            inputs[name] = torch.cat([first[name], solutions[unknown]])
        scales = input_scales(self.signature, inputs) | unknown_scales(parts, stacked, uncertainty)
        return scales, few, solutions

    def _rolled_out(self, inputs: Fields, samples: list[int]) -> tuple[Fields, Fields]:
        """The inputs and solutions of those samples at all time steps."""
        few = batches.select(inputs, samples)
        states = self.trajectory(few, self.discrete.horizon)
        later = [self.signature.advance(state, few) for state in states[:-1]]
        return batches.concatenate([few, *later]), batches.concatenate(states)


def _overlooked(loads: Tensor) -> list[int]:
    """Samples that load a part which the first few leave all but unloaded."""
    samples: list[int] = []
    for load in loads.T:
        usual = load.square().mean().sqrt()
        if load[:SCALE_SOLVES].max() < UNREPRESENTATIVE * usual:
            samples += torch.nonzero(load >= usual)[:SCALE_SOLVES, 0].tolist()
    return list(dict.fromkeys(samples))[: MOST_SCALE_SOLVES - SCALE_SOLVES]


class LinearProblem(Problem):
    """The family of problems ``a(u, v) = L(v)``, from the forms that DOLFINx's class takes.

    Without ``u``, the unknown is named ``u``, and those of a block system ``u0``, ``u1``, ...
    The other arguments are those of ``Problem``.
    """

    def __init__(
        self,
        a: Any,
        L: Any,
        u: fem.Function | Sequence[fem.Function] | None = None,
        bcs: Sequence[fem.DirichletBC] = (),
        inputs: Mapping[str, Distribution] | None = None,
        **options: Any,
    ) -> None:
        F, unknowns = arguments.linear_residual(a, L, u)
        super().__init__(F, unknowns, bcs, inputs, **options)
