"""The effective stiffness of a periodic unit cell with a random modulus, in plane strain."""

from pathlib import Path

import numpy as np
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import fxpils as fx


def unit_cell(cells: int = 32, sigma: float = 0.5) -> fx.Problem:
    """Learn the periodic part of the displacement from the modulus and the mean strain.

    Args:
        cells: The number of cells along each side.
        sigma: The standard deviation of the modulus's logarithm.
    """
    square = mesh.create_unit_square(MPI.COMM_SELF, cells, cells)
    V = fem.functionspace(square, ("Lagrange", 2, (2,)))
    u, v = fem.Function(V, name="u"), ufl.TestFunction(V)
    E = fem.Function(fem.functionspace(square, ("Lagrange", 1)))
    strain = fem.Constant(square, np.zeros(3))

    F = ufl.dot(stress(u, E, strain), voigt(v)) * ufl.dx
    inputs = {
        "E": fx.LogNormalField(E, length=0.1, median=7e10, sigma=sigma),
        "strain": fx.Uniform(strain, -1e-3, 1e-3),
    }
    return fx.Problem(F, u, bcs=[fx.periodic(V)], inputs=inputs)


def voigt(u: ufl.core.expr.Expr) -> ufl.core.expr.Expr:
    return ufl.as_vector([u[0].dx(0), u[1].dx(1), u[0].dx(1) + u[1].dx(0)])


def stress(u: fem.Function, E: fem.Function, strain: fem.Constant) -> ufl.core.expr.Expr:
    hooke = ufl.as_matrix([[0.7, 0.3, 0], [0.3, 0.7, 0], [0, 0, 0.2]]) / 0.52  # For ν = 0.3.
    return E * hooke * (strain + voigt(u))


def stiffness_errors(problem: fx.Problem, operator: fx.Operator, samples: int) -> torch.Tensor:
    """Those of the matrix of mean stresses under the three unit strains."""
    local = stress(problem.unknowns["u"], problem.inputs["E"], problem.inputs["strain"])
    means = [problem.functional(component * ufl.dx) for component in local]
    moduli = torch.cat([batch["E"] for batch in problem.test_batches(samples)])
    inputs = {
        "E": moduli.repeat_interleave(3, dim=0),
        "strain": 1e-3 * torch.eye(3).repeat(samples, 1),
    }
    ours, exact = (
        torch.stack([mean(solution, inputs) for mean in means], dim=1).view(samples, 9)
        for solution in (operator(inputs), problem.solve(inputs))
    )
    return (ours - exact).norm(dim=1) / exact.norm(dim=1)


def report(problem: fx.Problem, operator: fx.Operator, folder: Path) -> dict[str, float]:
    errors = stiffness_errors(problem, operator, 32)
    return {"stiffness_error": errors.mean().item(), "worst_stiffness_error": errors.max().item()}


if __name__ == "__main__":
    fx.main(unit_cell, report=report)
