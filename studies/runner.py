"""Trains each method at each rate, chooses one on validation samples, and repeats it."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import fxpils as fx
from fxpils import baselines
from fxpils.core.stepping import Schedule
from fxpils.problems.paper import BENCHMARKS, NETWORKS
from fxpils.training.evaluation import evaluate
from studies.cache import Cache
from studies.data import Spec, on_training_set, problem_of, references
from studies.methods import Method, preconditioned_loss
from studies.sizes import Sizes


class Run(NamedTuple):
    """All that one training run and its figures depend on."""

    spec: Spec
    method: Method
    rate: float
    seed: int
    steps: int
    batch: int
    paper_networks: bool
    validation_samples: int
    test_samples: int


class Outcome(NamedTuple):
    """A method at its chosen rate: the run and the result of each seed."""

    runs: list[Run]
    results: list[dict[str, Any]]

    def errors(self, unknown: str) -> list[float]:
        """In per cent."""
        return [100 * result["test"][unknown] for result in self.results]

    def error(self, unknown: str = "u") -> float:
        return fmean(self.errors(unknown))

    def cell(self, unknown: str = "u") -> str:
        errors = self.errors(unknown)
        if not math.isfinite(sum(errors)):
            return "diverged"
        return f"{fmean(errors):.2f}" + (f" ± {stdev(errors):.2f}" if len(errors) > 1 else "")

    def columns(self) -> dict[str, str]:
        return {"Error": self.cell(), "Rate": self.rate}

    @property
    def rate(self) -> str:
        return f"{self.runs[0].rate:g}"

    @property
    def milliseconds(self) -> str:
        return f"{1000 * fmean(result['step_seconds'] for result in self.results):.0f}"


class Runner:
    """What the studies share: their sizes, and the cache of references and runs."""

    def __init__(self, sizes: Sizes, folder: Path) -> None:
        self.sizes, self.cache = sizes, Cache(folder / "cache")

    def spec(self, name: str, modes: int | None = None) -> Spec:
        size, usual = {
            "poisson": (self.sizes.poisson_nodes, 10),
            "allen-cahn": (self.sizes.allen_cahn_nodes, 4),
            "stokes": (self.sizes.stokes_size, 10),
        }[name]
        return Spec(name, size, modes or usual)

    def method(self, spec: Spec, loss: str) -> Method:
        """That loss, with the problem's usual network and training set."""
        sizes = self.sizes
        network = sizes.stokes_network if spec.name == "stokes" else sizes.grid_network
        samples = sizes.trajectories if spec.name == "allen-cahn" else sizes.training_samples
        return Method(loss, "deeponet" if "deeponet" in loss else network, samples)

    def label(self, spec: Spec) -> str:
        return f"{spec.label}, network '{self.method(spec, 'plain').network}'"

    def compare(self, entries: Sequence[tuple[Spec, Method]], seeds: int = 0) -> list[Outcome]:
        sizes, seeds = self.sizes, seeds or self.sizes.sweep_seeds
        shared: Any = [getattr(sizes, name) for name in Run._fields[4:]]
        trials = [[Run(*entry, rate, 0, *shared) for rate in sizes.rates] for entry in entries]
        tried = self._results(trials)
        chosen = [min(runs, key=lambda run: _score(tried[run])) for runs in trials]
        repeats = [[run._replace(seed=seed) for seed in range(seeds)] for run in chosen]
        results = self._results(repeats)
        return [Outcome(runs, [results[run] for run in runs]) for runs in repeats]

    def _results(self, groups: list[list[Run]]) -> dict[Run, Any]:
        runs = [run for group in groups for run in group]
        return dict(zip(runs, self.cache.map(self._train, runs), strict=True))

    def errors(self, operator: Any, spec: Spec, purpose: str, count: int) -> dict[str, float]:
        inputs, states = references(self.cache, spec, purpose, count)
        evaluation = evaluate(operator, [(Schedule(inputs), states)])
        assert evaluation is not None
        return evaluation.metrics()["test_error"]

    def _train(self, run: Run) -> dict[str, Any]:
        spec, method = run.spec, run.method
        problem = problem_of(spec)
        if method.samples:
            problem = on_training_set(self.cache, spec, method.samples, method.loss == "supervised")
        model, loss = baselines.select(
            method.loss,
            problem,
            method.network,
            equation=BENCHMARKS[spec.name].equation,
            networks=NETWORKS if run.paper_networks else None,
            preconditioner="gmg",
            seed=run.seed,
        )
        if loss == "preconditioned":
            loss = preconditioned_loss(problem, method)
        settings = {"steps": run.steps, "batch": run.batch, "rate": run.rate, "seed": run.seed}
        try:
            operator = fx.train(problem, model, loss=loss, test_samples=0, quiet=True, **settings)
        except fx.TrainingError as error:
            failed = dict.fromkeys(problem.unknowns, math.inf)
            return {
                "validation": failed,
                "test": failed,
                "step_seconds": math.nan,
                "why": str(error),
            }
        operator.save(self.cache.path(run, ".h5"))
        return {
            "validation": self.errors(operator, spec, "validation", run.validation_samples),
            "test": self.errors(operator, spec, "test", run.test_samples),
            "step_seconds": operator.metrics["train_seconds"] / run.steps,
            "parameters": sum(weights.numel() for weights in operator.parameters()),
        }

    def budget(self, seeds: int = 0) -> str:
        """The sizes in words."""
        sizes = self.sizes
        return (
            f"Errors are mean relative L² errors in % on {sizes.test_samples} test samples, from "
            f"{seeds or sizes.sweep_seeds} seed(s); ± is the standard deviation between seeds. "
            f"Each run takes {sizes.steps} steps of {sizes.batch} samples with the default recipe "
            f"and networks of {'the paper’s' if sizes.paper_networks else 'their default'} sizes. "
            f"Each rate is the best of {', '.join(f'{rate:g}' for rate in sizes.rates)} on "
            f"{sizes.validation_samples} validation samples. Unless stated, the training set is "
            f"{sizes.training_samples} fixed samples, drawn with replacement."
        )


def _score(result: dict[str, Any]) -> float:
    total = sum(result["validation"].values())
    return math.inf if math.isnan(total) else total
