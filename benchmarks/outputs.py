"""What ``only=`` costs against the whole prediction, on a mesh and on a much larger one.

The problem is Navier–Stokes flow past a cylinder, whose shape is fixed, has a varying radius, or
is free. The operator has the default network, is trained for a few steps, which is all the same
for its speed, and is moved to the larger mesh. Inputs are float32, and checked as usual.
"""

import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
import tyro
import ufl
from dolfinx import fem

import fxpils as fx
from benchmarks.measure import print_table, side_by_side

CYLINDER = Path(__file__).parent / "meshes" / "cylinder.geo"
WAKE = [[0.33, 0.2], [0.4, 0.25], [0.6, 0.15], [0.8, 0.2]]

Shape = Literal["fixed", "radius", "free"]


def flow(shape: Shape, refinement: float) -> fx.Problem:
    domain = fx.read_mesh(CYLINDER, parameters={"refinement": refinement})
    V = fem.functionspace(domain.mesh, ("Lagrange", 2, (2,)))
    Q = fem.functionspace(domain.mesh, ("Lagrange", 1))
    u, p, inflow = fem.Function(V, name="u"), fem.Function(Q, name="p"), fem.Function(V)
    v, q, dx = ufl.TestFunction(V), ufl.TestFunction(Q), ufl.dx(degree=4)
    viscosity = fem.Constant(domain.mesh, 0.01)

    stress = viscosity * ufl.grad(u) - p * ufl.Identity(2)
    F = [(ufl.inner(stress, ufl.grad(v)) + ufl.dot(ufl.grad(u) * u, v)) * dx, -q * ufl.div(u) * dx]
    inflow.interpolate(lambda x: (24 * x[1] * (0.41 - x[1]), 0 * x[1]))
    inlet, walls = (fem.locate_dofs_topological(V, 1, domain.facets(g)) for g in ("inlet", "walls"))
    bcs = [fem.dirichletbc(inflow, inlet), fem.dirichletbc(np.zeros(2), walls, V)]

    inputs = {"viscosity": fx.LogUniform(viscosity, 0.005, 0.02)}
    if shape == "radius":
        inputs["radius"] = fx.Uniform(domain.parameter("radius"), 0.04, 0.06)
    if shape == "free":
        inputs["outline"] = fx.BoundedField(domain.boundary_motion("cylinder"), 0.05, -0.01, 0.01)
    drag = -(stress * ufl.FacetNormal(domain.mesh))[0] * domain.ds("cylinder")
    outputs = {"drag": drag, "wake": fx.sensors(u, WAKE), "vorticity": ufl.curl(u)}
    return fx.Problem(F, [u, p], bcs, inputs, outputs=outputs)


def compare(
    problem: fx.Problem, operator: fx.Operator, batch: int, repeats: int
) -> Iterator[dict[str, Any]]:
    """A row for single queries, and one for a batch."""
    asked = {"All": None, "Unknowns": ["u", "p"], "Drag": ["drag"], "Sensors": ["wake"]}
    for size in 1, batch:
        inputs = problem.sample(size, seed=1, dtype=torch.float32)
        runs = {name: partial(operator, inputs, only=only) for name, only in asked.items()}
        times = {f"{name}, ms": 1e3 * time for name, time in side_by_side(runs, repeats).items()}
        yield {"Dofs": problem.signature.size, "Batch": size} | times


def rows(
    shapes: tuple[Shape, ...], refinement: float, growth: float, batch: int, repeats: int
) -> Iterator[dict[str, Any]]:
    for shape in shapes:
        small = flow(shape, refinement)
        with warnings.catch_warnings(action="ignore", category=fx.TrainingWarning):
            operator = fx.train(small, steps=5, test_samples=0, quiet=True)
        for problem in small, flow(shape, refinement * growth**0.5):
            for row in compare(problem, operator.moved(problem), batch, repeats):
                yield {"Shape": shape} | row


def main(
    shapes: tuple[Shape, ...] = get_args(Shape),
    refinement: float = 1.5,
    growth: float = 10.0,
    batch: int = 32,
    repeats: int = 20,
) -> None:
    """Time a call for all results, the unknowns, the drag, and four sensors of the velocity.

    Args:
        shapes: How the cylinder varies.
        refinement: The factor by which the smaller mesh's cells are finer than 30 mm.
        growth: How many times as many cells the larger one has, roughly.
        batch: The number of samples in a batch.
        repeats: The number of timings, of which the median counts.
    """
    print_table(rows(shapes, refinement, growth, batch, repeats))


if __name__ == "__main__":
    tyro.cli(main)
