"""PETSc's preconditioners have true gradients, or are refused."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from petsc4py import PETSc
from small_problems import draw, flow, scalar

import fxpils as fx
from fxpils.solvers.methods import GAMG, HYPRE, LU
from fxpils.solvers.petsc import PetscMap, PetscSolver
from fxpils.solvers.spectrum import Inspector, probes

KRYLOV = {"pc_type": "gamg", "mg_levels_ksp_type": "cg", "mg_levels_ksp_max_it": 6}


def laplacian(n, wind=0.0, units=1.0):
    line = sp.diags_array([-1 - wind, 2.0 + wind, -1], offsets=[-1, 0, 1], shape=(n, n))
    return sp.csr_array(units * sp.kronsum(line, line))


def bridge(matrix, options):
    return PetscMap(PetscSolver(matrix, options), Inspector(matrix, matrix.diagonal()))


@pytest.mark.parametrize("wind", [0, 1])
@pytest.mark.parametrize(
    "options",
    [GAMG.options, {**HYPRE.options, **HYPRE.nonsymmetric}, LU.options, {"pc_type": "ilu"}],
    ids=lambda options: options["pc_type"],
)
def test_the_bridge_has_true_gradients(options, wind):
    linear_map, x = bridge(laplacian(8, wind), options), probes(2, 64).requires_grad_()
    assert torch.autograd.gradcheck(linear_map, x)
    assert torch.autograd.gradgradcheck(linear_map, x, fast_mode=True)


@pytest.mark.parametrize("preconditioner", ["gamg", "gmg", "hypre", "lu", "-pc_type jacobi"])
@pytest.mark.parametrize(
    "make",
    [lambda: scalar(8, 8), lambda: scalar(8, 8, flow=8), lambda: flow(4, 4)],
    ids=["symmetric", "nonsymmetric", "saddle"],
)
def test_the_loss_has_true_gradients(make, preconditioner):
    problem = make()
    loss, (solution, inputs) = fx.PreconditionedLoss(problem, preconditioner), draw(problem)

    def value(x):
        return loss.per_sample(problem.signature.unstack(x), inputs)

    x = problem.signature.stack(solution).requires_grad_()
    assert torch.autograd.gradcheck(value, x, eps=1e-2, rtol=1e-7, fast_mode=True)
    assert torch.autograd.gradgradcheck(value, x, eps=1e-2, fast_mode=True)


def test_the_bridge_keeps_dtype_and_input_and_takes_any_strides():
    matrix = laplacian(6, 1)
    x = probes(36, 3).float().T
    before, y = x.clone(), bridge(matrix, LU.options)(x)
    assert y.dtype == torch.float32 and torch.equal(x, before)
    np.testing.assert_allclose(matrix @ y.numpy().T, x.T, atol=1e-5)


@pytest.mark.parametrize(("n", "units"), [(12, 1), (12, 1e11), (200, 1)])
@pytest.mark.parametrize(
    "options",
    [
        KRYLOV,
        {"ksp_type": "cg", "ksp_max_it": 3, "pc_type": "jacobi"},
        {"ksp_type": "richardson", "ksp_atol": 1e-10, "ksp_max_it": 1, "pc_type": "jacobi"},
    ],
    ids=["smoother", "outer", "tolerance"],
)
def test_a_nonlinear_map_is_refused(options, n, units):
    with pytest.raises(fx.InputError, match="not linear"):
        bridge(laplacian(n, units=units), options)


@pytest.mark.parametrize(("n", "wind"), [(12, 1), (200, 1), (200, 0.01)])
def test_a_wrong_transpose_is_refused(n, wind):
    with pytest.raises(fx.InputError, match="transpose"):
        bridge(laplacian(n, wind), HYPRE.options)


def test_a_null_space_does_not_hide_a_nonlinear_smoother():
    with pytest.raises(fx.InputError, match="not linear"):
        fx.PreconditionedLoss(scalar(16, 16, walls=False), KRYLOV | {"mg_levels_ksp_max_it": 2})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-pc_type gamg -pc_gamg_treshold 0.1", "did not use.*pc_gamg_treshold"),
        ({"-pc_typ": "gamg"}, "did not use.*pc_typ"),
        ("-pc_type gamg pc_gamg_threshold 0.1", "follows no option"),
        ("-pc_type gang", "gang"),
        ("-pc_type gamg -mg_levels_pc_type jacoby", "jacoby"),
        ("-pc_type gamg -pc_gamg_threshold much", "much"),
        ("-pc_type hypre -pc_hypre_type boomerang", "boomerang"),
        ("-pc_type shell", "shell"),
        ("amg", "no preconditioner 'amg'"),
        (None, "no preconditioner None"),
    ],
)
def test_bad_options_are_named_and_leave_no_trace(options, message, capfd):
    problem = scalar(8, 8)
    sample, database = draw(problem), PETSc.Options().getAll()
    earlier = fx.PreconditionedLoss(problem, "hypre")
    expected = earlier(*sample)
    with pytest.raises(fx.InputError, match=message):
        fx.PreconditionedLoss(problem, options)
    assert earlier(*sample) == expected == fx.PreconditionedLoss(problem, "hypre")(*sample)
    assert PETSc.Options().getAll() == database
    assert capfd.readouterr() == ("", "")
