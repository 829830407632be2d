"""Plain data in versioned HDF5 files, written atomically and read without running code.

A file has the attributes ``format`` and ``version``, a JSON ``structure``, and under ``data``
the arrays that the structure refers to, each with its checksum.
"""

import dataclasses
import json
import zlib
from pathlib import Path
from typing import Any
from urllib.parse import quote

import h5py
import numpy as np
import scipy.sparse as sp
import torch

from fxpils.errors import InputError
from fxpils.paths import replacing, require_file


@dataclasses.dataclass(frozen=True)
class Format:
    """A kind of file, its current version, and the only classes that may be made from it."""

    name: str
    version: int
    classes: tuple[type, ...]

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
                self._check_header(path, file)
                structure = _dataset(file, "structure").tobytes()
                if zlib.crc32(structure) != file.attrs["checksum"]:
                    raise ValueError("its structure fails the checksum")
                return self._decode(json.loads(structure), file)
        except InputError:
            raise
        except (OSError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"'{path}' is damaged or is no {self.name} ({error}). Copy it again from where "
                "it was written."
            ) from error

    def _check_header(self, path: str | Path, file: h5py.File) -> None:
        if not np.array_equal(file.attrs.get("format", b""), np.bytes_(self.name)):
            raise InputError(f"'{path}' is an HDF5 file, but no {self.name}. Check the path.")
        if (version := file.attrs["version"]) > self.version:
            raise InputError(
                f"'{path}' has format version {version}, but this fxpils reads up to "
                f"{self.version}. Upgrade fxpils."
            )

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
        if type(value) in self.classes:
            fields = [(f.name, getattr(value, f.name)) for f in dataclasses.fields(value) if f.init]
            return {"object": inside(fields), "class": type(value).__name__}
        where = name.replace("/_", ".").removeprefix("data.")
        raise InputError(f"A {self.name} cannot hold the {type(value).__name__} in {where}.")

    def _decode(self, entry: Any, file: h5py.File) -> Any:
        if not isinstance(entry, dict):
            return entry
        kind, content = next(iter(entry.items()))
        if kind == "array":
            array = _dataset(file, content)
            if zlib.crc32(array.tobytes()) != entry["checksum"]:
                raise ValueError(f"{content} fails its checksum")
            return array
        if kind == "tensor":
            return torch.from_numpy(self._decode(content, file))
        items = {key: self._decode(item, file) for key, item in content}
        if kind == "sparse":
            matrix = sp.csr_array(tuple(items.values()), shape=tuple(entry["shape"]))
            matrix.check_format(full_check=True)
            return matrix
        if kind == "object":
            return {cls.__name__: cls for cls in self.classes}[entry["class"]](**items)
        return {"dict": items, "list": list(items.values()), "tuple": tuple(items.values())}[kind]


def _dataset(file: h5py.File, name: str) -> np.ndarray:
    """An array that can neither reach into other files nor unpack to more than this one's size."""
    dataset = file[name]
    stored_here = dataset.file == file and not (dataset.external or dataset.is_virtual)
    if not stored_here or dataset.chunks or dataset.nbytes > file.id.get_filesize():
        raise ValueError(f"{name} is not stored plainly in the file")
    return dataset[...]
