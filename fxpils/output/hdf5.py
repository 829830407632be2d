"""HDF5 files that survive a full disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py


@contextmanager
def new_hdf5(path: Path) -> Iterator[h5py.File]:
    """Written through Python, which raises an ``OSError`` where HDF5's own driver crashes."""
    with path.open("wb+") as stream, h5py.File(stream, "w") as file:
        yield file
