"""One setting varied at a time."""

import math

import fxpils as fx
from studies.conditioning import Condition
from studies.data import Spec, problem_of
from studies.page import Page
from studies.runner import Run, Runner


def blend(runner: Runner) -> Page:
    """The error against κ, as P goes from the identity to the exact inverse."""
    spec, shares = runner.spec("poisson", modes=4), runner.sizes.blends
    method = runner.method(spec, "preconditioned")
    outcomes = runner.compare([(spec, method._replace(blend=t)) for t in (*shares, None)])
    conditions = [*(Condition(spec, "blend", t) for t in shares), Condition(spec, "preconditioned")]
    numbers = runner.cache.map(Condition.measure, conditions)
    rows = [
        {"t": str(share), "κ": f"{number:.3g}", **outcome.columns()}
        for share, number, outcome in zip([*shares, "V-cycle"], numbers, outcomes, strict=True)
    ]
    errors = [outcome.error() for outcome in outcomes]
    curves = {"blend": (numbers[:-1], errors[:-1]), "V-cycle": (numbers[-1:], errors[-1:])}
    notes = f"P = (1 − t) I + t A⁻¹. {runner.label(spec)}. {runner.budget()}"
    return Page("From no preconditioner to the exact one", notes, rows, curves, "κ")


def samples(runner: Runner) -> Page:
    """Training sets of several sizes against fresh samples."""
    spec, counts = runner.spec("poisson"), runner.sizes.set_sizes
    cases = [(loss, count) for count in counts for loss in ("preconditioned", "supervised")]
    methods = [
        runner.method(spec, loss)._replace(samples=count)
        for loss, count in [*cases, ("preconditioned", None)]
    ]
    outcomes = runner.compare([(spec, method) for method in methods])
    rows = [
        {"Samples": method.samples or "fresh", "Loss": method.loss, **outcome.columns()}
        for method, outcome in zip(methods, outcomes, strict=True)
    ]
    errors = [outcome.error() for outcome in outcomes]
    curves = {
        "preconditioned": (counts, errors[:-1:2]),
        "supervised": (counts, errors[1::2]),
        "preconditioned, fresh samples": (counts, errors[-1:] * len(counts)),
    }
    notes = f"{runner.label(spec)}. Both losses get the same sets. {runner.budget()}"
    return Page("Training-set size", notes, rows, curves, "training samples")


def resolution(runner: Runner) -> Page:
    """Operators trained on one grid and evaluated on others."""
    spec, sides = runner.spec("poisson"), runner.sizes.resolutions
    losses = ("preconditioned", "supervised")
    outcomes = runner.compare([(spec, runner.method(spec, loss)) for loss in losses])

    def error_on(job: tuple[Run, Spec]) -> float:
        run, target = job
        if not (path := runner.cache.path(run, ".h5")).exists():  # The run diverged.
            return math.inf
        operator = fx.load(path).on(problem_of(target))
        return 100 * runner.errors(operator, target, "test", run.test_samples)["u"]

    rows, curves = [], {}
    for loss, outcome in zip(losses, outcomes, strict=True):
        jobs = [[(run, spec._replace(size=side)) for run in outcome.runs] for side in sides]
        errors = [sum(runner.cache.map(error_on, seeds)) / len(seeds) for seeds in jobs]
        cells = {f"{side}²": f"{error:.2f}" for side, error in zip(sides, errors, strict=True)}
        rows.append({"Loss": loss, **cells})
        curves[loss] = (sides, errors)
    notes = (
        f"Trained on {runner.label(spec)}; tested against each grid's own finite-element solution. "
        f"{runner.budget()}"
    )
    return Page("Evaluation on other grids", notes, rows, curves, "nodes along a side")


def schur(runner: Runner) -> Page:
    """The weight of the pressure in Stokes' block norm."""
    spec, weights = runner.spec("stokes"), runner.sizes.schur_weights
    methods = [runner.method(spec, "preconditioned")._replace(schur_weight=w) for w in weights]
    outcomes = runner.compare([(spec, m) for m in (runner.method(spec, "plain"), *methods)])
    rows = []
    for weight, outcome in zip([None, *weights], outcomes, strict=True):
        conditions = [
            Condition(spec, loss, weight) if weight else Condition(spec, "plain")
            for loss in ("block norm", "published block norm")
        ]
        ours, published = runner.cache.map(Condition.measure, conditions)
        rows.append(
            {
                "Schur weight": str(weight or "none"),
                "κ": f"{ours:.3e}",
                "κ with ω / diag(M_p)": f"{published:.3e}",
                "Velocity": outcome.cell("u"),
                "Pressure": outcome.cell("p"),
                "Rate": outcome.rate,
            }
        )
    curves = {
        label: (weights, [outcome.error(name) for outcome in outcomes[1:]])
        for label, name in (("velocity", "u"), ("pressure", "p"))
    }
    notes = f"{runner.label(spec)}. κ is with the exact inverse of the velocity's block. "
    notes += "The first κ has the pressure's block that training uses, the second the paper's. "
    notes += runner.budget()
    return Page("The Schur weight", notes, rows, curves, "Schur weight")
