"""A space's view, its norms and its conversions, against DOLFINx's own interpolation."""

import basix.ufl
import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

from fxpils.core.matching import as_field
from fxpils.core.spaces import nodes_of
from fxpils.forms.spaces import layout_of


def irregular(cell, curved):
    """A distorted mesh whose cells list their vertices in any order."""
    kind, rng = mesh.CellType[cell], np.random.default_rng(0)
    dim = 3 if cell.endswith("hedron") else 2
    box = (mesh.create_unit_square, mesh.create_unit_cube)[dim - 2](MPI.COMM_SELF, *[2] * dim, kind)
    order = rng.permutation(len(box.geometry.x))
    cells = order[box.geometry.dofmaps[0]]
    if cell in ("triangle", "tetrahedron"):
        cells = rng.permuted(cells, axis=1)
    element = ufl.Mesh(basix.ufl.element("P", cell, 1, shape=(dim,)))
    domain = mesh.create_mesh(MPI.COMM_SELF, cells, element, box.geometry.x[order.argsort(), :dim])
    if curved:
        domain = fem.interpolate_geometry(domain, fem.coordinate_element(kind, 2))
        domain.geometry.x[:, :dim] += 0.06 * np.sin(3 * domain.geometry.x[:, :dim][:, ::-1])
    return domain


def element(name, cell, degree):
    if name == "MINI":
        parts = [basix.ufl.element(*pair) for pair in (("P", cell, 1), ("Bubble", cell, degree))]
        return basix.ufl.blocked_element(basix.ufl.enriched_element(parts), (2,))
    if name == "broken RT":
        return basix.ufl.element("RT", cell, degree, discontinuous=True)
    if name == "quadrature":
        return basix.ufl.quadrature_element(cell, (2,), degree=degree)
    if name == "mixed":
        return basix.ufl.mixed_element([element("BDM", cell, degree), element("DG", cell, 0)])
    return basix.ufl.element(name, cell, degree)


CASES = [
    ("RT", "triangle", 1),
    ("BDM", "triangle", 2),
    ("RT", "quadrilateral", 2),
    ("RT", "tetrahedron", 2),
    ("N1curl", "tetrahedron", 1),
    ("N2curl", "tetrahedron", 2),
    ("N1curl", "hexahedron", 1),
    ("broken RT", "triangle", 1),
    ("Regge", "triangle", 1),
    ("CR", "triangle", 1),
    ("MINI", "triangle", 3),
    ("quadrature", "triangle", 3),
]


@pytest.fixture(params=CASES, ids=lambda case: " ".join(map(str, case)))
def case(request):
    return request.param


@pytest.mark.parametrize("curved", [False, True])
def test_a_formula_is_interpolated_as_dolfinx_does(case, curved):
    u = fem.Function(fem.functionspace(irregular(case[1], curved), element(*case)))
    count = int(np.prod(u.ufl_shape))

    def formula(x):
        values = np.sin(np.outer(np.arange(count) + 1, x[0] + 2 * x[1]) + x[2])
        return values[[0, 1, 1, 3]] if count == 4 else values

    u.interpolate(formula)
    assert as_field(formula, layout_of("u", u), "u")[0] == pytest.approx(u.x.array, abs=1e-12)


@pytest.mark.parametrize("curved", [False, True])
def test_a_view_loses_nothing(case, curved):
    u = fem.Function(fem.functionspace(irregular(case[1], curved), element(*case)))
    u.x.array[:] = np.random.default_rng(0).standard_normal(u.x.array.size)
    layout, dofs = layout_of("u", u), torch.tensor(u.x.array)[None]
    assert layout.to_dofs(layout.to_values(dofs))[0] == pytest.approx(u.x.array, abs=1e-11)
    assert as_field(u, layout, "u")[0] == pytest.approx(u.x.array, abs=1e-7)


@pytest.mark.parametrize("case", [c for c in CASES if c[0] not in ("CR", "quadrature")])
def test_its_polynomials_hold_an_element(case):
    domain = irregular(case[1], curved=False)
    u = fem.Function(fem.functionspace(domain, element(*case)))
    u.x.array[:] = np.random.default_rng(0).standard_normal(u.x.array.size)
    (part,) = layout_of("u", u).parts
    nodes, inside = part.element.polynomials, np.full((1, domain.topology.dim), 0.2)
    ours = nodes.basis(inside) @ part.to_polynomials(u.x.array[part.dofs])[nodes.cells]
    points = (nodes.basis(inside) @ nodes.points[nodes.cells])[:, 0]
    theirs = u.eval(np.pad(points, ((0, 0), (0, 3 - points.shape[1]))), np.arange(len(points)))
    assert ours[:, 0] == pytest.approx(theirs, abs=1e-9)


def test_the_lowest_edge_element_has_one_node_for_each_dof():
    V = fem.functionspace(irregular("tetrahedron", curved=False), ("N1curl", 1))
    (part,) = layout_of("u", fem.Function(V)).parts
    assert len(nodes_of(part).points) == len(part.dofs) and part.volume == pytest.approx(1)


def test_the_parts_of_a_mixed_space_keep_their_dofs():
    domain = irregular("triangle", curved=True)
    w = fem.Function(fem.functionspace(domain, element("mixed", "triangle", 1)))
    w.sub(0).interpolate(lambda x: x[:2] ** 2)
    w.sub(1).interpolate(lambda x: x[0])
    layout = layout_of("w", w)
    for given in w, lambda x: np.vstack([x[:2] ** 2, x[0]]):
        assert as_field(given, layout, "w")[0] == pytest.approx(w.x.array, abs=1e-7)
