"""The motion of a mesh by those inputs that are its parameters, or move its boundaries."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import ufl
from dolfinx.mesh import Mesh

from fxpils.core.cells import Nodes
from fxpils.core.designs import PolynomialTerm
from fxpils.core.folds import Folds
from fxpils.core.problem import Stream
from fxpils.core.residual import Term
from fxpils.core.samplers import Sampler
from fxpils.errors import InputError
from fxpils.inputs.distribution import PairSampler
from fxpils.inputs.shapes import (
    DRAWS_OF_FIELDS,
    Box,
    Flaw,
    bounds,
    corners,
    damage,
    narrowed,
    point_text,
    ranges_text,
)
from fxpils.meshes import parametric
from fxpils.meshes.free_form import boundary_terms
from fxpils.meshes.script import GmshFailure
from fxpils.meshes.shapes import BoundaryMotion, Parameter
from fxpils.meshes.tracing import Tracer

HELD_OUT = 8  # designs inside the box, beside its corners


def design_terms(
    domain: Mesh,
    mesh: Nodes,
    targets: Mapping[str, Any],
    samplers: Mapping[str, Sampler],
    marks: Iterable[np.ndarray],
) -> list[Term]:
    """Terms whose sum displaces the geometry's nodes; none if no input is of those kinds.

    Args:
        domain: The problem's mesh.
        mesh: Its geometry. No node slides on the sides where that is periodic.
        targets: The user's own Functions and Constants that vary.
        samplers: Theirs.
        marks: Values at the nodes, which sliding along the boundary must not change.
    """
    parameters = {name: c for name, c in targets.items() if isinstance(c, Parameter)}
    motions = {name: f for name, f in targets.items() if isinstance(f, BoundaryMotion)}
    for name, target in (parameters | motions).items():
        if target.domain.mesh.ufl_domain() != domain.ufl_domain():
            raise InputError(
                f"'{name}' changes the shape of another mesh than the form's. Take it from the "
                "Domain that the form is written on, and integrate over that mesh in some term."
            )
        if isinstance(samplers[name], PairSampler):
            raise InputError(f"'{name}' moves the mesh, so give it a real distribution.")
    terms: list[Term] = []
    if parameters:
        box = np.hstack([bounds(samplers[name]) for name in parameters])
        terms.append(
            _parameter_term(mesh, parameters, box, np.reshape([*marks], (-1, len(mesh.points))))
        )
    for name, motion in motions.items():
        draws = samplers[name].draw(DRAWS_OF_FIELDS, Stream.SURVEY.generator()).numpy()
        terms += boundary_terms(name, motion, mesh, draws)
    return terms


def check_fixed_parameters(forms: Iterable[ufl.Form], inputs: Iterable[Any]) -> None:
    """Those that are no inputs must agree with the mesh."""
    for c in {c for form in forms for c in form.constants()}.difference(inputs):
        if isinstance(c, Parameter) and c.value != (meshed := c.source.script.values[c.variable]):
            raise InputError(
                f"Parameter '{c.variable}' was set to {float(c.value.real):g}, but the mesh has "
                f"{meshed:g}. Make it an input, or mesh that design with read_mesh(parameters=...)."
            )


def _parameter_term(
    mesh: Nodes, parameters: dict[str, Parameter], box: Box, marks: np.ndarray
) -> PolynomialTerm:
    names, first = list(parameters), next(iter(parameters.values()))
    variables, script = [c.variable for c in parameters.values()], first.source.script
    with script.running() as ask:
        designs = _Designs(
            mesh, names, Tracer(first.domain.mesh, first.source, variables, ask), marks
        )
        if not isinstance(flaw := designs.attempt(box), Flaw):
            return flaw
        meshed = np.array([script.values[variable] for variable in variables])
        sound = narrowed(box, flaw, meshed, designs.find_flaw)
    where = ", ".join(point_text(names, flaw.point))
    advice = "Narrow the ranges"
    if sound is not None:
        advice = f"What would work is {' and '.join(ranges_text(names, sound, box))}"
    raise InputError(
        f"The mesh cannot follow its parameters: at {where}, {flaw.cause}. {advice}. It was made "
        f"for {', '.join(point_text(names, meshed))}; read_mesh(parameters=...) meshes another "
        "design, which may reach further."
    )


class _Designs:
    """The designs of one script, in whatever box of its parameters is tried."""

    def __init__(self, mesh: Nodes, names: list[str], tracer: Tracer, marks: np.ndarray) -> None:
        self._mesh, self._names, self._tracer, self._folds = mesh, names, tracer, Folds(mesh)
        self._tolerances, self._marks = parametric.tolerances(mesh, tracer), marks

    def find_flaw(self, box: Box) -> Flaw | None:
        return result if isinstance(result := self.attempt(box), Flaw) else None

    def attempt(self, box: Box) -> PolynomialTerm | Flaw:
        shares = Stream.SURVEY.generator().random((HELD_OUT, box.shape[1]))
        extremes = corners(box)
        designs = np.vstack([extremes, box[0] + shares * (box[1] - box[0])])
        try:
            interpolant = parametric.Interpolant(self._names, box, self._traced)
            worst, error = interpolant.fit(designs)
        except GmshFailure as failure:
            return Flaw(self._last, str(failure), self._cannot_be_built)
        if error > parametric.ACCEPTED:
            raise InputError(
                f"The geometry does not change smoothly with its parameters: no polynomial follows "
                f"it at {', '.join(point_text(self._names, worst))}. Keep their ranges away from "
                "where curves touch, and from the jumps and kinks of If, Floor, Abs and Max."
            )
        term = interpolant.term(smallest=0.01)
        self._check_used(term, box)
        term, extension = parametric.extended(
            self._mesh, self._tracer, term, extremes[:: 1 + len(extremes) // 33], self._marks
        )

        def fails(design: np.ndarray) -> bool:
            if self._cannot_be_built(design):
                return True
            given = parametric.on_all_nodes(self._tracer, self._tracer(design)[None])
            return bool(self._damage(extension(given.reshape(1, -1))))

        if found := self._damage(parametric.displacements(term, designs)):
            return Flaw(designs[found[0]], found[1], fails)
        return term

    def _traced(self, design: np.ndarray) -> np.ndarray:
        self._last = design
        return (self._tracer(design) / self._tolerances).ravel()

    def _cannot_be_built(self, design: np.ndarray) -> bool:
        try:
            self._tracer(design)
        except GmshFailure:
            return True
        return False

    def _damage(self, displacements: np.ndarray) -> tuple[int, str] | None:
        return damage(self._mesh, self._folds, torch.from_numpy(displacements))

    def _check_used(self, term: PolynomialTerm, box: Box) -> None:
        for name, powers, width in zip(
            self._names, term.powers.values, box[1] - box[0], strict=True
        ):
            if width and not powers.any():
                raise InputError(
                    f"'{name}' moves no part of the geometry. Check that the script uses it for a "
                    "dimension. For a number that only the form uses, make a fem.Constant."
                )
