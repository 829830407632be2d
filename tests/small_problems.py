"""Problems small enough for dense linear algebra. They share forms, to spare the compiler."""

from functools import cache

import basix.ufl
import numpy as np
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import fxpils as fx


def box(*cells, size=None, cell=None):
    if len(cells) == 1:
        return mesh.create_unit_interval(MPI.COMM_SELF, *cells)
    create = mesh.create_rectangle if len(cells) == 2 else mesh.create_box
    corners = [np.zeros(len(cells)), np.array(size or [1.0] * len(cells))]
    return create(MPI.COMM_SELF, corners, cells, *([mesh.CellType[cell]] if cell else []))


def clamp(V, where=None, value=None):
    domain, dim = V.mesh, V.mesh.topology.dim - 1
    facets = mesh.locate_entities_boundary(domain, dim, where or (lambda x: x[0] > -1))
    if V.component():
        W = V.collapse()[0]
        return fem.dirichletbc(fem.Function(W), fem.locate_dofs_topological((V, W), dim, facets), V)
    return fem.dirichletbc(value or fem.Function(V), fem.locate_dofs_topological(V, dim, facets))


def left(x):
    return np.isclose(x[0], 0)


@cache
def scalar(*cells, cell=None, size=None, sign=1, flow=0, reaction=0, walls=True, k=None, P=False):
    """sign (-div(k grad u) + flow du/dx + reaction u - f) = 0; ``k`` names a kind of material."""
    domain = box(*cells, size=size, cell=cell)
    V, W = fem.functionspace(domain, ("Lagrange", 1)), fem.functionspace(domain, ("DG", 0))
    u, f, conductivity = fem.Function(V), fem.Function(V), fem.Function(W)
    w, v = ufl.TrialFunction(V), ufl.TestFunction(V)
    s, b, c = (fem.Constant(domain, float(x)) for x in (sign, flow, reaction))
    x = W.tabulate_dof_coordinates()
    squares = (x[:, 0] * 4).astype(int) % 2 + 2 * ((x[:, 1] * 4).astype(int) % 2)
    conductivity.x.array[:] = np.where(squares == 3, 1000, 1) if k == "jump" else 1

    # The source is a divergence, so that it suits pure Neumann conditions too.
    diffusion = conductivity * ufl.dot(ufl.grad(u), ufl.grad(v))
    F = s * (diffusion + b * u.dx(0) * v + c * u * v - f * v.dx(0)) * ufl.dx
    inputs = {"f": fx.GaussianField(f, length=0.3)}
    if k == "groups":
        groups = [np.flatnonzero(squares == 3), np.flatnonzero(squares != 3)]
        inputs["k"] = fx.PerGroup(conductivity, groups, [1, 1], [1000, 2], log=True)
    if k == "materials":
        tiles = (x[:, 0] * 3).astype(int) + 3 * (x[:, 1] * 3).astype(int)
        groups = [np.flatnonzero(tiles == tile) for tile in range(9)]
        inputs["k"] = fx.PerGroup(conductivity, groups, 1, 1000, log=True)
    if k == "smooth":
        inputs["k"] = fx.LogNormalField(conductivity, length=0.3)
    bcs = [clamp(V)] if walls else []
    if walls == "input":
        g = fem.Function(V)
        bcs, inputs["g"] = [clamp(V, value=g)], fx.GaussianField(g, length=0.3)
    form = ufl.dot(ufl.grad(w), ufl.grad(v)) * ufl.dx if P else None
    return fx.Problem(F, u, bcs=bcs, inputs=inputs, P=form)


@cache
def flow(*cells, viscosity=1, sign=-1, reaction=0, size=None, kind="blocks", outlet=False, P=False):
    """Stokes flow. ``kind`` is "blocks", "mixed", "stabilised" or "inertia"."""
    domain = box(*cells, size=size)
    velocity = basix.ufl.element("P", "triangle", 1 if kind == "stabilised" else 2, shape=(2,))
    pressure = basix.ufl.element("P", "triangle", 1)
    V, Q = fem.functionspace(domain, velocity), fem.functionspace(domain, pressure)
    f = fem.Function(V)
    if kind == "mixed":
        W = fem.functionspace(domain, basix.ufl.mixed_element([velocity, pressure]))
        unknown, V = fem.Function(W), W.sub(0)
        (u, p), (v, q) = ufl.split(unknown), ufl.TestFunctions(W)
    else:
        unknown = u, p = [fem.Function(V, name="u"), fem.Function(Q, name="p")]
        v, q = ufl.TestFunction(V), ufl.TestFunction(Q)
    nu, s, c = (fem.Constant(domain, float(x)) for x in (viscosity, sign, reaction))
    momentum = nu * ufl.inner(ufl.grad(u), ufl.grad(v)) - p * ufl.div(v) + ufl.dot(c * u - f, v)
    continuity = s * q * ufl.div(u)
    if kind == "stabilised":
        h = fem.Constant(domain, 1 / cells[0])
        continuity += s * h**2 / (12 * nu) * ufl.dot(ufl.grad(p), ufl.grad(q))
    if kind == "inertia":
        momentum += ufl.dot(ufl.grad(u) * u, v)
    F = [momentum * ufl.dx, continuity * ufl.dx]
    form = None
    if P:
        laplacian = nu * ufl.inner(ufl.grad(ufl.TrialFunction(V)), ufl.grad(v)) * ufl.dx
        form = [[laplacian, None], [None, ufl.TrialFunction(Q) * q / nu * ufl.dx]]
    walls = (lambda x: left(x) | np.isclose(x[1] * (1 - x[1]), 0)) if outlet else None
    return fx.Problem(
        F[0] + F[1] if kind == "mixed" else F,
        unknown,
        bcs=[clamp(V, walls)],
        inputs={"f": fx.GaussianField(f, length=0.3)},
        P=form,
    )


@cache
def beam(*cells):
    domain = box(*cells, size=(cells[0] / cells[1], 1.0))
    V = fem.functionspace(domain, ("Lagrange", 1, (2,)))
    u, f, v = fem.Function(V), fem.Function(V), ufl.TestFunction(V)
    stress = 2e11 * (ufl.sym(ufl.grad(u)) + ufl.div(u) * ufl.Identity(2))
    F = (ufl.inner(stress, ufl.grad(v)) - ufl.dot(f, v)) * ufl.dx
    return fx.Problem(F, u, bcs=[clamp(V, left)], inputs={"f": fx.GaussianField(f, length=1)})


def taylor_hood(cells, cell_type=mesh.CellType.triangle):
    grid = mesh.create_unit_square(MPI.COMM_SELF, cells, cells, cell_type)
    V, Q = (fem.functionspace(grid, e) for e in [("Lagrange", 2, (2,)), ("Lagrange", 1)])
    grid.topology.create_connectivity(1, 2)
    return V, Q, fem.locate_dofs_topological(V, 1, mesh.exterior_facet_indices(grid.topology))


def stokes_blocks(V, Q, f, viscosity=1.0):
    u, p = fem.Function(V, name="u"), fem.Function(Q, name="p")
    v, q = ufl.TestFunction(V), ufl.TestFunction(Q)
    momentum = (
        viscosity * ufl.inner(ufl.grad(u), ufl.grad(v)) - p * ufl.div(v) - ufl.dot(f, v)
    ) * ufl.dx
    return [momentum, -q * ufl.div(u) * ufl.dx], [u, p]


def draw(problem, count=2, seed=0):
    """Random states and inputs, in float64."""
    generator = torch.Generator().manual_seed(seed)
    solution = {
        name: torch.randn(count, layout.size, generator=generator, dtype=torch.float64)
        for name, layout in problem.signature.unknowns.items()
    }
    return solution, problem.sample(count, seed=seed, dtype=torch.float64)


def hessian_spectrum(loss, inputs=None):
    """The eigenvalues of a linear problem's loss, without Dirichlet dofs and null space."""
    problem, signature = loss.problem, loss.problem.signature
    x = torch.cat([torch.eye(signature.size), torch.zeros(1, signature.size)]).double()
    inputs = inputs or draw(problem, 1)[1]
    loss.per_sample(signature.unstack(x.requires_grad_()), inputs).sum().backward()
    constraints = signature.constraints.values()
    free = np.concatenate([c.free for c in constraints])
    hessian = (x.grad[:-1] - x.grad[-1]).numpy()[np.ix_(free, free)]
    nullity = sum(c.gauge.modes.matrix.shape[1] for c in constraints if c.gauge)
    return np.linalg.eigvalsh(hessian)[nullity:]


def dense_condition(loss, inputs=None):
    eigenvalues = hessian_spectrum(loss, inputs)
    assert eigenvalues[0] > 0
    return eigenvalues[-1] / eigenvalues[0]
