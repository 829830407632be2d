"""Small problems with every kind of input, and untrained operators for them."""

import functools

import basix.ufl
import numpy as np
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import fxpils as fx
from fxpils.training.start import operator_to_train

HIDDEN = ("dolfinx", "ufl", "basix", "ffcx", "petsc4py", "mpi4py", "gmsh")


def hiding(*names):
    """The start of a program in which these packages seem not to be installed."""
    return f"""
import sys
class Hide:
    def find_spec(self, name, *_):
        if name in {names!r}:
            raise ModuleNotFoundError(f"No module named {{name}}", name=name)
sys.meta_path.insert(0, Hide())
"""


def square(n=4, shuffled=False):
    domain = mesh.create_unit_square(MPI.COMM_SELF, n, n)
    if not shuffled:
        return domain
    rng, x = np.random.default_rng(0), domain.geometry.x[:, :2]
    order = rng.permutation(len(x))
    cells = rng.permuted(rng.permutation(np.argsort(order)[domain.geometry.dofmaps[0]]), axis=1)
    element = basix.ufl.element("P", "triangle", 1, shape=(2,))
    return mesh.create_mesh(MPI.COMM_SELF, cells, ufl.Mesh(element), x[order])


def spaces(domain):
    scalar = basix.ufl.element("P", "triangle", 1)
    vector = basix.ufl.element("P", "triangle", 2, shape=(2,))
    elements = {"g": ("P", 2), "f": ("DG", 1), "b": ("P", 1, (2,))}
    elements["m"] = basix.ufl.mixed_element([vector, scalar])
    return {name: fem.functionspace(domain, element) for name, element in elements.items()}


@functools.cache
def diffusion(n=4, shuffled=False):
    """Dirichlet data, a discontinuous, a vector and a mixed field, and two Constants."""
    domain = square(n, shuffled)
    W = spaces(domain)
    g, f, b, m = (fem.Function(space) for space in W.values())
    u, v = fem.Function(W["g"], name="u"), ufl.TestFunction(W["g"])
    E, c = fem.Constant(domain, 2e11), fem.Constant(domain, np.ones(2))
    source = f + ufl.dot(b, c) + m[0] + m[1] + m[2]
    F = (E / 1e11 * ufl.inner(ufl.grad(u), ufl.grad(v)) - source * v) * ufl.dx
    left = fem.locate_dofs_geometrical(W["g"], lambda x: np.isclose(x[0], 0))
    inputs = {name: fx.GaussianField(w, 0.3) for name, w in zip(W, (g, f, b, m), strict=True)}
    inputs |= {"E": fx.Uniform(E, 1e11, 3e11), "c": fx.Uniform(c, -1, 1)}
    return fx.Problem(F, u, [fem.dirichletbc(g, left)], inputs)


@functools.cache
def heat(strongest=0.1):
    """A time step with a heater."""
    V = fem.functionspace(square(), ("P", 2))
    u, old, v = fem.Function(V, name="u"), fem.Function(V), ufl.TestFunction(V)
    power = fem.Constant(V.mesh, 0.0)
    F = ((u - old - power) * v + 0.01 * ufl.inner(ufl.grad(u), ufl.grad(v))) * ufl.dx
    inputs = {"old": fx.GaussianField(old, 0.5), "power": fx.Uniform(power, -0.1, strongest)}
    return fx.Problem(F, u, inputs=inputs, feedback={"old": "u"}, horizon=3)


@functools.cache
def flow():
    """Enclosed Navier–Stokes flow in a mixed element, whose pressure needs a gauge."""
    W = spaces(square(6))["m"]
    V = W.sub(0).collapse()[0]
    w, f, nu = fem.Function(W, name="w"), fem.Function(V), fem.Constant(W.mesh, 0.1)
    (u, p), (v, q) = ufl.split(w), ufl.TestFunctions(W)
    F = nu * ufl.inner(ufl.grad(u), ufl.grad(v)) + ufl.dot(ufl.grad(u) * u - f, v)
    F -= p * ufl.div(v) + q * ufl.div(u)
    walls = fem.locate_dofs_geometrical(
        (W.sub(0), V), lambda x: np.isclose(x[0] * x[1] * (1 - x[0]) * (1 - x[1]), 0)
    )
    inputs = {"f": fx.GaussianField(f, 0.3), "nu": fx.LogUniform(nu, 0.02, 0.2)}
    return fx.Problem(F * ufl.dx, w, [fem.dirichletbc(fem.Function(V), walls, W.sub(0))], inputs)


def untrained(problem, make=lambda problem: fx.LatticeNet(problem, width=8, depth=1)):
    """Random weights, all of which affect the result."""
    torch.manual_seed(0)
    network = make(problem)
    with torch.no_grad():
        for weight in network.parameters():
            weight += 0.05 * torch.randn_like(weight)
    return fx.Operator(network, problem.signature, problem.scales)


def surveyed(problem, *make):
    """The same, with the proportion and the limits that a run would give it."""
    operator = operator_to_train(problem, untrained(problem, *make).model)
    operator.set_limits(problem.discrete)
    return operator
