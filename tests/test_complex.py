"""Complex forms, against DOLFINx's own complex assembly."""

import basix.ufl
import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy.sparse.linalg import spsolve
from torch.testing import assert_close
from ufl import conj, dS, ds, dx, grad, inner

import fxpils as fx
from fxpils.core.residual import MatrixTerm

SQUARE = mesh.create_unit_square(MPI.COMM_SELF, 3, 3)
P1 = fem.functionspace(SQUARE, ("Lagrange", 1))
LEFT = fem.locate_dofs_geometrical(P1, lambda x: np.isclose(x[0], 0))
SCALAR = basix.ufl.element("Lagrange", "triangle", 1)


def function(space=P1, name=None):
    return fem.Function(space, name=name, dtype=np.complex128)


def constant(value):
    return fem.Constant(SQUARE, np.array(value, np.complex128))


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(*shape, 2)) @ [0.5, 0.5j]


def random(space=P1, seed=0):
    f = function(space)
    f.x.array[:] = noise(f.x.array.size, seed=seed)
    return f


def complex_field(f):
    return fx.Complex(fx.GaussianField(f, 0.5), fx.GaussianField(f, 0.5))


def assembled(form):
    form = fem.form(form, dtype=np.complex128)
    if form.rank == 2:
        return fem.assemble_matrix(form).to_scipy().tolil()
    return torch.tensor(
        fem.assemble_vector(form).array if form.rank else fem.assemble_scalar(form),
        dtype=torch.complex128,
    )


def solved(a, L, values):
    """With those values on the left side."""
    matrix, load = assembled(a), assembled(L).numpy()
    matrix[LEFT], load[LEFT] = np.eye(len(load))[LEFT], values
    return torch.from_numpy(spsolve(matrix.tocsr(), load))


def trained(problem):
    return fx.train(problem, steps=2, test_samples=0, quiet=True)


@pytest.fixture(scope="module")
def waves():
    """Every kind of data: a complex source, impedance and wall value, and a real medium."""
    f, n, z, g, loss = function(), function(), constant(0), constant(0), constant(1 + 0.3j)
    u, v = ufl.TrialFunction(P1), ufl.TestFunction(P1)
    a = inner(grad(u), grad(v)) * dx - loss * n * inner(u, v) * dx - 1j * z * inner(u, v) * ds
    L = inner(f, v) * dx
    inputs = {
        "f": complex_field(f),
        "n": fx.BoundedField(n, 0.5, 1, 2),
        "z": fx.Complex(fx.Uniform(z, 1, 2), fx.Uniform(z, 0, 1)),
        "g": fx.Empirical(g, noise(20)),
    }
    problem = fx.LinearProblem(a, L, bcs=[fem.dirichletbc(g, LEFT, P1)], inputs=inputs, P=a)

    def reference(sample):
        f.x.array[:], n.x.array[:], z.value = sample["f"][0], sample["n"][0], sample["z"].item()
        return solved(a, L, sample["g"].item())[None]

    return problem, reference, loss


def test_a_solve_agrees_with_scipy(waves):
    problem, reference, _ = waves
    sample = problem.sample(1, seed=0, dtype=torch.complex128)
    assert [x.is_complex() for x in sample.values()] == [True, False, True, True]
    exact = reference(sample)
    assert_close(problem.solve(sample)["u"], exact)
    error = problem.estimate_error({"u": exact}, sample)
    assert list(error) == ["u"] and error["u"] < 1e-8
    loss = fx.PreconditionedLoss(problem)
    assert loss({"u": exact}, sample) < 1e-16 * loss({"u": exact.conj()}, sample)


def test_a_functional_is_complex_and_differentiable(waves):
    problem, _, _ = waves
    u, sample = problem.unknowns["u"], problem.sample(1, seed=0, dtype=torch.float64)
    form = random() * u**2 * ds
    state = torch.tensor(noise(1, 16), requires_grad=True)
    u.x.array[:] = state.detach()[0]
    functional = problem.functional(form)
    assert_close(functional({"u": state}, sample)[0], assembled(form))
    assert torch.autograd.gradcheck(lambda x: functional({"u": x}, sample), state)
    assert not problem.functional(ufl.real(u) * dx)({"u": state}, sample).imag.any()


def test_a_fixed_complex_coefficient_is_guarded(waves):
    problem, _, loss = waves
    assert problem.held_fixed == ["Constant (1+0.3j)"]
    loss.value = 1 + 0.4j
    with pytest.raises(fx.InputError, match="has changed"):
        problem.sample(1)
    loss.value = 1 + 0.3j


def test_an_operator_takes_and_returns_complex_values(waves, tmp_path):
    problem, _, _ = waves
    problem.save(tmp_path / "problem.h5", test_samples=2)
    trained(fx.load_problem(tmp_path / "problem.h5")).save(tmp_path / "operator.h5")
    operator = fx.load(tmp_path / "operator.h5")
    sample = problem.sample(3, seed=1)
    u = operator(sample)["u"]
    assert u.dtype == torch.complex64
    assert_close(u[:, LEFT], sample["g"].expand(-1, len(LEFT)))
    assert_close(operator.predict(sample)["u"], u)
    operator.export(tmp_path / "operator.pt2")
    assert_close(torch.export.load(tmp_path / "operator.pt2").module()(sample)["u"], u)

    def formula(x):
        return x[0] - 1j * x[1]

    f, n = function(), function()
    f.interpolate(formula)
    n.x.array[:] = 1.5
    rest = {"n": n, "z": 1.5 + 0.5j, "g": constant(0.1j)}
    operator = operator.lenient()
    arrays = {"f": f.x.array, "n": np.full(16, 1.5), "z": np.array([1.5 + 0.5j]), "g": [0.1j]}
    expected = operator(arrays)["u"]
    assert expected.dtype == torch.complex128
    for given in f, formula, [f]:
        assert_close(operator(rest | {"f": given})["u"], expected)
    z = torch.tensor([1.5 + 0.5j], dtype=torch.complex128, requires_grad=True)
    assert torch.autograd.gradcheck(lambda z: operator(arrays | {"z": z})["u"], z, fast_mode=True)
    with pytest.raises(fx.InputError, match="'n' holds complex"):
        operator(arrays | {"n": 1 + 1j})


def test_every_function_of_a_complex_number_agrees_with_dolfinx():
    u, f, k, v = random(seed=1), random(seed=2), function(), ufl.TestFunction(P1)
    k.x.array[:] = noise(16, seed=3).real
    names = "sqrt exp ln sin cos tan sinh cosh tanh asin acos atan conj real imag"
    terms = [getattr(ufl, name)(u) for name in names.split()]
    terms += [abs(u) * u, u**3, u**-2, u**0.3, f / u, ufl.sqrt(k), abs(u.dx(1)), u.dx(0) * f]
    terms += [
        ufl.conditional(ufl.real(u) > 0, f, 2j),
        ufl.exp(1j * ufl.SpatialCoordinate(SQUARE)[0]),
    ]
    F = inner(sum((1 + i / 7) * term for i, term in enumerate(terms)), v) * dx(degree=2)
    F += inner(ufl.jump(grad(u)) * f("+"), ufl.avg(grad(v))) * dS
    problem = fx.Problem(F, u, inputs={"k": fx.BoundedField(k, 0.5, 1, 2)})
    assert_close(problem.residual({"u": u}, {"k": k})["u"][0], assembled(F))


@pytest.mark.parametrize(
    "element",
    [
        basix.ufl.element("N1curl", "triangle", 2),
        basix.ufl.mixed_element([basix.ufl.blocked_element(SCALAR, (2, 2), True), SCALAR]),
    ],
    ids=["edges", "mixed"],
)
def test_other_elements_agree_with_dolfinx(element):
    V = fem.functionspace(SQUARE, element)
    u, f, v = random(V), random(V, seed=1), ufl.TestFunction(V)
    c = constant(noise(2, 2))
    F = inner(grad(u) * c, grad(v)) * dx + inner(2j * u - conj(f), v) * dx
    inputs = {"f": complex_field(f), "c": fx.Sampled(c, lambda n, rng: noise(n, 2, 2))}
    problem = fx.Problem(F, u, inputs=inputs)
    assert_close(problem.residual({"u": u}, {"f": f, "c": c})["u"][0], assembled(F))


def test_a_block_system_with_a_global_multiplier():
    R = fem.functionspace(SQUARE, basix.ufl.real_element("triangle", ()))
    u, mean, f = function(name="u"), function(R, "mean"), random()
    v, w = ufl.TestFunction(P1), ufl.TestFunction(R)
    F = [inner(grad(u), grad(v)) * dx + inner(mean - f, v) * dx, inner(1j * u - 1, w) * dx]
    solution = fx.Problem(F, [u, mean], inputs={"f": complex_field(f)}).solve({"f": f})
    u.x.array[:] = solution["u"][0]
    assert_close(solution["mean"][0, 0], assembled(f * dx))
    assert assembled(u * dx).item() == pytest.approx(-1j)


def test_a_periodic_condition_ties_complex_values():
    f, u, v = function(), ufl.TrialFunction(P1), ufl.TestFunction(P1)
    a, L = inner(grad(u), grad(v)) * dx + 1j * inner(u, v) * dx, inner(f, v) * dx
    problem = fx.LinearProblem(a, L, bcs=[fx.periodic(P1, 0)], inputs={"f": complex_field(f)})
    f.x.array[:] = noise(16)
    points = np.rint(3 * P1.tabulate_dof_coordinates()) % [3, 4, 1]
    tie = np.eye(12)[np.unique(points, axis=0, return_inverse=True)[1]]
    exact = tie @ np.linalg.solve(tie.T @ assembled(a) @ tie, tie.T @ assembled(L).numpy())
    assert_close(problem.solve({"f": f})["u"][0], torch.from_numpy(exact))


def test_a_real_initial_state_becomes_complex():
    u, old, v = function(), function(), ufl.TestFunction(P1)
    F = inner(1j * (u - old) + 0.1 * abs(u) ** 2 * u, v) * dx - 0.1 * inner(grad(u), grad(v)) * dx
    inputs = {"old": fx.GaussianField(old, 0.5)}
    problem = fx.Problem(F, u, inputs=inputs, feedback={"old": "u"}, horizon=2)
    sample = problem.sample(1, seed=0)
    assert not sample["old"].imag.any()
    first, second = (state["u"][0] for state in problem.trajectory(sample, 2))
    old.x.array[:], u.x.array[:] = first, second
    assert first.imag.any() and assembled(F).abs().max() < 1e-8 * first.abs().max()
    operator = trained(problem).lenient()
    states = operator.rollout(sample, 2)["u"]
    assert_close(operator({"old": states[:, 0]})["u"], states[:, 1])


@pytest.mark.parametrize("wall", [2, 2j])
def test_values_decide_whether_a_problem_is_complex(wall):
    f, u, v = function(), ufl.TrialFunction(P1), ufl.TestFunction(P1)
    a, L = constant(3) * inner(grad(u), grad(v)) * dx, inner(f, v) * dx
    bcs = [fem.dirichletbc(constant(wall), LEFT, P1)]
    problem = fx.LinearProblem(a, L, bcs=bcs, inputs={"f": fx.GaussianField(f, 0.5)})
    f.x.array[:] = noise(16).real
    exact = solved(a, L, wall)
    assert_close(problem.solve({"f": f})["u"][0], exact if wall.imag else exact.real)
    assert all(isinstance(term, MatrixTerm) for term in problem.discrete.forms["u"].terms)


def test_what_has_no_complex_meaning_is_refused():
    u, f, v = function(), function(), ufl.TestFunction(P1)
    inputs = {"f": complex_field(f)}
    for term in ufl.max_value(u, 0), ufl.conditional(u > 0, 1, 2), ufl.erf(u):
        with pytest.raises(fx.InputError, match="to a complex number"):
            fx.Problem(inner(term - f, v) * dx, u, inputs=inputs)
    real = fem.Function(P1, dtype=np.float64)
    with pytest.raises(fx.InputError, match="'u' is real"):
        fx.Problem(inner(real - f, v) * dx, real, inputs=inputs)
    with pytest.raises(fx.InputError, match="has float64 values"):
        fx.Problem(inner(u - f, v) * dx, u, [fem.dirichletbc(0.0, LEFT, P1)], inputs)
    with pytest.raises(fx.InputError, match="different objects"):
        fx.Complex(fx.Uniform(f, 0, 1), fx.Uniform(u, 0, 1))
    with pytest.raises(fx.InputError, match="complex values themselves"):
        fx.Complex(fx.Uniform(f, 0, 1), fx.Empirical(f, noise(9, 16).real))
