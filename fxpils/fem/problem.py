"""A UFL form and what varies in it, as a problem to train on."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import ufl
from dolfinx import fem
from torch import Tensor

from fxpils.discrete import batches
from fxpils.discrete.fields import Fields
from fxpils.discrete.problem import DiscreteProblem, Stream
from fxpils.discrete.scales import Scale, input_scales, unknown_scales
from fxpils.discrete.signature import Signature
from fxpils.errors import InputError, SolveError
from fxpils.fem import arguments
from fxpils.fem.assembler import Assembler, Sample
from fxpils.fem.boundary import Boundary
from fxpils.fem.distributions import Distribution
from fxpils.fem.estimation import ErrorEstimator
from fxpils.fem.features import boundary_features
from fxpils.fem.forms import discretize
from fxpils.fem.frozen import Frozen, other_coefficients
from fxpils.fem.newton import Newton, restricted
from fxpils.fem.nullspace import cell_pieces, find_gauge
from fxpils.fem.screening import screen_samples
from fxpils.fem.spaces import layout_of, mesh_nodes
from fxpils.preconditioners.system import System

SCALE_SOLVES = 4


class Problem:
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
        discrete: The problem as plain data.
        signature: Its fields, their geometry and the constraints.
        held_fixed: A description of each Function and Constant in the form that is no input.
        newton: The reference solver, which counts its ``iterations``.
    """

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
        if horizon < 1:
            raise InputError(f"The horizon is {horizon}; it must be at least one step.")
        arguments.check_memory(unknowns)
        self.unknowns, self._varying = unknowns, unknowns | targets
        layouts = {name: layout_of(name, c) for name, c in self._varying.items()}
        blocks = arguments.residual_blocks(F, unknowns)
        forms = {name: discretize(form, self._varying) for name, form in blocks.items()}
        boundary = Boundary(bcs, unknowns, targets)
        constraints = boundary.constraints()

        support = {}
        for name in targets:
            read = [form.support(name) for form in forms.values()]
            read += [
                c.sources[name].matrix.indices for c in constraints.values() if name in c.sources
            ]
            support[name] = np.unique(np.concatenate(read)).astype(np.int64)
            if not support[name].size:
                raise InputError(
                    f"Nothing uses the input '{name}': its {type(targets[name]).__name__} is in "
                    "neither the form nor a boundary condition. Use it there, or remove the input."
                )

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
        )
        samplers = {name: d.sampler(layouts[name]) for name, d in (inputs or {}).items()}
        self.discrete = DiscreteProblem(self.signature, forms, samplers, horizon if feedback else 1)

        coefficients = other_coefficients(list(blocks.values()), self._varying)
        self.held_fixed = list(coefficients)
        self._frozen = Frozen(coefficients | boundary.fixed_values())
        self._initial = {name: torch.tensor(f.x.array)[None] for name, f in unknowns.items()}
        preconditioning = None if P is None else arguments.block_rows(P)
        self._assembler = Assembler(list(blocks.values()), unknowns, targets, preconditioning)
        self.newton = Newton(self._assembler, self.signature)
        self._find_gauges()

    def _find_gauges(self) -> None:
        inputs = self.discrete.sample(1, Stream.SETUP.generator())
        state = self._start(inputs)[0].numpy()
        # A nonlinear term can vanish at the initial state alone, so look at a second one.
        noise = np.random.default_rng(0).random(len(state)) * max(1, np.abs(state).max())
        self._assembler.set_inputs(_row(inputs, 0))
        states = [state] if self.is_linear else [state, state + noise]
        jacobians = [
            restricted(self._assembler.jacobian(s), self.signature).jacobian for s in states
        ]
        jacobians = [jacobian for jacobian in jacobians if np.isfinite(jacobian.data).all()]
        pieces, start = cell_pieces(self.signature.mesh), 0
        for name, layout in self.signature.unknowns.items():
            constraint = self.signature.constraints[name]
            columns = [jacobian[:, start : start + layout.size] for jacobian in jacobians]
            constraint.gauge = (
                find_gauge(layout, constraint.fixed, pieces, columns) if columns else None
            )
            start += layout.size

    @property
    def jacobian_reads(self) -> set[str]:
        """The names of the inputs and unknowns that the Jacobian depends on."""
        return self._assembler.jacobian_reads

    @property
    def is_linear(self) -> bool:
        """Whether the residual is linear in the unknowns."""
        return self.jacobian_reads.isdisjoint(self.signature.unknowns)

    def check_unchanged(self) -> None:
        """Refuse to go on if a coefficient that was frozen at set-up has another value now."""
        self._frozen.check()

    def sample(self, n: int, seed: int | None = None, dtype: torch.dtype | None = None) -> Fields:
        """``n`` random inputs, in torch's default dtype unless told otherwise."""
        self.check_unchanged()
        if n < 1:
            raise InputError(f"Cannot draw {n} samples; ask for at least one.")
        inputs = self.discrete.sample(n, Stream.USER.generator(seed))
        return {k: v.to(dtype or torch.get_default_dtype()).contiguous() for k, v in inputs.items()}

    def residual(self, solution: Fields, inputs: Fields) -> Fields:
        """The differentiable residual. Dirichlet values are imposed first; their rows are zero."""
        return self.discrete.residual(*self.checked(solution, inputs))

    def checked(self, solution: Fields, inputs: Fields) -> tuple[Fields, Fields]:
        """Both in one dtype and batch size, or an error that names the field at fault."""
        self.check_unchanged()
        solution = batches.checked(solution, self.signature.unknowns, "unknown")
        inputs = batches.checked(inputs, self.signature.inputs, "input")
        fields = batches.aligned(solution | inputs)
        return {name: fields[name] for name in solution}, {name: fields[name] for name in inputs}

    def solve(self, inputs: Fields, guess: Fields | None = None) -> Fields:
        """The finite-element solution of each sample, in float64, from ``guess`` if given."""
        start, inputs = self.checked(self._initial if guess is None else guess, inputs)
        start, inputs = batches.on_host(start), batches.on_host(inputs)
        batches.check_finite(start | inputs)
        states = self._start(inputs, None if guess is None else start).contiguous()
        for index, state in enumerate(states):
            try:
                state[:] = torch.from_numpy(self.newton.solve(_row(inputs, index), state.numpy()))
            except SolveError as error:
                raise SolveError(
                    f"The finite-element solve of sample {index} failed: {error}. If the problem "
                    "is sound, narrow the inputs' distributions or start from a better guess."
                ) from None
        return self.signature.gauge(self.signature.unstack(states))

    def estimate_error(self, solution: Fields, inputs: Fields) -> Fields:
        """For each part, each sample's relative L² distance from the finite-element solution.

        It comes from the residual r, by Krylov steps on Je = r, and needs no reference solve.
        """
        solution, inputs = (batches.on_host(fields) for fields in self.checked(solution, inputs))
        batches.check_finite(solution | inputs)
        return self._estimator(solution, inputs)

    @cached_property
    def _estimator(self) -> ErrorEstimator:
        return ErrorEstimator(self)

    def functional(self, form: ufl.Form) -> Callable[[Fields, Fields], Tensor]:
        """A UFL functional as a differentiable ``f(solution, inputs)`` with one value a sample."""
        if arguments.is_empty(form) or form.arguments():
            raise InputError(
                "A functional is an integral without test or trial functions. Write it with the "
                "unknown Function, such as ufl.inner(u, u) * ufl.dx."
            )
        if not any(
            c is v
            for c in (*form.coefficients(), *form.constants())
            for v in self._varying.values()
        ):
            raise InputError(
                "The functional has none of the problem's unknowns or inputs. Write it with the "
                "same Functions; a LinearProblem's unknowns are in problem.unknowns."
            )
        batched = discretize(form, self._varying)
        frozen = Frozen(other_coefficients([form], self._varying))

        def evaluate(solution: Fields, inputs: Fields) -> Tensor:
            frozen.check()
            solution, inputs = self.checked(solution, inputs)
            return batched(solution | inputs)[:, 0]

        return evaluate

    def _start(self, inputs: Fields, guess: Fields | None = None) -> Tensor:
        """Newton's stacked first iterate: the guess, the previous step or the initial values."""
        previous = {unknown: inputs[name] for name, unknown in self.signature.feedback.items()}
        fields = batches.aligned(inputs | (guess or self._initial | previous))
        return self.signature.stack(self.signature.impose(fields, inputs)).clone()

    def trajectory(self, inputs: Fields, steps: int) -> list[Fields]:
        """The finite-element solution after each of ``steps`` time steps."""
        solutions = []
        for _ in range(steps):
            solutions.append(self.solve(inputs))
            inputs = self.signature.advance(solutions[-1], inputs)
        return solutions

    def test_case(self, index: int, count: int) -> tuple[Fields, list[Fields]]:
        """The first ``count`` inputs of one batch of the test stream, and their trajectories."""
        inputs = self.discrete.test_inputs(index, count)
        return inputs, self.trajectory(inputs, self.discrete.horizon)

    def linearize(self, solution: Fields, inputs: Fields) -> System:
        """The Jacobian, averaged over a batch."""
        solution, inputs = (batches.on_host(fields) for fields in self.checked(solution, inputs))
        states = self._start(inputs, solution).numpy()
        total: Any = 0
        for index, state in enumerate(states):
            self._assembler.set_inputs(_row(inputs, index))
            total = total + self._assembler.jacobian(state) / len(states)
        system = restricted(total, self.signature)
        if (matrix := self._assembler.preconditioning_matrix(states.mean(axis=0))) is not None:
            system.surrogate = restricted(matrix, self.signature)
        return system

    @cached_property
    def scales(self) -> dict[str, Scale]:
        """An offset and a scale for each part; the unknowns' come from a few solves."""
        inputs = self.discrete.survey(Stream.SETUP.generator())
        screen_samples(inputs, self.signature, lambda x: self.linearize(self._initial, x))
        few = batches.select(inputs, slice(SCALE_SOLVES))
        states = self.trajectory(few, self.discrete.horizon)
        solutions = batches.concatenate(states)
        units = self.linearize(batches.select(solutions, [0]), batches.select(few, [0])).stiffness
        stacked = self.signature.stack(solutions).numpy()
        for name, unknown in self.signature.feedback.items():
            inputs[name] = torch.cat([few[name], solutions[unknown]])
        parts = self.signature.stacked_parts()
        return input_scales(self.signature, inputs) | unknown_scales(parts, stacked, units**-0.5)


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


def _row(fields: Fields, index: int) -> Sample:
    return {name: values[index].numpy() for name, values in fields.items()}
