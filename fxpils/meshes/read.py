"""The one entry point for every source of a mesh."""

import math
from collections.abc import Mapping
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

from fxpils.errors import InputError
from fxpils.meshes.build import build_domain
from fxpils.meshes.domain import Domain
from fxpils.meshes.from_gmsh import read_geo, read_model, read_msh
from fxpils.meshes.from_xdmf import read_xdmf

SUFFIXES = (".msh", ".msh2", ".msh4", ".geo", ".xdmf", ".xmf")
MAX_ORDER = 9


def read_mesh(
    source: str | PathLike[str] | Any,
    *,
    size: float | None = None,
    order: int | None = None,
    parameters: Mapping[str, float] | None = None,
    surface: bool = False,
    curve: bool = False,
    facets: str | PathLike[str] | None = None,
    name: str | None = None,
) -> Domain:
    """Read a mesh and its physical groups. Every rank gets the same, whole mesh.

    Args:
        source: A `.msh`, `.geo` or `.xdmf` file, or a meshed `gmsh.model`. A `.geo` file is a
            program, and gmsh runs it.
        size: A uniform element size for a `.geo` file, in place of every size that it sets. It
            is in the units of the mesh that is returned, after any `Mesh.ScalingFactor`.
        order: The polynomial order of a `.geo` file's cells; 2 follows curved boundaries.
        parameters: Other values for what a `.geo` file declares by `DefineConstant` or
            `DefineNumber`, by the names of its variables.
        surface: Accept two-dimensional cells as a surface in space.
        curve: Accept a one-dimensional mesh.
        facets: A second XDMF file that holds the first one's facet tags.
        name: Which mesh to read, of an XDMF file that holds several.
    """
    path = Path(source).expanduser() if isinstance(source, str | PathLike) else None
    if path is None and not hasattr(source, "getPhysicalGroups"):
        raise InputError(f"Give read_mesh a file's path or gmsh.model, not {source!r}.")
    suffix = path.suffix.lower() if path else ""
    try:
        _check_options(suffix, size, order, facets, name)
        if parameters is not None and suffix != ".geo":
            raise InputError("parameters apply only to a .geo file. Leave them out, or give one.")
        if path is None:
            raw = read_model(source)
        elif suffix not in SUFFIXES:
            raise InputError("only .msh, .geo and .xdmf files are read. Convert it with gmsh.")
        elif suffix == ".geo":
            max_dim = 2 if surface else 1 if curve else 3
            raw = read_geo(path, size and float(size), order and int(order), max_dim, parameters)
        elif suffix.startswith(".msh"):
            raw = read_msh(path)
        else:
            raw = read_xdmf(path, None if facets is None else Path(facets).expanduser(), name)
        return build_domain(raw, surface, curve)
    except OSError as error:
        culprit = Path(error.filename or source).absolute()
        raise InputError(f"Cannot open {culprit}: {error.strerror}. Check the path.") from error
    except InputError as error:
        raise InputError(f"Cannot read {path or 'the gmsh model'}: {error}") from None


def _check_options(suffix: str, size: Any, order: Any, facets: Any, name: Any) -> None:
    if suffix != ".geo" and (size is not None or order is not None):
        raise InputError("size and order apply only to a .geo file. Leave them out, or give one.")
    if size is not None and not (isinstance(size, Real) and 0 < float(size) < math.inf):
        raise InputError(f"size must be a positive number, not {size!r}.")
    if order is not None and order not in range(1, MAX_ORDER + 1):
        raise InputError(f"order must be a whole number from 1 to {MAX_ORDER}, not {order!r}.")
    if suffix not in (".xdmf", ".xmf") and (facets is not None or name is not None):
        raise InputError("facets= and name= apply only to an XDMF file. Leave them out.")
