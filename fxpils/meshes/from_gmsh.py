"""gmsh's mesh files, scripts and live models as raw meshes."""

import codecs
import json
import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from basix import CellType

from fxpils.errors import InputError
from fxpils.meshes.raw import Block, Group, RawMesh, dimension, find_nodes, lagrange, unsupported
from fxpils.meshes.script import Script

SHAPES = {
    "Point": CellType.point,
    "Line": CellType.interval,
    "Triangle": CellType.triangle,
    "Quadrilateral": CellType.quadrilateral,
    "Tetrahedron": CellType.tetrahedron,
    "Hexahedron": CellType.hexahedron,
}
# Statements that fix a mesh's layout whatever the size, which gmsh cannot undo in its built-in
# kernel.
STRUCTURE = rb"\b(?:Transfinite|Layers|Recombine)\b"


def read_msh(path: Path) -> RawMesh:
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8).lstrip()
    # gmsh runs as a script whatever does not start like a mesh.
    header = re.match(rb"\$MeshFormat\s+(?P<version>\d)\S*\s+(?P<binary>\d)", content)
    if content.startswith(b"version https://git-lfs"):
        raise InputError("this is a Git LFS pointer. Fetch the mesh with `git lfs pull`.")
    if not content:
        raise InputError("the file is empty. Save the mesh again.")
    if header is None:
        raise InputError(
            "this is not a gmsh mesh, as it does not start with $MeshFormat. Save it from gmsh "
            "in format 2.2 or 4.1 or, if it is a gmsh script that you trust, name it .geo."
        )
    if not re.search(rb"\$End\w+\s*\Z", content[-1000:]):
        raise InputError("the file is cut short: its last section has no $End. Save it again.")
    if header["binary"] == b"0":
        content = re.sub(rb"\r\n?", b"\n", content)
    with TemporaryDirectory() as folder:
        copy = Path(folder, "mesh.msh")  # away from NAME.msh.opt, which gmsh would run
        copy.write_bytes(content)
        return run_worker("open_mesh", copy, path, legacy=header["version"] == b"2")


def read_geo(
    path: Path,
    size: float | None,
    order: int | None,
    max_dim: int,
    parameters: Mapping[str, float] | None = None,
) -> RawMesh:
    script = Script.read(path, parameters)
    options = {"size": size, "order": order, "max_dim": max_dim, "settings": script.settings()}
    with script.without(None if size is None else STRUCTURE) as file:
        return replace(run_worker("mesh_script", file, path, **options), script=script)


def read_model(model: Any) -> RawMesh:
    from fxpils.meshes.gmsh_worker import (
        export,  # XDMF needs no gmsh
        gmsh,
    )

    if not gmsh.isInitialized():
        raise InputError("gmsh is not initialised. Read the model before gmsh.finalize().")
    return _as_raw_mesh(export(model))


def run_worker(job: str, path: Path, original: Path, **options: Any) -> RawMesh:
    worker = Path(__file__).with_name("gmsh_worker.py")
    with TemporaryDirectory() as folder:
        result = Path(folder, "mesh.npz")
        arguments = json.dumps({"path": str(path), **options})
        process = subprocess.run(
            [sys.executable, "-P", worker, job, arguments, result],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        if process.returncode < 0:
            raise InputError(
                f"gmsh died of signal {-process.returncode}: the file is damaged, or too large "
                "for this machine's memory. Check that it opens in gmsh."
            )
        if process.returncode:
            cause = process.stderr.strip().rpartition("\n")[2].replace(str(path), str(original))
            raise InputError(f"gmsh stopped: {cause}.")
        if not result.exists():
            raise InputError("the script ends gmsh before the mesh is read. Remove its `Exit;`.")
        with np.load(result) as arrays:
            return _as_raw_mesh(arrays)


def _as_raw_mesh(arrays: Mapping[str, Any]) -> RawMesh:
    index = json.loads(str(arrays["index"]))
    groups = {(dim, number): Group(dim, number, name) for dim, number, name in index["groups"]}
    order = np.argsort(arrays["node_tags"])
    node_tags = arrays["node_tags"][order]  # they may have gaps
    if (node_tags[1:] == node_tags[:-1]).any():
        raise InputError("several nodes have the same number. Save the mesh again.")
    blocks = []
    for i, block in enumerate(index["blocks"]):
        shape, columns = _node_order(block["name"], block["degree"], block["reference"])
        nodes = np.searchsorted(node_tags, arrays[f"nodes{i}"][:, columns])
        members = tuple(groups[dimension(shape), number] for number in block["groups"])
        blocks.append(Block(shape, block["degree"], nodes, members))
    entities = arrays["entities"][order] if "entities" in arrays else None
    return RawMesh(arrays["points"][order], blocks, list(groups.values()), index["dim"], entities)


def _node_order(name: str, degree: int, reference: list[float]) -> tuple[CellType, np.ndarray]:
    """A gmsh element's shape, and its nodes in Basix's order, matched by where they lie."""
    shape = SHAPES.get(name.split()[0])
    if shape is None:
        raise unsupported(repr(name))
    if shape == CellType.point:
        return shape, np.array([0])
    points = np.reshape(reference, (-1, dimension(shape)))
    points = (points - points.min()) / np.ptp(points)  # some of gmsh's cells span [-1, 1]
    columns = find_nodes(lagrange(shape, degree).points, points, degree)
    if (columns < 0).any() and name != "Quadrilateral 8":
        raise unsupported(repr(name))
    return shape, columns[columns >= 0]
