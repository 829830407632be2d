"""Default runs judged as an engineer would: by stresses, fluxes and the worst sample.

Each run has a process of its own, and its time counts everything from building the problem to the
last step. Errors are relative, in %, as "mean / worst" over the first test samples, and for a
temperature relative to its rise. DOLFINx computes the stresses of prediction and reference.
"""

import runpy
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tyro
import ufl
from dolfinx import fem, mesh

import fxpils as fx
from benchmarks import untuned
from benchmarks.measure import in_new_process, print_table
from benchmarks.problems import SCRIPTS as FOLDER
from benchmarks.problems import errors_of_rises, from_script
from fxpils.core import batches
from fxpils.core.spaces import Fields

SCRIPTS: dict[str, dict[str, Any]] = {
    "elasticity": {},
    "beam": {},
    "heated_cavity": {},
    "cavity": {"reynolds": (10, 2000)},
    "magnet": {},
    "two_phase_darcy": {},
    "mixed_darcy": {},
    "magnet_3d": {},
    "scattering": {},
    "unit_cell": {},
}
NUSSELT = {1e3: 1.118, 1e4: 2.243, 1e5: 4.519, 1e6: 8.800}
"""The mean Nusselt numbers of de Vahl Davis (1983), by the Rayleigh number."""


def hooke(u: fem.Function, E: fem.Function) -> ufl.core.expr.Expr:
    strain = ufl.sym(ufl.grad(u))
    return E / 1.3 * (strain + 0.75 * ufl.tr(strain) * ufl.Identity(3))


def neo_hooke(u: fem.Function, E: fem.Function) -> ufl.core.expr.Expr:
    F = ufl.Identity(3) + ufl.grad(u)
    volume = ufl.det(F)
    return E / 2.6 * (F * F.T + (1.5 * ufl.ln(volume) - 1) * ufl.Identity(3)) / volume


def stress_errors(
    law: Callable, problem: fx.Problem, inputs: Fields, *solutions: Fields
) -> dict[str, np.ndarray]:
    """Those of the Cauchy stress and of its von Mises value, in L² and at the latter's peak."""
    V = problem.unknowns["u"].function_space
    pair, E = [fem.Function(V), fem.Function(V)], fem.Function(fem.functionspace(V.mesh, ("P", 1)))
    stresses = [law(u, E) for u in pair]
    mises = [ufl.sqrt(1.5 * ufl.inner(ufl.dev(s), ufl.dev(s))) for s in stresses]
    nodal = fem.Function(fem.functionspace(V.mesh, ("DG", 1)))
    peaks = [fem.Expression(m, nodal.function_space.element.interpolation_points) for m in mises]
    forms = [
        [fem.form(ufl.inner(x, x) * ufl.dx(degree=4)) for x in (ours - exact, exact)]
        for ours, exact in (stresses, mises)
    ]
    rows = []
    for sample, modulus in enumerate(inputs["E"]):
        E.x.array[:], highest = modulus, []
        for u, solution, peak in zip(pair, solutions, peaks, strict=True):
            u.x.array[:] = solution["u"][sample]
            nodal.interpolate(peak)
            highest.append(nodal.x.array.max())
        squares = [fem.assemble_scalar(a) / fem.assemble_scalar(b) for a, b in forms]
        rows.append([*np.sqrt(squares), abs(highest[0] / highest[1] - 1)])
    return dict(zip(("stress", "von Mises", "its peak"), np.transpose(rows), strict=True))


def nusselt_errors(problem: fx.Problem, operator: fx.Operator) -> dict[str, np.ndarray]:
    """Those of the hot wall's heat flux for a uniform temperature, against the published ones."""
    T = problem.unknowns["T"]
    square = T.function_space.mesh
    wall = mesh.meshtags(square, 1, mesh.locate_entities(square, 1, lambda x: x[0] < 1e-9), 1)
    flux = problem.functional(-T.dx(0) * ufl.ds(1, subdomain_data=wall))
    inputs = {"Ra": list(NUSSELT), "hot": 0.5}
    numbers = flux(operator(inputs), inputs).numpy()
    return {"Nusselt number": np.abs(numbers / list(NUSSELT.values()) - 1)}


def measure(name: str, seed: int, samples: int) -> dict[str, Any]:
    start = time.perf_counter()
    problem = from_script(name, **SCRIPTS[name]) if name in SCRIPTS else untuned.FORMS[name]()
    operator = fx.train(problem, seed=seed, test_samples=0, quiet=True)
    seconds = time.perf_counter() - start

    inputs, signature = batches.concatenate(problem.test_batches(samples)), problem.signature
    ours, exact = (problem.checked(f(inputs), inputs)[0] for f in (operator, problem.solve))
    errors: dict[str, Any] = errors_of_rises(problem, ours, exact)
    if law := {"elasticity": hooke, "beam": neo_hooke}.get(name):
        errors |= stress_errors(law, problem, inputs, ours, exact)
    if name == "heated_cavity":
        errors |= nusselt_errors(problem, operator)
    if name == "unit_cell":
        report = runpy.run_path(str(FOLDER / "unit_cell.py"))["stiffness_errors"]
        errors["stiffness"] = report(problem, operator, samples)
    return {
        "Problem": name,
        "Unknowns": signature.size,
        "Seed": seed,
        "Solves": problem.survey().responses.solves,
        "Steps": operator.metrics["steps"],
        "Seconds": round(seconds),
        "Errors": "; ".join(
            f"{k} {100 * e.mean():.2f} / {100 * e.max():.2f}" for k, e in errors.items()
        ),
    }


def main(
    names: tuple[str, ...] = (*SCRIPTS, *untuned.FORMS),
    /,
    seeds: tuple[int, ...] = (0, 1),
    samples: int = 64,
) -> None:
    """Train and judge scripts, and forms that the recipe was not tuned on.

    Args:
        names: The problems.
        seeds: The seeds.
        samples: The number of test samples.
    """

    def rows() -> Iterator[dict[str, Any]]:
        for name in names:
            yield from (in_new_process(measure, name, seed, samples) for seed in seeds)

    print_table(rows())


if __name__ == "__main__":
    tyro.cli(main)
