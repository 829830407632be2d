"""Features in combination, where each is right alone and the pair can go wrong silently."""

import functools

import basix.ufl
import operators
import pytest
import torch
import ufl
from dolfinx import fem
from small_problems import box, clamp, flow, scalar

import fxpils as fx
from fxpils import memory
from fxpils.core.matching import as_field


def two_fields(order="fg", factor=1.0):
    """A definite system whose second equation is multiplied by ``factor``."""
    V = fem.functionspace(box(8), ("Lagrange", 1))
    W = V.clone()
    a, b = fem.Function(V, name="a"), fem.Function(W, name="b")
    v, w, data = ufl.TestFunction(V), ufl.TestFunction(W), {n: fem.Function(V) for n in "fg"}
    F = [
        (a.dx(0) * v.dx(0) + (b - data["f"]) * v) * ufl.dx,
        fem.Constant(V.mesh, factor) * (b.dx(0) * w.dx(0) + (a - data["g"]) * w) * ufl.dx,
    ]
    inputs = {name: fx.GaussianField(data[name], length=0.3) for name in order}
    return fx.Problem(F, [a, b], [clamp(V), clamp(W)], inputs)


def test_an_operator_does_not_move_to_inputs_in_another_order():
    problem = two_fields()
    operator = fx.Operator(fx.LatticeNet(problem), problem.signature, problem.scales)
    with pytest.raises(fx.InputError, match="order"):
        operator.on(two_fields("gf"))


@pytest.mark.parametrize("make", [lambda: flow(4, 4, P=True), lambda: two_fields(factor=1e-3)])
def test_estimates_are_exact_with_a_form_p_and_with_scaled_equations(make):
    problem = make()
    inputs = problem.sample(2, seed=0, dtype=torch.float64)
    off = {name: 1.1 * values for name, values in problem.solve(inputs).items()}
    for estimate in problem.estimate_error(off, inputs).values():
        assert estimate.tolist() == pytest.approx([0.1, 0.1], rel=1e-6)


def test_a_sub_function_of_an_input_is_not_taken_for_a_fixed_one():
    element = basix.ufl.element("Lagrange", "interval", 1)
    W = fem.functionspace(box(4), basix.ufl.mixed_element([element, element]))
    w, old, v = fem.Function(W), fem.Function(W), ufl.TestFunction(W)
    F = (ufl.inner(w, v) - old[0] * v[0] - old.sub(1) * v[1]) * ufl.dx
    with pytest.raises(fx.InputError, match=r"ufl\.split"):
        fx.Problem(F, w, inputs={"old": fx.GaussianField(old, length=0.5)})


def test_a_test_sample_without_a_solution_does_not_cost_the_operator(monkeypatch):
    problem = two_fields()
    assert problem.scales

    def refuse(*_):
        raise fx.InputError("The sources do not sum to zero.")

    monkeypatch.setattr(problem.newton, "solve", refuse)
    with pytest.warns(UserWarning, match="Only 0 of 8"):
        metrics = fx.train(problem, steps=2, test_samples=8, quiet=True).metrics
    assert metrics["failed"] and metrics["failed_solves"] == 8 * ["The sources do not sum to zero."]


def test_main_takes_a_partial_function(tmp_path):
    def make(cells: int, factor: float = 1.0):
        return scalar(cells, cells)

    flags = ["--steps", "2", "--test-samples", "0", "--quiet", "--out", str(tmp_path)]
    assert fx.main(functools.partial(make, 4), flags).signature.size == 25


def test_the_ranks_of_a_node_share_its_memory(monkeypatch):
    half = memory.available_bytes() / 2
    memory.require(half, "The job", "")
    monkeypatch.setenv("MPI_LOCALNRANKS", "4")
    with pytest.raises(fx.InputError, match="GB"):
        memory.require(half, "The job", "")


def test_a_mixed_input_takes_one_number_for_each_component():
    layout = operators.diffusion().signature.inputs["m"]
    (values,) = as_field((1.0, 2.0, 3.0), layout, "m")
    found = [values[dofs].unique().tolist() for part in layout.parts for dofs in part.dofs.T]
    assert found == [[1], [2], [3]]


def test_a_long_horizon_has_fewer_test_samples(monkeypatch):
    problem = operators.heat()
    assert problem.test_size(None) == 256
    monkeypatch.setattr(problem.discrete, "horizon", 100_000)
    assert problem.test_size(None) == 8


def test_a_count_that_is_no_whole_number_is_refused(square):
    s = square()
    with pytest.raises(fx.InputError, match=r"horizon is 10\.0"):
        fx.Problem(s.laplace * ufl.dx, s.u, inputs={"f": fx.Uniform(s.f, 0, 1)}, horizon=1 / 0.1)
    with pytest.raises(fx.InputError, match="seed is None"):
        fx.train(scalar(4, 4), seed=None)
