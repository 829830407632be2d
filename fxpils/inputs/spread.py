"""Four roll-outs that between them reach the ends of the inputs' ranges."""

import numpy as np
import torch
from torch import Tensor

from fxpils.core.histories import Role
from fxpils.core.problem import DiscreteProblem, Stream
from fxpils.core.samplers import MappedSampler
from fxpils.core.stepping import Schedule
from fxpils.inputs.uniform import uniform_source

ROLES = np.array([Role.PEAK, Role.BUSY, Role.BUSY, Role.BUSY])
# A Latin square: how far along its range each of the numbers in turn lies, in each roll-out.
SHARES = np.array([[3, 0, 1, 2], [0, 1, 3, 2], [2, 0, 3, 1], [1, 3, 2, 0]]) / 3


def spread_roll_outs(problem: DiscreteProblem) -> Schedule:
    """The first holds each history at its peak, and the others change often."""
    rng, signature = Stream.SURVEY.generator(0, 1), problem.signature
    schedule = problem.schedule(len(ROLES), rng, training=True, roles=ROLES)
    pool, first, placed = problem.training_inputs(problem.crowd, rng), schedule.first, 0
    others = []
    for name, sampler in problem.samplers.items():
        if name in schedule.series or name in signature.starts:
            continue
        if numbers := uniform_source(sampler):
            shares = SHARES[(placed + np.arange(len(numbers.low))) % len(SHARES)].T
            values, placed = numbers.at(shares), placed + len(numbers.low)
            first[name] = sampler.map(values) if isinstance(sampler, MappedSampler) else values
        else:
            others.append(name)
    if others:
        rows = _far_apart([pool[name] for name in others], len(ROLES))
        first |= {name: pool[name][rows] for name in others}
    return Schedule(problem.with_copies(first), schedule.series)


def _far_apart(inputs: list[Tensor], count: int) -> list[int]:
    """The row furthest from the mean, and then each time the one furthest from those before."""
    centred = (values - values.mean(dim=0) for values in inputs)
    positions = torch.cat([x / x.norm().clamp(min=1e-300) for x in centred], dim=1)
    distances, rows = torch.cdist(positions, positions), [int(positions.norm(dim=1).argmax())]
    while len(rows) < count:
        rows.append(int(distances[rows].amin(dim=0).argmax()))
    return rows
