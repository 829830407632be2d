"""The problems, and their reference solutions."""

import copy
import dataclasses
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fxpils.core import batches
from fxpils.core.samplers import RowSampler, RowSelection
from fxpils.core.spaces import Fields
from fxpils.problems.paper import BENCHMARKS
from studies.cache import Cache

SEEDS = {"validation": 1, "training": 2}


class Spec(NamedTuple):
    """A benchmark, its nodes along a side (for Stokes, its element size) and its sine modes."""

    name: str
    size: float
    modes: int

    @property
    def label(self) -> str:
        mesh = f"element size {self.size}" if self.name == "stokes" else f"{self.size}² nodes"
        return f"{self.name.title()}, {mesh}, K = {self.modes}"


@cache
def problem_of(spec: Spec) -> Any:
    size = {"size" if spec.name == "stokes" else "nodes": spec.size}
    return BENCHMARKS[spec.name].make_problem(modes=spec.modes, **size)


@cache
def references(store: Cache, spec: Spec, purpose: str, count: int) -> tuple[Fields, list[Fields]]:
    """Samples for "training", "validation" or the "test", and their solutions at each step."""

    def write(path: Path) -> None:
        problem = problem_of(spec)
        if purpose == "test":
            inputs = batches.concatenate(problem.test_batches(count))
        else:
            inputs = problem.sample(count, seed=SEEDS[purpose], dtype=torch.float64)
        with path.open("wb") as file:
            torch.save((inputs, problem.trajectory(inputs, problem.discrete.horizon)), file)

    path = store.ensure(store.path((spec, purpose, count), ".pt"), write)
    return torch.load(path, weights_only=True)


@cache
def on_training_set(store: Cache, spec: Spec, count: int, labelled: bool) -> Any:
    """The problem, drawing from a fixed set that all methods share.

    A labelled set has every step of its trajectories, and ``solve`` looks its solutions up, so
    that the time of a supervised step includes no solve.
    """
    original = problem_of(spec)
    inputs, states = references(store, spec, "training", count)
    _ = original.scales  # The copy keeps them once they are found, so all methods share them.
    problem, horizon = copy.copy(original), original.discrete.horizon
    if labelled:
        later = [original.signature.stepping.advance(state, inputs) for state in states[:-1]]
        inputs, horizon = batches.concatenate([inputs, *later]), 1
        solutions, rows = batches.concatenate(states), {k: i for i, k in enumerate(_keys(inputs))}
        problem.solve = lambda given: batches.select(solutions, [rows[k] for k in _keys(given)])
    ((name, values),) = inputs.items()  # Each benchmark has one input.
    # A selection is trained on in full: the studies have test samples of their own.
    samplers = {name: RowSelection(RowSampler(values.numpy()), np.arange(len(values)))}
    problem.discrete = dataclasses.replace(original.discrete, samplers=samplers, horizon=horizon)
    return problem


def _keys(inputs: Fields) -> list[bytes]:
    # Adding one hides denormal numbers, which training flushes to zero.
    return [row.tobytes() for row in (torch.cat(list(inputs.values()), dim=1).float() + 1).numpy()]
