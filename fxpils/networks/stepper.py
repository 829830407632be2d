"""The default network of a time step whose states lie near a few dozen modes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fxpils.base import BaseProblem
from fxpils.core.duals import duals_of, mean_square
from fxpils.core.maps import Table
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields, Layout, dof_volumes
from fxpils.core.subsets import Subset
from fxpils.errors import InputError
from fxpils.inputs.reduction import Reduction, places, succession
from fxpils.inputs.survey import Survey
from fxpils.networks.network import Fielded, Network, check_sizes, sharing, transferred

FAINT = 0.1  # Of a field's usual size. What is missed of a smaller one counts against this.
# Gates follow a state no further, so that a step grows only linearly. Stored operators rely on it.
FURTHEST = 8.0
# A linearised scheme that misses less than this share over a whole roll-out leaves little to learn.
EXACT, STEPS_IF_EXACT, STEPS = 0.01, 300, 4000


class Basis(nn.Module):
    """A field's ``Span``. Unlike all other weights, it belongs to the mesh."""

    origin: Tensor
    shapes: Tensor
    duals: Tensor

    def __init__(self, size: int, modes: int, is_input: bool) -> None:
        super().__init__()
        self._kept: Table | None = None
        self.origin, self.shapes = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.zeros(modes, size))
        if is_input:
            self.duals = nn.Buffer(torch.zeros(modes, size))

    def at(self, values: np.ndarray) -> Basis:
        return self if len(values) == len(self.origin) else sharing(self, _kept=Table(values))

    def on_kept(self, x: Tensor) -> Tensor:
        return x[..., self._kept.like(x)] if self._kept else x

    def encode(self, values: Tensor) -> Tensor:
        return functional.linear(values - self.on_kept(self.origin), self.on_kept(self.duals))

    def decode(self, coefficients: Tensor) -> Tensor:
        return torch.addmm(self.on_kept(self.origin), coefficients, self.on_kept(self.shapes))


class Dynamics(nn.Module):
    """From the inputs' coefficients to the unknowns': the linearised scheme, plus what it misses.

    That remainder is a sum of products, each of a gate and a linear function of the ``carried``
    coefficients, so it vanishes with them.
    """

    step: Tensor
    shift: Tensor
    centre: Tensor
    whitening: Tensor
    remainder: Tensor

    def __init__(
        self, carried: np.ndarray, is_linear: bool, size: int, width: int, depth: int, rank: int
    ) -> None:
        super().__init__()
        count = len(carried)
        self.step, self.shift = nn.Buffer(torch.zeros(count, size)), nn.Buffer(torch.zeros(size))
        self.centre = nn.Buffer(torch.zeros(count))
        self.whitening = nn.Buffer(torch.zeros(count, count))
        self.remainder = nn.Buffer(torch.zeros(size, size))
        self._carried = Table(1.0 * carried if carried.any() else np.ones(count))
        self._steering = Table(1.0 * ~carried if is_linear else np.ones(count))
        self.lift, self.gate = nn.Linear(count, width), nn.Linear(width, rank)
        self.widen = nn.ModuleList(nn.Linear(width, 2 * width) for _ in range(depth))
        self.narrow = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.value = nn.Linear(count, rank, bias=not carried.any())
        self.head = nn.Linear(rank, size, bias=False)
        nn.init.zeros_(self.head.weight)

    def forward(self, z: Tensor) -> Tensor:
        return self.folded()(z)

    def folded(self) -> Callable[[Tensor], Tensor]:
        """The map, with the fixed matrices multiplied into the layers beside them."""
        lift = self.whitening * self._steering.like(self.step) @ self.lift.weight.T
        value = self.whitening * self._carried.like(self.step) @ self.value.weight.T
        first, head = (
            torch.cat([lift, value, self.step], dim=1),
            self.head.weight.T @ self.remainder,
        )
        level = 0 * value[0] if self.value.bias is None else self.value.bias - self.centre @ value
        biases = [self.lift.bias - self.centre @ lift, level, self.shift]
        sizes, bias = [len(x) for x in biases], torch.cat(biases)
        layers = [self.gate, *self.widen, *self.narrow]
        gate, *rest = (partial(functional.linear, weight=x.weight, bias=x.bias) for x in layers)
        blocks = list(zip(rest[: len(self.widen)], rest[len(self.widen) :], strict=True))

        def apply(z: Tensor) -> Tensor:
            x, values, linear = torch.addmm(bias, z, first).split(sizes, dim=1)
            x = x.clamp(-FURTHEST, FURTHEST)
            for widen, narrow in blocks:
                left, right = widen(x).chunk(2, dim=1)
                x = x + narrow(left * functional.silu(right))
            return torch.addmm(linear, gate(x) * values, head)

        return apply


class Stepper(Network):
    """One time step on the coefficients of modes, where ``rollout`` takes all of its steps.

    Args:
        problem: A problem with ``feedback``.
        width: The width of the layers that set the gates.
        depth: The number of their blocks.
        rank: The number of products that make up what the linearised scheme misses.
        modes: The number of each field's modes, as a file gives it.
        carried: Likewise, the inputs that the products are linear in.
        is_linear: Likewise, whether the gates do not see those.
    """

    name = "stepper"
    rate = 2e-2

    def __init__(
        self,
        problem: Fielded,
        width: int = 64,
        depth: int = 2,
        rank: int = 256,
        modes: Mapping[str, int] | None = None,
        carried: Sequence[str] = (),
        is_linear: bool = False,
    ) -> None:
        check_sizes(width=width, depth=depth, rank=rank)
        if reduction := isinstance(problem, BaseProblem) and problem.survey().responses.reduction:
            modes = {name: len(span.shapes) for name, span in reduction.spans.items()}
            carried, is_linear = reduction.carried, reduction.is_linear
        if modes is None:
            raise InputError(
                "The stepper is for a time step whose states lie near a few dozen modes, which "
                "this problem is not. Use the default network."
            )
        found = {"modes": dict(modes), "carried": list(carried), "is_linear": is_linear}
        super().__init__(problem, width=width, depth=depth, rank=rank, **found)
        inputs, unknowns = self.signature.inputs, self.signature.unknowns
        self.bases = nn.ModuleList(
            Basis(layout.size, modes[name], name in inputs)
            for name, layout in (inputs | unknowns).items()
        )
        self._volumes = {
            name: Table(_shares(layout, self.signature.is_read[name]))
            for name, layout in inputs.items()
        }
        self._counts = [modes[name] for name in unknowns]
        self._places = places({name: modes[name] for name in inputs})
        self._succession = Table(succession(self.signature, dict(modes)))
        is_carried = np.concatenate([np.full(modes[name], name in carried) for name in inputs])
        self.dynamics = Dynamics(is_carried, is_linear, sum(self._counts), width, depth, rank)
        if reduction and isinstance(problem, BaseProblem):
            self._fit(reduction, problem.discrete.horizon)

    def _fit(self, reduction: Reduction, horizon: int) -> None:
        missed = np.linalg.norm(reduction.remainder, 2) * horizon
        self.steps = STEPS_IF_EXACT if missed < EXACT else STEPS
        pairs: list[tuple[nn.Module, Any]] = [(self.dynamics, reduction)]
        for module, source in pairs + [(self.basis(n), s) for n, s in reduction.spans.items()]:
            for name, buffer in module.named_buffers():
                buffer.copy_(torch.from_numpy(getattr(source, name)))

    def follow(self, survey: Survey) -> bool:
        """Its loss is on the problem's own modes, so it needs the very same.

        It takes on that problem's linearised scheme, which holds in that problem's scales.
        """
        reduction, settings = survey.responses.reduction, self.settings
        if reduction is None or reduction.is_linear != settings["is_linear"]:
            return False
        is_same = reduction.carried == settings["carried"] and all(
            span.shapes.shape == (own := self.basis(name).shapes.numpy(force=True)).shape
            and np.abs(span.shapes - own).max(initial=0) <= 1e-3 * np.abs(own).max(initial=0)
            for name, span in reduction.spans.items()
        )
        if is_same:
            self._fit(reduction, survey.discrete.horizon)
        return is_same

    def weights_on(self, old: Signature, new: Signature) -> dict[str, Tensor]:
        """The modes are interpolated."""
        weights, targets = self.state_dict(), new.view.inputs | new.view.unknowns
        for index, (name, layout) in enumerate((old.inputs | old.unknowns).items()):
            basis, target = self.basis(name), targets[name]
            rows = torch.cat([basis.origin[None], basis.shapes]).double().numpy(force=True)
            moved = np.empty((len(rows), target.size))
            for part, view, onto in zip(layout.parts, layout.view.parts, target.parts, strict=True):
                moved[:, onto.dofs] = transferred(old.mesh, part, rows[:, view.dofs], onto)
            duals = duals_of(moved[1:], mean_square(target, new.view.is_read.get(name)))
            arrays = {"origin": moved[0], "shapes": moved[1:], "duals": duals}
            for key, buffer in basis.named_buffers():
                weights[f"bases.{index}.{key}"] = torch.from_numpy(arrays[key]).to(buffer)
        return weights

    def on_subsets(self, signature: Signature, subsets: dict[str, Subset]) -> Network:
        bases = [self.basis(name).at(subsets[name].values) for name in self.settings["modes"]]
        return sharing(self, signature=signature.view, bases=nn.ModuleList(bases))

    def unseen(self, name: str, values: Tensor) -> Tensor:
        """The share of each sample of an input that its modes do not hold."""
        basis = self.basis(name)
        values = values.to(basis.origin)
        volumes = basis.on_kept(self._volumes[name].like(values))
        change, left = (
            values - basis.on_kept(basis.origin),
            values - basis.decode(basis.encode(values)),
        )
        return (left**2 @ volumes / (change**2 @ volumes + FAINT**2)).sqrt()

    def basis(self, name: str) -> Basis:
        return cast(Basis, self.bases[list(self.settings["modes"]).index(name)])

    def encode(self, inputs: Fields) -> Fields:
        return {name: self.basis(name).encode(values) for name, values in inputs.items()}

    def step(self, z: Fields) -> Fields:
        """From each input's coefficients to each unknown's."""
        c = self.dynamics(torch.cat([z[name] for name in self.signature.inputs], dim=1))
        return dict(zip(self.signature.unknowns, c.split(self._counts, dim=1), strict=True))

    def forward(self, inputs: Fields) -> Fields:
        return {n: self.basis(n).decode(c) for n, c in self.step(self.encode(inputs)).items()}

    def run(self, first: Fields, driven: Fields, steps: int) -> Fields:
        """Each field's coefficients in each step, ``(steps, batch, modes)``.

        Args:
            first: Those of the inputs of the first step.
            driven: Those of the inputs that are given for each step, shaped like the result.
            steps: The number of steps.
        """
        z = torch.cat([first[name] for name in self.signature.inputs], dim=1)
        order, given, history = self._succession.values.copy(), list[Tensor](), []
        if driven:
            given = list(torch.cat([*driven.values()], dim=2))
            positions = np.concatenate([self._places[name] for name in driven])
            order[positions] = z.shape[1] + sum(self._counts) + np.arange(len(positions))
        following, step = Table(order).like(z), self.dynamics.folded()
        for index in range(1, steps + 1):
            both = [z, step(z), *(given[index % steps : index % steps + 1])]
            history.append(torch.cat(both, dim=1))
            z = history[-1].index_select(1, following)
        modes, stacked = self.settings["modes"], torch.stack(history)
        pieces = stacked[..., : sum(modes.values())].split([*modes.values()], dim=2)
        return dict(zip(modes, pieces, strict=True))


def _shares(view: Layout, read: np.ndarray) -> np.ndarray:
    volumes = dof_volumes(view.parts) * read
    return volumes / (volumes.sum() or 1)
