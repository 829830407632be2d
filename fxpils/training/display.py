"""What a run prints."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from fxpils.base import BaseProblem
from fxpils.core.signature import Signature
from fxpils.core.spaces import Layout, Part
from fxpils.networks.network import signature_of
from fxpils.saved import SavedProblem

LINES = 10
"""The number of plain lines that stand for a bar."""


class Display:
    """A live bar on a terminal, and plain lines in a pipe or a log file."""

    def __init__(self, quiet: bool) -> None:
        self._console = Console(
            quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True
        )

    def print(self, text: str) -> None:
        self._console.print(text)

    @contextmanager
    def bar(self, title: str, start: float = 0) -> Iterator[Callable[[float, str], None]]:
        """A function to call with the fraction done and a few words on the state."""
        live, lines, began = self._console.is_terminal, int(start * LINES), time.monotonic()
        progress = Progress(
            TextColumn(f"{title:<16}"),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("left  {task.description}", markup=False),
            console=self._console,
            refresh_per_second=2,
        )
        task = progress.add_task("", total=1, completed=start)  # type: ignore[arg-type]

        def advance(done: float, state: str) -> None:
            nonlocal lines
            progress.update(task, completed=done, description=state)
            if not live and int(done * LINES) > lines:
                lines, done = int(done * LINES), min(done, 1)
                left = (time.monotonic() - began) * (1 - done) / max(done - start, 1e-9)
                self.print(f"{title:<16} {done:4.0%}  {left:4.0f} s left  {state}")

        with progress if live else nullcontext():
            yield advance


def table(rows: Iterable[tuple[str, Any]]) -> str:
    return "\n".join(f"{label:<16} {text}" for label, text in rows)


def describe_problem(problem: BaseProblem) -> Iterator[tuple[str, str]]:
    yield from _describe_signature(signature_of(problem))
    if problem.held_fixed:
        yield "Held fixed", ", ".join(problem.held_fixed)
    for name, (_, test) in problem.discrete.splits.items():
        yield "Held out", f"{len(test.keys):,} of the {len(test.source.keys):,} rows of {name}"
    if isinstance(problem, SavedProblem):
        yield from _describe_saved(problem)


def describe_set_up(problem: BaseProblem) -> Iterator[tuple[str, str]]:
    """The work before the first step, which can take long."""
    work, horizon = "the network", problem.discrete.horizon
    if not isinstance(problem, SavedProblem):
        solves = f"roll-outs of {horizon:,} time steps" if horizon > 1 else "solves"
        work = (
            f"the scales, from a few finite-element {solves}; then the modes and the preconditioner"
        )
    yield "Setting up", work


def _describe_saved(problem: SavedProblem) -> Iterator[tuple[str, str]]:
    yield "Saved with", ", ".join(f"{k}={v!r}" for k, v in vars(problem.design).items())
    if problem.frozen_at:
        yield "Linearised", f"once, at {problem.frozen_at}; training cannot refresh that"
    text = f"{problem.test_samples} samples of {problem.discrete.horizon} step(s)"
    failed = sum(len(batch.failures) for batch in problem.tests)
    yield "Test set", text + (f"; {failed} have no reference" if failed else "")


def _describe_signature(signature: Signature) -> Iterator[tuple[str, str]]:
    mesh, constraints = signature.mesh, signature.constraints
    yield "Mesh", f"{len(mesh.cells):,} {mesh.cell_type} cells of order {mesh.degree}"
    fixed = sum(len(c.fixed) for c in constraints.values())
    yield (
        "Unknowns",
        f"{signature.size:,} dofs, {fixed:,} constrained: {_fields(signature.unknowns)}",
    )
    yield "Inputs", _fields(signature.inputs)
    if outputs := {name: output.layout for name, output in signature.outputs.items()}:
        yield "Outputs", _fields(outputs, "numbers")
    if signature.motion:
        yield "Shape", "the inputs move the mesh"
    for name, constraint in constraints.items():
        if constraint.gauge:
            count = constraint.gauge.means.matrix.shape[0]
            yield "Gauge", f"{name} has {count} undetermined constant(s); its mean is set to zero"
    for name, source in signature.stepping.states.items():
        start = signature.starts.get(name)
        origin = f"as {start}" if isinstance(start, str) else "at its values at set-up"
        origin = "" if start is None else f", which starts {origin}"
        yield "Time step", f"{source} feeds back into {name}{origin}"
    if signature.changing:
        yield "Histories", ", ".join(signature.changing)


def _fields(layouts: dict[str, Layout], plain: str = "constant") -> str:
    def size(part: Part) -> str:
        if part.element:
            return f"{part.dofs.size:,} dofs"
        blocks = f"{len(part.dofs):,} nodes of degree {part.nodes.degree}" if part.nodes else ""
        return f"{blocks or plain} x {part.components}"

    return ", ".join(f"{p.name} ({size(p)})" for layout in layouts.values() for p in layout.parts)


def describe_metrics(metrics: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if "steps" in metrics:
        yield "Trained", f"{metrics['steps']:,} steps in {metrics['train_seconds']:.1f} s"
    if skipped := metrics.get("skipped_steps"):
        returns = f"went back to a good state {metrics['recoveries']} time(s)"
        yield "Recovered", f"skipped {skipped} step(s) with a spike or no finite loss; {returns}"
    if skipped := metrics.get("skipped_samples"):
        yield "Left out", f"{skipped} sample(s) without a loss, as for a singular Jacobian"
    if seen := metrics.get("seen_in_training"):
        yield "Test set", f"training may have seen its values of {', '.join(seen)}"
    for name, error in metrics.get("test_error", {}).items():
        text = f"{error:.2%} mean, {metrics['worst_error'][name]:.2%} worst"
        text += f" of {_test_samples(metrics)}"
        if (ratio := metrics["error_over_variation"].get(name)) is not None:
            text += f"; {ratio:.2%} of the variation between samples"
        if (rise := metrics.get("error_over_rise", {}).get(name)) is not None:
            text = f"{rise:.2%} of its rise; of its whole value, {text}"
        yield f"Error of {name}", text
        if (slope := metrics.get("gradient_error", {}).get(name)) is not None:
            yield (
                f"  its {metrics.get('derivative', {}).get(name, 'gradient')}",
                f"{slope:.2%} mean, {metrics['worst_gradient_error'][name]:.2%} worst",
            )
    for name, found in metrics.get("outputs", {}).items():
        text = f"{found['error']:.2%} mean, {found['worst_error']:.2%} worst"
        if "relative_to" in found:
            text += f", of its usual size {found['relative_to']:.3g}, since it passes through zero"
        yield f"Error of {name}", text
        if "peak_error" in found:
            text = f"{found['peak_error']:.2%} mean, {found['worst_peak_error']:.2%} worst"
            yield "  its peak", text
    for name, errors in metrics.get("error_by_step", {}).items():
        yield f"Roll-out of {name}", _against_time(errors)
    for name, found in metrics.get("over_change", {}).items():
        text = f"{found['error']:.2%} mean, {found['worst_error']:.2%} worst"
        yield f"Change of {name}", f"errors over its change since the start: {text}"
        yield "  the mean", _against_time(found["by_step"])
        yield "  the worst", _against_time(found["worst_by_step"])
    if "warning" in metrics:
        yield "WARNING", metrics["warning"]


def _against_time(errors: list[float]) -> str:
    shown = sorted({0, len(errors) // 2, len(errors) - 1})
    return ", ".join(f"{errors[i]:.2%} at step {i + 1}" for i in shown)


def _test_samples(metrics: dict[str, Any]) -> str:
    count = metrics.get("tested_samples", "the")
    kind = "unseen" if metrics.get("seen_in_training") == [] else "test"
    distinct = metrics.get("distinct_samples", count)
    return f"{count} {kind} samples" + (f" ({distinct} distinct)" if distinct != count else "")


def describe_operator(content: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The contents of an operator's file."""
    signature, metrics = content["signature"], content["metrics"]
    yield from _describe_signature(signature)
    for layout in signature.inputs.values():
        for part in layout.parts:
            scale = content["scales"][part.name]
            yield f"Range of {part.name}", f"{scale.low.min():.4g} to {scale.high.max():.4g}"
    for key in ("network", "preconditioner", "recipe"):
        if key in metrics:
            yield key.capitalize(), metrics[key]
    if "origin" in metrics:
        yield "Origin", "trained on another mesh, and not tested on this one"
    yield from describe_metrics(metrics)
    if versions := metrics.get("versions"):
        yield "Versions", ", ".join(f"{name} {number}" for name, number in versions.items())
