"""Tells whether two runs are the same: one and its checkpoint, or those of two ranks."""

import inspect
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from fxpils.base import BaseProblem
from fxpils.core import batches
from fxpils.core.problem import DiscreteProblem, Stream
from fxpils.core.protocols import Loss, Refreshable
from fxpils.core.samplers import RowSampler
from fxpils.core.spaces import Fields
from fxpils.errors import InputError
from fxpils.inputs.scales import Scale, Scaling
from fxpils.losses.preconditioned import PreconditionedLoss
from fxpils.networks.network import Network
from fxpils.ranks import Ranks
from fxpils.saved import SavedProblem
from fxpils.training.settings import Settings
from fxpils.training.start import device_of

Facts = dict[str, Any]
"""Plain values, by the words that a message calls them."""
Probes = dict[str, np.ndarray]
"""For each key of ``PROBES``, rows of a vector's norm and a random projection of it."""

# What it means if a probe differs, and how far rounding can move it.
PROBES = {
    "problem": ("the mesh, form, boundary values or distributions differ", 1e-7),
    "rows": ("the rows of an Empirical input differ", 1e-7),
    "loss": ("the loss has other values", 1e-4),
}
PER_RANK = {"device", "quiet"}
"""The settings that may differ between ranks."""


@dataclass
class Run:
    """All that decides a run's steps, besides the weights and their scales."""

    problem: BaseProblem
    model: nn.Module
    loss: Loss
    settings: Settings

    def facts(self) -> Facts:
        signature = self.problem.signature
        layouts = signature.inputs | signature.unknowns
        sizes = [parameter.numel() for parameter in self.model.parameters()]
        saved = self.problem if isinstance(self.problem, SavedProblem) else None
        return {
            "the size of each field": {name: layout.size for name, layout in layouts.items()},
            "feedback": signature.feedback,
            "horizon": self.problem.discrete.horizon,
            "the saved preconditioner": saved and (saved.metric.description, saved.frozen_at),
            "the network's size": f"{sum(sizes)} weights in {len(sizes)} tensors",
            **_arguments(self.model, "the network"),
            **_arguments(cast(nn.Module, self.loss), "the loss"),
        }

    @torch.no_grad()
    def probes(self, scales: dict[str, Scale]) -> Probes:
        """Measures of the mesh, some samples and their residuals at states of those scales.

        Unlike a hash, these see into a user's callables and survive another machine's rounding.
        """
        discrete, rng = self.problem.discrete, Stream.FINGERPRINT.generator()
        inputs = discrete.sample(4, rng)
        states = _states(discrete, scales, rng)
        residuals = [r for state in states for r in discrete.residual(state, inputs).values()]
        arrays: dict[str, list[Any]] = {
            "problem": [
                discrete.signature.mesh.points,
                *inputs.values(),
                *residuals,
                *_changes(discrete, states[-1], inputs),
            ],
            "rows": [s.rows for s in discrete.samplers.values() if isinstance(s, RowSampler)],
            "loss": self._own_losses(states[-1], inputs),
        }
        return {
            key: np.reshape([_measures(array, rng) for array in group], (-1, 2))
            for key, group in arrays.items()
        }

    def _own_losses(self, solution: Fields, inputs: Fields) -> list[torch.Tensor]:
        """The values of a user's loss. Those of the built-in ones vary with the machine."""
        built_in = any(type(m).__module__.startswith("fxpils.") for m in self.loss.modules())
        if built_in or isinstance(self.loss, Refreshable) or list(self.loss.parameters()):
            return []
        arguments = (batches.convert(f, device_of(self.loss)) for f in (solution, inputs))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return [self.loss.per_sample(*arguments).cpu()]


def _states(
    problem: DiscreteProblem, scales: dict[str, Scale], rng: np.random.Generator
) -> tuple[Fields, Fields]:
    """Four constant states, and four rough ones."""
    constant, rough = {}, {}
    for name, layout in problem.signature.unknowns.items():
        scaling, noise = Scaling(layout, scales), rng.uniform(-0.1, 0.1, (4, layout.view.size))
        rough[name] = scaling.restore(torch.from_numpy(noise))
        constant[name] = scaling.restore(torch.from_numpy(0 * noise))
    return constant, rough


def _changes(problem: DiscreteProblem, state: Fields, inputs: Fields) -> list[torch.Tensor]:
    """What else decides the next time step: the outputs that are fed back, and the histories."""
    signature, steps = problem.signature, np.linspace(0, problem.horizon - 1, 8).astype(int)
    names = [name for name in signature.stepping.results if name in signature.outputs]
    series = (
        problem.schedule(8, Stream.FINGERPRINT.generator(0, 0)).series if problem.histories else {}
    )
    histories = [torch.cat([own.at(int(step)) for step in steps]) for own in series.values()]
    return [*signature.evaluate(state, inputs, names).values(), *histories]


def _measures(array: Any, rng: np.random.Generator) -> tuple[float, float]:
    vector = np.nan_to_num(np.asarray(array).ravel(), posinf=0, neginf=0)
    return float(np.linalg.norm(vector)), float(vector @ rng.standard_normal(len(vector)))


def _arguments(module: nn.Module, title: str) -> Facts:
    """What a module and those inside it were built with, as far as they keep it."""
    if isinstance(module, Network):
        facts = {"name": getattr(module, "name", None)} | module.settings
    elif isinstance(module, PreconditionedLoss):
        facts = {k: v if _is_plain(v) else "your own" for k, v in vars(module.design).items()}
    else:
        names = inspect.signature(type(module).__init__).parameters
        facts = {name: vars(module).get(name, vars(module).get(f"_{name}", ...)) for name in names}
    found = {f"{title}'s {name}": value for name, value in facts.items() if _is_plain(value)}
    if title == "the loss":
        found["the loss's kind"] = _kind(module)
    for name, child in module.named_children():
        if isinstance(child, Network) or not isinstance(module, Network):
            found |= _arguments(child, f"{title}.{name}")
    return found


def _kind(loss: nn.Module) -> str:
    if isinstance(loss, PreconditionedLoss):
        return "preconditioned"  # Its description holds what it measured on this machine.
    return "your own" if isinstance(loss, Refreshable) else getattr(loss, "description", "your own")


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | np.number | None)


def setting_facts(settings: Settings, ignored: set[str]) -> Facts:
    """The settings, with no name for an object: ``Run.facts`` describes those."""
    return {
        name: value if _is_plain(given) or name == "out" else "your own"
        for name, value in settings.as_data().items()
        if name not in ignored
        for given in [getattr(settings, name)]
    }


def changed_facts(old: Facts, new: Facts) -> list[tuple[str, Any, Any]]:
    """Each fact that both know and disagree on, with its two values."""
    return [
        (name, old[name], value)
        for name, value in new.items()
        if name in old and _listed(old[name]) != _listed(value)
    ]


def _listed(value: Any) -> Any:
    return [_listed(item) for item in value] if isinstance(value, list | tuple) else value


def changed_probes(old: Probes, new: Probes) -> list[str]:
    """What the first probe that differs stands for; the later ones depend on it."""
    for key, (meaning, tolerance) in PROBES.items():
        if key in old and not (
            old[key].shape == new[key].shape
            and (np.abs(old[key] - new[key]) <= tolerance * old[key][:, :1]).all()
        ):
            return [meaning]
    return []


def require_same_facts(facts: Facts, ranks: Ranks) -> None:
    """Refuse on every rank, unless all have the facts of rank 0."""
    first, *others = ranks.collect(facts)
    for rank, other in enumerate(others, 1):
        changes = [
            f"{n} is {a} on one, {b} on the other" for n, a, b in changed_facts(first, other)
        ]
        _refuse_rank(rank, changes)


def require_same_run(run: Run, scales: dict[str, Scale], ranks: Ranks) -> None:
    """Refuse on every rank, unless all have the problem, network and loss of rank 0."""
    if ranks.size == 1:
        return
    # Ranks run the same program, so unlike a checkpoint they can be held to its classes.
    classes = {
        f"the {title}'s layers": [type(m).__name__ for m in module.modules()]
        for title, module in (("network", run.model), ("loss", run.loss))
    }
    require_same_facts(run.facts() | {"the scaled parts": list(scales)}, ranks)
    require_same_facts(classes, ranks)
    first, *others = ranks.collect(run.probes(scales))
    for rank, other in enumerate(others, 1):
        _refuse_rank(rank, changed_probes(first, other))


def _refuse_rank(rank: int, changes: list[str]) -> None:
    if changes:
        raise InputError(
            f"Ranks 0 and {rank} have different runs: {'; '.join(changes)}. All ranks train one "
            "operator together, so give them the same problem, network, loss and settings, and "
            "seed whatever is random in those. For a sweep, start a job for each run."
        )
