"""MUMPS short of memory is neither a singular problem nor a zero pivot."""

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as sla
import small_problems as small
from petsc4py import PETSc

import fxpils as fx
from fxpils.solvers.methods import LU
from fxpils.solvers.petsc import PetscSolver

fresh_flow = small.flow.__wrapped__  # A cached problem keeps its factors.


@pytest.fixture
def laplacian():
    line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(20, 20))
    return sp.csr_array(sp.kronsum(sp.kronsum(line, line), line))


def test_a_workspace_that_is_too_small_grows(laplacian):
    solver = PetscSolver(laplacian, LU.options | {"mat_mumps_icntl_14": -90})
    assert solver.ksp.getPC().getFactorMatrix().getMumpsIcntl(14) > 0
    assert not solver.unused_options
    loads = np.random.default_rng(0).standard_normal((2, laplacian.shape[0]))
    assert np.allclose(solver.solve(loads), sla.spsolve(laplacian, loads.T).T)


def test_a_reference_solve_outgrows_its_workspace(monkeypatch):
    problem = fresh_flow(24, 24)
    inputs = problem.sample(1, seed=0)
    expected = problem.solve(inputs)
    monkeypatch.setitem(LU.options, "mat_mumps_icntl_14", -90)
    for name, values in fresh_flow(24, 24).solve(inputs).items():
        assert np.allclose(values, expected[name])


def test_a_preconditioner_beyond_the_memory_says_so(laplacian):
    with pytest.raises(fx.InputError, match="out of memory on 8,000 unknowns"):
        PetscSolver(laplacian, LU.options | {"mat_mumps_icntl_23": 1})  # A limit of 1 MB.


def test_a_solve_beyond_the_memory_says_so():
    inputs = fresh_flow(24, 24).sample(1, seed=0)
    options = PETSc.Options()
    options["mat_mumps_icntl_23"] = 1
    try:
        with pytest.raises(fx.InputError, match="out of memory"):
            fresh_flow(24, 24).solve(inputs)
    finally:
        del options["mat_mumps_icntl_23"]
