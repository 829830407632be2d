"""What the tests of meshes share."""

from fxpils.meshes.geometry import entity_measures

SQUARE = """
Point(1) = {0, 0, 0, 0.2}; Point(2) = {1, 0, 0, 0.2};
Point(3) = {1, 1, 0, 0.2}; Point(4) = {0, 1, 0, 0.2};
Line(1) = {1, 2}; Line(2) = {2, 3}; Line(3) = {3, 4}; Line(4) = {4, 1};
Curve Loop(1) = {1:4}; Plane Surface(1) = {1};
"""


def total(domain, *facet_groups):
    """The measure of the given facet groups, or else of all cells."""
    dim = domain.mesh.topology.dim - bool(facet_groups)
    return entity_measures(domain.mesh, dim, domain.entities(dim, *facet_groups)).sum()


def written(path, text):
    path.write_text(text)
    return path
