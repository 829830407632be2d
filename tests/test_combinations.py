"""Elements, conditions and inputs that each work alone, in combination."""

import basix.ufl
import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import div, dx, grad, inner

import fxpils as fx
from fxpils.training.start import operator_to_train


def square(nx=4, ny=4, cell=mesh.CellType.triangle):
    domain = mesh.create_unit_square(MPI.COMM_SELF, nx, ny, cell)
    domain.topology.create_connectivity(1, 2)
    return domain


def side(domain, axis, *ends):
    return mesh.locate_entities_boundary(domain, 1, lambda x: np.isin(x[axis].round(9), ends))


def projection(V, bcs=(), distribution=lambda f: fx.GaussianField(f, 0.5)):
    u, v, f = fem.Function(V, name="u"), ufl.TestFunction(V), fem.Function(V)
    return fx.Problem(inner(u - f, v) * dx, u, bcs, {"f": distribution(f)})


def stokes(domain, conditions, low=(1, 0), high=(2, 0)):
    velocity = basix.ufl.element("Lagrange", "triangle", 2, shape=(2,))
    pressure = basix.ufl.element("Lagrange", "triangle", 1)
    W = fem.functionspace(domain, basix.ufl.mixed_element([velocity, pressure]))
    w, f = fem.Function(W, name="w"), fem.Constant(domain, (0.0, 0.0))
    (u, p), (v, q) = ufl.split(w), ufl.TestFunctions(W)
    F = (inner(grad(u), grad(v)) + inner(u - f, v) - p * div(v) - q * div(u)) * dx
    return fx.Problem(F, w, conditions(W), {"f": fx.Uniform(f, low, high)})


def wavy_channel(height):
    domain = square(8, 3)
    bottom, top, x = side(domain, 1, 0), side(domain, 1, 1), domain.geometry.x
    x[:, 1] += height * (1 - x[:, 1]) * np.cos(2 * np.pi * x[:, 0])
    return domain, bottom, top


def test_a_periodic_layer_of_one_cell_may_lie_far_from_the_origin():
    domain = square(1, 3)
    domain.geometry.x[:, 1] += 0.3 * domain.geometry.x[:, 1] ** 2
    domain.geometry.x[:, :2] = 0.0137 * domain.geometry.x[:, :2] + 1234.567
    for element in ("Lagrange", 2), ("N1curl", 1):
        V = fem.functionspace(domain, element)
        problem = projection(V, [fx.periodic(V, 0)], lambda f: fx.Uniform(f, 1, 2))
        inputs = problem.sample(1, seed=0)
        assert np.allclose(problem.solve(inputs)["u"], inputs["f"], rtol=1e-5, atol=0)


@pytest.mark.parametrize("height", [0.01, 0.05])
def test_a_curved_slip_wall_is_smooth_across_a_periodic_seam(height):
    domain, bottom, top = wavy_channel(height)
    walls = np.append(bottom, top)
    problem = stokes(domain, lambda W: [fx.periodic(W, 0), fx.slip(W.sub(0), walls)])
    w = problem.unknowns["w"]
    w.x.array[:] = problem.solve({"f": [1.0, 0.0]})["w"][0]
    assert w.sub(0).collapse().x.array[::2].min() > 0.3
    assert abs(fem.assemble_scalar(fem.form(w[2] * dx))) < 1e-12


def test_a_slip_wall_may_come_in_pieces():
    domain, bottom, top = wavy_channel(0.05)
    pieces = [bottom[:3], bottom[3:], top]
    whole, pieced = (
        stokes(domain, lambda W, walls=walls: [fx.slip(W.sub(0), wall) for wall in walls])
        for walls in ([np.concatenate(pieces)], pieces)
    )
    assert np.allclose(*(problem.solve({"f": [1.0, 0.0]})["w"] for problem in (whole, pieced)))


def test_the_features_of_a_slip_wall_do_not_depend_on_its_direction():
    closeness = []
    for angle in 0, 0.5:
        domain = square()
        walls, c, s = side(domain, 1, 0, 1), np.cos(angle), np.sin(angle)
        domain.geometry.x[:, :2] = domain.geometry.x[:, :2] @ [[c, s], [-s, c]]
        problem = stokes(domain, lambda W, walls=walls: [fx.slip(W.sub(0), walls)])
        closeness.append(problem.signature.features["w[0]"][:, ::3])
    assert np.allclose(*closeness, atol=1e-4)


def test_a_fluid_at_rest_between_periodic_sides_has_no_velocity():
    domain, bottom, top = wavy_channel(0.0)
    walls = np.append(bottom, top)
    problem = stokes(domain, lambda W: [fx.periodic(W, 0), fx.slip(W.sub(0), walls)])
    w = problem.unknowns["w"]
    w.x.array[:] = problem.solve({"f": [0.0, 9.81]})["w"][0]
    assert not w.sub(0).collapse().x.array.any()


def test_an_operator_tells_a_slip_wall_from_one_without_slip():
    def channel(n, slips):
        domain = square(n, n)
        walls = side(domain, 1, 0, 1)

        def held(W):
            V = W.sub(0).collapse()[0]
            dofs = fem.locate_dofs_topological((W.sub(0), V), 1, walls)
            return [fem.dirichletbc(fem.Function(V), dofs, W.sub(0))]

        return stokes(domain, (lambda W: [fx.slip(W.sub(0), walls)]) if slips else held)

    operator = operator_to_train(channel(3, True), "deeponet")
    operator.on(channel(5, True))
    with pytest.raises(fx.RangeError, match="conditions"):
        operator.on(channel(5, False))


@pytest.mark.parametrize("element", [("RT", 1), ("RT", 2), ("N1curl", 1)])
def test_an_operator_tells_the_direction_of_a_fixed_flux(element):
    def driven(n, speed):
        domain = square(n, n)
        V = fem.functionspace(domain, element)
        g = fem.Function(V)
        g.interpolate(lambda x: speed * (1 + x[:2]))
        dofs = fem.locate_dofs_topological(V, 1, side(domain, 0, 0))
        return projection(V, [fem.dirichletbc(g, dofs)])

    operator = operator_to_train(driven(4, 1), "deeponet")
    operator.on(driven(7, 1))
    for speed in -1, 2:
        with pytest.raises(fx.RangeError, match="conditions"):
            operator.on(driven(7, speed))


def test_the_median_of_a_lognormal_field_is_one_of_values():
    V = fem.functionspace(square(2, 2, mesh.CellType.quadrilateral), ("S", 2))
    median = fem.Function(V)
    median.interpolate(lambda x: 5 + x[0])
    problem = projection(V, (), lambda f: fx.LogNormalField(f, 0.5, median, sigma=0))
    assert np.allclose(problem.sample(1)["f"][0], median.x.array)


def test_a_global_number_may_be_passed_as_a_function():
    domain = square(3, 3)
    domain.geometry.x[:] = np.sin(domain.geometry.x)
    R = fem.functionspace(domain, basix.ufl.real_element("triangle", ()))
    problem = projection(R, (), lambda f: fx.Uniform(f, 1, 2))
    problem.inputs["f"].x.array[:] = 1.5
    assert np.allclose(problem.solve(problem.inputs)["u"], 1.5)


def test_no_constant_of_a_tensor_element_is_lost_on_a_tiny_mesh():
    domain = square(2, 2)
    domain.geometry.x[:] *= 1e-7
    V = fem.functionspace(domain, ("Regge", 0))
    problem = projection(V, (), lambda f: fx.Uniform(f, 1, 2))
    inputs = problem.sample(1, seed=0)
    assert np.allclose(problem.solve(inputs)["u"], inputs["f"], rtol=1e-5, atol=0)


@pytest.mark.parametrize("element", [("RT", 2), ("N1curl", 1)])
def test_a_network_sees_only_the_boundary_dofs_of_dirichlet_data(element):
    domain = square(3, 3)
    wall = side(domain, 0, 0)
    domain.geometry.x[:, 0] += 0.5 * domain.geometry.x[:, 1]
    V = fem.functionspace(domain, element)
    u, v, g = fem.Function(V, name="u"), ufl.TestFunction(V), fem.Function(V)
    dofs = fem.locate_dofs_topological(V, 1, wall)
    bcs, inputs = [fem.dirichletbc(g, dofs)], {"g": fx.GaussianField(g, 0.5)}
    problem = fx.Problem(inner(u - ufl.as_vector([1, 0]), v) * dx, u, bcs, inputs)
    operator, drawn = operator_to_train(problem, "lattice"), problem.sample(2, seed=0)["g"]
    bare = 0 * drawn
    bare[:, dofs] = drawn[:, dofs]
    assert np.allclose(*(operator({"g": x})["u"] for x in (drawn, bare)), atol=1e-6)
    layout = problem.signature.inputs["g"]
    assert np.allclose(layout.to_dofs(layout.to_values(drawn))[:, dofs], drawn[:, dofs], atol=1e-6)


def test_pieces_that_meet_only_across_a_seam_share_their_constant():
    whole = square(4, 2)
    cells = mesh.locate_entities(whole, 2, lambda x: abs(x[0] - 0.5) > 0.24)
    V = fem.functionspace(mesh.create_submesh(whole, 2, cells)[0], ("Lagrange", 1))
    u, v, f = fem.Function(V, name="u"), ufl.TestFunction(V), fem.Function(V)
    inputs = {"f": fx.GaussianField(f, 0.5)}
    problem = fx.Problem(inner(grad(u - f), grad(v)) * dx, u, [fx.periodic(V, 0)], inputs)
    drawn = problem.sample(1, seed=0)
    assert (problem.solve(drawn)["u"] - drawn["f"]).std() < 1e-6


def test_a_field_on_half_of_a_period_does_not_repeat_there():
    domain = square()
    cells = mesh.locate_entities(domain, 2, lambda x: x[0] < 0.51)
    half, to_parent = mesh.create_submesh(domain, 2, cells)[:2]
    V, S = (fem.functionspace(m, ("Lagrange", 1)) for m in (domain, half))
    u, v, f = fem.Function(V), ufl.TestFunction(V), fem.Function(S)
    F, inputs = u * v * dx - f * v * dx(half), {"f": fx.GaussianField(f, 0.1)}
    problem = fx.Problem(F, u, [fx.periodic(V, 0)], inputs, entity_maps=[to_parent])
    points, drawn = S.tabulate_dof_coordinates(), problem.sample(200, seed=0)["f"].numpy()
    ends = [drawn[:, np.isclose(points, [x, 0, 0]).all(axis=1)].ravel() for x in (0, 0.5)]
    assert abs(np.corrcoef(*ends)[0, 1]) < 0.25


def test_a_flux_on_a_surface_has_three_components():
    flat = square(2, 2).geometry
    points = np.column_stack([flat.x[:, :2], flat.x[:, 0] ** 2])
    element = basix.ufl.element("Lagrange", "triangle", 1, shape=(3,))
    surface = mesh.create_mesh(MPI.COMM_SELF, flat.dofmaps[0].astype(np.int64), element, points)
    problem = projection(fem.functionspace(surface, ("RT", 1)))
    drawn = problem.sample(1, seed=0)
    assert np.allclose(problem.solve(drawn)["u"], drawn["f"])


def test_a_problem_repeats_only_where_all_of_its_continuous_parts_do():
    P1, DG = (basix.ufl.element(family, "triangle", 1) for family in ("P", "DG"))
    W = fem.functionspace(square(), basix.ufl.mixed_element([P1, P1, DG]))
    bcs = [fx.periodic(W.sub(0)), fx.periodic(W.sub(1), 1)]
    values = projection(W, bcs).sample(1, seed=0)["f"][0]
    V, dofs = W.sub(1).collapse()
    x, y = V.tabulate_dof_coordinates()[:, :2].T.round(9)
    at = dict(zip(zip(x, y, strict=True), values[np.ravel(dofs)].tolist(), strict=True))
    assert at[0.5, 0] == pytest.approx(at[0.5, 1]) and at[0, 0.5] != pytest.approx(at[1, 0.5])
