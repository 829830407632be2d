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
def keeping(operator: Any) -> Iterator[None]:
    """Whatever ends the block, SIGTERM included, is an exception with that ``.operator``."""

    def stop(number: int, frame: Any) -> None:
        raise Interrupted("The run was stopped.", number, operator)

    try:
        with _handling([signal.SIGTERM], stop):
            yield
    except BaseException as error:
        vars(error)["operator"] = operator
        raise


@contextmanager
def deferred_signals() -> Iterator[Callable[[], int]]:
    """A function that returns the signal received so far, or 0. A second Ctrl-C acts at once."""
    received = 0

    def note(number: int, frame: Any) -> None:
        nonlocal received
        if received == number == signal.SIGINT:
            raise KeyboardInterrupt
        received = number

    with _handling([signal.SIGINT, signal.SIGTERM], note):
        yield lambda: received


@contextmanager
def _handling(numbers: list[signal.Signals], handler: Callable[[int, Any], None]) -> Iterator[None]:
    # Python delivers signals to the main thread only.
    main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if main}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
