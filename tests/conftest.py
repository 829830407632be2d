"""What the test files share."""

from types import SimpleNamespace

import numpy as np
import pytest
import ufl
from dolfinx import fem, jit, mesh
from mpi4py import MPI


@pytest.fixture(autouse=True, scope="session")
def unoptimised_kernels():
    """The meshes are tiny, so compiling a kernel takes far longer than running it."""
    with pytest.MonkeyPatch.context() as patch:
        flags = (["-O0", "-g0"], "")
        patch.setitem(jit.DOLFINX_DEFAULT_JIT_OPTIONS, "cffi_extra_compile_args", flags)
        yield


@pytest.fixture(scope="session")
def square():
    """Makes linear elements on a rectangle, with the usual names; ``wall`` holds u at zero."""

    def make(cells=6, size=(1.0, 1.0), origin=0.0):
        grid = mesh.create_unit_square(MPI.COMM_SELF, cells, cells)
        V = fem.functionspace(grid, ("Lagrange", 1))
        left, right = (
            fem.locate_dofs_geometrical(V, lambda x, at=at: np.isclose(x[0], at)) for at in (0, 1)
        )
        grid.geometry.x[:, :2] = origin + grid.geometry.x[:, :2] * size
        u, v = fem.Function(V), ufl.TestFunction(V)
        return SimpleNamespace(
            mesh=grid,
            V=V,
            u=u,
            v=v,
            f=fem.Function(V),
            k=fem.Function(V),
            c=fem.Constant(grid, 1.0),
            laplace=ufl.dot(ufl.grad(u), ufl.grad(v)),
            left=left,
            right=right,
            wall=fem.dirichletbc(0.0, np.union1d(left, right), V),
        )

    return make
