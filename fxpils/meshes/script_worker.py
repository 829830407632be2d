"""A program that runs a gmsh script again and again for other designs, and meshes none of them.

Like ``gmsh_worker``, it stands alone in a process of its own. It answers each pickled request on
its standard input by calling a method of ``Session``.
"""

import os
import pickle
import sys
from contextlib import suppress
from typing import Any

import gmsh
import numpy as np

Entity = tuple[int, int]
Topology = dict[Entity, tuple[bool, list[Entity]]]
"""Whether each entity is a plane, and those that bound it or are embedded in it, in order."""

# OpenCASCADE makes these where surfaces meet, with a parameter that jumps between designs.
BY_LENGTH = ("BSpline", "TrimmedCurve", "Unknown")
CHORDS = 1000


class Session:
    """One script. A handle is the name that sets a variable: its own, or that of ONELAB's value."""

    def __init__(self, path: str) -> None:
        self._path = path

    def run(self, settings: dict[str, float]) -> None:
        if gmsh.isInitialized():
            gmsh.clear()
        else:
            gmsh.initialize(readConfigFiles=False)
            gmsh.option.setNumber("General.Terminal", 0)
        gmsh.parser.clear()
        gmsh.onelab.clear()
        for handle, value in settings.items():
            store = gmsh.onelab if handle.startswith("ONELAB:") else gmsh.parser
            store.setNumber(handle.removeprefix("ONELAB:"), [value])
        gmsh.merge(self._path)

    def variables(self, settings: dict[str, float]) -> dict[str, float]:
        """The script's numbers, as far as it runs."""
        with suppress(Exception):  # Meshing reports what is wrong with it.
            self.run(settings)
        values = {name: gmsh.parser.getNumber(name) for name in gmsh.parser.getNames()}
        return {name: float(value[0]) for name, value in values.items() if len(value) == 1}

    def handles(self, names: list[str] | None) -> dict[str, tuple[str, float]]:
        """The handle and default of those variables, or of all, that keep a value given to them."""
        defaults = self.variables({})
        published = {name: gmsh.onelab.getNumber(name) for name in gmsh.onelab.getNames()}
        found = {}
        for name in defaults.keys() & set(defaults if names is None else names):
            default, other = defaults[name], np.nextafter(defaults[name], np.inf)
            alike = [
                f"ONELAB:{key}" for key, value in published.items() if list(value) == [default]
            ]
            for handle in name, *alike:
                if self.variables({handle: other}).get(name) == other:
                    found[name] = handle, default
                    break
        return found

    def rims(self, settings: dict[str, float]) -> dict[Entity, list[Entity]]:
        """The curves and points of each surface, and the points of each curve."""
        self.run(settings)
        parts = {entity: parts for entity, (_, parts) in topology().items()}
        return {e: [*parts[e], *(point for p in parts[e] for point in parts[p])] for e in parts}

    def locate(
        self, settings: dict[str, float], points: dict[Entity, np.ndarray]
    ) -> dict[str, Any]:
        """The meshed design, with its nodes' places as shares of their entities' extent."""
        self.run(settings)
        known, scale = topology(), gmsh.option.getNumber("Mesh.ScalingFactor")
        shares = {}
        for entity, x in points.items():
            if entity not in known or gmsh.model.getType(*entity).startswith("Discrete"):
                raise ValueError("the script makes or merges a mesh that has no geometry")
            if not known[entity][0]:
                shares[entity] = to_shares(entity, x / scale)
                missed = np.abs(scale * from_shares(entity, shares[entity]) - x).max()
                if not entity[0] and missed > 1e-9 * np.abs(np.vstack([*points.values()])).max():
                    raise ValueError("the script no longer gives the geometry that was meshed")
        return {"topology": known, "centres": centres(known), "shares": shares}

    def place(self, settings: dict[str, float], meshed: dict[str, Any]) -> dict[Entity, np.ndarray]:
        """Where those shares lie in another design."""
        try:
            self.run(settings)
        except Exception as error:
            raise ValueError(f"gmsh fails ({error})") from error
        known, new = meshed["topology"], topology()
        self._twins, scale = (
            match(known, meshed["centres"], new),
            gmsh.option.getNumber("Mesh.ScalingFactor"),
        )
        placed = {}
        for entity, shares in meshed["shares"].items():
            twin = self._twins[entity]
            is_reversed = (
                entity[0] == 1 and [self._twins[p] for p in known[entity][1]] != new[twin][1]
            )
            placed[entity] = scale * from_shares(twin, 1 - shares if is_reversed else shares)
        return placed

    def project(self, points: dict[Entity, np.ndarray]) -> dict[Entity, np.ndarray]:
        """The nearest points on surfaces of the design that was placed last."""
        scale, nearest = gmsh.option.getNumber("Mesh.ScalingFactor"), gmsh.model.getClosestPoint
        return {
            entity: scale * nearest(*self._twins[entity], x.ravel() / scale)[0].reshape(-1, 3)
            for entity, x in points.items()
        }


def topology() -> Topology:
    model, found = gmsh.model, {}
    for dim, tag in model.getEntities():
        parts = [(dim - 1, abs(int(part))) for part in model.getAdjacencies(dim, tag)[1]]
        parts += model.mesh.getEmbedded(dim, tag) if dim > 1 else []
        found[dim, tag] = model.getType(dim, tag) == "Plane", parts
    return found


def centres(entities: Topology) -> dict[Entity, np.ndarray]:
    """The middle of each entity's box, as a share of the whole geometry's."""
    boxes = np.array([gmsh.model.getBoundingBox(*entity) for entity in entities]).reshape(-1, 2, 3)
    low, width = boxes.min(axis=(0, 1)), np.ptp(boxes, axis=(0, 1))
    shares = (boxes.mean(axis=1) - low) / (width + 1e-3 * width.max())
    return dict(zip(entities, shares, strict=True))


def match(known: Topology, places: dict[Entity, np.ndarray], new: Topology) -> dict[Entity, Entity]:
    """Each known entity's twin: that of the same tag, unless the kernel has numbered them anew."""

    def fits(twins: dict[Entity, Entity]) -> bool:
        renamed = {
            twins[e]: (flat, {twins[p] for p in parts}) for e, (flat, parts) in known.items()
        }
        return renamed == {e: (flat, set(parts)) for e, (flat, parts) in new.items()}

    if fits(twins := {entity: entity for entity in known}):
        return twins
    counts = [np.bincount([dim for dim, _ in each], minlength=4) for each in (known, new)]
    for kind, before, after in zip(
        ("points", "curves", "surfaces", "volumes"), *counts, strict=True
    ):
        if before != after:
            raise ValueError(f"the topology changes: there are {after} {kind}, not {before}")
    from scipy.optimize import linear_sum_assignment  # slow to load, and seldom needed

    here, there = np.array([*places.values()]), np.array([*centres(new).values()])
    costs = np.square(here[:, None] - there).sum(axis=2)
    costs += 1e6 * np.not_equal.outer(roles(known), roles(new))
    order = linear_sum_assignment(costs)[1]
    if not fits(twins := dict(zip(known, map([*new].__getitem__, order), strict=True))):
        raise ValueError("the topology changes: the geometry's parts are joined in another way")
    return twins


def roles(entities: Topology) -> list[int]:
    """Numbers that differ between entities whose neighbourhoods do (Weisfeiler and Leman)."""
    neighbours = {entity: set(parts) for entity, (_, parts) in entities.items()}
    for entity, (_, parts) in entities.items():
        for part in parts:
            neighbours[part].add(entity)
    role = {entity: hash((entity[0], flat)) for entity, (flat, _) in entities.items()}
    for _ in range(8):
        role = {e: hash((role[e], *sorted(role[n] for n in neighbours[e]))) for e in entities}
    return list(role.values())


def to_shares(entity: Entity, points: np.ndarray) -> np.ndarray:
    if not entity[0]:
        return np.empty((len(points), 0))
    u = gmsh.model.getParametrization(*entity, points.ravel()).reshape(len(points), -1)
    low, high = gmsh.model.getParametrizationBounds(*entity)
    shares = (u - low) / (high - low)
    return np.interp(shares, *lengths(entity)) if is_by_length(entity) else shares


def from_shares(entity: Entity, shares: np.ndarray) -> np.ndarray:
    if not entity[0]:
        return gmsh.model.getValue(*entity, []).reshape(1, 3)
    return values(
        entity, np.interp(shares, *lengths(entity)[::-1]) if is_by_length(entity) else shares
    )


def values(entity: Entity, shares: np.ndarray) -> np.ndarray:
    low, high = gmsh.model.getParametrizationBounds(*entity)
    return gmsh.model.getValue(*entity, (low + shares * (high - low)).ravel()).reshape(-1, 3)


def is_by_length(entity: Entity) -> bool:
    return entity[0] == 1 and gmsh.model.getType(*entity) in BY_LENGTH


def lengths(curve: Entity) -> tuple[np.ndarray, np.ndarray]:
    """Shares of a curve's parameter, and the shares of its length up to each."""
    shares = np.linspace(0, 1, CHORDS + 1)
    total = np.linalg.norm(np.diff(values(curve, shares), axis=0), axis=1).cumsum()
    return shares, np.append(0, total / total[-1])


def main(path: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # OpenCASCADE prints.
    session = Session(path)
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        method, arguments = pickle.load(sys.stdin.buffer)
        answer: tuple[Any, str | None]
        try:
            answer = getattr(session, method)(*arguments), None
        except Exception as error:  # gmsh raises nothing more specific
            answer = None, str(error)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
