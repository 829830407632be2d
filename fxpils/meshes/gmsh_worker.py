"""Every call to gmsh. For a file, this module runs as a program in a process of its own.

gmsh keeps global state, holds back Ctrl-C while it meshes and can crash on a damaged file; none
of that reaches the caller from another process. Importing the rest of this package would start
MPI there, so the module stands alone and hands over plain arrays.
"""

import json
import re
import sys
from typing import Any

import gmsh
import numpy as np

MAX_CELLS = 50_000_000
# The measure of a regular simplex with unit edges, by dimension.
UNIT_CELL = {1: 1.0, 2: 3**0.5 / 4, 3: 2**0.5 / 12}
DEFAULT_CELLS, EDGES_PER_CIRCLE = 2000, 12  # of a CAD file; curvature adds cells
SAME_PLACE = 1e-5  # in OpenCASCADE's millimetres
UNNAMED = re.compile(r"|Shapes|SOLID|COMPOUND|SHELL|FACE|Open CASCADE STEP translator.*|=>.*")

Entity = tuple[int, int]  # a dimension and a tag


def export(model: Any, groups_are_entities: bool = False) -> dict[str, Any]:
    """What gmsh would save of a model: arrays, with a JSON `index` that describes them."""
    option = gmsh.option.getNumber
    node_tags, coordinates, _ = model.mesh.getNodes(returnParametricCoord=False)
    points = option("Mesh.ScalingFactor") * np.reshape(coordinates, (-1, 3))
    arrays = {"node_tags": node_tags, "points": points}
    groups = set() if groups_are_entities else set(model.getPhysicalGroups())
    grouped_dims = {dim for dim, _ in groups if not option("Mesh.SaveAll")}
    blocks: list[dict[str, Any]] = []
    for dim, tag in model.getEntities():
        if option("Mesh.SaveWithoutOrphans") and model.isEntityOrphan(dim, tag):
            continue
        signed = [tag] if groups_are_entities else model.getPhysicalGroupsForEntity(dim, tag)
        # A minus sign only says that the group holds the entity the other way round.
        numbers = sorted({abs(int(number)) for number in signed if number})
        groups.update((dim, number) for number in numbers)
        between_partitions = model.getParent(dim, tag)[0] > dim
        # As when gmsh saves a model, geometry left out of the groups is only scaffolding.
        from_file = model.getType(dim, tag).startswith(("Discrete", "Partition"))
        if between_partitions or (dim in grouped_dims and not numbers and not from_file):
            continue
        for kind, _, nodes in zip(*model.mesh.getElements(dim, tag), strict=True):
            name, _, degree, count, reference, _ = model.mesh.getElementProperties(kind)
            arrays[f"nodes{len(blocks)}"] = nodes.reshape(-1, count)
            blocks.append(
                {"name": name, "degree": degree, "reference": list(reference), "groups": numbers}
            )
    names = [
        (dim, number, model.getPhysicalName(dim, number) or model.getPhysicalName(dim, -number))
        for dim, number in sorted(groups)
    ]
    index = {"blocks": blocks, "groups": names, "dim": model.getDimension()}
    return {**arrays, "index": json.dumps(index)}


def open_mesh(path: str, legacy: bool) -> dict[str, Any]:
    # Format 2 tags each element with a group, but gmsh keeps groups per entity and so merges
    # those that share one. Reading the group as the entity keeps them apart.
    gmsh.option.setNumber("Mesh.SwitchElementTags", legacy)
    gmsh.merge(path)
    return export(gmsh.model, groups_are_entities=legacy)


def mesh_script(
    path: str, size: float | None, order: int | None, max_dim: int, settings: dict[str, float]
) -> dict[str, Any]:
    gmsh.logger.start()
    for handle, value in settings.items():
        store = gmsh.onelab if handle.startswith("ONELAB:") else gmsh.parser
        store.setNumber(handle.removeprefix("ONELAB:"), [value])
    (gmsh.merge if settings else gmsh.open)(path)  # opening forgets the variables
    dim = max([min(gmsh.model.getDimension(), max_dim), *dict(gmsh.model.getPhysicalGroups())])
    if not (scale := abs(gmsh.option.getNumber("Mesh.ScalingFactor"))):
        sys.exit("Mesh.ScalingFactor is zero, which leaves nothing of the mesh. Remove it")
    if size is not None:
        size /= scale  # into the script's units
        gmsh.model.mesh.clear()
        gmsh.model.mesh.removeConstraints()
        for field in gmsh.model.mesh.field.list():
            gmsh.model.mesh.field.remove(field)
        set_options(uniform_size(size))
    if order is not None:
        set_options({"Mesh.ElementOrder": order, "Mesh.SecondOrderIncomplete": 0})
    gmsh.option.setNumber("General.NumThreads", 1)  # threads make the mesh differ between runs
    if dim > 0 and not len(gmsh.model.mesh.getElementTypes(dim)):
        refuse_too_many_cells(dim, scale)
        gmsh.model.mesh.generate(dim)
    elif order is not None:
        gmsh.model.mesh.setOrder(order)
    refuse_unmeshed_parts(dim)
    if size is not None:
        refuse_other_sizes(size)
    arrays = export(gmsh.model)
    return arrays | {"entities": entities_of(arrays["node_tags"])}


def entities_of(node_tags: np.ndarray) -> np.ndarray:
    """The dimension and tag of the point, curve, surface or volume that each node belongs to."""
    entities, order = np.zeros((len(node_tags), 2), np.int32), np.argsort(node_tags)
    for entity in gmsh.model.getEntities():
        own = gmsh.model.mesh.getNodes(*entity, returnParametricCoord=False)[0]
        entities[order[np.searchsorted(node_tags, own, sorter=order)]] = entity
    return entities


def mesh_cad(
    path: str,
    size: float | None,
    order: int | None,
    max_dim: int,
    scale: float,
    unit: str,
    names: list[tuple[int, str]],
) -> dict[str, Any]:
    """`names` are those of the faces and solids whose colours are 1, 2, ... in base 256."""
    model = gmsh.model
    gmsh.logger.start()
    set_options({"Mesh.ScalingFactor": scale, "General.NumThreads": 1})
    dim = import_shapes(path, max_dim)
    group_entities(dim, joined(dim, named_entities(dim, names)))
    low, high = np.reshape(model.getBoundingBox(-1, -1), (2, 3))
    width = float(np.linalg.norm(high - low))
    if size is not None and size > scale * width:
        sys.exit(
            f"size={size:g} exceeds the whole shape, which is {scale * width:.3g} {unit or 'units'}"
            " across. Give the size in that unit" + ", or choose another with unit=" * bool(unit)
        )
    measure = sum(model.occ.getMass(*entity) for entity in model.getEntities(dim))
    default = min(width / 10, (measure / DEFAULT_CELLS / UNIT_CELL[dim]) ** (1 / dim))
    largest = default if size is None else size / scale
    curved = {model.getType(*e) for e in model.getEntities()} - {"Point", "Line", "Plane", "Volume"}
    order = order or (2 if curved else 1)
    set_options({"Mesh.MeshSizeMax": largest, "Mesh.MeshSizeMin": min(largest, width / 1000)})
    set_options({"Mesh.MeshSizeFromCurvature": EDGES_PER_CIRCLE, "Mesh.ElementOrder": order})
    refuse_too_many_cells(dim, scale)
    model.mesh.generate(dim)
    refuse_unmeshed_parts(dim)
    if order > 1 and has_folded_cells(dim):
        model.mesh.optimize("HighOrder")
        if has_folded_cells(dim):
            sys.exit("some curved cells fold over. Choose a smaller size, or order=1")
    return export(model)


def import_shapes(path: str, max_dim: int) -> int:
    """Import the solids, or else the faces, and return the dimension to mesh."""
    model = gmsh.model
    model.occ.importShapes(path)
    model.occ.synchronize()
    if not model.getEntities(1):
        sys.exit("the file holds no curves, faces or solids. Export the shape itself, not facets")
    low, high = np.reshape(model.getBoundingBox(-1, -1), (2, 3))
    flat = high[2] - low[2] <= 1e-4 * max(high - low)  # OpenCASCADE pads its boxes
    if max_dim == 3 and model.getDimension() == 2 and not flat:  # IGES keeps only faces
        model.occ.healShapes([], 1e-7 * max(high - low), False, False, False)
        model.occ.synchronize()
        if len(model.getEntities(3)) != 1 or any(
            not len(model.getAdjacencies(*face)[0]) for face in model.getEntities(2)
        ):
            sys.exit(
                "its faces do not enclose just one solid. Export solids as STEP or, for a "
                "surface, pass surface=True"
            )
    return min(model.getDimension(), max_dim)


def named_entities(dim: int, names: list[tuple[int, str]]) -> list[tuple[Entity, str]]:
    """The faces' and solids' own names, and those of the parts that the solids belong to.

    gmsh hands out colours and labels by bounding box, so a name may miss its shape or reach
    another as well. Such a name is left out altogether.
    """
    model = gmsh.model
    coloured: list[list[Entity]] = [[] for _ in names]
    parts: dict[str, list[Entity]] = {}
    for entity in model.getEntities(3) + model.getEntities(2):
        *levels, alpha = model.getColor(*entity)
        code = int.from_bytes(bytes(levels))
        # A face with no colour takes its solid's.
        if alpha and 0 < code <= len(names) and names[code - 1][0] == entity[0]:
            coloured[code - 1].append(entity)
        part = model.getEntityName(*entity).rpartition("/")[2].strip()
        if entity[0] == dim and not UNNAMED.fullmatch(part):
            parts.setdefault(part, []).append(entity)
    found = [*zip((name for _, name in names), coloured, strict=True), *parts.items()]
    doubtful = {name for name, entities in found if not entities or differ_in_one_box(entities)}
    return [(e, name) for name, entities in found if name not in doubtful for e in entities]


def differ_in_one_box(entities: list[Entity]) -> bool:
    occ = gmsh.model.occ
    boxes = np.array([occ.getBoundingBox(*entity) for entity in entities])

    def moments(entity: Entity) -> list[float]:
        return [occ.getMass(*entity), *occ.getCenterOfMass(*entity)]

    return any(
        not np.allclose(moments(entities[i]), moments(entities[j]), atol=SAME_PLACE)
        for i, box in enumerate(boxes)
        for j in np.flatnonzero(np.abs(boxes[:i] - box).max(axis=1) < SAME_PLACE)
    )


def joined(dim: int, named: list[tuple[Entity, str]]) -> dict[tuple[int, str], set[int]]:
    """Make touching shapes share their faces, and return the tags that each name then has."""
    model = gmsh.model
    pieces = {entity: [entity] for entity, _ in named}
    if len(shapes := model.getEntities(dim)) > 1:
        given = shapes + [entity for entity in pieces if entity[0] < dim]
        # Left to remove the old shapes itself, gmsh loses track of the faces that did not change.
        pieces |= zip(given, model.occ.fragment(given, [], removeObject=False)[1], strict=True)
        kept = {piece for shape in shapes for piece in pieces[shape]}
        model.occ.remove([shape for shape in shapes if shape not in kept], recursive=True)
        model.occ.synchronize()
    tags: dict[tuple[int, str], set[int]] = {}
    for entity, name in named:
        tags.setdefault((entity[0], name), set()).update(tag for _, tag in pieces[entity])
    return tags


def group_entities(dim: int, named: dict[tuple[int, str], set[int]]) -> None:
    """A numbered group for each solid and face, and one for each name that several have."""
    model = gmsh.model
    for d in (dim, dim - 1):
        names = {name: tags for (own, name), tags in named.items() if own == d}
        entities = model.getEntities(d)
        for number, (_, tag) in enumerate(entities, 1):
            name = next((name for name, tags in names.items() if tags == {tag}), "")
            names.pop(name, None)
            model.addPhysicalGroup(d, [tag], number, name)
        for number, (name, tags) in enumerate(names.items(), len(entities) + 1):
            model.addPhysicalGroup(d, sorted(tags), number, name)


def has_folded_cells(dim: int) -> bool:
    cells = np.concatenate(gmsh.model.mesh.getElements(dim)[1])
    return gmsh.model.mesh.getElementQualities(cells, "minSJ").min() <= 0


def uniform_size(size: float) -> dict[str, float]:
    return {"Mesh.MeshSizeMin": size, "Mesh.MeshSizeMax": size, "Mesh.MeshSizeFactor": 1}


def set_options(options: dict[str, float]) -> dict[str, float]:
    """Set gmsh's options and return their former values."""
    former = {name: gmsh.option.getNumber(name) for name in options}
    for name, value in options.items():
        gmsh.option.setNumber(name, value)
    return former


def largest_size() -> float:
    """A bound on the element size, from the options and the sizes at the points."""
    option = gmsh.option.getNumber
    size = option("Mesh.MeshSizeMax")
    at_points = gmsh.model.mesh.getSizes(gmsh.model.getEntities(0))
    if option("Mesh.MeshSizeFromPoints") and len(at_points) and min(at_points) > 0:
        size = min(size, max(*at_points, option("Mesh.MeshSizeMin")))
    return size * option("Mesh.MeshSizeFactor")


def refuse_too_many_cells(dim: int, scale: float) -> None:
    size = largest_size()
    low, high = np.reshape(gmsh.model.getBoundingBox(-1, -1), (2, 3))
    width = max(high - low)
    cell = UNIT_CELL[dim] * min(size, width) ** dim
    if width**dim < MAX_CELLS * cell:
        return
    # The bounding box overrates a slender shape, so measure it on a coarse mesh.
    former = set_options(uniform_size(width / 20))
    gmsh.model.mesh.generate(dim)
    cells = np.concatenate(gmsh.model.mesh.getElements(dim)[1])
    count = np.abs(gmsh.model.mesh.getElementQualities(cells, "volume")).sum() / cell
    gmsh.model.mesh.clear()
    set_options(former)
    if count > MAX_CELLS:
        sys.exit(
            f"an element size of {scale * size:g} gives about {count:.0e} cells, and the limit is "
            f"{MAX_CELLS:,}. The geometry is {scale * width:g} across; choose a larger size"
        )


def refuse_unmeshed_parts(dim: int) -> None:
    """gmsh only warns of a surface or volume that it fails to fill, and leaves a hole."""
    model, kind = gmsh.model, "volume" if dim == 3 else "surface"
    warning = f"Warning: No elements in {kind}"
    if dim < 2 or not any(line.startswith(warning) for line in gmsh.logger.get()):
        return
    for _, tag in model.getEntities(dim):
        wanted = not model.getPhysicalGroups(dim) or len(model.getPhysicalGroupsForEntity(dim, tag))
        if wanted and not len(model.mesh.getElementTypes(dim, tag)):
            sys.exit(
                f"it could not mesh {kind} {tag}. Check that its boundary does not cross itself"
            )


def refuse_other_sizes(size: float) -> None:
    """Catch a structured layout that the size did not reach, as one in an included file."""
    for _, curve in gmsh.model.getEntities(1):
        for edges in gmsh.model.mesh.getElements(1, curve)[1]:
            wanted = gmsh.model.mesh.getElementQualities(edges, "volume").sum() / size
            # gmsh gives a small circle more edges, and may split each to make quadrilaterals.
            if not 0.9 * wanted <= len(edges) <= 2 * (wanted + 8):
                sys.exit(
                    f"curve {curve} keeps {len(edges)} edges whatever the size. Move Transfinite "
                    "and Layers statements into the main file, or leave the size out"
                )


def main(job: str, arguments: str, destination: str) -> None:
    gmsh.initialize(readConfigFiles=False)
    gmsh.option.setNumber("General.Terminal", 0)
    jobs: dict[str, Any] = {job.__name__: job for job in (open_mesh, mesh_script, mesh_cad)}
    try:
        arrays = jobs[job](**json.loads(arguments))
    except UnicodeDecodeError as error:  # in a group's name, or in the report of a syntax error
        sys.exit(
            f"it cannot read a character in {error.object.decode(errors='replace')!r}. Save the "
            "file as UTF-8, with plain quotes, spaces and minus signs"
        )
    except Exception as error:  # gmsh raises nothing more specific
        sys.exit(str(error))
    np.savez(destination, **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
