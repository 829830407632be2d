"""Geometric multigrid, and cycles replayed without PETSc."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from small_problems import beam, draw, flow, scalar

import fxpils as fx
from fxpils.files.container import Format
from fxpils.files.formats import PROBLEM
from fxpils.solvers.cycles import Cycle
from fxpils.solvers.spectrum import probes

FORMAT = Format("metric", 1, PROBLEM.records)
W_CYCLE = "-pc_type mg -pc_mg_cycle_type w -mg_levels_pc_type jacobi"


def textbook_cycle(cells):
    """The V(2,2) cycle for bilinear elements on the interior of a square, as a matrix."""
    eye, neighbours = np.eye(cells - 1), np.eye(cells - 1, k=1) + np.eye(cells - 1, k=-1)
    stiffness, mass = 2 * eye - neighbours, (4 * eye + neighbours) / 6
    matrix = np.kron(stiffness, mass) + np.kron(mass, stiffness)
    if cells == 2:
        return 1 / matrix
    hats, identity = (eye + neighbours / 2)[:, 1::2], np.eye(len(matrix))
    prolongation = np.kron(hats, hats)
    smooth = np.linalg.matrix_power(identity - 8 / 9 * matrix / matrix[0, 0], 2)
    coarse = identity - prolongation @ textbook_cycle(cells // 2) @ prolongation.T @ matrix
    return (identity - smooth @ coarse @ smooth) @ np.linalg.inv(matrix)


def test_gmg_is_the_papers_cycle():
    problem = scalar(16, 16, cell="quadrilateral")
    cycle = fx.PreconditionedLoss(problem, "gmg").metric.preconditioners[0]
    ticks = np.rint(16 * problem.signature.unknowns["u"].parts[0].nodes.points)
    interior = [n for n in np.lexsort(ticks.T) if (ticks[n] % 16).all()]
    matrix = cycle(torch.eye(17**2, dtype=torch.float64))[interior][:, interior]
    np.testing.assert_allclose(matrix, textbook_cycle(16), atol=1e-12)


@pytest.mark.parametrize(
    "make",
    [
        lambda: scalar(256),
        lambda: scalar(32, 32),
        lambda: scalar(32, 8),
        lambda: scalar(16, 16, size=(1e-3, 8e-3)),
        lambda: scalar(16, 16, walls=False),
        lambda: scalar(16, 16, sign=-1),
        lambda: scalar(2, 2),
        lambda: scalar(8, 8, 8),
        lambda: flow(8, 8, kind="mixed"),
    ],
)
def test_gmg_contracts_on_any_dyadic_grid(make):
    assert fx.PreconditionedLoss(make(), "gmg").metric.contraction < 0.35


def test_gmg_refuses_other_meshes_with_the_reason():
    with pytest.raises(fx.InputError, match="grid of 13 × 13"):
        fx.PreconditionedLoss(scalar(12, 12), "gmg")
    moved = scalar.__wrapped__(4, 4)
    moved.signature.unknowns["u"].parts[0].nodes.points[7] += 0.01
    with pytest.raises(fx.InputError, match="needs a grid along the coordinate axes"):
        fx.PreconditionedLoss(moved, "gmg")


@pytest.mark.parametrize(
    ("make", "preconditioner"),
    [
        (lambda: scalar(32, 32), "gamg"),
        (lambda: scalar(32, 32), "gmg"),
        (lambda: scalar(32, 32), "-pc_type gamg -mg_levels_ksp_max_it 4"),
        (lambda: scalar(2, 2), "gamg"),
        (lambda: scalar(16, 16, flow=8), "gamg"),
        (lambda: scalar(16, 16, flow=8), "-pc_type gamg -mg_levels_ksp_max_it 1"),
        (lambda: scalar(16, 16, flow=8), "gmg"),
        (lambda: scalar(16, 16, k="jump"), "gamg"),
        (lambda: scalar(16, 16, walls=False), "gamg"),
        (lambda: scalar(32, 32, walls=False), "auto"),
        (lambda: flow(6, 6, viscosity=1e-6), "auto"),
        (lambda: beam(24, 6), "gamg"),
        (lambda: flow(6, 6, viscosity=1e-6), "gamg"),
        (lambda: flow(6, 6, viscosity=1e-6), "lu"),
        (lambda: scalar(16, 16, flow=30), "lu"),
    ],
)
def test_plain_data_equals_petsc(make, preconditioner):
    problem = make()
    metric = fx.PreconditionedLoss(problem, preconditioner).metric
    (original,), (copy,) = metric.preconditioners, metric.replayed(portable=True).preconditioners
    x = probes(3, problem.signature.size)
    for transpose in False, True:
        expected = original(x, transpose)
        assert (copy(x, transpose) - expected).norm() < 1e-10 * expected.norm()
        assert (copy(x.float(), transpose) - expected).norm() < 1e-3 * expected.norm()
    assert torch.equal(x, probes(*x.shape))
    assert torch.autograd.gradcheck(copy, x[:1].requires_grad_(), eps=1, fast_mode=True)


def test_the_loss_replays_on_request():
    problem = scalar(16, 16)
    loss, sample = fx.PreconditionedLoss(problem, replay=True), draw(problem)
    assert isinstance(loss.metric.preconditioners[0].maps[0].maps[0], Cycle)
    torch.testing.assert_close(loss(*sample), fx.PreconditionedLoss(problem)(*sample))


@pytest.mark.parametrize(
    ("preconditioner", "name"),
    [("hypre", "hypre"), ("-pc_type gamg -mg_levels_pc_type sor", "gamg"), (W_CYCLE, "mg")],
)
def test_the_rest_stays_on_the_bridge_and_cannot_be_saved(preconditioner, name):
    problem = scalar(16, 16)
    loss, sample = fx.PreconditionedLoss(problem, preconditioner, replay=True), draw(problem)
    assert loss(*sample) == fx.PreconditionedLoss(problem, preconditioner)(*sample)
    with pytest.raises(fx.InputError, match=f"'{name}'.*cannot be saved"):
        loss.metric.replayed(portable=True)


def test_a_saved_metric_needs_no_petsc(tmp_path):
    cases = []
    for problem in (
        flow(4, 4),
        scalar(16, 16, flow=30),
        scalar(12, 12, k="groups"),
        scalar(12, 12, k="smooth"),
    ):
        metric, (solution, inputs) = fx.PreconditionedLoss(problem).metric, draw(problem, 5)
        residual = problem.signature.stack(problem.residual(solution, inputs))
        cases.append((metric.replayed(portable=True), residual, inputs, metric(residual, inputs)))
    FORMAT.write(tmp_path / "metrics.h5", cases)
    script = """
import sys
sys.modules.update(petsc4py=None, dolfinx=None)
from fxpils.files.formats import PROBLEM
from fxpils.files.container import Format
for metric, residual, inputs, expected in Format("metric", 1, PROBLEM.records).read("metrics.h5"):
    print(metric.replayed()(residual, inputs).allclose(expected, rtol=1e-10, atol=0))
"""
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.stdout.split() == ["True"] * 4, run.stderr
