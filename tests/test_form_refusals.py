"""Forms that the batched evaluator cannot take."""

import basix.ufl
import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from form_checks import setting, tags
from mpi4py import MPI
from ufl import div, ds, dx

from fxpils.errors import InputError
from fxpils.forms.compiler import discretize


def function_in(s, element):
    return fem.Function(fem.functionspace(s.mesh, element))


def tagged_dx(s, dim=2):
    return ufl.Measure("dx", s.mesh, subdomain_data=tags(s.mesh, dim))


REFUSALS = {
    "RT": lambda s: s.u * div(function_in(s, ("RT", 1))) * s.u * s.v * dx,
    "N1E": lambda s: s.u * ufl.TestFunction(fem.functionspace(s.mesh, ("N1curl", 1)))[0] * dx,
    "quadrature element": lambda s: (
        function_in(s, basix.ufl.quadrature_element("triangle", degree=2)) * s.v * dx
    ),
    "complex scalars": lambda s: 1j * s.u * s.v * dx,
    "complex coefficients": lambda s: fem.Function(s.V, dtype=np.complex128) * s.v * dx,
    "vertex integral": lambda s: s.u * s.v * ufl.dP,
    "several meshes": lambda s: setting().u * s.v * dx(s.mesh),
    "BesselJ": lambda s: ufl.bessel_J(1, s.u) * s.v * dx,
    "CellAvg": lambda s: ufl.cell_avg(s.u) * s.u * s.v * dx,
    "not linear in its test function": lambda s: s.u * s.v * dx + s.f * ds,
    "prism": lambda s: 1 * dx(mesh.create_unit_cube(MPI.COMM_SELF, 1, 1, 1, mesh.CellType.prism)),
    "trial function": lambda s: ufl.TrialFunction(s.V) * s.v * dx,
    r"ds\(1\), but no exterior facet": lambda s: s.u * s.v * ds(1),
    r"dx\(9\), but no cell": lambda s: s.u * s.v * tagged_dx(s)((1, 9)),
    "different subdomain_data": lambda s: s.u * s.v * tagged_dx(s)(1) + s.v * tagged_dx(s)(2),
    "dimension 1": lambda s: s.u * s.v * tagged_dx(s, 1)(1),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_what_is_unsupported_is_refused_by_name(name):
    s = setting()
    form = REFUSALS[name](s)
    with pytest.raises(InputError, match=name):
        discretize(form, s.varying)
