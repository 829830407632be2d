"""The time-dependent scripts, and the benchmark's own solvers, against DOLFINx's time loops."""

import functools

import numpy as np
import pytest
import torch

from benchmarks import transient
from benchmarks.time_cases import CASES, developed_wake
from benchmarks.time_loops import RollOuts

pytestmark = pytest.mark.filterwarnings("ignore:Setting the shape")  # In DOLFINx's block assembly.
SMALL = {
    "heat_sink": {"refinement": 0.2, "horizon": 6},
    "burgers": {"horizon": 10},
    "shedding": {"refinement": 0.3, "horizon": 24},
    "wave": {"cells": 5, "horizon": 6},
    "plasticity": {"refinement": 0.3, "horizon": 12},
}


@functools.cache
def solved(name):
    case = CASES[name](name, **SMALL[name])
    given = case.judged()[-2:]
    return case, given, case.reference(given, None)


def distance(ours, exact, rest=0.0):
    return max(float((ours[n] - x).abs().max() / (x - rest).abs().max()) for n, x in exact.items())


def trajectory(case, given):
    steps = case.problem.trajectory(given.inputs, given.steps, given.per_step)
    return {name: torch.stack([step[name] for step in steps], dim=1) for name in case.names}


@pytest.mark.parametrize("name", SMALL)
def test_a_trajectory_is_that_of_the_independent_loop(name):
    case, given, exact = solved(name)
    # Burgers' reference is the equation's solution, from which the scheme's differs.
    bound = 1e-4 if name == "burgers" else 1e-5
    assert distance(trajectory(case, given), exact, case.rest) < bound


def test_the_bar_yields_and_keeps_its_plastic_strain():
    case, given, _ = solved("plasticity")
    pull = 2.5e-4 * torch.tensor([0.01, 0.25, 0.5, 0.75, 1, 0.75, 0.5], dtype=torch.float64)
    cycle = RollOuts(given[:1].inputs, len(pull), {"pull": pull[:, None, None]})
    ours = trajectory(case, cycle)
    assert distance(ours, case.reference(cycle, None)) < 1e-5
    force = ours["force"].flatten()
    assert force[4] < 0.4 * force[0] / 0.01 and force[-1] < 0
    assert float(force[4] - force[5]) == pytest.approx(25 * float(force[0]), rel=0.01)


@pytest.mark.parametrize("name", ["heat_sink", "burgers", "shedding"])
def test_the_best_solver_of_each_family_is_accurate(name):
    case, given, exact = solved(name)
    families = case.solvers(case.loop).families()
    assert len(families) == 2
    # Kirchhoff's potential at the nodes is another discretisation, and this mesh is very coarse.
    bound = 1e-2 if name == "heat_sink" else 2e-3
    for settings in families.values():
        best = [*settings.values()][-1]
        whole, brief = best(given, False), best(given, True)
        assert distance(whole, exact, case.rest) < bound
        for key, values in brief.items():
            kept = whole["T"].amax(2, keepdim=True) if key == "junction" else whole[key]
            torch.testing.assert_close(values[-1, -1], kept[-1, -1])


def test_the_rival_is_the_cheapest_that_is_accurate_enough():
    case, given, exact = solved("burgers")

    def judge(solver):
        return case.errors(solver(given, False), exact, given)

    loose, tight = ([name for name, *_ in transient.rivals(case, judge, x)] for x in (100, 0))
    assert loose == ["Quartic elements, 4 cells", "Fourier modes, 6 modes"]
    assert tight == ["Quartic elements, 16 cells", "Fourier modes, 24 modes"]


def test_a_wake_is_measured_after_it_has_developed():
    t = 0.01 * np.arange(800)
    lift = np.minimum(t / 5, 1) * 0.9 * np.sin(2 * np.pi * 2.93 * t) + 0.1
    drag = 3 + np.exp(-3 * t) + 0.05 * np.sin(4 * np.pi * 2.93 * t)
    assert developed_wake(drag, lift) == pytest.approx((0.293, 3, 0.9), rel=1e-3)


def test_a_cached_roll_out_serves_only_its_own_inputs(tmp_path):
    case, given, exact = solved("wave")
    for rows in slice(0, 1), slice(0, 2):
        assert distance(case.reference(given[rows], tmp_path), {"u": exact["u"][rows]}) < 1e-12
    assert len(list(tmp_path.iterdir())) == 2
