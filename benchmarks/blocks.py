"""Sparse products and solves for a block of right-hand sides at once, in float32."""

import functools
import tempfile

import cffi
import numpy as np
import scipy.sparse as sp
import torch
from scipy.sparse.linalg import splu
from torch import Tensor

from benchmarks import solvers
from fxpils.solvers.petsc import PetscSolver, petsc_matrix

WIDTH = 64
PRODUCT = (
    "void product(int first, int end, int *starts, int *columns, float *a, float *x, float *y)"
)
# Rows are taken in turn, up or down, so with y = x this is also a triangular solve.
BODY = """{
  for (int i = first; i != end; i += end > first ? 1 : -1) {
    float sum[WIDTH] = {0};
    for (int k = starts[i]; k < starts[i + 1]; k++)
      for (int j = 0; j < WIDTH; j++) sum[j] += a[k] * x[(long)columns[k] * WIDTH + j];
    for (int j = 0; j < WIDTH; j++) y[(long)i * WIDTH + j] = sum[j];
  }
}"""


@functools.cache
def _compiled() -> tuple:
    ffi, flags = cffi.FFI(), ["-O3", "-march=native", f"-DWIDTH={WIDTH}"]
    ffi.cdef(PRODUCT + ";")
    ffi.set_source("blocks", PRODUCT + BODY, extra_compile_args=flags)
    with tempfile.TemporaryDirectory() as folder:
        return ffi, ffi.dlopen(ffi.compile(folder)).product


class Sparse:
    """A matrix that multiplies ``(columns, WIDTH)`` tensors."""

    def __init__(self, matrix: sp.sparray) -> None:
        matrix = sp.csr_array(matrix, dtype=np.float32, copy=True)
        matrix.eliminate_zeros()
        self._rows, (self._ffi, self._product) = matrix.shape[0], _compiled()
        indices = (x.astype(np.int32) for x in (matrix.indptr, matrix.indices))
        self._arrays = [*(self._ffi.from_buffer("int[]", x) for x in indices)]
        self._arrays.append(self._ffi.from_buffer("float[]", matrix.data))

    def __matmul__(self, x: Tensor) -> Tensor:
        return self.apply(x.contiguous(), torch.empty(self._rows, WIDTH))

    def apply(self, x: Tensor, y: Tensor, upwards: bool = False) -> Tensor:
        ends = (self._rows - 1, -1) if upwards else (0, self._rows)
        self._product(
            *ends, *self._arrays, *(self._ffi.cast("float *", t.data_ptr()) for t in (x, y))
        )
        return y


def _substitution(triangle: sp.sparray) -> Sparse:
    diagonal = triangle.diagonal()
    return Sparse(sp.diags_array(1 / diagonal) @ (sp.diags_array(1 + diagonal) - triangle))


class Factors:
    """SuperLU's factors, applied by that product."""

    def __init__(self, matrix: sp.sparray) -> None:
        matrix = sp.csr_array(matrix)
        graph = petsc_matrix(abs(matrix) + abs(matrix.T) + sp.eye_array(matrix.shape[0]))
        order = graph.getOrdering("metisnd")[0].array.astype(int)
        lu = splu(matrix[order][:, order].tocsc(), "NATURAL", 1e-3)
        self._before = torch.from_numpy(order[lu.perm_r.argsort()])
        self._after = torch.from_numpy(lu.perm_c[order.argsort()].astype(int))
        self._lower, self._upper = _substitution(lu.L), _substitution(lu.U)

    def __call__(self, right: Tensor) -> Tensor:
        x = right.index_select(0, self._before)
        self._lower.apply(x, x)
        return self._upper.apply(x, x, upwards=True).index_select(0, self._after)


class Mumps:
    """The same from a library alone."""

    def __init__(self, matrix: sp.sparray) -> None:
        self._ksp = PetscSolver(sp.csr_array(matrix), solvers.PACKAGES["MUMPS in float32"]).ksp

    def __call__(self, right: Tensor) -> Tensor:
        rows = right.T.contiguous().double().numpy()
        solutions = np.empty_like(rows)
        self._ksp.matSolve(solvers.columns(rows), solvers.columns(solutions))
        return torch.from_numpy(solutions).float().T.contiguous()
