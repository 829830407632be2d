"""Sensors that are chosen after training, on the dofs of an unknown or an output."""

from collections.abc import Mapping

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fxpils.core import batches
from fxpils.core.location import Lagrange, Locator, Places, locator_for
from fxpils.core.maps import SparseMap
from fxpils.core.matching import Given, as_field, as_inputs, shapes_of
from fxpils.core.outputs import DISPLACEMENT
from fxpils.core.sensors import Outside, at_rest, checked_points, require_inside, sampled
from fxpils.core.shapes import mapping_of
from fxpils.core.signature import Signature
from fxpils.core.spaces import Fields, Part
from fxpils.errors import InputError


class Measure:
    """The values of one result at points. The other arguments are those of ``fx.sensors``."""

    def __init__(
        self, signature: Signature, name: str, points: ArrayLike, outside: Outside, attached: bool
    ) -> None:
        fields = {
            n: layout
            for n, layout in signature.results.items()
            if any(part.nodes and part.nodes.tdim for part in layout.view.parts)
        }
        if name not in fields:
            raise InputError(f"Sensors need a field, and {name!r} is none of {list(fields)}.")
        self._signature, self._name, self._layout = signature, name, fields[name]
        self._points = checked_points(points, signature.mesh.points.shape[1], outside)
        self._outside, self._motion = outside, None if attached else signature.motion
        submesh = next(part.nodes.submesh for part in self._layout.view.parts if part.nodes)
        self._mesh = mesh = submesh or signature.mesh
        # Values that a Piola map gives are stored for straight simplices at rest.
        is_affine = mesh.is_simplex and mesh.degree == 1 and not signature.motion
        is_mapped = any(mapping_of(part) != "identity" for part in self._layout.parts)
        if (is_mapped and not is_affine) or (submesh and self._motion):
            raise InputError(
                f"The dofs of '{name}' alone do not give its values on this mesh. Give the problem "
                "fx.sensors(...) as an output."
            )
        if not self._motion:
            cells, reference, found = at_rest(mesh, self._points, outside)
            arrays = np.arange(len(cells)), reference, found, np.zeros_like(found)
            self._at_rest = cells, Places(*(torch.tensor(x[None]) for x in arrays))

    def __call__(self, results: Given, inputs: Given | None = None) -> Tensor:
        """``(batch, points × components)``, differentiably. A moving mesh needs the ``inputs``."""
        if not isinstance(results, Mapping) or self._name not in results:
            raise InputError(f"Pass the results as a dictionary that holds '{self._name}'.")
        layouts, shapes = {self._name: self._layout}, shapes_of(inputs, self._signature)
        fields = {self._name: as_field(results[self._name], self._layout, self._name, shapes)}
        fields = batches.checked(fields, layouts, "result")
        if not self._motion:
            cells, places = self._at_rest
        elif inputs is None:
            raise InputError("The mesh moves, so pass the inputs: measure(prediction, inputs).")
        else:
            moved = {DISPLACEMENT: self._motion(as_inputs(inputs, self._signature))}
            fields = batches.aligned(fields | moved)
            locator, cells = batches.inspect(self._locator, moved)
            places = locator(moved[DISPLACEMENT])
        dofs = fields[self._name]
        places = Places(*(x.to(dofs.device) for x in places))
        parts = [_read(part, dofs, cells, places) for part in self._layout.parts]
        values = torch.cat(parts, dim=2).where(places.found[..., None], torch.nan)
        return self._layout.to_complex(values.flatten(1))

    def _locator(self, moved: Fields) -> tuple[Locator, np.ndarray]:
        """One for just these shapes, so that it loses no point."""
        displacement = moved[DISPLACEMENT].detach().cpu().double()
        shapes = displacement.numpy().reshape(-1, *self._mesh.points.shape)
        locator, cells = locator_for(self._mesh, self._points, shapes, self._outside == "nearest")
        if self._outside == "error":
            require_inside(self._points, locator(displacement).found)
        return locator, cells


def _read(part: Part, dofs: Tensor, cells: np.ndarray, places: Places) -> Tensor:
    """``(batch, points, components)``."""
    dofs, element = dofs[:, part.dofs.ravel()], part.element
    if not (nodes := element.polynomials if element else part.nodes):
        return dofs[:, None].expand(-1, places.cells.shape[1], -1)
    blocks = sp.csr_array(element.to_polynomials if element else sp.eye_array(len(part.dofs)))
    entries = blocks.shape[0] // len(nodes.points)
    rows = nodes.cells[cells][..., None] * entries + np.arange(entries)
    values = SparseMap(part.blocked(blocks[rows.ravel()]))(dofs)
    return sampled(values.unflatten(1, (*rows.shape[:2], -1)), Lagrange(nodes), places)
