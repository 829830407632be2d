"""UFL measures over groups that may overlap, which `MeshTags` cannot express."""

from collections import Counter
from collections.abc import Mapping
from itertools import count

import numpy as np
import ufl
from dolfinx import fem
from dolfinx.mesh import Mesh, exterior_facet_indices

from fxpils.errors import InputError
from fxpils.meshes.raw import MAX_ID, Group


class Subdomains:
    """The measures of one integral type.

    They share one list of (id, integration entities), because DOLFINx takes a form's subdomain
    data from its first integral of each type. UFL sorts numbered integrals before those over
    everywhere, so a plain `ufl.ds` in the same form never comes first.
    """

    def __init__(self, mesh: Mesh, integral_type: str, groups: Mapping[Group, np.ndarray]) -> None:
        self._mesh, self._type = mesh, integral_type
        self._entities = dict(groups)
        if integral_type != "cell":
            exterior = exterior_facet_indices(mesh.topology)
            keep = np.setdiff1d if integral_type == "interior_facet" else np.intersect1d
            self._entities = {group: keep(facets, exterior) for group, facets in groups.items()}
        self._data: list[tuple[int, np.ndarray]] = []
        self._ids: dict[frozenset[Group], int] = {}
        # A group's id is its number, so that `ds(1)` means what it does in any FEniCSx script.
        self._uses = uses = Counter(group.number for group in groups)
        # Other ids follow those numbers that leave room for them.
        self._last_id = max([0, *(number for number in uses if number < MAX_ID // 2)])
        for group in groups:
            if uses[group.number] == 1 and 0 <= group.number <= MAX_ID:
                self._add(frozenset([group]), group.number)

    def measure(self, groups: set[Group]) -> ufl.Measure:
        for group in groups:
            if not len(self._entities[group]):
                inside = self._type == "exterior_facet"
                where, other = ("inside the mesh", "dS") if inside else ("on the boundary", "ds")
                raise InputError(f"Group {group} lies {where}. Integrate over it with {other}.")
        union = frozenset(groups)
        if union and union not in self._ids:
            self._last_id = next(i for i in count(self._last_id + 1) if i not in self._uses)
            self._add(union, self._last_id)
        subdomain_id = self._ids.get(union, "everywhere")
        return ufl.Measure(self._type, self._mesh, subdomain_id, subdomain_data=self._data)

    def _add(self, groups: frozenset[Group], subdomain_id: int) -> None:
        entities = np.unique(np.concatenate([self._entities[group] for group in groups]))
        integral_type, topology = fem.IntegralType[self._type], self._mesh.topology
        self._ids[groups] = subdomain_id
        self._data.append(
            (subdomain_id, fem.compute_integration_domains(integral_type, topology, entities))
        )
