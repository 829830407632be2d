"""The displacement of a mesh's nodes as terms of a form: in a design's parameters, or free."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fxpils.core.maps import Table
from fxpils.core.spaces import Fields


@dataclass(eq=False)
class PolynomialTerm:
    """A polynomial in some scalar ``Constant``s, in Newton's form.

    Attributes:
        names: The ``Constant``s.
        knots: For each, the roots of its successive factors, ``(names, degree)``.
        scales: The slopes of those factors, likewise.
        powers: How many factors of each a product has, ``(names, products)``.
        shapes: Each product's displacement, ``(products, nodes * gdim)``.
    """

    names: list[str]
    knots: Table
    scales: Table
    powers: Table
    shapes: Table

    def __call__(self, fields: Fields) -> Tensor:
        x = torch.cat([fields[name] for name in self.names], dim=1)
        return self.products(x) @ self.shapes.like(x)

    def products(self, x: Tensor) -> Tensor:
        factors = (x[:, :, None] - self.knots.like(x)) * self.scales.like(x)
        partial = [torch.ones_like(x)]
        for factor in factors.unbind(2):  # cumprod's derivatives branch on zeros.
            partial.append(partial[-1] * factor)
        each, powers = torch.stack(partial, dim=2), self.powers.like(x)
        products = each[:, 0].index_select(1, powers[0])
        for i in range(1, len(self.names)):
            products = products * each[:, i].index_select(1, powers[i])
        return products

    @property
    def supports(self) -> dict[str, np.ndarray]:
        return {name: np.zeros(1, np.int64) for name in self.names}


@dataclass(eq=False)
class LowRankTerm:
    """A few shapes, whose amplitudes are linear in some dofs of the field ``name``.

    Attributes:
        weights: From the values at ``dofs`` to the amplitudes, ``(dofs, shapes)``.
        shapes: ``(shapes, rows)``.
    """

    name: str
    dofs: Table
    weights: Table
    shapes: Table

    def __call__(self, fields: Fields) -> Tensor:
        field = fields[self.name]
        values = field.index_select(1, self.dofs.like(field))
        return values @ self.weights.like(field) @ self.shapes.like(field)

    @property
    def supports(self) -> dict[str, np.ndarray]:
        return {self.name: self.dofs.values}
