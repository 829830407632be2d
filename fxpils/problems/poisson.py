"""The Poisson equation on the unit square, driven by a random source."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy import fft
from torch import Tensor

import fxpils as fx


def clamped_square(nodes: int) -> tuple[fem.FunctionSpace, fem.DirichletBC]:
    """Bilinear elements on ``nodes`` by ``nodes`` points, and zero on the boundary."""
    if nodes < 3:
        raise fx.InputError(f"A side has {nodes} nodes; it needs at least 3.")
    cell = mesh.CellType.quadrilateral
    square = mesh.create_unit_square(MPI.COMM_SELF, nodes - 1, nodes - 1, cell)
    V = fem.functionspace(square, ("Lagrange", 1))
    edge = fem.locate_dofs_geometrical(V, lambda x: np.isclose(np.abs(x[:2] - 0.5), 0.5).any(0))
    return V, fem.dirichletbc(0.0, edge, V)


def poisson(nodes: int = 65, modes: int = 10) -> fx.Problem:
    """Learn the solution of the Poisson equation from its source.

    Args:
        nodes: The number of nodes along each side.
        modes: The number of sine modes of the source along each axis.
    """
    V, zero = clamped_square(nodes)
    u, v, f = ufl.TrialFunction(V), ufl.TestFunction(V), fem.Function(V)
    a, L = ufl.dot(ufl.grad(u), ufl.grad(v)) * ufl.dx, f * v * ufl.dx
    source = fx.SineSeries(f, modes=modes, decay=-0.5, amplitude=np.pi / modes**2)
    return fx.LinearProblem(a, L, bcs=[zero], inputs={"f": source})


def closed_form(problem: fx.Problem, source: Tensor) -> Tensor:
    """At the nodes, the exact solution for the sine series through the source's nodal values."""
    points = problem.unknowns["u"].function_space.tabulate_dof_coordinates()
    nodes = math.isqrt(len(points))
    rows, columns = np.rint(points[:, :2].T * (nodes - 1)).astype(int)
    grid, inner = np.zeros((len(source), nodes, nodes)), np.s_[:, 1:-1, 1:-1]
    grid[:, rows, columns] = source.numpy()
    squares = (np.pi * np.arange(1, nodes - 1)) ** 2
    amplitudes = fft.dstn(grid[inner], type=1, axes=(1, 2)) / np.add.outer(squares, squares)
    exact = np.zeros_like(grid)
    exact[inner] = fft.idstn(amplitudes, type=1, axes=(1, 2))
    return torch.from_numpy(exact[:, rows, columns])


def report(problem: fx.Problem, operator: fx.Operator, folder: Path) -> dict[str, Any]:
    """The mean relative L² error against the closed form, on the run's test samples."""
    count, errors = operator.metrics.get("tested_samples", 0), []
    u = problem.unknowns["u"]
    square = problem.functional(u**2 * ufl.dx)
    for inputs in problem.test_batches(count):
        exact = closed_form(problem, inputs["f"])
        missed = operator({"f": inputs["f"].float()})["u"] - exact
        errors += (square({"u": missed}, inputs) / square({"u": exact}, inputs)).sqrt().tolist()
    return {"closed_form_error": {"u": float(np.mean(errors))}} if errors else {}
