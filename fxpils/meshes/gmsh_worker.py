"""Every call to gmsh. For a file, this module runs as a program in a process of its own.

gmsh keeps global state, holds back Ctrl-C while it meshes and can crash on a damaged file; none
of that reaches the caller from another process. Importing the rest of this package would start
MPI there, so the module stands alone and hands over plain arrays.
"""

import json
import sys
from typing import Any

import gmsh
import numpy as np

MAX_CELLS = 50_000_000
# The measure of a regular simplex with unit edges, by dimension.
UNIT_CELL = {1: 1.0, 2: 3**0.5 / 4, 3: 2**0.5 / 12}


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
    jobs: dict[str, Any] = {"open_mesh": open_mesh, "mesh_script": mesh_script}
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
