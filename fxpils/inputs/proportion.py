"""Solutions that are proportional to some of the inputs, which are then called loads."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fxpils.core import batches
from fxpils.core.maps import Table
from fxpils.core.problem import DiscreteProblem, Stream
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields, Part
from fxpils.inputs.scales import Scale, Scaling
from fxpils.inputs.survey import Survey

# Powers of two scale without rounding. An offset shows at the smallest, a higher power at the
# largest, and a nonlinearity that fades at both ends in between.
FACTORS = 2.0 ** np.array([-60, 60, -20, 20, -6, 12, -2, 6, 2, 4])
MOST_CANDIDATES = 64
FURTHEST_LEVEL = 5.0  # In spreads from zero.


@dataclass(eq=False)
class Proportion:
    """Multiplying the loads by a positive factor multiplies the solution by it.

    Attributes:
        loads: The names of those inputs.
        odd: Whether that holds for negative factors too. In contact it does not.
        magnitudes: The usual root mean square of each part of a load.
        means: The mean of each such part's components.
    """

    loads: list[str]
    odd: bool
    magnitudes: dict[str, float]
    means: dict[str, np.ndarray]

    def linear_scales(self, scales: dict[str, Scale]) -> dict[str, Scale]:
        """``scales`` with no logarithm of a load, which may have any size and sign."""
        linear = {}
        for name, magnitude in self.magnitudes.items():
            if (old := scales[name]).logarithmic:
                spread = np.full_like(old.scale, magnitude)
                linear[name] = replace(old, offset=0 * spread, scale=spread, logarithmic=False)
        return scales | linear


def find_proportion(survey: Survey) -> Proportion | None:
    """The largest set of inputs that the residual shows the solution to be proportional to."""
    discrete, signature, scales = survey.discrete, survey.signature, survey.scales
    if any(constraint.values.values.any() for constraint in signature.constraints.values()):
        return None
    states = (signature.inputs[name] for name in signature.stepping.states)
    if any(_is_level(scales[part.name]) for layout in states for part in layout.parts):
        return None
    test = _HomogeneityTest(discrete, scales)
    candidates = itertools.islice(_candidates(survey), MOST_CANDIDATES)
    if (loads := next((names for names in candidates if test(names, FACTORS)), None)) is None:
        return None
    parts = [(name, part) for name in loads for part in signature.inputs[name].parts]
    moments = {p.name: (scales[p.name].offset, scales[p.name].scale) for _, p in parts}
    if spanning := [(name, part) for name, part in parts if scales[part.name].logarithmic]:
        many = discrete.many(Stream.SURVEY.generator())
        for name, part in spanning:
            values = part.to_values(many[name].numpy()[:, part.dofs])
            moments[part.name] = values.mean(axis=(0, 1)), values.std(axis=(0, 1))
    magnitudes = {n: float(np.sqrt(np.square(np.hypot(*m)).mean())) for n, m in moments.items()}
    means = {name: mean for name, (mean, _) in moments.items()}
    return Proportion(loads, test(loads, -FACTORS), magnitudes, means)


def _is_level(scale: Scale) -> bool:
    """Divided by the loads' size, a state of 293 K would vary far more than it ever does."""
    return bool((np.abs(scale.offset) > FURTHEST_LEVEL * scale.scale).any())


def _candidates(survey: Survey) -> Iterator[list[str]]:
    """Sets of inputs, the largest first. Each has the Dirichlet data and the previous state."""
    signature = survey.signature
    needed = {
        *(name for name in signature.stepping.states if name not in signature.stepping.clocks),
        *(n for c in signature.constraints.values() for n in c.sources),
    }
    coefficients = {*signature.stepping.clocks, *(survey.solver.reads if survey.is_linear else ())}
    optional = [name for name in signature.inputs if name not in needed | coefficients]
    optional.sort(key=lambda name: -signature.inputs[name].size)
    for count in range(len(optional), -1 if needed else 0, -1):
        for chosen in itertools.combinations(optional, count):
            yield [name for name in signature.inputs if name in needed or name in chosen]


class _HomogeneityTest:
    """Whether r(a u, a loads, other inputs) = a r(u, loads, other inputs), at random states."""

    def __init__(self, problem: DiscreteProblem, scales: dict[str, Scale]) -> None:
        rng, count = Stream.CALIBRATION.generator(), len(FACTORS)
        self._problem, self._fields = problem, problem.sample(count, rng)
        signature = problem.signature
        # A state may start from rest, where every power of it looks alike.
        states = {name: signature.inputs[name] for name in signature.stepping.states}
        for name, layout in (signature.unknowns | states).items():
            noise = torch.from_numpy(rng.standard_normal((count, layout.view.size)))
            self._fields[name] = Scaling(layout, scales).restore(noise)
        self._plain = self._residual(self._fields)

    def __call__(self, loads: list[str], factors: np.ndarray) -> bool:
        names, column = [*loads, *self._problem.signature.unknowns], torch.tensor(factors)[:, None]
        for rows in slice(2), slice(2, None):  # The extremes rule out most candidates.
            fields = batches.select(self._fields, rows)
            scaled = self._residual(fields | {name: column[rows] * fields[name] for name in names})
            if not torch.allclose(scaled / column[rows], self._plain[rows], rtol=1e-9, atol=0):
                return False
        return True

    @torch.no_grad()
    def _residual(self, fields: Fields) -> Tensor:
        signature = self._problem.signature
        inputs = {name: fields[name] for name in signature.inputs}
        return signature.stack(self._problem.residual(fields, inputs))


class LoadSize:
    """The factor by which a sample's loads exceed the usual ones. It hardly depends on the mesh.

    It is their root mean square by volume, each part against its own magnitude. If the solution
    is odd in them, it has the sign of their product with a fixed, smooth load.
    """

    def __init__(self, proportion: Proportion, signature: Signature) -> None:
        self.loads, self._odd = proportion.loads, proportion.odd
        self._tables: dict[str, tuple[Table, ...]] = {}
        self._layouts, signature = signature.inputs, signature.view
        columns = {name: np.zeros((3, signature.inputs[name].size)) for name in self.loads}
        for name, (roots, shapes, units) in columns.items():
            for part in signature.inputs[name].parts:
                volumes = part.mass.diagonal()[:, None] * signature.is_read[name][part.dofs]
                roots[part.dofs] = np.sqrt(volumes / (volumes.sum() or 1))
                units[part.dofs] = magnitude = proportion.magnitudes[part.name]
                index = list(proportion.magnitudes).index(part.name)
                mean = proportion.means[part.name] / magnitude
                shapes[part.dofs] = mean + 0.2 * _generic_field(signature, part, index)
        norm = np.linalg.norm(np.concatenate([r * shapes for r, shapes, _ in columns.values()]))
        parts = np.sqrt(len(proportion.magnitudes))
        for name, (roots, shapes, units) in columns.items():
            arrays = (roots / units / parts, roots * shapes, shapes * units * parts / (norm or 1))
            self._tables[name] = tuple(map(Table, arrays))

    def __call__(self, inputs: Fields) -> Tensor:
        """``(batch, 1)``, in the dtype of the inputs."""
        squares, products = [], []
        for name, (weights, direction, _) in self._tables.items():
            # A square leaves the range of float32 soon.
            weighted = self._layouts[name].to_values(inputs[name]).to(torch.float64, copy=True)
            weighted *= weights.like(weighted)
            squares.append(torch.linalg.vector_norm(weighted, dim=1).square())
            products.append(weighted.detach() @ direction.like(weighted))
        size = sum(squares[1:], squares[0]).sqrt()
        if self._odd:
            size = size.copysign(sum(products[1:], products[0]))
        return size.to(inputs[name].dtype)[:, None]

    def usual(self, inputs: Fields) -> Fields:
        """The fixed, smooth load, whose size is one, in the dtype of ``inputs``."""
        return {
            name: self._layouts[name].to_dofs(load.like(inputs[name])[None])
            for name, (*_, load) in self._tables.items()
        }


def _generic_field(signature: Signature, part: Part, index: int) -> np.ndarray:
    """Smooth values without a symmetry, so that no load that is likely to be tried is normal to it.

    Stored operators depend on these numbers.
    """
    position, points = np.zeros((1, 1)), signature.mesh.points
    if part.nodes:
        widths = np.ptp(points, axis=0)
        slopes = np.sqrt([2, 3, 5])[: len(widths)] / np.where(widths > 0, widths, 1)
        position = (part.nodes.points - points.min(axis=0)) @ slopes[:, None]
    return 1 + 0.7 * np.cos(
        position + np.sqrt(7) * index + np.sqrt(11) * np.arange(part.components)
    )
