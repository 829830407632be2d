"""The roll-outs that time steps are judged against. No solver or time loop of fxpils takes part."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from dolfinx import fem
from dolfinx.fem.petsc import NonlinearProblem
from scipy.integrate import solve_ivp

import fxpils as fx
from benchmarks.problems import from_script
from fxpils.core.spaces import Fields
from fxpils.forms.arguments import as_list
from fxpils.forms.assembly import values_of
from fxpils.forms.reactions import Reaction

NEWTON = {
    "snes_rtol": 1e-7,
    "snes_stol": 1e-8,
    "snes_max_it": 200,
    "snes_error_if_not_converged": True,
    "ksp_type": "preonly",
    "pc_type": "lu",
    "pc_factor_mat_solver_type": "mumps",
}


@dataclass
class RollOuts:
    """The arguments of ``rollout``: ``(batch, dofs)`` inputs, ``(steps, batch, dofs)`` per step."""

    inputs: Fields
    steps: int
    per_step: Fields

    def __len__(self) -> int:
        return len(next(iter(self.inputs.values())))

    def __getitem__(self, rows: slice) -> RollOuts:
        inputs = {name: values[rows] for name, values in self.inputs.items()}
        return RollOuts(inputs, self.steps, {n: v[:, rows] for n, v in self.per_step.items()})

    def in_float32(self) -> RollOuts:
        inputs, per_step = (
            {n: v.float() for n, v in x.items()} for x in (self.inputs, self.per_step)
        )
        return RollOuts(inputs, self.steps, per_step)


class TimeLoop:
    """What a script gives to ``fx.Problem``, stepped by DOLFINx's Newton solver.

    Attributes:
        newton: PETSc's options.
        predictor: Values for some states, with which a first solve gives each step its guess.
    """

    def __init__(
        self, F: Any, u: Any, bcs: Sequence = (), inputs: Any = None, **options: Any
    ) -> None:
        self.forms, self.bcs, self._problem = as_list(F), list(bcs), (F, u)
        self.unknowns = {f.name: f for f in as_list(u)}
        self.inputs = {name: getattr(given, "target", given) for name, given in inputs.items()}
        self.feedback, outputs = options["feedback"], options.get("outputs", {})
        self.reactions = {name: x for name, x in outputs.items() if isinstance(x, Reaction)}
        self.newton: dict[str, Any] = dict(NEWTON)
        self.predictor: dict[str, float] = {}
        self._guesses = [f.x.array.copy() for f in self.unknowns.values()]

    @classmethod
    def of(cls, script: str, **keywords: Any) -> TimeLoop:
        with mock.patch.object(fx, "Problem", cls):
            return from_script(script, **keywords)

    @property
    def space(self) -> fem.FunctionSpace:
        """That of the first unknown."""
        return next(iter(self.unknowns.values())).function_space

    def __call__(self, given: RollOuts, names: Sequence[str], cache: Path | None = None) -> Fields:
        """Those unknowns and reactions, ``(batch, steps, dofs)``."""
        rows = [self._cached(given[row : row + 1], names, cache) for row in range(len(given))]
        return {name: torch.from_numpy(np.stack([row[name] for row in rows])) for name in names}

    def _cached(self, given: RollOuts, names: Sequence[str], cache: Path | None) -> Any:
        path = cache and cache / f"{self._fingerprint(given, names)}.npz"
        if path and path.exists():
            return dict(np.load(path))
        steps = [[results[name].copy() for name in names] for results in self._steps(given)]
        history = dict(zip(names, map(np.stack, zip(*steps, strict=True)), strict=True))
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, **history)
        return history

    def _fingerprint(self, given: RollOuts, names: Sequence[str]) -> str:
        forms = [form.signature() for form in self.forms]
        digest = hashlib.sha256(f"{given.steps} {list(names)} {forms}".encode())
        digest.update(self.space.mesh.geometry.x.tobytes())
        for _, values in sorted((given.inputs | given.per_step).items()):
            digest.update(values.numpy().tobytes())
        return digest.hexdigest()[:16]

    def _steps(self, given: RollOuts) -> Iterator[dict[str, np.ndarray]]:
        unknowns, fields = list(self.unknowns.values()), self.unknowns | self.inputs
        newton = NonlinearProblem(
            *self._problem, bcs=self.bcs, petsc_options_prefix="loop_", petsc_options=self.newton
        )
        residual = fem.form(self.forms[0])
        updates = {
            name: fem.Expression(x, self.inputs[name].function_space.element.interpolation_points)
            for name, x in self.feedback.items()
            if not isinstance(x, str)
        }
        following = {name: self.inputs[name].copy() for name in self.feedback}
        for f, guess in zip(unknowns, self._guesses, strict=True):
            f.x.array[:] = guess
        for name, values in given.inputs.items():
            values_of(fields[name])[:] = values[0]

        for step in range(given.steps):
            for name, values in given.per_step.items():
                values_of(fields[name])[:] = values[step, 0]
            for name, value in self.predictor.items():
                kept = fields[name].x.array.copy()
                fields[name].x.array[:] = value
                newton.solve()
                fields[name].x.array[:] = kept
            newton.solve()
            results = {name: f.x.array for name, f in self.unknowns.items()}
            if self.reactions:
                forces = fem.assemble_vector(residual).array
                results |= {name: self._total(x, forces) for name, x in self.reactions.items()}
            yield results
            for name, source in self.feedback.items():
                if name in updates:
                    following[name].interpolate(updates[name])
                else:
                    following[name].x.array[:] = fields[source].x.array
            for name, f in following.items():
                fields[name].x.array[:] = f.x.array

    def _total(self, reaction: Reaction, forces: np.ndarray) -> np.ndarray:
        components = reaction.dofs % self.space.dofmap.index_map_bs
        totals = np.bincount(components, forces[reaction.dofs])[np.unique(components)]
        return reaction.factor * np.atleast_1d(totals[reaction.index])


def spectral_burgers(
    initial: np.ndarray, x: np.ndarray, times: np.ndarray, viscosity: float, points: int = 256
) -> np.ndarray:
    """The converged solution, ``(batch, times, x)``, from its values at equally spaced ``x``."""
    k, order = 2 * np.pi * np.arange(points // 2 + 1), np.argsort(x)[:-1]
    start = np.fft.rfft(initial[:, order], norm="forward")
    start = np.pad(start, [(0, 0), (0, len(k) - start.shape[1])])

    def rate(time: float, modes: np.ndarray) -> np.ndarray:
        modes = modes.reshape(start.shape)
        squares = np.fft.rfft(np.fft.irfft(modes, norm="forward") ** 2, norm="forward")
        return (-0.5j * k * squares - viscosity * k**2 * modes).ravel()

    span = (0, times[-1])
    modes = solve_ivp(rate, span, start.ravel(), "DOP853", times, rtol=1e-9, atol=1e-11).y
    modes = modes.reshape(*start.shape, -1).transpose(0, 2, 1)
    return 2 * (modes @ np.exp(1j * np.outer(k, x))).real - modes[..., :1].real
