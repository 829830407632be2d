"""File names, and files that are replaced atomically."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
    with replacing_together(path) as (temporary,):
        yield temporary


@contextmanager
def replacing_together(*paths: Path) -> Iterator[list[Path]]:
    """As ``replacing``, for files of one folder: none is replaced until all are on the disk."""
    new_folders = [folder for folder in paths[0].parents if not folder.exists()]
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    number = secrets.randbits(64)  # Ranks on two nodes can have one process id.
    temporaries = [path.with_name(f".{number}.{path.name}") for path in paths]
    try:
        yield temporaries
        for temporary in temporaries:
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
        for temporary, path in zip(temporaries, paths, strict=True):
            temporary.replace(path)
    except BaseException:
        for temporary in temporaries:
            temporary.unlink(missing_ok=True)
        with suppress(OSError):  # Something else has been put there.
            for folder in new_folders:
                folder.rmdir()
        raise
