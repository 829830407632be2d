"""The errors that fxpils raises on purpose. Each message gives the cause and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """A failure that the user can mend; the command line prints it without a traceback."""


class InputError(Error, ValueError):
    """A mesh, form, field, file or option that cannot be used as given."""


class RangeError(InputError):
    """An input, or a state of a roll-out, unlike any that an operator was trained on."""


class SolveError(Error, RuntimeError):
    """A finite-element solve that did not converge."""


class TrainingError(Error, RuntimeError):
    """A run that diverged, or whose residual is not finite."""


class MissingDependency(Error, ImportError):
    """FEniCSx, PETSc, MPI or gmsh is needed but not installed."""


@contextmanager
def explain_missing_solvers() -> Iterator[None]:
    """Turn the failed import of a library that pip cannot install into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in ("dolfinx", "ufl", "basix", "ffcx", "petsc4py", "mpi4py", "gmsh"):
            raise
        raise MissingDependency(
            f"This needs FEniCSx, but '{error.name}' is not installed. Get it with 'conda install "
            "-c conda-forge fenics-dolfinx=0.11 mpich petsc4py python-gmsh', or create the "
            "environment in fxpils's environment.yml. Prediction works without it."
        ) from error
