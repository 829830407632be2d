"""What the text files of Abaqus and Nastran share: lines, included files and numbers."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from basix import CellType

from fxpils.errors import InputError

# The corners of Abaqus's faces S1, S2, ...
SIDES = {
    CellType.triangle: ["01", "12", "20"],
    CellType.quadrilateral: ["01", "12", "23", "30"],
    CellType.tetrahedron: ["012", "013", "123", "023"],
    CellType.hexahedron: ["0123", "4567", "0145", "1256", "2367", "0347"],
}
# Fortran may write 1.5e-3 as 1.5D-3 or 1.5-3.
EXPONENT = re.compile(r"(?<=[\d.])(?:[dD]|(?=[+-]))")


class Place(NamedTuple):
    """Where a line stands: the files that include each other down to it, and its number."""

    files: tuple[Path, ...]
    line: int

    def __str__(self) -> str:
        return f"line {self.line}" + (f" of {self.files[-1].name}" if self.files[1:] else "")


def numbered_lines(path: Path, parents: tuple[Path, ...] = ()) -> Iterator[tuple[Place, str]]:
    files = (*parents, path.resolve())
    if files[-1] in parents:
        raise InputError(f"{path.name} includes itself. Remove that line.")
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, text in enumerate(file, 1):
            yield Place(files, number), text.rstrip()


def included(name: str, place: Place) -> Iterator[tuple[Place, str]]:
    """The lines of a file beside the main one, where a solver runs, or else the including one."""
    name = name.strip("\"' ").replace("\\", "/")
    path = place.files[0].parent / name
    return numbered_lines(path if path.exists() else place.files[-1].parent / name, place.files)


def real(text: str) -> float:
    """A blank field is zero."""
    try:
        return float(text or 0)
    except ValueError:
        if EXPONENT.search(text):
            return float(EXPONENT.sub("e", text, count=1))
        raise


def among(span: range, labels: Collection[int]) -> list[int]:
    """The labels in a range, which may have gaps or end at 99999999 to mean all."""
    return [n for n in min(span, labels, key=len) if n in span and n in labels]


def sides(shape: CellType, nodes: list[int]) -> list[list[int]]:
    return [[nodes[int(corner)] for corner in side] for side in SIDES.get(shape, [])]


def axes(first: np.ndarray, in_plane: np.ndarray) -> np.ndarray:
    """Right-handed unit vectors as rows: along one direction, towards another, and normal."""
    normal = np.cross(first, in_plane)
    if not normal.any():
        raise ValueError("the points of a coordinate system lie on one line")
    rows = np.array([first, np.cross(normal, first), normal])
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@contextmanager
def reading(what: str, place: Place) -> Iterator[None]:
    """Say where a deck went wrong. A `KeyError` is a reference to something undefined."""
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(
            f"{what} at {place} refers to {error}, which is not defined. Export the whole model."
        ) from error
    except (ValueError, IndexError) as error:
        cause = error if isinstance(error, ValueError) else "a field is missing"
        raise InputError(f"{what} at {place} is malformed: {cause}. Mend it there.") from error
