"""Problems that are built for a given number of unknowns."""

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import fxpils as fx
from benchmarks.problems import from_script
from fxpils.problems.stokes import stokes as stokes_on


def obstacle_size(nodes: float) -> float:
    """The element size that gives the square with a disc about that many quadratic nodes."""
    return (4.33 / nodes) ** 0.5 / (1 - 2.4 / nodes**0.5)


def darcy(unknowns: int) -> fx.Problem:
    """The example script's: a random permeability, and quadratic elements."""
    return from_script("darcy", size=obstacle_size(unknowns))


def stokes(unknowns: int) -> fx.Problem:
    """The paper's, with Taylor–Hood elements."""
    return stokes_on(size=obstacle_size(unknowns / 2.25))


def diffusion(unknowns: int) -> fx.Problem:
    """-div(exp(k) grad u) = 1 in a cube, with linear elements."""
    V = fem.functionspace(_cube(unknowns), ("Lagrange", 1))
    u, k, v = fem.Function(V, name="u"), fem.Function(V), ufl.TestFunction(V)
    F = (ufl.exp(k) * ufl.inner(ufl.grad(u), ufl.grad(v)) - v) * ufl.dx(degree=1)
    wall = fem.dirichletbc(0.0, _floor(V), V)
    return fx.Problem(F, u, bcs=[wall], inputs={"k": fx.GaussianField(k, length=0.3)})


def elasticity(unknowns: int) -> fx.Problem:
    """A cube of varying stiffness that is fixed to the floor, under a body force."""
    cube = _cube(unknowns // 3)
    V = fem.functionspace(cube, ("Lagrange", 1, (3,)))
    u, v = ufl.TrialFunction(V), ufl.TestFunction(V)
    E, force = (
        fem.Function(fem.functionspace(cube, ("Lagrange", 1))),
        fem.Constant(cube, np.ones(3)),
    )
    strain = ufl.sym(ufl.grad(u))
    stress = E / 1.3 * (strain + 0.75 * ufl.tr(strain) * ufl.Identity(3))
    a, L = ufl.inner(stress, ufl.grad(v)) * ufl.dx, ufl.dot(force, v) * ufl.dx
    inputs = {"E": fx.LogNormalField(E, length=0.3, sigma=0.25), "force": fx.Uniform(force, -1, 1)}
    return fx.LinearProblem(a, L, bcs=[fem.dirichletbc(np.zeros(3), _floor(V), V)], inputs=inputs)


def _cube(vertices: int) -> mesh.Mesh:
    cells = int(np.ceil(vertices ** (1 / 3))) - 1
    return mesh.create_unit_cube(MPI.COMM_SELF, cells, cells, cells)


def _floor(V: fem.FunctionSpace) -> np.ndarray:
    return fem.locate_dofs_geometrical(V, lambda x: np.isclose(x[2], 0))
