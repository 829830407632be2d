"""The formats that meshio reads faithfully, such as VTU, as raw meshes."""

import io
import re
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import meshio
import numpy as np
from basix import CellType

from fxpils.errors import InputError
from fxpils.meshes.raw import RawMesh
from fxpils.meshes.sets import Sets, grouped, tags_among, unusable

SHAPES = {
    "vertex": CellType.point,
    "line": CellType.interval,
    "triangle": CellType.triangle,
    "quad": CellType.quadrilateral,
    "tetra": CellType.tetrahedron,
    "hexahedron": CellType.hexahedron,
    # VTK changed the node order of its Lagrange hexahedra, and meshio does not say which it met.
    "VTK_LAGRANGE_CURVE": CellType.interval,
    "VTK_LAGRANGE_TRIANGLE": CellType.triangle,
    "VTK_LAGRANGE_QUADRILATERAL": CellType.quadrilateral,
    "VTK_LAGRANGE_TETRAHEDRON": CellType.tetrahedron,
}
MOST_DISTINCT_TAGS = 100  # a longer array that repeats no value numbers the elements


def meshio_reads(path: Path) -> bool:
    suffixes = tuple(meshio.extension_to_filetypes.keys() - {".svg"})  # which it only writes
    return path.name.lower().endswith(suffixes)


def read_with_meshio(path: Path) -> RawMesh:
    mesh = _read(path)
    if mesh.points.ndim != 2 or not mesh.cells:
        raise InputError("meshio finds no nodes or elements in it. Export the mesh again.")
    runs = []
    for block in mesh.cells:
        if (shape := SHAPES.get(block.type.rstrip("0123456789"))) is None:
            raise unusable(repr(block.type))
        runs.append((shape, block.data))
    starts = np.cumsum([0, *(len(nodes) for _, nodes in runs)])
    arrays = {
        name: np.concatenate([values.ravel() for values in parts])
        for name, parts in mesh.cell_data.items()
    }
    tags = tags_among({name: a for name, a in arrays.items() if len(a) == starts[-1]})
    sets = Sets(
        tags={
            name: values
            for name, values in tags.items()
            if not MOST_DISTINCT_TAGS < len(values) == len(np.unique(values))
        },
        tag_names={
            (int(pair[1]), int(pair[0])): name
            for name, pair in mesh.field_data.items()
            if np.shape(pair) == (2,) and np.asarray(pair).dtype.kind in "iu"
        },
        elements={
            name: np.concatenate([s + np.asarray(r) for s, r in zip(starts, rows, strict=False)])
            for name, rows in mesh.cell_sets.items()
        },
        nodes=mesh.point_sets,
    )
    return grouped(mesh.points, runs, sets)


def _read(path: Path) -> meshio.Mesh:
    """meshio prints its complaints, exits on some errors and lets any other through."""
    content = path.read_bytes()
    if not content.strip():
        raise InputError("the file is empty. Save the mesh again.")
    if path.suffix.lower() == ".vtu" and len(re.findall(rb"<Piece\s", content)) > 1:
        raise InputError(
            "it has several pieces, and meshio would keep only the last. Join them with "
            "ParaView's Clean to Grid, and save the result."
        )
    printed = io.StringIO()
    try:
        with redirect_stdout(printed), redirect_stderr(printed):
            mesh = meshio.read(path)
    except ImportError as error:
        raise InputError(f"meshio needs {error.name} for this format. Install it.") from error
    except (Exception, SystemExit) as error:
        cause = printed.getvalue() if isinstance(error, SystemExit) else repr(error)
        raise InputError(
            f"meshio stopped: {' '.join(cause.split())}. The file is damaged, or not of the "
            "format that its suffix names. Export it again."
        ) from error
    complaint = " ".join(printed.getvalue().split())
    if skipped := re.search(r"cannot handle \(type (\d+)", complaint):
        raise unusable(f"{skipped[1]} in VTK's numbering")
    if complaint:
        warnings.warn(f"meshio reports of {path.name}: {complaint}", stacklevel=2)
    return mesh
