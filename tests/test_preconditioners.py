"""What is chosen for a Jacobian, and that the loss it gives is sound."""

import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem
from small_problems import beam, box, clamp, dense_condition, draw, flow, hessian_spectrum, scalar

import fxpils as fx
from fxpils import SupervisedLoss
from fxpils.core import batches
from fxpils.losses.selection import select_loss

CHOICES = {
    "elliptic": ("GAMG V-cycle, in the dual", lambda: scalar(16, 16)),
    "negative": ("GAMG", lambda: scalar(16, 16, sign=-1)),
    "neumann": ("GAMG", lambda: scalar(16, 16, walls=False)),
    "one free node": ("GAMG", lambda: scalar(2, 2)),
    "one square": ("GAMG", lambda: scalar(1, 1, walls=False)),
    "jump": ("GAMG V-cycle, in the dual", lambda: scalar(16, 16, k="jump")),
    "elasticity": ("GAMG", lambda: beam(12, 12)),
    "cantilever": ("LU", lambda: beam(24, 6)),
    "stokes": ("block norm", lambda: flow(4, 4)),
    "tiny stokes": ("block norm", lambda: flow(2, 2)),
    "thin fluid": ("block norm", lambda: flow(6, 6, viscosity=1e-6)),
    "thick fluid": ("block norm", lambda: flow(4, 4, viscosity=1e6, sign=1)),
    "mixed": ("block norm", lambda: flow(4, 4, kind="mixed", sign=1)),
    "stabilised": ("block norm", lambda: flow(8, 8, kind="stabilised", sign=1, viscosity=1e-6)),
    "channel": ("LU", lambda: flow(30, 2, size=(50.0, 1.0), outlet=True)),
    "convection": ("LU factorisation, in the sobolev", lambda: scalar(16, 16, flow=30)),
    "helmholtz": ("LU", lambda: scalar(16, 16, reaction=-400)),
    "navier-stokes": ("LU", lambda: flow(4, 4, kind="inertia", viscosity=0.05)),
    "indefinite flow": ("LU", lambda: flow(4, 4, reaction=-200)),
    "form P": ("GAMG V-cycle of the form P, in the dual", lambda: scalar(16, 16, flow=3, P=True)),
    "block form P": ("of the form P, in the dual", lambda: flow(4, 4, P=True)),
}


class Dense(fx.LinearMap):
    def __init__(self, matrix, transpose=None):
        self.matrix = torch.as_tensor(matrix)
        self.transpose = self.matrix.T if transpose is None else torch.as_tensor(transpose)

    def apply(self, x):
        return x @ self.matrix.T.to(x)

    def apply_transpose(self, x):
        return x @ self.transpose.T.to(x)


def jacobian(problem):
    return problem.linearize(*draw(problem, 1)).jacobian.toarray()


@pytest.mark.parametrize("case", CHOICES)
def test_the_automatic_choice_vanishes_at_the_solution(case):
    expected, make = CHOICES[case]
    problem = make()
    loss, inputs = fx.PreconditionedLoss(problem), draw(problem)[1]
    assert expected in loss.description and loss.metric.contraction < 0.7
    solution = problem.solve(inputs)
    zero = {name: 0 * values for name, values in solution.items()}
    assert (loss.per_sample(solution, inputs).abs() < 1e-16 * loss.per_sample(zero, inputs)).all()
    single = [batches.convert(fields, torch.float32) for fields in (zero, inputs)]
    torch.testing.assert_close(loss(*single), loss(zero, inputs).float(), rtol=1e-4, atol=0)


@pytest.mark.parametrize(("viscosity", "sign"), [(1e-6, -1), (1e6, 1)])
def test_the_block_norm_does_not_depend_on_units_or_signs(viscosity, sign):
    def value(problem, viscosity):
        solution, inputs = draw(problem)
        solution["u"] /= viscosity
        return viscosity * fx.PreconditionedLoss(problem)(solution, inputs).item()

    other = value(flow(6, 6, viscosity=viscosity, sign=sign), viscosity)
    assert other == pytest.approx(value(flow(6, 6), 1), rel=0.05)


def test_elasticity_gets_its_rotation():
    problem = beam(24, 6)
    loss = fx.PreconditionedLoss(problem, "gamg")
    operator = loss.metric.preconditioners[0].maps[0].maps[0].solver.ksp.getOperators()[0]
    modes = np.array([v.array_r for v in operator.getNearNullSpace().getVecs()])
    points = problem.signature.unknowns["u"].parts[0].nodes.points
    rotation = (points[:, ::-1] * [-1, 1]).ravel()
    np.testing.assert_allclose(modes.T @ modes @ rotation, rotation, atol=1e-12)


@pytest.mark.parametrize(
    ("make", "preconditioner"),
    [
        *[(lambda c=c: scalar(16, 16, reaction=-c), "lu") for c in (21, 50.5, 400, 5000)],
        *[(lambda: scalar(16, 16, reaction=-21), name) for name in ("gamg", "gmg", "hypre")],
        (lambda: scalar(8, 8, flow=8), "lu"),
        (
            lambda: scalar(8, 8),
            "-pc_type mg -mg_levels_ksp_type richardson -mg_levels_pc_type none",
        ),
        (lambda: flow(4, 4), "lu"),
        (lambda: flow(4, 4, reaction=-25), "hypre"),
        (lambda: flow(4, 4, reaction=-25), "gamg"),
    ],
)
def test_an_indefinite_norm_is_refused(make, preconditioner):
    with pytest.raises(fx.InputError, match="symmetric positive definite"):
        fx.PreconditionedLoss(make(), preconditioner, "dual")


@pytest.mark.parametrize("preconditioner", ["gamg", "hypre", "lu"])
@pytest.mark.parametrize("case", ["negative", "neumann", "jump", "elasticity"])
def test_a_definite_norm_is_accepted(case, preconditioner):
    loss = fx.PreconditionedLoss(CHOICES[case][1](), preconditioner, "dual")
    assert hessian_spectrum(loss)[0] > 0


@pytest.mark.parametrize(("k", "adaptation"), [("groups", "nearest of 8"), ("smooth", "rescaled")])
def test_a_varying_coefficient_is_adapted_to_where_that_helps(k, adaptation):
    problem = scalar(12, 12, k=k)
    loss = fx.PreconditionedLoss(problem, norm="mass")
    assert adaptation in loss.description
    assert ("rescaled" in loss.description) != ("nearest" in loss.description)
    samples = list(batches.chunks(draw(problem, 4)[1], 1))
    adapted = [dense_condition(loss, sample) for sample in samples]
    loss.metric.anchors = loss.metric.rescaling = None
    frozen = [dense_condition(loss, sample) for sample in samples]
    assert max(adapted) < 200 and np.log(frozen).mean() > np.log(adapted).mean() + 1


def test_independent_materials_without_an_energy_get_a_factorisation_each():
    assert fx.PreconditionedLoss(scalar(12, 12, k="materials")).metric.energy
    problem = scalar(12, 12, k="materials", flow=1)
    loss = fx.PreconditionedLoss(problem)
    assert "of each sample" in loss.description
    solution, inputs = draw(problem)
    error = problem.signature.impose(solution, inputs)["u"] - problem.solve(inputs)["u"]
    exact = (error * loss.metric.error_norm(error)).sum(dim=1) / 2
    torch.testing.assert_close(loss.per_sample(solution, inputs), exact)
    u = solution["u"].requires_grad_()
    assert torch.autograd.gradcheck(lambda u: loss({"u": u}, inputs), u, fast_mode=True)
    with pytest.raises(fx.InputError, match="cannot be saved"):
        loss.metric.replayed(portable=True)


def test_a_fixed_jump_needs_no_adaptation():
    loss = fx.PreconditionedLoss(scalar(16, 16, k="jump"), "gamg", "mass")
    assert "GAMG V-cycle, in" in loss.description and dense_condition(loss) < 20


def test_a_users_map_is_an_inverse_or_a_norm():
    problem = scalar(8, 8, flow=8)
    exact = fx.PreconditionedLoss(problem, Dense(np.linalg.pinv(jacobian(problem))), "euclidean")
    assert dense_condition(exact) == pytest.approx(1)
    saddle = flow(2, 2)
    weights = Dense(2 * np.eye(saddle.signature.size))
    sample = draw(saddle)
    plain = fx.PreconditionedLoss(saddle, "none")(*sample)
    torch.testing.assert_close(fx.PreconditionedLoss(saddle, weights)(*sample), 2 * plain)


def test_a_users_faulty_map_is_refused():
    problem = scalar(8, 8, flow=8)
    inverse = np.linalg.pinv(jacobian(problem))
    faults = {
        "transpose": Dense(inverse, inverse),
        r"fails on .*\(batch, 81\)": Dense(np.eye(5)),
        r"has to map .*\(batch, 81\)": Dense(inverse[:5]),
        "zero, NaN": Dense(0 * inverse),
    }
    for message, linear_map in faults.items():
        with pytest.raises(fx.InputError, match=message):
            fx.PreconditionedLoss(problem, linear_map)


@pytest.mark.parametrize("replay", [False, True])
def test_refresh_follows_the_state(replay):
    V = fem.functionspace(box(16), ("Lagrange", 1))
    u, f, v = fem.Function(V), fem.Function(V), ufl.TestFunction(V)
    F = (u.dx(0) * v.dx(0) + (u**3 - f) * v) * ufl.dx
    problem = fx.Problem(F, u, bcs=[clamp(V)], inputs={"f": fx.GaussianField(f, length=0.3)})
    loss, (noise, inputs) = (
        fx.PreconditionedLoss(problem, "auto", "mass", replay=replay),
        draw(problem, 1),
    )
    far = {"u": 0 * noise["u"] + 20}
    system = problem.linearize(far, inputs)
    error = system.admissible(noise["u"])

    def missed():
        recovered = loss.metric.maps(inputs)[0](error @ torch.tensor(system.jacobian.toarray()))
        return (recovered - error).norm() / error.norm()

    assert missed() > 1
    loss.refresh(far, inputs)
    assert missed() < 0.1
    with pytest.raises(fx.InputError, match="NaN"):
        loss.refresh({"u": far["u"] * np.nan}, inputs)


def test_the_supervised_loss_is_the_exactly_preconditioned_one():
    for problem in scalar(8, 8, walls="input"), scalar(8, 8, walls=False), flow(4, 4):
        loss, sample = select_loss(problem, "supervised", "auto", 1), draw(problem, 3)
        exact = fx.PreconditionedLoss(problem, "lu", "mass")
        torch.testing.assert_close(loss.per_sample(*sample), exact.per_sample(*sample))
        x = next(iter(sample[0].values())).requires_grad_()
        torch.testing.assert_close(*(torch.autograd.grad(f(*sample), x) for f in (loss, exact)))


@pytest.mark.parametrize(("memory", "solves"), [(10**6, 4), (3500, 6), (0, 8)])
def test_labels_are_remembered_within_a_bound(memory, solves):
    problem = scalar(8, 8)
    loss = SupervisedLoss(problem, memory)
    sample = [batches.convert(fields, torch.float32) for fields in draw(problem, 4)]
    first = loss.per_sample(*sample)
    shuffled = loss.per_sample(*(batches.select(fields, [2, 0, 3, 1]) for fields in sample))
    torch.testing.assert_close(shuffled, first[[2, 0, 3, 1]])
    assert loss.solves == solves and first.dtype == torch.float32
