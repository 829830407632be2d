"""Forms that the batched evaluator cannot take."""

import basix.ufl
import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from form_checks import setting, tags
from mpi4py import MPI
from ufl import ds, dx

from fxpils import InputError
from fxpils.forms.compiler import discretize


def function_in(s, element):
    return fem.Function(fem.functionspace(s.mesh, element))


def tagged_dx(s, dim=2):
    return ufl.Measure("dx", s.mesh, subdomain_data=tags(s.mesh, dim))


def at_points(s, degree=2):
    return function_in(s, basix.ufl.quadrature_element("triangle", degree=degree))


def on_facets(s):
    facets, *_ = mesh.create_submesh(s.mesh, 1, np.arange(4, dtype=np.int32))
    return fem.Function(fem.functionspace(facets, ("P", 1)))


REFUSALS = {
    "over ds needs them elsewhere": lambda s: at_points(s) * s.v * ds,
    "the same rule": lambda s: at_points(s) * at_points(s, 4) * s.v * dx,
    "differentiates": lambda s: at_points(s).dx(0) * s.v * dx,
    "mesh of dimension 1": lambda s: on_facets(s) * s.v * dx(s.mesh),
    "geometry of a submesh": lambda s: on_facets(s).dx(0) * s.v * ds(s.mesh),
    "Pass entity_maps=": lambda s: on_facets(s) * s.u**2 * s.v * ds(s.mesh),
    "ridge integral": lambda s: s.u * s.v * ufl.Measure("dr"),
    "vertex integral": lambda s: function_in(s, ("DG", 1)) * s.v * ufl.dP,
    "several meshes": lambda s: setting().u * s.v * dx(s.mesh),
    "BesselJ": lambda s: ufl.bessel_J(1, s.u) * s.v * dx,
    "CellAvg": lambda s: ufl.cell_avg(s.u) * s.u * s.v * dx,
    "not linear in its test function": lambda s: s.u * s.v * dx + s.f * ds,
    "prism": lambda s: 1 * dx(mesh.create_unit_cube(MPI.COMM_SELF, 1, 1, 1, mesh.CellType.prism)),
    "trial function": lambda s: ufl.TrialFunction(s.V) * s.v * dx,
    r"ds\(1\), but no exterior facet": lambda s: s.u * s.v * ds(1),
    r"dx\(9\), but no cell": lambda s: s.u * s.v * tagged_dx(s)((1, 9)),
    "different subdomain_data": lambda s: s.u * s.v * tagged_dx(s)(1) + s.v * tagged_dx(s)(2),
    "entities of dimension 1": lambda s: s.u * s.v * tagged_dx(s, 1)(1),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_what_is_unsupported_is_refused_by_name(name):
    s = setting()
    form = REFUSALS[name](s)
    with pytest.raises(InputError, match=name):
        discretize(form, s.varying)
