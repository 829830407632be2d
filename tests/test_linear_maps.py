"""Sparse products and composite maps against dense algebra, in each layout and width of batch."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fxpils.core.maps import BlockDiagonal, SparseMap, Table
from fxpils.solvers.cycles import Cycle, Level

BATCHES = st.sampled_from([0, 1, 3, 16, 21])
DTYPES = st.sampled_from([torch.float32, torch.float64])


def batch(rng, count, size, dtype, innermost):
    x = torch.tensor(rng.standard_normal((count, size)), dtype=dtype)
    return x.T.contiguous().T if innermost else x


def assert_product(actual, x, matrix):
    assert actual.dtype == x.dtype
    np.testing.assert_allclose(actual, x.numpy() @ matrix.T, atol=1e-4)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    st.sampled_from([0, 0.2, 1]),
    BATCHES,
    DTYPES,
    st.booleans(),
    st.booleans(),
)
def test_sparse_products(shape, density, count, dtype, innermost, transpose):
    rng = np.random.default_rng(0)
    sparse = SparseMap(sp.random_array(shape, density=density, rng=rng))
    dense = sparse.matrix.toarray().T if transpose else sparse.matrix.toarray()
    y, x = (batch(rng, count, size, dtype, innermost) for size in dense.shape)
    before = y.clone()
    with torch.autocast("cpu"):  # A network's lower precision must not reach them.
        assert_product(sparse(x, transpose), x, dense)
        assert_product(y - sparse.subtract_from(y, x, transpose), x, dense)
        assert_product(sparse.add_to(y.T.contiguous().clone().T, x, transpose, 2) - y, x, 2 * dense)
    assert torch.equal(y, before)


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4], [3, 0, 4, 2, 1]])
def test_blocks_act_on_their_own_dofs(order):
    rng, dense, blocks = np.random.default_rng(0), np.zeros((5, 5)), []
    for dofs in np.split(np.array(order), [2]):
        dense[np.ix_(dofs, dofs)] = block = rng.standard_normal((len(dofs), len(dofs)))
        blocks.append((Table(dofs), SparseMap(block)))
    x = batch(rng, 3, 5, torch.float64, False)
    assert_product(BlockDiagonal(blocks)(x), x, dense)
    assert_product(BlockDiagonal(blocks)(x, transpose=True), x, dense.T)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(-1, 1), min_size=1, max_size=4), BATCHES, DTYPES, st.booleans())
def test_a_cycle_is_the_two_grid_formula(coefficients, count, dtype, innermost):
    rng = np.random.default_rng(0)
    A, P, coarse = (rng.uniform(-0.5, 0.5, shape) for shape in [(6, 6), (6, 2), (2, 2)])
    d, powers = rng.uniform(0.5, 1, 6), enumerate(reversed(coefficients))
    S = sum(c * np.linalg.matrix_power(d[:, None] * A, power) * d for power, c in powers)
    dense = 2 * S - S @ A @ S + (P - S @ A @ P) @ coarse @ (P.T - P.T @ A @ S)
    cycle = Cycle([Level(SparseMap(A), Table(d), coefficients, SparseMap(P))], SparseMap(coarse))
    x = batch(rng, count, 6, dtype, innermost)
    assert_product(cycle(x), x, dense)
    assert_product(cycle(x, transpose=True), x, dense.T)
