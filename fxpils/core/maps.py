"""Linear maps on batches, each with its transpose, and their differentiation."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.func import debug_unwrap


class LinearMap(ABC):
    """A linear map on each row of a ``(batch, n)`` tensor. Calling it is differentiable."""

    @abstractmethod
    def apply(self, x: Tensor) -> Tensor:
        """The map itself, in the dtype and on the device of ``x``."""

    @abstractmethod
    def apply_transpose(self, x: Tensor) -> Tensor:
        """Its transpose, which is the backward pass."""

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        """One of those two, which need not be differentiable."""
        return self.apply_transpose(x) if transpose else self.apply(x)

    def __call__(self, x: Tensor, transpose: bool = False) -> Tensor:
        if is_transformed(x):
            return _ApplyTransformed.apply(x, self, transpose)
        if not torch.is_grad_enabled():
            return self.multiply(x, transpose)
        return _Apply.apply(x, self, transpose)


class TwoWayMap(LinearMap):
    """A map with one method for itself and its transpose."""

    @abstractmethod
    def multiply(self, x: Tensor, transpose: bool) -> Tensor: ...

    def apply(self, x: Tensor) -> Tensor:
        return self.multiply(x, transpose=False)

    def apply_transpose(self, x: Tensor) -> Tensor:
        return self.multiply(x, transpose=True)


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, linear_map: LinearMap, transpose: bool) -> Tensor:
        ctx.linear_map, ctx.transpose = linear_map, transpose
        return linear_map.multiply(x, transpose)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.linear_map(gradient, not ctx.transpose), None, None


class _ApplyTransformed(_Apply):
    """The form that ``torch.func`` asks for, which takes longer to call."""

    @staticmethod
    def forward(x: Tensor, linear_map: LinearMap, transpose: bool) -> Tensor:  # type: ignore[override]
        return linear_map.multiply(x, transpose).clone()  # A view would need a tangent like it.

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.linear_map, ctx.transpose = inputs

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return ctx.linear_map(tangent, ctx.transpose).clone()

    @staticmethod
    def vmap(
        info: Any, axes: tuple[Any, ...], x: Tensor, linear_map: LinearMap, transpose: bool
    ) -> tuple[Tensor, int]:
        x = x.movedim(axes[0], 0)
        return linear_map(x.flatten(0, 1), transpose).unflatten(0, x.shape[:2]), 0


def is_transformed(x: Tensor) -> bool:
    """Whether a transform of ``torch.func`` is under way, or ``x`` carries a tangent."""
    if torch.compiler.is_compiling():
        return False
    return torch._C._are_functorch_transforms_active() or unpack_dual(x).tangent is not None


def through_numpy(function: Callable[[np.ndarray], np.ndarray], x: Tensor) -> Tensor:
    """``function`` of a float64 array, on a tensor. A contiguous float64 one is not copied."""
    rows = x.detach().to("cpu", torch.float64, memory_format=torch.contiguous_format)
    return torch.from_numpy(function(rows.numpy())).to(x)


@dataclass(eq=False)
class Table:
    """A constant array, converted once for each dtype and device that it meets."""

    values: np.ndarray

    def __post_init__(self) -> None:
        self._tensors: dict[tuple[torch.dtype, torch.device], Tensor] = {}

    def like(self, x: Tensor) -> Tensor:
        """The values on the device of ``x``: floats in its dtype, integers as indices."""
        dtype = x.dtype if self.values.dtype.kind == "f" else torch.int64
        if torch.compiler.is_compiling():  # A traced tensor must not outlive its trace.
            return torch.tensor(np.asarray(self.values, order="C"), dtype=dtype, device=x.device)
        if (dtype, x.device) not in self._tensors:
            with torch.inference_mode(False):
                values = np.require(self.values, requirements=["C", "W"])
                tensor = torch.from_numpy(values).to(x.device, dtype)
                self._tensors[dtype, x.device] = debug_unwrap(tensor)  # It outlives a transform.
        return self._tensors[dtype, x.device]


@dataclass(eq=False)
class SparseMap(TwoWayMap):
    """Multiplication by a sparse matrix.

    The kernels are fastest with the batch innermost. Results stay that way, as transposed views,
    so a chain of maps copies nothing.
    """

    matrix: sp.csr_array

    def __post_init__(self) -> None:
        self.matrix = sp.csr_array(self.matrix)
        self.matrix.sum_duplicates()
        self._tensors: dict[tuple[torch.dtype, torch.device, bool], Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tensors": {}}  # torch cannot copy a CSR tensor.

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        """The product as a new tensor. Like the two methods below, it is not differentiable."""
        x = x.float() if x.itemsize < 4 else x  # Autocast narrows it, but no kernel is so narrow.
        columns = as_columns(x)
        if torch.compiler.is_compiling():  # torch.export cannot trace a sparse tensor.
            matrix = self._oriented(transpose)
            arrays = (matrix.indptr, matrix.indices, matrix.data)
            return _sum_rows(columns, *(Table(array).like(x) for array in arrays)).T
        csr = self._like(x, transpose)
        if _is_wide(x):
            columns = columns.detach()  # Or the kernel prepares for a backward pass of its own.
            return _sum_rows(columns, csr.crow_indices(), csr.col_indices(), csr.values()).T
        product = columns.new_empty(csr.shape[0], columns.shape[1])
        return product.addmm_(csr, columns, beta=0).T

    def add_to(self, y: Tensor, x: Tensor, transpose: bool, factor: float = 1.0) -> Tensor:
        """Add ``factor`` times the product with ``x`` to ``y``, which has the batch innermost."""
        if _is_wide(x):
            return y.add_(self.multiply(x, transpose), alpha=factor)
        y.T.addmm_(self._like(x, transpose), as_columns(x), alpha=factor)
        return y

    def subtract_from(self, y: Tensor, x: Tensor, transpose: bool) -> Tensor:
        """``y`` minus the product with ``x``, as a new tensor."""
        if _is_wide(x):
            product = self.multiply(x, transpose)
            return torch.sub(y, product, out=product)
        return self.add_to(as_columns(y).clone().T, x, transpose, -1.0)

    def _like(self, x: Tensor, transpose: bool) -> Tensor:
        key = (x.dtype, x.device, transpose)
        if key not in self._tensors:
            self._tensors[key] = self._tensor(transpose).to(x.device, x.dtype)
        return self._tensors[key]

    def _oriented(self, transpose: bool) -> sp.csr_array:
        return self.matrix.T.tocsr() if transpose else self.matrix

    def _tensor(self, transpose: bool) -> Tensor:
        matrix = self._oriented(transpose)
        with warnings.catch_warnings(action="ignore"):  # torch calls CSR support "beta".
            return torch.sparse_csr_tensor(
                torch.tensor(matrix.indptr, dtype=torch.int32),
                torch.tensor(matrix.indices, dtype=torch.int32),
                torch.tensor(matrix.data, dtype=torch.float64),
                matrix.shape,
                check_invariants=False,
            )


def as_columns(x: Tensor) -> Tensor:
    """The transpose of a batch, contiguous: one column for each sample."""
    if x.T.is_contiguous():
        return x.T
    return x[None].mT.contiguous().squeeze(0)  # A plain matrix would take a slower, serial path.


def _is_wide(x: Tensor) -> bool:
    """Whether ``_sum_rows`` beats a sparse product: it does once a row fills a vector register."""
    if x.is_cuda:  # There it is the one of the two whose sums repeat exactly.
        return torch.are_deterministic_algorithms_enabled()
    return len(x) >= 16 and x.dtype == torch.float32 and x.is_cpu


def _sum_rows(columns: Tensor, starts: Tensor, indices: Tensor, entries: Tensor) -> Tensor:
    """The product with a CSR matrix, as weighted sums of rows."""
    return torch.nn.functional.embedding_bag(
        indices, columns, starts, mode="sum", per_sample_weights=entries, include_last_offset=True
    )


@dataclass(eq=False)
class Diagonal(TwoWayMap):
    entries: Table

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        return x * self.entries.like(x)


@dataclass(eq=False)
class Chain(TwoWayMap):
    """The maps applied in turn, first to last."""

    maps: list[LinearMap]

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        for linear_map in reversed(self.maps) if transpose else self.maps:
            x = linear_map.multiply(x, transpose)
        return x


@dataclass(eq=False)
class BlockDiagonal(TwoWayMap):
    """Each map on its own dofs. Together they cover all dofs once."""

    blocks: list[tuple[Table, LinearMap]]

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        # With the batch innermost, as sparse products leave it, these copies move whole rows.
        columns, (there, back) = as_columns(x), self._permutations
        columns = columns.index_select(0, there.like(x)) if there else columns
        pieces = columns.split([len(dofs.values) for dofs, _ in self.blocks])
        y = torch.cat(
            [
                as_columns(linear_map.multiply(piece.T, transpose))
                for (_, linear_map), piece in zip(self.blocks, pieces, strict=True)
            ]
        )
        return (y.index_select(0, back.like(x)) if back else y).T

    @cached_property
    def _permutations(self) -> tuple[Table, Table] | tuple[None, None]:
        """To the blocks one after another and back, unless the dofs are in that order."""
        order = np.concatenate([dofs.values for dofs, _ in self.blocks])
        return (Table(order), Table(order.argsort())) if any(np.diff(order) < 0) else (None, None)


@dataclass(eq=False)
class Scaled(TwoWayMap):
    """``inner`` with each sample's ``factors`` before and after it."""

    inner: LinearMap
    factors: Tensor

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        return self.factors * self.inner.multiply(self.factors * x, transpose)


@dataclass(eq=False)
class Routed(TwoWayMap):
    """``maps[routes[i]]`` on sample ``i`` of a batch."""

    maps: list[LinearMap]
    routes: Tensor

    def multiply(self, x: Tensor, transpose: bool) -> Tensor:
        y = x.new_empty(x.shape)
        for route in self.routes.unique().tolist():
            rows = self.routes == route
            y[rows] = self.maps[route].multiply(x[rows], transpose)
        return y
