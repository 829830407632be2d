"""A network between its scales and constraints, on the whole mesh or an excerpt of it."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fxpils.core import batches
from fxpils.core.excerpts import excerpt
from fxpils.core.maps import Table, is_transformed
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields
from fxpils.inputs.folding import FoldCheck
from fxpils.inputs.limits import Limits
from fxpils.inputs.proportion import LoadSize, Proportion
from fxpils.inputs.ranges import RangeCheck
from fxpils.inputs.scales import Scale, Scaling
from fxpils.networks.network import Network
from fxpils.networks.precision import widened, without_tf32
from fxpils.networks.stepper import Stepper

DOFS_AT_ONCE = 1_000_000
MOST_UNSEEN = 0.1
SAMPLES_AT_ONCE = 32  # On a CPU, more would only overflow the caches.


@dataclass(eq=False)
class Predictor:
    """From inputs to results, with complex numbers as pairs. It holds no copy of a weight.

    Attributes:
        scales: With no logarithm of a load.
        folds: For whole inputs, also in an excerpt.
        kept: For each input that ``signature`` has only some dofs of, their whole numbers.
    """

    model: nn.Module
    signature: Signature
    scales: dict[str, Scale]
    proportion: Proportion | None
    limits: dict[str, Limits]
    folds: FoldCheck
    kept: dict[str, Table] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.size = LoadSize(self.proportion, self.signature) if self.proportion else None
        layouts = self.signature.inputs | self.signature.unknowns
        self.scalings = {name: Scaling(layout, self.scales) for name, layout in layouts.items()}

    @cached_property
    def range(self) -> RangeCheck:
        return RangeCheck(self.signature, self.scales, self.limits, self.size)

    def narrowed(self, names: Collection[str], unseen: Collection[str] = ()) -> Predictor:
        """The cheapest one that gives those results exactly, which may be itself."""
        if not isinstance(self.model, Network):
            return self
        if not (small := excerpt(self.signature, names, unseen)):
            return self
        if (model := self.model.on_subsets(*small)) is None:
            return self
        inputs, limits = {n: small.subsets[n] for n in self.signature.inputs}, dict(self.limits)
        for part, nodes in (pair for own in inputs.values() for pair in own.nodes.items()):
            if (groups := limits[part].groups) is not None:
                limits[part] = replace(limits[part], groups=groups[nodes])
        kept = {
            n: Table(np.flatnonzero(own.dofs)) for n, own in inputs.items() if not own.dofs.all()
        }
        return replace(self, model=model, signature=small.signature, limits=limits, kept=kept)

    def picked(self, inputs: Fields) -> Fields:
        """Whole inputs as its other methods take them."""
        return inputs | {
            n: inputs[n][:, dofs.like(inputs[n])] for n, dofs in self.kept.items() if n in inputs
        }

    def __call__(
        self, inputs: Fields, names: Collection[str], precise: bool, sizes: Tensor | None = None
    ) -> Fields:
        """Those results of one batch, and for each other unknown a column to tell it is finite."""
        signature = self.signature
        solution = self.unconstrained(inputs, precise, sizes)
        if outputs := [name for name in names if name not in solution]:
            inputs = signature.placed(inputs)
        solution = signature.gauge(signature.impose(solution, inputs), inputs)
        return {
            name: u if name in names else (0 * u.detach()).sum(dim=1, keepdim=True)
            for name, u in solution.items()
        } | signature.evaluate(solution, inputs, outputs)

    def in_chunks(
        self,
        inputs: Fields,
        names: Collection[str],
        precise: bool,
        sizes: Tensor | None,
        training: bool,
    ) -> Fields:
        """The same for a batch of any size, in bounded memory."""
        count, like = batches.batch_size(inputs), next(iter(inputs.values()))
        size = max(1, DOFS_AT_ONCE // max(self.signature.size, self.signature.input_size, 4096))
        size = 1 << (size.bit_length() - 1)  # A power of two fills vector registers.
        size = min(size, SAMPLES_AT_ONCE) if like.is_cpu else size
        predict = partial(self, names=names, precise=precise)
        if any(map(is_transformed, inputs.values())):
            with torch.enable_grad():  # Without it, networks overwrite their intermediate values.
                return batches.concatenate(map(predict, batches.chunks(inputs, size)))
        wanted = training or any(values.requires_grad for values in inputs.values())
        with torch.set_grad_enabled(wanted and torch.is_grad_enabled()):
            if count > size and torch.is_grad_enabled():
                # The gradient of each slice would be as large as the batch; that of a split is one.
                chunks = zip(*(values.split(size) for values in inputs.values()), strict=True)
                return batches.concatenate(
                    checkpoint(predict, dict(zip(inputs, c, strict=True)), use_reentrant=False)
                    for c in chunks
                )
            if 0 < count <= size:
                return {name: u.contiguous() for name, u in predict(inputs, sizes=sizes).items()}
            results = {
                name: like.new_empty(count, layout.size if name in names else 1)
                for name, layout in self.signature.results.items()
                if name in names or name in self.signature.unknowns
            }
            for start in range(0, count, size):
                rows = slice(start, start + size)
                known = None if sizes is None else sizes[rows]
                for name, values in predict(batches.select(inputs, rows), sizes=known).items():
                    results[name][rows] = values
            return results

    def unconstrained(
        self, inputs: Fields, precise: bool = False, sizes: Tensor | None = None
    ) -> Fields:
        """The network's output in physical units, in the dtype and on the device of the inputs.

        The network computes in the dtype of its weights, or if ``precise`` in that of the inputs
        where that is wider. It sees loads of the usual size, and the result is scaled back by
        their ``sizes``, which a caller that has them need not have computed again.
        """
        if self.size is None:
            return self._through_network(inputs, precise)
        loads, size = self.size.loads, self.size(inputs) if sizes is None else sizes
        vanish = size == 0
        if followed := any(inputs[n].requires_grad or is_transformed(inputs[n]) for n in loads):
            # The size has no derivative at zero, but a linear map has the same one everywhere.
            # So it is taken at a usual load, whose solution is subtracted again.
            usual = self.size.usual(inputs)
            inputs = {
                name: torch.where(vanish, x + usual[name] if name in usual else x.detach(), x)
                for name, x in inputs.items()
            }
            divisor = size = self.size(inputs)
        else:
            divisor = size.masked_fill(vanish, 1)
        solution = self._through_network(inputs | {n: inputs[n] / divisor for n in loads}, precise)
        solution = {name: size * values for name, values in solution.items()}
        if followed:
            return {name: u - vanish * u.detach() for name, u in solution.items()}
        return solution

    def _through_network(self, inputs: Fields, precise: bool) -> Fields:
        like = next(iter(inputs.values()))
        weight = next((p for p in self.model.parameters() if p.is_floating_point()), like)
        standardized = {n: self.scalings[n].standardize(x) for n, x in inputs.items()}
        outputs = None
        with without_tf32(weight.device):
            if precise and like.itemsize > weight.itemsize:
                # A network of the user's may insist on float32 somewhere inside.
                with suppress(*() if isinstance(self.model, Network) else (RuntimeError,)):
                    outputs = widened(self.model)(batches.convert(standardized, weight.device))
            if outputs is None:
                outputs = self.model(batches.convert(standardized, weight))
        outputs = batches.checked(outputs, self.signature.view.unknowns, "model output")
        return {name: self.scalings[name].restore(y.to(like)) for name, y in outputs.items()}

    def offsets(self, inputs: Fields) -> Fields:
        """Each unknown's offset: a constant prediction, before the constraints."""
        like = next(iter(inputs.values()))
        return {
            name: self.scalings[name].restore(like.new_zeros(len(like), layout.view.size))
            for name, layout in self.signature.unknowns.items()
        }

    def complaint(self, inputs: Fields, sizes: Tensor | None, when: str = "") -> str | None:
        """What sets some inputs apart from those of training, if anything does."""
        return self.range.complaint(inputs, sizes, when) or self.unseen(inputs, sizes, when)

    def unseen(self, inputs: Fields, sizes: Tensor | None, when: str = "") -> str | None:
        """A complaint, if the network's modes miss much of an input field."""
        if not isinstance(model := self.model, Stepper):
            return None

        def search(fields: Fields) -> str | None:
            size = fields.pop("").abs().clamp(min=1e-30) if self.size else 1
            for name, values in fields.items():
                values = values / size if self.size and name in self.size.loads else values
                shares = model.unseen(name, self.scalings[name].standardize(values))
                for sample in (shares > MOST_UNSEEN).nonzero()[:1, 0].tolist():
                    return (
                        f"The input '{name}' of sample {sample}{when} has a shape unlike any in "
                        f"training: the operator's modes miss {shares[sample]:.0%} of it. Train "
                        "on a distribution that holds such fields, or with model='lattice'."
                    )
            return None

        with torch.no_grad():
            return batches.inspect(search, inputs if sizes is None else inputs | {"": sizes})

    def not_finite(self, results: Fields, when: str = "") -> str | None:
        """A complaint, if the prediction behind those results is not finite."""
        if found := batches.first_not_finite({n: results[n] for n in self.signature.unknowns}):
            return (
                f"The prediction of '{found[0]}' for sample {found[1]}{when} is NaN or infinite. "
                "Check the inputs' units, and pass float64 values if they are extreme."
            )
        return None
