"""Files, pictures and test errors on a moving mesh, against DOLFINx on one that really moved."""

import csv
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from xml.etree import ElementTree as ET

import h5py
import meshio
import numpy as np
import pytest
import torch
import ufl
from basix.ufl import quadrature_element
from dolfinx import fem, mesh
from form_checks import make_mesh
from operators import square, surveyed
from ufl import dx, grad, inner

import fxpils as fx
from fxpils.cli.commands import run
from fxpils.files.placement import Placement
from fxpils.files.xdmf import write_xdmf
from fxpils.forms.spaces import layout_of, mesh_nodes
from fxpils.training.outputs import output_metrics


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextmanager
def moved(move, *domains):
    before = [domain.geometry.x.copy() for domain in domains]
    for domain in domains:
        x = domain.geometry.x[:, : domain.geometry.dim]
        x += move(x)
    try:
        yield
    finally:
        for domain, x in zip(domains, before, strict=True):
            domain.geometry.x[:] = x


def integral(integrand):
    return fem.assemble_scalar(fem.form(integrand))


@pytest.mark.parametrize(
    ("cell", "kind", "part"),
    [
        ("triangle", ("RT", 2), "whole"),
        ("triangle", ("N1curl", 1), "cells"),
        ("triangle", ("P", 2), "facets"),
        ("triangle", ("Regge", 1), "whole"),
        ("triangle", ("HHJ", 0), "whole"),
        ("quadrilateral", ("Q", 2, (2,)), "whole"),
        ("tetrahedron", ("N1curl", 1), "whole"),
    ],
)
def test_points_values_and_norms_follow_the_mesh(cell, kind, part):
    rng, domain = np.random.default_rng(0), make_mesh(cell, 1)
    home, gdim = domain, domain.geometry.dim
    if part != "whole":
        dim = 2 if part == "cells" else 1
        domain.topology.create_entities(dim)
        home = mesh.create_submesh(domain, dim, np.arange(1, 7, dtype=np.int32))[0]
    u = fem.Function(fem.functionspace(home, kind))
    u.x.array[:] = rng.normal(size=u.x.array.size)
    (own,), rest, waves = (
        layout_of("u", u, domain).parts,
        mesh_nodes(domain),
        rng.random((gdim, gdim)),
    )

    def move(x):
        return 0.2 * np.sin(2 * x @ waves)

    place = Placement(rest, move(rest.points).ravel())
    nodes = own.nodes or own.element.polynomials
    with moved(move, *{domain, home}):
        space = fem.functionspace(home, ("DG", nodes.degree)) if own.element else u.function_space
        points = space.tabulate_dof_coordinates()
        values = u.eval(points, nodes.owners()[0].astype(np.int32))
        norm = integral(inner(u, u) * dx(degree=6))
    np.testing.assert_allclose(place.points(nodes), points[:, :gdim], atol=1e-12)
    np.testing.assert_allclose(place.values(own, u.x.array).ravel(), values.ravel(), atol=1e-7)
    np.testing.assert_allclose(place.squared_norms(own, u.x.array[None]), norm, rtol=1e-10)


def test_the_weights_of_a_quadrature_element_follow_the_mesh():
    domain = square(2)
    u = fem.Function(fem.functionspace(domain, quadrature_element("triangle", degree=2)))
    u.x.array[:] = np.arange(u.x.array.size)
    rest, (part,) = mesh_nodes(domain), layout_of("u", u).parts
    found = Placement(rest, np.square(rest.points).ravel()).squared_norms(part, u.x.array[None])
    with moved(np.square, domain):
        np.testing.assert_allclose(found, integral(u * u * dx(degree=2)))


def widening(a):
    return lambda x: a * np.stack([x[:, 0], x[:, 0] * x[:, 1]], axis=1)


@cache
def wedge(stepping=False):
    """A square that widens, with a source of either sign."""
    V = fem.functionspace(square(), ("P", 1))
    u, old, v = fem.Function(V, name="u"), fem.Function(V), ufl.TestFunction(V)
    a, f, x = fem.Constant(V.mesh, 0.0), fem.Constant(V.mesh, 0.0), ufl.SpatialCoordinate(V.mesh)
    F = (0.1 * inner(grad(u), grad(v)) + (u - old - f * x[0]) * v) * dx
    inputs = {"a": fx.Uniform(a, 0, 1), "f": fx.Uniform(f, -1, 1)}
    flux = -grad(u), fem.functionspace(V.mesh, ("DG", 0, (2,)))
    return fx.Problem(
        F,
        u,
        inputs=inputs | ({"old": fx.GaussianField(old, 0.5)} if stepping else {}),
        outputs={"flux": flux, "heat": u * dx, "energy": (1 + u * u) * dx},
        displacement=a * ufl.as_vector([x[0], x[0] * x[1]]),
        **({"feedback": {"old": "u"}, "horizon": 2} if stepping else {}),
    )


def frames(path):
    """Each series' frames, each with its geometry and attributes."""
    with h5py.File(f"{path}.h5") as file:
        return {
            series.get("Name"): [
                {i.get("Name", i.tag): file[i[0].text.split(":")[1]][...] for i in frame if len(i)}
                for frame in series
            ]
            for series in ET.parse(path).getroot()[0]
        }


def test_files_hold_each_samples_mesh_and_outputs():
    problem, inputs = wedge(), {"a": [0.25, 1.0], "f": [0.5, -1.0]}
    solution = problem.solve(inputs)
    results = solution | problem.evaluate(solution, inputs)
    for name in "a.xdmf", "a.npz":
        fx.write_fields(name, problem, results, inputs)
    u = fem.Function(problem.unknowns["u"].function_space)
    domain, arrays = u.function_space.mesh, np.load("a.npz")
    for sample, frame in enumerate(frames("a.xdmf")["mesh"]):
        u.x.array[:] = solution["u"][sample]
        cells = frame["Topology"]
        with moved(widening(inputs["a"][sample]), domain):
            owners = np.arange(len(cells), dtype=np.int32).repeat(3)
            values = u.eval(frame["Geometry"][cells.ravel()], owners)
            np.testing.assert_allclose(frame["u"][cells.ravel()], values, atol=1e-12)
            np.testing.assert_allclose(frame["heat"], integral(u * dx))
            points = u.function_space.tabulate_dof_coordinates()[:, :2]
            np.testing.assert_allclose(
                fx.points(problem, inputs=inputs)[sample], domain.geometry.x[:, :2]
            )
        np.testing.assert_allclose(arrays["u_points"][sample], points, atol=1e-12)
        np.testing.assert_allclose(fx.points(problem, "u", inputs)[sample], points, atol=1e-12)
    a = torch.tensor([0.5], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda a: fx.points(problem, "flux", {"a": a, "f": 1.0}), a)

    figure = fx.plot_fields("a.png", problem, results, inputs, sample=1)
    assert [axes.get_title() for axes in figure.axes[::2]] == ["u", "|flux|"]
    assert f"heat = {results['heat'][1, 0]:.4g}" in figure.texts[-1].get_text()
    covered = figure.axes[0].images[0].get_array()[..., 3] > 0
    assert covered.mean() == pytest.approx(3 / 4, rel=0.02)  # A trapezium, in its box.
    with pytest.raises(fx.InputError, match="one call"):
        fx.plot_fields("a.png", problem, results, {"a": [0, 0.5, 1], "f": 1})


def test_many_numbers_are_stored_once_and_not_in_every_cell():
    u = fem.Function(fem.functionspace(square(), ("P", 1)), name="u")
    c = fem.Constant(u.function_space.mesh, np.ones(12))
    layouts = {"u": layout_of("u", u), "c": layout_of("c", c)}
    values = {"u": np.ones((2, 25)), "c": np.arange(24.0).reshape(2, 12)}
    fields = {name: (layouts[name], values[name]) for name in layouts}
    write_xdmf("a.xdmf", mesh_nodes(u.function_space.mesh), fields)
    np.testing.assert_array_equal([frame["c"] for frame in frames("a.xdmf")["mesh"]], values["c"])
    with meshio.xdmf.TimeSeriesReader("a.xdmf") as reader:
        reader.read_points_cells()
        assert list(reader.read_data(1)[1]) == ["u"]


def test_numbers_without_a_reference_are_left_out():
    exact = np.array([[2, np.nan], [np.nan, np.nan], [3, 4]])
    predicted = exact + np.array([[0.2, 0], [0, 0], [0, 1.5]])
    figures = np.stack([predicted, exact], axis=1)[:, None]
    signature = wedge().signature
    signature = replace(signature, outputs={"heat": signature.outputs["heat"]})
    found = output_metrics(signature, [{"heat": figures}])
    assert found["heat"] == pytest.approx({"error": 0.2, "worst_error": 0.3})
    assert not output_metrics(signature, [{"heat": figures[1:2]}])


def test_rollouts_of_several_shapes():
    operator = surveyed(wedge(stepping=True))
    operator.save("operator.h5")
    Path("in.csv").write_text("name,a,f,old\nslim,0,1,0.1\nwide,1,1,0.1\n")
    for name in "out.csv", "out.xdmf":
        run(["predict", ".", "in.csv", name, "--steps", "2", "--per-step", "--extrapolate"])
    heat = operator.rollout({"a": [0, 1], "f": 1, "old": 0.1}, 2, extrapolate=True)["heat"]
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [row["name"] + row["step"] for row in rows] == ["slim1", "slim2", "wide1", "wide2"]
    np.testing.assert_allclose([float(row["heat"]) for row in rows], heat.ravel())
    for index, series in enumerate(frames("out.xdmf").values()):
        assert [frame["Geometry"].max() for frame in series] == pytest.approx([1 + index] * 2)
        np.testing.assert_allclose([frame["heat"][0] for frame in series], heat[index])


@pytest.mark.filterwarnings("ignore::fxpils.TrainingWarning", "ignore::fxpils.RangeWarning")
@pytest.mark.parametrize("stepping", [False, True])
def test_a_run_tests_the_outputs_on_each_samples_mesh(stepping, capsys):
    problem, steps, count = wedge(stepping), 1 + stepping, 6
    problem.save("problem.h5", test_samples=count)
    saved = fx.load_problem("problem.h5")
    operator = fx.train(saved, fx.LatticeNet(saved, width=8, depth=1), steps=2, out="run")
    (inputs,) = problem.test_batches(count)
    exact = torch.stack([state["u"] for state in problem.trajectory(inputs, steps)], dim=1)
    predicted = operator.rollout(inputs, 2, extrapolate=True) if stepping else operator(inputs)
    pairs = torch.stack([predicted["u"].view(count, steps, -1), exact], dim=2).numpy()

    V = problem.unknowns["u"].function_space
    p, e, flux = (
        fem.Function(V),
        fem.Function(V),
        fem.Function(fem.functionspace(V.mesh, ("DG", 0))),
    )
    integrands = [(p - e) ** 2, e**2, grad(p - e) ** 2, grad(e) ** 2, p, e, 1 + p**2, 1 + e**2]
    forms = [fem.form(integrand * dx) for integrand in integrands]
    integrals, peaks = np.zeros((len(forms), count, steps)), np.zeros((2, count, steps))
    points = flux.function_space.element.interpolation_points
    squares = [fem.Expression(grad(w) ** 2, points) for w in (p, e)]
    for sample, step in np.ndindex(count, steps):
        p.x.array[:], e.x.array[:] = pairs[sample, step]
        with moved(widening(inputs["a"][sample].item()), V.mesh):
            integrals[:, sample, step] = [fem.assemble_scalar(form) for form in forms]
            for own, square_of_flux in zip(peaks, squares, strict=True):
                flux.interpolate(square_of_flux)
                own[sample, step] = np.sqrt(flux.x.array.max())

    def size(values):
        return np.sqrt(np.square(values).mean(axis=1))

    heat, energy, sums, peaks = integrals[4:6], integrals[6:], integrals.sum(2), peaks.max(axis=2)
    assert (heat[1].min(axis=0) < 0).all() and (heat[1].max(axis=0) > 0).all()
    expected = {
        ("flux", "error"): np.sqrt(sums[2] / sums[3]),
        ("flux", "peak_error"): abs(peaks[0] / peaks[1] - 1),
        ("heat", "error"): size(heat[0] - heat[1]) / np.sqrt(np.square(heat[1]).mean()),
        ("energy", "error"): size(energy[0] - energy[1]) / size(energy[1]),
    }
    metrics = operator.metrics
    for (name, kind), errors in expected.items():
        found = [metrics["outputs"][name][prefix + kind] for prefix in ("", "worst_")]
        np.testing.assert_allclose(found, [errors.mean(), errors.max()], rtol=1e-4)
    assert metrics["gradient_error"]["u"] == pytest.approx(metrics["outputs"]["flux"]["error"])
    if not stepping:
        assert metrics["test_error"]["u"] == pytest.approx(np.sqrt(sums[0] / sums[1]).mean(), 1e-4)

    first = frames("run/prediction.xdmf")["mesh"][0]
    assert first["Geometry"].max() == pytest.approx(1 + inputs["a"][0].item())
    np.testing.assert_allclose(first["heat (reference)"], heat[1, 0, 0])
    assert Path("run/prediction.png").exists()
    for file in "run", "problem.h5":
        capsys.readouterr()
        run(["inspect", file])
        printed = capsys.readouterr().out
        assert "heat (numbers x 1)" in printed and ("its peak" in printed) == (file == "run")
