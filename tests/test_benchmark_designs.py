"""The judging of designs on new meshes, and the search for the lightest bracket, at tiny sizes."""

import importlib

import numpy as np
import pytest
import torch

import fxpils as fx
from benchmarks import designs, remeshed
from benchmarks.problems import SCRIPTS, from_script

pytestmark = pytest.mark.filterwarnings("ignore::fxpils.TrainingWarning")


def judge(name, coarse, refinement, steps):
    problem = from_script(name, refinement=coarse)
    operator = steps and fx.train(problem, steps=steps, batch=4, test_samples=0, quiet=True)
    return designs.Judge(name, problem, operator, refinement)


def single(**values):
    return {name: torch.as_tensor(x).double().reshape(1, -1) for name, x in values.items()}


@pytest.fixture(scope="module")
def plate():
    return judge("plate", 0.25, 1.0, steps=20)


def test_errors_are_relative_to_each_row():
    exact = np.array([[3.0, 4.0], [10.0, 0.0]])
    assert designs.percentages(np.array([[3, 4.05], [10.3, 0]]), exact) == "2.00 / 3.00"


def test_a_new_mesh_gives_the_published_concentration_factor(plate):
    peak = plate.remeshed(single(radius=0.015, along=0, across=0))[0, 0]
    assert peak * 0.7 / 1e8 == pytest.approx(designs.concentration_factor(0.3), rel=0.015)


def test_a_poor_operator_is_told_apart_from_its_mesh(plate):
    _, work = plate.values("random designs:", plate.random(1))
    total, operator, meshes = (float(work[k].split()[0]) for k in ("Total", "Operator", "Meshes"))
    assert meshes < 0.1 < operator == pytest.approx(total, abs=meshes + 0.02)


def test_gradients_and_differences_are_along_the_same_directions(plate):
    inner = plate.inner(2)
    slopes = plate.differences(lambda x: plate.predicted(x).numpy(force=True), inner, 1e-3)
    ours = plate.gradients(inner)
    assert ours[..., 1] == pytest.approx(slopes[..., 1], abs=0.01 * np.abs(slopes[..., 1]).max())


def test_a_spline_gives_the_drag_of_the_moved_mesh_and_of_the_cylinder():
    obstacle = judge("obstacle_design", 0.7, 1.0, steps=0)
    design = obstacle.random(1)
    assert obstacle.moved(design) == pytest.approx(obstacle.remeshed(design), rel=3e-3)
    cylinder = single(outline=0 * design["outline"], Re=20)
    assert obstacle.remeshed(cylinder) == pytest.approx(designs.CYLINDER_DRAG, rel=2e-3)


def test_the_lightest_bracket_is_confirmed_by_a_solve(tmp_path, monkeypatch):
    bracket = judge("bracket_design", 0.5, 0.5, steps=200)
    bracket.operator.save(tmp_path)
    monkeypatch.syspath_prepend(SCRIPTS)
    script, force = importlib.import_module("optimise"), (0, 300, -1500)
    report = script.optimise(tmp_path, limit=1.8e8, force=force, refinement=0.5)
    assert report["Peak stress, predicted (MPa)"] == pytest.approx(180, rel=1e-3)
    assert report["Peak stress, solved (MPa)"] == pytest.approx(180, rel=0.2)

    grid = bracket.random(64) | single(force=force)
    results = bracket.operator(grid, only=["stress", "mass"])
    allowed = results["mass"][results["stress"].amax(dim=1) < 1.8e8]
    assert report["Mass, predicted (g)"] < 1e3 * allowed.min()

    found = {n: report[f"{n.capitalize()} (mm)"] / 1e3 for n in ("thickness", "fillet", "hole")}
    plain = remeshed.bracket_design(bracket.problem, single(**found, force=force), 0.5)
    assert report["Peak stress, solved (MPa)"] == pytest.approx(plain["stress"] / 1e6, rel=0.03)
    with pytest.raises(SystemExit, match="Raise the limit"):
        script.lightest(bracket.operator, force, 1e7)
