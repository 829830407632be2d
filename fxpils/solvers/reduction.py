"""A time step's scheme on its modes: linearised, and with the preconditioner projected."""

from dataclasses import replace

import numpy as np
import torch
from scipy.linalg import block_diag

from fxpils.core import batches
from fxpils.core.spaces import Fields
from fxpils.errors import SolveError
from fxpils.inputs.proportion import Proportion, find_proportion
from fxpils.inputs.reduction import Reduction, Span, roots, succession
from fxpils.inputs.scales import Scaling
from fxpils.inputs.survey import Survey
from fxpils.solvers.factorisation import Factorisation, can_factorise
from fxpils.solvers.snapshots import Snapshots, swept_roll_outs
from fxpils.solvers.spans import Spans

# Shares of a held-out roll-out, with its derivatives: where modes need no more snapshots, and
# where they no longer beat a lattice.
AMPLE, TOO_MUCH = 0.01, 0.05
FAR = 3.0  # How much more a linearised scheme may miss for passing through a steady state.
LINEARISED_AT = 12
FOLLOWED_STEPS = 200  # For how long an error's effect is followed.


def find_reduction(survey: Survey) -> Reduction | None:
    """That of the survey's roll-outs, unless a few dozen modes miss too much of another."""
    signature, responses = survey.signature, survey.responses
    proportion = find_proportion(survey)
    if not can_factorise(signature) or (proportion and not proportion.odd):
        return None
    owners = np.arange(batches.batch_size(responses.states)) % responses.solves
    snapshots = Snapshots(responses.states, responses.inputs, owners).thinned(signature.size)
    usual = snapshots.select(np.linspace(0, len(snapshots.owners) - 1, LINEARISED_AT).astype(int))
    try:
        inverse = Factorisation(survey.solver.linearize(usual.states, usual.inputs))
    except SolveError:
        return None
    scales = proportion.linear_scales(survey.scales) if proportion else survey.scales
    scalings = {n: Scaling(f, scales) for n, f in (signature.inputs | signature.unknowns).items()}
    origins, carried = _origins(survey, proportion)
    spans, swept = Spans(survey, snapshots, scalings, origins), 0
    if spans.missed > AMPLE and (further := swept_roll_outs(survey, inverse)):
        richer = replace(spans, snapshots=snapshots.thinned(signature.size, 0.25).joined(further))
        if richer.missed < spans.missed:  # Or else sweeps leave errors that are rougher still.
            spans, swept = richer, int(further.owners.max()) + 1
    if not (spans.missed < TOO_MUCH and len(spans.stacked[1])):
        return None
    reduced = _Reduced(spans, inverse)
    z, c = reduced.encode(spans.snapshots.inputs), reduced.encode(spans.snapshots.states)
    counts = [len(reduced.spans[name].shapes) for name in signature.inputs]
    is_carried = np.repeat([name in carried for name in signature.inputs], counts)
    step = reduced.linearised(usual)
    anchored, free = c - z @ (step * is_carried[:, None]), c - z @ step
    allowed = FAR**2 * (free.var(axis=0).sum() + 1e-8)
    # Zero is steady for a mixture that stays near 0.6, but says nothing about it.
    if not proportion and np.square(anchored).sum(axis=1).mean() > allowed:
        carried, is_carried = [], np.zeros_like(is_carried)
    step, centre = step * (is_carried[:, None] if carried else 1), z.mean(axis=0)
    shift = (c - z @ step).mean(axis=0) * (not carried)
    missed, norm = c - z @ step - shift, reduced.consequences(step)
    # The loss of the linearised scheme is about one, unless that is exact.
    unit = np.vecdot(missed @ norm, missed).mean() + 1e-10 * norm.diagonal().mean()
    whitening = np.zeros((len(step), len(step)))
    for group in filter(np.any, (is_carried, ~is_carried)):
        whitening[np.ix_(group, group)] = np.linalg.inv(
            _spread((z - centre * ~is_carried)[:, group], floor=1e-6)
        )
    # A roll-out on modes hands on what the form does not read, such as the last pressure.
    inputs = (reduced.spans[name] for name in signature.inputs)
    whitening = block_diag(*(span.shapes @ span.duals.T for span in inputs)) @ whitening
    return Reduction(
        reduced.spans,
        carried,
        proportion is not None,
        step,
        shift,
        centre,
        whitening,
        _spread(missed),
        reduced.projection,
        reduced.tests,
        norm / unit,
        swept,
    )


def _origins(survey: Survey, proportion: Proportion | None) -> tuple[Fields, list[str]]:
    """A steady state for the modes to depart from, and the inputs that are part of it.

    It is zero or a start that all roll-outs share, if need be with the sources switched off.
    """
    signature, first = survey.signature, batches.select(survey.responses.inputs, slice(4))
    states, taken = signature.stepping.states, roots(signature)
    origins = {
        name: x[:1] * (not proportion and name in states and bool((x == x[:1]).all()))
        for name, x in first.items()
    }
    origins |= {name: torch.zeros(1, f.size).double() for name, f in signature.unknowns.items()}
    origins |= {root: origins[name] for name, root in taken.items()}
    origins |= {name: origins[root] for name, root in taken.items()}
    sources = [
        name
        for name, layout in signature.inputs.items()
        if name not in {*survey.solver.reads, *states}
        and not any(survey.scales[part.name].logarithmic for part in layout.parts)
    ]
    solved = survey.responses.states
    loaded = survey.discrete.stacked_residual(signature.stack(solved)[-4:], first).abs().sum(0)

    def is_steady(names: list[str]) -> bool:
        fields = batches.aligned(first | {n: origins[n] for n in [*names, *signature.unknowns]})
        inputs = {name: fields[name] for name in first}
        imposed = signature.stack(signature.impose(fields, inputs))
        left = survey.discrete.stacked_residual(imposed, inputs).abs().sum(dim=0)
        sizes = (x.numpy() @ signature.membership for x in (left, 1e-9 * loaded))
        return torch.equal(imposed, signature.stack(fields)) and bool(np.less_equal(*sizes).all())

    candidates = [proportion.loads] if proportion else [[*states], [*states, *sources]]
    carried = next((names for names in candidates if proportion or is_steady(names)), [])
    return {n: origins[n] for n in [*signature.unknowns, *states, *carried]}, carried


class _Reduced:
    """The residual as a function of the coefficients."""

    def __init__(self, found: Spans, inverse: Factorisation) -> None:
        self._found, self._signature = found, found.survey.signature
        self.spans: dict[str, Span] = found.spans()
        self.projection = found.stacked[1]
        self.tests = np.array([inverse.correction(row, True) for row in self.projection])

    def encode(self, fields: Fields) -> np.ndarray:
        return np.hstack(
            [
                (self._found.scalings[n].standardize(fields[n]).numpy() - span.origin)
                @ span.duals.T
                for n, span in self.spans.items()
                if n in fields
            ]
        )

    def _slopes(self, state: Fields, inputs: Fields) -> np.ndarray:
        """The derivatives of the error in c, at one sample, in z and c side by side."""
        signature, count = self._signature, len(self.projection)
        fields, changes = {}, []
        for name, span in self.spans.items():
            scaling, given = self._found.scalings[name], (inputs | state)[name]
            changes.append(torch.zeros(count, len(span.shapes), dtype=given.dtype).requires_grad_())
            moved = scaling.standardize(given) + changes[-1] @ torch.from_numpy(span.shapes)
            fields[name] = scaling.restore(moved)
        inputs = {name: fields[name] for name in inputs}
        residual = signature.stack(self._found.survey.discrete.residual(fields, inputs))
        kinks = signature.stack(fields) - signature.stack(signature.impose(fields, inputs))
        tests, projection = map(torch.from_numpy, (self.tests, self.projection))
        errors = residual * tests + kinks * projection
        slopes = torch.autograd.grad(errors.sum(), changes, materialize_grads=True)
        return torch.cat(slopes, dim=1).nan_to_num(0, 0, 0).numpy()

    @torch.enable_grad()
    def linearised(self, at: Snapshots) -> np.ndarray:
        """The step from z to c, with the mean Jacobian."""
        pairs = zip(batches.chunks(at.states, 1), batches.chunks(at.inputs, 1), strict=True)
        slopes, count = np.mean([self._slopes(*pair) for pair in pairs], axis=0), len(self.tests)
        return -np.linalg.solve(slopes[:, -count:], slopes[:, :-count]).T

    def consequences(self, step: np.ndarray) -> np.ndarray:
        """The squared norm, over the steps that follow, of what an error in c grows into."""
        signature, (count, size) = self._signature, step.shape
        modes = block_diag(*self._found.stacked[0].values())
        gram = modes @ (modes @ self._found.norm).T
        order = succession(signature, {name: len(s.shapes) for name, s in self.spans.items()})
        z = np.hstack([np.zeros((size, count)), np.eye(size)])[:, order]
        advance = np.hstack([np.eye(count), step])[:, order]
        advance /= max(1, np.abs(np.linalg.eigvals(advance)).max())  # Real growth saturates.
        total = gram.copy()
        for _ in range(min(FOLLOWED_STEPS, self._found.survey.discrete.horizon) - 1):
            z, effect = z @ advance, z @ step
            total += effect @ gram @ effect.T
        return total


def _spread(samples: np.ndarray, floor: float = 0.0) -> np.ndarray:
    """A matrix from numbers of order one to the size of those rows, with the weak axes raised.

    At their true sizes they would be too slow to learn, and at equal sizes noisy. An axis along
    which all rows vanish, as that of a conserved quantity, gets the ``floor`` or nothing.
    """
    squares, axes = np.linalg.eigh(samples.T @ samples / len(samples))
    largest = squares.max() or float(floor > 0)
    shares = squares / (largest or 1) + floor
    return axes * np.sqrt(largest) * np.where(shares > 1e-13, np.abs(shares), 0) ** 0.25 @ axes.T
