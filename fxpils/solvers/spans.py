"""The modes of each field of a time step, if a few dozen are enough."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
import torch

from fxpils.core.duals import duals_of, mean_square
from fxpils.core.problem import Stream
from fxpils.core.spaces import Fields, Part
from fxpils.inputs.reduction import Span, roots
from fxpils.inputs.scales import Scaling, squared_units
from fxpils.inputs.survey import Survey
from fxpils.solvers.metric import solution_norm
from fxpils.solvers.pod import Pod, orthonormal
from fxpils.solvers.snapshots import Snapshots

HELD_OUT = 0.25  # Of the roll-outs, or of a random field's samples.
QUIET = 0.1  # Of the median roll-out's size. Any modes would seem to hold a smaller one.


@dataclass(eq=False)
class Spans:
    """Finds them from some snapshots.

    Attributes:
        scalings: Each field's, as the network will see it.
        origins: The fields that the modes depart from, ``(1, dofs)``.
    """

    survey: Survey
    snapshots: Snapshots
    scalings: dict[str, Scaling]
    origins: Fields

    @cached_property
    def norm(self) -> sp.csr_array:
        """An H¹ norm on the stacked unknowns."""
        survey = self.survey
        return solution_norm(survey.signature, survey.scales, states=self.snapshots.states).matrix

    @cached_property
    def _draws(self) -> Fields:
        discrete = self.survey.discrete
        return discrete.training_inputs(discrete.crowd, Stream.RESPONSES.generator(0, 1))

    @cached_property
    def _last(self) -> np.ndarray:
        """Which snapshots to hold out: those of the last roll-outs that are not quiet."""
        owners, states = self.snapshots.owners, self.snapshots.states
        squares = sum(
            self.scalings[name].shrink(x - self.origins[name]).square().mean(dim=1).numpy()
            for name, x in states.items()
        )
        sizes = np.sqrt(np.bincount(owners, squares) / np.bincount(owners).clip(min=1))
        moving = np.flatnonzero(sizes >= QUIET * np.median(sizes))
        return np.isin(owners, moving[-max(1, int(HELD_OUT * len(sizes))) :])

    @cached_property
    def _parts(self) -> list[tuple[Part, Pod, np.ndarray]]:
        """Each stacked part with its decomposition, and which of its rows to hold out."""
        signature, found = self.survey.signature, list[tuple[Part, Pod, np.ndarray]]()
        fixed = np.concatenate([c.prescribed for c in signature.constraints.values()])
        for name, layout in signature.unknowns.items():
            first = [self._draws[n] for n, root in roots(signature).items() if root == name]
            first = [x[:1] if (x == x[:1]).all() else x[: len(self._last) // 4] for x in first]
            values = (torch.cat([self.snapshots.states[name], *first]) - self.origins[name]).numpy()
            held_out = np.pad(self._last, (0, len(values) - len(self._last)))
            for own in layout.parts:
                part = signature.stacked_parts()[len(found)]
                dofs = part.dofs.ravel()
                pod = Pod(values[:, own.dofs.ravel()], self.norm[dofs][:, dofs], fixed[dofs])
                found.append((part, pod, held_out))
        return found

    @cached_property
    def _fields(self) -> dict[str, tuple[Pod, np.ndarray]]:
        """The same for each input field that is no earlier value of an unknown."""
        signature, found = self.survey.signature, {}
        for name, layout in signature.view.inputs.items():
            if name in roots(signature) or not layout.parts[0].nodes:
                continue
            values, held_out = self.snapshots.inputs[name], self._last
            if name not in signature.stepping.states:
                values = self._draws[name]
                if (
                    timing := self.survey.discrete.histories.get(name)
                ) and timing.start is not None:
                    values = torch.cat([torch.from_numpy(timing.start)[None], values])
                held_out = np.arange(len(values)) > (1 - HELD_OUT) * len(values)
            values = self.scalings[name].standardize(values).numpy() - self._origin(name)
            norm, free = self._input_norm(name), np.zeros(layout.size, bool)
            found[name] = Pod(values, norm, free), held_out
        return found

    def _origin(self, name: str) -> np.ndarray:
        """That of an input that has none is its mean."""
        scaling = self.scalings[name]
        if name not in self.origins:
            return np.zeros(scaling.size)
        return scaling.standardize(self.origins[name])[0].numpy()

    def _input_norm(self, name: str) -> sp.csr_array:
        view = self.survey.signature.view
        return mean_square(view.inputs[name], view.is_read[name])

    @cached_property
    def missed(self) -> float:
        """The largest share of a part or an input field that modes miss in held-out samples."""
        pairs = [*((pod, held_out) for _, pod, held_out in self._parts), *self._fields.values()]
        return max(pod.missed(held_out) for pod, held_out in pairs)

    @cached_property
    def stacked(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The modes of each unknown, as dofs, and the map from the stacked dofs onto them."""
        signature, parts = self.survey.signature, iter(self._parts)
        modes, projection, units = {}, [], squared_units(signature, self.survey.scales)
        for name, layout in signature.unknowns.items():
            own_modes = []
            for own, (part, pod, _) in zip(layout.parts, parts, strict=False):
                shapes = np.vstack([*self._constants(name, own), pod.modes()])
                if len(shapes):
                    size = units[part.name]
                    shapes = orthonormal(
                        orthonormal(shapes, pod.norm), part.blocked(part.mass) / size
                    )
                own_modes.append(_spread(shapes, own, layout.size))
                projection.append(_spread(duals_of(shapes, pod.inner), part, signature.size))
            modes[name] = np.vstack(own_modes)
        return modes, np.vstack(projection)

    def _constants(self, name: str, part: Part) -> Iterator[np.ndarray]:
        """With these among the modes, a projection keeps each mean, which a form may conserve."""
        constraint = self.survey.signature.constraints[name]
        for dofs in part.dofs.T if part.nodes and not constraint.gauge else ():
            level = np.zeros(len(constraint.free))
            level[dofs] = 1
            if np.allclose(constraint.basis @ level, level):
                yield level[part.dofs.ravel()]

    def spans(self) -> dict[str, Span]:
        signature, found = self.survey.signature, {}
        sources = roots(signature) | {name: name for name in signature.unknowns}
        for name, layout in (signature.view.inputs | signature.view.unknowns).items():
            origin = self._origin(name)
            norm = self._input_norm(name) if name in signature.inputs else mean_square(layout)
            if name in sources:
                moved = self.origins[name] + torch.from_numpy(self.stacked[0][sources[name]])
                shapes = self.scalings[name].standardize(moved).numpy() - origin
            elif name in self._fields:
                shapes = self._fields[name][0].modes()
            else:
                shapes = np.eye(layout.size)
            found[name] = Span(origin, shapes, duals_of(shapes, norm))
        return found


def _spread(rows: np.ndarray, part: Part, size: int) -> np.ndarray:
    whole = np.zeros((len(rows), size))
    whole[:, part.dofs.ravel()] = rows
    return whole
