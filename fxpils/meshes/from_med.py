"""Salome's MED files as raw meshes.

meshio cannot read the groups of a file in which a family has none, or a name has an accent.
"""

from collections import defaultdict
from pathlib import Path

import h5py
import numpy as np
from basix import CellType

from fxpils.errors import InputError
from fxpils.meshes.raw import RawMesh
from fxpils.meshes.sets import Sets, grouped, unusable

SHAPES = {
    "PO1": CellType.point,
    **dict.fromkeys(["SE2", "SE3"], CellType.interval),
    **dict.fromkeys(["TR3", "TR6"], CellType.triangle),
    **dict.fromkeys(["QU4", "QU8", "QU9"], CellType.quadrilateral),
    **dict.fromkeys(["TE4", "T10"], CellType.tetrahedron),
    **dict.fromkeys(["HE8", "H20", "H27"], CellType.hexahedron),
}
# But for the centres of these faces, MED's cells are VTK's in a mirror, which DOLFINx accepts.
H27_AS_VTK = [*range(20), 24, 22, 21, 23, 20, 25, 26]


def read_med(path: Path, name: str | None) -> RawMesh:
    with path.open("rb") as stream:
        try:
            with h5py.File(stream) as file:
                return _read(file, name)
        except InputError:
            raise
        except (OSError, KeyError, ValueError) as error:
            raise InputError(
                f"this is not a whole, unstructured MED mesh ({error}). Export it again."
            ) from error


def _read(file: h5py.File, name: str | None) -> RawMesh:
    names = list(file["ENS_MAA"])
    if name is None and len(names) == 1:
        name = names[0]
    if name not in names:
        cause = "it holds several meshes" if name is None else f"it has no mesh {name!r}"
        raise InputError(f"{cause}. Choose one of {names} with name=.")
    mesh = file["ENS_MAA"][name]
    if mesh.attrs.get("REP", 0):
        raise InputError("its coordinates are not Cartesian. Export it with Cartesian ones.")
    step = mesh if "NOE" in mesh else mesh[min(mesh)]
    families = mesh["FAS"] if "FAS" in mesh else file.get(f"FAS/{name}", {})
    runs, members = [], []
    for kind, elements in step.get("MAI", {}).items():
        if kind not in SHAPES:
            raise unusable(repr(kind))
        nodes = _table(elements["NOD"]) - 1
        runs.append((SHAPES[kind], nodes[:, H27_AS_VTK] if kind == "H27" else nodes))
        members.append(elements.get("FAM", np.zeros(len(nodes)))[()])
    sets = Sets(
        elements=_groups(families.get("ELEME", {}), np.concatenate([[], *members])),
        nodes=_groups(families.get("NOEUD", {}), step["NOE"].get("FAM", np.empty(0))[()]),
    )
    return grouped(_table(step["NOE/COO"]), runs, sets)


def _table(dataset: h5py.Dataset) -> np.ndarray:
    return dataset[()].reshape(dataset.attrs["NBR"], -1, order="F")


def _groups(families: h5py.Group, family_of: np.ndarray) -> dict[str, np.ndarray]:
    """Each group's members. A family is those that lie in just the same groups."""
    numbers = defaultdict(list)
    for family in families.values():
        for row in family.get("GRO/NOM", []):
            name = row.tobytes().partition(b"\0")[0].decode(errors="replace").strip()
            numbers[name].append(family.attrs["NUM"])
    return {name: np.flatnonzero(np.isin(family_of, numbers[name])) for name in sorted(numbers)}
