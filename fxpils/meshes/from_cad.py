"""STEP, IGES and BREP files, meshed by gmsh."""

import re
import warnings
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from fxpils.errors import InputError
from fxpils.meshes.from_gmsh import run_worker
from fxpils.meshes.raw import RawMesh

CAD_SUFFIXES = (".step", ".stp", ".iges", ".igs", ".brep")
MILLIMETRES = {"m": 1000.0, "cm": 10.0, "mm": 1.0, "um": 0.001, "in": 25.4}  # in each unit
TEXT = r"'((?:[^']|'')*)'"
NAMED = re.compile(
    rf"#(\d+)\s*=\s*(ADVANCED_FACE|MANIFOLD_SOLID_BREP|BREP_WITH_VOIDS)\s*\(\s*{TEXT}"
)
STYLED = re.compile(rf"=\s*\w*STYLED_ITEM\s*\(\s*{TEXT}[^;]*;")
# What leads from a colour to a style that an item can have.
STYLE = [
    "FILL_AREA_STYLE_COLOUR('',#{})",
    "FILL_AREA_STYLE('',(#{}))",
    "SURFACE_STYLE_FILL_AREA(#{})",
    "SURFACE_SIDE_STYLE('',(#{}))",
    "SURFACE_STYLE_USAGE(.BOTH.,#{})",
    "PRESENTATION_STYLE_ASSIGNMENT((#{}))",
]


def read_cad(
    path: Path, size: float | None, order: int | None, unit: str | None, max_dim: int
) -> RawMesh:
    suffix = path.suffix.lower()
    if unit is not None and suffix == ".brep":
        raise InputError("a BREP file has no unit, so its numbers are kept. Leave unit out.")
    unit = "m" if unit is None else unit
    if unit not in list(MILLIMETRES):
        raise InputError(f"unit must be one of {list(MILLIMETRES)}, not {unit!r}.")
    content = path.read_bytes()
    names: list[tuple[int, str]] = []
    if suffix in (".step", ".stp"):
        if b"END-ISO-10303-21" not in content:
            raise InputError("this is not a STEP file, or it is cut short. Export it again.")
        text, names = _coloured_by_name(content.decode("utf-8-sig", errors="replace"))
        content = text.encode()
    # OpenCASCADE converts to millimetres, which its fixed tolerances are made for.
    scale, unit = (1, "") if suffix == ".brep" else (1 / MILLIMETRES[unit], unit)
    options = {"size": size, "order": order, "max_dim": max_dim, "scale": scale, "unit": unit}
    with TemporaryDirectory() as folder:
        copy = Path(folder, "shape" + suffix)
        copy.write_bytes(content)
        raw = run_worker("mesh_cad", copy, path, names=names, **options)
    kept = {group.name for group in raw.groups}
    if lost := sorted({name for dim, name in names if dim <= max_dim} - kept):
        warnings.warn(
            f"{len(lost)} name(s) give no group, such as {lost[0]!r}: gmsh cannot tell apart faces "
            "or solids with the same bounding box. Use their numbers, which print(domain) lists.",
            stacklevel=3,
        )
    return raw


def _coloured_by_name(text: str) -> tuple[str, list[tuple[int, str]]]:
    """A STEP file in which each named face or solid has its own colour, and their names in turn.

    gmsh drops the names, but keeps the colours. The n-th, from one, is n in base 256.
    """
    items: dict[str, tuple[int, str]] = {}
    for item, kind, name in NAMED.findall(text):
        if (name := _unescaped(name)) not in ("", "NONE"):
            items[item] = 2 if kind == "ADVANCED_FACE" else 3, name
    if not items:
        return text, []
    numbers = count(1 + max(map(int, re.findall(r"#(\d+)\s*=", text))))
    lines = []

    def add(entity: str) -> int:
        lines.append(f"#{(number := next(numbers))} = {entity};\n")
        return number

    styled = []
    for code, item in enumerate(items, 1):
        levels = ",".join(f"{level / 255:.9f}" for level in code.to_bytes(3))
        style = add(f"COLOUR_RGB('',{levels})")
        for entity in STYLE:
            style = add(entity.format(style))
        styled.append(add(f"STYLED_ITEM('',(#{style}),#{item})"))
    context, listed = add("REPRESENTATION_CONTEXT('','')"), ",".join(f"#{n}" for n in styled)
    add(f"MECHANICAL_DESIGN_GEOMETRIC_PRESENTATION_REPRESENTATION('',({listed}),#{context})")
    # The file's own colours go to a point that is no part of the shape.
    nowhere = add("CARTESIAN_POINT('',(0.,0.,0.))")
    text = STYLED.sub(f"= STYLED_ITEM('',(#{style}),#{nowhere});", text)
    data, end, rest = text.rpartition("ENDSEC")
    return data + "".join(lines) + end + rest, list(items.values())


def _unescaped(name: str) -> str:
    r"""STEP writes é as \X\E9 or \X2\00E9\X0\, and may break a line anywhere."""
    name = re.sub(r"[\r\n]", "", name).replace("''", "'")
    name = re.sub(r"\\X\\([0-9A-F]{2})", lambda found: chr(int(found[1], 16)), name)
    wide = r"\\X2\\((?:[0-9A-F]{4})+)\\X0\\"
    return re.sub(wide, lambda f: bytes.fromhex(f[1]).decode("utf-16-be", "replace"), name).strip()
