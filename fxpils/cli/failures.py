"""How a command ends when something goes wrong."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fxpils.errors import Error, explain_missing_solvers


@contextmanager
def reported() -> Iterator[None]:
    """Print a failure that the user can mend without a traceback, and exit with status 1."""
    try:
        with explain_missing_solvers():
            yield
    except (Error, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
