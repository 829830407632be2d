"""Integrals and point location on plain nodes, against DOLFINx."""

import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

from fxpils.core.cells import laplacian, transfer
from fxpils.forms.spaces import layout_of, mesh_nodes

KINDS = ["interval", "triangle", "quadrilateral", "tetrahedron", "hexahedron"]


def sheared(kind, n):
    cell = mesh.CellType[kind]
    if kind == "interval":
        domain = mesh.create_unit_interval(MPI.COMM_SELF, n)
    elif kind in KINDS[1:3]:
        domain = mesh.create_unit_square(MPI.COMM_SELF, n, n, cell)
    else:
        domain = mesh.create_unit_cube(MPI.COMM_SELF, n, n, n, cell)
    x = domain.geometry.x
    x[:, 0] = 1e3 + x[:, 0] ** 2 + x[:, 0] + 0.3 * x[:, 1]
    return domain


def field(domain, degree):
    u = fem.Function(fem.functionspace(domain, ("P", degree)))
    return u, layout_of("u", u).parts[0].nodes


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_the_laplacian_is_that_of_dolfinx(kind, degree):
    u, nodes = field(domain := sheared(kind, 2), degree)
    u.x.array[:] = values = np.random.default_rng(0).random(len(nodes.points))
    exact = fem.assemble_scalar(fem.form(ufl.grad(u) ** 2 * ufl.dx(degree=6)))
    assert values @ laplacian(mesh_nodes(domain), nodes) @ values == pytest.approx(exact, rel=1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_a_transfer_keeps_what_the_space_holds(kind):
    coarse = sheared(kind, 3)
    (_, old), (_, new) = field(coarse, 2), field(sheared(kind, 4), 1)

    def quadratic(x):
        return (x[:, 0] - 1e3 - 2 * x[:, -1] * (x.shape[1] > 1)) ** 2

    moved = transfer(mesh_nodes(coarse), old, new) @ quadratic(old.points)
    assert moved == pytest.approx(quadratic(new.points), abs=1e-8)


def test_a_transfer_finds_the_right_cell():
    u, old = field(coarse := sheared("triangle", 3), 1)
    coarse.topology.create_entities(1)
    finer = mesh.refine(coarse)[0]
    u.x.array[:] = np.random.default_rng(0).random(len(old.points))
    w, new = field(finer, 1)
    w.x.array[:] = transfer(mesh_nodes(coarse), old, new) @ u.x.array
    squares = [fem.assemble_scalar(fem.form(ufl.grad(f) ** 2 * ufl.dx)) for f in (u, w)]
    assert squares[1] == pytest.approx(squares[0], rel=1e-8)
