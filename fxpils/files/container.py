"""Plain data in versioned HDF5 files, written atomically and read without running code.

A file has the attributes ``format`` and ``version``, a JSON ``structure``, and under ``data``
the arrays that the structure refers to, each with its checksum.
"""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import h5py
import numpy as np
import scipy.sparse as sp
import torch

from fxpils.errors import InputError
from fxpils.paths import replacing, require_file


@contextmanager
def new_hdf5(path: Path) -> Iterator[h5py.File]:
    """Written through Python, which raises an ``OSError`` where HDF5's own driver crashes."""
    with path.open("wb+") as stream, h5py.File(stream, "w") as file:
        yield file


class Record:
    """How one kind of object is stored. A file names the kind and its keys, and never a class.

    Args:
        kind: Its name in a file.
        make: The class.
        keys: Its keys in a file, apart by spaces. Each holds the attribute of that name.
        renamed: Further keys, with the attribute that each holds.
    """

    def __init__(self, kind: str, make: type, keys: str, **renamed: str) -> None:
        self.kind, self.make = kind, make
        self.attributes = {key: key for key in keys.split()} | renamed


class Entry(NamedTuple):
    """A record as it is read, before an object is made of it."""

    kind: str
    values: dict[str, Any]


@dataclass(frozen=True)
class Format:
    """A kind of file.

    Attributes:
        name: What the file calls itself.
        version: The one that is written.
        records: The only objects that may be made from it, besides arrays and containers.
        upgrades: For each older version, what turns its content into that of the next.
    """

    name: str
    version: int
    records: tuple[Record, ...] = ()
    upgrades: Mapping[int, Callable[[Any], Any]] = field(default_factory=dict)

    def write(self, path: str | Path, content: Any) -> None:
        with (
            replacing(Path(path)) as temporary,
            temporary.open("wb+") as stream,  # Python reports a full disk; HDF5 may not.
            h5py.File(stream, "w", libver=("v110", "v110")) as file,
        ):
            structure = json.dumps(self._encode(content, file, "data")).encode()
            file["structure"] = np.bytes_(structure)
            file.attrs["format"], file.attrs["version"] = np.bytes_(self.name), self.version
            file.attrs["checksum"] = zlib.crc32(structure)

    def read(self, path: str | Path) -> Any:
        require_file(path)
        try:
            with h5py.File(path, "r") as file:
                version = self._version(path, file)
                structure = _dataset(file, "structure").tobytes()
                if zlib.crc32(structure) != file.attrs["checksum"]:
                    raise ValueError("its structure fails the checksum")
                content = _decode(json.loads(structure), file)
            for older in range(version, self.version):
                content = self.upgrades[older](content)
            return self._build(content)
        except InputError:
            raise
        except (OSError, AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"'{path}' is damaged or is no {self.name} ({error}). Copy it again from where "
                "it was written."
            ) from error

    def is_format_of(self, path: str | Path) -> bool:
        """Whether a file says that it is of this kind."""
        with suppress(OSError), h5py.File(path, "r") as file:
            return self._is_named_in(file)
        return False

    def _is_named_in(self, file: h5py.File) -> bool:
        return np.array_equal(file.attrs.get("format", b""), np.bytes_(self.name))

    def _version(self, path: str | Path, file: h5py.File) -> int:
        if not self._is_named_in(file):
            raise InputError(f"'{path}' is an HDF5 file, but no {self.name}. Check the path.")
        if (version := file.attrs["version"]) > self.version:
            raise InputError(
                f"'{path}' has format version {version}, but this fxpils reads up to "
                f"{self.version}. Upgrade fxpils."
            )
        return int(version)

    def _encode(self, value: Any, file: h5py.File, name: str) -> Any:
        def inside(items: Any) -> Any:
            return [
                (key, self._encode(item, file, f"{name}/_{quote(str(key), safe='')}"))
                for key, item in items
            ]

        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.ndarray):
            file[name] = value
            return {"array": name, "checksum": zlib.crc32(value.tobytes())}
        if isinstance(value, torch.Tensor):
            return {"tensor": self._encode(value.numpy(force=True), file, name)}
        if sp.issparse(value):
            matrix = value.tocsr()
            arrays = {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr}
            return {"sparse": inside(arrays.items()), "shape": [int(n) for n in value.shape]}
        if isinstance(value, dict):
            return {"dict": inside(value.items())}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": inside(enumerate(value))}
        for record in self.records:
            if type(value) is record.make:
                values = [(key, getattr(value, held)) for key, held in record.attributes.items()]
                return {"object": inside(values), "kind": record.kind}
        where = name.replace("/_", ".").removeprefix("data.")
        raise InputError(f"A {self.name} cannot hold the {type(value).__name__} in {where}.")

    def _build(self, value: Any) -> Any:
        records = {record.kind: record for record in self.records}

        def make(entry: Entry) -> Any:
            record = records[entry.kind]
            if entry.values.keys() != record.attributes.keys():
                raise ValueError(f"a {entry.kind} has the keys {list(entry.values)}")
            return record.make(**{record.attributes[k]: v for k, v in entry.values.items()})

        return map_entries(make, value)


def map_entries(change: Callable[[Entry], Any], value: Any) -> Any:
    """``value`` with each of its entries changed, from the inside out."""
    if isinstance(value, Entry):
        return change(Entry(value.kind, map_entries(change, value.values)))
    if isinstance(value, dict):
        return {key: map_entries(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_entries(change, item) for item in value)
    return value


def _decode(node: Any, file: h5py.File) -> Any:
    if not isinstance(node, dict):
        return node
    # A node is its type with its content, and for some types one more fact about it.
    kind, (content, fact, *_) = next(iter(node)), (*node.values(), None)
    if kind == "array":
        array = _dataset(file, content)
        if zlib.crc32(array.tobytes()) != fact:
            raise ValueError(f"{content} fails its checksum")
        return array
    if kind == "tensor":
        return torch.from_numpy(_decode(content, file))
    items = {key: _decode(item, file) for key, item in content}
    if kind == "sparse":
        matrix = sp.csr_array(tuple(items.values()), shape=tuple(fact))
        matrix.check_format(full_check=True)
        return matrix
    if kind == "object":
        return Entry(fact, items)
    return {"dict": items, "list": list(items.values()), "tuple": tuple(items.values())}[kind]


def _dataset(file: h5py.File, name: str) -> np.ndarray:
    """An array that can neither reach into other files nor unpack to more than this one's size."""
    dataset = file[name]
    stored_here = dataset.file == file and not (dataset.external or dataset.is_virtual)
    if not stored_here or dataset.chunks or dataset.nbytes > file.id.get_filesize():
        raise ValueError(f"{name} is not stored plainly in the file")
    return dataset[...]
