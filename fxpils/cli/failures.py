"""How a command ends when something goes wrong."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from fxpils.errors import Error, explain_missing_solvers
from fxpils.ranks import running
from fxpils.training.stopping import Interrupted


@contextmanager
def reported() -> Iterator[None]:
    """Print a failure that the user can mend without a traceback, and end every rank.

    The status is 1, or 128 plus the number of the signal that stopped the command.
    """
    try:
        with explain_missing_solvers():
            yield
    except (Error, OSError) as error:
        _fail(f"Error: {error}", 1)
    except Interrupted as stop:
        _fail(str(stop), 128 + stop.number)
    except KeyboardInterrupt:
        _fail("Interrupted.", 128 + signal.SIGINT)
    except SystemExit as stop:
        if stop.code and running().size > 1:
            _fail(f"Exited with: {stop.code}", stop.code if isinstance(stop.code, int) else 1)
        raise


def _fail(message: str, status: int) -> NoReturn:
    running().abort(lambda: print(message, file=sys.stderr), status)
    sys.exit(status)
