"""PETSc is not thread-safe, not even across objects, so threads take turns at it."""

import functools
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_LOCK = threading.RLock()


def exclusive(function: Callable[P, T]) -> Callable[P, T]:
    """``function``, run while no other thread is in an exclusive one."""

    @functools.wraps(function)
    def locked(*args: P.args, **kwargs: P.kwargs) -> T:
        with _LOCK:
            return function(*args, **kwargs)

    return locked
