"""Forms that were written after the default recipe was settled, to see how far it carries."""

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import div, dot, grad, inner, sym

import fxpils as fx
from benchmarks.problems import SCRIPTS

MESHES = SCRIPTS.parent / "meshes"
dx = ufl.dx(degree=4)


def _strip(length: float, cells: tuple[int, int]) -> mesh.Mesh:
    return mesh.create_rectangle(MPI.COMM_SELF, [(0, 0), (length, 1)], cells)


def _side(domain: mesh.Mesh, axis: int, at: float) -> np.ndarray:
    return mesh.locate_entities_boundary(domain, 1, lambda x: np.isclose(x[axis], at))


def _on(domain: mesh.Mesh, facets: np.ndarray) -> ufl.Measure:
    return ufl.ds(1, domain=domain, subdomain_data=mesh.meshtags(domain, 1, facets, 1), degree=4)


def _held(V: fem.FunctionSpace, facets: np.ndarray, value: float = 0.0) -> fem.DirichletBC:
    values = fem.Constant(V.mesh, np.full(V.value_shape, value))
    return fem.dirichletbc(values, fem.locate_dofs_topological(V, 1, facets), V)


def incompressible() -> fx.Problem:
    """A rubber cantilever with Poisson's ratio 0.4999, in displacement and pressure."""
    strip = _strip(4, (48, 12))
    V, Q = fem.functionspace(strip, ("P", 2, (2,))), fem.functionspace(strip, ("P", 1))
    u, p, v, q = (
        fem.Function(V, name="u"),
        fem.Function(Q, name="p"),
        *map(ufl.TestFunction, (V, Q)),
    )
    shear, load = fem.Function(Q), fem.Constant(strip, np.zeros(2))
    momentum = (2 * shear * inner(sym(grad(u)), grad(v)) - p * div(v)) * dx
    momentum -= dot(load, v) * _on(strip, _side(strip, 0, 4))
    inputs = {
        "shear": fx.LogNormalField(shear, length=1, median=1e6, sigma=0.3),
        "load": fx.Uniform(load, -1e3, 1e3),
    }
    volume = -(div(u) + p / (5000 * shear)) * q * dx
    return fx.Problem([momentum, volume], [u, p], [_held(V, _side(strip, 0, 0))], inputs)


def contact() -> fx.Problem:
    """A block pressed onto a rigid parabola of any position and curvature, by a penalty."""
    strip = _strip(2, (40, 16))
    V, x = fem.functionspace(strip, ("P", 2, (2,))), ufl.SpatialCoordinate(strip)
    u, v = fem.Function(V, name="u"), ufl.TestFunction(V)
    depth, centre, curvature = (fem.Constant(strip, 1.0) for _ in range(3))
    stress = 7.7e10 * (2 * sym(grad(u)) + 1.5 * div(u) * ufl.Identity(2))
    overlap = ufl.max_value(depth - curvature * (x[0] - centre) ** 2 / 2 - u[1], 0)
    F = inner(stress, grad(v)) * dx - 2e13 * overlap * v[1] * _on(strip, _side(strip, 1, 0))
    inputs = {
        "depth": fx.Uniform(depth, 1e-3, 1e-2),
        "centre": fx.Uniform(centre, 0.7, 1.3),
        "curvature": fx.LogUniform(curvature, 0.02, 0.1),
    }
    return fx.Problem(F, u, [_held(V, _side(strip, 1, 1))], inputs)


def shear_thinning() -> fx.Problem:
    """A Carreau fluid that creeps past a cylinder, at any flow rate and power-law index."""
    domain = fx.read_mesh(MESHES / "channel.geo", size=0.04)
    V, Q = fem.functionspace(domain.mesh, ("P", 2, (2,))), fem.functionspace(domain.mesh, ("P", 1))
    u, p, v, q = (
        fem.Function(V, name="u"),
        fem.Function(Q, name="p"),
        *map(ufl.TestFunction, (V, Q)),
    )
    index, pressure = fem.Constant(domain.mesh, 0.5), fem.Constant(domain.mesh, 1.0)
    rate = sym(grad(u))
    viscosity = (1 + 2 * inner(rate, rate)) ** ((index - 1) / 2)
    momentum = (2 * viscosity * inner(rate, grad(v)) - p * div(v)) * dx
    momentum -= pressure * v[0] * domain.ds("inlet")
    inputs = {"index": fx.Uniform(index, 0.4, 1), "pressure": fx.LogUniform(pressure, 5, 200)}
    return fx.Problem(
        [momentum, -q * div(u) * dx], [u, p], [_held(V, domain.facets("walls"))], inputs
    )


def saturation() -> fx.Problem:
    """The electromagnet with iron that saturates, from far below the knee to far above it."""
    domain = fx.read_mesh(MESHES / "magnet.geo")
    V, cells = (fem.functionspace(domain.mesh, e) for e in [("P", 2), ("DG", 0)])
    A, v, iron = fem.Function(V, name="A"), ufl.TestFunction(V), fem.Function(cells)
    iron.x.array[domain.cells("yoke", "armature", "shield")] = 1
    current, knee = fem.Constant(domain.mesh, 1e6), fem.Constant(domain.mesh, 1.5)
    permeability = 1 + iron * 3000 / (1 + (dot(grad(A), grad(A)) / knee**2) ** 4)
    F = dot(grad(A), grad(v)) / (4e-7 * np.pi * permeability) * domain.dx()(degree=4)
    F += current * v * domain.dx("coil out") - current * v * domain.dx("coil in")
    inputs = {"current": fx.LogUniform(current, 1e6, 1e8), "knee": fx.Uniform(knee, 0.8, 1.4)}
    return fx.Problem(F, A, [_held(V, domain.facets("outer"))], inputs)


def thermoelastic() -> fx.Problem:
    """A clamped steel strip with a random heat source, which its underside carries away."""
    strip = _strip(5, (50, 10))
    V, S = fem.functionspace(strip, ("P", 2, (2,))), fem.functionspace(strip, ("P", 2))
    u, T, v, s = (
        fem.Function(V, name="u"),
        fem.Function(S, name="T"),
        *map(ufl.TestFunction, (V, S)),
    )
    source = fem.Function(fem.functionspace(strip, ("P", 1)))
    stress = 7.7e10 * (
        2 * sym(grad(u)) + (1.5 * div(u) - 6.5 * 1.2e-5 * (T - 293)) * ufl.Identity(2)
    )
    F = [inner(stress, grad(v)) * dx, (45 * dot(grad(T), grad(s)) - source * s) * dx]
    bcs = [_held(V, _side(strip, 0, 0)), _held(S, _side(strip, 1, 0), 293.0)]
    return fx.Problem(
        F, [u, T], bcs, {"source": fx.LogNormalField(source, 0.7, median=3e3, sigma=0.7)}
    )


FORMS = {
    f.__name__: f for f in (incompressible, contact, shear_thinning, saturation, thermoelastic)
}
