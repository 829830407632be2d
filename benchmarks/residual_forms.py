"""The forms of ``benchmarks.residual``, each in UFL and as a pointwise function for TensorMesh."""

from collections.abc import Callable
from typing import Any, NamedTuple

import basix.ufl
import numpy as np
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from torch import Tensor
from ufl import div, dot, dx, exp, grad, inner, sym

from fxpils.forms.assembly import Coefficient

Terms = tuple[Tensor, Tensor | None]


class Case(NamedTuple):
    """A residual in the unknown ``u`` and a coefficient ``k``.

    Attributes:
        form: In UFL.
        varying: Its ``u`` and ``k``.
        terms: From some of ``u``, ``gradu`` and ``k``, the factors of the test function's gradient
            and value.
        order: The number of TensorMesh's quadrature rule that has the form's points.
    """

    form: ufl.Form
    varying: dict[str, Coefficient]
    terms: Callable[..., Terms]
    order: int


def box(cell: str, cells: int, shaken: bool = True) -> mesh.Mesh:
    """A unit square or cube. Shaking the nodes leaves no two cells with the same geometry."""
    kind = mesh.CellType[cell]
    dim = mesh.cell_dim(kind)
    create: Any = mesh.create_unit_square if dim == 2 else mesh.create_unit_cube
    domain = create(MPI.COMM_SELF, *[cells] * dim, kind)
    x = domain.geometry.x[:, :dim]
    x += shaken * np.random.default_rng(0).uniform(-1e-3, 1e-3, x.shape)
    return domain


def functions(domain: mesh.Mesh, degree: int, shape: tuple[int, ...] = ()) -> tuple:
    """An unknown, its test function and a scalar coefficient of the same degree."""
    V, K = (fem.functionspace(domain, ("Lagrange", degree, s)) for s in (shape, ()))
    return fem.Function(V), ufl.TestFunction(V), fem.Function(K)


def reaction_diffusion(cells: int = 128) -> Case:
    u, v, k = functions(box("quadrilateral", cells, shaken=False), 1)
    form = (exp(k) * inner(grad(u), grad(v)) + u**3 * v) * dx(degree=6)
    return Case(form, {"u": u, "k": k}, lambda u, gradu, k: (k.exp()[..., None] * gradu, u**3), 4)


def darcy(cells: int = 64) -> Case:
    u, v, k = functions(box("triangle", cells), 1)
    form = (exp(k) * inner(grad(u), grad(v)) - v) * dx(degree=4)

    def terms(gradu: Tensor, k: Tensor) -> Terms:
        return k.exp()[..., None] * gradu, -torch.ones_like(k)

    return Case(form, {"u": u, "k": k}, terms, 4)


def navier_stokes(cells: int = 32) -> Case:
    domain = box("triangle", cells)
    velocity = basix.ufl.element("Lagrange", "triangle", 2, shape=(2,))
    pressure = basix.ufl.element("Lagrange", "triangle", 1)
    W = fem.functionspace(domain, basix.ufl.mixed_element([velocity, pressure]))
    w, nu = fem.Function(W), fem.Constant(domain, 1.0)
    (u, p), (v, q) = ufl.split(w), ufl.TestFunctions(W)
    integrand = nu * inner(grad(u), grad(v)) + dot(grad(u) * u, v) - p * div(v) - q * div(u)

    def terms(u: Tensor, gradu: Tensor, k: Tensor) -> Terms:
        shear, identity = gradu[..., :2, :], torch.eye(2, dtype=u.dtype)
        stress = k[..., None, None] * shear - u[..., 2, None, None] * identity
        source = torch.cat([(shear * u[..., None, :2]).sum(-1), -_trace(shear)[..., 0]], -1)
        return torch.nn.functional.pad(stress, (0, 0, 0, 1)), source

    return Case(integrand * dx(degree=5), {"u": w, "k": nu}, terms, 5)


def elasticity(cells: int = 18) -> Case:
    u, v, k = functions(box("tetrahedron", cells), 1, (3,))
    stress = k * (0.77 * sym(grad(u)) + 0.58 * div(u) * ufl.Identity(3))

    def terms(gradu: Tensor, k: Tensor) -> Terms:
        pressure = _trace(gradu) * (0.58 * torch.eye(3, dtype=k.dtype))
        return k[..., None, None] * (0.385 * (gradu + gradu.mT) + pressure), None

    return Case(inner(stress, sym(grad(v))) * dx(degree=1), {"u": u, "k": k}, terms, 1)


def p_laplacian(cells: int = 48) -> Case:
    u, v, k = functions(box("triangle", cells), 2)
    form = (k + inner(grad(u), grad(u))) ** 0.75 * inner(grad(u), grad(v)) * dx(degree=4)

    def terms(gradu: Tensor, k: Tensor) -> Terms:
        return ((k + gradu.square().sum(-1)) ** 0.75)[..., None] * gradu, None

    return Case(form, {"u": u, "k": k}, terms, 4)


def neo_hookean(cells: int = 12) -> Case:
    u, v, k = functions(box("hexahedron", cells), 1, (3,))
    F = ufl.Identity(3) + 0.01 * grad(u)  # Random nodal values then turn no cell inside out.
    stress = k * F + (1.5 * ufl.ln(ufl.det(F)) - k) * ufl.inv(F).T

    def terms(gradu: Tensor, k: Tensor) -> Terms:
        F, k = torch.eye(3, dtype=k.dtype) + 0.01 * gradu, k[..., None, None]
        cofactor = torch.linalg.cross(F.roll(-1, -2), F.roll(1, -2))
        volume = (F[..., :1, :] * cofactor[..., :1, :]).sum(-1, keepdim=True)
        return k * F + (1.5 * volume.log() - k) / volume * cofactor, None

    return Case(inner(stress, grad(v)) * dx(degree=3), {"u": u, "k": k}, terms, 2)


def minimal_surface(cells: int = 96) -> Case:
    u, v, k = functions(box("quadrilateral", cells), 1)
    form = inner(grad(u), grad(v)) / ufl.sqrt(k + inner(grad(u), grad(u))) * dx(degree=3)

    def terms(gradu: Tensor, k: Tensor) -> Terms:
        return (k + gradu.square().sum(-1)).rsqrt()[..., None] * gradu, None

    return Case(form, {"u": u, "k": k}, terms, 2)


def burgers(cells: int = 80) -> Case:
    u, v, k = functions(box("triangle", cells), 1, (2,))
    form = (k * inner(grad(u), grad(v)) + dot(grad(u) * u, v)) * dx(degree=2)

    def terms(u: Tensor, gradu: Tensor, k: Tensor) -> Terms:
        return k[..., None, None] * gradu, (gradu * u[..., None, :]).sum(-1)

    return Case(form, {"u": u, "k": k}, terms, 2)


def _trace(x: Tensor) -> Tensor:
    return x.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]


CASES: dict[str, Callable[..., Case]] = {
    "Reaction–diffusion, Q1": reaction_diffusion,
    "Darcy, P1": darcy,
    "Navier–Stokes, Taylor–Hood": navier_stokes,
    "Elasticity, P1 in 3D": elasticity,
    "p-Laplacian, P2": p_laplacian,
    "Neo-Hookean, Q1 in 3D": neo_hookean,
    "Minimal surface, Q1": minimal_surface,
    "Burgers, P1 vector": burgers,
}
