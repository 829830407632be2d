"""How a run ends other than well."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class TrainingWarning(UserWarning):
    """An operator failed its test or was not tested in full, or a checkpoint was not written."""


class Interrupted(KeyboardInterrupt):
    """A run that a signal stopped, after it was saved. ``except Exception`` lets it pass.

    Attributes:
        number: The signal's number.
        operator: The unfinished operator.
    """

    def __init__(self, message: str, number: int, operator: Any) -> None:
        super().__init__(message)
        self.number, self.operator = number, operator


@contextmanager
def deferred_signals() -> Iterator[Callable[[], int]]:
    """A function that returns the signal received so far, or 0. A second Ctrl-C acts at once."""
    received = 0

    def note(number: int, frame: Any) -> None:
        nonlocal received
        if received == number == signal.SIGINT:
            raise KeyboardInterrupt
        received = number

    # Python delivers signals to the main thread only.
    main = threading.current_thread() is threading.main_thread()
    previous = {n: signal.signal(n, note) for n in (signal.SIGINT, signal.SIGTERM) if main}
    try:
        yield lambda: received
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
