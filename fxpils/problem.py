"""A UFL form and what varies in it, as a problem to train on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import ufl
from dolfinx import fem
from torch import Tensor

from fxpils.base import BaseProblem
from fxpils.core import batches
from fxpils.core.matching import Given
from fxpils.core.per_step import PerStep, by_step
from fxpils.core.problem import DiscreteProblem
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.errors import InputError
from fxpils.forms import arguments
from fxpils.forms.assembly import Assembler, Coefficient
from fxpils.forms.auxiliary import auxiliary_maps
from fxpils.forms.compiler import Scope, discretize
from fxpils.forms.complex import Realification
from fxpils.forms.constraints import Boundary, Condition
from fxpils.forms.designs import check_fixed_parameters
from fxpils.forms.expressions import as_expression, summed
from fxpils.forms.features import boundary_features
from fxpils.forms.feedback import (
    check_sources,
    distributions,
    originals,
    passed_on,
    sources,
    starts,
)
from fxpils.forms.fixed import Frozen, other_coefficients, physics_of
from fxpils.forms.measures import EntityMaps
from fxpils.forms.motion import find_displacement, moved_integrals
from fxpils.forms.outputs import compile_outputs
from fxpils.forms.reactions import Equations
from fxpils.forms.screening import Screen
from fxpils.forms.spaces import mesh_nodes
from fxpils.forms.walls import check_relations, dirichlet_marks
from fxpils.inputs.distribution import Distribution
from fxpils.inputs.given import joint_groups
from fxpils.inputs.scales import Scale
from fxpils.inputs.survey import Survey, take_survey
from fxpils.inputs.transient import History
from fxpils.operator import Operator
from fxpils.saved import save_on_any_rank, save_problem
from fxpils.solvers.estimates import ErrorEstimator
from fxpils.solvers.metric import SCHUR_WEIGHT
from fxpils.solvers.nullspace import Probes, set_gauges
from fxpils.solvers.petsc import exclusive
from fxpils.solvers.reference import ReferenceSolver
from fxpils.solvers.responses import find_responses


class Problem(BaseProblem):
    """The family of problems ``F(u; v) = 0`` that an operator is to solve.

    If any of its data is complex, then so are the solutions, residuals and functionals.

    Args:
        F: The residual form, or a list of them for a block system.
        u: The unknown, or a list of them. Its present values start Newton's method.
        bcs: Dirichlet conditions, whose values may follow inputs, and periodic or slip ones.
            Where unknowns share a space but not their conditions, a list for each unknown.
        inputs: What varies: by name, a distribution for each Function or Constant. A state that
            is fed back may stand bare, and then starts from its present values.
        outputs: Quantities that the operator returns beside the unknowns, by name: a functional
            or a list of them, an expression, one with the space to put it in, ``fx.sensors``
            or ``fx.reaction``.
        displacement: A vector expression of the inputs that moves the mesh.
        feedback: For a time step, what becomes each state of the next step: the name of an
            unknown, an output or another input, or an expression.
        horizon: The number of time steps that training and testing roll out.
        P: A bilinear form to build the preconditioner from, in place of the Jacobian.
        entity_maps: As in DOLFINx, the maps of any submeshes that the form's Functions are on.

    Attributes:
        unknowns: The unknown Functions by name.
        inputs: The Functions and Constants that vary, likewise.
        newton: The reference solver, which counts its ``iterations``.
    """

    @exclusive
    def __init__(
        self,
        F: ufl.Form | Sequence[ufl.Form],
        u: fem.Function | Sequence[fem.Function],
        bcs: Sequence[Condition | Sequence[Condition]] = (),
        inputs: Mapping[str, Distribution | Coefficient] | None = None,
        *,
        outputs: Mapping[str, Any] | None = None,
        displacement: ufl.core.expr.Expr | None = None,
        feedback: Mapping[str, Any] | None = None,
        horizon: int = 10,
        P: Any = None,
        entity_maps: EntityMaps = (),
    ) -> None:
        unknowns = arguments.named_unknowns(u)
        drawn = distributions(inputs, feedback or {})
        targets = arguments.input_targets(drawn, unknowns)
        bcs, candidates = arguments.conditions(bcs, unknowns)
        feedback, outputs = sources(feedback or {}, unknowns, targets, outputs)
        copies = originals(drawn)
        if not hasattr(horizon, "__index__") or horizon < 1:
            raise InputError(f"The horizon is {horizon}; give a whole number, at least one step.")
        arguments.check_dirichlet_types(bcs, unknowns)
        arguments.check_memory(unknowns)
        entity_maps = arguments.as_list(entity_maps or [])
        given = list(arguments.residual_blocks(F, unknowns).values())
        domain = arguments.whole_mesh(given)
        boundary = Boundary(bcs, unknowns, targets, candidates)
        constraints = boundary.constraints()
        data = [summed(expression, domain) for expression in boundary.expressions]

        self._real = real = Realification([*given, *data], unknowns, drawn, feedback, constraints)
        self.unknowns, self.inputs, varying = unknowns, targets, real.twins
        unknowns, targets = ({name: varying[name] for name in x} for x in (unknowns, targets))
        blocks = dict(zip(unknowns, real.forms(given), strict=True))
        constraints = {name: real.constraint(c) for name, c in constraints.items()}
        layouts = {name: real.layout(name, domain) for name in varying}
        geometry = mesh_nodes(domain)
        geometry.periodic = boundary.periodic
        samplers = {
            name: drawn[copies.get(name, name)].sampler_for(layout, layout.periodic(geometry))
            for name, layout in layouts.items()
            if name in drawn
        }

        self._scope = scope = Scope(domain, real, entity_maps)
        if displacement is not None:
            displacement = as_expression(displacement, "The displacement")
            data.append(summed(displacement, domain))
        marks = dirichlet_marks(geometry, layouts, constraints, samplers)
        scope.displacement = find_displacement(
            displacement, given, scope, geometry, samplers, marks
        )
        if scope.displacement:
            check_relations(bcs, scope.displacement, samplers)
        motion = scope.displacement.motion if scope.displacement else None
        constraints = {name: boundary.completed(name, c, scope) for name, c in constraints.items()}
        forms = {
            name: discretize(form, scope.varying, entity_maps) for name, form in blocks.items()
        }
        solved = {name: layouts[name] for name in unknowns}
        equations = Equations(solved, forms, constraints)
        compiled, reported = compile_outputs(outputs, scope, samplers, equations)
        carried = passed_on(feedback, compiled)
        readers = [*forms.values(), *filter(None, [motion])]
        support = {
            name: arguments.input_support(
                name, readers, constraints, layouts[name].size * (name in carried)
            )
            for name in targets
        }
        described = [*blocks.values()]
        described += [part for form in data for part in real.functional(arguments.pinned(form))]
        histories = {n: d.timing(layouts[n]) for n, d in drawn.items() if isinstance(d, History)}
        self.signature = Signature(
            geometry,
            {name: layouts[name].reading(support[name]) for name in targets},
            solved,
            support,
            constraints,
            boundary_features(domain, geometry, solved, constraints),
            feedback,
            physics_of(described, varying, solved, geometry),
            compiled,
            motion,
            starts=starts(samplers, copies),
            changing=list(histories),
        )
        check_sources(self.signature)
        self.discrete = DiscreteProblem(
            self.signature,
            forms,
            samplers,
            horizon if feedback else 1,
            histories,
            joint_groups(drawn),
        )

        check_fixed_parameters([*given, *data, *reported], self.inputs.values())
        coefficients = other_coefficients([*given, *data, *reported], real.originals)
        self.held_fixed = [*coefficients, *boundary.held_fixed()]
        self._frozen = Frozen(
            coefficients | boundary.fixed_values() | {"The mesh": domain.geometry.x}
        )
        initial = {name: torch.tensor(f.x.array)[None] for name, f in unknowns.items()}
        preconditioning = None if P is None else real.blocks(arguments.block_rows(P))
        assembler = Assembler(
            list(blocks.values()),
            unknowns,
            targets,
            preconditioning,
            entity_maps,
            scope.displacement,
        )
        self.solver: ReferenceSolver = ReferenceSolver(
            assembler, self.discrete, initial, partial(auxiliary_maps, unknowns)
        )
        self.newton = self.solver.newton
        # The sign of a complex coefficient's real part says nothing about ellipticity.
        elliptic = {} if real.complex_names else blocks
        self._screen = Screen(self.discrete, elliptic, scope.varying, self.solver, entity_maps)
        set_gauges(Probes(self.discrete, assembler, self.solver.first_iterates))
        if motion:
            self.signature.moved_integrals = moved_integrals(self.signature, scope)

    def check_unchanged(self) -> None:
        """Refuse to go on if a coefficient that was frozen at set-up has another value now."""
        # Another thread's assembly may have the mesh moved.
        (exclusive(self._frozen.check) if self.signature.motion else self._frozen.check)()

    @exclusive
    def survey(self) -> Survey:
        return self._with_responses

    @property
    @exclusive
    def scales(self) -> dict[str, Scale]:
        return self._first_survey.scales

    @cached_property
    def _first_survey(self) -> Survey:
        return take_survey(self.discrete, self.solver, self._screen, self.solver.uncertainty)

    @exclusive
    def former_scales(self) -> dict[str, Scale]:
        if not self.signature.stepping:
            return self.scales
        measures = self.solver, self._screen, self.solver.uncertainty
        return take_survey(self.discrete, *measures, spread=False).scales

    @cached_property
    def _with_responses(self) -> Survey:
        return replace(self._first_survey, responses=find_responses(self._first_survey))

    @exclusive
    def estimate_error(
        self, solution: Given, inputs: Given, norm: str = "L2", per_step: PerStep = None
    ) -> Fields:
        """For each part, each sample's relative L² distance from the finite-element solution.

        It comes from the residual r, by Krylov steps on Je = r, or from a solve if those fail.
        With ``norm="gradient"`` it is that of the gradient, for the parts whose derivatives the
        form uses.

        For a roll-out, ``(batch, steps, dofs)`` with the ``inputs`` and ``per_step`` that gave it,
        it is the distance from the finite-element trajectory after each step, ``(batch, steps)``.
        """
        if norm not in ("L2", "gradient"):
            raise InputError(f"There is no norm {norm!r}. Use 'L2' or 'gradient'.")
        if norm == "gradient" and not self.signature.seminorms:
            raise InputError("The form uses no derivative of an unknown. Use norm='L2'.")
        if steps := by_step(solution, self.signature, per_step):
            schedule = self._schedule(inputs, len(steps), per_step)
            states = [self.on_host(state, schedule.first)[0] for state in steps]
            self._folds.require_none(schedule.first)
            return self._estimator.along(states, schedule, gradient=norm == "gradient")
        solution, inputs = self.on_host(solution, inputs)
        batches.check_finite(solution | inputs)
        self._folds.require_none(inputs)
        return self._estimator(solution, inputs, gradient=norm == "gradient")

    @cached_property
    def _estimator(self) -> ErrorEstimator:
        first = self._first_survey
        return ErrorEstimator(self.survey() if first.reads_state else first)

    def functional(self, form: ufl.Form) -> Callable[[Given, Given], Tensor]:
        """A UFL functional as a differentiable ``f(solution, inputs)`` with one value a sample."""
        parts = self._scope.functional(form)
        frozen = Frozen(other_coefficients([form], self._real.originals))

        def evaluate(solution: Given, inputs: Given) -> Tensor:
            frozen.check()
            solution, inputs = self.checked(solution, inputs)
            fields = solution | self.signature.placed(inputs)
            values = [part(fields)[:, 0] for part in parts]
            return torch.complex(*values) if len(values) == 2 else values[0]

        return evaluate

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
        bcs: Sequence[Condition | Sequence[Condition]] = (),
        inputs: Mapping[str, Distribution | Coefficient] | None = None,
        **options: Any,
    ) -> None:
        F, unknowns = arguments.linear_residual(a, L, u, bcs)
        super().__init__(F, unknowns, bcs, inputs, **options)
