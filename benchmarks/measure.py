"""Timers and tables that the benchmarks and the studies share."""

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def side_by_side(runs: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """Each run's median time after a warm-up. They take turns, so that drift hits all alike."""
    rounds = [{name: seconds(run) for name, run in runs.items()} for _ in range(1 + repeats)]
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in runs}


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """The result of a call that starts with no modules loaded and no memory in use."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def table_lines(rows: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """A Markdown table, whose header is the first row's keys."""
    for index, row in enumerate(rows):
        if index == 0:
            yield _line(row)
            yield "|---" * len(row) + "|"
        yield _line(row.values())


def print_table(rows: Iterable[Mapping[str, Any]]) -> None:
    """Print ``table_lines`` after an empty line, each row as soon as it is measured."""
    for index, line in enumerate(table_lines(rows)):
        print(line if index else f"\n{line}", flush=True)


def _line(values: Iterable[Any]) -> str:
    cells = (_cell(value).replace("|", r"\|") for value in values)
    return f"| {' | '.join(cells)} |"


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    if isinstance(value, list | tuple):
        return ", ".join(map(_cell, value))
    return f"{value:,}" if isinstance(value, int) else str(value)
