"""``displacement=``, against DOLFINx on a mesh whose nodes have really been moved."""

from contextlib import contextmanager

import basix.ufl
import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
from ufl import avg, dS, ds, dx, grad, inner, jump

import fxpils as fx
from tests.form_checks import make_mesh, setting

MESHES = [
    ("interval", 1, None),
    ("triangle", 1, None),
    ("triangle", 2, None),
    ("triangle", 1, 3),
    ("quadrilateral", 1, None),
    ("tetrahedron", 1, None),
    ("hexahedron", 1, None),
]


def warp(x, c, sin=np.sin):
    return [0.1 * c * sin(2 * x[i - 1] + x[i] + i) for i in range(len(x))]


def warped(domain, c):
    return ufl.as_vector(warp(list(ufl.SpatialCoordinate(domain)), c, ufl.sin))


@contextmanager
def moved(c, value, *meshes):
    saved, c.value = [m.geometry.x.copy() for m in meshes], value
    for m in meshes:
        x = m.geometry.x[:, : m.geometry.dim]
        x += np.transpose(warp(x.T, value))
    try:
        yield
    finally:
        for m, x in zip(meshes, saved, strict=True):
            m.geometry.x[:] = x


def randomised(*functions):
    rng = np.random.default_rng(0)
    for f in functions:
        f.x.array[:] = rng.uniform(1, 2, f.x.array.size)
    return [f.x.array.copy() for f in functions]


def vector(form, **options):
    return fem.assemble_vector(fem.form(form, **options)).array


def scalar(form):
    return fem.assemble_scalar(fem.form(form))


def close(ours, theirs, tolerance=1e-10):
    theirs = np.asarray(theirs)
    ours = np.asarray(ours).reshape(theirs.shape)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


@pytest.mark.parametrize(("cell", "degree", "gdim"), MESHES)
def test_normals_coordinates_and_cell_sizes_follow_the_mesh(cell, degree, gdim):
    s = setting(cell, degree=degree, gdim=gdim)
    u, v, h = s.u, s.v, ufl.CellDiameter(s.mesh) if degree == 1 else 1
    F = (h * inner(grad(u), grad(v)) + (u + s.f * s.x[0]) * v) * dx(degree=2)
    F += (inner(grad(u), s.n) / 9 + inner(s.x, s.n)) * v * ds(degree=2)
    F += inner(jump(grad(u)), s.n("+")) * avg(h * v) / 9 * dS(degree=2)
    if (cell, degree) == ("tetrahedron", 1):
        sizes = ufl.MinFacetEdgeLength(s.mesh) + ufl.FacetArea(s.mesh) + ufl.Circumradius(s.mesh)
        F += (sizes + ufl.CellVolume(s.mesh)) * v * ds(degree=2)
    before = s.mesh.geometry.x.copy()
    inputs = {"c": fx.Uniform(s.c, -1, 1)}
    problem = fx.Problem(F, u, inputs=inputs, displacement=warped(s.mesh, s.c))
    (state,), values = randomised(u), np.array([[0.9], [-0.6]])
    residuals = problem.residual({"u": state}, {"c": values})["u"]
    solutions = problem.solve({"c": values})["u"]
    assert np.array_equal(s.mesh.geometry.x, before)
    for value, residual, solution in zip(values[:, 0], residuals, solutions, strict=True):
        with moved(s.c, value, s.mesh):
            u.x.array[:] = state
            close(residual, vector(F))
            u.x.array[:] = solution
            assert np.abs(vector(F)).max() < 1e-9 * residual.abs().max()


@pytest.fixture(scope="module")
def darcy():
    """A flux in H(div) and a pressure that is only known up to a constant."""
    domain = make_mesh("triangle", 2)
    parts = [basix.ufl.element(family, "triangle", k) for family, k in (("RT", 2), ("DG", 1))]
    W = fem.functionspace(domain, basix.ufl.mixed_element(parts))
    w, c = fem.Function(W, name="w"), fem.Constant(domain, 0.0)
    (u, p), (v, q), x = ufl.split(w), ufl.TestFunctions(W), ufl.SpatialCoordinate(domain)
    F = inner(u - ufl.as_vector([x[1] ** 2, c]), v) - p * ufl.div(v) - q * ufl.div(u)
    domain.topology.create_connectivity(1, 2)
    V, facets = W.sub(0).collapse()[0], mesh.exterior_facet_indices(domain.topology)
    dofs = fem.locate_dofs_topological((W.sub(0), V), 1, facets)
    problem = fx.Problem(
        F * dx(degree=4),
        w,
        [fem.dirichletbc(fem.Function(V), dofs, W.sub(0))],
        {"c": fx.Uniform(c, -1, 1)},
        displacement=warped(domain, c),
        outputs={"area": 1 * dx(domain), "flux": u, "speed": ufl.sqrt(inner(u, u))},
    )
    return problem, domain, w, c


def test_gauges_norms_and_outputs_follow_the_mesh(darcy):
    problem, domain, w, c = darcy
    solution, inputs = problem.solve({"c": 0.9}), {"c": torch.from_numpy(np.array([[0.9]]))}
    norms = problem.signature.squared_norms(solution, inputs)
    outputs, (u, p), fine = problem.evaluate(solution, inputs), ufl.split(w), dx(degree=8)
    with moved(c, 0.9, domain):
        w.x.array[:] = solution["w"][0]
        assert abs(scalar(p * fine)) < 1e-12 * scalar(abs(p) * fine)
        close(norms["w[0]"], scalar(inner(u, u) * fine), 1e-3)
        close(norms["w[1]"], scalar(p * p * fine))
        close(outputs["area"], scalar(1 * dx(domain)))
        flux = fem.Function(fem.functionspace(domain, ("DG", 2, (2,))))
        flux.interpolate(fem.Expression(u, flux.function_space.element.interpolation_points))
        close(outputs["flux"], flux.x.array)
        w.x.array[:] = 1.02 * w.x.array + randomised(w.copy())[0] * problem.signature.free
        wrong = w.x.array.copy()
        w.x.array[:] -= solution["w"][0].numpy()
        error = scalar(inner(u, u) * fine) / norms["w[0]"]
    close(problem.estimate_error({"w": wrong}, inputs)["w[0]"], error.sqrt(), 5e-3)


def test_residuals_and_outputs_are_differentiable_in_the_shape(darcy):
    problem, _, w, _ = darcy
    solution = {"w": randomised(w.copy())[0]}

    def results(c):
        outputs = problem.evaluate(solution, {"c": c})
        return problem.residual(solution, {"c": c})["w"], *outputs.values()

    c = torch.tensor([[0.3], [-0.8]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(results, c, fast_mode=True)


@pytest.mark.parametrize("codimension", [0, 1])
def test_a_submesh_moves_with_its_parent(codimension):
    s = setting(degree=2)
    s.mesh.topology.create_connectivity(1, 2)
    entities = mesh.exterior_facet_indices(s.mesh.topology) if codimension else np.arange(5)
    part, link, *_ = mesh.create_submesh(s.mesh, 2 - codimension, entities.astype(np.int32))
    p = fem.Function(fem.functionspace(part, ("Lagrange", 1)), name="p")
    q, s.u.name, own = ufl.TestFunction(p.function_space), "u", dx(part, degree=2)
    forms = [
        (inner(grad(s.u), grad(s.v)) + s.u * s.v) * dx(degree=2),
        (inner(grad(p), grad(q)) + (p - ufl.SpatialCoordinate(part)[0]) * q) * own,
    ]
    inputs, options = {"c": fx.Uniform(s.c, -1, 1)}, {"entity_maps": [link]}
    problem = fx.Problem(forms, [s.u, p], [], inputs, displacement=warped(s.mesh, s.c), **options)
    state = dict(zip("up", randomised(s.u, p), strict=True))
    residual, solution = problem.residual(state, {"c": 0.8}), problem.solve({"c": 0.8})
    with moved(s.c, 0.8, s.mesh, part):
        close(residual["p"], vector(forms[1]))
        p.x.array[:] = solution["p"][0]
        assert np.abs(vector(forms[1])).max() < 1e-12


def test_an_operator_learns_a_family_of_shapes_and_is_stored_with_them(square, tmp_path):
    s = square()
    x = ufl.SpatialCoordinate(s.mesh)
    problem = fx.Problem(
        (s.laplace - s.v) * dx,
        s.u,
        [s.wall],
        {"length": fx.Uniform(s.c, 0.5, 2)},
        displacement=ufl.as_vector([(s.c - 1) * x[0], 0]),
        outputs={"total": s.u * dx},
    )
    problem.save(tmp_path / "problem.h5", test_samples=8)
    trained = fx.train(fx.load_problem(tmp_path / "problem.h5"), steps=150, out=tmp_path / "run")
    lengths = np.array([[0.55], [1.2], [1.95]])
    totals = fx.load(tmp_path / "run")({"length": lengths})["total"]
    assert torch.equal(totals, trained({"length": lengths})["total"])
    # The parabola's integral, less what six linear elements miss of it.
    np.testing.assert_allclose(totals, lengths**3 / 12 * (1 - 1 / 36), rtol=0.02)


@pytest.mark.parametrize(
    ("displacement", "message"),
    [
        (lambda s: s.c * s.x[0], "vector of 2 components"),
        (lambda s: s.c * grad(s.u), "depends on an unknown"),
        (lambda s: 0.1 * s.x, "none of the problem's unknowns or inputs"),
        (lambda s: np.ones(2), "Give a UFL expression"),
        (lambda s: s.c * s.n, "only facets have"),
    ],
)
def test_a_displacement_that_is_none_is_refused(displacement, message):
    s = setting()
    with pytest.raises(fx.InputError, match=message):
        inputs = {"c": fx.Uniform(s.c, 0, 1)}
        fx.Problem((s.u - s.c) * s.v * dx, s.u, [], inputs, displacement=displacement(s))


def test_a_point_source_on_a_moving_mesh_is_refused():
    s = setting()
    F, inputs = (s.u - fx.point_source(s.V, [0.5, 0.5])) * s.v * dx, {"c": fx.Uniform(s.c, 0, 1)}
    with pytest.raises(fx.InputError, match="dP"):
        fx.Problem(F, s.u, [], inputs, displacement=s.c * s.x)


def test_the_sign_of_a_coefficient_is_judged_on_the_moved_mesh():
    s = setting()
    x, shift = ufl.SpatialCoordinate(s.mesh)[0], ufl.as_vector([s.c, 0])

    def scales(k):
        F = (k * inner(grad(s.u), grad(s.v)) + (s.u - 1) * s.v) * dx
        return fx.Problem(F, s.u, [], {"c": fx.Uniform(s.c, -5, 5)}, displacement=shift).scales

    assert scales(1 + x - s.c)["u"].offset == pytest.approx(1)
    with pytest.raises(fx.InputError, match="changes sign with 'c'"):
        scales(1 + x)
