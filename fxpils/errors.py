"""The errors that fxpils raises on purpose. Each message gives the cause and the remedy."""


class Error(Exception):
    """A failure that the user can mend; the command line prints it without a traceback."""


class InputError(Error, ValueError):
    """A mesh, form, field, file or option that cannot be used as given."""


class SolveError(Error, RuntimeError):
    """A finite-element solve that did not converge."""


class TrainingError(Error, RuntimeError):
    """A run that diverged, was interrupted or learned nothing."""
