"""Points found in moved meshes, against DOLFINx's own map from the reference cell."""

import numpy as np
import pytest
import torch

from fxpils.core.location import Lagrange, locator_for
from fxpils.forms.spaces import mesh_nodes
from tests.form_checks import make_mesh

MESHES = [
    ("interval", 1),
    ("triangle", 1),
    ("triangle", 3),
    ("quadrilateral", 2),
    ("tetrahedron", 2),
    ("hexahedron", 1),
]


def bent(nodes, amounts):
    return np.multiply.outer(amounts, 0.15 * np.cos(2 * nodes.points[:, ::-1]) + 0.1 * nodes.points)


def pushed(domain, nodes, shape, cells, reference):
    corners, cmap = (nodes.points + shape)[nodes.cells], domain.geometry.cmaps[0]
    return [
        cmap.push_forward(np.array(x, ndmin=2), corners[c])
        for c, x in zip(cells, reference, strict=True)
    ]


@pytest.mark.parametrize(("cell", "degree"), MESHES)
def test_a_point_takes_the_nearest_place_in_each_shape(cell, degree):
    domain, rng = make_mesh(cell, degree), np.random.default_rng(1)
    nodes = mesh_nodes(domain)
    points = rng.uniform(-0.3, 1.3, (12, nodes.tdim))
    shapes, seen = bent(nodes, rng.uniform(-1, 1, 2)), bent(nodes, [-1, 0, 1])
    locator, cells = locator_for(nodes, points, seen, nearest=True)
    displacement = torch.tensor(shapes).flatten(1)
    places = locator(displacement)
    inside = locator_for(nodes, points, seen, nearest=False)[0](displacement).found
    assert places.found.all()
    assert 0 < inside.sum() < inside.numel()

    cloud = rng.uniform(-0.3, 1.3, (3000, nodes.tdim)).clip(0, 1)
    cloud /= cloud.sum(axis=1, keepdims=True).clip(1) if nodes.is_simplex else 1
    for i, shape in enumerate(shapes):
        reference = places.reference[i].numpy()
        assert -1e-9 < reference.min() <= reference.max() < 1 + 1e-9
        assert not nodes.is_simplex or reference.sum(axis=1).max() < 1 + 1e-9
        found = np.vstack(pushed(domain, nodes, shape, cells[places.cells[i]], reference))
        everywhere = np.vstack(
            pushed(domain, nodes, shape, range(len(nodes.cells)), [cloud] * len(nodes.cells))
        )
        distances = np.linalg.norm(found - points, axis=1)
        least = np.linalg.norm(everywhere[:, None] - points, axis=2).min(axis=0)
        assert (distances <= least + 1e-12).all()
        np.testing.assert_array_equal(distances < 1e-12, inside[i])

    def material(displacement):
        """Unlike the reference coordinates, this is the same in all cells that share a place."""
        places, rest = locator(displacement), torch.tensor(nodes.points[nodes.cells[cells]])
        return (Lagrange(nodes)(places.reference)[..., None] * rest[places.cells]).sum(dim=2)

    change = torch.tensor(rng.normal(size=displacement.shape))
    slope = torch.autograd.functional.jvp(material, displacement, change)[1]
    ahead, behind = (material(displacement + step * change) for step in (1e-7, -1e-7))
    torch.testing.assert_close(slope, (ahead - behind) / 2e-7, rtol=1e-4, atol=1e-5)
