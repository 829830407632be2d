"""Linear maps with a known transpose, and the autograd function that differentiates them."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor


class LinearMap(ABC):
    """A linear map on each row of a ``(batch, n)`` tensor. Calling it is differentiable."""

    @abstractmethod
    def apply(self, x: Tensor) -> Tensor:
        """The map itself, in the dtype and on the device of ``x``."""

    @abstractmethod
    def apply_transpose(self, x: Tensor) -> Tensor:
        """Its transpose, which is the backward pass."""

    def __call__(self, x: Tensor, transpose: bool = False) -> Tensor:
        return _Apply.apply(x, self, transpose)


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, linear_map: LinearMap, transpose: bool) -> Tensor:
        ctx.linear_map, ctx.transpose = linear_map, transpose
        return linear_map.apply_transpose(x) if transpose else linear_map.apply(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.linear_map(gradient, not ctx.transpose), None, None


def on_host(function: Callable[[np.ndarray], np.ndarray], x: Tensor) -> Tensor:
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
            return torch.tensor(self.values, dtype=dtype, device=x.device)
        if (dtype, x.device) not in self._tensors:
            with torch.inference_mode(False):
                values = np.require(self.values, requirements=["C", "W"])
                self._tensors[dtype, x.device] = torch.from_numpy(values).to(x.device, dtype)
        return self._tensors[dtype, x.device]


@dataclass(eq=False)
class SparseMap(LinearMap):
    """Multiplication by a sparse matrix."""

    matrix: sp.csr_array

    def __post_init__(self) -> None:
        self.matrix = sp.csr_array(self.matrix)
        self.matrix.sum_duplicates()
        self._tensors: dict[tuple[torch.dtype, torch.device, bool], Tensor] = {}

    def apply(self, x: Tensor) -> Tensor:
        return self._multiply(x, transpose=False)

    def apply_transpose(self, x: Tensor) -> Tensor:
        return self._multiply(x, transpose=True)

    def add_to(self, y: Tensor, x: Tensor, transpose: bool, factor: float = 1.0) -> Tensor:
        """Add ``factor`` times the product with ``x`` to ``y``, in place and in one pass."""
        y.T.addmm_(self._like(x, transpose), x.T.contiguous(), alpha=factor)
        return y

    def _multiply(self, x: Tensor, transpose: bool) -> Tensor:
        # The kernels are fastest with the batch innermost. The result stays that way, as a
        # transposed view, so a chain of maps copies nothing.
        columns = x.T.contiguous()
        if torch.compiler.is_compiling():
            return self._multiply_by_gathers(columns, transpose).T
        matrix = self._like(x, transpose)
        product = columns.new_empty(matrix.shape[0], columns.shape[1])
        return torch.addmm(product, matrix, columns, beta=0, out=product).T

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

    def _multiply_by_gathers(self, columns: Tensor, transpose: bool) -> Tensor:
        """The same product in operations that ``torch.export`` can trace."""
        matrix = self._oriented(transpose)
        return torch.nn.functional.embedding_bag(
            Table(matrix.indices).like(columns),
            columns,
            Table(matrix.indptr).like(columns),
            mode="sum",
            per_sample_weights=Table(matrix.data).like(columns),
            include_last_offset=True,
        )
