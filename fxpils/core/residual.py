"""A linear form or a functional, as a differentiable function of a batch of fields."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fxpils.core.maps import SparseMap, Table, as_columns, is_transformed
from fxpils.core.program import PointMap, Program, Registers
from fxpils.core.spaces import Fields, union

_SAMPLES_AT_ONCE = 32
_FEW_DOFS = 2**18  # Over all samples. An integral on a few cells takes more of them at once.
# Numbers kept for the backward pass, which recomputes the rest.
_KEPT = 2**23

# Numbers in a typical intermediate value: a CPU thread's should stay in its cache, and an
# accelerator's should keep it busy.
_THREAD_CHUNK, _ACCELERATOR_CHUNK = 2**17, 2**22


class Term(Protocol):
    """A differentiable function of a batch of fields, as plain data."""

    @property
    def supports(self) -> dict[str, np.ndarray]:
        """For each field that it reads, the dofs that it can depend on."""

    def __call__(self, fields: Fields) -> Tensor: ...


class Chunk(NamedTuple):
    """A piece of the work, and the registers that the forward pass has left for it."""

    samples: slice
    entities: slice
    known: dict[int, Tensor]


@dataclass(eq=False)
class Integral(ABC):
    """An integral I(fields, test function), held as the program for its partial derivatives.

    I is linear in the test function. Its derivative in that is the assembled vector, and its
    derivatives in the fields, with the incoming gradient as test function, are the backward pass.
    A functional is tested with a number.

    Attributes:
        names: The fields, which are the program's first inputs; the test function follows them.
        program: Computes the derivatives.
        derivatives: For each of those inputs, the registers that make up the derivative in it.
        supports: For each field, the dofs that the integral can depend on.
        size: The number of test dofs.
    """

    names: list[str]
    program: Program
    derivatives: list[Registers]
    supports: dict[str, np.ndarray]
    size: int

    def __call__(self, fields: Fields) -> Tensor:
        given = [self.arranged(fields[name]) for name in self.names]
        if not (torch.compiler.is_compiling() or any(map(is_transformed, given))):
            return _Integrate.apply(self, *given)
        # torch.func and torch.export follow the program's own operations. Those that add in place
        # need all fields to be mapped over if one is, which a sum of none of their values ensures.
        with torch.enable_grad():
            zero, test = sum(x[:, :0].sum(dim=1, keepdim=True) for x in given), len(given)
            given = [x + zero for x in given]
            return self.differentiate(given, {test: self.size}, self.chunks(given[0]), ())[test]

    @abstractmethod
    def arranged(self, field: Tensor) -> Tensor:
        """A field with the layout in memory that the program is fastest on."""

    @abstractmethod
    def entity_slices(self, samples: Tensor) -> list[slice]:
        """The entities, in pieces of a good size for these samples and their device."""

    @abstractmethod
    def differentiate(
        self, inputs: Sequence[Tensor], sizes: dict[int, int], chunks: list[Chunk], keep: Registers
    ) -> dict[int, Tensor]:
        """The derivatives in some of the inputs, given by their position and number of dofs."""

    def chunks(self, field: Tensor) -> list[Chunk]:
        if torch.compiler.is_compiling():  # The batch may have any size, so it is taken whole.
            return [Chunk(slice(None), e, {}) for e in self.entity_slices(torch.empty(1))]
        dofs = self.size + sum(map(len, self.supports.values()))
        return [
            Chunk(samples, entities, {})
            for samples in slices(max(1, len(field)), max(_SAMPLES_AT_ONCE, _FEW_DOFS // dofs))
            for entities in self.entity_slices(field[samples])
        ]

    def outputs(self, positions: Iterable[int]) -> Registers:
        return tuple(register for i in positions for register in self.derivatives[i])

    def run(
        self,
        inputs: Sequence[Tensor],
        outputs: Registers,
        chunks: list[Chunk],
        keep: Registers,
        further: Sequence[Any] = (),
    ) -> Iterator[list[Tensor]]:
        """Each chunk's outputs. The registers ``keep`` stay in the chunks while there is room."""
        room = _KEPT
        for samples, entities, known in chunks:
            kept = keep if room > 0 else ()
            given = [*(self.arranged(x[samples]) for x in inputs), *further]
            results = self.program.run(given, outputs + kept, entities, known)
            for register, value in zip(kept, results[len(outputs) :], strict=True):
                known[register] = value
                room -= value.numel()
            yield results[: len(outputs)]


def slices(count: int, length: int) -> list[slice]:
    return [slice(start, min(start + length, count)) for start in range(0, count, length)]


class _Integrate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Integral, *fields: Tensor) -> Tensor:
        ctx.term, ctx.chunks = term, term.chunks(fields[0])
        ctx.sizes = {i: x.shape[1] for i, x in enumerate(fields) if ctx.needs_input_grad[i + 1]}
        ctx.save_for_backward(*fields)
        test = len(fields)
        keep = term.program.shared(term.outputs([test]), term.outputs(ctx.sizes))
        return term.differentiate(fields, {test: term.size}, ctx.chunks, keep)[test]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        term, fields = ctx.term, ctx.saved_tensors
        # Kept values have no history, which a second derivative would need.
        chunks = term.chunks(gradient) if torch.is_grad_enabled() else ctx.chunks
        gradients = term.differentiate([*fields, term.arranged(gradient)], ctx.sizes, chunks, ())
        return None, *(gradients.get(i) for i in range(len(fields)))


@dataclass(eq=False)
class QuadratureTerm(Integral):
    """The registers of a derivative come in pairs: dofs, and the local vectors to add there.

    Attributes:
        entities: The number of cells or facets.
        rows: The mean number of rows in the program's values, which sets the size of a chunk.
    """

    entities: int
    rows: float

    def arranged(self, field: Tensor) -> Tensor:
        return field.contiguous()

    def entity_slices(self, samples: Tensor) -> list[slice]:
        numbers = _THREAD_CHUNK * torch.get_num_threads() if samples.is_cpu else _ACCELERATOR_CHUNK
        return slices(self.entities, max(1, int(numbers / max(1, len(samples) * self.rows))))

    def differentiate(
        self, inputs: Sequence[Tensor], sizes: dict[int, int], chunks: list[Chunk], keep: Registers
    ) -> dict[int, Tensor]:
        totals = {i: inputs[0].new_zeros(inputs[0].shape[0], size) for i, size in sizes.items()}
        targets = [totals[i] for i in sizes for _ in self.derivatives[i][::2]]
        runs = self.run(inputs, self.outputs(sizes), chunks, keep)
        for chunk, results in zip(chunks, runs, strict=True):
            for total, dofs, local in zip(targets, results[::2], results[1::2], strict=True):
                _scatter(total[chunk.samples], dofs, local, chunk.entities)
        return totals


def _scatter(total: Tensor, dofs: Tensor, local: Tensor, entities: slice) -> None:
    local = local.expand(total.shape[0], dofs.shape[1], entities.stop - entities.start)
    if dofs.shape[2] == 1:  # All entities share these dofs: a pairwise sum keeps more digits.
        local = local.sum(2)
    total.scatter_add_(1, dofs.flatten(1).expand(total.shape[0], -1), local.flatten(1))


@dataclass(eq=False)
class SparseTerm(Integral):
    """The program goes from whole fields to whole derivatives; one that is zero has no register.

    Attributes:
        maps: Its last inputs, which lead to the quadrature points and back.
    """

    maps: list[PointMap]

    def arranged(self, field: Tensor) -> Tensor:
        return as_columns(field).T

    def entity_slices(self, samples: Tensor) -> list[slice]:
        return [slice(None)]

    def differentiate(
        self, inputs: Sequence[Tensor], sizes: dict[int, int], chunks: list[Chunk], keep: Registers
    ) -> dict[int, Tensor]:
        # The forward pass has no test function.
        further = [*[None] * (len(self.names) + 1 - len(inputs)), *self.maps]
        runs = self.run(inputs, self.outputs(sizes), chunks, keep, further)
        positions = [i for i in sizes if self.derivatives[i]]
        return {
            i: torch.cat(pieces) if pieces[1:] else pieces[0]
            for i, pieces in zip(positions, zip(*runs, strict=True), strict=True)
        }


@dataclass(eq=False)
class MatrixTerm:
    """A fixed matrix times the field ``name``."""

    name: str
    map: SparseMap

    def __call__(self, fields: Fields) -> Tensor:
        return self.map(fields[self.name])

    @property
    def supports(self) -> dict[str, np.ndarray]:
        return {self.name: self.map.matrix.nonzero()[1]}


@dataclass(eq=False)
class ScaledTerm:
    """A form times one number per sample, such as a function of varying ``Constant``s."""

    factor: Integral
    form: BatchedForm

    def __call__(self, fields: Fields) -> Tensor:
        return self.factor(fields) * self.form(fields)

    @property
    def supports(self) -> dict[str, np.ndarray]:
        # The factor depends on Constants and the form on Functions, so no name is in both.
        return self.factor.supports | self.form.supports


@dataclass(eq=False)
class MappedTerm:
    """A fixed matrix times a form."""

    map: SparseMap
    form: BatchedForm

    def __call__(self, fields: Fields) -> Tensor:
        return self.map(self.form(fields))

    @property
    def supports(self) -> dict[str, np.ndarray]:
        return self.form.supports


@dataclass(eq=False)
class BatchedForm:
    """A fixed vector plus terms that depend on the fields. No boundary conditions are applied."""

    vector: Table
    terms: list[Term]

    def __call__(self, fields: Fields) -> Tensor:
        """The assembled vectors, ``(batch, test dofs)``, or ``(batch, 1)`` for a functional."""
        field = next(iter(fields.values()))
        if not self.terms:
            return self.vector.like(field).repeat(field.shape[0], 1)
        # Sparse products want the batch innermost. One copy serves them all.
        columns = fields | {name: as_columns(fields[name]).T for name in self._multiplied}
        terms = (
            term(fields if isinstance(term, QuadratureTerm) else columns) for term in self.terms
        )
        total = reduce(operator.add, terms)
        return total + self.vector.like(field) if self._has_vector else total

    @cached_property
    def _has_vector(self) -> bool:
        return bool(self.vector.values.any())

    @cached_property
    def _multiplied(self) -> set[str]:
        sparse = [term for term in self.terms if not isinstance(term, QuadratureTerm)]
        return {name for term in sparse for name in term.supports}

    @property
    def supports(self) -> dict[str, np.ndarray]:
        return {name: self.support(name) for term in self.terms for name in term.supports}

    def support(self, name: str) -> np.ndarray:
        """The sorted dofs of the field ``name`` that the form can depend on."""
        return union(term.supports[name] for term in self.terms if name in term.supports)


def mapped(pairs: list[tuple[SparseMap, BatchedForm]]) -> BatchedForm:
    """The sum of some matrices, each times its form."""
    zero = Table(np.zeros(pairs[0][0].matrix.shape[0]))
    return BatchedForm(zero, [MappedTerm(*pair) for pair in pairs])
