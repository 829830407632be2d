"""Constants that a problem leaves undetermined."""

import basix.ufl
import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from small_problems import stokes_blocks, taylor_hood
from ufl import dot, ds, dx, grad

import fxpils as fx


@pytest.mark.parametrize("cell_type", [mesh.CellType.triangle, mesh.CellType.quadrilateral])
def test_an_enclosed_pressure_is_gauged_far_from_the_origin(cell_type):
    V, Q, walls = taylor_hood(4, cell_type)
    points = V.mesh.geometry.x[:, :2]
    points[:] = 5000 + 1e-3 * (points + 0.05 * np.sin(5 * points[:, ::-1]))
    f = fem.Function(V)
    F, (u, p) = stokes_blocks(V, Q, f)
    bcs = [fem.dirichletbc(np.zeros(2), walls, V)]
    problem = fx.Problem(F, [u, p], bcs, {"f": fx.Uniform(f, 1, 2)})
    inputs = problem.sample(1, seed=0, dtype=torch.float64)
    pressure = problem.solve(inputs)["p"][0].numpy()
    hydrostatic = (Q.tabulate_dof_coordinates()[:, :2] - 5000) @ inputs["f"][0, :2].numpy()
    assert np.ptp(pressure - hydrostatic) < 1e-5 * np.ptp(hydrostatic)
    assert abs(pressure.mean()) < 0.05 * np.ptp(pressure)


def test_each_disconnected_piece_has_its_own_constant():
    points = np.array([[0.0, 0], [1, 0], [0, 1], [1, 1]])
    cells, element = (
        np.array([[0, 1, 2], [1, 2, 3]]),
        basix.ufl.element("P", "triangle", 1, shape=(2,)),
    )
    grid = mesh.create_mesh(
        MPI.COMM_SELF,
        np.vstack([cells, cells + 4]),
        ufl.Mesh(element),
        np.vstack([points, points + 2]),
    )
    V = fem.functionspace(grid, ("Lagrange", 1))
    u, v, c = fem.Function(V), ufl.TestFunction(V), fem.Constant(grid, 1.0)
    F = dot(grad(u), grad(v)) * dx - c * ufl.FacetNormal(grid)[0] * v * ds
    problem = fx.Problem(F, u, inputs={"c": fx.Uniform(c, 1, 2)})
    expected = 2 * (V.tabulate_dof_coordinates()[:, 0] % 2 - 0.5)
    assert np.allclose(problem.solve({"c": [[2.0]]})["u"][0], expected)


@pytest.mark.parametrize("rates", [[1e-7], [0.0, 1.0]])
def test_a_weak_or_occasional_reaction_is_no_null_space(square, rates):
    s = square()
    inputs = {"c": fx.Sampled(s.c, lambda count, rng: np.resize(rates, (count, 1)))}
    problem = fx.Problem((s.laplace + s.c * (s.u - 3) * s.v) * dx, s.u, inputs=inputs)
    assert np.allclose(problem.solve({"c": [rates[-1:]]})["u"], 3, rtol=1e-4)
