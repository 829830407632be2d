"""One design of a script's problem, meshed anew by gmsh and solved by DOLFINx alone."""

import re
import runpy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from dolfinx.fem.petsc import NonlinearProblem

import fxpils as fx
from benchmarks.problems import SCRIPTS
from fxpils.core.spaces import Fields

CENTRE, RADIUS = (0.2, 0.2), 0.05  # of the cylinder that the outline moves from
DIRECT = {"ksp_type": "preonly", "pc_type": "lu", "pc_factor_mat_solver_type": "mumps"}
NEWTON = {"snes_rtol": 1e-7, "snes_error_if_not_converged": True}


@cache
def script(name: str) -> dict[str, Any]:
    return runpy.run_path(str(SCRIPTS / f"{name}.py"))


def plate(problem: fx.Problem, design: Fields, refinement: float) -> dict[str, float]:
    own = script("plate")
    F, u, bcs, outputs = own["elasticity"](_meshed(own["PLATE"], own["RANGES"], design, refinement))
    _solve(F, u, bcs)
    space = fem.functionspace(u.function_space.mesh, ("DG", 1))
    return {"stress": _peak(outputs["stress"], space), "work": _integral(outputs["work"])}


def bracket_design(problem: fx.Problem, design: Fields, refinement: float) -> dict[str, float]:
    own = script("bracket_design")
    domain = _meshed(own["BRACKET"], own["RANGES"], design, refinement)
    force = fem.Constant(domain.mesh, design["force"][0].numpy())
    F, u, bcs, outputs = own["elasticity"](domain, force)
    _solve(F, u, bcs, pc_type="cholesky")
    return {"stress": _peak(*outputs["stress"]), "work": _integral(outputs["work"])}


def obstacle_design(problem: fx.Problem, design: Fields, refinement: float) -> dict[str, float]:
    own = script("obstacle_design")
    domain = _around(own["CHANNEL"], _outline(problem, design), refinement)
    F, (u, p), bcs = own["flow"](domain, fem.Constant(domain.mesh, design["Re"].item()))
    _solve(F, [u, p], bcs)
    pull = fem.Function(u.function_space)
    pull.x.array[
        2 * fem.locate_dofs_topological(u.function_space, 1, domain.facets("obstacle"))
    ] = 1
    return {"drag": -2 * _integral(ufl.action(F[0], pull)) / (own["SPEED"] ** 2 * own["DIAMETER"])}


def _meshed(geometry: Path, ranges: dict, design: Fields, refinement: float) -> fx.Domain:
    dimensions = {name: design[name].item() for name in ranges}
    return fx.read_mesh(geometry, parameters=dimensions | {"refinement": refinement})


def _outline(problem: fx.Problem, design: Fields) -> np.ndarray:
    """The obstacle's nodes in order, moved by the field's definition and not by the library."""
    rays = fx.points(problem, "outline")[0].numpy() - CENTRE
    nodes = np.flatnonzero(np.isclose(np.linalg.norm(rays, axis=1), RADIUS))
    nodes = nodes[np.argsort(np.arctan2(rays[nodes, 1], rays[nodes, 0]))]
    return CENTRE + rays[nodes] * (1 - design["outline"][0].numpy()[nodes, None] / RADIUS)


def _around(channel: Path, outline: np.ndarray, refinement: float) -> fx.Domain:
    """The channel with a closed spline through those points in place of its cylinder."""
    last = 100 + len(outline) - 1
    spline = [f"Point({i}) = {{{x}, {y}, 0}};" for i, (x, y) in enumerate(outline, 100)]
    spline += [f"Spline(100) = {{100:{last}, 100}};", "Curve Loop(100) = {100};"]
    spline += ["Plane Surface(2) = {100};"]
    with TemporaryDirectory() as folder:
        path = Path(folder, "outline.geo")
        path.write_text(re.sub(r"Disk\(2\).*", "\n".join(spline), channel.read_text()))
        return fx.read_mesh(path, parameters={"refinement": refinement})


def _solve(F: Any, u: Any, bcs: list, **options: str) -> None:
    petsc_options = DIRECT | NEWTON | options
    NonlinearProblem(
        F, u, bcs=bcs, petsc_options_prefix="new_", petsc_options=petsc_options
    ).solve()


def _integral(form: ufl.Form) -> float:
    return fem.assemble_scalar(fem.form(form))


def _peak(expression: ufl.core.expr.Expr, space: fem.FunctionSpace) -> float:
    """The largest value at a node, where each has the mean of its cells' values."""
    dofs = space.dofmap.list
    at_nodes = fem.Expression(expression, space.element.interpolation_points)
    values = at_nodes.eval(space.mesh, np.arange(len(dofs), dtype=np.int32))
    return float((np.bincount(dofs.ravel(), values.ravel()) / np.bincount(dofs.ravel())).max())
