"""The measurements on its problem that the default network is built from."""

import math
from typing import Any

import numpy as np
import torch

from fxpils.core.lattice import covering, doubled, extents, moments
from fxpils.core.problem import Stream
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.inputs.scales import Scaling
from fxpils.inputs.survey import Survey
from fxpils.networks.coding import input_channels

LATTICE_POINTS = {1: 64, 2: 576, 3: 640}
SIDES = np.array(sorted(m << k for m in (3, 4, 5) for k in range(10))[1:])
USUAL = {"width": 32, "depth": 2, "modes": 0}
# Where the usual lattice misses this share of an input, the network is finer and narrower.
ROUGH, FINER, NARROWER, STEPS_IF_FINER = 0.12, 4, 24, 4000
COMPLETE = 5e-3  # Modes that miss less of a solution need no lattice beside them.
NEAR_ZERO = 0.25  # Of the width of a number's range.


def proportional_shape(signature: Signature, factor: int = 1) -> tuple[int, ...]:
    """``LATTICE_POINTS``, or fewer on a coarse mesh, as evenly spaced as a thin axis allows."""
    sides = extents(signature.mesh)
    nodes = max(len(part.dofs) for part in signature.stacked_parts())
    sizes, remaining = (
        np.zeros(len(sides), int),
        min(factor * LATTICE_POINTS[len(sides)], nodes / 2),
    )
    for done, axis in enumerate(order := np.argsort(sides)):
        spacing = (sides[order[done:]].prod() / remaining) ** (1 / (len(sides) - done))
        sizes[axis] = SIDES[np.abs(np.log(SIDES * spacing / sides[axis])).argmin()]
        remaining /= sizes[axis]
    return tuple(map(int, sizes))


def measured_sizes(survey: Survey, has_lattice: bool) -> tuple[dict[str, Any], int | None]:
    """The keywords that suit a problem, and the number of steps unless it is the usual one."""
    signature, modes = survey.signature.view, list(survey.responses.modes.values())
    usual, finer = proportional_shape(signature), proportional_shape(signature, FINER)
    sizes = USUAL | {"shape": usual, "modes": max((len(m.shapes) for m in modes), default=0)}
    # A lattice learns a field's effect in fewer steps, but a nonlinear problem needs many anyway.
    has_lattice |= survey.is_linear and not survey.responses.has_few_numbers
    if modes and not has_lattice and all(max(m.missed, m.remainder) < COMPLETE for m in modes):
        return sizes | {"depth": 0}, None
    if not modes and math.prod(finer) > 2 * math.prod(usual) and _missed(survey, usual) > ROUGH:
        steps = None if signature.stepping else STEPS_IF_FINER
        return sizes | {"shape": finer, "width": NARROWER}, steps
    return sizes, None


def standardized_survey(survey: Survey, count: int | None = None) -> torch.Tensor:
    """Samples as a network sees them, with all inputs side by side."""
    rng, discrete = Stream.SURVEY.generator(), survey.discrete
    inputs: Fields = discrete.sample(count, rng) if count else discrete.many(rng)
    layouts = survey.signature.inputs.items()
    return torch.cat([Scaling(f, survey.scales).standardize(inputs[n]) for n, f in layouts], dim=1)


def sole_loads(survey: Survey) -> list[str]:
    """The numbers without which the residual vanishes at rest."""
    signature, inputs = survey.signature, survey.responses.inputs
    rest = survey.at_rest(inputs)

    def imbalance(inputs: Fields) -> np.ndarray:
        residual = signature.stack(survey.discrete.residual(rest, inputs))
        return residual.abs().sum(dim=0).nan_to_num(1e300, 1e300).numpy() @ signature.membership

    if not (loaded := imbalance(inputs)).any():
        return []
    numbers = [name for name, layout in signature.inputs.items() if layout.view.size == 1]
    return [n for n in numbers if (imbalance(inputs | {n: 0 * inputs[n]}) <= 1e-9 * loaded).all()]


def fades_with(survey: Survey, name: str) -> bool:
    """Whether a number comes near zero, and the solution near rest. A buckled one does not."""
    scale, responses = survey.scales[name], survey.responses
    sizes = (survey.signature.stack(responses.states) - survey.rest()).abs().sum(dim=1)
    near = not scale.logarithmic and np.abs(scale.rest) < NEAR_ZERO * (scale.high - scale.low)
    return bool(near and sizes[responses.inputs[name].abs().argmin()] < NEAR_ZERO * sizes.mean())


def _missed(survey: Survey, shape: tuple[int, ...]) -> float:
    """The largest share of an input field that its averages on a lattice of that shape lose."""
    signature, samples = survey.signature.view, standardized_survey(survey, 4).numpy().T
    lattice, shares = doubled(covering(signature.mesh, shape)), [0.0]
    for part, components in input_channels(signature):
        if part.nodes and components:
            averages, spline = (
                moments(signature.mesh, part.nodes, lattice),
                lattice.spline(part.nodes.points),
            )
            values = np.hstack([component @ samples for component in components])
            left, weights = values, part.mass.diagonal()
            for _ in range(3):  # Repeats undo the splines' blur, which loses nothing.
                left = left - spline @ (averages @ left) / (spline @ averages.sum(axis=1))[:, None]
            shares.append(np.sqrt((weights @ left**2).sum() / ((weights @ values**2).sum() or 1)))
    return max(shares)
