"""How a command ends when something goes wrong."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from fxpils.errors import Error, explain_missing_solvers
from fxpils.ranks import Ranks, world
from fxpils.training.stopping import Interrupted


@contextmanager
def reported() -> Iterator[None]:
    """Print a failure that the user can mend without a traceback, and end every rank.

    The status is 1, or 128 plus the number of the signal that stopped the command.
    """
    ranks = Ranks()
    try:
        with explain_missing_solvers():
            ranks = world()
            yield
    except (Error, OSError) as error:
        _fail(ranks, f"Error: {error}", 1)
    except Interrupted as stop:
        _fail(ranks, str(stop), 128 + stop.number)
    except KeyboardInterrupt:
        _fail(ranks, "Interrupted.", 128 + signal.SIGINT)
    except SystemExit as stop:
        if stop.code and ranks.size > 1:
            _fail(
                ranks, f"Exited with: {stop.code}", stop.code if isinstance(stop.code, int) else 1
            )
        raise


def _fail(ranks: Ranks, message: str, status: int) -> NoReturn:
    ranks.abort(lambda: print(message, file=sys.stderr), status)
    sys.exit(status)
