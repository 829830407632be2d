"""Problems and networks that train in a moment. As a script, it has the shared command line."""

import itertools

import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import fxpils as fx


def diffusion(cells=6, source=1.0, nonlinear=False, transient=False):
    """Diffusion with a random load, or a time step of it from a random state."""
    return on_mesh(
        mesh.create_unit_square(MPI.COMM_SELF, cells, cells), source, nonlinear, transient
    )


def on_mesh(square, source=1.0, nonlinear=False, transient=False):
    V = fem.functionspace(square, ("Lagrange", 1))
    u, f, v = fem.Function(V, name="u"), fem.Function(V), ufl.TestFunction(V)
    square.topology.create_connectivity(1, 2)
    wall = fem.locate_dofs_topological(V, 1, mesh.exterior_facet_indices(square.topology))
    reaction = u + u**3 if nonlinear else u
    load = fem.Constant(square, float(source)) * f
    F = (0.05 * ufl.inner(ufl.grad(u), ufl.grad(v)) + (reaction - load) * v) * ufl.dx
    return fx.Problem(
        F,
        u,
        bcs=[fem.dirichletbc(0.0, wall, V)],
        inputs={"f": fx.SineSeries(f, modes=2)},
        feedback={"f": "u"} if transient else None,
        horizon=3,
    )


def network(problem):
    """The default network at its smallest, with the same weights every time."""
    import torch

    with torch.random.fork_rng():
        torch.manual_seed(0)
        return fx.LatticeNet(problem, shape=(4, 4), width=8, depth=1, rank=4)


def at_step(model, step, action):
    """The model, which calls ``action`` in its ``step``-th training step."""
    import torch

    steps = itertools.count(1)

    def hook(module, inputs):
        if module.training and torch.is_grad_enabled() and next(steps) == step:
            action()

    model.register_forward_pre_hook(hook)
    return model


if __name__ == "__main__":
    fx.main(diffusion)
