"""Time schemes, each as a problem and as the loop that a DOLFINx script would have."""

from types import SimpleNamespace

import basix.ufl
import numpy as np
import scipy.sparse.linalg
import ufl
from dolfinx import fem, la, mesh
from mpi4py import MPI
from ufl import div, dot, dx, grad, inner

import fxpils as fx

DT = 0.05


def newton(F, u, bcs=()):
    """What solves ``F = 0`` in place, with DOLFINx's assembly alone."""
    residual, jacobian = fem.form(F), fem.form(ufl.derivative(F, u))

    def solve():
        for bc in bcs:
            bc.set(u.x.array)
        for _ in range(30):
            r = fem.assemble_vector(residual)
            r.scatter_reverse(la.InsertMode.add)
            for bc in bcs:
                bc.set(r.array, alpha=0.0)
            matrix = fem.assemble_matrix(jacobian, bcs=list(bcs)).to_scipy().tocsc()
            step = scipy.sparse.linalg.spsolve(matrix, r.array)
            u.x.array[:] -= step
            if np.abs(step).max() < 1e-13:
                return
        raise AssertionError("Newton's method has not converged.")

    return solve


def interpolated(expression, space):
    """What returns the present dofs of an expression."""
    compiled = fem.Expression(expression, space.element.interpolation_points)

    def dofs():
        function = fem.Function(space)
        function.interpolate(compiled)
        return function.x.array.copy()

    return dofs


def line(*names):
    """Linear elements on an interval, held at its left end."""
    grid = mesh.create_unit_interval(MPI.COMM_SELF, 8)
    V = fem.functionspace(grid, ("Lagrange", 1))
    left = fem.locate_dofs_geometrical(V, lambda x: np.isclose(x[0], 0))
    functions = {name: fem.Function(V, name=name) for name in ("u", *names)}
    constants = {name: fem.Constant(grid, 0.0) for name in ("c", "load", "t")}
    bcs = [fem.dirichletbc(0.0, left, V)]
    return SimpleNamespace(grid=grid, V=V, w=ufl.TestFunction(V), bcs=bcs, **functions, **constants)


def bdf2(horizon=8, **history):
    """Heat conduction that depends on the temperature, under a history of power."""
    s = line("u1", "u2")
    rate = (3 * s.u - 4 * s.u1 + s.u2) / (2 * DT)
    F = ((rate - s.load) * s.w + s.c * (1 + s.u**2) * dot(grad(s.u), grad(s.w))) * dx
    inputs = {
        "u1": fx.SineSeries(s.u1, modes=2, amplitude=0.2),
        "u2": fx.Same(s.u2, "u1"),
        "c": fx.Uniform(s.c, 0.5, 2),
        "load": fx.History(fx.Uniform(s.load, 0, 3), **history),
    }
    options = {"feedback": {"u1": "u", "u2": "u1"}, "outputs": {"heat": s.u * dx}}

    def loop(u1, c, load):
        s.u1.x.array[:] = s.u2.x.array[:] = u1
        s.c.value, solve = c, newton(F, s.u, s.bcs)
        for s.load.value in load:
            solve()
            s.u2.x.array[:], s.u1.x.array[:] = s.u1.x.array, s.u.x.array
            yield {"u": s.u.x.array.copy()}

    return fx.Problem(F, s.u, s.bcs, inputs, horizon=horizon, **options), loop


def newmark():
    """A string at rest, shaken by a force that is written with the time."""
    s = line("u1", "v1", "a1")
    a = 4 * (s.u - s.u1 - DT * s.v1) / DT**2 - s.a1
    v = s.v1 + DT * (a + s.a1) / 2
    F = ((a - ufl.sin(9 * (s.t + DT))) * s.w + s.c * dot(grad(s.u), grad(s.w))) * dx
    inputs = {"u1": s.u1, "v1": s.v1, "a1": s.a1, "t": s.t, "c": fx.Uniform(s.c, 0.5, 2)}
    feedback = {"u1": s.u, "v1": v, "a1": "a", "t": s.t + DT}

    def loop(c, steps):
        s.c.value, solve = c, newton(F, s.u, s.bcs)
        velocity, acceleration = interpolated(v, s.V), interpolated(a, s.V)
        for _ in range(steps):
            solve()
            s.v1.x.array[:], s.a1.x.array[:] = velocity(), acceleration()
            s.u1.x.array[:] = s.u.x.array
            s.t.value += DT
            yield {"u": s.u.x.array.copy(), "a": s.a1.x.array.copy(), "next_t": [s.t.value.item()]}

    return fx.Problem(F, s.u, s.bcs, inputs, outputs={"a": a}, feedback=feedback, horizon=8), loop


def plasticity():
    """A tapered bar with linear hardening, under a cycle of its body force."""
    s, modulus, hardening = line(), 10.0, 4.0
    Q = fem.functionspace(s.grid, basix.ufl.quadrature_element("interval", degree=2))
    strain, slip = fem.Function(Q), fem.Function(Q)
    trial = modulus * (s.u.dx(0) - strain)
    excess = ufl.max_value(abs(trial) - 0.3 - hardening * slip, 0) / (modulus + hardening)
    flow = excess * ufl.sign(trial)
    area = 1 + ufl.SpatialCoordinate(s.grid)[0]
    F = (area * (trial - modulus * flow) * s.w.dx(0) - s.load * s.w) * dx(degree=2)
    cycle = fx.History(fx.Uniform(s.load, -1, 1), kinds=("ramps", "smooth"), start=0)
    inputs = {"strain": strain, "slip": slip, "load": cycle}
    feedback = {"strain": strain + flow, "slip": slip + excess}

    def loop(load):
        solve = newton(F, s.u, s.bcs)
        new_strain, new_slip = interpolated(strain + flow, Q), interpolated(slip + excess, Q)
        for s.load.value in load:
            s.u.x.array[:] *= 0.5  # Or Newton's method would start on the yield surface.
            solve()
            strain.x.array[:], slip.x.array[:] = new_strain(), new_slip()
            yield {"u": s.u.x.array.copy(), "next_slip": slip.x.array.copy()}

    return fx.Problem(F, s.u, s.bcs, inputs, feedback=feedback, horizon=16), loop


def pressure_correction(cells=3, horizon=6):
    """The incremental scheme of the FEniCSx tutorial, for a channel with a pulsing inflow."""
    grid = mesh.create_unit_square(MPI.COMM_SELF, cells, cells)
    V, Q = fem.functionspace(grid, ("P", 2, (2,))), fem.functionspace(grid, ("P", 1))
    tentative, u, u1, inflow = (fem.Function(V, name=n) for n in ("tentative", "u", "u1", "g"))
    p, p1, nu = fem.Function(Q, name="p"), fem.Function(Q), fem.Constant(grid, 0.1)
    v, q = ufl.TestFunction(V), ufl.TestFunction(Q)
    inflow.interpolate(lambda x: [4 * x[1] * (1 - x[1]) * (x[0] < 0.5), 0 * x[0]])
    walls = fem.locate_dofs_geometrical(V, lambda x: np.isclose(x[0] * x[1] * (1 - x[1]), 0))
    outlet = fem.locate_dofs_geometrical(Q, lambda x: np.isclose(x[0], 1))
    bcs = [[fem.dirichletbc(inflow, walls)], [fem.dirichletbc(0.0, outlet, Q)], []]
    momentum = (tentative - u1) / DT + grad(tentative) * u1 + grad(p1)
    F = [
        (dot(momentum, v) + nu * inner(grad(tentative), grad(v))) * dx,
        (dot(grad(p - p1), grad(q)) + div(tentative) * q / DT) * dx,
        dot(u - tentative + DT * grad(p - p1), v) * dx,
    ]
    unknowns, inputs = [tentative, p, u], {"u1": u1, "p1": p1, "nu": fx.Uniform(nu, 0.05, 0.2)}

    def loop(viscosity, steps):
        nu.value, solves = viscosity, list(map(newton, F, unknowns, bcs, strict=True))
        for _ in range(steps):
            for solve in solves:
                solve()
            u1.x.array[:], p1.x.array[:] = u.x.array, p.x.array
            yield {f.name: f.x.array.copy() for f in unknowns}

    feedback = {"u1": "u", "p1": "p"}
    return fx.Problem(F, unknowns, bcs, inputs, feedback=feedback, horizon=horizon), loop
