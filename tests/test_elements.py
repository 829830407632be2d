"""Problems on H(div) and H(curl) elements, from their solves to their preconditioners."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy.sparse.linalg import spsolve
from ufl import curl, div, dx, inner

import fxpils as fx
from fxpils import memory

OWN = {"RT": div, "BDM": div, "N1curl": curl, "N2curl": curl}


def box(cells, dim):
    return (mesh.create_unit_square, mesh.create_unit_cube)[dim - 2](MPI.COMM_SELF, *[cells] * dim)


def definite(family, degree, dim, cells):
    """The element's own inner product, with a field in the same space as load and boundary data."""
    V = fem.functionspace(domain := box(cells, dim), (family, degree))
    u, v, f, k = fem.Function(V), ufl.TestFunction(V), fem.Function(V), fem.Constant(domain, 1.0)
    F = (inner(OWN[family](u), OWN[family](v)) + k * inner(u, v) - 30 * inner(f, v)) * dx
    facets = mesh.locate_entities_boundary(domain, dim - 1, lambda x: x[0] < 1e-9)
    wall = fem.dirichletbc(f, fem.locate_dofs_topological(V, dim - 1, facets))
    inputs = {"f": fx.GaussianField(f, length=0.6), "k": fx.Uniform(k, 20, 40)}
    return fx.Problem(F, u, [wall], inputs), F, wall


def by_dolfinx(problem, F, wall, inputs):
    u = problem.unknowns["u"]
    problem.inputs["f"].x.array[:], problem.inputs["k"].value = inputs["f"][0], inputs["k"].item()
    u.x.array[:] = 0
    wall.set(u.x.array)
    matrix = fem.assemble_matrix(fem.form(ufl.derivative(F, u)), [wall]).to_scipy()
    residual = fem.assemble_vector(fem.form(F)).array
    residual[wall.dof_indices()[0]] = 0
    return u.x.array - spsolve(sp.csc_array(matrix), residual)


CASES = [("RT", 1, 2), ("BDM", 1, 2), ("N1curl", 2, 2), ("N1curl", 1, 3), ("RT", 1, 3)]


@pytest.mark.parametrize(("family", "degree", "dim"), CASES)
def test_without_a_factorisation_hypre_solves_as_dolfinx_does(family, degree, dim, monkeypatch):
    monkeypatch.setitem(memory.LARGEST_FACTORISATION, dim, 0)
    contractions = []
    for cells in {2: (8, 32), 3: (3, 8)}[dim]:
        problem, *forms = definite(family, degree, dim, cells)
        loss = fx.PreconditionedLoss(problem)
        assert "AMS or ADS" in loss.description and "dual norm" in loss.description
        contractions.append(loss.metric.contraction)
    assert max(contractions) < 0.85
    inputs = problem.sample(1, 0, torch.float64)
    expected = by_dolfinx(problem, *forms, inputs)
    assert (
        np.abs(problem.solve(inputs)["u"][0].numpy() - expected).max() < 1e-8 * abs(expected).max()
    )


@pytest.mark.parametrize("family", ["RT", "N1curl"])
def test_errors_are_those_of_the_elements_own_derivative(family):
    problem, *_ = definite(family, 2, 2, 6)
    operator = fx.train(problem, steps=400, test_samples=8, quiet=True)
    inputs = next(problem.test_batches(8))
    prediction, solution = operator(inputs), problem.solve(inputs)
    ours, exact = (fem.Function(problem.unknowns["u"].function_space) for _ in range(2))
    for metric, of in ("test_error", lambda u: u), ("gradient_error", OWN[family]):
        missed, size = (fem.form(inner(of(x), of(x)) * dx) for x in (ours - exact, exact))
        expected = []
        for predicted, solved in zip(prediction["u"], solution["u"], strict=True):
            ours.x.array[:], exact.x.array[:] = predicted, solved
            expected.append(np.sqrt(fem.assemble_scalar(missed) / fem.assemble_scalar(size)))
        assert operator.metrics[metric]["u"] == pytest.approx(np.mean(expected), rel=1e-3)
        assert np.mean(expected) < 0.25
    estimates = problem.estimate_error(prediction, inputs, norm="gradient")["u"]
    assert estimates.tolist() == pytest.approx(expected, rel=0.05)
    with pytest.raises(fx.RangeError, match="rougher"):
        operator(inputs | {"f": inputs["f"][:, torch.randperm(len(ours.x.array))]})


def mixed_poisson(cells, dim):
    V, Q = (
        fem.functionspace(domain, e) for domain in [box(cells, dim)] for e in (("RT", 1), ("DG", 0))
    )
    flux, p, f = fem.Function(V, name="flux"), fem.Function(Q, name="p"), fem.Function(Q)
    v, q = ufl.TestFunction(V), ufl.TestFunction(Q)
    F = [(inner(flux, v) - p * div(v)) * dx, (f - div(flux)) * q * dx]
    return fx.Problem(F, [flux, p], inputs={"f": fx.GaussianField(f, length=0.5, mean=1)})


@pytest.mark.parametrize(("dim", "sizes"), [(2, (8, 32)), (3, (3, 7))])
def test_a_mixed_problem_has_a_block_norm_that_holds_on_finer_meshes(dim, sizes, monkeypatch):
    problem = mixed_poisson(sizes[0], dim)
    inputs = problem.sample(1, 0, torch.float64)
    expected = problem.solve(inputs)
    monkeypatch.setitem(memory.LARGEST_FACTORISATION, dim, 0)
    coarse, fine = (mixed_poisson(cells, dim) for cells in sizes)
    torch.testing.assert_close(coarse.solve(inputs), expected, rtol=1e-7, atol=1e-9)
    loss = fx.PreconditionedLoss(fine)
    assert "block norm (auxiliary" in loss.description and loss.metric.contraction < 0.9
    assert fine.solve(fine.sample(1, 0)) and fine.newton._inverse._direct is None


def test_a_compiled_form_is_refused_with_what_to_pass():
    problem, F, _ = definite("RT", 1, 2, 2)
    inputs = {"k": fx.Uniform(problem.inputs["k"], 1, 2)}
    with pytest.raises(fx.InputError, match=r"what you gave to fem\.form"):
        fx.Problem(fem.form(F), problem.unknowns["u"], inputs=inputs)
