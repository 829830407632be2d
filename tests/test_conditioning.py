"""Condition numbers: the diagnostic, the paper's figures, and their growth with refinement."""

import numpy as np
import pytest
from small_problems import dense_condition, draw, flow, scalar

import fxpils as fx
from fxpils.core.maps import BlockDiagonal, Diagonal, Table
from fxpils.problems.stokes import stokes
from fxpils.solvers.cycles import Direct


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: scalar(16, 16), {}),
        (lambda: scalar(16, 16), {"norm": "dual"}),
        (lambda: scalar(12, 12), {"preconditioner": "-pc_type jacobi"}),
        (lambda: scalar(16, 16, walls=False), {}),
        (lambda: scalar(8, 8, walls=False), {"norm": "dual"}),
        (lambda: scalar(16, 16, flow=30), {}),
        (lambda: scalar(2, 2), {}),
        (lambda: flow(4, 4), {}),
        (lambda: flow(4, 4, outlet=True), {"preconditioner": "lu"}),
    ],
)
def test_the_diagnostic_matches_dense_eigenvalues(make, options):
    problem = make()
    loss, plain = fx.PreconditionedLoss(problem, **options), fx.PreconditionedLoss(problem, "none")
    expected = {"preconditioned": dense_condition(loss), "plain": dense_condition(plain)}
    assert loss.condition_numbers() == pytest.approx(expected, rel=0.01)


def grid(cells):
    return scalar(cells, cells, cell="quadrilateral")


@pytest.mark.parametrize(
    ("make", "preconditioner", "norm", "slope"),
    [
        (grid, "none", "auto", 4),
        (grid, "gmg", "dual", 2),
        (grid, "gmg", "mass", 0),
        (grid, "gmg", "euclidean", 0),
        (lambda cells: flow(cells // 4, cells // 4, outlet=True), "gmg", "dual", 2),
    ],
    ids=["plain", "weighted", "mass", "euclidean", "stokes"],
)
def test_the_condition_number_grows_as_theory_says(make, preconditioner, norm, slope):
    cells = [16, 32, 64]
    losses = [fx.PreconditionedLoss(make(n), preconditioner, norm) for n in cells]
    numbers = [loss.condition_numbers()["preconditioned"] for loss in losses]
    assert np.polyfit(np.log(cells), np.log(numbers), 1)[0] == pytest.approx(slope, abs=0.2)


def test_a_block_norm_cannot_serve_as_an_inverse():
    with pytest.raises(fx.InputError, match=r"is no inverse.*'lu'"):
        fx.PreconditionedLoss(flow(4, 4), "gamg", "mass")


def test_the_papers_stokes_condition_numbers():
    problem = stokes()
    signature = problem.signature
    system = problem.linearize(*draw(problem, 1))
    assert (signature.size, np.count_nonzero(~system.free)) == (9031, 568)
    velocity, pressure = (part.dofs.ravel() for part in system.parts)
    laplacian = Direct(system.regular(pin=False)[velocity][:, velocity])
    schur = Diagonal(Table(16 / system.parts[1].mass.diagonal()))
    norm = BlockDiagonal([(Table(velocity), laplacian), (Table(pressure), schur)])
    numbers = fx.PreconditionedLoss(problem, norm).condition_numbers()
    assert numbers == pytest.approx({"plain": 1.204e11, "preconditioned": 1.870e6}, rel=0.01)
