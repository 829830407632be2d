"""Time a batch of residuals with their gradient, against a loop of DOLFINx assemblies.

    OMP_NUM_THREADS=1 python benchmarks/residual.py

Both sides compute r(u) and Jᵀr for each sample on one thread: fxpils in float32, and DOLFINx in
float64 from kernels built with ``-O3 -march=native``, without forming J.
"""

import time
from collections.abc import Callable

import basix.ufl
import numpy as np
import torch
import tyro
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import div, dot, dx, exp, grad, inner, sym

from fxpils.fem.forms import discretize, fix_quadrature
from fxpils.fem.spaces import Coefficient, values_of

Case = tuple[ufl.Form, dict[str, Coefficient]]


def functions(domain: mesh.Mesh, element: object) -> tuple:
    """An unknown, its test function and a piecewise linear coefficient."""
    V, K = fem.functionspace(domain, element), fem.functionspace(domain, ("Lagrange", 1))
    return fem.Function(V), ufl.TestFunction(V), fem.Function(K)


def unstructured(domain: mesh.Mesh) -> mesh.Mesh:
    """Move the nodes a little, so that no two cells share their geometry."""
    x = domain.geometry.x[:, : domain.geometry.dim]
    x += np.random.default_rng(0).uniform(-1e-3, 1e-3, x.shape)
    return domain


def reaction_diffusion() -> Case:
    domain = mesh.create_unit_square(MPI.COMM_SELF, 128, 128, mesh.CellType.quadrilateral)
    u, v, k = functions(domain, ("Lagrange", 1))
    return (exp(k) * inner(grad(u), grad(v)) + u**3 * v) * dx, {"u": u, "k": k}


def darcy() -> Case:
    domain = unstructured(mesh.create_unit_square(MPI.COMM_SELF, 64, 64))
    u, v, k = functions(domain, ("Lagrange", 1))
    return (exp(k) * inner(grad(u), grad(v)) - v) * dx, {"u": u, "k": k}


def navier_stokes() -> Case:
    domain = unstructured(mesh.create_unit_square(MPI.COMM_SELF, 32, 32))
    velocity = basix.ufl.element("Lagrange", "triangle", 2, shape=(2,))
    pressure = basix.ufl.element("Lagrange", "triangle", 1)
    w, test, _ = functions(domain, basix.ufl.mixed_element([velocity, pressure]))
    (u, p), (v, q), nu = ufl.split(w), ufl.split(test), fem.Constant(domain, 1.0)
    F = (nu * inner(grad(u), grad(v)) + dot(grad(u) * u, v) - p * div(v) - q * div(u)) * dx
    return F, {"u": w, "nu": nu}


def elasticity() -> Case:
    domain = unstructured(mesh.create_unit_cube(MPI.COMM_SELF, 18, 18, 18))
    u, v, modulus = functions(domain, ("Lagrange", 1, (3,)))
    stress = modulus * (0.77 * sym(grad(u)) + 0.58 * div(u) * ufl.Identity(3))
    return inner(stress, sym(grad(v))) * dx, {"u": u, "modulus": modulus}


def best_time(run: Callable[[], np.ndarray], repeats: int) -> tuple[float, np.ndarray]:
    result, times = run(), []
    for _ in range(repeats):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return min(times), result


def compare(case: Callable[[], Case], batch: int, repeats: int) -> None:
    F, varying = case()
    F, u = fix_quadrature(F), varying["u"]
    fields = {name: torch.rand(batch, values_of(x).size) for name, x in varying.items()}
    batched = discretize(F, varying)

    def together() -> np.ndarray:
        solution = fields["u"].detach().requires_grad_()
        residual = batched(fields | {"u": solution})
        return torch.autograd.grad(residual, solution, residual.detach())[0].numpy()

    r, gradient = fem.Function(u.function_space), np.zeros(fields["u"].shape)
    adjoint = ufl.derivative(ufl.action(F, r), u, ufl.TestFunction(u.function_space))
    options = {"cffi_extra_compile_args": ["-O3", "-march=native"]}
    residual_form, adjoint_form = fem.form([F, adjoint], jit_options=options)
    samples = {name: values.double().numpy() for name, values in fields.items()}

    def one_by_one() -> np.ndarray:
        gradient[:] = 0
        for i in range(batch):
            for name, coefficient in varying.items():
                values_of(coefficient)[:] = samples[name][i]
            r.x.array[:] = 0
            fem.assemble_vector(r.x.array, residual_form)
            fem.assemble_vector(gradient[i], adjoint_form)
        return gradient

    (ours, actual), (theirs, expected) = (
        best_time(together, repeats),
        best_time(one_by_one, repeats),
    )
    difference = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    print(
        f"| {case.__name__} | {u.x.array.size} | {1e3 * theirs:.1f} | {1e3 * ours:.1f} "
        f"| {theirs / ours:.1f} | {difference:.0e} |"
    )


def main(batch: int = 16, repeats: int = 10) -> None:
    """Print a table of the best processor time in some repeats."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| Form | Unknowns | DOLFINx, ms | fxpils, ms | Ratio | Relative difference |")
    print("|---|---|---|---|---|---|")
    for case in (reaction_diffusion, darcy, navier_stokes, elasticity):
        compare(case, batch, repeats)


if __name__ == "__main__":
    tyro.cli(main)
