"""Whether a problem locks, and the few shapes that its solutions may all consist of."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from fxpils.core import batches
from fxpils.core.spaces import Fields, Part
from fxpils.inputs.proportion import LoadSize, find_proportion
from fxpils.inputs.survey import Modes, Survey
from fxpils.solvers.metric import solution_norm
from fxpils.solvers.preconditioners import multipliers
from fxpils.solvers.spectrum import probes

MOST_MODES = 32
HELD_OUT = 0.2  # The share of the states that measures what the others' modes miss.

Norm = Callable[[np.ndarray], np.ndarray]
"""A symmetric matrix times each row of a part's values."""

SOFT = 30.0  # A wave's energy over the solution's. It is about one for a clamped membrane.


def find_modes(part: Part, values: np.ndarray, *norms: Norm) -> Modes:
    """A proper orthogonal decomposition of ``(samples, dofs)`` values, each at the same size.

    It takes the first of the ``norms`` that is definite on them, of either sign.
    """

    def viewed(x: np.ndarray) -> np.ndarray:
        return part.to_values(x.reshape(len(x), *part.dofs.shape))

    def mean_squares(x: np.ndarray) -> np.ndarray:
        volumes = part.view.mass.diagonal()
        return np.square(viewed(x)).sum(axis=2) @ volumes / volumes.sum()

    sizes = np.sqrt(mean_squares(values))
    if (present := sizes > 1e-10 * sizes.max()).sum() < 3:
        return Modes(np.zeros((0, part.view.dofs.size)), np.zeros(0), 1.0, 0.0, 0.0, 0.0)
    values, logs = values[present] / sizes[present, None], np.log(sizes[present])
    for norm in norms:
        gram = values @ norm(values).T
        gram = np.nan_to_num(gram + gram.T) * np.sign(np.trace(gram)) / 2
        if np.linalg.eigvalsh(gram)[0] > -1e-6 * np.diag(gram).min() < 0:
            break
    known = len(values) - max(1, round(HELD_OUT * len(values)))
    weights, _ = _principal(gram[:known, :known])
    left = np.hstack([-gram[known:, :known] @ weights.T @ weights, np.eye(len(values) - known)])
    missed = np.abs(np.diag(left @ gram @ left.T)) / np.diag(gram)[known:].clip(min=1e-300)
    weights, strengths = _principal(gram)
    # Between equal sizes, which would make the weak modes noisy, and true ones, too slow to learn.
    lengths = np.sqrt(strengths * strengths[:1] / len(values))
    return Modes(
        viewed(lengths[:, None] * weights @ values).reshape(len(weights), -1),
        weights @ gram.mean(axis=1) / lengths,
        float(np.exp(logs.mean())),
        float(np.abs(logs - logs.mean()).max()),
        float(np.sqrt(missed).mean()),
        float(np.sqrt(mean_squares(left @ values)).mean()),
    )


def _principal(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The combinations of the samples that are the orthonormal modes, and their singular values."""
    squares, vectors = np.linalg.eigh(gram)
    kept = np.flatnonzero(squares > 1e-13 * squares[-1])[::-1][:MOST_MODES]
    # An eigenvector's sign is arbitrary, and would differ between machines.
    vectors = vectors[:, kept] * np.sign(np.cos(np.arange(len(gram))) @ vectors[:, kept])
    return (vectors / np.sqrt(squares[kept])).T, np.sqrt(squares[kept])


class Decomposition:
    """Finds each part's modes, orthogonal in its energy if it has one and else in H¹."""

    def __init__(self, survey: Survey, inputs: Fields, states: Fields) -> None:
        self._survey, signature = survey, survey.signature
        self._sobolev = solution_norm(signature, survey.scales, states=states).matrix
        # The calmest sample has the Jacobian that is nearest to that of small deformations.
        departures = (signature.stack(states) - survey.rest()).numpy()
        sizes = (departures * (departures @ self._sobolev)).sum(axis=1)
        calmest = [int(np.where(sizes > 0, sizes, np.inf).argmin())]
        self._departure = departures[calmest]
        self._at = batches.select(states, calmest), batches.select(inputs, calmest)

    def is_soft(self) -> bool:
        """Whether some part has far less energy than a wave of its size across the mesh.

        A network's smallest ripples then outweigh the solution, as a coarse element's locking does.
        """
        survey, signature = self._survey, self._survey.signature
        load = survey.discrete.residual(signature.unstack(survey.rest()), self._at[1])
        for part in signature.stacked_parts():
            dofs = part.dofs.ravel()
            size = np.abs(departure := self._departure[0, dofs]).max()
            if not size or part.name not in signature.seminorms:
                continue
            wave, level = signature.wave(part).ravel(), part.to_dofs(np.ones(1)).ravel()
            fields = np.stack([departure / size, wave, level, probes(1, len(wave))[0]])
            fields[::3] *= part.units.mean()
            own, waved, flat, rough = (fields * self._energy(part, fields)).sum(axis=1)
            norms = fields**2 @ part.mass.diagonal().repeat(part.components)
            # Scaling a large rotation stretches the body, so the load's work is a second measure.
            work = (
                abs(signature.stack(load).numpy()[0, dofs] @ fields[0]) * part.units.mean() / size
                or np.inf
            )
            # In a wave equation the energy is small because its terms cancel.
            is_definite = flat * np.sign(rough) > -1e-6 * abs(waved)
            if is_definite and SOFT * min(abs(own), work) / norms[0] < abs(waved) / norms[1]:
                return True
        return False

    def modes(self, inputs: Fields, states: Fields) -> dict[str, Modes]:
        survey, signature = self._survey, self._survey.signature
        system, values = survey.solver.linearize(*self._at), signature.stack(states)
        without_energy = multipliers(system) if system.row_factors is not None else system.parts
        if proportion := find_proportion(survey):  # The network sees loads of one size.
            sizes = LoadSize(proportion, signature)(inputs)
            values = (values / sizes)[sizes[:, 0] != 0]
        modes, departures = {}, (values - survey.rest()).numpy()
        for part in system.parts:
            norms = [self._plain] if part in without_energy else [self._energy, self._plain]
            own = departures[:, part.dofs.ravel()]
            modes[part.name] = find_modes(part, own, *(partial(norm, part) for norm in norms))
        return modes

    def _plain(self, part: Part, x: np.ndarray) -> np.ndarray:
        return x @ self._sobolev[part.dofs.ravel()][:, part.dofs.ravel()]

    def _energy(self, part: Part, x: np.ndarray) -> np.ndarray:
        """A part's own block of the Jacobian times each row, Dirichlet dofs included."""
        survey, signature, (state, inputs) = self._survey, self._survey.signature, self._at
        nudge, dofs = 1e-6 * survey.scales[part.name].scale.max(), part.dofs.ravel()
        steps = torch.zeros(len(x) + 1, signature.size, dtype=torch.float64)
        steps[1:, dofs] = torch.from_numpy(nudge * x)
        fields = batches.aligned(
            signature.placed(inputs) | signature.unstack(signature.stack(state) + steps)
        )
        values = signature.stack({name: f(fields) for name, f in survey.discrete.forms.items()})
        return (values[1:] - values[:1]).numpy()[:, dofs] / nudge
