"""The one entry point for every source of a mesh."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

from fxpils.errors import InputError
from fxpils.meshes.build import build_domain
from fxpils.meshes.domain import Domain
from fxpils.meshes.from_abaqus import read_abaqus
from fxpils.meshes.from_cad import CAD_SUFFIXES, read_cad
from fxpils.meshes.from_dolfin_xml import read_dolfin_xml
from fxpils.meshes.from_gmsh import read_geo, read_model, read_msh
from fxpils.meshes.from_med import read_med
from fxpils.meshes.from_nastran import is_nastran, read_nastran
from fxpils.meshes.from_xdmf import read_xdmf
from fxpils.meshes.raw import RawMesh

XDMF, MED = (".xdmf", ".xmf"), (".med", ".mmed", ".rmed")
MAX_ORDER = 9


def read_mesh(
    source: str | PathLike[str] | Any,
    *,
    size: float | None = None,
    order: int | None = None,
    parameters: Mapping[str, float] | None = None,
    unit: str | None = None,
    surface: bool = False,
    curve: bool = False,
    facets: str | PathLike[str] | Sequence[str | PathLike[str]] | None = None,
    name: str | None = None,
) -> Domain:
    """Read a mesh and its physical groups. Every rank gets the same, whole mesh.

    Args:
        source: A mesh file (`.msh`, `.xdmf`, `.inp`, `.bdf`, `.med`, `.vtu` or another that meshio
            reads), a CAD file (`.step`, `.iges`, `.brep`), a `.geo` file or a meshed `gmsh.model`.
            A `.geo` file is a program, and gmsh runs it.
        size: A uniform element size for a `.geo` file, in place of every size that it sets. It
            is in the units of the mesh that is returned, after any `Mesh.ScalingFactor`. For a CAD
            file it is the largest size, and tight curves get smaller cells.
        order: The polynomial order of a `.geo` or CAD file's cells; 2 follows curved boundaries.
        parameters: Other values for what a `.geo` file declares by `DefineConstant` or
            `DefineNumber`, by the names of its variables.
        unit: The unit of a STEP or IGES file's mesh, whichever it was drawn in: "m" (the
            default), "cm", "mm", "um" or "in".
        surface: Accept two-dimensional cells as a surface in space.
        curve: Accept a one-dimensional mesh.
        facets: A further file, or several, with the tags of a mesh in XDMF or DOLFIN's XML.
        name: Which mesh to read, of an XDMF or MED file that holds several.
    """
    path = Path(source).expanduser() if isinstance(source, str | PathLike) else None
    if path is None and not hasattr(source, "getPhysicalGroups"):
        raise InputError(f"Give read_mesh a file's path or gmsh.model, not {source!r}.")
    suffix = Path(path.name.lower().replace(".xml.gz", ".xml")).suffix if path else ""
    try:
        _check_options(suffix, size, order, unit, facets, name)
        if parameters is not None and suffix != ".geo":
            raise InputError("parameters apply only to a .geo file. Leave them out, or give one.")
        size, order = size and float(size), order and int(order)
        max_dim = 2 if surface else 1 if curve else 3
        if path is None:
            raw = read_model(source)
        elif suffix == ".geo":
            raw = read_geo(path, size, order, max_dim, parameters)
        elif suffix in CAD_SUFFIXES:
            raw = read_cad(path, size, order, unit, max_dim)
        else:
            raw = _read_file(path, suffix, _paths(facets), name)
        return build_domain(raw, surface, curve)
    except OSError as error:
        culprit = Path(error.filename or source).absolute()
        raise InputError(f"Cannot open {culprit}: {error.strerror}. Check the path.") from error
    except InputError as error:
        raise InputError(f"Cannot read {path or 'the gmsh model'}: {error}") from None


def _read_file(path: Path, suffix: str, tag_files: list[Path] | None, name: str | None) -> RawMesh:
    if suffix in (".msh", ".msh2", ".msh4"):
        return read_msh(path)
    if suffix in XDMF:
        return read_xdmf(path, tag_files or [], name)
    if suffix == ".xml":
        return read_dolfin_xml(path, tag_files)
    if suffix in MED:
        return read_med(path, name)
    if suffix == ".inp":
        return read_abaqus(path)
    if suffix in (".bdf", ".nas", ".fem", ".blk") or (suffix == ".dat" and is_nastran(path)):
        return read_nastran(path)
    from fxpils.meshes.from_meshio import meshio_reads, read_with_meshio

    if not meshio_reads(path):
        raise InputError(
            "its suffix names no format that is read, such as .msh, .geo, .step, .xdmf, .inp, "
            ".bdf, .med, .vtu or another of meshio's. Export it as one of those."
        )
    return read_with_meshio(path)


def _paths(files: Any) -> list[Path] | None:
    if files is None:
        return None
    files = files if isinstance(files, list | tuple) else [files]
    if not all(isinstance(file, str | PathLike) for file in files):
        raise InputError("facets must be a file's path, or a list of them.")
    return [Path(file).expanduser() for file in files]


def _check_options(suffix: str, size: Any, order: Any, unit: Any, facets: Any, name: Any) -> None:
    if suffix not in (".geo", *CAD_SUFFIXES) and (size is not None or order is not None):
        raise InputError(
            "size and order apply only to a .geo or CAD file. Leave them out, or give one."
        )
    if suffix not in CAD_SUFFIXES and unit is not None:
        raise InputError("unit applies only to a STEP or IGES file. Leave it out.")
    if size is not None and not (isinstance(size, Real) and 0 < float(size) < math.inf):
        raise InputError(f"size must be a positive number, not {size!r}.")
    if order is not None and order not in range(1, MAX_ORDER + 1):
        raise InputError(f"order must be a whole number from 1 to {MAX_ORDER}, not {order!r}.")
    if suffix not in (*XDMF, ".xml") and facets is not None:
        raise InputError("facets= applies only to an XDMF or DOLFIN XML file. Leave it out.")
    if suffix not in (*XDMF, *MED) and name is not None:
        raise InputError("name= applies only to an XDMF or MED file. Leave it out.")
