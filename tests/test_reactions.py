"""The forces and fluxes with which conditions hold an unknown."""

import basix.ufl
import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
from operators import square, untrained
from torch.testing import assert_close
from ufl import div, dot, dx, grad, inner

import fxpils as fx


def side(domain, axis, at):
    return mesh.locate_entities_boundary(domain, 1, lambda x: np.isclose(x[axis], at))


def on(V, axis, at):
    return fem.locate_dofs_topological(V, 1, side(V.mesh, axis, at))


def solved(problem, inputs):
    return problem.evaluate(problem.solve(inputs), inputs)


def channel(n=3):
    """Navier–Stokes between two plates, whose length varies. The pressure falls by 8 a unit."""
    domain = square(n)
    P2, P1 = (basix.ufl.element("P", "triangle", d, shape=s) for d, s in ((2, (2,)), (1, ())))
    W = fem.functionspace(domain, basix.ufl.mixed_element([P2, P1]))
    w, speed, longer = fem.Function(W, name="w"), *(fem.Constant(domain, 1.0) for _ in range(2))
    (u, p), (v, q), (x, y) = ufl.split(w), ufl.TestFunctions(W), ufl.SpatialCoordinate(domain)
    F = (inner(grad(u), grad(v)) + dot(grad(u) * u, v) - p * div(v) - q * div(u)) * dx
    plates = np.append(side(domain, 1, 0), side(domain, 1, 1))
    inlet = fx.dirichletbc([4 * speed * y * (1 - y), 0], on(W.sub(0), 0, 0), W.sub(0))
    walls = fx.dirichletbc([0, 0], fem.locate_dofs_topological(W.sub(0), 1, plates), W.sub(0))
    outputs = {
        "all": fx.reaction([inlet, walls]),
        "walls": fx.reaction(walls),
        "group": fx.reaction(W.sub(0), plates),
        "drag": -2 / speed**2 * fx.reaction(walls)[0],
    }
    inputs = {"speed": fx.Uniform(speed, 1, 2), "longer": fx.Uniform(longer, 0, 1)}
    motion = ufl.as_vector([longer * x, 0])
    return fx.Problem(F, w, [inlet, walls], inputs, outputs=outputs, displacement=motion)


def test_the_drag_of_a_flow_on_a_moving_mesh():
    problem, speed, length = channel(), np.array([1.0, 1.7]), np.array([1.2, 1.9])
    results = solved(problem, {"speed": speed, "longer": length - 1})
    # The corners' basis functions also feel the inlet's pressure, each on a sixth of a facet.
    drag = 8 * speed * length * (1 - 2 / 18)
    assert np.allclose(results["walls"], np.transpose([-drag, 0 * drag]))
    assert np.allclose(results["drag"][:, 0], 2 * drag / speed**2)
    assert np.allclose(results["all"], 0)
    assert_close(results["group"], results["walls"])


def test_an_operator_keeps_them_and_computes_only_what_they_need(tmp_path):
    problem = channel(6)
    untrained(problem).save(tmp_path / "operator.h5")
    operator, inputs = fx.load(tmp_path / "operator.h5"), problem.sample(2, 0, torch.float64)
    results = operator(inputs)
    assert_close(results["all"].sum(1), problem.reactions({"w": results["w"]}, inputs)["w"].sum(1))
    assert_close(operator(inputs, only="drag")["drag"], results["drag"])

    def drag(speed, longer):
        return operator({"speed": speed, "longer": longer}, only="drag")["drag"]

    assert torch.autograd.gradcheck(drag, [x.requires_grad_() for x in inputs.values()], rtol=1e-4)
    part = problem.signature.unknowns["w"].parts[0]
    is_read = np.isin(part.dofs, operator.signature.outputs["drag"].form.support("w")).any(axis=1)
    assert abs(part.nodes.points[is_read, 1] - 0.5).min() == pytest.approx(0.5 - 1 / 6)


@pytest.mark.parametrize("degree", [1, 3])
def test_a_time_step_with_internal_variables_agrees_with_dolfinx(degree):
    V = fem.functionspace(square(3), ("P", degree, (2,)))
    Q = fem.functionspace(V.mesh, basix.ufl.quadrature_element("triangle", (2, 2), degree=4))
    u, old, plastic, v = fem.Function(V), fem.Function(V), fem.Function(Q), ufl.TestFunction(V)
    dt = fem.Constant(V.mesh, 1.0)
    stress = (1 + dot(old, u) ** 2) * (grad(u) - plastic)
    F = (dot(u - old, v) / dt + inner(stress, grad(v)) - v[1]) * dx(degree=4)
    bcs = [
        fem.dirichletbc(np.array([0.1, 0.2]), on(V, 0, 0), V),
        fem.dirichletbc(0.3, on(V.sub(1), 0, 1), V.sub(1)),
    ]
    inputs = {"old": old, "plastic": plastic, "dt": dt}
    problem = fx.Problem(
        F,
        u,
        bcs,
        {name: fx.Uniform(target, 1, 2) for name, target in inputs.items()},
        outputs={"clamp": fx.reaction(bcs[0]), "roller": fx.reaction(bcs[1]) / 2},
        feedback={"old": "u"},
    )
    rng, dt.value = np.random.default_rng(degree), 1.3
    for function in u, old, plastic:
        function.x.array[:] = rng.random(function.x.array.size)
    reactions = problem.reactions({"u": u}, inputs)["u"][0]
    for bc in bcs:
        bc.set(u.x.array)
    residual, held = fem.assemble_vector(fem.form(F)).array, [bc.dof_indices()[0] for bc in bcs]
    assert np.allclose(reactions, residual * np.isin(range(len(residual)), np.hstack(held)))
    results = problem.evaluate({"u": u}, inputs)
    assert np.allclose(results["clamp"][0], residual[held[0]].reshape(-1, 2).sum(axis=0))
    assert np.allclose(results["roller"], [[residual[held[1]].sum() / 2]])


def test_slip_walls_and_seams_carry_the_load():
    domain = square(3)
    bottom, left, turn = side(domain, 1, 0), side(domain, 0, 0), np.array([[0.8, 0.6], [-0.6, 0.8]])
    V = fem.functionspace(domain, ("P", 2, (2,)))
    u, v, f = fem.Function(V), ufl.TestFunction(V), fem.Constant(domain, np.ones(2))
    F, inputs = (inner(grad(u), grad(v)) - dot(f, v)) * dx, {"f": fx.Uniform(f, 0, 1)}
    pin = fem.dirichletbc(np.zeros(2), fem.locate_dofs_geometrical(V, lambda x: ~x.any(0)), V)
    problem = fx.Problem(F, u, [fx.periodic(V), pin], inputs, outputs={"pin": fx.reaction(pin)})
    assert np.allclose(solved(problem, {"f": (2, 3)})["pin"], [[-2, -3]])

    domain.geometry.x[:, :2] = domain.geometry.x[:, :2] @ turn
    bcs = [fx.slip(V, bottom), fx.slip(V, left)]
    problem = fx.Problem(F, u, bcs, inputs, outputs={"floor": fx.reaction(bcs[0])})
    given = {"f": 5 * turn[1]}
    assert np.allclose(solved(problem, given)["floor"], -given["f"])
    reactions = problem.reactions(problem.solve(given), given)["u"].numpy().reshape(-1, 2)
    assert np.allclose(reactions.sum(0), -given["f"]) and np.allclose(reactions @ turn[0], 0)


@pytest.mark.parametrize("element", [("P", 2), ("P", 3, basix.LagrangeVariant.bernstein)])
def test_a_complex_flux(element):
    V = fem.functionspace(square(2), basix.ufl.element(element[0], "triangle", *element[1:]))
    u, v, f = fem.Function(V, dtype=np.complex128), ufl.TestFunction(V), fem.Constant(V.mesh, 1.0)
    F = inner(grad(u), grad(v)) * dx - inner(2j * f, v) * dx
    bcs = [fx.dirichletbc(0, on(V, 0, 0), V), fx.dirichletbc((3 + 1j) * f, on(V, 0, 1), V)]
    problem = fx.Problem(F, u, bcs, {"f": fx.Uniform(f, 1, 2)}, outputs={"in": fx.reaction(bcs[1])})
    assert np.allclose(solved(problem, {"f": 2})["in"], 2 * (3 + 1j - 1j))


def test_bad_reactions_are_refused():
    V = fem.functionspace(square(2), ("P", 1))
    u, f = fem.Function(V), fem.Constant(V.mesh, 1.0)
    F, bc = (u - f) * ufl.TestFunction(V) * dx, fem.dirichletbc(0.0, on(V, 0, 0), V)
    cases = {
        "No condition in bcs holds": lambda: fx.reaction(V, side(V.mesh, 0, 1)),
        "space of one unknown": lambda: fx.reaction(V.clone(), side(V.mesh, 0, 0)),
        "has no dofs": lambda: fx.reaction(V, side(V.mesh, 0, 2)),
        "indices of facets": lambda: fx.reaction(V, "left"),
        "Write fx.reaction": lambda: fx.reaction(V),
        "cancel": lambda: fx.reaction(fx.periodic(V)),
        "none at": lambda: fx.reaction(bc)[1],
        "Scale a reaction": lambda: u * fx.reaction(bc),
    }
    for message, output in cases.items():
        with pytest.raises(fx.InputError, match=message):
            fx.Problem(F, u, [bc], {"f": fx.Uniform(f, 0, 1)}, outputs={"flux": output()})
