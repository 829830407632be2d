"""The fastest solvers that we could set up for batches of three time-dependent problems.

Each is written for its own equation and works in float32. It assembles and factorises once,
beforehand, and none of that is timed. A call returns ``(batch, steps, dofs)`` results: whole
fields, or if ``brief`` only what a user would keep. ``families`` gives each kind of solver, with
its settings from the cheapest to the most accurate.
"""

from collections.abc import Callable, Sequence
from functools import partial

import basix.ufl
import numpy as np
import scipy.linalg
import scipy.sparse as sp
import torch
import ufl
from dolfinx import fem
from dolfinx.fem.petsc import assemble_matrix
from torch import Tensor

from benchmarks.blocks import WIDTH, Factors, Mumps, Sparse
from benchmarks.time_loops import RollOuts, TimeLoop
from fxpils.core.spaces import Fields
from scripts import burgers, heat_sink, shedding

Solver = Callable[[RollOuts, bool], Fields]
Families = dict[str, dict[str, Solver]]


def _matrix(form: ufl.Form) -> sp.csr_array:
    matrix = assemble_matrix(fem.form(form))
    matrix.assemble()
    return sp.csr_array(matrix.getValuesCSR()[::-1], matrix.getSize())


def _block(values: Tensor) -> Tensor:
    """Up to ``WIDTH`` roll-outs' values along the last axis, repeated to fill it."""
    return values[..., torch.arange(WIDTH) % values.shape[-1]].float()


def _by_roll_out(histories: Fields, count: int) -> Fields:
    return {name: values.permute(2, 0, 1)[:count] for name, values in histories.items()}


def _frozen(run: Callable, matrix: sp.sparray, sweeps: Sequence[int]) -> Families:
    inverses = {"Frozen LU, own kernel": Factors(matrix), "Frozen LU, MUMPS": Mumps(matrix)}
    return {
        name: {f"sweeps: {count}": partial(run, inverse, count) for count in sweeps}
        for name, inverse in inverses.items()
    }


class HeatSink:
    """Backward Euler from the ambient, by a few sweeps with one matrix for all temperatures.

    Conduction is linear in Kirchhoff's potential, ∫k dT, which is taken at the nodes. The power
    may jump at any step, and the chip follows within one, so longer steps are far off.
    """

    def __init__(self, loop: TimeLoop) -> None:
        V, T, T_old = loop.space, loop.unknowns["T"], loop.inputs["T_old"]
        (F,), v = loop.forms, ufl.TestFunction(V)
        T.x.array[:] = T_old.x.array[:] = heat_sink.AMBIENT
        loop.inputs["power"].value = 1.0
        self._load = -torch.tensor(fem.assemble_vector(fem.form(F)).array).float()[:, None]
        mass = -_matrix(ufl.derivative(F, T_old))
        film = _matrix(ufl.derivative(ufl.Form(F.integrals_by_type("exterior_facet")), T))
        distances = np.linalg.norm(V.tabulate_dof_coordinates() - heat_sink.JUNCTION, axis=1)
        self._junction = int(distances.argmin())

        tags, rises = F.integrals_by_type("cell")[0].subdomain_data(), np.linspace(0, 150)
        laplacian = ufl.dot(ufl.grad(ufl.TrialFunction(V)), ufl.grad(v))
        self._materials, self._jacobian = [], mass + film
        for tag, (_, k, exponent) in enumerate(heat_sink.MATERIALS.values(), 2):
            stiffness = _matrix(laplacian * ufl.dx(tag, subdomain_data=tags))
            nodes = np.flatnonzero(stiffness.diagonal())
            conductivity = k * ((heat_sink.AMBIENT + rises) / 300) ** exponent
            potential = np.polynomial.Polynomial.fit(rises, conductivity, 3).convert().integ()
            self._materials.append(
                (torch.from_numpy(nodes), potential.coef, Sparse(stiffness[:, nodes]))
            )
            self._jacobian += conductivity.mean() * stiffness
        self._mass, self._film = Sparse(mass), Sparse(film)

    def families(self) -> Families:
        return _frozen(self._run, self._jacobian, (1, 2, 3))

    def _steady_residual(self, rise: Tensor, power: Tensor) -> Tensor:
        residual = (self._film @ rise).addcmul_(self._load, power, value=-1)
        for nodes, coefficients, stiffness in self._materials:
            local = rise.index_select(0, nodes)
            potential = coefficients[-1] * local
            for coefficient in coefficients[-2:0:-1]:
                potential.add_(coefficient).mul_(local)
            residual += stiffness @ potential
        return residual

    def _run(self, solve: Callable, sweeps: int, given: RollOuts, brief: bool) -> Fields:
        name, kept = ("junction", [self._junction]) if brief else ("T", slice(None))
        rise = torch.zeros(len(self._load), WIDTH)
        history = torch.empty(given.steps, *rise[kept].shape)
        for power, result in zip(_block(given.per_step["power"].mT), history, strict=True):
            drop = solve(self._steady_residual(rise, power))
            for _ in range(sweeps - 1):
                drop += solve(self._steady_residual(rise - drop, power).sub_(self._mass @ drop))
            rise -= drop
            torch.add(rise[kept], heat_sink.AMBIENT, out=result)
        return _by_roll_out({name: history}, len(given))


class Shedding:
    """BDF2 from rest: an extrapolated guess, and sweeps with the Jacobian of one steady flow.

    A cell's Courant number reaches about 4, which rules out explicit convection, and the scheme's
    own error in time, about 1 % of the frequency, rules out other steps.
    """

    START = 20, 12
    """The flow starts with a jolt. For so many steps it takes so many sweeps."""

    def __init__(self, loop: TimeLoop) -> None:
        (u, p), V, dx = loop.unknowns.values(), loop.space, ufl.dx(degree=4)
        rest = {name: torch.zeros(1, u.x.array.size) for name in ("u1", "u2")}
        # This wake is as long as a shedding one's mean. Extra viscosity keeps the sweeps stable.
        loop(RollOuts(rest | {"Re": torch.tensor([[25.0]])}, 40, {}), ["u"])
        loop.inputs["Re"].value = 50.0
        oseen, gradient = (_matrix(ufl.derivative(loop.forms[0], f)) for f in (u, p))
        jacobian, linear = (
            sp.block_array([[a, gradient], [gradient.T, None]], format="csr") for a in (oseen, None)
        )

        trial, v = ufl.TrialFunction(V), ufl.TestFunction(V)
        self._mass = Sparse(_matrix(ufl.dot(trial, v) / (2 * shedding.DT) * dx))
        self._viscous = Sparse(_matrix(ufl.inner(ufl.grad(trial), ufl.grad(v)) * dx))
        element = basix.ufl.quadrature_element("triangle", (2,), degree=4)
        w = ufl.TestFunction(fem.functionspace(V.mesh, element))
        weights = fem.assemble_vector(fem.form((w[0] + w[1]) * dx)).array
        weighted = [_matrix(ufl.dot(x, w) * dx) for x in (trial, trial.dx(0), trial.dx(1))]
        self._at_points = [Sparse(sp.diags_array(1 / weights) @ x) for x in weighted]
        self._integrate, self._linear = Sparse(weighted[0].T), Sparse(linear)

        self._size, self._boundary = u.x.array.size, torch.zeros(jacobian.shape[0], 1)
        free = np.ones(jacobian.shape[0])
        for bc in loop.bcs:
            dofs = bc.dof_indices()[0].copy()
            free[dofs], self._boundary[dofs, 0] = 0, torch.tensor(u.x.array[dofs]).float()
        mask = sp.diags_array(free)
        self._jacobian = mask @ jacobian @ mask + sp.diags_array(1 - free)
        self._free, drag = torch.tensor(free).float()[:, None], loop.reactions["drag"]
        entries = np.full(len(drag.dofs), drag.factor), (drag.dofs % 2, drag.dofs)
        total = sp.csr_array(entries, (2, len(free)))
        self._force, self._force_change = Sparse(total), Sparse(total @ jacobian)

    def families(self) -> Families:
        return _frozen(self._run, self._jacobian, (2, 3, 4, 6))

    def _residual(self, state: Tensor, past: Tensor, viscosity: Tensor) -> Tensor:
        u, residual = state[: self._size], self._linear @ state
        value, along, across = ((matrix @ u).view(-1, 2, WIDTH) for matrix in self._at_points)
        convection = along.mul_(value[:, :1]).addcmul_(across, value[:, 1:])
        momentum = residual[: self._size].addcmul_(self._viscous @ u, viscosity)
        momentum.add_(self._mass @ past.add(u, alpha=3)).add_(self._integrate @ convection)
        return residual

    def _run(self, solve: Callable, sweeps: int, given: RollOuts, brief: bool) -> Fields:
        viscosity, size = shedding.DIAMETER / _block(given.inputs["Re"].T), self._size
        last = before = torch.zeros(len(self._free), WIDTH)
        forces = torch.empty(given.steps, 2, WIDTH)
        states = torch.empty(0 if brief else given.steps, *last.shape)
        for step in range(given.steps):
            past, starting = before[:size].sub(last[:size], alpha=4), step < self.START[0]
            if starting:
                state = torch.addcmul(self._boundary, last, self._free)
            else:
                state = last.lerp(before, -1)
            for _ in range(self.START[1] if starting else sweeps):
                residual = self._residual(state, past, viscosity)
                correction = solve(residual * self._free)
                state -= correction
            forces[step] = self._force @ residual - self._force_change @ correction
            last, before = state, last
            if not brief:
                states[step] = state
        fields = {} if brief else {"u": states[:, :size], "p": states[:, size:]}
        return _by_roll_out(fields | {"drag": forces[:, :1], "lift": forces[:, 1:]}, len(given))


Basis = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""The values and the slopes of periodic functions at some points, ``(points, functions)``."""


def fourier(modes: int, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    k = 2 * np.pi * np.arange(1, modes + 1)
    cosines, sines = np.cos(np.outer(x, k)), np.sin(np.outer(x, k))
    return np.hstack([cosines, sines]), np.hstack([-k * sines, k * cosines])


def lagrange(cells: int, degree: int, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    cell, local = np.divmod(x * cells, 1)
    values, slopes = basix.ufl.element("P", "interval", degree).tabulate(1, local[:, None])
    dofs = (degree * cell.astype(int)[:, None] + [0, degree, *range(1, degree)]) % (cells * degree)
    tables = np.zeros((2, len(x), cells * degree))
    tables[:, np.arange(len(x))[:, None], dofs] = values, cells * slopes
    return tables[0], tables[1]


class Burgers:
    """Galerkin's method in the Laplacian's eigenvectors, by dense products on the whole batch.

    Steps are exponential Adams–Bashforth ones. At these sizes a product is faster than an FFT.
    """

    def __init__(self, loop: TimeLoop) -> None:
        self._x = loop.space.tabulate_dof_coordinates()[:, 0]

    def families(self) -> Families:
        return {
            "Quartic elements": {f"{n} cells": self._elements(n, 4) for n in (4, 6, 8, 10, 12, 16)},
            "Fourier modes": {f"{n} modes": self._spectral(n) for n in (6, 8, 10, 12, 16, 24)},
        }

    def _elements(self, cells: int, degree: int) -> Solver:
        points, weights = basix.make_quadrature(basix.CellType.interval, 3 * degree - 1)
        x = (np.arange(cells)[:, None] + points[:, 0]).ravel() / cells
        return self._solver(partial(lagrange, cells, degree), x, np.tile(weights, cells) / cells)

    def _spectral(self, modes: int) -> Solver:
        x = np.arange(3 * modes + 1) / (3 * modes + 1)
        return self._solver(partial(fourier, modes), x, np.full_like(x, x[1]))

    def _solver(self, basis: Basis, points: np.ndarray, weights: np.ndarray) -> Solver:
        values, slopes = basis(points)
        squares, modes = scipy.linalg.eigh(*((weights * x.T) @ x for x in (slopes, values)))
        z = np.maximum(burgers.VISCOSITY * burgers.DT * squares, 1e-6)
        nodal, flux = basis(self._x)[0] @ modes, burgers.DT / 2 * weights[:, None] * slopes @ modes
        decay, first, second = np.exp(-z), -np.expm1(-z) / z, (np.expm1(-z) + z) / z**2
        arrays = np.linalg.pinv(nodal).T, nodal.T, (values @ modes).T, flux, decay, first, second
        fit, nodal, at_points, flux, decay, first, second = (
            torch.tensor(x).float() for x in arrays
        )
        both = first + second

        def run(given: RollOuts, brief: bool) -> Fields:
            state = given.inputs["u_old"].float() @ fit
            rate = (state @ at_points).square_() @ flux
            history = torch.empty(1 if brief else given.steps, *state.shape)
            # The rate a step before the start, to first order.
            ahead = decay * state + first * rate
            before = 2 * rate - (ahead @ at_points).square_() @ flux
            for step in range(given.steps):
                state = torch.mul(decay, state, out=history[step % len(history)])
                state.addcmul_(both, rate).addcmul_(second, before, value=-1)
                before, rate = rate, (state @ at_points).square_() @ flux
            return {"u": (history @ nodal).transpose(0, 1)}

        return run
