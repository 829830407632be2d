"""Constants that a problem leaves undetermined."""

import basix.ufl
import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from small_problems import stokes_blocks, taylor_hood
from test_problem import newton_by_dolfinx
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


def test_weak_storage_is_no_null_space_at_map_coordinates(square):
    s = square(8, (50, 50), 5e6)
    F = (s.laplace + 1e-9 * (s.u - s.c) * s.v) * dx
    problem = fx.Problem(F, s.u, inputs={"c": fx.Uniform(s.c, 90, 110)})
    assert np.allclose(problem.solve({"c": 100.0})["u"], 100, rtol=1e-6)


@pytest.mark.parametrize("cell", ["triangle", "quadrilateral"])
def test_a_constant_is_found_at_a_high_degree_far_from_the_origin(cell):
    corners = [(5e6, 5e6), (5e6 + 7, 5e6 + 0.3)]
    grid = mesh.create_rectangle(MPI.COMM_SELF, corners, (3, 3), mesh.CellType[cell])
    V = fem.functionspace(grid, ("Lagrange", 5))
    u, v, c = fem.Function(V), ufl.TestFunction(V), fem.Constant(grid, 1.0)
    F = (dot(grad(u), grad(v)) - c * v.dx(0)) * dx
    solution = fx.Problem(F, u, inputs={"c": fx.Uniform(c, 1, 2)}).solve({"c": 1.0})
    assert np.allclose(solution["u"][0], V.tabulate_dof_coordinates()[:, 0] - 5e6 - 3.5, atol=1e-5)


@pytest.mark.parametrize("gap, unit", [(0, 1), (0.5, 1), (-40, 1), (0.5, 1e-20), (-40, 1e20)])
def test_contact_that_is_open_at_first_holds_the_body(square, gap, unit):
    s, side = square(), -1 if gap < 0 else 1
    wall, sign = fem.Constant(s.mesh, float(gap * unit)), fem.Constant(s.mesh, float(side))
    F = (s.laplace - s.c * s.v) * dx + 100 * sign * ufl.max_value(sign * (s.u - wall), 0) * s.v * ds
    problem = fx.Problem(F, s.u, inputs={"c": fx.Uniform(s.c, -unit, unit)})
    solution = problem.solve({"c": side * unit})["u"][0] / unit
    s.c.value, wall.value, s.u.x.array[:] = side, gap, gap + side
    assert np.allclose(solution, newton_by_dolfinx(F, s.u, []))


def test_a_reaction_in_one_sample_of_ten_is_no_null_space(square):
    s = square()
    inputs = {"c": fx.Sampled(s.c, lambda count, rng: 1.0 * (np.arange(count)[:, None] % 10 == 9))}
    problem = fx.Problem((s.laplace + s.c * (s.u - 3) * s.v) * dx, s.u, inputs=inputs)
    assert np.allclose(problem.solve({"c": 1.0})["u"], 3)
