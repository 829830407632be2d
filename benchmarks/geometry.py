"""Local errors where a mesh resolves what a lattice cannot.

The problem is -div(exp(k) grad u) = f with quadratic elements, random fields k and f, and u = 0
on a part of the boundary. Errors are relative, in the L² norm of u and of its gradient, over the
whole domain and over the cells near the difficult place. Squares are summed over the samples
before dividing, because in a small region a single sample's solution can be nearly zero.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
import tyro
import ufl
from dolfinx import fem, mesh

import fxpils as fx
from benchmarks.measure import print_table

MESHES = Path(__file__).parent / "meshes"
NEAR: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "plain": lambda x, y: np.hypot(x - 0.43, y - 0.56) < 0.05,
    "graded": lambda x, y: np.hypot(x - 0.43, y - 0.56) < 0.005,
    "slit": lambda x, y: (abs(y - 0.41 - 0.17 * x / 0.7) < 0.02) & (x < 0.72),
    "bodies": lambda x, y: (abs(np.hypot(x - 0.47, y - 0.68) - 0.32) < 0.02) & (y < 0.65),
}


def diffusion(name: str) -> tuple[fx.Problem, fem.FunctionSpace]:
    domain = fx.read_mesh(MESHES / f"{name}.geo")
    V = fem.functionspace(domain.mesh, ("Lagrange", 2))
    u, k, f, v = fem.Function(V, name="u"), fem.Function(V), fem.Function(V), ufl.TestFunction(V)
    F = (ufl.exp(k) * ufl.inner(ufl.grad(u), ufl.grad(v)) - f * v) * ufl.dx(degree=4)
    held = fem.dirichletbc(0.0, fem.locate_dofs_topological(V, 1, domain.facets("held")), V)
    inputs = {"k": fx.GaussianField(k, 0.2, std=0.5), "f": fx.GaussianField(f, 0.15)}
    return fx.Problem(F, u, bcs=[held], inputs=inputs), V


def norms(name: str, V: fem.FunctionSpace) -> dict[str, sp.csr_array]:
    """The matrix of each squared norm."""
    near = fem.Function(fem.functionspace(V.mesh, ("DG", 0)))
    cells = np.arange(len(near.x.array), dtype=np.int32)
    near.x.array[:] = NEAR[name](*mesh.compute_midpoints(V.mesh, 2, cells).T[:2])
    u, v = ufl.TrialFunction(V), ufl.TestFunction(V)
    products = {"u": u * v, "gradient": ufl.inner(ufl.grad(u), ufl.grad(v))}
    return {
        f"{region} {quantity}, %": fem.assemble_matrix(fem.form(w * product * ufl.dx)).to_scipy()
        for region, w in {"Whole": 1, "Near": near}.items()
        for quantity, product in products.items()
    }


def percent(matrix: sp.csr_array, predicted: np.ndarray, exact: np.ndarray) -> float:
    error, size = ((x * (x @ matrix)).sum() for x in (predicted - exact, exact))
    return float(100 * np.sqrt(error / size))


def measure(name: str, steps: int, samples: int) -> dict[str, Any]:
    problem, V = diffusion(name)
    operator = fx.train(problem, steps=steps, test_samples=0, quiet=True)
    inputs = problem.sample(samples, seed=1)
    predicted, exact = (run(inputs)["u"].double().numpy() for run in (operator, problem.solve))
    errors = {label: percent(m, predicted, exact) for label, m in norms(name, V).items()}
    return {"Mesh": name, "Unknowns": problem.signature.size} | errors


def main(meshes: tuple[str, ...] = tuple(NEAR), steps: int = 3000, samples: int = 64) -> None:
    """Train with default settings on each mesh.

    Args:
        meshes: The names of files in benchmarks/meshes.
        steps: The number of training steps.
        samples: The number of unseen samples.
    """
    print_table(measure(name, steps, samples) for name in meshes)


if __name__ == "__main__":
    tyro.cli(main)
