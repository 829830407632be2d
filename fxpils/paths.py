"""File names, and files that are replaced atomically."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fxpils.errors import InputError


def has_hdf5_suffix(path: str | Path) -> bool:
    return Path(path).suffix.lower() in (".h5", ".hdf5")


def require_file(path: str | Path) -> None:
    if not Path(path).is_file():
        raise InputError(f"There is no file '{path}'. Check the path.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name to write to, which takes the place of ``path`` only once complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
