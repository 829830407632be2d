"""Methods side by side."""

from studies.page import Page
from studies.runner import Runner

LOSSES = {
    "poisson": (
        *("preconditioned", "supervised", "plain", "pino"),
        *("pi-deeponet", "pi-deeponet-random", "energy", "last-layer"),
    ),
    "allen-cahn": ("preconditioned", "supervised", "pino", "pi-deeponet"),
    "stokes": ("preconditioned", "supervised", "plain", "pi-deeponet"),
}


def main_table(runner: Runner) -> Page:
    """Each method on each problem."""
    sizes = runner.sizes
    specs = [runner.spec(name) for name in sizes.problems]
    entries = [(spec, runner.method(spec, loss)) for spec in specs for loss in LOSSES[spec.name]]
    rows = []
    curves: dict[str, tuple[list, list]] = {}
    for (spec, method), outcome in zip(entries, runner.compare(entries, sizes.seeds), strict=True):
        first = outcome.results[0]
        rows.append(
            {
                "Problem": spec.label,
                "Loss": method.loss,
                "Network": method.network,
                "Parameters": first.get("parameters", ""),
                "Error": [f"{name}: {outcome.cell(name)}" for name in first["test"]],
                "Rate": outcome.rate,
                "ms a step": outcome.milliseconds,
            }
        )
        places, values = curves.setdefault(method.loss, ([], []))
        places.append(1 + specs.index(spec))
        values.append(outcome.error())
    notes = (
        f"{runner.budget(sizes.seeds)} Allen–Cahn's is {sizes.trajectories} initial states, and "
        "its error is over steps 0 to 10 of a free roll-out. References are finite-element "
        "solutions. A supervised step's time leaves out the solves for its labels."
    )
    xlabel = ", ".join(f"{place}: {spec.name.title()}" for place, spec in enumerate(specs, 1))
    return Page("Methods and problems", notes, rows, curves, xlabel, "error of u in %", logx=False)


def backbone(runner: Runner) -> Page:
    """FNO against GAOT, on Poisson."""
    spec, losses = runner.spec("poisson", modes=4), ("supervised", "preconditioned", "plain")
    entries = [
        (spec, runner.method(spec, loss)._replace(network=network))
        for network in ("fno", "gaot")
        for loss in losses
    ]
    rows = []
    curves: dict[str, tuple[list, list]] = {}
    for (_, method), outcome in zip(entries, runner.compare(entries), strict=True):
        name = method.network.upper()
        row = {"Network": name, "Loss": method.loss, **outcome.columns()}
        rows.append(row | {"ms a step": outcome.milliseconds})
        curves.setdefault(name, ([1, 2, 3], []))[1].append(outcome.error())
    xlabel = ", ".join(f"{place}: {loss}" for place, loss in enumerate(losses, 1))
    notes = f"{spec.label}. {runner.budget()}"
    return Page("FNO against GAOT", notes, rows, curves, xlabel, logx=False)
